"""A network's variances after `fit`, against its real errors."""

import numpy as np
import pytest
from support import assert_close, dense, flat_parameters, linear_layers, toy_data

import tagi_cy as tg
from tagi_cy._core.blind import set_aside
from tagi_cy._core.runs import Columns, read_runs
from tagi_cy._utils.points import normal_points, sobol_engine

NEW, TRUTH = toy_data(3000, 6, 1, noise=0, seed=99)


def fitted(n, epochs=50, noise=0.01, known=True, seed=0, **options):
    x, y = toy_data(n, 6, 1, noise, seed)
    return dense([6, 50, 1], seed=seed, **options).fit(x, y, noise if known else None, epochs)


@pytest.mark.parametrize("known", [True, False], ids=["known", "learned"])
@pytest.mark.parametrize("noise", [0.01, 0.1])
@pytest.mark.parametrize(
    ("n", "epochs"), [(30, 5), (30, 1000), (100, 50), (300, 300), (3000, 50), (100_000, 5)]
)
@pytest.mark.slow
def test_intervals_hold_and_not_by_width(n, epochs, noise, known):
    covered, widths, function = [], [], []
    for seed in range(5 if n < 1000 else 1):
        p = fitted(n, epochs, noise, known, seed).predict(NEW)
        errors = np.random.default_rng(seed).normal(TRUTH, noise) - p.mean
        covered.append(np.mean(abs(errors) < 1.96 * p.std))
        widths.append(p.std.mean() / np.sqrt(np.mean(errors**2)))
        function.append(np.mean(abs(TRUTH - p.mean) < 1.96 * np.sqrt(p.epistemic_var)))
    assert np.mean(covered) >= 0.9
    assert min(covered) >= (0.8 if n < 100 else 0.88)
    assert np.mean(widths) < 2 or epochs * n < 200  # where much of the prior is still left
    assert np.mean(function) >= 0.85 or not known


def test_the_published_variances_are_there_on_request():
    published, calibrated = (fitted(500, calibrate=on) for on in (False, True))
    np.testing.assert_array_equal(flat_parameters(published), flat_parameters(calibrated))
    p = published.predict(NEW)
    assert np.mean(abs(TRUTH - p.mean) < 1.96 * np.sqrt(p.epistemic_var)) < 0.5
    for net in published, calibrated:
        moments = net.propagate(NEW, std=0, covariance="diagonal", layers=True)
        assert_close(moments.var, net.predict(NEW).epistemic_var, 1e-12)
        assert_close(moments.layers[-1].var, p.epistemic_var, 1e-12)


@pytest.mark.parametrize("n", [40, 3000])
def test_two_fits_predict_as_one_through_a_file(n, tmp_path):
    fitted(n, 5, known=False).save(tmp_path / "net.tagi")
    twice = tg.load(tmp_path / "net.tagi").fit(*toy_data(n, 6, 1, 0.01), epochs=5)
    np.testing.assert_array_equal(
        twice.predict(NEW).std, fitted(n, 10, known=False).predict(NEW).std
    )


def test_rows_in_another_order_are_still_unseen():
    (x, y), net, rng = toy_data(60, 6, 1, 0.01), dense([6, 50, 1]), np.random.default_rng(0)
    for _ in range(10):
        order = rng.permutation(60)
        net.fit(x[order], y[order], epochs=30)
    p = net.predict(NEW)
    assert net.history[-1] < 0.2 * np.std(TRUTH - p.mean)
    assert np.mean(abs(TRUTH - p.mean) < 1.96 * p.std) > 0.88


def splits(x, y):
    return set_aside(read_runs(x, y, None, False, Columns()), False)


def test_a_large_table_spares_few_rows_and_one_of_repeats_none():
    x, y = toy_data(50_000)
    own, others = splits(x, y)
    assert (400 < len(own.held) < 600, others) == (True, [])
    np.testing.assert_array_equal(np.setxor1d(own.held, own.trained.rows), np.arange(50_000))
    np.testing.assert_array_equal(splits(x.astype(np.float32), y)[0].held, own.held)
    own, others = splits(np.tile(x[:40], (500, 1)), np.tile(y[:40], (500, 1)))
    assert (own, len(others)) == (None, 5)
    assert not any(set(split.held % 40) & set(split.trained.rows % 40) for split in others)


