"""How the errors of the outputs go together, from held-out residuals over their stds."""

import numpy as np

from tagi_cy._utils.types import Array

MOST_OUTPUTS = 200  # whose whole correlation matrix is kept
MOST_MODES = 24  # of more outputs


def unit_columns(table: Array) -> Array:
    return np.asarray(table / (np.linalg.norm(table, axis=0) + 1e-100))


def leading_runs(scores: Array) -> Array:
    """(K, n): the combinations of the runs that give the leading modes."""
    scores = unit_columns(scores)
    return np.asarray(np.linalg.eigh(scores @ scores.T)[1][:, : -MOST_MODES - 1 : -1].T)


def error_modes(scores: Array) -> Array | None:
    """(K, Y) with columns of unit length, from (n, Y). Of many outputs only the leading modes are
    kept, which overstates the correlation a little. Of few, it is shrunk towards none by the share
    that chance explains (Schäfer and Strimmer), and the modes are its symmetric root."""
    (n, width), scores = scores.shape, unit_columns(scores)
    if width > MOST_OUTPUTS:
        scores = scores[:: 1 + n // 1000]
        return unit_columns(leading_runs(scores) @ scores + 1e-50)
    apart = scores.T @ scores * (1 - np.eye(width))
    chance = (np.sum((1 - apart**2) ** 2) - width) / n
    if chance >= np.sum(apart**2):
        return None
    values, vectors = np.linalg.eigh(np.eye(width) + (1 - chance / np.sum(apart**2)) * apart)
    return unit_columns(vectors * np.sqrt(values.clip(0)) @ vectors.T)
