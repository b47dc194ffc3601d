"""The chance that the simulator fails at a point, learned from where it has.

It is a Gaussian-process classifier in the weight space: a logistic regression on a linear trend
and on kernels around some of the runs. Laplace's evidence chooses the kernels' length and the
prior's size. So a sharp border is followed, and failures that come at random give a constant.
"""

import functools
from collections.abc import Callable

import numpy as np
lazy from scipy.special import expit, log_expit

from tagi_cy._core.attempts import Attempts
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.process import squared_distances

type Chance = Callable[[Array, bool], Array]  # of x (n, X), and whether to be cautious: (n,)
MOST_CENTRES = 96
LENGTHS = np.inf, 2, 1, 0.5, 0.25  # in stds of the inputs, times the root of their number
SIZES = 0, 1, 4, 16, 64  # the prior std of the log odds about their constant


def _fit(features: Array, attempts: Attempts, std: Array) -> tuple[float, Array, Array]:
    """The log evidence, the weights and a root of their covariance, by Newton's method."""
    features, signs, counts = features * std, 2.0 * attempts.failed - 1, attempts.weight
    counts = counts / counts.mean()  # they restore the rate of failure, but add no evidence
    weights = np.zeros(len(std))

    def log_posterior(w: Array) -> float:
        return float(counts @ log_expit(signs * (features @ w)) - w @ w / 2)

    for _ in range(50):
        chance, before = expit(features @ weights), log_posterior(weights)
        curvature = features.T * (counts * chance * (1 - chance)) @ features + np.eye(len(std))
        slope = (counts * (attempts.failed - chance)) @ features - weights
        step = np.linalg.solve(curvature, slope)
        if step @ slope < 1e-4:
            break
        while log_posterior(weights + step) < before:
            step /= 2
        weights = weights + step
    root = std[:, None] * np.linalg.inv(np.linalg.cholesky(curvature)).T
    return before - np.linalg.slogdet(curvature)[1] / 2, weights * std, root


@functools.lru_cache(4)
def failure_chance(attempts: Attempts, categorical: tuple[int, ...]) -> Chance:
    """A cautious chance is averaged over the weights' posterior, by MacKay's approximation. It is
    nearer to one half where the runs leave the border open."""
    numeric = np.setdiff1d(np.arange(attempts.x.shape[1]), categorical)
    labels = [(k, code) for k in categorical for code in np.unique(attempts.x[:, k])]
    # Ranks are even whatever the units, and beyond the runs they keep the verdict at the edge.
    levels = np.linspace(-1, 1, 9)
    knots = np.quantile(attempts.x[:, numeric], (levels + 1) / 2, axis=0).T

    def encoded(x: Array) -> Array:
        ranks = [
            np.interp(x[:, k], at, 3**0.5 * levels) for k, at in zip(numeric, knots, strict=True)
        ]
        return np.column_stack([*ranks, *(2.0 * (x[:, k] == code) - 1 for k, code in labels)])

    z = encoded(attempts.x)
    middle = z.mean(axis=0)
    z -= middle
    rng = np.random.default_rng(0)
    sides = (np.flatnonzero(attempts.failed == side) for side in (True, False))
    centres = z[np.concatenate([rng.permutation(rows)[: MOST_CENTRES // 2] for rows in sides])]

    def basis(z: Array, length: float) -> Array:
        near = centres[: len(centres) * (length < np.inf)]
        kernels = np.exp(-squared_distances(z, near) / (2 * length**2 * z.shape[1]))
        return np.column_stack([kernels, z / z.shape[1] ** 0.5, np.ones(len(z))])

    options = []
    for length in LENGTHS:
        count = basis(z[:1], length).shape[1] - z.shape[1] - 1
        values, vectors = np.linalg.eigh(basis(centres, length)[:count, :count])
        whitening = np.eye(count + z.shape[1] + 1)
        whitening[:count, :count] = vectors / np.sqrt(values.clip(0) + 1e-4)
        features = basis(z, length) @ whitening
        for size in SIZES:
            std = np.append(np.full(len(whitening) - 1, size), np.hypot(size, 3))
            evidence, weights, root = _fit(features, attempts, std)
            options.append((evidence, length, whitening @ weights, whitening @ root))
    _, length, weights, root = max(options, key=lambda option: option[0])

    def chance(x: Array, cautious: bool) -> Array:
        odds = np.empty(len(x))
        for rows in check.slabs(len(x), 8 * len(weights)):
            odds[rows] = (features := basis(encoded(x[rows]) - middle, length)) @ weights
            if cautious:
                odds[rows] /= np.sqrt(1 + np.pi / 8 * np.sum((features @ root) ** 2, axis=1))
        return np.asarray(expit(odds))

    return chance
