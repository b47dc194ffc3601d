"""posterior="last_layer": diagonal TAGI learns the features, and the output layer is exact.

With Φ the weighted features and ΦᵀΦ = Q diag(λ) Qᵀ, an output of noise σ² and prior precision α
has independent weights along Q, of precision λ/σ² + α. So one decomposition serves all outputs
that weigh the rows alike, and the rows enter only through sums.
"""

import functools
from dataclasses import dataclass
from typing import Self, final

import numpy as np

from tagi_cy import _validation as check
from tagi_cy._limits import require_memory
from tagi_cy._network import Network
from tagi_cy._runtime import parallel_map
from tagi_cy._types import Array, State
from tagi_cy.surrogate.diagonal import Features, cross_fit, describe_network
from tagi_cy.surrogate.layerwise import fixed_network, stack_of
from tagi_cy.surrogate.posterior import (
    LEAST_NOISE,
    Data,
    Draw,
    HeldOut,
    Job,
    Layered,
    Posterior,
    Reweigh,
)
from tagi_cy.surrogate.settings import Settings

# Each costs a decomposition. More outputs weigh the rows by the mean of their learned patterns.
MOST_PATTERNS = 64


@dataclass(frozen=True)
class Sums:
    """Over rows, each divided by its relative noise std. G is 1 if the outputs share those."""

    gram: Array  # (G, H, H)
    cross: Array  # (Y, H)
    square: Array  # (Y,)
    n: int

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @classmethod
    def of(cls, features: Features, data: Data, levels: Array, n_threads: int | None) -> "Sums":
        precision = data.precisions(levels)
        if precision.shape[1] > MOST_PATTERNS and not data.known:
            precision = np.exp(np.log(precision).mean(axis=1, keepdims=True))
        require_memory(
            32.0 * precision.shape[1] * features.size**2,
            "A posterior for each output's own pattern of noise",
            "Give one noise_std a row.",
        )

        def add(slabs: list[slice]) -> Sums:
            total = Sums(np.zeros(1), np.zeros(1), np.zeros(1), 0)
            for rows in slabs:
                phi, y, weights = features(data.x[rows]), data.y[rows], precision[rows]
                scaled = (phi * np.sqrt(weight)[:, None] for weight in weights.T)
                gram = np.array([part.T @ part for part in scaled])
                total += Sums(gram, (weights * y).T @ phi, np.sum(weights * y * y, axis=0), len(y))
            return total

        slabs = list(check.slabs(len(data.x), features.size + data.y.shape[1] // 16))
        first, *others = parallel_map(add, [slabs[k::8] for k in range(8)], n_threads)
        return sum(others, first)


@final
@dataclass(frozen=True)
class LastLayerPosterior(Posterior):
    name = "last_layer"

    features: Features
    sums: Sums
    levels: Array  # (Y,): what each row's noise is relative to
    bases: Array  # (G, H, H): Q
    variances: Array  # (Y, H): of the weights along Q
    weights: Array  # (Y, H)

    @classmethod
    def solve(
        cls, features: Features, sums: Sums, levels: Array, known: bool, settings: Settings
    ) -> tuple[Self, Array]:
        """The posterior and its noise. MacKay's updates find the σ² and α of most evidence."""
        eigenvalues, bases = np.linalg.eigh(sums.gram)
        eigenvalues = np.maximum(eigenvalues, 1e-14 * eigenvalues[:, -1:])
        projected = _each_output(sums.cross, bases)
        noise = np.full((len(projected), 1), 0.01)
        floor = np.maximum(known * levels, LEAST_NOISE)[:, None]
        alpha = np.full_like(noise, features.size / (settings.prior_scale or 1) ** 2)
        for _ in range(30):
            variances = 1 / (eigenvalues / noise + alpha)
            weights = variances * projected / noise
            determined = np.sum(1 - alpha * variances, axis=1, keepdims=True)
            misfit = sums.square - np.sum(weights * (2 * projected - eigenvalues * weights), axis=1)
            noise = np.maximum(misfit[:, None] / np.maximum(sums.n - determined, 0.1), floor)
            if settings.prior_scale is None:
                size = np.sum(weights**2, axis=1, keepdims=True)
                alpha = (determined / (size + 1e-30)).clip(1e-6, 1e6)
        weights = _each_output(weights, bases.transpose(0, 2, 1))
        return cls(features, sums, levels, bases, variances, weights), noise[:, 0]

    @classmethod
    def fit(cls, data: Data, job: Job, reweigh: Reweigh) -> tuple[Self, HeldOut]:
        levels = data.noise_levels(job.shards)

        def build(network: Network, rows: Data) -> tuple[Self, Array]:
            features = Features(network)
            own = job.shards.together(lambda: Sums.of(features, rows, levels, job.n_threads))
            sums = functools.reduce(Sums.__add__, job.shards.gather(own))
            return cls.solve(features, sums, levels, rows.known, job.settings)

        network, held = cross_fit(data, job, build)
        return build(network, reweigh(held))[0], held

    def updated(self, data: Data, job: Job) -> Self:
        sums = self.sums + Sums.of(self.features, data, self.levels, job.n_threads)
        return self.solve(self.features, sums, self.levels, data.known, job.settings)[0]

    def _variance(self, phi: Array) -> Array:
        if len(self.bases) == 1:
            return np.asarray((phi @ self.bases[0]) ** 2 @ self.variances.T)
        return np.transpose(
            [(phi @ q) ** 2 @ v for q, v in zip(self.bases, self.variances, strict=True)]
        )

    def moments(self, x: Array) -> tuple[Array, Array]:
        phi = self.features(x)
        return phi @ self.weights.T, self._variance(phi)

    def difference_var(self, a: Array, b: Array) -> Array:
        return self._variance(self.features(a) - self.features(b))

    @functools.cached_property
    def _mean_network(self) -> Network:
        return fixed_network(self.layerwise().stack, self.features.network.layers[1])

    def jacobian(self, x: Array) -> Array:
        return self._mean_network.jacobian(x)

    def layerwise(self) -> Layered:
        stack = [*stack_of(self.features.network)[:-1], self.weights.T]
        return Layered(stack, np.eye(len(self.weights)))

    def mean(self, x: Array) -> Array:
        return self.features(x) @ self.weights.T

    def draw(self, rng: np.random.Generator) -> Draw:
        moves = _each_output(rng.normal(0, np.sqrt(self.variances)), self.bases.transpose(0, 2, 1))
        return lambda x: ((phi := self.features(x)) @ self.weights.T, phi @ moves.T)

    @property
    def widths(self) -> tuple[int, int]:
        return self.features.network.n_inputs, len(self.weights)

    def describe(self) -> str:
        return describe_network(self.features.network)

    def state(self) -> State:
        return vars(self) | {"features": self.features.network._state(), "sums": vars(self.sums)}

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Self:
        features = Features(Network._from_state(state["features"]))
        arrays = (state[key] for key in ("levels", "bases", "variances", "weights"))
        return cls(features, Sums(**state["sums"]), *arrays)


def _each_output(rows: Array, matrices: Array) -> Array:
    """Each output's row (Y, H) times its matrix, of which there are 1 or Y."""
    return rows @ matrices[0] if len(matrices) == 1 else (rows[:, None] @ matrices)[:, 0]
