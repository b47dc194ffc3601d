"""The ELU, the SELU, exp and the PReLU against integration that is split at their kink."""

import numpy as np
import pytest
import reference
from support import assert_close, dense, random_covariance, toy_data

import tagi_cy as tg

pytestmark = pytest.mark.usefixtures("every_instruction_set")
KINKED = [tg.ELU(), tg.ELU(0.4), tg.ELU(-0.3), tg.SELU()]


def integrated_pair(activation, mean, std, r):
    u, w = reference.normal_rule(
        [(reference.BREAKS - mean[0]) / std[0], (reference.BREAKS - mean[1]) / std[1] / r]
    )
    centres = mean[1] + std[1] * r * u
    second = reference.integrated_moments(activation, centres, std[1] ** 2 * (1 - r * r))[0]
    first = reference.function(activation, mean[0] + std[0] * u)[0]
    return w @ ((first - w @ first) * (second - w @ second))


@pytest.mark.parametrize("activation", [*KINKED, tg.Exp()], ids=str)
def test_single_units(activation, dtype):
    stds = [1e-9, 1e-6, 2e-5, 1e-3, 0.3, 1, 2] + [7, 40, 3e3] * (activation in KINKED)
    std, score = (a.ravel() for a in np.meshgrid(stds, [-45, -6, -1.5, -0.2, 0, 0.7, 3, 20]))
    mean = np.concatenate([std * score, np.linspace(-12, 8, len(std))])
    net, std = tg.Network([activation], input_shape=(len(mean),), dtype=dtype), np.tile(std, 2)
    values = reference.function(activation, mean.astype(dtype).astype(float))[0]
    tolerance = {"float32": 5e-7, "float64": 2e-15}[dtype]
    np.testing.assert_allclose(net.predict(mean).mean[0], values, tolerance, tolerance)
    actual = net.propagate(mean, std=std, covariance="diagonal")
    expected, var, gain = reference.integrated_moments(activation, mean, std**2)
    np.testing.assert_allclose(actual.mean[0], expected, 1e-9, 1e-12)
    np.testing.assert_allclose(np.diag(actual.cross_cov[0]) / std**2, gain, 1e-9, 1e-12)
    assert np.all(abs(actual.var[0] - var) <= 2e-5 * var + 1e-15 * std * (std + abs(expected)))


@pytest.mark.parametrize("activation", [tg.ELU(), tg.SELU(), tg.Exp()], ids=str)
def test_pairs_are_within_1e_5_of_the_product_of_their_stds(activation):
    rng, net = np.random.default_rng(0), tg.Network([activation], input_shape=(2,))
    stds = [0.01, 0.4, 1.5] + [4.9, 5.1, 9, 21, 60] * (not isinstance(activation, tg.Exp))
    for r in -1, -0.6, 0.3, 0.97, 1, 1, 1:
        std = rng.choice(stds, 2)
        mean = std * rng.normal(0, 0.7, 2)
        moments = net.propagate(mean, np.outer(std, std) * [[1, r], [r, 1]])
        assert moments.method == "closed form"
        error = moments.cov[0, 0, 1] - integrated_pair(activation, mean, std, r)
        assert abs(error) < 1e-5 * moments.std.prod()


@pytest.mark.parametrize("activation", [tg.ELU(), tg.SELU(), tg.PReLU(), tg.PReLU(21)], ids=str)
def test_a_network_learns(activation, dtype):
    x, y = toy_data(400)
    net = dense([3, 21, 2], activation, dtype=dtype).fit(x, y, 0.05, epochs=8)
    assert np.sqrt(np.mean((net.predict(x).mean - y) ** 2)) < 0.45 * y.std()


def test_an_overflow_is_an_error():
    with pytest.raises(FloatingPointError):
        tg.Network([tg.Exp()], input_shape=(1,), dtype="float32").predict([[90.0]])


def test_a_prelu_of_fixed_slopes_is_a_leaky_relu():
    prelu, rng = tg.PReLU(), np.random.default_rng(1)
    prelu.slope_mean, prelu.slope_var = -0.4, 0
    mean, cov = rng.normal(size=40), random_covariance(rng, 40, 2)
    for options in {}, {"rule": "linear"}, {"covariance": "diagonal"}:
        actual, expected = (
            tg.Network([layer], input_shape=(40,)).propagate(mean, cov, **options)
            for layer in (prelu, tg.LeakyReLU(-0.4))
        )
        for moment in "mean", "cov", "cross_cov":
            assert_close(getattr(actual, moment), getattr(expected, moment), 1e-11)


def test_uncertain_slopes_correlate_their_channels_as_samples_do():
    prelu, rng = tg.PReLU(2), np.random.default_rng(2)
    prelu.slope_mean, prelu.slope_var = [0.3, -0.5], [0.5, 0.2]
    mean, cov = rng.normal(-0.5, 1, 6), random_covariance(rng, 6)
    joint = np.block([[cov, np.zeros((6, 2))], [np.zeros((2, 6)), np.diag(prelu.slope_var)]])
    points = tg.Inputs.gaussian([*mean, *prelu.slope_mean], joint).sample(2**15, "sobol")
    z, slopes = points[:, :6], points[:, 6:].repeat(3, axis=1)
    moments = tg.Network([prelu], input_shape=(2, 3)).propagate(mean, cov)
    assert moments.method == "closed form"
    assert_close(moments.cov[0], np.cov(np.where(z > 0, z, slopes * z).T), 3e-3)


@pytest.mark.parametrize("kind", [tg.Network, tg.BayesByBackprop])
def test_the_slopes_are_learned(kind):
    x = toy_data(600)[0]
    options = {"learning_rate": 0.01} if kind is tg.BayesByBackprop else {}
    net = kind([tg.PReLU(3)], input_shape=(3,), **options)
    net.fit(x, np.where(x > 0, x, [0.5, 0, -0.2] * x), 0.05, epochs=10)
    np.testing.assert_allclose(net.layers[0].slope_mean, [0.5, 0, -0.2], atol=0.03)
