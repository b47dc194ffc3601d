"""The front door: raw simulator runs in, calibrated predictions out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, final

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy import _validation as check
from tagi_cy._checkpoint import Checkpoint, Journal, PathLike, fingerprint
from tagi_cy._model import Layerwise, Model
from tagi_cy._progress import progress_bar
from tagi_cy._propagation import read_gaussian
from tagi_cy._ranks import Ranks
from tagi_cy._results import Moments, Prediction
from tagi_cy._runs import Columns, Runs, read_runs
from tagi_cy._runtime import serial_blas
from tagi_cy._types import Array, State
from tagi_cy.layers import GELU, Activation
from tagi_cy.surrogate.cubature import cubature
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.posterior import Data, Job
from tagi_cy.surrogate.scaling import Scaling
from tagi_cy.surrogate.settings import Settings, arguments_from_state
from tagi_cy.surrogate.validation import Validation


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
        activation: Activation | None = None,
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
        comm: Any = None,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60,
    ) -> Self:
        """Start afresh from the runs x (n, X) and y (n, Y) or (n,), in any units.

        `noise_std` is one number, or one for each output, row or entry; None learns it.
        `skip_failed` leaves out the rows with NaN or infinity and counts them in `n_skipped`.

        With an mpi4py `comm`, each rank passes its own rows and gets the same model. A `checkpoint`
        file is written about every `checkpoint_seconds`, and the same call resumes from it.
        """
        ranks, settings = Ranks(comm), self._settings
        runs = read_runs(x, y, noise_std, skip_failed, Columns(), ranks=ranks)
        start = self._state() | {"fitted": None, "columns": vars(Columns()), "n_skipped": 0}
        ranks.agree((fingerprint(start), checkpoint is None), "their settings, by fingerprint")
        if runs.n_total < 2:
            raise ValueError("A surrogate needs at least two runs to tell how wrong it is.")
        if noise_std is not None and settings.heteroscedastic:
            raise ValueError("heteroscedastic=True learns the noise: leave out noise_std.")
        journal = None
        if checkpoint is not None:
            task = start, runs.x, runs.y, runs.noise_std, runs.rows
            store = Checkpoint(checkpoint, checkpoint_seconds, "Surrogate", task, ranks)
            saved = store.load() or {}
            if saved.get("fitted"):
                self._commit(Fitted.from_state(saved["fitted"], settings), runs)
                return self
            journal = Journal(store, start, saved.get("journal", []))
        inputs = Scaling.choose(runs.used(runs.x), settings.x_scaling, "x_scaling", ranks)
        outputs = Scaling.choose(runs.used(runs.y), settings.y_scaling, "y_scaling", ranks)
        with progress_bar(100, "%", progress and not ranks.rank) as report, serial_blas:
            threads, data = ranks.threads(self.n_threads), _standardise(runs, inputs, outputs)
            job = Job(settings, self.seed, threads, lambda done: report(int(100 * done)), ranks)
            result = Fitted.of(data, inputs, outputs, runs.columns, replace(job, journal=journal))
        if ranks.size > 1:
            result = Fitted.from_state(ranks.first(result.state()), settings)
        self._commit(result, runs)
        if journal:
            journal.store.offer(self._state, last=True)
        return self

    def _commit(self, result: Fitted, runs: Runs) -> None:
        self._result, self._columns = result, runs.columns
        self.n_skipped = runs.n_skipped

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
                result = Fitted.of(whole, fitted.inputs, fitted.outputs, runs.columns, job)
            else:
                result = replace(fitted, posterior=fitted.posterior.updated(data, job))
        self._commit(result, runs)
        return self

    def _over_rows(
        self, function: Callable[[Array], tuple[Array, ...]], x: Any
    ) -> tuple[Array, ...]:
        return self._fitted.over_rows(function, x, self._columns, self.n_threads)

    def predict(self, x: ArrayLike) -> Prediction:
        """The outputs at x (n, X), in the user's units."""
        return Prediction(*self._over_rows(self._fitted.moments, x))

    def predict_mean(self, x: ArrayLike) -> Array:
        return self._over_rows(self._fitted.mean, x)[0]

    def jacobian(self, x: ArrayLike) -> Array:
        """(n, Y, X): the derivatives of the predicted mean."""
        return self._over_rows(self._fitted.jacobian, x)[0]

    def jacobian_var(self, x: ArrayLike) -> Array:
        return self._over_rows(self._fitted.jacobian_var, x)[0]

    def propagate(
        self, mean: ArrayLike, cov: ArrayLike | None = None, *, std: ArrayLike | None = None
    ) -> Moments:
        """The noise-free output's moments for Gaussian inputs, given as to `Network.propagate`.

        They come from a fixed set of points, as in the exported C. `tagi_cy.propagate` takes any
        distribution, and refines to a tolerance.
        """
        return cubature(self, read_gaussian(mean, cov, std, self.n_inputs, self.input_names))

    def layerwise(self) -> Layerwise:
        return self._fitted.layerwise(self._settings.activation)

    def expected_q2(self) -> Array:
        return np.atleast_1d(self.cross_validation.q2)

    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        """One noise-free function from the posterior. Draws have the mean and the
        `epistemic_var` of `predict`."""
        fitted, columns = self._fitted, self._columns
        values = fitted.draw(np.random.default_rng(check.whole_number(seed, "seed", least=0)))
        return lambda x: fitted.over_rows(values, x, columns, self.n_threads)[0]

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
        return {
            "settings": self._settings.state(),
            "seed": self.seed,
            "n_skipped": self.n_skipped,
            "columns": vars(self._columns),
            "fitted": self._result and self._result.state(),
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        model = cls(**arguments_from_state(state["settings"]), seed=state["seed"])
        if state["fitted"] is not None:
            model._result = Fitted.from_state(state["fitted"], model._settings)
            model._columns = Columns.from_state(state["columns"], model.n_inputs, model.n_outputs)
            model.n_skipped = state["n_skipped"]
        return model

    def __repr__(self) -> str:
        if self._result is None:
            return f"Surrogate(posterior={self.posterior!r}), not fitted"
        noise = "input-dependent" if self.heteroscedastic else "constant"
        return (
            f"Surrogate(posterior={self.posterior!r}): {self._result.posterior.describe()}, "
            f"{'known' if self._result.noise_known else noise} noise\n{self.cross_validation}"
        )
