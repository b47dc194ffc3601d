"""Kriging as an expert would set it up, and BoTorch's default Gaussian process.

The Kriging has a length for each input under a log-normal prior, a learned nugget and a profiled
variance. It tries the Gaussian and the Matérn 5/2 kernel, with and without the logarithms of the
positive inputs and of a positive output, each from two starts, and keeps the likeliest.
"""

import itertools
from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

Array = np.ndarray
Predictor = Callable[[Array], tuple[Array, Array]]


def correlations(a: Array, b: Array, smooth: bool) -> tuple[Array, Array]:
    """k(r), and −k′(r)/r."""
    squares = cdist(a, b, "sqeuclidean")
    if smooth:
        return (values := np.exp(-0.5 * squares)), values
    r = np.sqrt(5 * squares)
    fading = np.exp(-r)
    return (1 + r + r**2 / 3) * fading, 5 / 3 * (1 + r) * fading


def _objective(logs: Array, x: Array, y: Array, smooth: bool) -> tuple[float, Array]:
    """−log posterior and its gradient, at the logarithms of the lengths and of the nugget."""
    (n, d), points, nugget = x.shape, x / np.exp(logs[:-1]), np.exp(logs[-1])
    matrix, decline = correlations(points, points, smooth)
    root, failed = linalg.lapack.dpotrf(matrix + nugget * np.eye(n), lower=True)
    if failed:
        return 1e10, np.zeros(d + 1)
    inverse = linalg.cho_solve((root, True), np.eye(n))
    alpha = inverse @ y
    variance, offset = alpha @ y / n, logs[:-1] - 1 - 0.5 * np.log(d)
    by_matrix = inverse - np.outer(alpha, alpha / variance)
    pull = by_matrix * decline
    by_lengths = np.sum(points * (pull.sum(axis=1)[:, None] * points - pull @ points), axis=0)
    cost = 0.5 * n * np.log(variance) + np.log(root.diagonal()).sum() + offset @ offset / 6
    return cost, np.append(by_lengths + offset / 3, 0.5 * nugget * by_matrix.trace())


def _one_kriging(
    x: Array, y: Array, smooth: bool, logged: Array, log_output: bool
) -> tuple[float, Predictor]:
    """Its cost in the units of y, and its predictions."""

    def encode(points: Array) -> Array:
        points = np.array(points, float)
        points[:, logged] = np.log(points[:, logged].clip(1e-300))
        return points

    (n, d), inputs, outputs = x.shape, encode(x), np.log(y) if log_output else y
    centre, scale = inputs.mean(axis=0), inputs.std(axis=0) + 1e-300
    inputs, targets = (inputs - centre) / scale, (outputs - outputs.mean()) / outputs.std()
    searches = [
        optimize.minimize(
            _objective,
            np.append(np.full(d, np.log(length * d**0.5)), nugget),
            (inputs, targets, smooth),
            "L-BFGS-B",
            jac=True,
            bounds=[*[(-3, 9)] * d, (-26, 3)],
            options={"maxiter": 80},
        )
        for length, nugget in ((1, -7), (0.5, -3))
    ]
    best = min(searches, key=lambda search: search.fun)
    lengths, nugget = np.exp(best.x[:-1]), np.exp(best.x[-1])
    matrix = correlations(inputs / lengths, inputs / lengths, smooth)[0] + nugget * np.eye(n)
    root = linalg.cholesky(matrix, lower=True)
    alpha = linalg.cho_solve((root, True), targets)

    def predict(points: Array) -> tuple[Array, Array]:
        across = correlations(
            (encode(points) - centre) / scale / lengths, inputs / lengths, smooth
        )[0]
        explained = np.sum(linalg.solve_triangular(root, across.T, lower=True) ** 2, axis=0)
        var = alpha @ targets / n * (nugget + np.maximum(1 - explained, 0))
        mean, std = outputs.mean() + outputs.std() * (across @ alpha), outputs.std() * np.sqrt(var)
        return (np.exp(mean), np.exp(mean) * std) if log_output else (mean, std)

    return best.fun + n * np.log(outputs.std()) + log_output * outputs.sum(), predict


def kriging(x: Array, y: Array) -> Predictor:
    positive = np.flatnonzero((x > 0).all(axis=0))
    choices = (
        (True, False),
        [positive[:0], positive][: 1 + bool(len(positive))],
        {False, y.min() > 0},
    )
    fits = [_one_kriging(x, y, *choice) for choice in itertools.product(*choices)]
    return min(fits, key=lambda fit: fit[0])[1]


def botorch_process(x: Array, y: Array) -> object:
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from gpytorch.mlls import ExactMarginalLogLikelihood

    inputs, outputs = torch.as_tensor(x), torch.as_tensor(y[:, None])
    model = SingleTaskGP(inputs, outputs, input_transform=Normalize(x.shape[1]))
    return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
