"""A Gaussian mixture that follows weighted points, to propose others and to tell modes apart."""

import functools
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import ndtri

from tagi_cy._utils.types import Array

MOST_COMPONENTS, POINTS_A_COORDINATE, ITERATIONS = 12, 12, 5
VALLEY = 1.0  # in log density


def spread_out(points: Array, weights: Array, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each point's nearest among centres that are drawn in proportion to their squared distance
    from the earlier ones, so that a small group that lies apart gets its own."""
    nearest, squares = np.zeros(len(points), int), np.full(len(points), 1e100)
    for k in range(count):
        totals = np.cumsum(weights * squares)
        centre = points[np.searchsorted(totals, rng.random() * totals[-1])]
        own = np.einsum("nd,nd->n", moves := points - centre, moves)
        nearest[own < squares], squares = k, np.minimum(own, squares)
    return nearest


@dataclass(frozen=True)
class Mixture:
    shares: Array  # (K,)
    means: Array  # (K, D)
    roots: Array  # (K, D, D): each times its transpose is a covariance

    @classmethod
    def _of(cls, points: Array, parts: Array) -> Mixture:
        """From each point's weight (K, n) in each component. One with too few points is dropped."""
        totals, width = parts.sum(axis=1), points.shape[1]
        counts = totals**2 / (np.einsum("kn,kn->k", parts, parts) + 1e-300)
        kept = (counts > width + 2) | (counts == counts.max())
        parts, counts = parts[kept] / totals[kept, None], counts[kept]
        moves = points.T - (means := parts @ points)[..., None]
        cov = (moves * parts[:, None]) @ moves.swapaxes(1, 2)
        cov *= ((counts + width) / counts)[:, None, None] * (1 + 1e-12 * np.eye(width))
        shares = totals[kept] / totals[kept].sum()
        return cls(shares, means, np.linalg.cholesky(cov + 1e-24 * np.eye(width)))

    @classmethod
    def fit(
        cls, points: Array, weights: Array, rng: np.random.Generator, worth: float = 1
    ) -> Mixture:
        """By expectation-maximisation. One Gaussian serves if Akaike's criterion prefers it. Each
        point is `worth` that share of an independent one."""
        weights, width = weights / weights.sum(), points.shape[1]
        single, size = cls._of(points, weights[None]), worth / (weights @ weights)
        if (count := min(int(size / (POINTS_A_COORDINATE * width)), MOST_COMPONENTS)) < 2:
            return single
        nearest = spread_out(points / (points.std(axis=0) + 1e-300), weights, count, rng)
        parts = 1.0 * (nearest == np.arange(count)[:, None])
        for _ in range(ITERATIONS):
            logs, parts = (mixture := cls._of(points, parts * weights)).density(points)
        gain = size * weights @ (logs - single.density(points)[0])
        return mixture if gain > (len(parts) - 1) * (width + 1) * (width + 2) / 2 else single

    def beside(self, other: Mixture, share: float) -> Mixture:
        return Mixture(
            np.append((1 - share) * self.shares, share * other.shares),
            np.vstack([self.means, other.means]),
            np.vstack([self.roots, other.roots]),
        )

    def with_tails(self) -> Mixture:
        """Beside copies of twice its stds, and of the prior's, which are one. No std grows past
        that: to widen the axes that are as in the prior would thin a copy by 2 to the power D."""
        axes, stds, _ = np.linalg.svd(self.roots)
        wide, widest = (
            Mixture(self.shares, self.means, axes * each[:, None])
            for each in (np.minimum(2 * stds, stds.clip(1)), stds.clip(1))
        )
        return self.beside(wide, 0.15).beside(widest, 0.05)

    def points(self, u: Array) -> Array:
        """(n, D), from uniform points (n, D + 1)."""
        own, z = np.searchsorted(np.cumsum(self.shares)[:-1], u[:, 0]), ndtri(u[:, 1:])
        return self._moved(self.means[own], own, z)

    def _moved(self, points: Array, own: np.ndarray, z: Array) -> Array:
        """In place, by steps z in the units of each one's own component."""
        for k, root in enumerate(self.roots):
            points[own == k] += z[own == k] @ root.T
        return points

    @functools.cached_property
    def _whitening(self) -> tuple[Array, Array]:
        scales = np.linalg.slogdet(self.roots)[1]
        return np.linalg.inv(self.roots), np.log(self.shares) - scales

    def density(self, points: Array) -> tuple[Array, Array]:
        """Its logarithm (n,), less the constant of π, and the components' shares (K, n) in it."""
        inverse, offsets = self._whitening
        z = inverse @ (points.T - self.means[..., None])
        logs = offsets[:, None] - np.einsum("kdn,kdn->kn", z, z) / 2
        parts = np.exp((logs - (top := logs.max(axis=0))).clip(-60))
        return top + np.log(totals := parts.sum(axis=0)), parts / totals

    def moved(self, points: Array, parts: Array, strides: Array, rng: np.random.Generator) -> Array:
        """A proposal that is reversible under the mixture: Crank and Nicolson's step within a
        component that the point may be from. A stride of one draws from the whole mixture anew."""
        odds = np.where(strides == 1, self.shares[:, None], parts)
        own = np.sum(np.cumsum(odds, axis=0)[:-1] < rng.random(len(points)), axis=0)
        noise = rng.normal(size=points.shape) * strides[:, None]
        result = points + (np.sqrt(1 - strides**2) - 1)[:, None] * (points - self.means[own])
        return self._moved(result, own, noise)

    def modes(self, points: Array, logs: Array) -> np.ndarray:
        """Each point's mode, given the true log densities there. Components are joined, from the
        highest border down, unless it lies in a valley below the peaks on both sides."""
        parts = self.density(points)[1]
        shared = parts @ parts.T
        heights = (parts * logs) @ parts.T / (shared + 1e-300)
        modes, peaks = np.arange(len(parts)), np.diag(heights).copy()
        borders = np.argwhere(np.triu(shared >= 1, 1))
        for pair in borders[np.argsort(-heights[*borders.T])]:
            one, other = modes[pair]
            if heights[*pair] > min(peaks[one], peaks[other]) - VALLEY:
                modes[modes == other], peaks[one] = one, max(peaks[one], peaks[other])
        return np.asarray(modes[parts.argmax(axis=0)])
