"""What a run at a point is worth to each goal, as a logarithm, since most are worth very little."""

from abc import ABC, abstractmethod
from typing import override

import numpy as np
lazy from scipy.special import erfcx, log_ndtr, logsumexp, ndtr

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.studies._beliefs import Belief
from tagi_cy.studies._pareto import simplex_points, unbeaten

DIRECTIONS = 128
DEPTHS = 0.5 ** np.arange(0, 12, 1.5)  # beyond a front, over its extent


def log_excess(gap: Array, std: Array) -> Array:
    """log E max(gap + std · z, 0), for a standard normal z."""
    a = (gap / std).clip(-1e6)
    low, high = np.minimum(a, 0), np.maximum(a, 0)
    # Below zero, φ(a) (1 + a Φ(a)/φ(a)), whose ratio erfcx gives without underflow.
    ratio = np.maximum(1 + low * (np.pi / 2) ** 0.5 * erfcx(-low / 2**0.5), 0.1 / (1 + low**2))
    below = np.log(ratio) - low**2 / 2
    above = np.log((2 * np.pi) ** 0.5 * high * ndtr(high) + np.exp(-(high.clip(max=40) ** 2) / 2))
    return np.asarray(np.log(std) + np.where(a < 0, below, above))


class Acquisition(ABC):
    def __init__(self, n_goals: int) -> None:
        self.n_goals = n_goals

    @abstractmethod
    def _worth(self, mean: Array, std: Array) -> Array:
        """(n,), from the goals' columns."""

    def __call__(self, belief: Belief) -> Array:
        """Times the probability that the limits hold."""
        (mean, limits), (std, stds) = (np.hsplit(a, [self.n_goals]) for a in belief)
        return np.asarray(
            self._worth(mean, std) + log_ndtr((-limits / stds).clip(-1e6)).sum(axis=1)
        )

    def meet(self, columns: Array) -> None:  # noqa: B027
        """Take note of runs with those results."""


class Error(Acquisition):
    @override
    def _worth(self, mean: Array, std: Array) -> Array:
        return np.asarray(np.log(np.sum(std**2, axis=1)))


class Threshold(Acquisition):
    """The expected depth on the wrong side."""

    def __init__(self, threshold: float) -> None:
        super().__init__(1)
        self.threshold = threshold

    @override
    def _worth(self, mean: Array, std: Array) -> Array:
        return log_excess(-abs(mean[:, 0] - self.threshold), std[:, 0])


class Improvement(Acquisition):
    """The expected improvement on the best feasible run; with several goals, that of the volume
    that the runs dominate. While no run is feasible, only the limits count."""

    def __init__(self, n_goals: int, seed: int) -> None:
        super().__init__(n_goals)
        self.front, self.seed = np.empty((0, n_goals)), seed

    @override
    def meet(self, columns: Array) -> None:
        goals, limits = np.hsplit(columns, [self.n_goals])
        values = np.vstack([self.front, goals[np.all(limits <= 0, axis=1)]])
        self.front = values[unbeaten(values)] if len(values) else values

    def _cells(self) -> tuple[Array, Array]:
        """Points beyond the front, on rays from a corner behind it, and their log volumes."""
        extent = np.maximum(np.ptp(self.front, axis=0), 1 / len(self.front))
        corner = self.front.max(axis=0) + 0.1 * extent + 1 / len(self.front) ** 2
        rays = simplex_points(self.n_goals, DIRECTIONS, self.seed) + 1e-9
        rays *= corner - self.front.min(axis=0)
        reach = np.max(np.min((corner - self.front)[:, None] / rays, axis=2), axis=0)
        edges = reach + 2 * np.append(DEPTHS, 0)[:, None]
        points = corner - ((edges[1:] + edges[:-1]) / 2)[..., None] * rays
        return points.reshape(-1, self.n_goals), np.log(
            -np.diff(edges**self.n_goals, axis=0)
        ).ravel()

    @override
    def _worth(self, mean: Array, std: Array) -> Array:
        if len(self.front) == 0:
            return np.zeros(len(mean))
        if self.n_goals == 1:
            return log_excess(self.front[0] - mean, std)[:, 0]
        # The expected gain in volume is the integral, beyond the front, of P(result ≤ point).
        (points, volumes), parts = self._cells(), []
        for rows in check.slabs(len(mean), points.size):
            scores = ((points - mean[rows, None]) / std[rows, None]).clip(-1e6)
            parts.append(logsumexp(log_ndtr(scores).sum(axis=2) + volumes, axis=1))
        return np.concatenate(parts)
