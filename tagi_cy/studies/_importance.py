"""A rare region's probability, by importance sampling from a mixture that is fitted to it.

One subset simulation finds the region. More of them take over where the mixture serves badly, as it
does among hundreds of inputs.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri

from tagi_cy._utils.points import normal_points, sobol_engine, unit_points
from tagi_cy._utils.types import Array
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._mixture import Mixture
from tagi_cy.studies._sampling import error_of, resampled
from tagi_cy.studies._subsets import CHAIN, chains, scored, subset_simulation

type Score = Callable[[Array], Array]
FITTED = 4096  # points that the mixture follows


class Found(NamedTuple):
    """Normal coordinates at which a score is positive, and weights that sum to that probability."""

    points: Array
    weights: Array


def _by_subsets(score: Score, inputs: Inputs, n: int, seed: list[int]) -> Found:
    chance, u = subset_simulation(score, inputs, n, seed)
    return Found(u, np.full(len(u), chance / max(len(u), 1)))


def _by_mixture(score: Score, inputs: Inputs, mixture: Mixture, n: int, seed: list[int]) -> Found:
    u = mixture.points(unit_points(sobol_engine(len(inputs) + 1, seed), n))
    *_, logs, values = scored(score, inputs, u).T
    u, logs = u[values > 0], logs[values > 0]
    if inputs.restricted:  # its weights are known up to their mean
        usual = inputs.weighted(normal_points(sobol_engine(len(inputs), seed), 4 * n))[1]
        logs -= np.logaddexp.reduce(usual) - np.log(len(usual))
    return Found(u, np.exp(logs - np.vecdot(u, u) / 2 - mixture.density(u)[0]) / n)


def _where_defined(score: Score, x: Array) -> Array:
    """Scouts and the mixture go beyond the points that a subset simulation has checked, and a
    function may be undefined there. Such rows are found by halving, and count as not failing."""
    try:
        with np.errstate(invalid="ignore"):
            return score(x)
    except ValueError, FloatingPointError:
        if len(x) == 1:
            return np.full(1, -np.inf)
    return np.concatenate([_where_defined(score, half) for half in np.array_split(x, 2)])


def _scouted(score: Score, inputs: Inputs, chance: float, rng: np.random.Generator) -> Array:
    """Levels lose a part of the region that the score gives no early sign of. Points from a
    distribution that reaches it in two stds find every part, and chains then bring them to where
    it is likely. What lies a std beyond it adds too little to seek."""
    reach = max(-ndtri(chance), 2)
    u = normal_points(sobol_engine(len(inputs), rng), FITTED) * reach / 2
    points, stride = scored(score, inputs, u.clip(-reach - 1, reach + 1)), 0.6
    points = points[points[:, -1] > 0]
    for _ in range(2 * bool(len(points))):
        starts = points[np.arange(-FITTED // CHAIN, 0) % len(points)]
        points, stride = chains(score, inputs, starts, 0, stride, rng)
    return points[:, :-2]


def _proposal(score: Score, inputs: Inputs, found: Found, seed: list[int]) -> Mixture:
    def fitted(u: Array) -> Mixture:
        return Mixture.fit(u, np.ones(len(u)), rng, worth=2 / CHAIN)

    rng = np.random.default_rng(seed)
    mixture = fitted(found.points[resampled(np.log(found.weights), FITTED, rng)])
    if len(u := _scouted(score, inputs, float(found.weights.sum()), rng)):
        mixture = mixture.beside(fitted(u), 0.25)
    return mixture.with_tails()


def _estimate(found: list[Found]) -> tuple[float, float]:
    """The probability and its 95% error."""
    estimates = np.array([each.weights.sum() for each in found])
    return float(estimates.mean()), float(error_of(estimates))


def rare_points(score: Score, inputs: Inputs, n: int, seeds: list[list[int]]) -> list[Found]:
    """For each seed, about as accurate as a subset simulation of n points a level, or more so."""
    first, mixed = _by_subsets(score, inputs, n, seeds[0]), None
    # One seed has no scatter, and with more inputs chance would set the mixture's covariances.
    if len(seeds) > 1 and len(first.points) and len(inputs) ** 2 <= FITTED:
        tolerant = functools.partial(_where_defined, score)
        mixture, rough = _proposal(tolerant, inputs, first, [*seeds[0], 1]), first.weights.sum()
        mixed = [_by_mixture(tolerant, inputs, mixture, n // 2, [*seed, 2]) for seed in seeds]
        # Each level adds (CHAIN − 1)/n to the relative variance, and its chains about double that.
        scatter = np.sqrt(2 * (CHAIN - 1) / n * max(-np.log(rough) / np.log(CHAIN), 1))
        mean, error = _estimate(mixed)
        if mean > rough * (1 - 3 * scatter) and error < 2 * scatter * mean / len(seeds) ** 0.5:
            return mixed
    subsets = [first, *(_by_subsets(score, inputs, n, seed) for seed in seeds[1:])]
    if mixed is None:
        return subsets
    # Either may lose a part of the region, and neither adds one.
    (mean, error), (theirs, their_error) = _estimate(mixed), _estimate(subsets)
    disagree = abs(mean - theirs) > 2 * np.hypot(error, their_error)
    return mixed if (mean > theirs if disagree else error < their_error) else subsets
