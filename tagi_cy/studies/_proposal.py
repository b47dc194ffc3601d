"""A distribution that covers a rare region, from scouts and from points that are known in it."""

from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtr, ndtri

from tagi_cy._utils.points import normal_points, sobol_engine, unit_points
from tagi_cy._utils.types import Array
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._mixture import Mixture, spread_out
from tagi_cy.studies._sampling import resampled
from tagi_cy.studies._subsets import CHAIN, Score, chains, scored

SCOUTS = 4096
LEAST_SHARE = 1e-4  # of the probability, in a part of the region that is worth seeking
LEAST_CHANCE = 1e-11  # of a region that is sought where the levels have found none
CLUSTERS = 32  # of each group of points
FEW_AXES, MOST_AXES = 8, 32  # that are all kept, and that are chosen from more


def informed_axes(u: Array) -> Array:
    """(D, r): the directions in which independent points (n, D) differ from a standard normal
    sample. They are the singular vectors beyond Marchenko and Pastur's edges, and the leading
    one in any case."""
    n, width = u.shape
    if width <= FEW_AXES:
        return np.eye(width)
    _, sizes, axes = np.linalg.svd(u / n**0.5, full_matrices=False)
    excess = abs(sizes - 1) - np.sqrt(width / n)
    excess[0] = np.inf
    return np.asarray(axes[np.argsort(-excess)[: min(np.sum(excess > 0), MOST_AXES)]].T)


class Proposal(NamedTuple):
    """Half of it is a mixture along some axes, and standard normal across them. That follows a
    narrow or a curved region, but only a few parts. The other half are standard normals around any
    number of centres."""

    mixture: Mixture
    axes: Array  # (D, r)
    centres: Array  # (K, D)
    shares: Array  # (K,), of those

    def points(self, n: int, seed: list[int]) -> Array:
        """Sobol' points lie along the axes, where they gain the most."""
        (width, rank), half = self.axes.shape, n // 2
        u = np.random.default_rng([*seed, 1]).normal(size=(n, width))
        levels = unit_points(sobol_engine(rank + 1, seed), n)
        along = np.vstack([self.mixture.points(levels[:half]), ndtri(levels[half:, 1:])])
        u += (along - u @ self.axes) @ self.axes.T
        u[half:] += self.centres[np.searchsorted(np.cumsum(self.shares)[:-1], levels[half:, 0])]
        return u

    def log_weights(self, u: Array) -> Array:
        """The standard normal density over its own."""
        along, centres = u @ self.axes, self.centres
        fitted = self.mixture.density(along)[0] + np.vecdot(along, along) / 2
        ratios = np.exp((u @ centres.T - np.vecdot(centres, centres) / 2).clip(-600, 600))
        return np.asarray(np.log(2) - np.logaddexp(fitted, np.log(ratios @ self.shares)))


def _along_each(score: Score, inputs: Inputs, distances: Array, rng: np.random.Generator) -> Array:
    """Centres (K, D) for the inputs that reach the region nearly alone, each at the least of those
    distances that does. Wide scouts miss them if the score grows with all the inputs' squares,
    since they then all fail."""
    ways = np.vstack([np.eye(len(inputs)), -np.eye(len(inputs))])
    nearest = np.zeros(len(ways))
    for distance in distances[::-1]:
        u = np.where(ways, distance * ways, rng.normal(size=ways.shape))
        nearest[scored(score, inputs, u)[:, -1] > 0] = distance
    return np.asarray((nearest[:, None] * ways)[nearest > 0])


def _settled(
    score: Score, inputs: Inputs, points: Array, reach: float, rng: np.random.Generator
) -> Array:
    """(CHAIN, chains, D): chains bring `scored` points to where the region is likely, and part
    those of one ancestor.

    A direction's squared error is D over the number of chains. Their stride falls as one over the
    reach, so the steps in which they forget their start grow as its square.
    """
    count, stride = int(np.clip(8 * len(inputs), 512, 2048)), 0.6
    points = points[resampled(np.zeros(len(points)), count, rng)]
    for _ in range(int(np.ceil(reach**2 / 3))):
        points, stride = chains(score, inputs, points[-count:], 0, stride, rng)
    return points[:, :-2].reshape(CHAIN, count, -1)


def _cluster_means(points: Array, rng: np.random.Generator) -> Array:
    nearest = spread_out(points, np.ones(len(points)), CLUSTERS, rng)
    return np.array([points[nearest == k].mean(axis=0) for k in np.unique(nearest)])


def covering(
    score: Score, inputs: Inputs, known: Array, chance: float, seed: list[int]
) -> Proposal | None:
    """From a subset simulation's points, and its probability. None if nothing is found.

    Its levels lose a part of the region that the score gives no early sign of. Scouts from a
    distribution that reaches the region in two stds find such parts.
    """
    chance = chance or LEAST_CHANCE / LEAST_SHARE
    rng, (reach, far) = np.random.default_rng(seed), -ndtri([chance, chance * LEAST_SHARE])
    reach = max(reach, 2)
    wide = normal_points(sobol_engine(len(inputs), rng), SCOUTS) * reach / 2
    starts = (scored(score, inputs, u) for u in (known, wide.clip(-far, far)))
    groups = [
        _settled(score, inputs, failing, reach, rng)
        for each in starts
        if len(failing := each[each[:, -1] > 0])
    ]
    if not groups:
        return None
    axes = informed_axes(np.vstack([each[-1] for each in groups]))
    groups = [np.vstack(each @ axes) for each in groups]
    mixture, *others = (Mixture.fit(u, np.ones(len(u)), rng, worth=2 / CHAIN) for u in groups)
    centres = [_cluster_means(u, rng) @ axes.T for u in groups]
    centres.append(_along_each(score, inputs, np.linspace(reach - 1, far, 8), rng))
    # Each set has the same share. A distance is rough, so the root of its tail weighs a centre.
    roots = [ndtr(-np.linalg.norm(each, axis=1)) ** 0.5 for each in centres]
    shares = np.concatenate([each / each.sum() for each in roots])
    mixture = mixture.beside(others[0], 0.25) if others else mixture
    return Proposal(mixture.with_tails(), axes, np.vstack(centres), shares / shares.sum())
