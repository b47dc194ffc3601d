"""The one cross-fitting: every candidate predicts each fold blind, and those errors weigh it.

A fold's own predictions are mixed by weights from the other folds, so that they show the error of
the whole procedure. The final members are weighed by all the folds.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg import cholesky, solve_triangular
lazy from scipy.optimize import nnls

from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.calibration import Final
from tagi_cy.surrogate.committee import Committee, Rule, Seat
from tagi_cy.surrogate.data import MOST_RESIDUALS, TINY, Data, HeldOut, Job
from tagi_cy.surrogate.folds import Folds, fold_numbers
from tagi_cy.surrogate.member import Member, Trainer
from tagi_cy.surrogate.schedule import Rounds, together

PRIOR_ROWS = 60  # what the belief that candidates err independently is worth
MOST_DISTRUST = 3  # the most that a candidate's squared error is believed to exceed its real one
NEGLIGIBLE = 0.02  # of the largest weight
SHARPNESS = 1.5  # the power of a member's expected error that its weight falls with
DIVERSITY = 0.7  # the power of their number that an ensemble's members together gain
SLOPE, SLOPE_WEIGHT = 0.75, 6  # what the regression of real on claimed errors starts from
REACH = 10  # the spread of a kind that counts as one mean squared error
ABSENT = 1e6, 0, 0, 1e12  # the `HeldOut` of a candidate that an output does not have
MANY_OUTPUTS = 4  # beyond which they share that work, and are saved compactly
VARIANCE_WORK = 4.5e5  # products in one output's variance, beyond which members go without theirs


class Entry(NamedTuple):
    trainer: Trainer
    kind: int
    outputs: slice


class Unseen(NamedTuple):
    """Held-out rows of all ranks, and their predictions."""

    rows: Indices  # counted through the ranks in order
    data: Data
    held: HeldOut
    folds: Indices  # each row's


def stack_weights(errors: Array, var: Array) -> Array:
    """The weights, summing to one and not negative, of least squared error for candidates with the
    held-out errors (candidates, m) and the mean predicted variances `var`.

    The errors' covariance is shrunk towards a diagonal, whose entries lie between each candidate's
    real and predicted error. So few rows give weights by precision, and many give stacking.
    With as many inputs as rows, some candidates fit them all by chance and predict no error. That
    must not discredit the honest ones, so their entries are bounded.
    """
    real = np.mean(errors**2, axis=1) + TINY
    prior = real**0.3 * (var + TINY) ** 0.7
    std = np.sqrt(np.minimum(prior * np.sum(1 / prior) / np.sum(1 / real), MOST_DISTRUST * real))
    scaled = errors / std[:, None]
    root = cholesky(scaled @ scaled.T + PRIOR_ROWS * np.eye(len(std)))
    weights = nnls(root, solve_triangular(root, std.min() / std, trans="T"))[0] / std
    return np.asarray(weights / weights.sum())


class Claims(NamedTuple):
    """Members of one candidate differ widely by chance. How far the errors that they claim show
    that is itself learned from the folds, since an overfitted member claims little too. Each array
    is (candidates, 1, Y)."""

    usual: Array
    least: Array
    exponent: Array  # of the real mean squared error in the claimed one

    @classmethod
    def of(cls, claimed: Array, squares: Array, folds: Indices) -> Claims:
        """A regression over the folds in logarithms."""
        parts = [folds == fold for fold in np.unique(folds)]
        x, y = (
            np.log(np.stack([a[:, own].mean(axis=1) for own in parts], 1) + TINY)
            for a in (claimed, squares)
        )
        usual = x.mean(axis=1, keepdims=True)
        sums = [np.sum((x - usual) * each, axis=1, keepdims=True) for each in (y, x)]
        exponent = ((sums[0] + SLOPE_WEIGHT * SLOPE) / (sums[1] + SLOPE_WEIGHT)).clip(0, 1)
        return cls(np.exp(usual), np.exp(x.min(axis=1, keepdims=True)), exponent)

    def gain(self, claimed: Array | float, at: Any = slice(None)) -> Array:
        """The usual error, over that expected of a member with this claim."""
        believed = np.maximum(claimed, self.least[at] / 4)
        return np.asarray((self.usual[at] / believed) ** self.exponent[at])


class Weighing(NamedTuple):
    weights: Array  # (candidates, 1, Y), of members with the usual claim
    claims: Claims
    errors: Array  # (candidates, 1, Y): their mean squared errors

    def of(self, claimed: Array | float, at: Any = slice(None)) -> Array:
        return np.asarray(self.weights[at] * self.claims.gain(claimed, at) ** SHARPNESS)

    def expected(self, claimed: Array | float, at: Any = slice(None)) -> Array:
        """The mean squared error of members with these claims."""
        return np.asarray(self.errors[at] / self.claims.gain(claimed, at))

    def reach(self, totals: Array) -> Array:
        """For kinds of these total weights. A weight w stands for an error of error/w, so this
        makes a kind's share the inverse of that error plus its spread/REACH."""
        if len(self.weights) == 1:  # no other is there to take over
            return np.full(totals.shape, np.inf)
        return np.asarray(REACH * self.errors.min(axis=(0, 1)) / np.maximum(totals, 1e-100))


