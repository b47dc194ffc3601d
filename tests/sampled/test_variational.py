"""Variational layers: their draws, their two kinds of variance, and their moments."""

import pickle

import numpy as np
import pytest
from scipy import stats
from support import assert_close, random_covariance, small_sampled, toy_data

import tagi_cy as tg
from tagi_cy.layers._base import walk


def noisy(layers, **options):
    net = tg.VariationalNetwork(layers, **options)
    for layer in walk(net.layers):
        if "std_weight" in layer.shapes():
            layer.std_weight, layer.std_bias = 6 * layer.std_weight, 0.3
    return net


@pytest.mark.usefixtures("every_instruction_set")
def test_the_draws_are_independent_standard_normals(dtype):
    def draws(seed):
        net = tg.VariationalNetwork([tg.VariationalLinear(1, 300, std=1)], dtype=dtype, seed=seed)
        net.layers[0].bias = 0
        return net.sample([0.0], 4000)[:, 0].astype(float)

    z, n = draws(0), 1_200_000
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-3
    assert abs(z.var() - 1) < 4 * (2 / n) ** 0.5
    assert abs(stats.kurtosis(z.ravel())) < 4 * (24 / n) ** 0.5
    assert stats.binomtest(int(np.sum(abs(z) > 4)), n, 2 * stats.norm.sf(4)).pvalue > 1e-3
    for power in 1, 2:
        assert np.max(abs(np.corrcoef(z.T**power) - np.eye(300))) < 5.5 / 4000**0.5
    for other in np.roll(z, 1, axis=0), draws(1):
        assert abs(np.mean(z * other)) < 4 / n**0.5


@pytest.mark.usefixtures("every_instruction_set")
def test_dropout_drops_at_its_rate_and_keeps_the_mean():
    values = tg.MCDropout([tg.ReLU()], rate=0.2, input_shape=(200,)).sample(np.ones(200), 1000)
    np.testing.assert_allclose(np.unique(values), [0, 1.25])
    assert np.mean(values == 0) == pytest.approx(0.2, abs=0.004)


def test_a_layer_is_equation_6():
    activations = {"mean_activation": tg.ReLU(), "std_activation": tg.Sigmoid()}
    net = tg.VariationalNetwork(
        [tg.VariationalLinear(3, 5, **activations, output_activation=tg.Tanh())]
    )
    layer, x = net.layers[0], toy_data(4)[0]
    layer.std_weight = np.arange(15).reshape(5, 3) / 20
    mean = np.maximum(x @ layer.weight.T + layer.bias, 0)
    std = 1 / (1 + np.exp(-x @ layer.std_weight.T - layer.std_bias))
    z = (np.arctanh(net.sample(x, 2000)) - mean) / std
    assert_close(z, np.repeat(z[:, :1], 4, axis=1), 1e-8)
    assert stats.kstest(z[:, 0].ravel(), "norm").pvalue > 1e-3


@pytest.mark.parametrize("samples", [40_000, None])
def test_learned_stds_are_epistemic_and_constant_ones_noise(samples):
    x = toy_data(3)[0]
    learned, constant = tg.VariationalLinear(3, 2), tg.VariationalLinear(2, 2, std=0.4)
    assert not noisy([learned]).predict(x, samples).noise_var.any()
    p = noisy([constant]).predict(x[:, :2], samples)
    assert not p.epistemic_var.any()
    np.testing.assert_allclose(p.noise_var, 0.16, rtol=0.04)
    net = noisy([learned, constant])
    first, second = net.layers
    p = net.predict(x, samples)
    assert_close(p.noise_var, np.full((3, 2), 0.16), 0.04)
    epistemic = (x @ first.std_weight.T + first.std_bias) ** 2 @ second.weight.T**2
    np.testing.assert_allclose(p.epistemic_var, epistemic, rtol=0.04, atol=0.006)


def assert_within_sampling_error(moments, values):
    """Five standard errors, which the samples themselves give."""
    centred, n = values - values.mean(axis=0), len(values)
    products = centred[:, :, None] * centred[:, None]
    assert np.all(abs(moments.mean[0] - values.mean(axis=0)) < 5 * values.std(axis=0) / n**0.5)
    assert np.all(abs(moments.cov[0] - products.mean(axis=0)) < 5 * products.std(axis=0) / n**0.5)


