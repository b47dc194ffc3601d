"""Sobol' indices: each input's share of the outputs' variance."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tagi_cy._core.cubature import checked_tolerance
from tagi_cy._core.model import FixedNetwork, Model
from tagi_cy._network import Network
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._utils.points import sobol_engine, unit_points
from tagi_cy._utils.types import Array
from tagi_cy.layers import Layer, Linear, Residual
from tagi_cy.studies._chaos import POINTS, Chaos
from tagi_cy.studies._checks import MOST_OUTPUTS, Study, table
from tagi_cy.studies._fixed_network import fixed_network
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._sampling import REPLICATES, error_of, refine

MOST_EVALUATIONS = 2**24
DRAWS = 16
MOST_GAP = 0.005  # of the variance, between a model and its control variate
Function = Callable[[Array], Array]


def _shares(parts: Array, total: Array, centre: Array) -> Array:
    """A constant output, to rounding, has no shares."""
    varies = total > (1e-12 * centre) ** 2 + 1e-300
    return np.asarray(np.where(varies, parts / np.where(varies, total, 1), 0))


def _doubled(layers: Sequence[Layer]) -> list[Layer]:
    """Two copies side by side."""
    twins = list(layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, Residual):
            twins[index] = Residual(_doubled(layer.layers), _doubled(layer.shortcut))
        elif isinstance(layer, Linear):
            twin = twins[index] = Linear(2 * layer.n_inputs, 2 * layer.n_outputs)
            twin.weight_mean = np.kron(np.eye(2), layer.weight_mean)
            twin.bias_mean = np.tile(layer.bias_mean, 2)
    return twins


class _ClosedForm:
    """Var E[Y | X_u] is the covariance of two copies of the network that share the inputs u."""

    def __init__(self, network: FixedNetwork, mean: Array, cov: Array) -> None:
        self.pair = Network(_doubled(network.layers), input_shape=(2 * len(mean),))
        self.mean, self.var = np.tile(mean, 2), np.diag(cov)

    def shares(self, subsets: Array) -> Array:
        """(subsets, Y), for subsets given as rows of zeros and ones."""
        subsets, rows = np.vstack([np.ones(len(self.var)), subsets]), []
        for part in np.array_split(subsets, 1 + subsets.size * len(self.var) // 2**20):
            cov = [
                np.diag(np.tile(self.var, 2)) + np.kron([[0, 1], [1, 0]], np.diag(self.var * u))
                for u in part
            ]
            mean = np.tile(self.mean, (len(part), 1))
            moments = self.pair.propagate(mean, np.array(cov), parameter_uncertainty=False)
            rows.append(np.diagonal(moments.cov, self.pair.n_outputs // 2, 1, 2))
        total, *parts = np.vstack(rows)
        return _shares(np.array(parts), total, moments.mean[0, : len(total)])


def _mixed_values(function: Function, points: Array) -> tuple[Array, Array, Array]:
    """f(A), f(B), and f of A with each column in turn from B, for the points (2, n, X)."""
    a, b = points
    x = np.empty((2 + a.shape[1], *a.shape))
    x[:], x[1] = a, b
    for k in range(a.shape[1]):
        x[2 + k, :, k] = b[:, k]
    y = function(x.reshape(-1, a.shape[1])).reshape(len(x), len(a), -1)
    return y[0], y[1], y[2:]


def _pick_and_freeze(function: Function, points: Array, centre: Array | float = 0) -> Array:
    """Sums for the mean, the second moment, and Saltelli's and Jansen's partial variances."""
    a, b, mixed = _mixed_values(lambda x: function(x).reshape(len(x), -1) - centre, points)
    change = mixed - a
    moments = [(a + b).sum(axis=0) / 2, (a * a + b * b).sum(axis=0) / 2]
    first, total = np.einsum("ny,kny->ky", b, change), np.einsum("kny,kny->ky", change, change) / 2
    return np.vstack([*moments, first, total])


def _interactions(function: Function, points: Array) -> Array:
    """The changes that column i makes to f(A), and column j to f(B), covary by S_ij."""
    (a, _, from_a), (b, _, from_b) = (_mixed_values(function, p) for p in (points, points[::-1]))
    total = np.einsum("iny,jny->ijy", from_a - a, from_b - b, optimize=True)
    return np.asarray((total + total.transpose(1, 0, 2)) / 2)


def _halves(u: Array) -> Array:
    return np.stack(np.split(u, 2, axis=1))


def _indices(averages: Array, centre: Array) -> Array:
    return _shares(averages[2:], averages[1] - averages[0] ** 2, centre)


class Indices:
    """`first` and `total` are (Y, X), or (X,) for a one-dimensional y. `aggregated_first` and
    `aggregated_total` (X,) are the shares of the sum of all the outputs' variances.

    `method` and `error`, the 95% bound of the computation alone, say how they were found. Of a
    field, that bound holds for nine outputs in ten. The rest is computed on demand.
    """

    def __init__(self, study: Study, inputs: Inputs, tolerance: float, seed: int) -> None:
        self._study, self._inputs, self._seed, self.notes = study, inputs, seed, study.notes
        width, exact = len(inputs), fixed_network(study, inputs, tolerance / 2, most_hidden=1)
        self._centre = study.mean(inputs.sample(64, "random")).mean(axis=0)
        self._block = max(16, min(4096, 2**22 // (width + 2) // (width + len(self._centre))))
        self._closed = None
        if exact and (moments := inputs.gaussian_moments()):
            self.method, self._closed = "closed form", _ClosedForm(exact[0], *moments)
            self._both = self._closed.shares(np.vstack([np.eye(width), 1 - np.eye(width)]))
            self._both[width:] = self._both.any(axis=0) - self._both[width:]
            self._errors = np.full_like(self._both, 2 * exact[1] + 1e-12)
            self._variance = exact[0].propagate(moments[0][None], moments[1], tolerance=None).var[0]
        else:
            self.method = "quasi-Monte Carlo"
            with serial_blas:
                self._sample(tolerance)
        self.error = study.worst(self._errors)
        self.first, self.total = map(self._by_output, np.split(self._both.clip(0, 1), 2))
        whole = self._both @ self._variance / (self._variance.sum() + 1e-300)
        self.aggregated_first, self.aggregated_total = np.split(whole.clip(0, 1), 2)

    def _by_output(self, array: Array) -> Any:
        return self._study.shaped(np.moveaxis(array, -1, 0))

    def _pair(self, u: Array) -> Array:
        """The points A and B (2, n, X), from the halves of u (n, 2 X)."""
        levels = _halves(u)
        return self._inputs.from_unit(np.vstack(list(levels))).reshape(levels.shape)

    def _rough_control(self) -> Function | None:
        """The model's cheap form, if it is close enough to carry most of the sampling."""
        if (rough := self._study.model.rough_mean()) is None:
            return None
        x = self._inputs.sample(256, "random")
        mean = self._study.mean(x)
        return (
            rough
            if np.all(np.var(rough(x) - mean, axis=0) <= MOST_GAP * mean.var(axis=0))
            else None
        )

    def _refine(
        self,
        estimator: Callable[[Function, Array], Array],
        known: Array | None,
        excess: Callable[[Array], float],
        evaluations: int,
    ) -> Array:
        """The replicates' averages of an estimator that takes that many evaluations a point.
        `known` is its exact average for the polynomial."""
        chaos, rough, mean = self._chaos, self._rough, self._study.mean

        def centred(function: Function) -> Function:
            return lambda x: function(x) - self._centre

        def sums(u: Array) -> Array:
            total = estimator(centred(rough or mean), self._pair(u))
            if chaos is None or known is None:
                return total
            return total + len(u) * known - estimator(chaos, _halves(u))

        def correction(u: Array) -> Array:
            assert rough is not None
            points = self._pair(u)
            return estimator(centred(mean), points) - estimator(centred(rough), points)

        sizes = (
            MOST_EVALUATIONS // (16 if self._study.is_field else 1) // evaluations,
            self._block,
            64,
        )
        with serial_blas:
            width, more = 2 * len(self._inputs), correction if rough else None
            return refine(sums, width, self._seed, excess, *sizes, more)[0]

    def _control(self) -> Chaos | None:
        inputs, mean = self._inputs, self._study.mean
        u = unit_points(sobol_engine(2 * len(inputs), [self._seed, REPLICATES]), POINTS)
        pilot = _pick_and_freeze(mean, self._pair(u[: min(32, self._block)]), self._centre)
        importance = np.max(pilot[-len(inputs) :] / (pilot[1] + 1e-300), axis=1)
        u = u[:, : len(inputs)]
        chaos = Chaos(u, mean(inputs.from_unit(u)) - self._centre, importance)
        return chaos if chaos.weights.any() else None

    def _sample(self, tolerance: float) -> None:
        self._tolerance = tolerance
        chaos = self._chaos = self._control() if len(self._centre) <= 8 * MOST_OUTPUTS else None
        self._rough = None if chaos else self._rough_control()

        def errors(averages: Array) -> Array:
            return error_of(np.array([_indices(each, self._centre) for each in averages]))

        averages = self._refine(
            _pick_and_freeze,
            chaos.averages() if chaos else None,
            lambda averages: self._study.worst(errors(averages)) / tolerance,
            len(self._inputs) + 2,
        )
        self._both, self._errors = _indices(averages.mean(axis=0), self._centre), errors(averages)
        self._variance = averages[:, 1].mean(axis=0) - averages[:, 0].mean(axis=0) ** 2
        if (error := self._study.worst(self._errors)) > tolerance:
            self._study.note(f"Sampling reached an error of {error:.1e} only.")

    @functools.cached_property
    def second(self) -> Any:
        """(Y, X, X): the share of each pair's interaction alone, with zeros on the diagonal."""
        width = len(self._inputs)
        result: Array = np.zeros((width, width, len(self._centre)))
        if self._closed and width > 1:
            i, j = np.transpose(list(itertools.combinations(range(width), 2)))
            closed = self._closed.shares(np.eye(width)[i] + np.eye(width)[j])
            result[i, j] = result[j, i] = closed - self._both[i] - self._both[j]
        elif width > 1:
            result = self._sampled_second()
        return self._by_output(result.clip(0, 1) * (1 - np.eye(width))[:, :, None])

    def _sampled_second(self) -> Array:
        chaos, width = self._chaos, len(self._inputs)

        def excess(averages: Array) -> float:
            errors = _shares(error_of(averages), self._variance, self._centre)
            return self._study.worst(errors[~np.eye(width, dtype=bool)]) / self._tolerance

        known = chaos.pairs() if chaos else None
        averages = self._refine(_interactions, known, excess, 2 * width + 4)
        return _shares(averages.mean(axis=0), self._variance, self._centre)

    @functools.cached_property
    def _intervals(self) -> list[Array]:
        """The model's part is the draws' indices less the mean's, at the same points."""
        size = 1 << min(self._block, 512).bit_length() - 1
        points = self._pair(unit_points(sobol_engine(2 * len(self._inputs), self._seed), size))
        draws = (self._study.model.draw(self._seed + k) for k in range(DRAWS))
        centre, *others = (
            _indices(_pick_and_freeze(function, points, self._centre) / size, self._centre)
            for function in (self._study.mean, *draws)
        )
        epistemic = 2.13**2 * np.mean((np.array(others) - centre) ** 2, axis=0)
        half = np.sqrt(self._errors**2 + epistemic)
        return np.split(np.clip([self._both - half, self._both + half], 0, 1), 2, axis=1)

    @property
    def first_interval(self) -> tuple[Any, ...]:
        """(low, high) at 95%, from epistemic uncertainty and the computation's error."""
        return tuple(map(self._by_output, self._intervals[0]))

    @property
    def total_interval(self) -> tuple[Any, ...]:
        return tuple(map(self._by_output, self._intervals[1]))

    @functools.cached_property
    def derivative_based(self) -> Any:
        """E[(dy/dx)²] var(x)/var(y). For a Gaussian input it bounds the total index from above,
        and for a uniform one 12/π² times it does."""
        x = self._inputs.sample(2**13, "sobol", seed=self._seed)
        parts = np.array_split(x, 1 + x.size * len(self._centre) // 2**22)
        squares = sum(np.sum(self._study.model.jacobian(part) ** 2, axis=0) for part in parts)
        y = self._study.mean(x)
        parts_of_var = np.transpose(squares / len(x) * x.var(axis=0))
        return self._by_output(_shares(parts_of_var, np.var(y - y[0], axis=0), self._centre))

    def __repr__(self) -> str:
        names, inputs = self._study.output_names, self._study.input_names
        if self._study.is_field:
            whole = {
                "first": self.aggregated_first.round(4),
                "total": self.aggregated_total.round(4),
            }
            method = (
                f"Over all {len(names):,} outputs. Method: {self.method}; error {self.error:.1e}."
            )
            return table("input", inputs, whole, method, *self.notes)
        labels = [x if len(names) == 1 else f"{y}: {x}" for y in names for x in inputs]
        columns: dict[str, Any] = {}
        for name in "first", "total":
            low, high = getattr(self, f"{name}_interval")
            columns |= {name: getattr(self, name), f"{name} from": low, f"{name} to": high}
        columns = {name: np.round(values, 4) for name, values in columns.items()}
        footer = (
            f"Method: {self.method}; error {self.error:.1e}. Intervals are at 95%.",
            *self.notes,
        )
        return table("input", labels, columns, *footer)


def sobol(model: Model, inputs: Inputs, *, tolerance: float = 2e-3, seed: int = 0) -> Indices:
    """The Sobol' indices of the model's mean, each to within `tolerance`."""
    checked_tolerance(tolerance)
    study = Study.of(model)
    inputs = study.match(inputs)
    if not inputs.independent:
        raise ValueError(
            "Sobol' indices need independent inputs: the variance of correlated ones has no "
            "unique split among them. gradient(model, inputs) is valid for these."
        )
    return Indices(study, inputs, tolerance, seed)
