"""Trains one output's small networks side by side, each blind to a fold."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import final

import numpy as np

from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.threads import thread_count
from tagi_cy._utils.types import Array, State
from tagi_cy.surrogate.data import LEAST_NOISE, Data, HeldOut, Job, Rows
from tagi_cy.surrogate.folds import Folds, all_but, deal_folds, group_equal_rows
from tagi_cy.surrogate.member import Finished, Member, Trainer, claimed_error
from tagi_cy.surrogate.network import SmallNetwork, count_parameters, shared_architecture
from tagi_cy.surrogate.schedule import Rounds, each
from tagi_cy.surrogate.screening import Screen
from tagi_cy.surrogate.settings import Settings

# Members alternate between these hidden layers. Wider ones were slower and no more accurate.
HIDDEN = (16, 12), (12, 10, 8)
MOST_INPUTS = 100
STEPS, FINAL_STEPS = 144, 18
PATIENCE = 36  # steps of clearly worse held-out error before training stops
TRAINED = "theta", "prior_std", "noise", "damping"


def widths_of(index: int, n_inputs: int, settings: Settings) -> tuple[int, ...]:
    return min(n_inputs, MOST_INPUTS), *(settings.hidden or HIDDEN[index % 2]), 1


def _trained(member: SmallNetwork) -> State:
    return {name: getattr(member, name) for name in TRAINED}


def advance(
    members: Sequence[SmallNetwork], rows: Sequence[Rows], steps: int, job: Job
) -> Rounds[list[SmallNetwork]]:
    """Each member after more steps on its own rows."""

    def improve(k: int) -> State:
        return _trained(members[k].improved(rows[k], steps, job.settings.prior_scale is None))

    results = yield from each(improve, range(len(members)), shared=True)
    return [replace(member, **fields) for member, fields in zip(members, results, strict=True)]


def _look_ahead(
    member: SmallNetwork, rows: Rows, held: Rows, strides: list[int], learns_prior: bool
) -> list[tuple[State, float]]:
    """After each of several strides, the member and its log error on the held-out rows."""
    looks = []
    for steps in strides:
        member = member.improved(rows, steps, learns_prior)
        square = np.mean(((member.mean(held.x)[:, 0] - held.y) * held.weight) ** 2)
        looks.append((_trained(member), float(np.log(square + LEAST_NOISE))))
    return looks


def _stop(errors: Array, n_rows: int) -> tuple[int, bool]:
    """From the log errors (looks, members), the look to stop at, and whether going on overfits.
    That is the last one, unless its error is clearly above the least: then it is the latest one
    within chance of the least."""
    excess = np.sqrt(n_rows) * (errors.mean(axis=1) - errors.mean(axis=1).min())
    overfits = bool(excess[-1] > 3)
    return int(np.flatnonzero(excess < 1)[-1]) if overfits else len(excess) - 1, overfits


def _completed(member: SmallNetwork, screen: Screen, rows: Rows) -> tuple[Member, float]:
    """With its covariance, and its noise in the rows' units."""
    return screen.around(member.capped(rows).with_covariance(rows)), member.noise * member.scale**2


