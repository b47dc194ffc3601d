"""A calibrated posterior between the user's units: what a fit produces."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tagi_cy import _validation as check
from tagi_cy._kernels.linearise import warp
from tagi_cy._model import Layerwise
from tagi_cy._ranks import ALONE
from tagi_cy._runs import Columns
from tagi_cy._runtime import kernel_table, map_rows, serial_blas
from tagi_cy._types import Array, State
from tagi_cy.layers import Activation
from tagi_cy.surrogate.calibration import Calibration, calibrate
from tagi_cy.surrogate.diagonal import FEW, DiagonalPosterior
from tagi_cy.surrogate.full import FullPosterior, Recipe
from tagi_cy.surrogate.last_layer import LastLayerPosterior
from tagi_cy.surrogate.layerwise import between, fixed_network
from tagi_cy.surrogate.noise_shape import find_noise_shape
from tagi_cy.surrogate.posterior import Data, HeldOut, Job, Posterior
from tagi_cy.surrogate.scaling import Scaling
from tagi_cy.surrogate.settings import Settings
from tagi_cy.surrogate.validation import Validation

POSTERIORS: dict[str, type[Posterior]] = {
    kind.name: kind for kind in (FullPosterior, LastLayerPosterior, DiagonalPosterior)
}
# Of standardised rows, with results in the user's units that have the outputs along axis 1.
RowFunction = Callable[[Array], tuple[Array, ...]]


def _choose_posterior(n: int, data: Data, settings: Settings) -> str:
    if settings.posterior != "auto":
        return settings.posterior
    n_inputs, n_outputs = data.x.shape[1], data.y.shape[1]
    # Each output has its own members, whose steps cost at least this much in overhead.
    work = n_outputs * max(Recipe.choose(n, n_inputs, settings).work, 2e10)
    affordable = n <= 20_000 and n_inputs <= 100 and work <= 4e12
    return "full" if affordable or settings.needs_full else "last_layer"


@dataclass(frozen=True)
class Fitted:
    inputs: Scaling
    outputs: Scaling
    posterior: Posterior
    calibration: Calibration
    cross_validation: Validation
    noise_known: bool
    n_rows: int  # when it was last calibrated

    @classmethod
    def of(
        cls, data: Data, inputs: Scaling, outputs: Scaling, columns: Columns, job: Job
    ) -> "Fitted":
        n, found = int(job.shards.total(len(data.x))), None
        name = _choose_posterior(n, data, job.settings)
        if name == "full" or n < FEW:
            data, job = data.joined(job.shards), replace(job, shards=ALONE, helpers=job.shards)

        def reweigh(held: HeldOut) -> Data:
            nonlocal found
            found = find_noise_shape(*held.thinned(data, job.shards), job)
            return found[0].weigh(data) if found else data

        posterior, held = POSTERIORS[name].fit(data, job, reweigh)
        rows, held = held.thinned(data, job.shards)
        calibration, var = calibrate(rows, held, found)
        y, mean, var = outputs.restore(rows.y), outputs.restore(held.mean), var * outputs.scale**2
        scores = Validation.of(y, mean, var, columns.flat, columns.output_names)
        return cls(inputs, outputs, posterior, calibration, scores, data.known, n)

    def over_rows(
        self, function: RowFunction, x: Any, columns: Columns, n_threads: int | None
    ) -> tuple[Array, ...]:
        table = check.as_rows(x, "x", len(self.inputs.centre), columns.input_names)
        check.require_finite(table, "x", columns.input_names)

        def run(rows: Array) -> tuple[Array, ...]:
            with np.errstate(over="ignore", invalid="ignore"):
                arrays = function(self.inputs.standardise(rows))
            if not all(np.isfinite(array).all() for array in arrays):
                raise FloatingPointError("The result overflows: x is far outside the data.")
            return tuple(a[:, 0] if columns.flat and a.ndim == 2 else a for a in arrays)

        # Blocks are long enough for the work to outweigh Python's, and few rows still make several.
        least = self.posterior.least_block // (8 if function == self.jacobian_var else 1)
        block = min(max(len(table) // 16, least), 4096, 2**19 // sum(self.posterior.widths))
        with serial_blas:
            return map_rows(run, table, block, n_threads)

    def mean(self, rows: Array) -> tuple[Array]:
        return (self.outputs.restore(self.posterior.mean(rows)),)

    def moments(self, rows: Array) -> tuple[Array, Array, Array]:
        (mean, var), units = self.posterior.moments(rows), self.outputs.scale**2
        var = var * (self.calibration.epistemic * units) + self.calibration.flat * units
        return self.outputs.restore(mean), var, self.calibration.noise_at(rows) * units

    def jacobian(self, rows: Array) -> tuple[Array]:
        return (self.posterior.jacobian(rows) * np.outer(self.outputs.scale, self.inputs.inverse),)

    def jacobian_var(self, rows: Array) -> tuple[Array]:
        """A deviation is linear in Gaussian weights, so its slope's variance is the limit of
        var(f(x + h) − f(x − h))/4h². At this h the limit is reached to about 1e-6."""
        step = 1e-3
        moves = step * np.eye(rows.shape[1])
        var = np.stack([self.posterior.difference_var(rows + h, rows - h) for h in moves], axis=2)
        units = np.outer(self.outputs.scale, self.inputs.inverse) / (2 * step)
        return (var * self.calibration.epistemic[:, None] * units**2,)

    def draw(self, rng: np.random.Generator) -> RowFunction:
        with serial_blas:
            draw, size = self.posterior.draw(rng), np.sqrt(self.calibration.epistemic)
        shift = rng.normal(0, np.sqrt(self.calibration.flat))

        def values(rows: Array) -> tuple[Array]:
            mean, deviation = draw(rows)
            return (self.outputs.restore(mean + size * deviation + shift),)

        return values

    def layerwise(self, activation: Activation) -> Layerwise:
        stack, mixing, bends = self.posterior.layerwise()
        copies = (len(stack[0]) - 1) // len(self.inputs.centre)
        if bends is not None:
            table = kernel_table(check.FLOATS[0])
            return Layerwise(
                fixed_network(stack, activation),
                lambda x: warp(table, np.tile(self.inputs.standardise(x), copies), bends[0], False),
                lambda g: self.outputs.restore(
                    warp(table, np.array(g, order="C"), bends[1], True) @ mixing
                ),
            )
        spread = np.tile(np.diag(self.inputs.inverse), copies)
        before = spread, -self.inputs.centre @ spread
        after = mixing * self.outputs.scale, self.outputs.centre
        return Layerwise(fixed_network(between(before, stack, after), activation))

    def state(self) -> State:
        return vars(self) | {
            "inputs": vars(self.inputs),
            "outputs": vars(self.outputs),
            "posterior": [self.posterior.name, self.posterior.state()],
            "calibration": self.calibration.state(),
            "cross_validation": vars(self.cross_validation),
        }

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> "Fitted":
        inputs, outputs = (Scaling.from_state(state[key]) for key in ("inputs", "outputs"))
        name, stored = state["posterior"]
        posterior = POSTERIORS[name].from_state(stored, settings)
        if posterior.widths != (len(inputs.centre), len(outputs.centre)):
            raise ValueError("the posterior does not fit the columns")
        scores = dict(state["cross_validation"])
        scores["names"] = scores["names"] and tuple(scores["names"])
        fitted = cls(
            inputs,
            outputs,
            posterior,
            Calibration.from_state(state["calibration"]),
            Validation(**scores),
            bool(state["noise_known"]),
            check.whole_number(state["n_rows"], "n_rows"),
        )
        # Whatever else does not fit together shows in a prediction.
        with serial_blas:
            moments = np.array(fitted.moments(inputs.standardise(np.tile(inputs.centre, (2, 1)))))
        check.shaped(moments, "a prediction", (3, 2, len(outputs.centre)))
        check.require_finite(moments[0], "a prediction")
        check.require_non_negative(moments[1:], "a prediction's variance")
        return fitted
