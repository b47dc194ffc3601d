"""A linear regression on the inputs, beside the last-layer posterior's network.

With many inputs and few rows, a network learns even a linear trend badly. Where the trend explains
nearly all of an output, the network is given only the rest to learn. Either way, held-out rows then
say how far to move from the trend's prediction towards the network's.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from tagi_cy._runtime.limits import empty_table
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, State
from tagi_cy.surrogate.data import TINY, Data, HeldOut, Job
from tagi_cy.surrogate.regression import Regression, Sums, pooled, regress

MOST_INPUTS = 2048  # past this, its rows · inputs² would outweigh the training
NEARLY_ALL = 0.9  # of the variance
ARRAYS = "weights", "taken", "unit", "trust", "variance_factor"


def _with_constant(x: Array) -> Array:
    return np.column_stack([x, np.ones(len(x))])


def _sums(data: Data, levels: Array, job: Job) -> Sums:
    return Sums.of(_with_constant, data.x.shape[1] + 1, data, pooled(data.precisions(levels)), job)


@dataclass(frozen=True)
class Trend:
    """The network learns (y − taken · trend)/unit. Each of the last four is (Y,)."""

    sums: Sums
    weights: Array  # (Y, X + 1)
    taken: Array  # 0 or 1
    unit: Array
    trust: Array  # in the network, from 0 to 1
    variance_factor: Array  # on the network's

    @functools.cached_property
    def matrix(self) -> Array:
        """(X + 1, Y): what a prediction has of the trend, with the constant last."""
        return np.asarray(self.weights.T * (1 - self.trust * (1 - self.taken)))

    def __call__(self, x: Array) -> Array:
        return np.asarray(x @ self.matrix[:-1] + self.matrix[-1])

    def rest(self, data: Data) -> Data:
        """What the network is to learn."""
        if not self.taken.any():
            return data
        y = empty_table(*data.y.shape)
        for rows in check.slabs(len(y), data.x.shape[1] + y.shape[1]):
            trend = _with_constant(data.x[rows]) @ self.weights.T
            y[rows] = (data.y[rows] - self.taken * trend) / self.unit
        noise = data.noise / self.unit**2 if data.known and data.noise is not None else data.noise
        return replace(data, y=y, noise=noise)

    def updated(self, data: Data, levels: Array, job: Job) -> Trend:
        sums = self.sums + _sums(data, levels, job)
        return replace(self, sums=sums, weights=regress(sums, data.known * levels, None)[0].weights)

    def state(self) -> State:
        return {name: getattr(self, name) for name in ARRAYS} | {"sums": vars(self.sums)}

    @classmethod
    def from_state(cls, state: State) -> Trend:
        return cls(Sums(**state["sums"]), *(state[name] for name in ARRAYS))


@dataclass(frozen=True)
class TrendFit:
    """A trend before it has met the network."""

    trend: Trend
    regression: Regression
    noise: Array
    levels: Array

    @classmethod
    def of(cls, data: Data, levels: Array, job: Job) -> TrendFit:
        sums = _sums(data, levels, job)
        regression, noise = regress(sums, data.known * levels, None)
        # A new row's squared error, over the output's: the noise, and that of the weights.
        error = noise + regression.variances.sum(axis=1) * sums.gram[0, -1, -1] / sums.n
        left = job.shards.first(error / (sums.square / sums.n + TINY))
        taken, ones = (left < 1 - NEARLY_ALL) * (sums.square > 0), np.ones(len(noise))
        unit = np.where(taken, np.sqrt(left.clip(TINY)), 1)
        trend = Trend(sums, regression.weights, 1.0 * taken, unit, ones, ones)
        return cls(trend, regression, noise, levels)

    def predict(self, x: Array) -> HeldOut:
        phi = _with_constant(x)
        mean = phi @ self.trend.weights.T
        return HeldOut.of(mean, self.regression.variance(phi), self.noise)
