"""The chance that the simulator fails at a point, learned from where it has.

It is a Gaussian-process classifier in the weight space: a logistic regression on a linear trend
and on kernels around some of the runs. Laplace's evidence chooses the kernels' length and the
prior's size. So a sharp border is followed, and failures that come at random give a constant.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.special import expit, log_expit, logit

from tagi_cy._core.attempts import Attempts
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.process import squared_distances

type Chance = Callable[[Array, bool], Array]  # of x (n, X), and whether to be cautious: (n,)
MOST_CENTRES = 96
LENGTHS = np.inf, 2, 1, 0.5, 0.25  # in stds of the inputs, times the root of their number
SIZES = 0, 1, 4, 16, 64  # the prior std of the log odds about their constant
CHAINS, WARM_UP, KEPT, LEAPS = 16, 8, 16, 12  # the last three are of each chain


@dataclass(frozen=True)
class _Posterior:
    """Of weights whose prior is standard normal. They go along the first axis."""

    features: Array  # (m, W), of the runs
    failed: Array  # (m, 1), zero or one
    counts: Array  # (m, 1), of mean one: they restore the rate of failure, but add no evidence

    def log_density(self, w: Array) -> Array:
        logs = self.counts * log_expit((2 * self.failed - 1) * (self.features @ w))
        return np.asarray(logs.sum(axis=0) - np.sum(w * w, axis=0) / 2)

    def slope(self, w: Array) -> Array:
        misses = self.counts * (self.failed - expit(self.features @ w))
        return np.asarray(self.features.T @ misses - w)

    @functools.cached_property
    def laplace(self) -> tuple[float, Array, Array]:
        """The log evidence, the mode (W, 1) and a root of the covariance, by Newton's method."""
        w = np.zeros((self.features.shape[1], 1))
        for _ in range(50):
            chance, before = expit(self.features @ w), self.log_density(w).item()
            curvature = self.features.T @ (self.counts * chance * (1 - chance) * self.features)
            curvature += np.eye(len(w))
            step = np.linalg.solve(curvature, slope := self.slope(w))
            if np.vdot(step, slope) < 1e-4:
                break
            while self.log_density(w + step).item() < before:
                step /= 2
            w = w + step
        root = np.linalg.inv(np.linalg.cholesky(curvature)).T
        return before - np.linalg.slogdet(curvature)[1] / 2, w, root

    @functools.cached_property
    def draws(self) -> Array:
        """(W, draws), by Hamiltonian Monte Carlo in the coordinates of Laplace's root. His Gaussian
        will not do: under a sharp border the posterior is a cone, and the Gaussian's draws put
        runs on the wrong side. Each chain's step shrinks when it is refused."""
        (_, mode, root), rng = self.laplace, np.random.default_rng(0)
        w, steps, kept = np.tile(mode, CHAINS), np.full(CHAINS, 0.2), []
        for _ in range(WARM_UP + KEPT):
            momentum, step = rng.normal(size=w.shape), steps * rng.uniform(0.5, 1.5, CHAINS)
            before, moved = self.log_density(w) - np.sum(momentum**2, axis=0) / 2, w
            for k in range(LEAPS + 1):
                moved = moved + (k > 0) * step * (root @ momentum)
                momentum += step * (root.T @ self.slope(moved)) / (1 if 0 < k < LEAPS else 2)
            gain = self.log_density(moved) - np.sum(momentum**2, axis=0) / 2 - before
            accepted = gain > -rng.exponential(size=CHAINS)
            kept.append(w := np.where(accepted, moved, w))
            if len(kept) <= WARM_UP:
                steps *= np.where(accepted, 1.1, 0.6)
        return np.hstack(kept[WARM_UP:])


class _Classifier(NamedTuple):
    """The log odds of failure are basis(x, length) scaling weights."""

    length: float
    scaling: Array
    posterior: _Posterior


