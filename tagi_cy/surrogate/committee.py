"""The one rule by which members are combined, point by point.

Members come in kinds. With D the variance among a kind's means at a point, a member's share there
is its weight times 1/(1 + D/reach), normalised. So where a kind is at odds with itself far beyond
its usual error, as networks are between a grid's levels or when one runs away, the others take
over. That needs only the means, so a predicted mean never pays for a variance.

The variance is the members' own, averaged by their shares, plus their disagreement.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Generators, State
from tagi_cy.surrogate.data import Data, Job
from tagi_cy.surrogate.member import Member, restore_member, scaled_difference_var
from tagi_cy.surrogate.settings import Settings

# Of x: the mean (n, Y), and random deviations from it (draws, n, Y).
Draws = Callable[[Array], tuple[Array, Array]]


class Seat(NamedTuple):
    member: Member
    kind: int
    first: int  # of the outputs that it predicts
    weight: Array  # (W,)
    variance_weight: Array  # (W,): zero if it is kept without its variance

    @property
    def outputs(self) -> slice:
        return slice(self.first, self.first + len(self.weight))


@dataclass(frozen=True)
class Rule:
    """For means (slots, n, Y). Each output has at most one member in a slot."""

    kinds: np.ndarray  # (slots,), in order
    weights: Array  # (slots, 1, Y), as is the next
    variance_weights: Array
    reach: Array  # (kinds, 1, Y)

    @functools.cached_property
    def _membership(self) -> Array:
        return np.asarray(1.0 * (np.arange(len(self.reach))[:, None] == self.kinds))

    def _by_kind(self, values: Array) -> Array:
        sums = self._membership @ values.reshape(len(values), -1)
        return np.asarray(sums.reshape(len(sums), *values.shape[1:]))

    @functools.cached_property
    def _even(self) -> Array:
        """Shares within a kind. By the roots of the weights, a light member still has a say in D,
        and a failed one has none."""
        roots = np.sqrt(self.weights)
        return np.asarray(roots / np.maximum(self._by_kind(roots), 1e-300)[self.kinds])

    def spread(self, means: Array) -> tuple[Array, Array]:
        """Each mean's distance from its kind's average, and each kind's D."""
        apart = means - self._by_kind(self._even * means)[self.kinds]
        return apart, self._by_kind(self._even * apart**2)

    def trust(self, spread: Array) -> Array:
        return np.asarray((1 / (1 + spread / self.reach))[self.kinds])

    def mean(self, means: Array) -> Array:
        if len(means) == 1:
            return np.asarray(means[0])
        weights = self.weights * self.trust(self.spread(means)[1])
        return np.asarray(np.einsum("kny,kny->ny", weights, means) / weights.sum(axis=0))

    def shares(self, means: Array, spread: Array | None = None) -> tuple[Array, Array, Array]:
        """The combined mean, and each slot's share in it and in the members' own variance."""
        if len(means) == 1:
            return means[0], np.ones((1, 1, 1)), np.ones((1, 1, 1))
        trust = self.trust(self.spread(means)[1] if spread is None else spread)
        shares, own = (
            w * trust / np.sum(w * trust, 0) for w in (self.weights, self.variance_weights)
        )
        return np.einsum("kny,kny->ny", shares, means), shares, own

    def slopes(self, means: Array) -> Array:
        """The derivative of the combined mean by each slot's mean."""
        apart, spread = self.spread(means)
        mean, shares, _ = self.shares(means, spread)
        pull = self._by_kind(shares * (means - mean)) / (self.reach + spread)
        return np.asarray(shares - 2 * self._even * apart * pull[self.kinds])


