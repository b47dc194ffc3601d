"""Builders that several test modules use."""

from itertools import pairwise

import numpy as np
import reference

import tagi_cy as tg

ACTIVATIONS = [tg.ReLU(), tg.LeakyReLU(0.2), tg.GELU()]
ACTIVATIONS_AND_RULES = [(layer, rule) for layer in ACTIVATIONS for rule in layer.rules]
TOLERANCE = {"float32": 1e-4, "float64": 1e-10}


def dense(widths, activation=ACTIVATIONS[0], **options):
    layers = [layer for pair in pairwise(widths) for layer in (tg.Linear(*pair), activation)]
    return tg.Network(layers[:-1], **options)


def randomise_variances(net, seed=0):
    rng = np.random.default_rng(seed)
    for layer in linear_layers(net):
        layer.weight_var *= rng.uniform(0.1, 1, layer.weight_var.shape)
        layer.bias_var *= rng.uniform(0.1, 1, layer.bias_var.shape)
    return net


def linear_layers(net):
    return [layer for layer in net.layers if isinstance(layer, tg.Linear)]


def all_parameters(net):
    return [array for layer in linear_layers(net) for array in reference.parameters(layer)]


def flat_parameters(net):
    return np.concatenate([array.ravel() for array in all_parameters(net)])


def toy_data(n, n_inputs=3, n_outputs=2, noise=0.05, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, n_inputs))
    mixing = np.random.default_rng(99).normal(size=(n_inputs, n_outputs)) / np.sqrt(n_inputs)
    return x, np.sin(x @ mixing) + noise * rng.normal(size=(n, n_outputs))


def random_covariance(rng, width, rank=None):
    factor = rng.normal(size=(width, rank or width)) / np.sqrt(rank or width)
    return factor @ factor.T


def assert_close(actual, expected, tolerance):
    """Within the tolerance of the largest expected entry."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def runs(n, seed=0, noise=0.0):
    """A smooth simulator of three inputs, in units far from one."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, (n, 3))
    y = np.sin(2.5 * u[:, 0]) * (1 + u[:, 1] ** 2) + np.cos(3 * u[:, 1] * u[:, 2])
    return u * [1e-3, 5, 200] + [0, 20, -1e4], 300 + 40 * (y + noise * rng.normal(size=n))
