"""What training achieves: fit, stability and learned noise."""

import numpy as np
import pytest
from support import dense, flat_parameters, linear_layers, toy_data

import tagi_cy as tg


def rmse(net, x, y):
    return np.sqrt(np.mean((net.predict(x).mean - y) ** 2))


def coverage(net, x, y):
    low, high = net.predict(x).interval(0.95)
    return np.mean((low < y) & (y < high), axis=0)


def noisy_sine(n, seed, spread):
    """The noise std grows by the factor `spread` across the input."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, n)
    std = 0.05 * spread ** ((x + 2) / 4)
    return x, np.sin(2 * x) + std * rng.normal(size=n), std


@pytest.mark.parametrize("rule", ["linear", "lambda", "exact"])
@pytest.mark.parametrize("batch_size", [1, 16, 500])
def test_every_rule_and_batch_size_learns(rule, batch_size, dtype):
    net = dense([3, 40, 40, 2], rule=rule, dtype=dtype)
    net.fit(*toy_data(2000), 0.05, epochs=10 + batch_size // 10, batch_size=batch_size)
    assert rmse(net, *toy_data(500, noise=0, seed=1)) < 0.06
    assert np.all(net.history[-1] < net.history[0])


def test_many_outputs_do_not_overshoot():
    net = dense([3, 40, 1000]).fit(*toy_data(400, 3, 1000), 0.05, epochs=8, batch_size=1)
    assert rmse(net, *toy_data(200, 3, 1000, noise=0, seed=1)) < 0.2


def test_a_linear_layer_finds_least_squares():
    x, y = toy_data(5000, noise=0.3)
    net = tg.Network([tg.Linear(3, 2)]).partial_fit(x, y, 0.4)
    design = np.column_stack([x, np.ones(len(x))])
    solution = np.linalg.lstsq(design, y, rcond=None)[0]
    np.testing.assert_allclose(net.layers[0].weight_mean, solution[:3].T, atol=0.005)
    np.testing.assert_allclose(net.layers[0].weight_var, 0.4**2 / 5000, rtol=0.1)


@pytest.mark.parametrize("noise_std", [1e-6, 0])
@pytest.mark.slow
def test_ten_thousand_sharp_updates_on_repeated_rows(noise_std, dtype):
    x, y = toy_data(16, noise=0)
    net = dense([3, 30, 2], dtype=dtype)
    net.fit(np.tile(x, (16, 1)), np.tile(y, (16, 1)), noise_std, epochs=10_000, batch_size=256)
    for layer in linear_layers(net):
        for var in layer.weight_var, layer.bias_var:
            assert np.all(np.isfinite(var) & (var > 0))
    assert rmse(net, x, y) < 0.01


@pytest.mark.parametrize("batch_size", [1, 16, 256])
@pytest.mark.slow
def test_constant_noise_is_learned(batch_size, dtype):
    x, y, _ = noisy_sine(3000, 0, 1)
    net = dense([1, 40, 40, 1], dtype=dtype).fit(x, y, epochs=30, batch_size=batch_size)
    assert 0.90 < coverage(net, *noisy_sine(4000, 1, 1)[:2]) < 0.98
    np.testing.assert_allclose(np.sqrt(net.predict(x).noise_var), 0.05, rtol=0.2)


@pytest.mark.parametrize("widths", [[1, 50, 1], [1, 40, 40, 1]], ids=str)
def test_noise_that_varies_tenfold_is_learned(widths, dtype):
    net = dense(widths, dtype=dtype, heteroscedastic=True).fit(*noisy_sine(3000, 0, 10)[:2])
    x, y, std = noisy_sine(8000, 1, 10)
    for part in x < -1, abs(x) < 1, x > 1:
        assert 0.90 < coverage(net, x[part], y[part]) < 0.98
        assert 0.8 < np.median(np.sqrt(net.predict(x[part]).noise_var) / std[part]) < 1.3
    assert np.all(np.isfinite(net.predict([-1e6, 1e6]).std))


def test_each_output_learns_its_own_noise():
    x, y = toy_data(4000, noise=np.array([0.1, 1.0]))
    noise_var = dense([3, 50, 2]).fit(x, y).predict(x[:1]).noise_var
    np.testing.assert_allclose(np.sqrt(noise_var[0]), [0.1, 1.0], rtol=0.2)


@pytest.mark.slow
def test_known_noise_stays_with_its_row_under_shuffling():
    x, y = toy_data(2000, noise=0)
    std = np.where(np.arange(2000) % 2, 100, 0.05)
    y += std[:, None] * np.random.default_rng(1).normal(size=y.shape)
    assert rmse(dense([3, 50, 2]).fit(x, y, std), *toy_data(500, noise=0, seed=1)) < 0.1


def test_the_forms_of_known_noise_agree():
    x, y = toy_data(20)
    forms = [0.1, [0.1, 0.1], np.full(20, 0.1), np.full((20, 1), 0.1), np.full((20, 2), 0.1)]
    first, *others = (dense([3, 8, 2]).fit(x, y, form, epochs=2) for form in forms)
    for net in others:
        np.testing.assert_array_equal(flat_parameters(net), flat_parameters(first))
        np.testing.assert_allclose(net.predict(x).noise_var, 0.01)
    np.testing.assert_allclose(first.fit(x, y, [0.1, 2]).predict(x).noise_var[0], [0.01, 4])


def test_fit_goes_on_from_where_it_stopped():
    x, y = toy_data(50)
    once = dense([3, 8, 2]).fit(x, y, epochs=300)
    twice = dense([3, 8, 2]).fit(x, y, epochs=100).fit(x, y, epochs=200)
    np.testing.assert_array_equal(flat_parameters(once), flat_parameters(twice))
    np.testing.assert_array_equal(once.history[100:], twice.history)


def test_draws_have_the_predicted_moments():
    net, x = dense([3, 10, 2]), toy_data(3)[0]
    draws = np.array([net.draw(seed)(x) for seed in range(3000)])
    prediction = net.predict(x)
    assert np.all(abs(draws.mean(axis=0) - prediction.mean) < 4 * prediction.std / 3000**0.5)
    np.testing.assert_allclose(draws.var(axis=0), prediction.epistemic_var, rtol=0.2)
    function = net.draw(0)
    net.fit(*toy_data(20), epochs=1)
    np.testing.assert_array_equal(function(x), draws[0])
