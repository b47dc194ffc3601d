"""Fits one output's members, each blind to a fold of its own.

That costs nothing, and gives residuals that no choice of features or priors has seen. They stop
the training, weigh the members and calibrate the intervals.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tagi_cy._runtime import parallel_map
from tagi_cy._types import Array, Indices
from tagi_cy._validation import slabs
from tagi_cy.surrogate.ensemble import Ensemble, advance, count_settled
from tagi_cy.surrogate.member import Architecture, Member, Rows
from tagi_cy.surrogate.posterior import LEAST_NOISE, Job, all_but, deal_folds

FOLDS = 8
PATIENCE = 36  # steps of clearly worse held-out error before training stops
FINAL_STEPS = 18
MOST_MEMBERS = 16

Unseen = tuple[
    Array, Array, float
]  # each row's mean and variance had it been held out, and the noise


def _first_noise(rows: Rows) -> float:
    """A part of what a plane leaves unexplained: enough to start smooth, and too little for the
    data to pass for pure noise."""
    design = np.column_stack([rows.x, np.ones(len(rows.y))]) * rows.weight[:, None]
    target = rows.y * rows.weight
    residual = target - design @ np.linalg.lstsq(design, target, rcond=None)[0]
    return 0.09 * max(float(np.mean(residual**2)), 0.01)


def _size(scores: Array, weights: Array) -> float:
    """The average of weighted upper quantiles of |scores|, which a few wild ones do not move."""
    order = np.argsort(abs(scores))
    share = np.cumsum(weights[order]) / weights.sum()
    return float(np.interp([0.7, 0.8, 0.9], share, abs(scores)[order]).mean()) + 1e-100


def _leave_one_out(member: Member, rows: Rows, fold: Indices) -> tuple[Member, Array, Array]:
    """The member settled on the rows outside `fold`, and its error and variance at every row had
    it not seen that row: as predicted in the fold, and elsewhere by the linearised model.

    The leave-one-out formula holds at that model's mean, which training may not have reached.
    """
    member, step = member.conditioned(rows[all_but(fold, len(rows.y))])
    mean, var = member.moments(rows.x)
    lag = np.concatenate(
        [member.jacobian(rows.x[s])[1] @ step for s in slabs(len(mean), len(step))]
    )
    remaining = np.maximum(1 - var * rows.weight**2 / member.noise, 1e-6)
    remaining[fold] = 1
    return member, (mean + lag - rows.y) / remaining - lag, var / remaining


def _combine(
    members: Sequence[Member], weights: Array, y: Array, error: Array, var: Array
) -> Unseen:
    """As the ensemble will: all members' means, and the heaviest ones' variances."""
    heaviest = np.argsort(-weights, kind="stable")[: count_settled(members)]
    return (
        y + np.average(error, 0, weights),
        np.average(var[heaviest], 0, weights[heaviest]),
        float(np.average([member.noise for member in members], 0, weights)),
    )


class CrossFit:
    def __init__(
        self, rows: Rows, designs: Sequence[Architecture], steps: int, job: Job, least_noise: float
    ) -> None:
        self.rows, self.job, self.least_noise = rows, job, max(least_noise, LEAST_NOISE)
        self.rng = np.random.default_rng(job.seed)
        self.first_noise = _first_noise(rows)
        self.members, self.folds = self._start(designs)
        # With many inputs, weak effects can pass for noise and be pruned for good, so members after
        # the fourth start from a hundredth of it. With few, such members only overfit.
        if rows.x.shape[1] > 10:
            self.members[4:] = [replace(m, noise=m.noise / 100) for m in self.members[4:]]
        self._train(steps)
        # Noisy data stop early and gain most from averaging, so the steps saved go to more members.
        if self.overfits and job.settings.members is None:
            saved = len(designs) * max(steps - self.steps - PATIENCE, 0) // self.steps
            if count := min(saved, MOST_MEMBERS - len(designs)):
                # Those do not warp: fitted to noise, warps give wild errors at the data's edge.
                warps, activation = bool(job.settings.warp), job.settings.activation
                plain = [Architecture(design.widths, activation, warps) for design in designs[:2]]
                members, folds = self._start([plain[k % len(plain)] for k in range(count)])
                self.members += advance(
                    members, self._training(folds), self.steps, job, self.least_noise
                )
                self.folds += folds

    def _start(self, designs: Sequence[Architecture]) -> tuple[list[Member], list[Indices]]:
        scale = self.job.settings.prior_scale or 1.0
        folds = deal_folds(self.rows.x, max(len(designs), FOLDS), self.rng)
        members = [Member.start(design, scale, self.first_noise, self.rng) for design in designs]
        return members, [folds[index % len(folds)] for index in range(len(designs))]

    def _training(self, folds: Sequence[Indices]) -> list[Rows]:
        return [self.rows[all_but(fold, len(self.rows.y))] for fold in folds]

    def _errors(self, members: Sequence[Member]) -> Array:
        """Each member's mean squared error on its fold."""
        held = (self.rows[fold] for fold in self.folds)
        residuals = ((m.mean(h.x) - h.y) * h.weight for m, h in zip(members, held, strict=True))
        return np.array([np.mean(residual**2) + LEAST_NOISE for residual in residuals])

    def _train(self, limit: int) -> None:
        """Go on while the held-out error is within chance of its least. If it stays clearly
        above, go back to the latest state that was close to it."""
        training, members = self._training(self.folds), self.members
        chance = 1 / np.sqrt(sum(map(len, self.folds)))
        lowest, done, close = np.inf, 0, (members, 0)
        self.steps = 0
        while done < limit and done - self.steps < PATIENCE:
            count = min(3 if done < 12 else 6 if done < 48 else 12, limit - done)
            members = advance(members, training, count, self.job, self.least_noise)
            done += count
            self.job.report(0.9 * done / limit)
            score = self.job.helpers.first(np.log(self._errors(members)).mean())
            lowest = min(lowest, score)
            if score < lowest + chance:
                close = members, done
            if score < lowest + 3 * chance or self.job.settings.iterations:
                self.members, self.steps = members, done
        self.overfits = done - self.steps >= PATIENCE
        if self.overfits:
            self.members, self.steps = close

    def weigh_members(self) -> Unseen:
        """Leave-one-out errors show how the members' errors cancel, but are too small, because the
        features were fitted to the row left out. The folds show by how much: the `optimism`."""
        pairs = list(zip(self.members, self.folds, strict=True))
        parts = parallel_map(
            lambda pair: _leave_one_out(pair[0], self.rows, pair[1])[1:], pairs, self.job.n_threads
        )
        error, var = np.transpose(parts, (1, 0, 2))
        held = np.zeros(error.shape, bool)
        for index, fold in enumerate(self.folds):
            held[index, fold] = True
        left_out = np.mean((error * self.rows.weight) ** 2, axis=1) + LEAST_NOISE
        errors = self._errors(self.members)
        # Where members overfit, a small leave-one-out error is a sign of just that.
        weights = errors**-0.5 if self.overfits else (errors * left_out) ** -0.75
        self.weights = self.job.helpers.first(weights / weights.sum())

        noise = np.array([member.noise for member in self.members])
        scores = error / np.sqrt(var + noise[:, None] / self.rows.weight**2)
        say = np.broadcast_to(np.sqrt(self.weights)[:, None], error.shape)
        optimism = _size(scores[held], say[held]) / _size(scores[~held], say[~held])
        self.optimism = min(max(optimism, 1), 100)
        error[~held] *= self.optimism
        return _combine(self.members, self.weights, self.rows.y, error, var)

    def finish(self, rows: Rows) -> tuple[Ensemble, Unseen]:
        """The members that carry weight, after they have taken in all the rows."""
        order = np.argsort(-self.weights, kind="stable")
        order = order[self.weights[order] > 0.02 * self.weights.max()]
        members, weights = [self.members[index] for index in order], self.weights[order]
        steps = min(FINAL_STEPS, max(self.steps // 3, 2)) if self.overfits else FINAL_STEPS
        least_noise = None if self.overfits else self.least_noise
        members = advance(members, [rows] * len(members), steps, self.job, least_noise)
        parts = parallel_map(
            lambda member: _leave_one_out(member, rows, np.arange(0)), members, self.job.n_threads
        )
        settled, error, var = zip(*parts, strict=True)
        unseen = _combine(members, weights, rows.y, self.optimism * np.array(error), np.array(var))
        count = count_settled(members)
        kept = (*settled[:count], *members[count:])
        return Ensemble(kept, weights / weights.sum(), least_noise), unseen
