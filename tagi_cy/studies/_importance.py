"""A rare region's probability, by importance sampling.

A small subset simulation finds the region, and a proposal is fitted to it. Where that has too few
points, as on a shell around hundreds of inputs, subset simulations measure what it leaves out.
"""

import functools
from typing import NamedTuple

import numpy as np

from tagi_cy._utils.points import normal_points, sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._proposal import Proposal, covering
from tagi_cy.studies._sampling import error_of
from tagi_cy.studies._subsets import Score, scored, subset_simulation

HEAVIEST = 1 / 32  # of a replicate's probability: a point that carries more is not covered


class Found(NamedTuple):
    """Normal coordinates at which a score is positive, and weights that sum to that probability."""

    points: Array
    weights: Array

    def where(self, kept: np.ndarray) -> Found:
        return Found(self.points[kept], self.weights[kept])

    @classmethod
    def joined(cls, *parts: Found) -> Found:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def estimate(replicates: list[Found]) -> tuple[float, float]:
    """The probability and its 95% error."""
    estimates = np.array([each.weights.sum() for each in replicates])
    return float(estimates.mean()), float(error_of(estimates))


def _by_subsets(score: Score, inputs: Inputs, n: int, seed: list[int]) -> Found:
    chance, u = subset_simulation(score, inputs, n, seed)
    return Found(u, np.full(len(u), chance / max(len(u), 1)))


def _by_proposal(
    score: Score, inputs: Inputs, proposal: Proposal, n: int, seed: list[int]
) -> tuple[Found, Array]:
    """With the proposal's `log_weights` at its points."""
    *_, logs, values = scored(score, inputs, u := proposal.points(n, seed)).T
    u, logs = u[values > 0], logs[values > 0]
    if inputs.restricted:  # its weights are known up to their mean
        usual = inputs.weighted(normal_points(sobol_engine(len(inputs), seed), 4 * n))[1]
        logs -= np.logaddexp.reduce(usual) - np.log(len(usual))
    ratios = proposal.log_weights(u)
    return Found(u, np.exp(logs + ratios) / n), ratios


def _where_defined(score: Score, x: Array) -> Array:
    """Scouts and the proposal go beyond the points that a subset simulation has checked, and a
    function may be undefined there. Such rows are found by halving, and count as not failing."""
    try:
        with np.errstate(invalid="ignore"):
            return score(x)
    except ValueError, FloatingPointError:
        if len(x) == 1:
            return np.full(1, -np.inf)
    return np.concatenate([_where_defined(score, half) for half in np.array_split(x, 2)])


def rare_points(score: Score, inputs: Inputs, n: int, seeds: list[list[int]]) -> list[Found]:
    """For each seed, about as accurate as a subset simulation of n points a level, or more so."""

    def by_subsets() -> list[Found]:
        return [_by_subsets(score, inputs, n, seed) for seed in seeds]

    if len(seeds) == 1:  # no scatter to judge a proposal by
        return by_subsets()
    pilot = _by_subsets(score, inputs, n // 4, [*seeds[0], 3])
    tolerant, rough = functools.partial(_where_defined, score), float(pilot.weights.sum())
    if (proposal := covering(tolerant, inputs, pilot.points, rough, [*seeds[0], 1])) is None:
        return by_subsets()
    drawn = [_by_proposal(tolerant, inputs, proposal, n // 2, [*seed, 2]) for seed in seeds]
    sampled = [found for found, _ in drawn]
    mean, error = estimate(sampled)
    most = np.log(HEAVIEST * n / 2 * max(mean, rough, 1e-300))

    def uncovered(found: Found) -> Found:
        return found.where(proposal.log_weights(found.points) > most)

    light = [found.where(ratios <= most) for found, ratios in drawn]
    light_mean, light_error = estimate(light)
    if 2 * uncovered(pilot).weights.sum() <= error <= 2 * light_error:
        return sampled
    rest = [uncovered(each) for each in by_subsets()]
    # A few heavy points measure badly, but they may be all that shows a part which levels lose.
    if mean - light_mean > 2 * estimate(rest)[0]:
        return sampled
    return list(map(Found.joined, light, rest, strict=True))
