"""The infinitely wide member: a Gaussian process, held as kernels around centres.

The centres lie between neighbouring runs and never on one, so a member holds no run. With L the
Cholesky factor of their correlations, φ = L⁻¹ k(x) are features of independent weights, and
1 − |φ|² is the share of the prior variance that they miss, which the data leave as it was
(Seeger, Williams and Lawrence's projected process).
"""

import dataclasses
import functools
from dataclasses import dataclass, replace
from typing import Self, final

import numpy as np

from tagi_cy._kernels.laplace.evidence import LEAST_NUGGET
from tagi_cy._kernels.laplace.expansion import Expansion, apply_triangle, independent_centres
from tagi_cy._kernels.laplace.gauss_newton import inverse_factor
from tagi_cy._runtime.simd import kernel_table
from tagi_cy._runtime.threads import map_rows
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Generators, State
from tagi_cy.surrogate.data import Data, Job, Rows, some_of
from tagi_cy.surrogate.folds import first_of_each
from tagi_cy.surrogate.hyperparameters import Covariance, Hyperparameters, learn
from tagi_cy.surrogate.linear_posterior import condition_weights
from tagi_cy.surrogate.member import (
    Description,
    Function,
    Member,
    in_single_precision,
    packed,
    scaled_difference_var,
    unpacked,
)
from tagi_cy.surrogate.settings import Settings

MOST_ROWS = 20_000
CENTRES_A_RUN, MOST_CENTRES = 1.5, 512
FLOOR = 0.5  # an input's warp turns straight once it is twice as steep as at any run
FREQUENCIES = 16


def squared_distances(a: Array, b: Array) -> Array:
    squares = np.sum(a**2, axis=1)[:, None] - 2 * a @ b.T + np.sum(b**2, axis=1)
    return np.asarray(np.maximum(squares, 0))


def _between_runs(w: Array, n_slopes: int, rng: np.random.Generator) -> tuple[Array, float]:
    """Points that are each part of the way from a run to one of its five nearest, and the usual
    distance between neighbours. Those for slopes are scattered, to span every direction."""
    if len(w) == 1:
        return w + 1, 1.0
    squares = squared_distances(w, w)
    count = min(int(CENTRES_A_RUN * (len(w) + n_slopes)), MOST_CENTRES)
    np.fill_diagonal(squares, np.inf)
    start, choices = np.resize(rng.permutation(len(w)), count), min(5, len(w) - 1)
    nearest = np.sort(np.argpartition(squares, choices - 1, axis=1)[:, :choices], axis=1)
    end = nearest[start, rng.integers(choices, size=count)]
    points = w[start] + rng.uniform(0.2, 0.8, (count, 1)) * (w[end] - w[start])
    if n_slopes:
        moves = w[rng.integers(len(w), size=count)] - w[rng.integers(len(w), size=count)]
        points = w[start] + 0.3 * (points - w[start]) + 0.2 * moves
    return points, float(np.sqrt(np.mean(squares.min(axis=1)))) + 1e-9


