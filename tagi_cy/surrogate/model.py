"""The front door: raw simulator runs in, calibrated predictions out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, final

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.cubature import TOLERANCE, checked_tolerance, warn_if_missed
from tagi_cy._core.model import Layerwise, SavedModel
from tagi_cy._core.propagation import read_gaussian
from tagi_cy._core.runs import Columns, Runs, read_runs
from tagi_cy._io.checkpoint import Checkpoint, Journal, PathLike, fingerprint
from tagi_cy._results import Moments, Prediction
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.progress import progress_bar
from tagi_cy._utils.types import Array, State
from tagi_cy.layers import GELU, Activation
from tagi_cy.surrogate.cubature import cubature
from tagi_cy.surrogate.data import Job
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.fitting import fit, score
from tagi_cy.surrogate.settings import Settings, arguments_from_state
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.updating import latent_predictions, update
from tagi_cy.surrogate.validation import Validation

Ends = tuple[float | None, float | None]


def _outcomes(transform: Transform, latent: Sequence[Array], score: Any, noise: bool) -> Array:
    values = latent[0] + score * np.sqrt(latent[1] + noise * latent[2])
    return transform.restore(values.reshape(len(values), len(transform.scaling.scale))).reshape(
        values.shape
    )


@final
class Surrogate(SavedModel):
    """A surrogate of a simulator, with intervals calibrated on held-out runs.

    It needs no settings. Each parameter but `output_bounds` overrides a choice that is otherwise
    made from the data.

    Parameters
    ----------
    posterior : {"auto", "full", "last_layer", "diagonal"}
        "full" gives each output small networks and Gaussian processes. The others have one wide
        network for all the outputs.
    output_bounds : pair, or dict of pairs by output name or position, optional
        The least and greatest value that an output can take; None leaves an end open. Means,
        intervals and draws keep to them.
    hidden : int or sequence of int, optional
        The networks' hidden widths. With ``warp=False``, those networks are the only members.
    activation : Activation, optional
        The networks' activation, GELU by default.
    members : int, optional
        Under "full", the number of small networks for each output.
    warp : bool, optional
        False turns off the learned warps and the logarithms of inputs and outputs.
    prior_scale : float, optional
        Fixes the weights' prior std at this multiple of its starting value.
    iterations : int, optional
        The networks' steps ("full") or epochs, with no early stop.
    heteroscedastic : bool, optional
        Whether the learned noise depends on the inputs.
    x_scaling, y_scaling : (centre, scale), optional
        In place of each column's mean and std, and of any logarithm.
    seed : int
        Of the folds and the starting weights.
    n_threads : int, optional
        The most threads to use. It changes no result.
    """

    def __init__(
        self,
        posterior: Literal["auto", "full", "last_layer", "diagonal"] = "auto",
        *,
        output_bounds: Ends | Mapping[Any, Ends | None] | None = None,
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
            output_bounds=output_bounds,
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
        return self._result.posterior if self._result else self._settings.posterior

    @property
    def heteroscedastic(self) -> bool:
        """Whether the fitted noise depends on the inputs."""
        return self._fitted.calibration.shape is not None

    @property
    def cross_validation(self) -> Validation:
        """Scores on the training runs, each predicted by models that never saw it."""
        return self._fitted.cross_validation

    @property
    def n_inputs(self) -> int:
        return self._fitted.committee.widths[0]

    @property
    def n_outputs(self) -> int:
        return self._fitted.committee.widths[1]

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
        ranks.together(lambda: self._require_bounds(runs))
        journal = None
        if checkpoint is not None:
            task = start, runs.x, runs.y, runs.noise_std, runs.rows
            store = Checkpoint(checkpoint, checkpoint_seconds, "Surrogate", task, ranks)
            saved = store.load() or {}
            if saved.get("fitted"):
                self._commit(Fitted.from_state(saved["fitted"], settings), runs)
                return self
            journal = Journal(store, start, saved.get("journal", []))
        with progress_bar(100, "%", progress and not ranks.rank) as report, serial_blas:
            threads, n_given = ranks.threads(self.n_threads), int(ranks.total(len(runs.x)))
            job = Job(settings, self.seed, threads, lambda done: report(int(100 * done)), ranks)
            result = fit(Table.of(runs), n_given, runs.columns, replace(job, journal=journal))
        if ranks.size > 1:
            result = Fitted.from_state(ranks.first(result.state()), settings)
        self._commit(result, runs)
        if journal:
            journal.store.offer(self._state, last=True)
        return self

    def _require_bounds(self, runs: Runs) -> None:
        if self._settings.output_bounds is None:
            return
        names, table = runs.columns.output_names, Table.of(replace(runs, ranks=Ranks()))
        low, high = self._settings.bounds(table.y.shape[1], names)
        for row, k in np.argwhere((table.y < low) | (table.y > high))[:1]:
            raise ValueError(
                f"y has {table.y[row, k]:g} at row {table.numbers[row]}, column "
                f"{repr(names[k]) if names else k}, outside its output_bounds of {low[k]:g} to "
                f"{high[k]:g}."
            )

    def _job(self) -> Job:
        return Job(self._settings, self.seed, self.n_threads)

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
        """Take in more runs. Arguments as in `fit`.

        A few runs that the model expected are absorbed, much faster than by fitting again, and
        join `cross_validation` as it predicted them. Otherwise it fits again from all the runs.
        """
        fitted, runs = self._fitted, self._read(x, y, noise_std, skip_failed)
        if fitted.noise_known != (noise_std is not None):
            raise ValueError("Pass noise_std to update if, and only if, it was passed to fit.")
        self._require_bounds(runs)
        new, n_given = Table.of(runs, fitted.n_given), fitted.n_given + len(runs.x)
        with serial_blas:
            result = update(fitted, new, n_given, runs.columns, self._job())
        self._commit(result, runs)
        return self

    def _over_rows(
        self, function: Callable[[Array], tuple[Array, ...]], x: Any
    ) -> tuple[Array, ...]:
        return self._fitted.over_rows(function, x, self._columns, self.n_threads)

    def predict(self, x: ArrayLike) -> Prediction:
        """The outputs at x (n, X), in the user's units."""
        fitted = self._fitted
        mean, var, noise, *latent = self._over_rows(fitted.moments, x)
        outcomes = functools.partial(_outcomes, fitted.transform, latent) if latent else None
        return Prediction(mean, var, noise, outcomes=outcomes)

    def predict_mean(self, x: ArrayLike) -> Array:
        return self._over_rows(self._fitted.mean, x)[0]

    def jacobian(self, x: ArrayLike) -> Array:
        """(n, Y, X): the derivatives of the predicted mean."""
        return self._over_rows(self._fitted.jacobian, x)[0]

    def jacobian_var(self, x: ArrayLike) -> Array:
        return self._over_rows(self._fitted.jacobian_var, x)[0]

    def propagate(
        self,
        mean: ArrayLike,
        cov: ArrayLike | None = None,
        *,
        std: ArrayLike | None = None,
        tolerance: float = TOLERANCE,
    ) -> Moments:
        """The noise-free output's moments for Gaussian inputs. The arguments are those of
        `Network.propagate`. `tagi_cy.propagate` takes any distribution."""
        inputs = read_gaussian(mean, cov, std, self.n_inputs, self.input_names, self.n_threads)
        result = cubature(self, inputs, checked_tolerance(tolerance))
        warn_if_missed(result.error, tolerance)
        return result

    def layerwise(self) -> Layerwise:
        return self._fitted.layerwise(self._settings.activation)

    def expected_q2(self) -> Array:
        return np.asarray(np.atleast_1d(self.cross_validation.q2))

    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        """One noise-free function from the posterior. Draws scatter about the mean of
        `predict` by its `epistemic_var`."""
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
        table, fitted = Table.of(runs), self._fitted
        mean, var = latent_predictions(fitted, table, self._job())
        scores = score(table.y, mean, var, fitted.transform, self._columns)
        return scores.at_rows(table.numbers, len(runs.x))

    def _state(self) -> State:
        return {
            "settings": self._settings.state(),
            "seed": self.seed,
            "n_skipped": self.n_skipped,
            "columns": vars(self._columns),
            "fitted": self._result and self._result.state(),
        }

    @classmethod
    def _rebuilt(cls, state: State) -> Self:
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
            f"Surrogate(posterior={self.posterior!r}): {self._result.committee.describe()}, "
            f"{'known' if self._result.noise_known else noise} noise\n{self.cross_validation}"
        )
