"""The front door: raw simulator runs in, calibrated predictions out."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, final

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.categories import encode
from tagi_cy._core.cubature import TOLERANCE, checked_tolerance, warn_if_missed
from tagi_cy._core.model import KeptRuns, Layerwise, ReliabilityWarning, SavedModel
from tagi_cy._core.propagation import read_gaussian
from tagi_cy._core.runs import Columns, Runs, read_runs, remembered
from tagi_cy._io.checkpoint import Checkpoint, Journal, PathLike, fingerprint
from tagi_cy._results import Moments, Prediction
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.progress import progress_bar
from tagi_cy._utils.types import Array, Names, State
from tagi_cy.layers import GELU, Activation
from tagi_cy.surrogate.cubature import cubature
from tagi_cy.surrogate.data import Job
from tagi_cy.surrogate.field import Field
from tagi_cy.surrogate.field_fitting import fit_any
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.fitting import WRONG_GRADIENTS, score
from tagi_cy.surrogate.narrowed import PredictorModel
from tagi_cy.surrogate.predictor import Predictor
from tagi_cy.surrogate.settings import Settings, arguments_from_state
from tagi_cy.surrogate.table import Table, read_first, require_runs, table_of, widened
from tagi_cy.surrogate.updating import latent_predictions, update
from tagi_cy.surrogate.validation import Validation

Ends = tuple[float | None, float | None]


def _restored(state: State, settings: Settings) -> Field | Fitted:
    return (Field if "inner" in state else Fitted).from_state(state, settings)


@final
class Surrogate(PredictorModel, SavedModel):
    """A surrogate of a simulator, with intervals calibrated on held-out runs.

    It needs no settings. Each parameter but `output_bounds` overrides a choice that is otherwise
    made from the data.

    Parameters
    ----------
    posterior : {"auto", "full", "last_layer", "diagonal"}
        "full" gives each output small networks and Gaussian processes. "auto" is the same, after
        it has reduced a field to a few coordinates. The others have one wide network for all the
        outputs.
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

    Examples
    --------
    >>> x = np.linspace(0, 3, 12)
    >>> model = tg.Surrogate().fit(x, 100 * np.sin(x))
    >>> model.predict([1.0]).mean.round()
    array([84.])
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
        self._result: Field | Fitted | None = None

    @property
    def _fitted(self) -> Field | Fitted:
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
        return self._fitted.heteroscedastic

    @property
    def cross_validation(self) -> Validation:
        """Scores on the training runs of the highest fidelity, each predicted by models that never
        saw it."""
        return self._fitted.cross_validation

    @property
    def _is_field(self) -> bool:
        return isinstance(self._fitted, Field) or super()._is_field

    @property
    def fidelities(self) -> tuple[int, ...]:
        return tuple(each.fidelity for each in self._fitted.levels if each.fidelity is not None)

    def _at(self, fidelity: int | None) -> Predictor:
        if fidelity is None:
            return self._fitted
        if fidelity not in self.fidelities:
            known = (
                f"one of {list(self.fidelities)}" if self.fidelities else "None, as it was in fit"
            )
            raise ValueError(f"fidelity must be {known}, not {fidelity!r}.")
        return self._fitted.levels[self.fidelities.index(fidelity)]

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noise_std: ArrayLike | None = None,
        *,
        gradients: ArrayLike | None = None,
        fidelity: ArrayLike | None = None,
        skip_failed: bool = False,
        progress: bool = True,
        comm: Any = None,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60,
    ) -> Self:
        """Start afresh from runs, in any units.

        Parameters
        ----------
        x : array_like
            (n, X). Columns of text, of booleans or of a category type are categorical.
        y : array_like
            (n, Y) or (n,). The outputs may be the nodes of a field or the times of a curve.
        noise_std : array_like, optional
            One number, or one for each output, row or entry. By default it is learned.
        gradients : array_like, optional
            The derivatives (n, Y, X), or (n, X) for one output, with NaN where they are unknown.
            Their noise is learned.
        fidelity : array_like, optional
            (n,) whole numbers, higher for better runs.
        skip_failed : bool
            Leaves out the rows with NaN or infinity in x or y, and counts them in `n_skipped`.
        progress : bool
            Whether a long fit shows a bar.
        comm : mpi4py.MPI.Intracomm, optional
            Each rank passes its own rows, and gets the same model.
        checkpoint : path, optional
            A file from which the same call resumes.
        checkpoint_seconds : float
            About how often that is written.

        Returns
        -------
        Surrogate
            This one.
        """
        ranks, settings = Ranks(comm), self._settings
        runs = read_first(x, y, noise_std, skip_failed, ranks)
        start = self._state(fitted=False) | {"columns": Columns().state(), "n_skipped": 0}
        ranks.agree((fingerprint(start), checkpoint is None), "their settings, by fingerprint")
        require_runs(table := self._table(runs, gradients, fidelity), ranks)
        if noise_std is not None and settings.heteroscedastic:
            raise ValueError("heteroscedastic=True learns the noise: leave out noise_std.")
        journal = None
        if checkpoint is not None:
            task = start, vars(table), len(runs.x), runs.columns.state()
            store = Checkpoint(checkpoint, checkpoint_seconds, "Surrogate", task, ranks)
            saved = store.load() or {}
            if saved.get("fitted"):
                self._commit(_restored(saved["fitted"], settings), runs)
                return self
            journal = Journal(store, start, saved.get("journal", []))
        with progress_bar(100, "%", progress and not ranks.rank) as report, serial_blas:
            threads, n_given = ranks.threads(self.n_threads), int(ranks.total(len(runs.x)))
            job = Job(settings, self.seed, threads, lambda done: report(int(100 * done)), ranks)
            result = fit_any(table, n_given, runs.columns, replace(job, journal=journal))
        if ranks.size > 1 and isinstance(result, Field):
            result = _restored(ranks.first(result.state()), settings)
        self._commit(result, runs)
        if journal:
            journal.store.offer(self._state, last=True)
        return self

    def _table(self, runs: Runs, gradients: Any, fidelity: Any, first: int = 0) -> Table:
        """Of runs to train on."""
        if gradients is not None and self._settings.posterior not in ("auto", "full"):
            raise ValueError('gradients need posterior="auto" or "full".')
        table = table_of(runs, gradients, fidelity, first)
        runs.ranks.together(lambda: self._require_bounds(table, runs.columns.output_names, first))
        return table

    def _require_bounds(self, table: Table, names: Names, first: int) -> None:
        if self._settings.output_bounds is None:
            return
        low, high = self._settings.bounds(table.y.shape[1], names)
        for row, k in np.argwhere((table.y < low) | (table.y > high))[:1]:
            raise ValueError(
                f"y has {table.y[row, k]:g} at row {table.numbers[row] - first}, column "
                f"{repr(names[k]) if names else k}, outside its output_bounds of {low[k]:g} to "
                f"{high[k]:g}."
            )

    def _job(self) -> Job:
        return Job(self._settings, self.seed, self.n_threads)

    def _commit(self, result: Field | Fitted, runs: Runs) -> None:
        for level in result.levels:
            for note in level.cross_validation.notes:
                if note.startswith(WRONG_GRADIENTS):
                    where = "" if level.fidelity is None else f"At fidelity {level.fidelity}: "
                    warnings.warn(where + note, ReliabilityWarning, stacklevel=3)
        self._result, self._columns = result, runs.columns
        self.n_skipped = runs.n_skipped

    def _read(self, data: tuple[Any, Any, Any, bool], known: Columns, may_all_fail: bool) -> Runs:
        runs = read_runs(*data, known, self._fitted.widths, may_all_fail=may_all_fail)
        return replace(runs, columns=replace(known, bounds=runs.columns.bounds))

    def update(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noise_std: ArrayLike | None = None,
        *,
        gradients: ArrayLike | None = None,
        fidelity: ArrayLike | None = None,
        skip_failed: bool = False,
    ) -> Self:
        """Take in more runs.

        A few runs that the model expected are absorbed, much faster than by fitting again, and join
        `cross_validation` as it predicted them. Otherwise it fits again from all the runs.

        Parameters
        ----------
        x, y, noise_std, gradients, fidelity : array_like
            Of the new runs, as in `fit`. Pass `noise_std` and `fidelity` if `fit` had them.
        skip_failed : bool, default False
            As in `fit`. All the new runs may have failed.

        Returns
        -------
        self
        """
        fitted, known = self._fitted, widened(self._columns, x, self.n_inputs)
        runs = self._read((x, y, noise_std, skip_failed), known, True)
        runs = remembered(runs, known, None if fitted.runs is None else fitted.runs.x)
        if runs.n_total == 0:
            scores, n_given = fitted.cross_validation, fitted.n_given + len(runs.x)
            scores = scores.at_rows(scores.predicted.rows, n_given) if scores.predicted else scores
            self._result = replace(fitted, cross_validation=scores, n_given=n_given)
            self._columns = replace(self._columns, attempts=runs.columns.attempts)
            self.n_skipped = runs.n_skipped
            return self
        if fitted.noise_known != (noise_std is not None):
            raise ValueError("Pass noise_std to update if, and only if, it was passed to fit.")
        if bool(self.fidelities) != (fidelity is not None):
            raise ValueError("Pass fidelity to update if, and only if, it was passed to fit.")
        new = self._table(runs, gradients, fidelity, fitted.n_given)
        n_given = fitted.n_given + len(runs.x)
        with serial_blas:
            result = update(fitted, new, n_given, runs.columns, self._job())
        self._commit(result, runs)
        return self

    def predict(self, x: ArrayLike, *, fidelity: int | None = None) -> Prediction:
        """Predict the outputs in their own units, with calibrated uncertainty.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.
        fidelity : int, optional
            The level to predict; the highest by default.

        Returns
        -------
        Prediction
        """
        return self._at(fidelity).predict(x, self._columns, self.n_threads)

    def predict_mean(self, x: ArrayLike, *, fidelity: int | None = None) -> Array:
        """The mean of `predict`, which is much faster alone.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.
        fidelity : int, optional
            The level to predict; the highest by default.

        Returns
        -------
        ndarray of shape (n, Y) or (n,)
        """
        level = self._at(fidelity)
        return level.over_rows(level.mean, x, self._columns, self.n_threads)[0]

    def propagate(
        self,
        mean: ArrayLike,
        cov: ArrayLike | None = None,
        *,
        std: ArrayLike | None = None,
        tolerance: float = TOLERANCE,
    ) -> Moments:
        """The moments of the noise-free output for Gaussian inputs.

        The function `tagi_cy.propagate` takes any distribution.

        Parameters
        ----------
        mean : array_like of shape (n, X)
            The inputs' mean at each point.
        cov : array_like of shape (X, X) or (n, X, X), optional
            Their covariance, which may be singular.
        std : float, or array_like of shape (X,) or (n, X), optional
            In place of `cov`, for independent inputs.
        tolerance : float, default 0.01
            Of each output's mean and std, over that std.

        Returns
        -------
        Moments
        """
        names, categories = self.input_names, self.categories
        mean = encode(check.by_name(mean, "mean", names), categories, self.n_inputs, names)
        inputs = read_gaussian(mean, cov, std, self.n_inputs, names, self.n_threads)
        if inputs.var[:, list(categories)].any():
            raise ValueError(
                "A categorical input must have no variance here. tagi_cy.propagate takes a "
                "Categorical distribution."
            )
        result = cubature(self, inputs, checked_tolerance(tolerance))
        warn_if_missed(result.error, tolerance)
        return result

    def layerwise(self) -> Layerwise | None:
        return self._fitted.layerwise(self._settings.activation)

    def kept_runs(self) -> KeptRuns | None:
        if (runs := self._fitted.runs) is None:
            return None
        bad = np.isin(runs.numbers, self.cross_validation.outliers)[:, None]
        are_all = runs.gradients is None and self._fitted.lower is None
        return KeptRuns(
            runs.x.copy(), np.where(bad, np.nan, runs.y), runs.noise_std, runs.numbers, are_all
        )

    def expected_q2(self) -> Array:
        return np.asarray(np.atleast_1d(self.cross_validation.q2))

    def validate(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noise_std: ArrayLike | None = None,
        *,
        fidelity: ArrayLike | None = None,
        skip_failed: bool = False,
    ) -> Validation:
        """Score the model on runs that it has not seen.

        Parameters
        ----------
        x, y : array_like
            The runs, as in `fit`.
        noise_std : array_like, optional
            Their own noise, if it is known.
        fidelity : array_like, optional
            Their levels. Those of the highest among them are scored.
        skip_failed : bool, default False
            Whether to leave out the runs with NaN or infinity.

        Returns
        -------
        Validation
        """
        runs = self._read((x, y, noise_std, skip_failed), self._columns, False)
        table = table_of(runs, fidelity=fidelity)
        table, fitted = table.at_level(level := table.levels()[-1]), self._at(level)
        mean, var = latent_predictions(fitted, table, self._job())
        scores = score(table.y, mean, var, fitted.transform, self._columns)
        return scores.at_rows(table.numbers, len(runs.x))

    def _state(self, fitted: bool = True) -> State:
        return {
            "settings": self._settings.state(),
            "seed": self.seed,
            "n_skipped": self.n_skipped,
            "columns": self._columns.state(),
            "fitted": self._result.state() if self._result and fitted else None,
        }

    @classmethod
    def _rebuilt(cls, state: State) -> Self:
        model = cls(**arguments_from_state(state["settings"]), seed=state["seed"])
        if state["fitted"] is not None:
            model._result = _restored(state["fitted"], model._settings)
            model._columns = Columns.from_state(state["columns"], model.n_inputs, model.n_outputs)
            model.n_skipped = state["n_skipped"]
        return model

    def __repr__(self) -> str:
        if self._result is None:
            return f"Surrogate(posterior={self.posterior!r}), not fitted"
        title = f"Surrogate(posterior={self.posterior!r}): {self._result.describe()}"
        noise = "input-dependent" if self.heteroscedastic else "constant"
        title += f", {'known' if self._result.noise_known else noise} noise"
        if len(levels := self.fidelities) > 1:
            title += f"; fidelities {', '.join(map(str, levels))}, scored at {levels[-1]}"
        return f"{title}\n{self.cross_validation}"