@final
class NetworkTrainer(Trainer):
    is_ensemble = True

    def __init__(self, most_rows: int, count: int) -> None:
        self.most_rows, self.count = most_rows, count
        self.members: list[SmallNetwork] = []
        self.screens: list[Screen] = []
        self.claimed: list[float] = []
        self.steps, self.overfits = 0, False

    def _start(
        self, data: Data, folds: Folds, job: Job
    ) -> tuple[list[SmallNetwork], list[Screen], list[Rows]]:
        settings, members, screens, training = job.settings, [], [], []
        for index, fold in enumerate(folds):
            others = all_but(fold, len(data.x))
            rows = data.sample(others, self.most_rows, job.seed + index, job.shards)
            screens.append(Screen.choose(rows, MOST_INPUTS))
            training.append(screens[-1].rows(rows))
            widths = widths_of(index, training[-1].x.shape[1], settings)
            n, size = len(rows.y), count_parameters(widths)
            require_memory(
                8.0 * size * (thread_count(job.n_threads) * (n + 3 * size) + len(folds) * size),
                f"The full posterior of {size:,} parameters on {n:,} rows",
                'Use posterior="last_layer" or fewer hidden units.',
            )
            design = shared_architecture(widths, settings.activation, settings.warp is not False)
            rng = np.random.default_rng([job.seed, index])
            member = SmallNetwork.start(design, training[-1], settings.prior_scale or 1, rng)
            # With many inputs and few rows, weak effects can pass for noise and be pruned for good.
            # So members after the fourth start from less of it: a hundredth, from 16 inputs on.
            less = 100 ** (np.clip(widths[0] / 8 - 1, 0, 1) * (index >= 4))
            members.append(replace(member, noise=member.noise / float(less)))
        return members, screens, training

    def _train(
        self, members: list[SmallNetwork], training: list[Rows], held: list[Rows], job: Job
    ) -> Rounds[tuple[list[int], list[list[SmallNetwork]], Array]]:
        """The steps done at each look, the members then, and their log errors (looks, members).
        A round goes on to the first look at which training could stop."""
        limit, n_held = job.settings.iterations or STEPS, sum(len(rows.y) for rows in held)
        counts, looks, errors, calm = [0], [members], [], 0

        def look_ahead(k: int) -> list[tuple[State, float]]:
            strides = np.diff(counts[len(looks) - 1 :]).tolist()
            learns_prior = job.settings.prior_scale is None
            return _look_ahead(looks[-1][k], training[k], held[k], strides, learns_prior)

        while counts[-1] < (end := min(limit, calm + PATIENCE)):
            while (done := counts[-1]) < end:
                counts.append(min(done + (3 if done < 12 else 6 if done < 48 else 12), limit))
            results = yield from each(look_ahead, range(len(members)), shared=True)
            for look in zip(*results, strict=True):
                fields, error = zip(*look, strict=True)
                looks.append([replace(m, **own) for m, own in zip(members, fields, strict=True)])
                errors.append(error)
                if job.settings.iterations or not _stop(np.array(errors), n_held)[1]:
                    calm = counts[len(errors)]
            job.report(counts[-1] / limit)
        return counts[1:], looks[1:], np.array(errors)

    def hold_out(self, data: Data, folds: Folds, job: Job) -> Rounds[HeldOut]:
        """Each member stops where the other folds' errors say. A later call trains for as long as
        the first one chose, and changes nothing."""
        count = len(folds) if self.members else max(self.count, len(folds))
        own = np.arange(count) % len(folds)
        blind = judges = [folds[k] for k in own]
        if len(folds) == 1 and not self.members:
            # A lone fold has no others, so as many rows again are set aside to stop by.
            others, rng = all_but(folds[0], len(data.x)), np.random.default_rng(job.seed)
            aside = others[deal_folds(group_equal_rows(data.x[others]), 10, rng)[0]]
            blind, judges = [np.union1d(folds[0], aside)] * count, [aside] * count
        members, screens, training = self._start(data, blind, job)
        if self.members:
            members = yield from advance(members, training, self.steps, job)
        else:
            held = [
                screen.rows(data.sample(rows, self.most_rows, job.seed, job.shards))
                for screen, rows in zip(screens, judges, strict=True)
            ]
            history = yield from self._train(members, training, held, job)
            members = self._choose(*history, own, held, job)
            self.screens = screens

        probes, claims = data.probes(job.shards), [0.0] * count

        def predict(k: int) -> HeldOut:
            member, noise = _completed(members[k], screens[k], training[k])
            claims[k] = claimed = claimed_error(member, noise, probes)
            return HeldOut.of(*member.moments(data.x[folds[own[k]]]), noise, claimed)

        parts = yield from each(predict, range(count))
        self.claimed = self.claimed or job.ranks.first(claims)
        by_fold = []
        for fold in range(len(folds)):  # one that has several members weighs them by their claims
            weights = 1 / np.array(claims[fold :: len(folds)])
            average = functools.partial(np.tensordot, weights / weights.sum(), axes=1)
            by_fold.append(HeldOut.merge(parts[fold :: len(folds)], average))
        return HeldOut.merge(by_fold, lambda arrays: np.concatenate(arrays)[None])

    def _choose(
        self,
        counts: list[int],
        looks: list[list[SmallNetwork]],
        errors: Array,
        own: np.ndarray,
        held: list[Rows],
        job: Job,
    ) -> list[SmallNetwork]:
        def stop(voters: np.ndarray) -> tuple[int, bool]:
            if job.settings.iterations:
                return len(looks) - 1, False
            return _stop(errors[:, voters], sum(len(held[k].y) for k in voters))

        look, self.overfits = stop(np.arange(len(own)))
        self.members, self.steps = looks[look], counts[look]
        if not own.any():
            return self.members
        return [looks[stop(np.flatnonzero(own != fold))[0]][k] for k, fold in enumerate(own)]

    def finish(self, data: Data, weights: Array, job: Job) -> Rounds[list[Finished]]:
        """A light ensemble keeps fewer members: those that claim the least error."""
        light = not (job.settings.members or self.overfits)  # noisy fits gain most from averaging
        count = (
            int(np.clip(2 * weights.item() * self.count, 3, self.count)) if light else self.count
        )
        kept = np.argsort(self.claimed, kind="stable")[:count].tolist()
        every = np.arange(len(data.x))
        rows = [
            self.screens[k].rows(data.sample(every, self.most_rows, job.seed + k, job.shards))
            for k in kept
        ]
        members, steps = [self.members[k] for k in kept], FINAL_STEPS
        if self.overfits:
            members = [replace(member, least_noise=None) for member in members]
            steps = min(FINAL_STEPS, max(self.steps // 3, 2))
        members = yield from advance(members, rows, steps, job)
        probes = data.probes(job.shards)

        def complete(k: int) -> Finished:
            member, noise = _completed(members[k], self.screens[kept[k]], rows[k])
            return Finished(member, 0, claimed_error(member, noise, probes), noise)

        return (yield from each(complete, range(len(kept))))
