"""posterior="last_layer": diagonal TAGI learns the features, and the output layer is exact."""

import functools
from dataclasses import dataclass, replace
from typing import Self, final

import numpy as np

from tagi_cy._network import Network
from tagi_cy._runtime.threads import map_rows
from tagi_cy._utils.types import Array, Generators, Indices, State
from tagi_cy.surrogate.data import Data, HeldOut, Job
from tagi_cy.surrogate.folds import Folds, all_but, fold_numbers
from tagi_cy.surrogate.layerwise import fixed_network, stack_of
from tagi_cy.surrogate.member import (
    Description,
    Finished,
    Function,
    Layered,
    Member,
    Stack,
    Trainer,
)
from tagi_cy.surrogate.regression import Regression, Sums, each_output, pooled, regress
from tagi_cy.surrogate.schedule import Rounds
from tagi_cy.surrogate.settings import Settings
from tagi_cy.surrogate.trend import MOST_INPUTS, Trend, TrendFit
from tagi_cy.surrogate.wide import FEW, Features, WideTraining, describe_network, train_until_best

# Each costs a decomposition. More outputs weigh the rows by the mean of their learned patterns.
MOST_PATTERNS = 64
MIXTURES = 128
BLOCK = 512  # held-out rows that are predicted in one task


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
class LastLayer(Member):
    name = "last_layer"

    features: Features
    sums: Sums  # of what the trend leaves to the network
    levels: Array  # (Y,): what each row's noise is relative to
    output: Regression  # as it enters a prediction
    trend: Trend | None = None

    @classmethod
    def solve(
        cls,
        features: Features,
        sums: Sums,
        levels: Array,
        trend: Trend | None,
        known: bool,
        job: Job,
    ) -> Self:
        floor = known * _rest_levels(levels, trend, known)
        output = regress(sums, floor, job.settings.prior_scale)[0]
        if trend is not None:
            weights = output.weights * (trend.trust * trend.unit)[:, None]
            output = Regression(
                output.bases, output.variances * trend.variance_factor[:, None], weights
            )
        return cls(features, sums, levels, output, trend)

    def updated(self, every: Data | None, new: Data, job: Job) -> Self:
        trend = self.trend and self.trend.updated(new, self.levels, job)
        own = _rest_levels(self.levels, trend, new.known)
        sums = self.sums + _sums(self.features, trend.rest(new) if trend else new, own, job)
        return self.solve(self.features, sums, self.levels, trend, new.known, job)

    def _mean(self, x: Array, phi: Array) -> Array:
        mean = phi @ self.output.weights.T
        return np.asarray(mean if self.trend is None else mean + self.trend(x))

    def mean(self, x: Array) -> Array:
        return self._mean(x, self.features(x))

    def moments(self, x: Array) -> tuple[Array, Array]:
        phi = self.features(x)
        return self._mean(x, phi), self.output.variance(phi)

    def difference_var(self, a: Array, b: Array) -> Array:
        return self.output.variance(self.features(a) - self.features(b))

    @property
    def stack(self) -> Stack:
        """The mean without the trend."""
        return [*stack_of(self.features.network)[:-1], self.output.weights.T]

    @functools.cached_property
    def _mean_network(self) -> Network:
        return fixed_network([self.stack], self.features.network.layers[1])

    def jacobian(self, x: Array) -> Array:
        slopes = self._mean_network.jacobian(x)
        return slopes if self.trend is None else slopes + self.trend.matrix[:-1].T

    def layered(self) -> Layered:
        return Layered([self.stack] + ([] if self.trend is None else [[self.trend.matrix]]))

    def deviations(self, rngs: Generators) -> Function:
        bases, variances, _ = self.output
        stds, turned = np.sqrt(variances), bases.transpose(0, 2, 1)
        moves = np.array([each_output(rng.normal(0, stds), turned) for rng in rngs])
        return lambda x: self.features(x) @ moves.mT

    def description(self) -> Description:
        bases, variances, _ = self.output
        fields: dict[str, Array | float] = {"n_bases": len(bases), "size": 2 * self.features.size}
        fields |= {"bases": bases, "variances": variances}
        if self.trend is not None:
            fields["trend"] = self.trend.matrix
        return Description("LAST_LAYER", self._mean_network, fields)

    @property
    def widths(self) -> tuple[int, int]:
        return self.features.network.n_inputs, len(self.output.weights)

    def label(self) -> str:
        return describe_network(
            self.features.network, self.widths[1]
        ) + " and a linear trend" * bool(self.trend)

    def state(self) -> State:
        return self.output._asdict() | {
            "features": self.features.network._state(),
            "sums": vars(self.sums),
            "levels": self.levels,
            "trend": self.trend and self.trend.state(),
        }

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Self:
        features = Features(Network._rebuilt(state["features"]))
        output = Regression(*(state[key] for key in Regression._fields))
        trend = Trend.from_state(state["trend"]) if state["trend"] else None
        return cls(features, Sums(**state["sums"]), state["levels"], output, trend)