@dataclass(frozen=True)
class Border:
    """It is a `Chance`, by the first of the classifiers, which has the most evidence."""

    basis: Callable[[Array, float], Array]
    classifiers: list[_Classifier]

    def __call__(self, x: Array, cautious: bool) -> Array:
        """A cautious chance is averaged over the weights' posterior, by MacKay's approximation. It
        is nearer to one half where the runs leave the border open."""
        length, scaling, posterior = self.classifiers[0]
        mode, root = (scaling @ each for each in posterior.laplace[1:])
        odds = np.empty(len(x))
        for rows in check.slabs(len(x), 8 * len(mode)):
            odds[rows] = (basis := self.basis(x[rows], length)) @ mode[:, 0]
            if cautious:
                odds[rows] /= np.sqrt(1 + np.pi / 8 * np.sum((basis @ root) ** 2, axis=1))
        return np.asarray(expit(odds))

    @functools.cached_property
    def _drawn(self) -> dict[float, tuple[Array, Array]]:
        """By length: draws of the weights, and the log odds of failure up to which each says that
        the simulator works. As in `Study.works`, it does where its chance is at least half the
        best among the runs. Each classifier has draws in proportion to its evidence: a few
        failures may have come at random, or may mark a region."""
        logs = np.array([each.posterior.laplace[0] for each in self.classifiers])
        totals = np.cumsum(np.exp(logs - logs[0]))
        counts = np.diff(np.rint(CHAINS * KEPT * totals / totals[-1]), prepend=0).astype(int)
        found: dict[float, list[Array]] = {}
        for (length, scaling, posterior), count in zip(self.classifiers, counts, strict=True):
            if count:
                weights = posterior.draws[:, -count:]
                best = expit(-posterior.features @ weights).max(axis=0)
                found.setdefault(length, []).append(
                    np.vstack([scaling @ weights, -logit(best / 2)])
                )
        tables = {length: np.hstack(parts) for length, parts in found.items()}
        return {length: (table[:-1], table[-1]) for length, table in tables.items()}

    def regions(self, x: Array) -> np.ndarray:
        """(n, draws): whether the simulator works at x, by each plausible border."""
        return np.hstack([self._works(x, length, slice(None)) for length in self._drawn])

    def some_regions(self, count: int) -> list[Callable[[Array], np.ndarray]]:
        """That many of them, evenly chosen, each as a function of its own."""
        every = [
            functools.partial(self._works, length=length, draws=k)
            for length, (_, most) in self._drawn.items()
            for k in range(len(most))
        ]
        return [every[int((k + 0.5) * len(every) / count)] for k in range(count)]

    def _works(self, x: Array, length: float, draws: int | slice) -> np.ndarray:
        weights, most = (each[..., draws] for each in self._drawn[length])
        result = np.empty((len(x), *most.shape), bool)
        for rows in check.slabs(len(x), 8 * CHAINS * KEPT):
            result[rows] = self.basis(x[rows], length) @ weights <= most
        return result


@functools.lru_cache(4)
def failure_chance(attempts: Attempts, categorical: tuple[int, ...]) -> Border:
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

    failed, counts = (
        1.0 * attempts.failed[:, None],
        attempts.weight[:, None] / attempts.weight.mean(),
    )
    options = []
    for length in LENGTHS:
        count = basis(z[:1], length).shape[1] - z.shape[1] - 1
        values, vectors = np.linalg.eigh(basis(centres, length)[:count, :count])
        whitening = np.eye(count + z.shape[1] + 1)
        whitening[:count, :count] = vectors / np.sqrt(values.clip(0) + 1e-4)
        features = basis(z, length) @ whitening
        for size in SIZES:
            std = np.append(np.full(len(whitening) - 1, size), np.hypot(size, 3))
            posterior = _Posterior(features * std, failed, counts)
            options.append(_Classifier(length, whitening * std, posterior))
    options.sort(key=lambda option: -option.posterior.laplace[0])
    return Border(lambda x, length: basis(encoded(x) - middle, length), options)
