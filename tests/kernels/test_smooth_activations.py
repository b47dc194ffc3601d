"""The sine and the logistic functions against integration."""

import numpy as np
import pytest
import reference
from support import assert_close, dense, toy_data

import tagi_cy as tg

pytestmark = [
    pytest.mark.usefixtures("every_instruction_set"),
    pytest.mark.parametrize("activation", [kind() for kind in reference.SMOOTH], ids=str),
]
# The trapezoidal rule converges geometrically for analytic functions.
U = np.linspace(-7.5, 7.5, 251)
W = reference.pdf(U) / reference.pdf(U).sum()


def test_values_and_slopes_are_the_functions(activation, dtype):
    z = np.concatenate([np.linspace(-30, 30, 997), [0, -800, 800]])[None]
    net = tg.Network([activation], input_shape=(1000,), dtype=dtype)
    value, slope = reference.function(activation, z.astype(dtype).astype(float))
    tolerance = {"float32": 5e-7, "float64": 2e-15}[dtype]
    np.testing.assert_allclose(net.predict(z).mean, value, rtol=tolerance, atol=tolerance)
    gains = np.diag(net.propagate(z, std=1, rule="linear", covariance="diagonal").cross_cov[0])
    np.testing.assert_allclose(gains, slope[0], atol=5 * tolerance)


def test_moments_and_pairs_are_within_1e_6_up_to_a_std_of_5(activation):
    rng = np.random.default_rng(0)
    net = tg.Network([activation], input_shape=(2,))
    for r in np.tile([-1, -0.99, -0.5, 0, 0.1, 0.8, 0.999, 1], 6):
        std, mean = rng.choice([1e-3, 0.09, 0.11, 0.7, 2, 5, 5], 2), rng.normal(0, 3, 2)
        z = (
            mean[0] + std[0] * U[:, None],
            mean[1] + std[1] * (r * U[:, None] + (1 - r * r) ** 0.5 * U),
        )
        (a, slope), (b, _) = (reference.function(activation, each) for each in z)
        weights = np.outer(W, W).ravel()
        values = np.array([np.broadcast_to(a, b.shape).ravel(), b.ravel()])
        actual = net.propagate(mean, np.outer(std, std) * [[1, r], [r, 1]])
        np.testing.assert_allclose(actual.mean[0], values @ weights, rtol=0, atol=1e-6)
        expected = np.cov(values, aweights=weights, bias=True)
        np.testing.assert_allclose(actual.cov[0], expected, rtol=0, atol=1e-6)
        assert actual.cross_cov[0, 0, 0] / std[0] ** 2 == pytest.approx(W @ slope[:, 0], abs=1e-6)


def test_small_variances_keep_their_digits(activation):
    mean, cov = np.array([0.3, -1.1]), 1e-14 * np.array([[1, 0.6], [0.6, 2]])
    slope = reference.function(activation, mean)[1]
    actual = tg.Network([activation], input_shape=(2,)).propagate(mean, cov).cov[0]
    assert_close(actual, cov * np.outer(slope, slope), 1e-6)


def test_a_network_learns(activation, dtype):
    x, y = toy_data(400)
    net = dense([3, 21, 2], activation, dtype=dtype).fit(x, y, 0.05, epochs=8)
    assert np.sqrt(np.mean((net.predict(x).mean - y) ** 2)) < 0.45 * y.std()