@dataclass(frozen=True)
class Committee:
    seats: tuple[Seat, ...]
    reach: Array  # (kinds, Y)
    disagreement: float = 1  # the factor on it in the variance
    wanted: frozenset[int] | None = None  # the outputs whose members are run, if not all

    @functools.cached_property
    def slots(self) -> list[int]:
        """Of the seats."""
        taken = np.zeros(self.reach.shape, int)
        within = []
        for seat in self.seats:
            within.append(int(taken[seat.kind, seat.outputs].max()))
            taken[seat.kind, seat.outputs] += 1
        starts = [0, *itertools.accumulate(taken.max(axis=1).tolist())]
        return [starts[seat.kind] + place for seat, place in zip(self.seats, within, strict=True)]

    @functools.cached_property
    def rule(self) -> Rule:
        kinds = np.zeros(max(self.slots) + 1, int)
        weights = np.zeros((2, len(kinds), 1, self.widths[1]))
        for seat, slot in zip(self.seats, self.slots, strict=True):
            kinds[slot] = seat.kind
            weights[:, slot, 0, seat.outputs] = seat.weight, seat.variance_weight
        return Rule(kinds, weights[0], weights[1], self.reach[:, None])

    @property
    def widths(self) -> tuple[int, int]:
        return self.seats[0].member.widths[0], self.reach.shape[1]

    def stacked(self, parts: Sequence[Array | None], n: int) -> Array:
        """(slots, n, Y), from each seat's (n, W) or None."""
        if len(parts) == 1 and parts[0] is not None:
            return parts[0][None]
        table = np.zeros((len(self.rule.kinds), n, self.widths[1]))
        for seat, slot, part in zip(self.seats, self.slots, parts, strict=True):
            if part is not None:
                table[slot, :, seat.outputs] = part
        return table

    @functools.cached_property
    def _running(self) -> list[Member | None]:
        every, wanted = range(self.widths[1]), self.wanted
        return [
            seat.member if wanted is None or not wanted.isdisjoint(every[seat.outputs]) else None
            for seat in self.seats
        ]

    def _means(self, x: Array) -> Array:
        return self.stacked([each.mean(x) if each else None for each in self._running], len(x))

    @functools.cached_property
    def _has_variance(self) -> list[Member | None]:
        pairs = zip(self._running, self.seats, strict=True)
        return [member if seat.variance_weight.any() else None for member, seat in pairs]

    def _moments(self, x: Array) -> tuple[Array, Array]:
        pairs = [
            whole.moments(x) if whole else (member.mean(x) if member else None, None)
            for member, whole in zip(self._running, self._has_variance, strict=True)
        ]
        means, variances = (self.stacked(part, len(x)) for part in zip(*pairs, strict=True))
        return means, variances

    def _parts(self, means: Array) -> tuple[Array, Array, Array]:
        """The mean. A deviation from it is the sum over the slots of the member's own times the
        second array, and of a standard normal number times the third."""
        mean, shares, own = self.rule.shares(means)
        return mean, np.sqrt(own), np.sqrt(self.disagreement * shares) * (means - mean)

    def mean(self, x: Array) -> Array:
        return self.rule.mean(self._means(x))

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean and the uncalibrated epistemic variance."""
        means, variances = self._moments(x)
        if len(means) == 1:
            return means[0], variances[0]
        mean, scales, dissent = self._parts(means)
        return mean, np.sum(scales**2 * variances + dissent**2, axis=0)

    def jacobian(self, x: Array) -> tuple[Array, Array]:
        """The mean, and its derivatives (n, Y, X)."""
        means, total = self._means(x), np.zeros((len(x), *self.widths[::-1]))
        slopes = self.rule.slopes(means)[..., None]
        for seat, slot, member in zip(self.seats, self.slots, self._running, strict=True):
            if member:
                total[:, seat.outputs] += slopes[slot, :, seat.outputs] * member.jacobian(x)
        return self.rule.mean(means), total

    def difference_var(self, a: Array, b: Array, scales: tuple[Array, Array]) -> Array:
        """Of s times the deviation at a, less t times that at b, for the scales (s, t)."""
        (means, first_var), (others, second_var) = self._moments(a), self._moments(b)
        (_, s, first), (_, t, second) = self._parts(means), self._parts(others)
        own = [member.difference_var(a, b) if member else None for member in self._has_variance]
        var = scaled_difference_var(
            (s * scales[0], t * scales[1]), (first_var, second_var), self.stacked(own, len(a))
        )
        return np.asarray(np.sum(var + (scales[0] * first - scales[1] * second) ** 2, axis=0))

    def draws(self, rngs: Generators) -> Draws:
        deviations = [member.deviations(rngs) if member else None for member in self._has_variance]
        leanings = np.array([rng.normal(size=self.rule.weights[:, 0].shape) for rng in rngs])

        def values(x: Array) -> tuple[Array, Array]:
            mean, scales, dissent = self._parts(self._means(x))
            total = np.einsum("dky,kny->dny", leanings, dissent)
            scales = np.broadcast_to(scales, dissent.shape)
            for seat, slot, each in zip(self.seats, self.slots, deviations, strict=True):
                if each:
                    total[..., seat.outputs] += scales[slot, :, seat.outputs] * each(x)
            return mean, total

        return values

    def updated(self, every: Data | None, new: Data, job: Job) -> Committee:
        def update(seat: Seat) -> Seat:
            rows = every and every.columns(seat.outputs), new.columns(seat.outputs)
            return seat._replace(member=seat.member.updated(*rows, job))

        return replace(self, seats=tuple(parallel_map(update, self.seats, job.n_threads)))

    def describe(self) -> str:
        """The first output's members."""
        labels = [seat.member.label() for seat in self.seats if seat.first == 0]
        return ", ".join(f"{labels.count(label)} x {label}" for label in dict.fromkeys(labels))

    def description(self) -> State:
        """For the exported C."""
        members = [
            (
                member.description(),
                {
                    "group": kind,
                    "first": first,
                    "weight": weight,
                    "variance_weight": own[: own.any() * len(own)],
                },
            )
            for member, kind, first, weight, own in self.seats
        ]
        fields = {"inverse_reach": 1 / self.reach, "disagreement": self.disagreement}
        return fields | {"n_rows": self.widths[0], "members": members}

    def state(self) -> State:
        seats = [
            seat._asdict() | {"member": [seat.member.name, seat.member.state()]}
            for seat in self.seats
        ]
        return {"seats": seats, "reach": self.reach, "disagreement": self.disagreement}

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Committee:
        (n_kinds, n_outputs), seats = state["reach"].shape, []
        for stored in state["seats"]:
            member = restore_member(stored["member"], settings)
            width, keys = member.widths[1], ("weight", "variance_weight")
            kind = check.whole_number(stored["kind"], "kind", least=0, most=n_kinds - 1)
            first = check.whole_number(stored["first"], "first", least=0, most=n_outputs - width)
            weights = (check.shaped(stored[key], key, (width,)) for key in keys)
            seats.append(Seat(member, kind, first, *weights))
        if len({seat.member.widths[0] for seat in seats}) != 1:
            raise ValueError("the members do not fit the columns")
        return cls(tuple(seats), state["reach"], float(state["disagreement"]))
