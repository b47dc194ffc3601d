"""A calibrated committee between the user's units.

Above the lowest fidelity, an output's members may see one more input, its guide: the latent mean
of the fidelity below.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import final, override

import numpy as np

from tagi_cy._core.model import Layerwise
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Generators, Indices, State
from tagi_cy.layers import Activation
from tagi_cy.surrogate.calibration import Calibration
from tagi_cy.surrogate.committee import Committee
from tagi_cy.surrogate.encoder import Encoder
from tagi_cy.surrogate.extent import Extent, widening
from tagi_cy.surrogate.gaps import Gaps
from tagi_cy.surrogate.layerwise import between, fixed_network, side_by_side
from tagi_cy.surrogate.member import scaled_difference_var
from tagi_cy.surrogate.predictor import Predictor
from tagi_cy.surrogate.selection import Selection
from tagi_cy.surrogate.settings import Settings


@final
@dataclass(frozen=True, kw_only=True)
class Fitted(Predictor):
    posterior: str
    encoder: Encoder
    guided: Indices  # the outputs whose guides follow the encoded inputs
    committee: Committee
    calibration: Calibration
    extent: Extent | None  # None if the model was saved without one
    gaps: Gaps | None

    @property
    @override
    def widths(self) -> tuple[int, int]:
        return len(self.encoder.floor), self.committee.widths[1]

    @property
    @override
    def row_size(self) -> int:
        n_inputs, n_outputs = self.committee.widths
        return n_inputs + n_outputs * len(self.committee.rule.kinds)

    @property
    def heteroscedastic(self) -> bool:
        return self.calibration.shape is not None

    @property
    def _guide(self) -> Fitted | None:
        return self.lower if len(self.guided) else None

    @override
    def narrowed(self, outputs: Indices) -> Selection:
        committee = replace(self.committee, wanted=frozenset(outputs.tolist()))
        return Selection.of(self, replace(self, committee=committee), outputs)

    def _rows(self, x: Array, below: Array) -> Array:
        return np.ascontiguousarray(np.hstack([self.encoder(x), below[:, self.guided]]))

    def encode(self, x: Array) -> Array:
        """What the members see."""
        return self._rows(x, self._guide.latent_mean(x)) if self._guide else self.encoder(x)

    @override
    def latent_mean(self, x: Array) -> Array:
        return self.committee.mean(self.encode(x))

    def shifted(self, rows: Array, move: Array) -> Array:
        """The latent mean once the lower fidelity's has moved by (n, Y)."""
        rows = rows.copy()
        rows[:, self.encoder.width :] += move[:, self.guided]
        return self.committee.mean(rows)

    def passed_on(self, rows: Array, var: Array) -> Array:
        """What a latent variance of the lower fidelity causes here, by the secant over ±1 std."""
        return ((self.shifted(rows, std := np.sqrt(var)) - self.shifted(rows, -std)) / 2) ** 2

    def _beyond(self, x: Array, rows: Array) -> tuple[Indices, Array]:
        """The points that lie beyond the runs, and the share of the digits lost at each."""
        lost = self.extent.lost(x, rows) if self.extent else np.zeros((0, 1))
        return (far := np.flatnonzero(lost)), lost[far]

    def _own(self, x: Array, rows: Array) -> tuple[Array, Array]:
        (mean, var), (far, lost) = self.committee.moments(rows), self._beyond(x, rows)
        var = self.calibration.epistemic_var(var)
        var[far] *= widening(lost, mean[far], var[far])
        if self.gaps is not None:
            var += self.gaps(rows) ** 2 @ self.gaps.variances
        return mean, var

    def _stretch(self, x: Array, rows: Array) -> Array:
        """The factor on a calibrated deviation. Only rows beyond the runs pay for a variance."""
        factors, (far, lost) = np.ones((len(x), self.widths[1])), self._beyond(x, rows)
        if len(far):
            mean, var = self.committee.moments(rows[far])
            factors[far] = widening(lost, mean, self.calibration.epistemic_var(var))
        return np.sqrt(factors)

    @override
    def latent(self, x: Array) -> tuple[Array, Array, Array]:
        if self._guide is None:
            return *self._own(x, rows := self.encoder(x)), self.calibration.noise_at(rows)
        below, uncertain, _ = self._guide.latent(x)
        mean, var = self._own(x, rows := self._rows(x, below))
        return mean, var + self.passed_on(rows, uncertain), self.calibration.noise_at(rows)

    @override
    def inherited(self, x: Array) -> list[Array]:
        if self._guide is None:
            return [np.zeros((len(x), self.widths[1]))] * (len(self.levels) - 1)
        below, var, _ = self._guide.latent(x)
        return [self.passed_on(self._rows(x, below), v) for v in (*self._guide.inherited(x), var)]

    @override
    def independent_noise(self, x: Array, noise: Array) -> Array:
        return noise * self.noise_known

    @override
    def latent_jacobian(self, x: Array) -> tuple[Array, Array]:
        below = self._guide.latent_jacobian(x) if self._guide else None
        mean, slopes = self.committee.jacobian(
            self._rows(x, below[0]) if below else self.encoder(x)
        )
        own = slopes[..., : x.shape[1]] * self.encoder.slopes(x)
        if below:
            own += slopes[..., self.encoder.width :] @ below[1][:, self.guided]
        return mean, own

    def _difference_var(self, x: Array, a: Array, b: Array) -> Array:
        """Of a draw at the standardised rows a and b near x, with the transform linearised at
        each."""
        s, t = (
            self.transform.slopes(self.committee.mean(rows))
            if len(self.transform.special)
            else self.transform.slopes(rows)
            for rows in (a, b)
        )
        wide = s * self._stretch(x, a), t * self._stretch(x, b)
        var = self.committee.difference_var(a, b, wide) * self.calibration.epistemic
        var += (wide[0] - wide[1]) ** 2 * self.calibration.flat
        if self.gaps is not None:
            first, second, variances = self.gaps(a), self.gaps(b), self.gaps.variances
            own = first**2 @ variances, second**2 @ variances
            var += scaled_difference_var((s, t), own, (first - second) ** 2 @ variances)
        return np.maximum(var, 0)

    @override
    def jacobian_var(self, x: Array) -> tuple[Array]:
        """A deviation is linear in Gaussian weights, so its slope's variance is the limit of
        var(f(x + h) − f(x − h))/4h². At this h the limit is reached to about 1e-6."""
        step, rows, guide, first = 1e-3, self.encode(x), self._guide, self.encoder.width
        slopes, var = self.encoder.slopes(x), np.empty((len(x), *self.widths[::-1]))
        if guide:
            below, leanings = guide.latent_jacobian(x)
            leanings = leanings[:, self.guided] / np.where(slopes > 0, slopes, np.inf)
        for k in range(x.shape[1]):
            move = np.zeros(rows.shape)
            move[:, k], move[:, first:] = step, step * leanings[..., k] if guide else 0
            var[..., k] = self._difference_var(x, rows + move, rows - move)
        var *= (slopes / (2 * step)) ** 2
        if guide:
            scales = self.transform.slopes(self.committee.mean(rows)), guide.transform.slopes(below)
            gain = self.passed_on(rows, np.full(below.shape, step**2)) / step**2
            gain *= (scales[0] / np.where(scales[1] > 0, scales[1], np.inf)) ** 2
            var += gain[..., None] * guide.jacobian_var(x)[0]
        return (var,)

    @override
    def latent_draws(self, rngs: Generators) -> Callable[[Array], Array]:
        draws, size = self.committee.draws(rngs), np.sqrt(self.calibration.epistemic)
        shifts = np.array([[rng.normal(0, np.sqrt(self.calibration.flat))] for rng in rngs])
        unseen = [rng.normal(0, np.sqrt(self.gaps.variances)) for rng in rngs] if self.gaps else []
        below = self._guide.latent_draws(rngs) if self._guide else None

        def values(x: Array) -> Array:
            mean, deviations = draws(rows := self.encode(x))
            deviations = (size * deviations + shifts) * self._stretch(x, rows)
            if self.gaps is not None:
                deviations += self.gaps(rows) @ np.array(unseen)
            if self.modes is not None:
                std = np.sqrt(self._own(x, rows)[1]) + 1e-300
                deviations = std * ((deviations / std)[..., : len(self.modes)] @ self.modes)
            if below:
                mean = np.array([self.committee.mean(self._rows(x, each)) for each in below(x)])
            return np.asarray(mean + deviations)

        return values

    @override
    def layerwise(self, activation: Activation) -> Layerwise:
        """The members side by side. If all around them is linear, it is folded in."""
        committee, inputs, outputs = self.committee, self.encoder.scaling, self.transform.scaling
        parts = [seat.member.layered() for seat in committee.seats]
        curved = len(self.encoder.logged) or len(self.transform.special)
        curved = curved or committee.widths[0] > self.widths[0]
        if not (
            curved or np.isfinite(committee.reach).any() or any(p.before or p.after for p in parts)
        ):
            entry, n = (
                (np.diag(inputs.inverse), -inputs.centre * inputs.inverse),
                len(outputs.scale),
            )
            stacks = [
                between(entry, stack, (mixing * outputs.scale, np.zeros(n)))
                for seat, part in zip(committee.seats, parts, strict=True)
                for mixing in [np.eye(len(seat.weight), n, seat.first) * seat.weight[:, None]]
                for stack in part.stacks
            ]
            stacks[0][-1][-1] += outputs.centre
            return Layerwise(fixed_network(stacks, activation))

        def before(x: Array) -> Array:
            rows = self.encode(x)
            return np.hstack([part.before(rows) if part.before else rows for part in parts])

        def after(g: Array) -> Array:
            edges = np.cumsum([len(seat.weight) for seat in committee.seats])[:-1]
            means = [
                p.after(own) if p.after else own
                for p, own in zip(parts, np.hsplit(g, edges), strict=True)
            ]
            return self.transform.restore(committee.rule.mean(committee.stacked(means, len(g))))

        return Layerwise(fixed_network(side_by_side(parts), activation), before, after)

    def describe(self) -> str:
        return self.committee.describe()

    def description(self) -> State:
        """For the exported C, in the names of the template's `Model`."""
        fields: State = {"lower": self._guide, "n_guides": len(self.guided), "guides": self.guided}
        parts = self.encoder, self.transform, self.committee, self.calibration
        for part in *parts, self.extent, self.gaps:
            fields |= part.description() if part else {}
        return fields

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Fitted:
        encoder = Encoder.from_state(state["encoder"])
        fitted = cls(
            **cls._shared_fields(state, len(encoder.floor)),
            lower=state["lower"] and cls.from_state(state["lower"], settings),
            posterior=str(state["posterior"]),
            encoder=encoder,
            guided=np.arange(len(state["error"]))[state["guided"]],
            committee=Committee.from_state(state["committee"], settings),
            calibration=Calibration.from_state(state["calibration"]),
            extent=state["extent"] and Extent.from_state(state["extent"], len(encoder.floor)),
            gaps=state["gaps"] and Gaps.from_state(state["gaps"]),
        )
        n_guides = len(fitted.guided) if fitted.lower else 0
        if fitted.committee.widths != (encoder.width + n_guides, len(fitted.error)):
            raise ValueError("the members do not fit the columns")
        check.whole_number(len(fitted.guided), "the number of guides", 0, n_guides)
        return fitted._checked(encoder.middle)
