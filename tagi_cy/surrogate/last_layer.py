"""posterior="last_layer": diagonal TAGI learns the features, and the output layer is exact."""

import functools
from dataclasses import dataclass
from typing import Self, final

import numpy as np

from tagi_cy._network import Network
from tagi_cy._types import Array, State
from tagi_cy.surrogate.diagonal import Features, cross_fit, describe_network
from tagi_cy.surrogate.layerwise import Stack, fixed_network, stack_of, with_plane
from tagi_cy.surrogate.plane import MOST_INPUTS, Plane, PlaneFit
from tagi_cy.surrogate.posterior import (
    Data,
    Draw,
    HeldOut,
    Job,
    Layered,
    Posterior,
    Reweigh,
)
from tagi_cy.surrogate.regression import Regression, Sums, each_output, pooled, regress
from tagi_cy.surrogate.settings import Settings

# Each costs a decomposition. More outputs weigh the rows by the mean of their learned patterns.
MOST_PATTERNS = 64
MIXTURES = 128


def _mixtures(data: Data, job: Job) -> Data:
    """What the features are learned on. TAGI takes each output for independent evidence, and
    thousands that are alike would freeze it. A few random mixtures need the same features."""
    width = data.y.shape[1]
    if width <= 2 * MIXTURES:
        return data
    mixing = np.random.default_rng(job.seed).choice([-1, 1], (width, MIXTURES)) / width**0.5
    noise = data.noise.mean(axis=1, keepdims=True) if data.noise is not None else None
    y = data.y @ mixing
    return Data(data.x, y, None if noise is None else np.broadcast_to(noise, y.shape), data.known)


def _sums(features: Features, data: Data, levels: Array, job: Job) -> Sums:
    precision = data.precisions(levels)
    if precision.shape[1] > MOST_PATTERNS and not data.known:
        precision = pooled(precision)
    return Sums.of(features, features.size, data, precision, job)


@final
@dataclass(frozen=True)
class LastLayerPosterior(Posterior):
    name = "last_layer"

    features: Features
    sums: Sums  # of what the plane leaves to the network
    levels: Array  # (Y,): what each row's noise is relative to
    output: Regression  # as it enters a prediction
    plane: Plane | None = None

    @classmethod
    def solve(
        cls,
        features: Features,
        sums: Sums,
        levels: Array,
        plane: Plane | None,
        known: bool,
        job: Job,
    ) -> Self:
        floor = known * _rest_levels(levels, plane, known)
        output = regress(sums, floor, job.settings.prior_scale)[0]
        if plane is not None:
            weights = output.weights * (plane.trust * plane.unit)[:, None]
            output = Regression(output.bases, output.variances * plane.doubt[:, None], weights)
        return cls(features, sums, levels, output, plane)

    @classmethod
    def fit(cls, data: Data, job: Job, reweigh: Reweigh) -> tuple[Self, HeldOut]:
        levels = data.noise_levels(job.shards)
        first = PlaneFit.of(data, levels, job) if data.x.shape[1] <= MOST_INPUTS else None
        plane = first.plane if first else None
        own = _rest_levels(levels, plane, data.known)

        def build(network: Network, rows: Data) -> tuple[Self, Array]:
            features = Features(network)
            sums = _sums(features, rows, own, job)
            output, noise = regress(sums, rows.known * own, job.settings.prior_scale)
            return cls(features, sums, own, output), noise

        rest = plane.rest(data) if plane else data
        network, held = cross_fit(rest, job, build, _mixtures(rest, job))
        if first is not None:
            plane, held = first.blend(data, held, job)
        features, data = Features(network), reweigh(held)
        sums = _sums(features, plane.rest(data) if plane else data, own, job)
        return cls.solve(features, sums, levels, plane, data.known, job), held

    def updated(self, data: Data, job: Job) -> Self:
        plane = self.plane and self.plane.updated(data, self.levels, job)
        own = _rest_levels(self.levels, plane, data.known)
        sums = self.sums + _sums(self.features, plane.rest(data) if plane else data, own, job)
        return self.solve(self.features, sums, self.levels, plane, data.known, job)

    def _mean(self, x: Array, phi: Array) -> Array:
        mean = phi @ self.output.weights.T
        return mean if self.plane is None else mean + self.plane(x)

    def mean(self, x: Array) -> Array:
        return self._mean(x, self.features(x))

    def moments(self, x: Array) -> tuple[Array, Array]:
        phi = self.features(x)
        return self._mean(x, phi), self.output.variance(phi)

    def difference_var(self, a: Array, b: Array) -> Array:
        return self.output.variance(self.features(a) - self.features(b))

    @property
    def stack(self) -> Stack:
        """The mean without the plane."""
        return [*stack_of(self.features.network)[:-1], self.output.weights.T]

    @functools.cached_property
    def _mean_network(self) -> Network:
        return fixed_network(self.stack, self.features.network.layers[1])

    def jacobian(self, x: Array) -> Array:
        slopes = self._mean_network.jacobian(x)
        return slopes if self.plane is None else slopes + self.plane.matrix[:-1].T

    def layerwise(self) -> Layered:
        stack, activation = self.stack, self.features.network.layers[1]
        if self.plane is not None:
            stack = with_plane(stack, self.plane.matrix, activation)
        return Layered(stack, np.eye(self.widths[1]))

    def draw(self, rng: np.random.Generator) -> Draw:
        bases, variances, _ = self.output
        moves = each_output(rng.normal(0, np.sqrt(variances)), bases.transpose(0, 2, 1))
        return lambda x: (self._mean(x, phi := self.features(x)), phi @ moves.T)

    @property
    def widths(self) -> tuple[int, int]:
        return self.features.network.n_inputs, len(self.output.weights)

    def describe(self) -> str:
        return describe_network(self.features.network, self.widths[1]) + " and a plane" * bool(
            self.plane
        )

    def state(self) -> State:
        return self.output._asdict() | {
            "features": self.features.network._state(),
            "sums": vars(self.sums),
            "levels": self.levels,
            "plane": self.plane and self.plane.state(),
        }

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Self:
        features = Features(Network._from_state(state["features"]))
        output = Regression(*(state[key] for key in Regression._fields))
        plane = Plane.from_state(state["plane"]) if state.get("plane") else None
        return cls(features, Sums(**state["sums"]), state["levels"], output, plane)


def _rest_levels(levels: Array, plane: Plane | None, known: bool) -> Array:
    """Known noise, in the units of what the network learns."""
    return levels / plane.unit**2 if plane and known else levels
