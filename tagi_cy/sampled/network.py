"""What the five sampled networks share: Adam, and predictions from samples (equation 10)."""

import copy
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypedDict

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tagi_cy._core.compile import compile_plan
from tagi_cy._core.layered import LayeredModel, TrainingSettings
from tagi_cy._core.model import Layerwise
from tagi_cy._kernels.inference.sample import sample
from tagi_cy._kernels.inference.summary import summarise
from tagi_cy._kernels.ops.weights import Weights
from tagi_cy._kernels.training.adam import Adam
from tagi_cy._kernels.training.train import Learner
from tagi_cy._network import at_means
from tagi_cy._results import Prediction
from tagi_cy._runtime.limits import empty_table, require_memory
from tagi_cy._runtime.threads import map_rows, run_kernel
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, State
from tagi_cy.layers import Layer, Variational
from tagi_cy.layers._base import Builder, walk
from tagi_cy.layers._saving import rebuild
from tagi_cy.sampled.parameters import Method, Parameters

Loss = Literal["gaussian", "squared", "cross_entropy"]
MOST_KEPT = 2**23  # outputs of the priors, or else as many as x has numbers
SAMPLES = 100
WEAK_PRIOR = 0.001  # its weight, where the whole of it would cost accuracy or all the spread
SHARE_ROWS = 256  # that split the learned level into noise and spread
STREAM_STRIDE, STREAM_MEMORY = 256, 32  # a stream has one row in 256 measured, and recalls 32
SLAB = 2**20  # outputs that are held at a time


class Options(TypedDict, total=False):
    loss: Loss
    learning_rate: float
    passes: int | None
    prior_weight: float | None
    dtype: DTypeLike
    seed: int
    n_threads: int | None
    input_shape: Sequence[int] | None