def test_draws_and_derivatives_follow_the_calibration(dtype):
    net, x = fitted(300, dtype=dtype), NEW[:4]
    p, draws = net.predict(x), np.array([net.draw(seed)(x) for seed in range(500)])
    assert np.all(abs(draws.mean(axis=0) - p.mean) < 4 * np.sqrt(p.epistemic_var / 500))
    np.testing.assert_allclose(draws.var(axis=0), p.epistemic_var, rtol=0.35)
    published = fitted(300, dtype=dtype, calibrate=False)
    assert np.all(net.jacobian_var(x) > 3 * published.jacobian_var(x))


def test_fixed_parameters_leave_no_uncertainty():
    net = fitted(100)
    for layer in linear_layers(net):
        layer.weight_var = layer.bias_var = 0
    assert not net.predict(NEW).epistemic_var.any()
    assert_close(net.draw(1)(NEW), net.predict(NEW).mean, 1e-12)


def test_a_layer_of_ones_own_is_calibrated_too():
    class Own(tg.Linear):
        pass

    x, y = toy_data(100)
    own, plain = (tg.Network([kind(3, 2)]).fit(x, y).predict(x).std for kind in (Own, tg.Linear))
    np.testing.assert_array_equal(own, plain)


def both_kinds(n_inputs=1):
    first = tg.VariationalLinear(n_inputs, 30, mean_activation=tg.ReLU())
    return dense([n_inputs, 30, 1]), tg.VariationalNetwork([first, tg.VariationalLinear(30, 1)])


@pytest.mark.parametrize("kind", range(2), ids=["TAGI", "variational"])
def test_intervals_hold_beyond_the_rows(kind):
    """The function turns back, where a network goes on straight."""
    x, far = np.linspace(-1, 1, 400), np.linspace(1.3, 5, 20)
    net = both_kinds()[kind].fit(x, np.sin(x), epochs=20)
    p = net.predict(far)
    assert np.all(abs(p.mean - np.sin(far)) < 1.96 * p.std)
    assert net.predict(x).std.max() < 0.3 * p.std[5]
    draws = np.array([net.draw(seed)(np.array([4, 4.01])) for seed in range(100)])
    assert_close(draws[:, :1].var(axis=0), net.predict([4]).epistemic_var, 0.3)
    assert_close(np.var(np.diff(draws) / 0.01), net.jacobian_var([4]).item(), 0.3)


@pytest.mark.parametrize("kind", range(2), ids=["TAGI", "variational"])
def test_propagation_averages_the_growth_over_the_inputs(kind):
    net = both_kinds(3)[kind].fit(*toy_data(200, 3, 1), epochs=5)
    mean, std = np.array([2.5, 0, -6]), np.array([2, 3, 0])
    p = net.predict(mean + std * normal_points(sobol_engine(3, 0), 2**13), *[None] * kind)
    expected = np.sqrt(p.mean.var() + p.epistemic_var.mean())
    assert_close(net.propagate(mean, std=std).std.item(), expected, 0.015)


def test_later_rows_extend_the_box():
    x = np.linspace(-1, 1, 400)
    net = dense([1, 30, 1]).fit(x, x, 0.01, epochs=5)
    before = net.predict([3]).std
    assert net.partial_fit(x + 2, x + 2, 0.01).predict([3]).std < before / 10


def test_a_nearly_constant_input_is_not_a_sensitive_one_unless_it_is_scaled_up():
    (x, y), scale = toy_data(300, 3, 1), tg.Rescale(3)
    scale.weight_mean, scale.weight_var, scale.bias_var = [1, 1, 1e3], 0, 0
    x, point = x * [1, 1, 1e-3], [0, 0, 0.02]
    plain = dense([3, 1]).fit(x, y)
    scaled = tg.Network([scale, tg.Linear(3, 1)], input_shape=(3,)).fit(x, y)
    assert plain.predict(point).std < y.std() / 2
    assert scaled.predict(point).std > 4 * y.std()