def _rest_levels(levels: Array, trend: Trend | None, known: bool) -> Array:
    """Known noise, in the units of what the network learns."""
    return levels / trend.unit**2 if trend and known else levels


def _blind(data: Data, levels: Array, fold: Indices, job: Job) -> tuple[Network, int, State]:
    """With the network's predictions of the fold, and the trend with its own."""
    rows, x = data[all_but(fold, len(data.x))], data.x[fold]
    first = TrendFit.of(rows, levels, job) if x.shape[1] <= MOST_INPUTS else None
    trend = first.trend if first else None
    rest, own = trend.rest(rows) if trend else rows, _rest_levels(levels, trend, rows.known)
    network, epochs = train_until_best(_mixtures(rest, job), job)
    sums = _sums(features := Features(network), rest, own, job)
    output, noise = regress(sums, rows.known * own, job.settings.prior_scale)
    member = LastLayer(features, sums, own, output)
    mean, var = map_rows(member.moments, x, BLOCK, job.n_threads)
    held = HeldOut.of(mean, var, noise)
    if first is None:
        return network, epochs, {"held": vars(held)}
    linear, unit = first.predict(x), first.trend.unit
    mean = first.trend.taken * linear.mean + unit * held.mean
    held = HeldOut.of(mean, unit**2 * held.var, unit**2 * held.noise)
    results = {"held": vars(held), "linear": vars(linear), "trend": first.trend.state()}
    return network, epochs, results


@final
class LastLayerTrainer(Trainer):
    def __init__(self) -> None:
        self.training = WideTraining()
        self.trend: Trend | None = None  # the first fold's

    def hold_out(self, data: Data, folds: Folds, job: Job) -> Rounds[HeldOut]:
        levels = data.noise_levels(job.shards)
        blind = functools.partial(_blind, data, levels)
        results = yield from self.training.hold_out(blind, folds, job)
        network = HeldOut.merge([HeldOut(**part["held"]) for part in results], np.concatenate)
        if "trend" not in results[0]:
            return network.map(lambda array: array[None])
        self.trend = self.trend or Trend.from_state(results[0]["trend"])
        linear = HeldOut.merge([HeldOut(**part["linear"]) for part in results], np.concatenate)
        rows, numbers = data[np.concatenate(folds)], fold_numbers(folds)
        weights, move = rows.precisions(levels), network.mean - linear.mean
        terms = weights * move * (rows.y - linear.mean), weights * move**2, linear.var, network.var
        parts = [
            [term[numbers == k].sum(axis=0) for term in terms] for k in range(max(len(folds), 2))
        ]
        sums, taken = job.shards.total(parts), self.trend.taken

        def blend(
            along: Array, length: Array, linear_var: Array, own: Array
        ) -> tuple[Array, Array]:
            """How far to move from the trend to the network, and the factor on its variance."""
            trust = (along / (length + 1e-300)).clip(0, 1)
            return trust, trust**2 + (1 - trust * (1 - taken)) ** 2 * linear_var / (own + 1e-300)

        self.blend = blend(*sums.sum(axis=0))
        others = (1 - np.eye(len(sums))) @ sums.swapaxes(0, 1)
        trust, factor = (array[numbers] for array in blend(*others))
        # The part of the move that is not made is an error, apart from the network's own.
        noise = network.noise + (1 - trust) ** 2 * (linear.noise - network.noise)
        held = HeldOut.of(linear.mean + trust * move, factor * network.var, noise)
        return held.map(lambda array: array[None])

    def finish(self, data: Data, weights: Array, job: Job) -> Rounds[list[Finished]]:
        yield from ()
        levels, trend = data.noise_levels(job.shards), None
        if self.trend is not None:
            trend = TrendFit.of(data, levels, job).trend
            if job.shards.total(len(data.x)) >= FEW:  # the first fold's network goes on
                trend = replace(trend, taken=self.trend.taken, unit=self.trend.unit)
            trend = replace(
                trend, trust=self.blend[0], variance_factor=self.blend[1] * trend.unit**2
            )
        rest = trend.rest(data) if trend else data
        features = Features(self.training.final(_mixtures(rest, job), job))
        sums = _sums(features, rest, _rest_levels(levels, trend, data.known), job)
        return [Finished(LastLayer.solve(features, sums, levels, trend, data.known, job), 0)]