class SampledNetwork(LayeredModel):
    """Trained by Adam at `learning_rate`, with `passes` draws a step. `prior_weight` multiplies
    the cost of the prior, whose variances are the layers'. `loss` and these may be changed between
    fits. Like `Network`, it suits inputs and outputs of order one."""

    _usual_prior_weight = 1.0
    _usual_passes = 1

    def __init__(
        self,
        layers: Iterable[Layer],
        method: Method,
        *,
        loss: Loss = "gaussian",
        learning_rate: float = 1e-3,
        passes: int | None = None,
        prior_weight: float | None = None,
        dtype: DTypeLike = "float64",
        seed: int = 0,
        n_threads: int | None = None,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(layers, input_shape, dtype, seed, n_threads)
        for layer in walk(self._layers):
            if isinstance(layer, Variational) and not method.averages_passes:
                raise TypeError(f"{layer} belongs in a VariationalNetwork.")
        self.loss, self.learning_rate = loss, learning_rate
        self.passes, self.prior_weight = passes, prior_weight
        self._method = method
        self._training()
        self._plan = compile_plan(
            self._layers,
            self._shape,
            self._dtype,
            seed,
            builder=Builder(sampled=True, dropout=method.dropout),
            n_copies=method.members * method.copies,
        )
        self._parameters = Parameters(self._layers, self._plan, self._dtype, method)
        self._levels = np.ones((method.members, self.n_outputs))  # the noise variances
        self._reports_noise = False
        self._noise_share: Array | None = None  # of those, where the rest is the samples' spread
        self._n_rows = 0  # that the prior is weighed against

    @abstractmethod
    def _settings(self) -> State:
        """The arguments of the constructor that are the method's own."""

    def _training(self) -> tuple[str, int, float, float]:
        """The checked loss, passes, learning rate and prior weight."""
        check.one_of(self.loss, "loss", ("gaussian", "squared", "cross_entropy"))
        needless = self._method.averages_passes and self.loss != "gaussian"
        passes = (1 if needless else self._usual_passes) if self.passes is None else self.passes
        usual = self._usual_prior_weight if self.loss == "gaussian" else WEAK_PRIOR
        weight = usual if self.prior_weight is None else self.prior_weight
        return (
            self.loss,
            check.whole_number(passes, "passes", most=256),
            check.real_number(self.learning_rate, "learning_rate"),
            check.real_number(weight, "prior_weight"),
        )

    def _prepare(self, settings: TrainingSettings) -> None:
        runs, loss = settings.runs, self._training()[0]
        if settings.local_steps > 1:
            raise ValueError("local_steps merges Gaussian posteriors, which only a Network has.")
        if loss == "cross_entropy":
            runs.ranks.together(lambda: _check_probabilities(runs.used(runs.y), runs.noise_std))
        if runs.noise_std is not None:
            self._levels[:], self._noise_share = self._known_noise(runs), None
        self._reports_noise = loss == "gaussian" or runs.noise_std is not None
        self._n_rows = runs.n_total + (0 if settings.shuffled else self._n_rows)

    def _prior_outputs(self, settings: TrainingSettings) -> Array | None:
        """(members, n, Y). An ensemble's untrained twins give a row the same outputs in every
        epoch, at a third of a step's cost. So `fit` keeps those, unless they take much room."""
        method, prior, x = self._method, self._parameters.prior, settings.runs.x
        count = method.members * self.n_outputs
        repeats = method.kind == "fixed" and settings.shuffled
        if prior is None or not repeats or not 0 < count * len(x) <= max(x.size, MOST_KEPT):
            return None
        twins = [Weights(self._plan, "fixed", own[None], None, 0) for own in prior]
        values = empty_table(count, len(x)).reshape(len(twins), len(x), -1)
        work = len(twins) * (len(x) + 4) * self._plan.work
        finite = run_kernel(sample, work, settings.n_threads, twins, x, 0, 0, 0, values, None)
        return values if finite else None

    def _learners(self, settings: TrainingSettings) -> list[Learner]:
        (loss, passes, rate, prior_weight), known = self._training(), self._prior_outputs(settings)
        method, parameters, precision = self._method, self._parameters, self._parameters.precision()
        return [
            Adam(
                weights,
                None if known is None else known[member],
                parameters.of_member(parameters.moments, member),
                parameters.steps[member:],
                precision,
                self._levels[member],
                loss,
                1 if method.averages_passes else passes,
                passes if method.averages_passes else 1,
                rate,
                prior_weight / self._n_rows,
                method.perturbation,
                self.seed,
                member,
            )
            for member, weights in enumerate(parameters.members)
        ]

    def _conclude(self, settings: TrainingSettings) -> None:
        """A loss for each pass learns the level of single passes' residuals. That includes their
        spread, which a prediction adds again, so this measures the share that the mean leaves. A
        stream of `partial_fit` calls has a few of its rows measured, into a running average."""
        runs, old = settings.runs, None if settings.shuffled else self._noise_share
        if self.loss != "gaussian" or runs.noise_std is not None or self._method.averages_passes:
            return
        most = min(SHARE_ROWS, max(SLAB // (SAMPLES * self.n_outputs), 16))
        if not settings.shuffled:
            due = self._n_rows // STREAM_STRIDE - (self._n_rows - runs.n_total) // STREAM_STRIDE
            if (most := min(most, max(due, STREAM_MEMORY * (old is None)))) == 0:
                return
        rng = np.random.default_rng([self.seed, self._n_rows])
        rows = np.sort(rng.choice(runs.n_used, min(runs.n_used, most), replace=False))
        rows = rows if runs.rows is None else runs.rows[rows]

        def measure() -> Array:
            mean, var = self._moments_at(runs.x[rows])
            return np.array([np.sum((runs.y[rows] - mean) ** 2, axis=0), var.sum(axis=0)])

        squares, spread = runs.ranks.total(runs.ranks.together(measure)) + 1e-300
        if old is not None:
            earlier = max(STREAM_MEMORY - int(runs.ranks.total(len(rows))), 0) * self._levels.mean(
                0
            )
            squares, spread = squares + earlier * old, spread + earlier * (1 - old)
        self._noise_share = squares / (squares + spread)

    def _count(self, samples: int | None) -> int:
        if samples is None:
            raise ValueError("Only a VariationalNetwork predicts without samples.")
        return check.whole_number(samples, "samples", most=2**24)

    def _run(
        self,
        x: Array,
        count: int,
        first: int = 0,
        twin: bool = False,
        slopes: Array | None = None,
        dtype: DTypeLike = np.float64,
    ) -> Array:
        """(count, n, Y). A twin has the same draws but for those of constant stds."""
        rows, values = check.as_floats(x, "x"), np.empty((count, len(x), self.n_outputs), dtype)
        keys, work = (self.seed, self.seed ^ (1 << 62 if twin else 0)), self._plan.work
        arguments = self._parameters.members, rows, *keys, first, values, slopes
        if len(x) and not run_kernel(
            sample, count * (len(x) + 4) * work, self._n_threads, *arguments
        ):
            raise FloatingPointError
        return values

    def _over_slabs(
        self, x: Any, size: int, function: Callable[[Array], tuple[Array, ...]]
    ) -> tuple[Array, ...]:
        """A function of rows that holds `size` numbers for each."""
        table, largest = self._rows(x), check.LARGEST[self._dtype] / 2
        require_memory(32.0 * size, "The samples of one row", "Take fewer samples.")

        def checked(rows: Array) -> tuple[Array, ...]:
            with np.errstate(over="raise", invalid="raise"):
                parts = function(rows)
            if not all(-largest <= a.min() <= a.max() <= largest for a in parts[:3] if a.size):
                raise FloatingPointError
            return parts

        try:
            return map_rows(checked, table, SLAB // max(size, self._n_inputs // 8), 1)
        except FloatingPointError:
            raise self._overflow(table) from None

    def _summary(self, values: Array) -> tuple[Array, Array]:
        """The samples' mean and variance."""
        return run_kernel(summarise, 20 * values.size, self._n_threads, values)

    def _shaped(self, array: Array) -> Array:
        return (array[..., 0] if self.flat else array).astype(self._dtype, copy=False)

    def sample(self, x: ArrayLike, samples: int = SAMPLES) -> Array:
        """The outputs at each of several indices.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.
        samples : int, default 100
            The number of indices. They are the same for all rows, and in every call.

        Returns
        -------
        ndarray of shape (samples, n, Y)
        """
        count, rows = self._count(samples), self._rows(x)
        size = self._dtype.itemsize * count * len(rows) * self.n_outputs
        require_memory(size, "The samples", "Take fewer samples, or pass fewer rows.")
        try:
            return self._shaped(self._run(rows, count, dtype=self._dtype))
        except FloatingPointError:
            raise self._overflow(rows) from None

    def _layer_noise(self, rows: Array, values: Array, var: Array) -> Array:
        """The part of the samples' variance that is noise."""
        return np.zeros_like(var)

    def _wants_cov(self, n: int, asked: bool) -> bool:
        width = self.n_outputs
        if asked:
            require_memory(
                8.0 * n * width**2, f"{n:,} covariances of {width:,} outputs", "Use var."
            )
        return width > 1 and (asked or width <= 16 or n * width**2 <= 2**22)

    def _prediction(
        self, mean: Array, var: Array, noise: Array, cov: Callable[[], Array]
    ) -> Prediction:
        """From the layers' moments, of whose variance `noise` is a part."""
        share = 1 if self._noise_share is None else self._noise_share
        level = self._levels.mean(axis=0) * share * self._reports_noise
        var -= noise
        noise += level
        whole = functools.partial(_with_noise, cov, level, self._dtype)
        arrays = self._shaped(mean), self._shaped(var), self._shaped(noise)
        return Prediction(*arrays, cov=whole if self.n_outputs > 1 else None)

    def predict(
        self, x: ArrayLike, samples: int | None = SAMPLES, *, full_cov: bool = False
    ) -> Prediction:
        """The mean and covariance of the outputs over the index.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.
        samples : int, default 100
            The number of indices. They are the same for all rows, and in every call.
        full_cov : bool, default False
            Whether to keep ``cov`` past 16 outputs and 4 million entries.

        Returns
        -------
        Prediction
        """
        count, x = self._count(samples), self._rows(x)
        with_cov = self._wants_cov(len(x), full_cov)
        # Few samples are kept, so that their covariance costs nothing until it is asked for.
        deferred = len(x) * count * self.n_outputs <= SLAB

        def moments(rows: Array) -> tuple[Array, ...]:
            values = self._run(rows, count)
            mean, var = self._summary(values)
            noise, by_row = self._layer_noise(rows, values, var), values.swapaxes(0, 1)
            kept = [by_row] if deferred else [_covariances(by_row)] if with_cov else []
            return mean, var, noise, *kept

        mean, var, noise, *kept = self._over_slabs(x, count * self.n_outputs, moments)
        cov = functools.partial(_covariances if deferred else stored_cov, *kept)
        return self._prediction(mean, var, noise, cov)

    def _moments_at(self, x: Any) -> tuple[Array, ...]:
        count = self._count(SAMPLES)
        size = count * self.n_outputs
        return self._over_slabs(x, size, lambda rows: self._summary(self._run(rows, count)))

    def predict_mean(self, x: ArrayLike) -> Array:
        return self._shaped(self._moments_at(x)[0])

    def _slopes(self, x: Any, moment: int) -> Array:
        count, shape = self._count(SAMPLES), (self.n_outputs, self._n_inputs)

        def moments(rows: Array) -> tuple[Array]:
            slopes = np.empty((count, len(rows), *shape))
            self._run(rows, count, slopes=slopes)
            return (self._summary(slopes)[moment],)

        return self._over_slabs(x, count * shape[0] * shape[1], moments)[0]

    def jacobian(self, x: ArrayLike) -> Array:
        return self._slopes(x, 0)

    def jacobian_var(self, x: ArrayLike) -> Array:
        return self._slopes(x, 1)

    def layerwise(self) -> Layerwise | None:
        """The layers hold the weights' means, unless there are several members or a prior."""
        if self._method.members > 1 or self._method.prior_scale or self._method.kind == "linear":
            return None
        return Layerwise(at_means(self._layers, self._shape, self._n_threads))

    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        """The network as it is now, at one index.

        Parameters
        ----------
        seed : int
            Which one. The same seed gives the same function.

        Returns
        -------
        callable
            From x (n, X) to the noise-free outputs. It can be called again at new points.
        """
        index, twin = check.whole_number(seed, "seed", least=0, most=2**62), copy.deepcopy(self)
        return lambda x: twin._shaped(
            twin._over_slabs(x, twin.n_outputs, lambda rows: (twin._run(rows, 1, index)[0],))[0]
        )

    def _state(self) -> State:
        training = "loss", "learning_rate", "passes", "prior_weight"
        return super()._state() | {
            "settings": self._settings()
            | {name: np.asarray(getattr(self, name)).item() for name in training},
            "parameters": self._parameters.state(),
            "levels": self._levels,
            "noise_share": self._noise_share,
            "reports_noise": self._reports_noise,
            "n_rows": self._n_rows,
        }

    @classmethod
    def _rebuilt(cls, state: State) -> Self:
        shared = {name: state[name] for name in ("dtype", "seed", "input_shape")}
        network = cls(rebuild(state["layers"]), **state["settings"], **shared)
        network._parameters.restore(state["parameters"])
        network._levels[...] = check.shaped(state["levels"], "levels", network._levels.shape)
        check.require_non_negative(network._levels, "levels")
        if (share := state["noise_share"]) is not None:
            network._noise_share = check.shaped(share, "noise_share", (network.n_outputs,))
            check.require_non_negative(network._noise_share, "noise_share")
        network._reports_noise = bool(state["reports_noise"])
        network._n_rows = check.whole_number(state["n_rows"], "n_rows", least=0)
        return network._restore(state)

    def __repr__(self) -> str:
        settings = self._settings() | {"loss": self.loss, "dtype": self._dtype.name}
        words = "".join(f", {name}={value!r}" for name, value in settings.items())
        return f"{type(self).__name__}({list(self._layers)}{words})"


def _covariances(values: Array) -> Array:
    """Of samples (n, T, Y)."""
    n, count, width = values.shape
    require_memory(16.0 * n * width**2, f"{n:,} covariances of {width:,} outputs", "Use var.")
    centred = values - values.mean(axis=1, keepdims=True)
    return np.asarray(centred.swapaxes(1, 2) @ centred / count)


def stored_cov(cov: Array | None = None) -> Array:
    if cov is None:
        raise MemoryError(
            "So large a covariance is kept only if you pass full_cov=True to predict."
        )
    return cov


def _with_noise(cov: Callable[[], Array], level: Array, dtype: np.dtype[Any]) -> Array:
    return np.asarray(cov() + np.diag(level), dtype)


def _check_probabilities(y: Array, noise_std: Array | None) -> None:
    if noise_std is not None:
        raise ValueError("The cross-entropy loss has no noise: leave out noise_std.")
    if y.shape[1] < 2 or np.any(y < 0) or not np.allclose(y.sum(axis=1), 1, atol=1e-3):
        raise ValueError(
            "The cross-entropy loss needs rows of y that are probabilities over two or more "
            "classes. For labels, use tagi_cy.Classifier."
        )
