"""What TAGI's network and the sampled ones share: their layers, and training by epochs."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tagi_cy._core.blind import Split
from tagi_cy._core.compile import checked_input_shape, compile_plan, views_of
from tagi_cy._core.model import SavedModel
from tagi_cy._core.propagation import OVERFLOW, GaussianInputs, read_gaussian
from tagi_cy._core.runs import Columns, Runs, read_runs, remembered
from tagi_cy._io.checkpoint import Checkpoint, PathLike, fingerprint
from tagi_cy._kernels.core.plan import Plan
from tagi_cy._kernels.training.train import Learner, train
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._runtime.threads import run_kernel
from tagi_cy._utils import validation as check
from tagi_cy._utils.progress import progress_bar
from tagi_cy._utils.types import Array, State
from tagi_cy.layers import Layer
from tagi_cy.layers._base import Builder, Shape, checked_layers, walk
from tagi_cy.layers._saving import describe

EPOCHS_A_CALL = 256  # bounds the history that is allocated ahead of training


class TrainingSettings(NamedTuple):
    """One call's rows, and how to go through them."""

    runs: Runs
    batch_size: int
    local_steps: int
    n_threads: int | None
    shuffled: bool
    report: Callable[[int], None] = lambda rows: None
    splits: tuple[Split, ...] = ()  # of the rows, for each network that is blind to some


