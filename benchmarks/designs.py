"""Structured designs on the unit cube, as engineers lay them out."""

import itertools

import numpy as np
from scipy.stats import qmc

Array = np.ndarray


def grid(d: int, rng: np.random.Generator) -> Array:
    """The finest of up to 260 runs; with many inputs, a random part of the three-level one."""
    levels = np.linspace(0, 1, max(int(260 ** (1 / d)), 3))
    points = np.array(list(itertools.product(levels, repeat=d)))
    return points if len(points) <= 260 else rng.permutation(points)[: 15 * d]


def morris(d: int, rng: np.random.Generator) -> Array:
    """Ten trajectories over four levels."""
    points = []
    for _ in range(10):
        points.append(point := rng.integers(4, size=d))
        for k in rng.permutation(d):
            points.append(point := np.where(np.arange(d) == k, (point + 2) % 4, point))
    return np.array(points) / 3


def one_at_a_time(d: int, rng: np.random.Generator) -> Array:
    steps = np.delete(np.linspace(-0.5, 0.5, 9), 4)
    return 0.5 + np.vstack([np.zeros(d), np.kron(np.eye(d), steps[:, None])])


def sweeps(d: int, rng: np.random.Generator) -> Array:
    """Three cases an input, each at eight values of one input."""
    cases = np.repeat(qmc.LatinHypercube(d, seed=rng).random(3 * d), 8, axis=0)
    cases[:, rng.integers(d)] = np.tile(np.linspace(0, 1, 8), 3 * d)
    return cases


def few_levels(d: int, rng: np.random.Generator) -> Array:
    """A Latin hypercube of ten runs an input, but for one input at two to four levels."""
    points, k, count = (
        qmc.LatinHypercube(d, seed=rng).random(10 * d),
        rng.integers(d),
        rng.integers(2, 5),
    )
    points[:, k] = np.floor(points[:, k] * count) / (count - 1)
    return points


def twice(d: int, rng: np.random.Generator) -> Array:
    """Every run of a Latin hypercube, twice."""
    return np.tile(qmc.LatinHypercube(d, seed=rng).random(7 * d), (2, 1))


STRUCTURED = [grid, morris, one_at_a_time, sweeps, few_levels, twice]