class _Group(NamedTuple):
    """One entry's final members. Each array is (members, W); the last two serve `Final`."""

    entry: Entry
    members: list[Member]
    weights: Array
    floors: Array  # of their shares
    noise: Array
    expected: Array


class CrossFit:
    """`unseen` has the held-out predictions of the combination."""

    def __init__(self, entries: Sequence[Entry], data: Data, folds: Folds, job: Job) -> None:
        self.entries, self.job = entries, job
        sizes: dict[int, int] = {}
        for trainer, kind, _ in entries:
            sizes[kind] = max(sizes.get(kind, 0), trainer.n_candidates)
        self.kinds = np.repeat(list(sizes), list(sizes.values()))
        # Such a kind's one blind member stands for several, whose spread its variance foretells.
        self.ensembles = np.isin(self.kinds, [e.kind for e in entries if e.trainer.is_ensemble])
        self._all = found = self._hold_out(data, folds, job)
        self.weighing = self._weigh(np.ones(len(found.rows), bool))
        mixed = np.empty((len(vars(found.held)), *found.data.y.shape))
        for fold in np.unique(found.folds):
            own = found.folds == fold
            held = found.held.map(operator.itemgetter((slice(None), own)))
            mixed[:, own] = list(vars(self._mix(self._weigh(~own), held)).values())
        self.unseen = found._replace(held=HeldOut(*mixed))

    def _hold_out(self, data: Data, folds: Folds, job: Job) -> Unseen:
        """With an axis of candidates, and no more rows than are of use."""
        shards, rows, n_outputs = job.shards, np.concatenate(folds), data.y.shape[1]
        most = max(MOST_RESIDUALS // n_outputs, 200)
        kept = slice(None, None, -(-int(shards.total(len(rows))) // most))
        table = np.empty((len(rows[kept]), 4, len(self.kinds), n_outputs))
        table[:] = np.reshape(ABSENT, (4, 1, 1))

        def fill(entry: Entry, part: Job) -> Rounds[None]:
            held = yield from entry.trainer.hold_out(data.columns(entry.outputs), folds, part)
            own = np.flatnonzero(self.kinds == entry.kind)[: len(held.mean)]
            for k, array in enumerate(vars(held).values()):
                table[:, k, own, entry.outputs] = array[:, kept].swapaxes(0, 1)
            part.report(1)

        job.run(together(map(fill, self.entries, job.parts(len(self.entries)), strict=True)))
        numbers = np.column_stack([rows + shards.own_part(len(data.x)).start, fold_numbers(folds)])
        places, fold = shards.stack(numbers[kept]).T
        held = HeldOut(*self.job.ranks.first(shards.stack(table)).transpose(1, 2, 0, 3))
        fold = fold if len(folds) > 1 else fold_numbers([places])
        return Unseen(places, data[rows[kept]].joined(shards), held, fold)

    def _weigh(self, rows: np.ndarray) -> Weighing:
        """What these held-out rows call for."""
        found, n_outputs = self._all, self._all.data.y.shape[1]
        data, held = found.data[np.flatnonzero(rows)], found.held.map(lambda a: a[:, rows])
        precision = data.precisions(data.noise_levels())
        errors = (held.mean - data.y) * np.sqrt(precision / precision.mean(axis=0))
        claims = Claims.of(held.claimed, errors**2, found.folds[rows])
        errors *= np.sqrt(claims.gain(held.claimed))
        real, var = np.mean(errors**2, axis=1) + TINY, claims.usual[:, 0]
        if len(self.kinds) == 1:
            return Weighing(np.ones_like(claims.usual), claims, real[:, None])
        weights = np.transpose([stack_weights(errors[..., k], var[:, k]) for k in range(n_outputs)])
        # None is ruled out yet: it may have one lucky member, or be needed where another runs away.
        weights = np.maximum(weights, 0.1 / real / np.sum(1 / real, axis=0))
        return Weighing((weights / weights.sum(axis=0))[:, None], claims, real[:, None])

    def _anchor(self, weighing: Weighing) -> Array:
        """The least share of each candidate. The best that is no ensemble keeps a little of
        its precision's, to take over where an ensemble runs away."""
        if not self.ensembles.any() or self.ensembles.all():
            return np.zeros_like(weighing.errors)
        safe = np.where(self.ensembles[:, None, None], 0, 1 / weighing.errors)
        share = safe * (safe == safe.max(axis=0)) / np.sum(1 / weighing.errors, axis=0)
        return np.asarray(NEGLIGIBLE * share)

    def _shares(self, weighing: Weighing, claimed: Array) -> Array:
        """For members with these claims. They sum to one, and negligible ones are zero."""
        weights = weighing.of(claimed)
        weights *= weights >= NEGLIGIBLE * weights.max(axis=0)
        shares = np.maximum(weights / weights.sum(axis=0), self._anchor(weighing))
        return np.asarray(shares / shares.sum(axis=0))

    def _mix(self, weighing: Weighing, held: HeldOut) -> HeldOut:
        if len(self.kinds) == 1:
            return replace(held, claimed=weighing.expected(held.claimed)).map(
                operator.itemgetter(0)
            )
        weights = self._shares(weighing, held.claimed)
        totals = np.tensordot(np.unique(self.kinds)[:, None] == self.kinds, weights, 1)
        rule = Rule(self.kinds, weights, weights, weighing.reach(totals))
        spread = rule.spread(held.mean)[1]
        spread[self.kinds[self.ensembles]] += held.var[self.ensembles]
        mean, shares, _ = rule.shares(held.mean, spread)
        var = np.sum(shares * (held.var + (held.mean - mean) ** 2), axis=0)
        parts = held.noise, weighing.expected(held.claimed)
        return HeldOut(mean, var, *(np.sum(weights * part, axis=0) for part in parts))

    def predict_blind(self, data: Data, folds: Folds, job: Job) -> Unseen:
        """For further folds, which may overlap."""
        found = self._hold_out(data, folds, job)
        return found._replace(held=self._mix(self.weighing, found.held))

    def _finished(self, entry: Entry, wanted: Array, data: Data, job: Job) -> Rounds[_Group]:
        weighing, outputs = self.weighing, entry.outputs
        results = yield from entry.trainer.finish(data.columns(outputs), wanted, job)
        first, rows = int(np.argmax(self.kinds == entry.kind)), []
        share = len(results) ** (DIVERSITY - 1) if entry.trainer.is_ensemble else 1
        for _, candidate, claim, noise in results:
            at = first + candidate, 0, outputs
            usual, blind = weighing.claims.usual[at], self._all.held.noise[at[0], :, outputs]
            claimed = usual if claim is None else claim
            weight = share * weighing.of(claimed, at) * (wanted[candidate] > 0)
            level = blind.mean(axis=0) if noise is None else np.array([noise])
            floor = self._anchor(weighing)[at]
            rows.append([weight, floor, level, weighing.expected(claimed, at)])
        return _Group(entry, [result.member for result in results], *np.swapaxes(rows, 0, 1))

    def finish(self, data: Data, job: Job) -> tuple[Committee, Final]:
        """The candidates that carry weight, after they have taken in all the rows."""
        shares = self._shares(self.weighing, self.weighing.claims.least)  # with each at its best
        trainers = [
            self._finished(entry, wanted, data, part)
            for entry, part in zip(self.entries, job.parts(len(self.entries)), strict=True)
            if (wanted := shares[self.kinds == entry.kind, 0, entry.outputs]).any()
        ]
        groups, sums = job.run(together(trainers)), np.zeros((3, data.y.shape[1]))
        for group in groups:
            for k, each in enumerate([np.ones(1), group.noise, group.expected]):
                sums[k, group.entry.outputs] += np.sum(group.weights * each, axis=0)
        seats, totals = [], np.zeros((self.kinds[-1] + 1, data.y.shape[1]))
        for entry, members, weights, floors, *_ in groups:
            least = (job.settings.members or 3) if entry.trainer.is_ensemble else 1
            weights = np.maximum(weights / sums[0, entry.outputs], floors)
            work = VARIANCE_WORK * min(MANY_OUTPUTS / data.y.shape[1], 1)
            if data.y.shape[1] > MANY_OUTPUTS:
                members = [member.compact() for member in members]
            seats += _seated(members, weights, least, work, entry)
        for seat in seats:
            totals[seat.kind, seat.outputs] += seat.weight
        whole, (noise, expected) = totals.sum(axis=0), sums[1:] / sums[0]
        seats = [seat._replace(weight=seat.weight / whole[seat.outputs]) for seat in seats]
        gain = expected / self.unseen.held.claimed.mean(axis=0)
        # A blind network's variance stood for its whole error. Among several, their disagreement
        # counts the part that they do not share once more, while averaging removes it.
        distinct = np.ones(len(whole))
        for entry, _, weights, *_ in groups:
            if entry.trainer.is_ensemble:
                lost = weights.sum(axis=0) - np.linalg.norm(weights, axis=0)
                distinct[entry.outputs] -= lost / sums[0, entry.outputs]
        final = Final(noise, np.minimum(gain, 1), distinct)
        return Committee(tuple(seats), self.weighing.reach(totals / whole)), final


def _seated(
    members: Sequence[Member], weights: Array, least: int, most_work: float, entry: Entry
) -> list[Seat]:
    """At least that many of one kind's members, and the others if they carry weight.

    A variance costs parameters² a prediction, so the heaviest members keep theirs, as far as the
    kind's share of the work allows, and speak for the rest.
    """
    order = np.argsort(-weights.sum(axis=1), kind="stable")
    order = order[: max(least, np.sum(weights.max(axis=1) > NEGLIGIBLE / 2))]
    members, weights = [members[k] for k in order], weights[order]
    kind, first = entry.kind, entry.outputs.start
    work = np.cumsum([member.variance_work for member in members])
    count = max(1, int(np.sum(work <= most_work * weights.sum(axis=0).mean())))
    share = weights.sum(axis=0) / np.maximum(weights[:count].sum(axis=0), 1e-300)
    return [
        Seat(member, kind, first, weight, weight * share)
        if index < count
        else Seat(member.without_variance(), kind, first, weight, 0 * weight)
        for index, (member, weight) in enumerate(zip(members, weights, strict=True))
    ]
