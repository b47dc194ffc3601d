"""The front door: raw simulator runs in, calibrated predictions out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, final

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy import _validation as check
from tagi_cy._model import Model
from tagi_cy._progress import progress_bar
from tagi_cy._results import Prediction
from tagi_cy._runs import Columns, Runs, read_runs
from tagi_cy._runtime import map_rows, serial_blas
from tagi_cy._types import Array, State
from tagi_cy.layers import GELU, Layer
from tagi_cy.surrogate.calibration import Calibration, calibrate
from tagi_cy.surrogate.diagonal import DiagonalPosterior
from tagi_cy.surrogate.full import FullPosterior, Recipe
from tagi_cy.surrogate.last_layer import LastLayerPosterior
from tagi_cy.surrogate.noise_shape import find_noise_shape
from tagi_cy.surrogate.posterior import Data, HeldOut, Job, Posterior
from tagi_cy.surrogate.scaling import Scaling
from tagi_cy.surrogate.settings import Settings, arguments_from_state
from tagi_cy.surrogate.validation import Validation

POSTERIORS: dict[str, type[Posterior]] = {
    kind.name: kind for kind in (FullPosterior, LastLayerPosterior, DiagonalPosterior)
}


@dataclass(frozen=True)
class Fitted:
    inputs: Scaling
    outputs: Scaling
    posterior: Posterior
    calibration: Calibration
    cross_validation: Validation
    noise_known: bool
    n_rows: int  # when it was last calibrated


def _choose_posterior(data: Data, settings: Settings) -> str:
    if settings.posterior != "auto":
        return settings.posterior
    (n, n_inputs), n_outputs = data.x.shape, data.y.shape[1]
    # Each output has its own members, whose steps cost at least this much in overhead.
    work = n_outputs * max(Recipe.choose(n, n_inputs, settings).work, 2e10)
    affordable = n <= 20_000 and n_inputs <= 100 and work <= 4e12
    return "full" if affordable or settings.needs_full else "last_layer"


def _standardise(runs: Runs, inputs: Scaling, outputs: Scaling) -> Data:
    x, y = inputs.for_training(runs.used(runs.x)), outputs.for_training(runs.used(runs.y))
    if runs.noise_std is None:
        return Data(x, y, None, known=False)
    noise = outputs.noise_for_training(runs.used(runs.noise_std))
    return Data(x, y, np.broadcast_to(noise, y.shape), known=True)


@final
class Surrogate(Model):
    """A stand-in for a simulator, with intervals calibrated on held-out runs.

    It needs no settings. Each of these overrides a choice that is otherwise made from the data:

    - `posterior`: "full", "last_layer" or "diagonal".
    - `hidden` and `activation`: the hidden layers' widths, and their activation (GELU).
    - `members`, `warp`: under "full", the number of networks for each output, and whether they
      learn a logarithm-like warp of each input and of the output.
    - `prior_scale`: fixes the weights' prior std at this multiple of its starting value.
    - `iterations`: a fixed number of steps ("full") or epochs, with no early stop.
    - `heteroscedastic`: whether the learned noise depends on the inputs.
    - `x_scaling`, `y_scaling`: (centre, scale), in place of each column's mean and std.
    """

    def __init__(
        self,
        posterior: Literal["auto", "full", "last_layer", "diagonal"] = "auto",
        *,
        hidden: Sequence[int] | int | None = None,
        activation: Layer | None = None,
        members: int | None = None,
        warp: bool | None = None,
        prior_scale: float | None = None,
        iterations: int | None = None,
        heteroscedastic: bool | None = None,
        x_scaling: tuple[ArrayLike, ArrayLike] | None = None,
        y_scaling: tuple[ArrayLike, ArrayLike] | None = None,
        seed: int = 0,
        n_threads: int | None = None,
    ) -> None:
        super().__init__(seed, n_threads)
        self._settings = Settings.checked(
            posterior=posterior,
            hidden=hidden,
            activation=GELU() if activation is None else activation,
            members=members,
            warp=warp,
            prior_scale=prior_scale,
            iterations=iterations,
            heteroscedastic=heteroscedastic,
            x_scaling=x_scaling,
            y_scaling=y_scaling,
        )
        self._result: Fitted | None = None

    @property
    def _fitted(self) -> Fitted:
        if self._result is None:
            raise ValueError("This Surrogate is not fitted yet: call fit(x, y) first.")
        return self._result

    @property
    def posterior(self) -> str:
        """Once fitted, the posterior that was chosen."""
        return self._result.posterior.name if self._result else self._settings.posterior

    @property
    def heteroscedastic(self) -> bool:
        """Whether the fitted noise depends on the inputs."""
        return self._fitted.calibration.shape is not None

    @property
    def cross_validation(self) -> Validation:
        """Scores on the training runs, each predicted as if it had been held out."""
        return self._fitted.cross_validation

    @property
    def n_inputs(self) -> int:
        return len(self._fitted.inputs.centre)

    @property
    def n_outputs(self) -> int:
        return len(self._fitted.outputs.centre)

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noise_std: ArrayLike | None = None,
        *,
        skip_failed: bool = False,
        progress: bool = True,
    ) -> Self:
        """Start afresh from the runs x (n, X) and y (n, Y) or (n,), in any units.

        `noise_std` is one number, or one for each output, row or entry; None learns it.
        `skip_failed` leaves out the rows with NaN or infinity and counts them in `n_skipped`.
        """
        runs, settings = read_runs(x, y, noise_std, skip_failed, Columns()), self._settings
        if runs.n_used < 2:
            raise ValueError("A surrogate needs at least two runs to tell how wrong it is.")
        if noise_std is not None and settings.heteroscedastic:
            raise ValueError("heteroscedastic=True learns the noise: leave out noise_std.")
        inputs = Scaling.choose(runs.used(runs.x), settings.x_scaling, "x_scaling")
        outputs = Scaling.choose(runs.used(runs.y), settings.y_scaling, "y_scaling")
        with progress_bar(100, "%", progress) as report, serial_blas:
            job = Job(settings, self.seed, self.n_threads, lambda done: report(int(100 * done)))
            result = self._fit(
                _standardise(runs, inputs, outputs), inputs, outputs, runs.columns, job
            )
        self._commit(result, runs)
        return self

    @staticmethod
    def _fit(data: Data, inputs: Scaling, outputs: Scaling, columns: Columns, job: Job) -> Fitted:
        found = None

        def reweigh(held: HeldOut) -> Data:
            nonlocal found
            held = held.thinned()
            found = find_noise_shape(data[held.rows], held, job)
            return found[0].weigh(data) if found else data

        posterior, held = POSTERIORS[_choose_posterior(data, job.settings)].fit(data, job, reweigh)
        held = held.thinned()
        rows = data[held.rows]
        calibration, var = calibrate(rows, held, found)
        y, mean, var = outputs.restore(rows.y), outputs.restore(held.mean), var * outputs.scale**2
        scores = Validation.of(y, mean, var, columns.flat, columns.output_names)
        return Fitted(inputs, outputs, posterior, calibration, scores, data.known, len(data.x))

    def _commit(self, result: Fitted, runs: Runs) -> None:
        self._result, self._columns = result, runs.columns
        self.n_skipped = len(runs.x) - runs.n_used

    def _read(self, x: Any, y: Any, noise_std: Any, skip_failed: bool) -> Runs:
        widths = self.n_inputs, self.n_outputs
        runs = read_runs(x, y, noise_std, skip_failed, self._columns, widths)
        return replace(runs, columns=replace(self._columns, bounds=runs.columns.bounds))

    def update(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noise_std: ArrayLike | None = None,
        *,
        skip_failed: bool = False,
    ) -> Self:
        """Take in more runs, much faster than fitting again. Arguments as in `fit`.

        The calibration and `cross_validation` stay, until a "full" posterior's runs have doubled:
        then it fits again.
        """
        fitted, runs = self._fitted, self._read(x, y, noise_std, skip_failed)
        if fitted.noise_known != (noise_std is not None):
            raise ValueError("Pass noise_std to update if, and only if, it was passed to fit.")
        for name, table, scaling in ("x", runs.x, fitted.inputs), ("y", runs.y, fitted.outputs):
            scaling.require_constants(runs.used(table), name)
        data = _standardise(runs, fitted.inputs, fitted.outputs)
        job = Job(self._settings, self.seed, self.n_threads, lambda done: None)
        with serial_blas:
            if fitted.calibration.shape is not None:
                data = fitted.calibration.shape.weigh(data)
            whole = fitted.posterior.with_old_rows(data)
            if whole is not None and len(whole.x) >= 2 * fitted.n_rows:
                whole = whole if whole.known else replace(whole, noise=None)
                result = self._fit(whole, fitted.inputs, fitted.outputs, runs.columns, job)
            else:
                result = replace(fitted, posterior=fitted.posterior.updated(data, job))
        self._commit(result, runs)
        return self

    def _over_rows(
        self,
        function: Callable[[Array], tuple[Array, ...]],
        x: Any,
        fitted: Fitted,
        columns: Columns,
    ) -> tuple[Array, ...]:
        """A function of standardised rows, whose results have the outputs along their axis 1."""
        table = check.as_rows(x, "x", len(fitted.inputs.centre), columns.input_names)
        check.require_finite(table, "x", columns.input_names)

        def run(rows: Array) -> tuple[Array, ...]:
            with np.errstate(over="ignore", invalid="ignore"):
                arrays = function(fitted.inputs.standardise(rows))
            if not all(np.isfinite(array).all() for array in arrays):
                raise FloatingPointError(
                    "The result overflows: x is far outside the training data."
                )
            return tuple(array[:, 0] for array in arrays) if columns.flat else arrays

        return map_rows(run, table, table.shape[1] + len(fitted.outputs.centre), self.n_threads)

    def predict(self, x: ArrayLike) -> Prediction:
        """The outputs at x (n, X), in the user's units."""
        fitted = self._fitted
        calibration, units = fitted.calibration, fitted.outputs.scale**2

        def moments(rows: Array) -> tuple[Array, ...]:
            mean, var = fitted.posterior.moments(rows)
            noise = calibration.noise_at(rows)
            return (
                fitted.outputs.restore(mean),
                var * (calibration.epistemic * units),
                noise * units,
            )

        return Prediction(*self._over_rows(moments, x, fitted, self._columns))

    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        """One noise-free function from the posterior. Draws have the mean and the
        `epistemic_var` of `predict`."""
        fitted, columns = self._fitted, self._columns
        rng = np.random.default_rng(check.whole_number(seed, "seed", least=0))
        with serial_blas:
            draw, size = fitted.posterior.draw(rng), np.sqrt(fitted.calibration.epistemic)

        def values(rows: Array) -> tuple[Array]:
            mean, deviation = draw(rows)
            return (fitted.outputs.restore(mean + size * deviation),)

        return lambda x: self._over_rows(values, x, fitted, columns)[0]

    def validate(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noise_std: ArrayLike | None = None,
        *,
        skip_failed: bool = False,
    ) -> Validation:
        """Scores on runs that the model has not seen, whose own `noise_std` may be given."""
        runs = self._read(x, y, noise_std, skip_failed)
        truth, p = runs.used(runs.y), self.predict(runs.used(runs.x))
        mean, var, noise = (a.reshape(truth.shape) for a in (p.mean, p.epistemic_var, p.noise_var))
        if runs.noise_std is not None:
            noise = runs.used(runs.noise_std) ** 2
        return Validation.of(truth, mean, var + noise, self._columns.flat, self.output_names)

    def _state(self) -> State:
        state = {"settings": self._settings.state(), "seed": self.seed, "fitted": None}
        if (fitted := self._result) is None:
            return state
        return state | {
            "n_skipped": self.n_skipped,
            "columns": vars(self._columns),
            "fitted": vars(fitted)
            | {
                "inputs": vars(fitted.inputs),
                "outputs": vars(fitted.outputs),
                "posterior": [fitted.posterior.name, fitted.posterior.state()],
                "calibration": fitted.calibration.state(),
                "cross_validation": vars(fitted.cross_validation) | {"names": None},
            },
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        model = cls(**arguments_from_state(state["settings"]), seed=state["seed"])
        if (stored := state["fitted"]) is None:
            return model
        inputs, outputs = (Scaling.from_state(stored[key]) for key in ("inputs", "outputs"))
        model._columns = Columns.from_state(state["columns"], len(inputs.scale), len(outputs.scale))
        model.n_skipped = state["n_skipped"]
        name, posterior = stored["posterior"]
        model._result = Fitted(
            inputs,
            outputs,
            POSTERIORS[name].from_state(posterior, model._settings),
            Calibration.from_state(stored["calibration"]),
            Validation(**stored["cross_validation"] | {"names": model.output_names}),
            bool(stored["noise_known"]),
            stored["n_rows"],
        )
        if model._result.posterior.widths != (model.n_inputs, model.n_outputs):
            raise ValueError("the posterior does not fit the columns")
        return model

    def __repr__(self) -> str:
        if self._result is None:
            return f"Surrogate(posterior={self.posterior!r}), not fitted"
        noise = "input-dependent" if self.heteroscedastic else "constant"
        return (
            f"Surrogate(posterior={self.posterior!r}): {self._result.posterior.describe()}, "
            f"{'known' if self._result.noise_known else noise} noise\n{self.cross_validation}"
        )
