"""A surrogate's moments under Gaussian inputs, from a fixed set of points."""

import numpy as np

from tagi_cy._core.model import Model
from tagi_cy._core.propagation import GaussianInputs
from tagi_cy._results import Moments
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.points import white_points
from tagi_cy._utils.types import Array

PAIRS = 1024
VARIANCE_POINTS = 64  # the first ones, over which the epistemic variance is averaged


def fixed_points(width: int) -> Array:
    return white_points(width, PAIRS, 0)


def _lower_root(cov: Array) -> Array:
    """Cholesky's factor, with a column of zeros for each input that earlier ones determine."""
    root = np.zeros(cov.shape)
    for k in range(len(cov)):
        column = cov[k:, k] - root[k:, :k] @ root[k, :k]
        if column[0] > 1e-12 * cov[k, k]:
            root[k:, k] = column / np.sqrt(column[0])
    return root


def cubature(model: Model, inputs: GaussianInputs) -> Moments:
    (n, width), size = inputs.mean.shape, model.n_outputs
    require_memory(8.0 * n * size * (size + width), f"{n:,} points' covariances", "Pass fewer.")
    means, covs, crosses = (
        np.empty((n, size)),
        np.empty((n, size, size)),
        np.empty((n, width, size)),
    )
    points = fixed_points(width)
    for row, centre in enumerate(inputs.mean):
        if row < len(inputs.var):
            given = np.diag(inputs.var[row]) if inputs.cov is None else inputs.cov[row]
            moves = points @ _lower_root(given).T
        values = model.predict_mean(centre + moves).reshape(len(moves), size)
        means[row] = values.mean(axis=0)
        values = values - means[row]
        epistemic = model.predict(centre + moves[:VARIANCE_POINTS]).epistemic_var.mean(axis=0)
        covs[row] = values.T @ values / len(values) + np.diag(np.atleast_1d(epistemic))
        crosses[row] = moves.T @ values / len(values)
    return Moments(means, np.diagonal(covs, axis1=1, axis2=2).copy(), covs, crosses)
