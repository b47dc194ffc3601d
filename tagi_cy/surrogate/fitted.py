"""A calibrated committee between the user's units: what a fit produces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._core.model import Layerwise
from tagi_cy._core.runs import Columns
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._runtime.threads import map_rows
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, State
from tagi_cy.layers import Activation
from tagi_cy.surrogate.calibration import Calibration
from tagi_cy.surrogate.committee import Committee
from tagi_cy.surrogate.encoder import Encoder
from tagi_cy.surrogate.gaps import Gaps
from tagi_cy.surrogate.layerwise import between, fixed_network, side_by_side
from tagi_cy.surrogate.member import scaled_difference_var
from tagi_cy.surrogate.settings import Settings
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.validation import Validation

# Of rows in the user's units, with results that have the outputs along axis 1.
RowFunction = Callable[[Array], tuple[Array, ...]]
LEAST_BLOCK = 1024  # rows that repay a thread


@dataclass(frozen=True)
class Fitted:
    posterior: str
    encoder: Encoder
    transform: Transform
    committee: Committee
    calibration: Calibration
    gaps: Gaps | None
    cross_validation: Validation
    noise_known: bool
    n_rows: int  # at the latest fit, as is the next
    error: Array  # (Y,): the latent mean squared error to expect
    n_given: int  # the rows passed so far, skipped ones too
    runs: Table | None  # for an update to fit again from

    def over_rows(
        self, function: RowFunction, x: Any, columns: Columns, n_threads: int | None
    ) -> tuple[Array, ...]:
        widths = self.committee.widths
        table = check.as_rows(x, "x", widths[0], columns.input_names)
        check.require_finite(table, "x", columns.input_names)

        def run(rows: Array) -> tuple[Array, ...]:
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                arrays = function(rows)
            if not all(np.isfinite(array).all() for array in arrays):
                raise FloatingPointError("The result overflows: x is far outside the data.")
            return tuple(a[:, 0] if columns.flat and a.ndim == 2 else a for a in arrays)

        # Blocks are long enough for the work to outweigh Python's, and few rows still make several.
        least = LEAST_BLOCK // (
            1 if function == self.mean else 16 if function == self.jacobian_var else 4
        )
        size = widths[0] + widths[1] * len(self.committee.rule.kinds)
        block = min(max(len(table) // 64, least), 4 * least, max(2**20 // size, 32))
        with serial_blas:
            return map_rows(run, table, block, n_threads)

    def mean(self, x: Array) -> tuple[Array]:
        return (self.transform.restore(self.committee.mean(self.encoder(x))),)

    def latent(self, x: Array) -> tuple[Array, Array, Array]:
        """The latent mean, epistemic variance and noise variance."""
        mean, var = self.committee.moments(rows := self.encoder(x))
        var = self.calibration.epistemic_var(var)
        if self.gaps is not None:
            var += self.gaps(rows) ** 2 @ self.gaps.variances
        return mean, var, self.calibration.noise_at(rows)

    def moments(self, x: Array) -> tuple[Array, ...]:
        """The mean and the two variances; then the latent ones, unless the transform is linear."""
        (mean, var, noise), transform = self.latent(x), self.transform
        own = transform.restore(mean), transform.variance(mean, var)
        if len(transform.special) == 0:
            return *own, transform.variance(mean, noise)
        return *own, np.maximum(transform.variance(mean, var + noise) - own[1], 0), mean, var, noise

    def jacobian(self, x: Array) -> tuple[Array]:
        mean, slopes = self.committee.jacobian(self.encoder(x))
        return (slopes * (self.transform.slopes(mean)[..., None] * self.encoder.slopes(x)),)

    def _difference_var(self, a: Array, b: Array) -> Array:
        """Of a draw at the standardised rows a and b, with the transform linearised at each."""
        s, t = (
            self.transform.slopes(self.committee.mean(rows))
            if len(self.transform.special)
            else self.transform.slopes(rows)
            for rows in (a, b)
        )
        var = self.committee.difference_var(a, b, (s, t)) * self.calibration.epistemic
        var += (s - t) ** 2 * self.calibration.flat
        if self.gaps is not None:
            first, second, variances = self.gaps(a), self.gaps(b), self.gaps.variances
            own = first**2 @ variances, second**2 @ variances
            var += scaled_difference_var((s, t), own, (first - second) ** 2 @ variances)
        return np.maximum(var, 0)

    def jacobian_var(self, x: Array) -> tuple[Array]:
        """A deviation is linear in Gaussian weights, so its slope's variance is the limit of
        var(f(x + h) − f(x − h))/4h². At this h the limit is reached to about 1e-6."""
        step, rows = 1e-3, self.encoder(x)
        moves = step * np.eye(rows.shape[1])
        var = np.stack([self._difference_var(rows + h, rows - h) for h in moves], axis=2)
        return (var * (self.encoder.slopes(x) / (2 * step)) ** 2,)

    def draw(self, rng: np.random.Generator) -> RowFunction:
        with serial_blas:
            draw, size = self.committee.draw(rng), np.sqrt(self.calibration.epistemic)
        shift = rng.normal(0, np.sqrt(self.calibration.flat))
        unseen = rng.normal(0, np.sqrt(self.gaps.variances)) if self.gaps else np.zeros(0)

        def values(x: Array) -> tuple[Array]:
            mean, deviation = draw(rows := self.encoder(x))
            latent = mean + size * deviation + shift
            if self.gaps is not None:
                latent += self.gaps(rows) @ unseen
            return (self.transform.restore(latent),)

        return values

    def layerwise(self, activation: Activation) -> Layerwise:
        """The members side by side. If all around them is linear, it is folded in."""
        committee, inputs, outputs = self.committee, self.encoder.scaling, self.transform.scaling
        parts = [seat.member.layered() for seat in committee.seats]
        curved = len(self.encoder.logged) or len(self.transform.special)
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
            rows = self.encoder(x)
            return np.hstack([part.before(rows) if part.before else rows for part in parts])

        def after(g: Array) -> Array:
            edges = np.cumsum([len(seat.weight) for seat in committee.seats])[:-1]
            means = [
                p.after(own) if p.after else own
                for p, own in zip(parts, np.hsplit(g, edges), strict=True)
            ]
            return self.transform.restore(committee.rule.mean(committee.stacked(means, len(g))))

        return Layerwise(fixed_network(side_by_side(parts), activation), before, after)

    def state(self) -> State:
        return {
            name: part.state() if hasattr(part, "state") else part
            for name, part in vars(self).items()
        }

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Fitted:
        encoder, transform = (
            Encoder.from_state(state["encoder"]),
            Transform.from_state(state["transform"]),
        )
        committee = Committee.from_state(state["committee"], settings)
        widths = len(encoder.floor), len(transform.scaling.centre)
        if committee.widths != widths:
            raise ValueError("the members do not fit the columns")
        fitted = cls(
            *(str(state["posterior"]), encoder, transform, committee),
            Calibration.from_state(state["calibration"]),
            state["gaps"] and Gaps.from_state(state["gaps"]),
            Validation.from_state(state["cross_validation"]),
            bool(state["noise_known"]),
            check.whole_number(state["n_rows"], "n_rows"),
            check.shaped(state["error"], "error", widths[1:]),
            check.whole_number(state["n_given"], "n_given"),
            state["runs"] and Table.from_state(state["runs"], widths),
        )
        # Whatever else does not fit together shows in a prediction.
        middle = encoder.scaling.centre.copy()
        middle[encoder.logged] = np.exp(middle[encoder.logged])
        with serial_blas:
            moments = np.array(fitted.latent(np.tile(middle, (2, 1))))
        check.shaped(moments, "a prediction", (3, 2, widths[1]))
        check.require_finite(moments[0], "a prediction")
        check.require_non_negative(moments[1:], "a prediction's variance")
        return fitted
