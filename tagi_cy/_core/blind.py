"""A network's error on rows that it has not seen, and the variance that accounts for it.

Every epoch counts the rows again, so the parameters' variances shrink far below the real error.
Training residuals cannot mend that, since a network with more parameters than rows fits them all.
So some rows are set aside. Of many, the network itself can spare a few. Of few it needs them all,
and copies of it are trained beside it, each blind to a fold.

A row's fold follows from its numbers, so it is the same in every call, order and rank.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tagi_cy._core.lack_of_fit import STEEPNESS
from tagi_cy._core.runs import Runs
from tagi_cy._kernels.core.arrays import hash_rows
from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils.types import Array, Indices

LEAST_HELD, MOST_HELD = 64, 512  # rows
SPARED = 32  # the network itself goes without one row in this many, at most
FOLDS = 5
KEYS = 2**32
MOST_FACTOR = 1e6


class Split(NamedTuple):
    trained: Runs
    held: Indices  # this rank's


def _split(runs: Runs, keys: np.ndarray, is_held: np.ndarray) -> Split:
    """Of equal rows, one is tested."""
    trained, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    held = held[np.unique(keys[held], return_index=True)[1][: 2 * MOST_HELD]]
    if runs.rows is not None:
        trained, held = runs.rows[trained], runs.rows[held]
    counts = np.array(runs.ranks.gather(len(trained)), np.int64)
    return Split(replace(runs, rows=trained, counts=counts), held)


def set_aside(runs: Runs, has_copies: bool) -> tuple[Split | None, list[Split]]:
    """The network's own split, or else one for each copy. A network that has copies has seen
    all its earlier rows, so it goes on using them."""
    keys, n = hash_rows(runs.x, runs.y, runs.rows), runs.n_total
    wanted = min(n / SPARED, MOST_HELD)
    if wanted >= LEAST_HELD and not has_copies:
        own = _split(runs, keys, keys < int(KEYS * wanted / n))
        # Equal rows go together, so a table of many repeats may have too few to spare.
        if n - own.trained.n_total < 2 * wanted and runs.ranks.total(len(own.held)) > wanted / 2:
            return own, []
    # Few distinct rows need as many copies as few rows do.
    n = int(runs.ranks.total(len(np.unique(keys))))
    count = min(math.ceil(FOLDS * LEAST_HELD / n), FOLDS)
    return None, [_split(runs, keys, keys % FOLDS == fold) for fold in range(count)]


def _posterior_mean(estimate: Array, std: Array) -> Array:
    """Of a variance with that Gaussian estimate, under a flat prior on its square root."""
    values = (np.maximum(estimate, 0) + 5 * std) * np.linspace(1 / 64, 1, 32)[:, None] ** 2
    costs = ((values - estimate) / std) ** 2 / 2
    weights = np.exp(costs.min(axis=0) - costs)
    return np.asarray(np.sum(weights * values, axis=0) / weights.sum(axis=0))


def calibration(held: Array, shaped: float, ranks: Ranks) -> Array | None:
    """The scales of a `LackOfFit`, whose factor accounts for the `shaped` share of the error.

    `held` is (5, m, Y), for held-out rows: the squared residuals of whichever network was blind to
    them and of the network itself, the former's epistemic variance, the noise variance, and y. The
    error of the function is what the noise leaves of the squares. It is raised by their relative
    standard error, since a small sample more often misses large residuals than has too many.
    """
    blind, own, var, noise, y = held
    if (m := ranks.total(len(blind))) == 0:
        return None
    # A copy may have been luckier in its training than the network.
    excess = np.where(ranks.total(np.sum(own - blind, axis=0)) > 0, own, blind) - noise
    error, var, level = ranks.total([a.sum(axis=0) for a in (excess, var, noise)]) / m
    unit = abs(error) + level + 1e-300  # so that fourth powers do not overflow
    excess, noise, error = excess / unit, noise / unit, np.ones(len(unit))
    # A Gaussian residual's square has the variance 2 (error + noise)², so quiet rows tell most.
    for _ in range(5):
        weights = (error + noise + 1e-30) ** -2
        total, estimate = ranks.total([weights.sum(axis=0), np.sum(weights * excess, axis=0)])
        estimate /= total
        scatter = ranks.total(np.sum((weights * (excess - estimate)) ** 2, axis=0))
        std = np.maximum(np.sqrt(scatter) / total, np.sqrt(2 / total))
        error = _posterior_mean(estimate, std)
    error *= unit * (1 + std * np.sqrt(total / m))
    # No variance is lowered: a propagated covariance could not follow that and stay positive.
    factor = np.maximum(shaped * error / np.maximum(var, error / MOST_FACTOR + 1e-300), 1)
    spread = ranks.total(np.sum((y - ranks.total(y.sum(axis=0)) / m) ** 2, axis=0)) / m
    return np.array([factor, np.maximum(error - factor * var, 0), STEEPNESS**2 * spread])