class LayeredModel(SavedModel):
    _plan: Plan
    _rule_code = 0

    def __init__(
        self,
        layers: Iterable[Layer],
        input_shape: Sequence[int] | None,
        dtype: DTypeLike,
        seed: int,
        n_threads: int | None,
    ) -> None:
        super().__init__(seed, n_threads)
        given = checked_layers(layers)
        self._shape = checked_input_shape(given, input_shape)
        self._n_inputs = math.prod(self._shape)
        self._dtype = np.dtype(dtype)
        if self._dtype not in check.FLOATS:
            raise ValueError(f"dtype must be float32 or float64, not {self._dtype}.")
        self._layers = tuple(layer.copy() for layer in given)
        self._twins: dict[str, tuple[Plan, list[tuple[Array, Array]]]] = {}
        self._epochs = 0
        self._history: Array = np.empty(0)

    @property
    def layers(self) -> tuple[Any, ...]:
        """The network's own layers, whose arrays are its parameters."""
        return self._layers

    @property
    def input_shape(self) -> Shape:
        """The shape of one row of inputs."""
        return self._shape

    @property
    def n_inputs(self) -> int:
        return self._n_inputs

    @property
    def n_outputs(self) -> int:
        return self._plan.widths[self._plan.output]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of training and prediction."""
        return self._dtype

    @property
    def history(self) -> Array:
        """(epochs, Y): the latest fit's RMSE, with every row scored before it was learned."""
        return self._history.reshape(-1, self.n_outputs)

    def rough_mean(self) -> Callable[[Array], Array] | None:
        form = self.layerwise() if self._plan.var.any() else None
        return None if form is None else form.network.draw(0)

    def _flattened(self, x: Any, name: str = "x") -> Any:
        """Images as rows, channel by channel."""
        if len(self._shape) == 1 or np.ndim(x) < 2:
            return x
        shape, image = np.shape(x), self._shape[self._shape[0] == 1 :]
        if self._shape in (shape, shape[1:]) or image in (shape, shape[1:]):
            return check.as_numbers(x, name).reshape(-1, self._n_inputs)
        if len(shape) > 2:
            wanted = ", ".join(map(str, self._shape))
            raise ValueError(f"{name} must have the shape (rows, {wanted}), not {shape}.")
        return x

    def _rows(self, x: Any) -> Array:
        return check.as_rows(self._flattened(x), "x", self._n_inputs, self._columns.input_names)

    def _gaussian(self, mean: Any, cov: Any, std: Any) -> GaussianInputs:
        mean, std = self._flattened(mean, "mean"), self._flattened(std, "std")
        return read_gaussian(mean, cov, std, self._n_inputs, self.input_names, self._n_threads)

    def _twin_plan(self, name: str, builder: Builder, dtype: DTypeLike = np.float64) -> Plan:
        """A plan with today's parameters, which is compiled once. A sampled network's variances are
        only its prior's, and stay out of it, as do all in float32."""
        if name not in self._twins:
            layers = [layer.copy() for layer in self._layers]
            for layer in walk(layers):
                layer.arrays = dict.fromkeys(layer.arrays, np.zeros(()))
            plan = compile_plan(layers, self._shape, np.dtype(dtype), builder=builder)
            pairs = [
                (twin.arrays[key], array)
                for own, twin in zip(walk(self._layers), walk(layers), strict=True)
                for key, array in own.arrays.items()
                if key.endswith("mean") or not (builder.sampled or dtype is np.float32)
            ]
            self._twins[name] = plan, pairs
        plan, pairs = self._twins[name]
        for target, source in pairs:
            target[...] = source
        return plan

    def _overflow(self, x: Array) -> FloatingPointError:
        """The error for a result that is not finite, unless x is to blame."""
        check.require_finite(x, "x", self.input_names, self._dtype)
        return FloatingPointError(OVERFLOW.format(self._dtype))

    @abstractmethod
    def _prepare(self, settings: TrainingSettings) -> None:
        """Refuse settings that do not suit the model, and else take note of the noise."""

    @abstractmethod
    def _learners(self, settings: TrainingSettings) -> list[Learner]: ...

    def _set_aside(self, settings: TrainingSettings) -> TrainingSettings:
        """Before a fit's first epoch, choose any rows to test it on."""
        return settings

    def _conclude(self, settings: TrainingSettings) -> None:
        """What is left to do after a call's last epoch."""

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noise_std: ArrayLike | None = None,
        epochs: int = 50,
        batch_size: int = 16,
        *,
        skip_failed: bool = False,
        progress: bool = True,
        comm: Any = None,
        local_steps: int = 1,
        checkpoint: PathLike | None = None,
        checkpoint_seconds: float = 60,
    ) -> Self:
        """Train on shuffled passes over the rows, from the current parameters.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, which should be of order one. Images may keep their shape.
        y : array_like of shape (n, Y) or (n,)
            The outputs, likewise.
        noise_std : array_like, optional
            The observations' noise: one number, or one for each output, row or entry. By default it
            is learned.
        epochs : int, default 50
            The number of passes.
        batch_size : int, default 16
            The rows of one step.
        skip_failed : bool, default False
            Whether to leave out the rows with NaN or infinity, and count them in ``n_skipped``.
        progress : bool, default True
            Whether a long call shows a bar on a terminal.
        comm : mpi4py.MPI.Intracomm, optional
            Each rank passes its own rows, and gives `batch_size` of them to each step.
        local_steps : int, default 1
            The steps that each rank of a `Network` takes alone, between merges.
        checkpoint : str or path-like, optional
            A file from which the same call resumes.
        checkpoint_seconds : float, default 60
            It is written after an epoch, if it is this old.

        Returns
        -------
        self
        """
        ranks = ALONE if comm is None else Ranks(comm)
        epochs = ranks.together(lambda: check.whole_number(epochs, "epochs"))
        ranks.agree((epochs, checkpoint is None), "(epochs, checkpoint is None)")
        settings = self._read((x, y, noise_std, skip_failed), batch_size, local_steps, True, ranks)
        store, saved, runs = None, None, settings.runs
        if checkpoint is not None:
            job = self._state(), runs.x, runs.y, runs.noise_std, runs.rows, batch_size, local_steps
            store = Checkpoint(checkpoint, checkpoint_seconds, type(self).__name__, job, ranks)
            if (saved := store.load()) and len(saved["history"]) > epochs:
                raise ValueError(f"{checkpoint} has gone further than {epochs} epochs.")
        self._accept(settings)
        self._history = np.empty(0)
        if saved:
            self._become(saved)
        settings = self._set_aside(settings)
        runs = settings.runs
        with progress_bar(epochs * runs.n_total, "rows", progress and not ranks.rank) as report:
            settings = settings._replace(
                report=lambda n: report(len(self.history) * runs.n_total + n)
            )
            most = 1 if store or ranks.size > 1 else EPOCHS_A_CALL
            for first in range(len(self.history), epochs, most):
                errors = np.full((min(most, epochs - first), self.n_outputs), np.nan)
                try:
                    self._train(settings, errors)
                finally:
                    finished = np.sqrt(errors[~np.isnan(errors[:, 0])] / runs.n_total)
                    self._epochs += len(finished)
                    self._history = np.concatenate([self.history, finished])
                if first + most >= epochs:
                    self._conclude(settings)
                if store:
                    store.offer(self._state, last=first + 1 == epochs)
        return self

    def partial_fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        noise_std: ArrayLike | None = None,
        batch_size: int = 16,
        *,
        skip_failed: bool = False,
        progress: bool = True,
        comm: Any = None,
    ) -> Self:
        """Train on one pass over the rows, in order, from the current parameters.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, which should be of order one. Images may keep their shape.
        y : array_like of shape (n, Y) or (n,)
            The outputs, likewise.
        noise_std : array_like, optional
            The observations' noise: one number, or one for each output, row or entry. By default it
            is learned.
        batch_size : int, default 16
            The rows of one step.
        skip_failed : bool, default False
            Whether to leave out the rows with NaN or infinity, and count them in ``n_skipped``.
        progress : bool, default True
            Whether a long call shows a bar on a terminal.
        comm : mpi4py.MPI.Intracomm, optional
            Each rank passes its own rows, and gives `batch_size` of them to each step.

        Returns
        -------
        self
        """
        ranks = ALONE if comm is None else Ranks(comm)
        settings = self._read((x, y, noise_std, skip_failed), batch_size, 1, False, ranks)
        self._accept(settings)
        n, errors = settings.runs.n_total, np.empty((1, self.n_outputs))
        if n <= batch_size:
            self._train(settings, errors)
        else:
            with progress_bar(n, "rows", progress and not ranks.rank) as report:
                self._train(settings._replace(report=report), errors)
        self._conclude(settings)
        return self

    def _read(
        self, data: tuple[Any, ...], batch_size: int, local_steps: int, shuffled: bool, ranks: Ranks
    ) -> TrainingSettings:
        x, y, noise_std, skip_failed = data
        x, *sizes = ranks.together(
            lambda: (
                self._flattened(x),
                check.whole_number(batch_size, "batch_size"),
                check.whole_number(local_steps, "local_steps"),
            )
        )
        if ranks.size > 1:
            ranks.agree(sizes, "[batch_size, local_steps]")
            ranks.agree(fingerprint(self._state()), "the model, whose fingerprints are")
        widths = self._n_inputs, self.n_outputs
        runs = read_runs(x, y, noise_std, skip_failed, self._columns, widths, self._dtype, ranks)
        runs = remembered(runs, self._columns)
        return TrainingSettings(runs, sizes[0], sizes[1], ranks.threads(self._n_threads), shuffled)

    def _accept(self, settings: TrainingSettings) -> None:
        """Only once everything is checked does the model change."""
        self._prepare(settings)
        self._columns, self.n_skipped = settings.runs.columns, settings.runs.n_skipped

    def _known_noise(self, runs: Runs) -> Array | float:
        """Each output's mean noise variance, or one for all."""
        assert runs.noise_std is not None
        std = runs.used(runs.noise_std) if runs.n_used else np.zeros((1, 1))
        largest = max(runs.ranks.gather(std.item() if std.size == 1 else std.max()))
        if largest > (1e18 if self._dtype == np.float32 else 1e75):
            raise ValueError(f"noise_std of {largest:g} is too large for {self._dtype}.")
        if std.size == runs.ranks.size == 1:
            return float(largest * largest)
        level = np.einsum("ij,ij->j", std, std) / len(std) * (runs.n_used / runs.n_total)
        return runs.ranks.total(level + np.zeros(self.n_outputs))

    def _train(self, settings: TrainingSettings, errors: Array) -> None:
        """An epoch for each row of `errors`."""
        runs, ranks, learners = settings.runs, settings.runs.ranks, self._learners(settings)
        finite = run_kernel(
            train,
            3 * len(learners) * self._plan.work * (min(settings.batch_size, runs.n_total) + 4),
            settings.n_threads,
            learners,
            self._rule_code,
            runs.x,
            runs.y,
            runs.rows,
            runs.noise_std,
            settings.batch_size,
            errors,
            self.seed if settings.shuffled else None,
            self._epochs,
            runs.counts,
            ranks.rank,
            ranks.add_in_place if ranks.size > 1 else None,
            settings.report,
        )
        if ranks.size > 1:
            self._share_statistics(runs)
        if not finite:
            raise FloatingPointError(
                OVERFLOW.format(self._dtype) + " The network is as it was before that batch."
            )

    def _share_statistics(self, runs: Runs) -> None:
        """Each rank normalises its own part of a batch, so their running moments differ."""
        copies = self._plan.copies.view(self._dtype)
        for (_, group), view in views_of(self._layers, self._plan, copies).items():
            if group in ("centre", "spread"):
                view[...] = runs.ranks.total(view * (runs.n_used / runs.n_total))

    def _state(self) -> State:
        return {
            "layers": describe(self._layers),
            "input_shape": list(self._shape),
            "dtype": self._dtype.name,
            "seed": self.seed,
            "epochs": self._epochs,
            "history": self.history,
            "n_skipped": self.n_skipped,
            "columns": self._columns.state(),
        }

    def _become(self, state: State) -> None:
        vars(self).update(vars(self._rebuilt(state)), _n_threads=self._n_threads)

    def _restore(self, state: State) -> Self:
        """What `_state` has here, and the constructor does not take."""
        self._epochs = check.whole_number(state["epochs"], "epochs", least=0)
        self._history = np.array(state["history"]).reshape(-1, self.n_outputs)
        self.n_skipped = check.whole_number(state["n_skipped"], "n_skipped", least=0)
        self._columns = Columns.from_state(state["columns"], self.n_inputs, self.n_outputs)
        return self
