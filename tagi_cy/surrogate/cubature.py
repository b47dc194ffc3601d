"""A surrogate's moments under Gaussian inputs."""

import numpy as np

from tagi_cy._core.cubature import Integral, covariance_root, integrate
from tagi_cy._core.model import Model
from tagi_cy._core.propagation import GaussianInputs
from tagi_cy._results import BY_POINTS, Moments
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.types import Array


def _about(model: Model, centre: Array, root: Array, tolerance: float) -> Integral:
    def mean(u: Array) -> Array:
        return model.predict_mean(centre + u @ root).reshape(len(u), -1)

    def variance(u: Array) -> Array:
        return model.predict(centre + u @ root).epistemic_var.reshape(len(u), -1)

    return integrate(mean, len(root), tolerance, variance=variance)


def cubature(model: Model, inputs: GaussianInputs, tolerance: float) -> Moments:
    (n, width), size = inputs.mean.shape, model.n_outputs
    require_memory(8.0 * n * size * (size + width), f"{n:,} points' covariances", "Pass fewer.")
    means, covs, errors = np.empty((n, size)), np.empty((n, size, size)), np.empty(n)
    crosses = np.empty((n, width, size))
    for row, centre in enumerate(inputs.mean):
        if row < len(inputs.var):
            root = covariance_root(
                np.diag(inputs.var[row]) if inputs.cov is None else inputs.cov[row]
            )
            root = root if len(root) else np.zeros((1, width))
        means[row], covs[row], cross, errors[row] = _about(model, centre, root, tolerance)
        crosses[row] = (cross @ root).T
    var = np.diagonal(covs, axis1=1, axis2=2).copy()
    return Moments(means, var, covs, crosses, BY_POINTS, errors)