@final
@dataclass(frozen=True)
class Process(Member):
    """The fields from `origin` to `weights` are those of the kernels' `Expansion`."""

    name = "process"

    covariance: Covariance
    mode: Array  # of the hyperparameters, for an update to start from
    origin: Array
    kappas: Array
    ceiling: float
    metric: Array
    centres: Array
    weights: Array
    signal: float  # the prior variance, before the output's warp
    misfit: float  # a variance there that is not noise, though the fit took it so
    spacing: float  # the length over which the missed part is correlated
    whitening: Array | None = None  # L⁻¹
    factor: Array | None = None  # U: the weights of [φ, trend, 1] have the covariance UᵀU

    @classmethod
    def conditioned(
        cls, found: Hyperparameters, rows: Rows, seed: int, n_threads: int | None = 1
    ) -> Process:
        order, w = found.covariance.order, found.coordinates(rows.x)
        distinct = first_of_each(rows.x)
        points, spacing = _between_runs(
            w[some_of(distinct, MOST_CENTRES, seed)], rows.n_slopes, np.random.default_rng(seed)
        )
        # A kernel that the others explain to well within the noise adds nothing.
        nugget = min(found.nugget, found.slope_nugget) if rows.slopes else found.nugget
        tolerance = max(0.01 * nugget, 0.1 * LEAST_NUGGET)
        table = kernel_table(check.FLOATS[0])
        centres, root = independent_centres(table, order, points, tolerance)
        (latent, noise), whitening = found.latent(rows), inverse_factor(root)
        std = found.prior_std(len(centres))
        process = cls(
            *(
                found.covariance,
                found.mode,
                found.origin,
                found.kappas,
                found.ceiling,
                found.metric,
                centres,
            ),
            *(np.zeros(len(std)), found.signal, found.misfit, spacing, whitening),
        )
        middle = latent[: len(rows.y)].mean()
        latent[: len(rows.y)] -= middle
        mean, factor = condition_weights(
            lambda part: (process.prior_features(found, rows, part), latent[part]),
            noise**-0.5,
            len(std),
            n_threads,
        )
        weights = mean * std
        weights[: len(centres)] = weights[: len(centres)] @ whitening
        weights[-1] += middle
        return replace(process, weights=weights, factor=factor * std)

    @functools.cached_property
    def _kernel(self) -> Expansion:
        return Expansion(
            *(
                kernel_table(check.FLOATS[0]),
                self.covariance.order,
                self.origin,
                self.kappas,
                FLOOR,
            ),
            *(self.ceiling, self.metric, self.centres, self.weights),
        )

    def _features(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """[φ, trend, 1], the mean, the output warp's slope, and the missed variance."""
        assert self.whitening is not None
        features = np.empty((len(x), len(self.weights)))
        mean, slope = self._kernel.run(x, features)
        apply_triangle(self.whitening, features)
        phi = features[:, : len(self.centres)]
        missed = np.maximum(1 - np.einsum("ij,ij->i", phi, phi), 0) + LEAST_NUGGET
        return features, mean, slope, self.signal * missed + self.misfit

    def prior_features(self, found: Hyperparameters, rows: Rows, part: slice) -> Array:
        """Of those observations, for weights with a standard normal prior."""
        features = rows.features(lambda x: self._features(x)[0], part)
        return features * found.prior_std(len(self.centres))

    def _weights_var(self, features: Array) -> Array:
        """Overwrites the features."""
        assert self.factor is not None
        apply_triangle(self.factor, features)
        return np.asarray(np.einsum("ij,ij->i", features, features))

    def _places(self, features: Array) -> Array:
        """The coordinates, in units of the spacing."""
        scaled = features[:, len(self.centres) : -1]
        along = scaled @ (self.metric[1:] / self.metric[0]).T
        return np.hstack([scaled, along]) / self.spacing

    def left_out(
        self, found: Hyperparameters, rows: Rows, n_threads: int | None
    ) -> tuple[Array, Array]:
        """The residual and its variance at each of its own rows, had that row been left out."""

        def explained(x: Array) -> tuple[Array, ...]:
            features, mean, slope, _ = self._features(x)
            return mean, slope, self._weights_var(features)

        mean, slope, var = map_rows(explained, rows.x, 512, n_threads)
        noise = found.latent(rows)[1]
        left = np.maximum(1 - var / noise, 1e-9)
        return (rows.y - mean) / left, slope**2 * noise / left

    @property
    def widths(self) -> tuple[int, int]:
        return self.metric.shape[1], 1

    def mean(self, x: Array) -> Array:
        return self._kernel.run(x)[:1].T

    def moments(self, x: Array) -> tuple[Array, Array]:
        features, mean, slope, missed = self._features(x)
        return mean[:, None], (slope**2 * (self._weights_var(features) + missed))[:, None]

    def jacobian(self, x: Array) -> Array:
        slopes = np.empty_like(x)
        self._kernel.run(x, by_inputs=slopes)
        return slopes[:, None]

    def difference_var(self, a: Array, b: Array) -> Array:
        (first, _, s, first_missed), (second, _, t, second_missed) = map(self._features, (a, b))
        apart = np.sum((self._places(first) - self._places(second)) ** 2, axis=1)
        stds, one = (s * np.sqrt(first_missed), t * np.sqrt(second_missed)), np.ones(1)
        missed = scaled_difference_var(stds, (one, one), -2 * np.expm1(-apart / 2))
        return (self._weights_var(s[:, None] * first - t[:, None] * second) + missed)[:, None]

    def deviations(self, rngs: Generators) -> Function:
        """The missed part is a stationary process of random cosines, scaled to its variance."""
        assert self.factor is not None
        moves = np.array([rng.normal(size=len(self.weights)) for rng in rngs]) @ self.factor
        frequencies = [rng.normal(size=(self.centres.shape[1], FREQUENCIES)) for rng in rngs]
        phases = [rng.uniform(0, 2 * np.pi, (FREQUENCIES, 1)) for rng in rngs]

        def values(x: Array) -> Array:
            features, _, slope, missed = self._features(x)
            places = self._places(features).T
            waves = [
                np.cos(each.T @ places + phase).sum(axis=0)
                for each, phase in zip(frequencies, phases, strict=True)
            ]
            latent = moves @ features.T + np.sqrt(2 / FREQUENCIES * missed) * waves
            return np.asarray(slope * latent)[..., None]

        return values

    @property
    def variance_work(self) -> int:
        return len(self.centres) ** 2 + len(self.weights) ** 2

    def without_variance(self) -> Self:
        return replace(self, whitening=None, factor=None)

    def compact(self) -> Self:
        return replace(self, factor=in_single_precision(self.factor))

    def updated(self, every: Data | None, new: Data, job: Job) -> Process:
        if every is None:
            return self
        rows = every.sample(np.arange(len(every.x)), MOST_ROWS, job.seed)
        process = self.conditioned(learn(self.covariance, rows, self.mode), rows, job.seed)
        return process.without_variance() if self.factor is None else process

    def _triangles(self) -> State:
        return {"whitening": packed(self.whitening), "factor": packed(self.factor)}

    def description(self) -> Description:
        fields: dict[str, Array | float] = {
            "floor": FLOOR,
            "rank": len(self.metric) - 1,
            "n_centres": len(self.centres),
        }
        fields["size"] = len(self.weights) + 2 * self.centres.shape[1]
        fields["order"] = self.covariance.order
        names = "origin", "kappas", "ceiling", "metric", "centres", "weights", "signal"
        fields |= {name: getattr(self, name) for name in names}
        fields["misfit"] = self.misfit + self.signal * LEAST_NUGGET
        fields |= {name: lower for name, lower in self._triangles().items() if lower is not None}
        return Description("PROCESS", None, fields)

    def label(self) -> str:
        return "Gaussian process"

    def state(self) -> State:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | self._triangles() | {"covariance": list(self.covariance)}

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Process:
        (rows, n_inputs), count = state["metric"].shape, len(state["centres"])
        covariance = Covariance(*state["covariance"])
        if covariance[:2] not in ((0, rows - 1), (2, rows - 1), (3, rows - 1)) or 0 in (
            rows,
            n_inputs,
            count,
        ):
            raise ValueError("a Gaussian process has no such kernel")
        size = count + n_inputs + 1
        shapes = {
            "mode": ((rows + 1) * n_inputs + 6,),
            "origin": (n_inputs + 1,),
            "kappas": (n_inputs + 1,),
            "metric": (rows, n_inputs),
            "centres": (count, n_inputs + rows - 1),
            "weights": (size,),
        }
        arrays: State = {key: check.shaped(state[key], key, shape) for key, shape in shapes.items()}
        if state["factor"] is not None or state["whitening"] is not None:
            for key, side in ("whitening", count), ("factor", size):
                arrays[key] = unpacked(state[key], key, side)
        arrays["covariance"] = covariance
        return cls(**state | arrays)
