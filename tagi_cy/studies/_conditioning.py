"""TAGI's inference of the inputs: Gaussian conditioning on the outputs."""

import numpy as np

from tagi_cy._utils.points import square_root, white_points
from tagi_cy._utils.types import Array
from tagi_cy.studies._likelihood import Likelihood

MOST_ITERATIONS = 12


def condition(likelihood: Likelihood, start: Array, seed: int) -> tuple[Array, Array]:
    """The mean and covariance of the prior's normal coordinates.

    Linearise the outputs under the current belief, from their cross-covariance with the inputs;
    condition the prior on that; and repeat. What the linearisation misses is noise.
    """
    width, points = len(start), white_points(len(start), 32, seed)
    mean, cov, pace, last = start, 0.01 * np.eye(width), 1.0, np.inf
    variances = likelihood.variances(start[None])
    for _ in range(MOST_ITERATIONS):
        root = square_root(cov) + 1e-9 * np.eye(width)
        values = likelihood.whitened(mean + points @ root, variances)
        if values.shape[1] > len(points):  # the rest of the outputs' space tells nothing
            values = np.linalg.qr(values.T, "r").T
        centre = values.mean(axis=0)
        cross = points.T @ (values - centre) / len(points)
        missed = (values - centre - points @ cross) / len(points) ** 0.5
        slope = np.linalg.solve(root, cross)
        # In square-root form, since the measurements may be a million times sharper than the prior.
        scatter = np.linalg.qr(np.vstack([missed, np.eye(len(centre))]), "r")
        seen = np.linalg.solve(scatter.T, np.column_stack([slope.T, mean @ slope - centre]))
        factor = np.linalg.qr(np.vstack([seen, np.eye(width, width + 1)]), "r")[:width]
        inverse = np.linalg.inv(factor[:, :-1])
        step, new_cov = inverse @ factor[:, -1] - mean, inverse @ inverse.T
        std = np.sqrt(np.diag(new_cov)) + 1e-9
        change = max(np.max(abs(step) / std), np.max(abs(np.sqrt(np.diag(cov)) / std - 1)))
        if change < 1e-3:
            return mean + step, new_cov
        pace, last = (max(pace / 2, 0.05) if change > last else min(pace * 1.3, 1)), change
        # A linearisation is not to be trusted for more than two prior stds.
        share = pace / max(1, np.max(abs(step)) / 2)
        mean, cov = mean + share * step, cov + share * (new_cov - cov)
    return mean, cov
