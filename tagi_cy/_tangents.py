"""The mean and variance of a network's derivatives, carried forward beside its units.

Each unit z and its derivative ż by one input are taken as jointly Gaussian, and units as
independent, as in diagonal mode. That is exact for one hidden layer. Since cov(z, ż) is half the
derivative of var(z), the mean of ż is exactly the derivative of the predicted mean at any depth.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tagi_cy._runtime import kernel_table
from tagi_cy._types import Array
from tagi_cy._validation import slabs
from tagi_cy.layers import Activation, Layer, Linear

REACH = 7.5  # stds
NODES = 32  # on each side of the kink


class Units(NamedTuple):
    """mean and var are (n, 1, width), and the others (n, X, width)."""

    mean: Array
    var: Array
    slope: Array
    slope_var: Array
    cov: Array


def _through_linear(layer: Linear, u: Units) -> Units:
    def times(rows: Array, matrix: Array) -> Array:
        return (rows.reshape(-1, len(matrix)) @ matrix).reshape(*rows.shape[:2], matrix.shape[1])

    w = layer.weight_mean.T.astype(float)
    mean, slope = times(u.mean, w) + layer.bias_mean, times(u.slope, w)
    v = layer.weight_var.T.astype(float)
    both = v + w**2
    return Units(
        mean,
        times(u.mean**2, v) + times(u.var, both) + layer.bias_var,
        slope,
        times(u.slope**2, v) + times(u.slope_var, both),
        times(u.mean * u.slope, v) + times(u.cov, both),
    )


def _through_activation(layer: Activation, u: Units) -> Units:
    """With z = mean + std·t and ż = slope + β t + ε, the moments of f(z) and f′(z) ż are integrals
    over the standard normal t alone. Gauss-Legendre rules either side of the kink give them."""
    operation, table = layer.operation(0), kernel_table(np.dtype(np.float64))
    if not u.var.any():
        value, gain = operation.evaluate(table, u.mean)
        return Units(value, u.var, gain * u.slope, gain**2 * u.slope_var, u.cov)
    std = np.sqrt(u.var)
    inverse = np.divide(1, std, out=np.zeros_like(std), where=std > 0)
    kink = np.clip(-u.mean * inverse, -REACH, REACH)[..., None]
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    halves = np.repeat(np.concatenate([kink + REACH, kink - REACH], axis=-1) / 2, NODES, axis=-1)
    t = kink - halves * (1 + np.tile(nodes, 2))
    weights = abs(halves) * np.tile(weights, 2) * np.exp(-0.5 * t * t)
    weights /= weights.sum(axis=-1, keepdims=True)
    value, gain = operation.evaluate(table, u.mean[..., None] + std[..., None] * t)

    def expect(integrand: Array) -> Array:
        return np.asarray(np.einsum("...k,...k", weights, integrand))

    mean, with_t = expect(value), gain * t
    value -= mean[..., None]
    mean_gain, mean_with_t, beta = expect(gain), expect(with_t), u.cov * inverse
    left = np.maximum(u.slope_var - beta**2, 0) * expect(gain**2)
    gain, with_t = gain - mean_gain[..., None], with_t - mean_with_t[..., None]
    spread = u.slope**2 * expect(gain**2) + beta**2 * expect(with_t**2)
    return Units(
        mean,
        expect(value**2),
        u.slope * mean_gain + beta * mean_with_t,
        np.maximum(spread + 2 * u.slope * beta * expect(gain * with_t), 0) + left,
        u.slope * expect(value * gain) + beta * expect(value * with_t),
    )


def derivative_moments(layers: Sequence[Layer], x: Array) -> tuple[Array, Array]:
    """The mean and variance (n, Y, X) of dy/dx."""
    n, width = x.shape
    zero = np.zeros((n, 1, width))
    units = Units(x[:, None].astype(float), zero, np.eye(width) + zero, zero, zero)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller checks the result
        for layer in layers:
            if isinstance(layer, Linear):
                units = _through_linear(layer, units)
            else:
                assert isinstance(layer, Activation)
                units = _through_activation(layer, units)
    var = np.broadcast_to(units.slope_var, units.slope.shape)
    return units.slope.transpose(0, 2, 1), var.transpose(0, 2, 1)


def central_differences(function: Callable[[Array], Array], x: Array) -> Array:
    """(n, Y, X), of a float64 function of order one, for the layers that have no formula here."""
    width, step = x.shape[1], 1e-6
    slopes = np.empty((len(x), function(np.zeros((1, width))).shape[1], width))
    for row, point in zip(slopes, x.astype(float), strict=True):
        for columns in slabs(width, width):
            moves = step * np.eye(len(point[columns]), width, columns.start)
            row[:, columns] = (function(point + moves) - function(point - moves)).T / (2 * step)
    return slopes
