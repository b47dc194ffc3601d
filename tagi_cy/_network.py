"""The TAGI network: the published update, in the units it is given."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tagi_cy._core.calibrated import CalibratedModel
from tagi_cy._core.compile import compile_plan, noise_head, rule_code
from tagi_cy._core.cubature import TOLERANCE, warn_if_missed
from tagi_cy._core.lack_of_fit import LackOfFit
from tagi_cy._core.layered import TrainingSettings
from tagi_cy._core.merging import local_epoch
from tagi_cy._core.model import Layerwise
from tagi_cy._core.propagation import GaussianInputs, Propagator, layer_by_layer
from tagi_cy._kernels.core.plan import Plan
from tagi_cy._kernels.inference.derivatives import derivatives
from tagi_cy._kernels.inference.jacobian import jacobian
from tagi_cy._kernels.inference.predict import predict
from tagi_cy._kernels.training.tagi_update import TagiUpdate
from tagi_cy._kernels.training.train import Learner
from tagi_cy._results import BY_POINTS, Moments, Prediction
from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._runtime.threads import map_rows, run_kernel
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Rule, State
from tagi_cy.layers import Layer, Variational
from tagi_cy.layers._base import Builder, walk
from tagi_cy.layers._routing import Reshaping
from tagi_cy.layers._saving import rebuild, restore_arrays


@final
class Network(CalibratedModel):
    """A Bayesian neural network, trained by tractable approximate Gaussian inference (TAGI).

    Its prior suits inputs and outputs of order one. `Surrogate` takes data in any units.

    Parameters
    ----------
    layers : iterable of Layer
        The network works on its own copies, and keeps any parameter that was assigned.
    rule : {"exact", "lambda", "linear"}, default "exact"
        How a Gaussian passes an activation: with its exact moments, by the mixture ReLU, or
        linearised at its mean.
    dtype : {"float64", "float32"}, default "float64"
        The precision of training and prediction.
    seed : int, default 0
        Of the starting values, the shuffling and any draws.
    n_threads : int, optional
        The most threads to use. It changes no result.
    heteroscedastic : bool, default False
        Whether the learned noise depends on the input. The last layer must then be `Linear`.
    input_shape : tuple of int, optional
        The shape of one row. It is needed unless a dense layer comes first.
    calibrate : bool, default True
        Whether `fit` scales the epistemic variance to the error on rows that it sets aside,
        and widens it beyond the rows. Without, the variances are the published method's.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)
    >>> net = tg.Network([tg.Linear(1, 30), tg.ReLU(), tg.Linear(30, 1)]).fit(x, x**2, 0.01)
    >>> net.predict([0.7]).mean.round(1)
    array([0.5])
    """

    _shared_settings = ("rule",)
    # The parameters' variances say where the error grows, but not well enough to take all of it.
    _shaped_share = 0.5

    def __init__(
        self,
        layers: Iterable[Layer],
        *,
        rule: Rule = "exact",
        dtype: DTypeLike = "float64",
        seed: int = 0,
        n_threads: int | None = None,
        heteroscedastic: bool = False,
        input_shape: Sequence[int] | None = None,
        calibrate: bool = True,
    ) -> None:
        super().__init__(layers, input_shape, dtype, seed, n_threads)
        for layer in walk(self._layers):
            if isinstance(layer, Variational):
                raise TypeError(f"{layer} belongs in a VariationalNetwork, not in a Network.")
        self.rule = rule
        self._head = noise_head(self._layers) if heteroscedastic else None
        self._plan = compile_plan(self._layers, self._shape, self._dtype, seed, head=self._head)
        # Each output's noise variance: the mean and variance of the belief about it.
        self._noise = np.zeros((self.n_outputs, 2))
        self._start_calibration(calibrate)

    @property
    def heteroscedastic(self) -> bool:
        """Whether the learned noise depends on the input."""
        return self._head is not None

    @property
    def rule(self) -> Rule:
        """How a Gaussian passes an activation. It may be assigned."""
        return self._rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        self._rule_code = rule_code(rule, self._layers)
        self._rule = rule

    def _prepare(self, settings: TrainingSettings) -> None:
        level, level_var = self._noise.T
        if settings.runs.noise_std is None:
            np.copyto(
                level_var, level**2, where=level_var == 0
            )  # a known level becomes a first guess
        elif self.heteroscedastic:
            raise ValueError("A heteroscedastic network learns its noise: leave out noise_std.")
        else:
            level[:], level_var[:] = self._known_noise(settings.runs), 0

    def _learners(self, settings: TrainingSettings) -> list[Learner]:
        return [TagiUpdate(self._plan, self._noise)]

    def _copy(self) -> Network:
        options: State = {"dtype": self._dtype, "seed": self.seed, "input_shape": self._shape}
        copy = Network(
            self._layers, heteroscedastic=self.heteroscedastic, calibrate=False, **options
        )
        copy._plan.mean[:], copy._plan.var[:] = self._plan.mean, self._plan.var
        copy._noise[:] = self._noise
        return copy

    def _train_alone(self, settings: TrainingSettings, errors: Array) -> None:
        if settings.local_steps == 1 or settings.runs.ranks.size == 1:
            return super()._train_alone(settings, errors)
        mean, var = self._plan.mean.view(self._dtype), self._plan.var.view(self._dtype)
        rng = np.random.default_rng([self.seed, self._epochs, settings.runs.ranks.rank])
        errors[0] = local_epoch(settings, super()._train_alone, (mean, var, self._noise), rng)

    def _uncalibrated(self, x: Array) -> tuple[Array, ...]:
        return self._evaluate(self._plan, x, self._noise, False)

    def _noise_level(self) -> Array:
        return self._noise[:, 0]

    def _lack_of_fit(self) -> LackOfFit | None:
        """The calibration, unless the parameters have been fixed since."""
        return None if self._calibration is None or not self._plan.var.any() else self._calibration

    def predict(self, x: ArrayLike) -> Prediction:
        flat, lack = self._columns.flat, self._calibration
        table = None if lack is None else lack.table
        return Prediction(*self._evaluate(self._plan, x, self._noise, flat, table))

    def _evaluate(
        self, plan: Plan, x: Any, noise: Array | None, flat: bool, table: Array | None = None
    ) -> tuple[Array, ...]:
        x = self._rows(x)

        def run(rows: Array) -> tuple[Array, ...]:
            work = (len(rows) + 4) * plan.work
            arrays = run_kernel(
                predict, work, self._n_threads, plan, self._rule_code, rows, noise, table, flat
            )
            if arrays is None:
                raise self._overflow(x)
            return arrays

        if check.is_readable(x):
            return run(x)
        block = 2**19 // max(self._n_inputs, self.n_outputs)
        return map_rows(lambda rows: run(rows.astype(np.float64)), x, block, 1)

    def propagate(
        self,
        mean: ArrayLike,
        cov: ArrayLike | None = None,
        *,
        std: ArrayLike | None = None,
        covariance: Literal["full", "diagonal"] = "full",
        rule: Rule | None = None,
        parameter_uncertainty: bool = True,
        tolerance: float | None = TOLERANCE,
        layers: bool = False,
        comm: Any = None,
    ) -> Moments:
        """The moments of the noise-free output for Gaussian inputs, always in float64.

        Parameters
        ----------
        mean : array_like of shape (n, X)
            The inputs' mean at each point.
        cov : array_like of shape (X, X) or (n, X, X), optional
            Their covariance, which may be singular.
        std : float, or array_like of shape (X,) or (n, X), optional
            In place of `cov`, for independent inputs.
        covariance : {"full", "diagonal"}, default "full"
            "diagonal" drops every covariance between units, the inputs' too.
        rule : {"exact", "lambda", "linear"}, optional
            The network's own by default.
        parameter_uncertainty : bool, default True
            False takes the parameters at their means.
        tolerance : float or None, default 0.01
            Of each output's mean and std, over that std. It holds under the exact rule with full
            covariance. Otherwise, and with None, moments are only matched layer by layer.
        layers : bool, default False
            Whether the result's ``layers`` has the `Moments` of each layer's units, so matched.
        comm : mpi4py.MPI.Intracomm, optional
            Every rank passes the same points, computes a part of them, and gets all the results.

        Returns
        -------
        Moments

        Examples
        --------
        >>> moments = tg.Network([tg.ReLU()], input_shape=(1,)).propagate([0], std=1)
        >>> moments.mean.round(4), moments.method
        (array([[0.3989]]), 'closed form')
        """
        ranks = ALONE if comm is None else Ranks(comm)
        check.one_of(covariance, "covariance", ("full", "diagonal"))
        code = self._rule_code if rule is None else rule_code(rule, self._layers)
        inputs = ranks.together(lambda: self._gaussian(mean, cov, std))
        full = covariance == "full"

        def step(plan: Plan, given: GaussianInputs) -> Moments:
            propagator = Propagator(plan, code, full, parameter_uncertainty, gains=True)
            return propagator(given, self._n_threads, ranks)

        each: tuple[Moments, ...] = ()
        if layers:
            plans = [None if stage is None else stage._plan for stage in self._stages()]
            each = layer_by_layer(plans, inputs, full, step)
        plan, lack = self._wide_plan(), self._lack_of_fit() if parameter_uncertainty else None
        propagator = Propagator(
            plan, code, full, parameter_uncertainty, tolerance, lack, single=self._single_plan
        )
        result = propagator(inputs, self._n_threads, ranks)
        result.layers = each
        if result.method == BY_POINTS:
            warn_if_missed(result.error, tolerance)
        elif lack is not None:
            var = self._evaluate(plan, inputs.mean, self._noise, False)[1]
            result._add_variance((lack.factor - 1) * var + lack.at(inputs.mean) * (var > 0))
        return result

    def _stages(self) -> list[Network | None]:
        """Each layer as a float64 network of its own; None for one that only changes the shape."""
        stages: list[Network | None] = []
        shape = self._shape
        for layer in self._layers:
            own = functools.partial(Network, [layer], input_shape=shape, n_threads=self._n_threads)
            stages.append(None if isinstance(layer, Reshaping) else own())
            shape = layer.output_shape(shape)
        return stages

    def _wide_plan(self) -> Plan:
        return self._plan if self._dtype == np.float64 else self._twin_plan("wide", Builder())

    def _single_plan(self) -> Plan | None:
        """In float32, unless a parameter is too large for that."""
        if not abs(self._plan.mean.view(self._dtype)).max(initial=0) < 1e38:
            return None
        return self._twin_plan("single", Builder(), np.float32)

    def _derivatives(self, x: Any, kernel: Callable[..., bool], plan: Plan, *more: Any) -> Array:
        rows, shape = check.as_floats(self._rows(x), "x"), (self.n_outputs, self._n_inputs)
        require_memory(8.0 * len(rows) * math.prod(shape), "The derivatives", "Pass fewer rows.")
        # The kernels write along the longer side.
        if shape[0] <= shape[1]:
            result = np.empty((len(rows), *shape)).swapaxes(1, 2)
        else:
            result = np.empty((len(rows), *shape[::-1]))
        work = (len(rows) + 4) * plan.work * (2 * shape[1] if more else min(shape))
        if not run_kernel(kernel, work, self._n_threads, plan, rows, result, *more):
            raise self._overflow(rows)
        return result.swapaxes(1, 2)

    def jacobian(self, x: ArrayLike) -> Array:
        if self.rule == "linear" or not self._plan.var.view(np.int64).any():
            return self._derivatives(x, jacobian, self._plan)
        return self._derivatives(x, derivatives, self._wide_plan(), False)

    def jacobian_var(self, x: ArrayLike) -> Array:
        var = self._derivatives(x, derivatives, self._wide_plan(), True)
        if (lack := self._lack_of_fit()) is not None:
            var *= lack.factor[:, None]
            var += lack.slopes(self._rows(x)) ** 2
        return var

    def layerwise(self) -> Layerwise:
        return Layerwise(at_means(self._layers, self._shape, self._n_threads))

    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        """The network at one draw of its parameters.

        After a calibrated fit, its distance from the mean is scaled to the predicted variance.

        Parameters
        ----------
        seed : int
            Which one. The same seed gives the same function.

        Returns
        -------
        callable
            From x (n, X) to the noise-free outputs. It can be called again at new points.
        """
        rng = np.random.default_rng(check.whole_number(seed, "seed", least=0))
        drawn, opposite = ([layer.copy() for layer in self._layers] for _ in range(2))
        for layer, other in zip(walk(drawn), walk(opposite), strict=True):
            for key in (f"{group}_mean" for group in layer.shapes()):
                mean, var = layer.arrays[key], layer.arrays[key.removesuffix("mean") + "var"]
                layer.arrays[key] = rng.normal(mean, np.sqrt(var))
                other.arrays[key] = 2.0 * mean - layer.arrays[key]
        flat, dtype = self.flat, self._dtype
        if (lack := self._lack_of_fit()) is None:
            plan = compile_plan(drawn, self._shape, dtype)
            return lambda x: self._evaluate(plan, x, None, flat)[0]
        # Half the difference of opposite draws has no bias for the factor to magnify.
        plans = [compile_plan(layers, self._shape, check.FLOATS[0]) for layers in (drawn, opposite)]
        factor, scores = (np.sqrt(lack.factor) - 1) / 2, rng.normal(size=self.n_outputs)

        def values(x: ArrayLike) -> Array:
            rows = self._rows(x)
            one, other = (self._evaluate(plan, rows, None, flat)[0] for plan in plans)
            offset = np.reshape(scores * np.sqrt(lack.at(rows)), one.shape)
            return np.asarray(one + factor * (one - other) + offset, dtype)

        return values

    def _state(self) -> State:
        head = self._head and self._head.arrays
        return super()._state() | {"noise_head": head, "rule": self.rule, "noise": self._noise}

    @classmethod
    def _rebuilt(cls, state: State) -> Self:
        network = cls(
            rebuild(state["layers"]),
            heteroscedastic=state["noise_head"] is not None,
            **{name: state[name] for name in ("rule", "dtype", "seed", "input_shape")},
        )
        if network._head is not None:
            restore_arrays(network._head, state["noise_head"])
        network._noise[...] = check.shaped(state["noise"], "noise", network._noise.shape)
        check.require_non_negative(network._noise, "noise")
        return network._restore(state)

    def __repr__(self) -> str:
        noise = ", heteroscedastic=True" * self.heteroscedastic
        noise += ", calibrate=False" * (not self.calibrate)
        return f"Network({list(self._layers)}, rule={self.rule!r}, dtype='{self._dtype}'{noise})"


def at_means(
    layers: Sequence[Layer], shape: Sequence[int] | None, n_threads: int | None
) -> Network:
    """A float64 network whose parameters are fixed at the layers' means."""
    network = Network(layers, input_shape=shape, n_threads=n_threads)
    network._plan.var[:] = 0
    return network