EXACT = {
    "every activation in one hidden layer": (
        (3,),
        [
            tg.VariationalLinear(
                3,
                12,
                mean_activation=tg.GELU(),
                std_activation=tg.Tanh(),
                output_activation=tg.ReLU(),
            ),
            tg.VariationalLinear(12, 2),
        ],
    ),
    "two hidden layers": (
        (3,),
        [
            tg.VariationalLinear(3, 40, mean_activation=tg.ReLU()),
            tg.VariationalLinear(40, 9, mean_activation=tg.ReLU(), std_activation=tg.Softplus()),
            tg.VariationalLinear(9, 2, std=0.1),
        ],
    ),
    "convolutions and a residual block": (
        (2, 3, 3),
        [
            tg.VariationalConv2d(2, 2, 2, mean_activation=tg.ReLU()),
            tg.Residual([tg.VariationalConv2d(2, 2, 1, mean_activation=tg.ReLU())]),
            tg.Flatten(),
            tg.VariationalLinear(8, 2),
        ],
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_moments_without_sampling_match_a_million_samples(name):
    shape, layers = EXACT[name]
    net = noisy(layers, input_shape=shape)
    x = toy_data(1, net.n_inputs)[0]
    assert_within_sampling_error(net.predict(x, samples=None), net.sample(x, 10**6)[:, 0])


def test_uncertain_inputs_match_a_million_samples():
    net = noisy([tg.VariationalLinear(3, 8, mean_activation=tg.ReLU()), tg.VariationalLinear(8, 2)])
    rng = np.random.default_rng(0)
    mean, cov = rng.normal(size=3), random_covariance(rng, 3)
    x = y = rng.multivariate_normal(mean, cov, 10**6)
    for layer, floor in zip(net.layers, (0, -np.inf), strict=True):
        std = y @ layer.std_weight.T + layer.std_bias
        y = np.maximum(y @ layer.weight.T + layer.bias, floor) + std * rng.normal(size=std.shape)
    moments = net.propagate(mean, cov)
    assert_within_sampling_error(moments, y)
    assert_close(moments.cross_cov[0], np.cov(x.T, y.T)[:3, 3:], 0.02)


def test_moments_follow_the_weights_as_they_train():
    net, (x, y) = small_sampled(tg.VariationalNetwork, dtype="float32"), toy_data(200)
    net.predict(x[:3], samples=None)
    exact, sampled = (
        net.fit(x, y, epochs=k).predict(x[:3], n) for k, n in ((20, None), (1, 20_000))
    )
    assert_close(exact.mean, sampled.mean, 0.05)
    diagonal = net.propagate(x[:3], std=0, covariance="diagonal")
    assert_close(diagonal.var, sampled.epistemic_var, 0.05)


def test_the_gaussian_loss_learns_a_std_that_varies():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 4000)
    net = tg.VariationalNetwork([tg.VariationalLinear(1, 1)], learning_rate=0.003)
    net.fit(x, x + (0.1 + 0.5 * x) * rng.normal(size=4000), 0.05, epochs=60)
    np.testing.assert_allclose(net.predict([0.2, 0.9], None).std, [0.2, 0.55], rtol=0.3)


def test_layers_in_the_wrong_network_are_refused():
    for kind in tg.Network, tg.Ensemble:
        with pytest.raises(TypeError, match="belongs in a VariationalNetwork"):
            kind([tg.VariationalLinear(2, 2)])
    with pytest.raises(ValueError, match="needs a layer such as"):
        tg.VariationalNetwork([tg.Linear(2, 2)])
    with pytest.raises(ValueError, match="Only a VariationalNetwork"):
        small_sampled(tg.MCDropout).predict(np.zeros(3), samples=None)


def test_a_large_covariance_is_kept_only_on_request():
    net, x = small_sampled(tg.VariationalNetwork, 3, 300), np.zeros((50, 3))
    with pytest.raises(MemoryError, match="full_cov=True"):
        _ = net.predict(x).cov
    assert_close(net.predict(x, full_cov=True).cov[7:8], net.predict(x[:1]).cov, 1e-12)


def small(**options):
    return small_sampled(tg.VariationalNetwork, **options)


@pytest.mark.parametrize("n", [60, 2500])
@pytest.mark.parametrize("noise_std", [0.01, None])
@pytest.mark.slow
def test_default_intervals_hold_and_are_not_far_too_wide(n, noise_std):
    new_x, truth = toy_data(2000, noise=0, seed=99)
    new_y = toy_data(2000, noise=0.01, seed=99)[1]
    for seed in range(3):
        net = small(seed=seed, learning_rate=0.01)
        p = net.fit(*toy_data(n, noise=0.01, seed=seed), noise_std, 20_000 // n).predict(new_x)
        assert np.mean(abs(new_y - p.mean) < 1.96 * p.std) >= 0.9
        assert p.std.mean() < 2 * np.sqrt(np.mean((new_y - p.mean) ** 2))
        if noise_std:
            assert np.mean(abs(truth - p.mean) < 1.96 * np.sqrt(p.epistemic_var)) >= 0.85


def test_every_result_has_the_lack_of_fit_and_the_mean_is_as_it_was():
    x, y = toy_data(25, noise=0.3)
    net, bare = (small(learning_rate=0.02, calibrate=c).fit(x, y, None, 300) for c in (True, False))
    p, plain = net.predict(x[:3], None), bare.predict(x[:3], None)
    lack = p.epistemic_var - plain.epistemic_var
    assert lack.min() > plain.epistemic_var.mean()
    assert_close(net.predict_mean(x), bare.predict_mean(x), 1e-12)
    assert_close(net.sample(x[:3], 40_000).var(axis=0), p.epistemic_var, 0.03)
    assert_close(net.draw(123)(x), net.sample(x, 124)[-1], 1e-12)
    moved, still = (each.propagate(x[:3], std=0.1).cov for each in (net, bare))
    assert_close(moved - still, lack[:, None] * np.eye(2), 1e-9)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(net)).predict(x).std, net.predict(x).std
    )


def test_rows_that_are_fitted_badly_keep_their_pull_under_tiny_noise():
    x, y = (np.tile(a, (4, 1)) for a in toy_data(8))
    for seed in range(6):
        net = small(seed=seed, learning_rate=0.01, calibrate=False).fit(x, y, 1e-6, 300, 32)
        assert np.std(net.predict_mean(x) - y) < 0.15 * y.std()
