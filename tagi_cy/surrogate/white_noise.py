"""Tells a field's signal, which its outputs share, from the noise that each has alone."""

from typing import NamedTuple

import numpy as np

from tagi_cy._utils.types import Array
from tagi_cy.surrogate.correlation import unit_columns
from tagi_cy.surrogate.data import TINY

ROUNDS = 3


def signal_projector(
    coordinates: Array, z: Array, weights: Array | None = None, white: Array | None = None
) -> tuple[Array, int]:
    """The projector (n, n) that takes white noise out of the runs, and the dimensions that it
    drops. It keeps the coordinates, and what they leave above Gavish and Donoho's threshold.

    That is for noise of one level. So the runs are scaled by their precisions, the `weights`, or a
    noisy one would pass for signal. The outputs are scaled by their `white` variances, or else by
    all that is left of them, in which a quiet one's signal may pass for noise.
    """
    roots = np.ones((len(z), 1)) if weights is None else np.sqrt(weights / weights.max())[:, None]
    span, z = np.linalg.qr(np.hstack([roots, roots * coordinates]))[0], roots * z
    count = min(len(z), z.shape[1] + 1) - span.shape[1]
    if count < 4:
        return np.eye(len(z)), 0
    left = z - span @ (span.T @ z)
    left /= np.sqrt((np.mean(left**2, axis=0) if white is None else white) + TINY)
    # The threshold falls from 2.86 medians as the table narrows.
    shape = count / max(len(z) - span.shape[1], z.shape[1])
    medians = np.polyval([0.56, -0.95, 1.82, 1.43], shape)
    axes, sizes, _ = np.linalg.svd(left, full_matrices=False)
    span = np.hstack([span, axes[:, sizes > medians * np.median(sizes[:count]) + 1e-2]])
    return (span / roots) @ (span * roots).T, len(z) - span.shape[1]


def _dropped(signal: Array) -> Array:
    """(n, 1): the share of each run's noise variance that is in its residual."""
    return np.maximum(1 - np.diag(signal), TINY)[:, None]


def _levels(residuals: Array) -> Array:
    squares = residuals**2
    levels = np.mean(squares / (squares.mean(axis=0) + TINY**2), axis=1, keepdims=True) + TINY
    return np.asarray(levels / levels.mean())


class WhiteNoise(NamedTuple):
    """Its variance is a run's level times an output's own."""

    signal: Array  # (n, n): the projector
    levels: Array  # (n, 1), with a mean of one

    @classmethod
    def of(cls, z: Array, rough: Array) -> WhiteNoise:
        """The projector and the variances each need the other. The levels start from what a `rough`
        fit leaves. The outputs' own cannot, since it passes through the anchors."""
        levels, white = _levels(z - rough), None
        for _ in range(ROUNDS):
            signal = signal_projector(z[:, :0], z, 1 / levels[:, 0], white)[0]
            levels = _levels((z - signal @ z) / np.sqrt(_dropped(signal)))
            white = (found := cls(signal, levels)).variances(z)
        return found

    def variances(self, z: Array) -> Array:
        """Of any outputs of the same runs, at the mean level."""
        squares = np.sum((z - self.signal @ z) ** 2, axis=0)
        return np.asarray(squares / np.sum(_dropped(self.signal) * self.levels))

    def is_real(self, z: Array) -> bool:
        """Whether the noisiest quarter of the outputs have independent residuals, as what is left
        of a smooth field has not. Their mean squared correlation is then one over the dropped
        dimensions. On noise-free simulators it is from two to a hundred times that."""
        count = max(z.shape[1] // 4, 2)
        noisiest = z[:, np.argsort(-self.variances(z), kind="stable")[:count]]
        unit = unit_columns((noisiest - self.signal @ noisiest) / np.sqrt(self.levels))
        squares = (np.sum((unit @ unit.T) ** 2) - count) / (count * (count - 1))
        return bool(squares * (len(z) - np.trace(self.signal)) < 1.5)
