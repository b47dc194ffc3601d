"""The TAGI network: the method as published, in the units it is given."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tagi_cy import _validation as check
from tagi_cy._compile import compile_plan, input_width, noise_head, rule_code
from tagi_cy._kernels.plan import Plan
from tagi_cy._kernels.predict import predict
from tagi_cy._kernels.train import train
from tagi_cy._model import Layerwise, Model
from tagi_cy._progress import progress_bar
from tagi_cy._propagation import OVERFLOW, propagate, read_gaussian
from tagi_cy._results import Moments, Prediction
from tagi_cy._runs import Columns, Runs, read_runs
from tagi_cy._runtime import map_rows, run_kernel
from tagi_cy._tangents import derivative_moments
from tagi_cy._types import Array, Rule, State
from tagi_cy.layers import KINDS, Layer

EPOCHS_A_CALL = 256  # bounds the history that is allocated ahead of training


@final
class Network(Model):
    """A Bayesian neural network trained by tractable approximate Gaussian inference.

    The network initialises its own copies of `layers`, keeping any parameter already assigned.
    `rule` says how a Gaussian passes an activation: "exact" moments, the mixture ReLU's
    "lambda", or local "linear"isation. With `heteroscedastic`, the learned noise depends on
    the input; the layers stay the same. The prior suits inputs and outputs of order one.
    """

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
    ) -> None:
        super().__init__(seed, n_threads)
        given = list(layers)
        self._n_inputs = input_width(given, input_shape)
        self._dtype = np.dtype(dtype)
        if self._dtype not in check.FLOATS:
            raise ValueError(f"dtype must be float32 or float64, not {self._dtype}.")
        self._layers = tuple(layer.copy() for layer in given)
        self.rule = rule
        self._head = noise_head(given) if heteroscedastic else None
        self._plan = compile_plan(self._layers, self._head, self._n_inputs, self._dtype, self.seed)
        # Each output's noise variance: the mean and variance of the belief about it.
        self._noise = np.zeros((self.n_outputs, 2))
        self._epochs = 0
        self.history: Array = np.empty((0, self.n_outputs))

    @property
    def layers(self) -> tuple[Any, ...]:
        return self._layers

    @property
    def n_inputs(self) -> int:
        return self._n_inputs

    @property
    def n_outputs(self) -> int:
        return self._plan.widths[self._plan.output]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def heteroscedastic(self) -> bool:
        return self._head is not None

    @property
    def rule(self) -> Rule:
        return self._rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        self._rule_code = rule_code(rule, self._layers)
        self._rule = rule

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
    ) -> Self:
        """Train on shuffled passes over x (n, X) and y (n, Y) or (n,), from today's posterior.

        `noise_std` is one number, or one for each output, row or entry; None learns it.
        `skip_failed` leaves out the rows with NaN or infinity and counts them in `n_skipped`.
        `history` (epochs, Y) gets each epoch's RMSE, every row scored before it was learned.
        """
        epochs = check.whole_number(epochs, "epochs")
        batch_size = check.whole_number(batch_size, "batch_size")
        runs = self._accept(x, y, noise_std, skip_failed)
        history = []
        try:
            with progress_bar(epochs * runs.n_used, "rows", progress) as report:
                for first in range(0, epochs, EPOCHS_A_CALL):
                    errors = np.full((min(EPOCHS_A_CALL, epochs - first), self.n_outputs), np.nan)
                    history.append(errors)
                    self._train(runs, batch_size, errors, self.seed, first, report)
        finally:
            errors = np.concatenate([self.history[:0], *history])
            self.history = np.sqrt(errors[~np.isnan(errors[:, 0])] / runs.n_used)
            self._epochs += len(self.history)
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
    ) -> Self:
        """One pass over the rows, in order, from today's posterior. Arguments as in `fit`."""
        batch_size = check.whole_number(batch_size, "batch_size")
        runs = self._accept(x, y, noise_std, skip_failed)
        with progress_bar(runs.n_used, "rows", progress and runs.n_used > batch_size) as report:
            self._train(runs, batch_size, np.empty((1, self.n_outputs)), None, 0, report)
        return self

    def _accept(self, x: Any, y: Any, noise_std: Any, skip_failed: bool) -> Runs:
        """Check everything, and only then change the model."""
        if noise_std is not None and self.heteroscedastic:
            raise ValueError("A heteroscedastic network learns its noise: leave out noise_std.")
        widths = self.n_inputs, self.n_outputs
        runs = read_runs(x, y, noise_std, skip_failed, self._columns, widths, self._dtype)
        level, doubt = self._noise.T
        if runs.noise_std is None:
            np.copyto(doubt, level**2, where=doubt == 0)  # a known level becomes a first guess
        else:
            std = runs.used(runs.noise_std)
            if std.max() > (1e18 if self._dtype == np.float32 else 1e75):
                raise ValueError(f"noise_std of {std.max():g} is too large for {self._dtype}.")
            level[:], doubt[:] = np.einsum("ij,ij->j", std, std) / len(std), 0
        self._columns = runs.columns
        self.n_skipped = len(runs.x) - runs.n_used
        return runs

    def _train(
        self,
        runs: Runs,
        batch_size: int,
        errors: Array,
        seed: int | None,
        first_epoch: int,
        report: Callable[[int], None],
    ) -> None:
        finite = run_kernel(
            train,
            3 * self._plan.work * (min(batch_size, runs.n_used) + 4),
            self._n_threads,
            self._plan,
            self._rule_code,
            runs.x,
            runs.y,
            runs.rows,
            None if runs.noise_std is None else np.broadcast_to(runs.noise_std, runs.y.shape),
            self._noise,
            batch_size,
            errors,
            seed,
            self._epochs + first_epoch,
            lambda rows: report(first_epoch * runs.n_used + rows),
        )
        if not finite:
            raise FloatingPointError(
                OVERFLOW.format(self._dtype) + " The network is as it was before that batch."
            )

    def predict(self, x: ArrayLike) -> Prediction:
        """The output's mean and variance at the known inputs x (n, X), in diagonal mode."""
        return Prediction(*self._evaluate(self._plan, x, self._noise, self._columns))

    def _evaluate(
        self, plan: Plan, x: Any, noise: Array | None, columns: Columns
    ) -> tuple[Array, ...]:
        x = check.as_rows(x, "x", self._n_inputs, columns.input_names)

        def run(rows: Array) -> tuple[Array, ...]:
            work = (len(rows) + 4) * plan.work
            arrays = run_kernel(
                predict, work, self._n_threads, plan, self._rule_code, rows, noise, columns.flat
            )
            if arrays is None:
                check.require_finite(x, "x", columns.input_names, self._dtype)
                raise FloatingPointError(OVERFLOW.format(self._dtype))
            return arrays

        if check.is_readable(x):
            return run(x)
        return map_rows(lambda rows: run(rows.astype(np.float64)), x, self._n_inputs, 1)

    def propagate(
        self,
        mean: ArrayLike,
        cov: ArrayLike | None = None,
        *,
        std: ArrayLike | None = None,
        covariance: Literal["full", "diagonal"] = "full",
        rule: Rule | None = None,
        parameter_uncertainty: bool = True,
    ) -> Moments:
        """The moments of the noise-free output for Gaussian inputs, always in float64.

        `mean` is (n, X). `cov` is (X, X) or (n, X, X); for independent inputs pass `std`
        instead: one number, (X,) or (n, X). "diagonal" drops every covariance between units,
        the inputs' too. Without `parameter_uncertainty` the parameters are their means.
        """
        check.one_of(covariance, "covariance", ("full", "diagonal"))
        code = self._rule_code if rule is None else rule_code(rule, self._layers)
        inputs = read_gaussian(mean, cov, std, self._n_inputs, self.input_names)
        plan = self._plan
        if self._dtype != np.float64:
            plan = self._twin_plan([layer.copy() for layer in self._layers], check.FLOATS[0])
        full = covariance == "full"
        return propagate(plan, code, inputs, full, parameter_uncertainty, self._n_threads)

    def _derivatives(self, x: Any, uncertain: bool) -> tuple[Array, ...]:
        table = check.as_rows(x, "x", self._n_inputs, self.input_names)
        check.require_finite(table, "x", self.input_names)
        return map_rows(
            lambda rows: derivative_moments(self._layers, rows, uncertain),
            table,
            max(self._plan.widths) * max(self._n_inputs, 16),
            self._n_threads,
        )

    def jacobian(self, x: ArrayLike) -> Array:
        """(n, Y, X): the derivatives of the predicted mean."""
        return self._derivatives(x, self.rule != "linear")[0]

    def jacobian_var(self, x: ArrayLike) -> Array:
        return self._derivatives(x, True)[1]

    def layerwise(self) -> Layerwise:
        network = Network(self._layers, input_shape=(self._n_inputs,), n_threads=self._n_threads)
        for layer in network.layers:
            for group in layer.shapes():
                layer.arrays[f"{group}_var"][...] = 0
        return Layerwise(network)

    def _twin_plan(self, layers: Sequence[Layer], dtype: np.dtype[Any]) -> Plan:
        return compile_plan(layers, None, self._n_inputs, dtype, self.seed)

    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        """The network at one draw of its parameters, as a function of x (n, X)."""
        rng = np.random.default_rng(check.whole_number(seed, "seed", least=0))
        layers = [layer.copy() for layer in self._layers]
        for layer in layers:
            for group in layer.shapes():
                mean, var = layer.arrays[f"{group}_mean"], layer.arrays[f"{group}_var"]
                layer.arrays[f"{group}_mean"] = rng.normal(mean, np.sqrt(var))
        plan, columns = self._twin_plan(layers, self._dtype), self._columns
        return lambda x: self._evaluate(plan, x, None, columns)[0]

    def _state(self) -> State:
        return {
            "layers": [
                {"kind": type(layer).__name__, "settings": layer.settings(), "arrays": layer.arrays}
                for layer in self._layers
            ],
            "noise_head": self._head and self._head.arrays,
            "n_inputs": self._n_inputs,
            "rule": self.rule,
            "dtype": self._dtype.name,
            "seed": self.seed,
            "noise": self._noise,
            "epochs": self._epochs,
            "history": self.history,
            "n_skipped": self.n_skipped,
            "columns": vars(self._columns),
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        def restore(layer: Layer, arrays: dict[str, Array]) -> Layer:
            for group, shape in layer.shapes().items():
                for name in f"{group}_mean", f"{group}_var":
                    setattr(layer, name, check.shaped(arrays[name], name, shape))
            return layer

        network = cls(
            (restore(KINDS[s["kind"]](**s["settings"]), s["arrays"]) for s in state["layers"]),
            rule=state["rule"],
            dtype=state["dtype"],
            seed=state["seed"],
            heteroscedastic=state["noise_head"] is not None,
            input_shape=(state["n_inputs"],),
        )
        if network._head is not None:
            restore(network._head, state["noise_head"])
        network._noise[...] = check.shaped(state["noise"], "noise", network._noise.shape)
        check.require_non_negative(network._noise, "noise")
        network._epochs = check.whole_number(state["epochs"], "epochs", least=0)
        network.history = np.array(state["history"]).reshape(-1, network.n_outputs)
        network.n_skipped = check.whole_number(state["n_skipped"], "n_skipped", least=0)
        network._columns = Columns.from_state(state["columns"], network.n_inputs, network.n_outputs)
        return network

    def __repr__(self) -> str:
        noise = ", heteroscedastic=True" if self.heteroscedastic else ""
        return f"Network({list(self._layers)}, rule={self.rule!r}, dtype='{self._dtype}'{noise})"
