"""What holds for all five sampled networks."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from scipy import stats
from support import SAMPLED, assert_close, small_sampled, toy_data

import tagi_cy as tg

pytestmark = pytest.mark.parametrize("kind", SAMPLED)
X, Y = toy_data(200)


def trained(kind, **options):
    return small_sampled(kind, learning_rate=0.01, **options).fit(X, Y, epochs=3)


def test_it_fits_and_its_intervals_cover(kind, dtype):
    (x, y), (new_x, new_y) = toy_data(2000, noise=0.2), toy_data(2000, noise=0.2, seed=1)
    p = small_sampled(kind, learning_rate=0.005, dtype=dtype).fit(x, y, None, 25, 32).predict(new_x)
    low, high = p.interval()
    assert np.sqrt(np.mean((p.mean - new_y) ** 2)) < 0.27
    assert 0.92 < np.mean((low < new_y) & (new_y < high)) < 0.995
    assert np.sqrt(p.noise_var.mean()) == pytest.approx(0.2, rel=0.25)


def test_tiny_noise_and_repeated_rows_stay_finite(kind):
    x, y = np.tile(X[:8], (32, 1)), np.tile(Y[:8], (32, 1))
    p = (
        small_sampled(kind, learning_rate=0.01, dtype="float32")
        .fit(x, y, 1e-6, 300, 256)
        .predict(x)
    )
    assert np.all(np.isfinite(p.std) & (p.std > 0))
    assert np.sqrt(np.mean((p.mean - y) ** 2)) < 0.3 * y.std()


def test_predictions_are_equation_10_over_the_draws(kind):
    net = trained(kind)
    values, p = net.sample(X[:6], 40), net.predict(X[:6], samples=40)
    assert_close(np.array([net.draw(k)(X[:6]) for k in range(len(values))]), values, 1e-12)
    assert_close(p.mean, values.mean(axis=0), 1e-12)
    assert_close(p.epistemic_var, values.var(axis=0), 1e-12)
    assert_close(p.cov[2], np.cov(values[:, 2].T, bias=True) + np.diag(p.noise_var[2]), 1e-12)
    assert np.all(p.epistemic_var > 0)


def test_a_draw_outlives_more_training(kind):
    net = trained(kind)
    function = net.draw(3)
    before = function(X)
    net.fit(X, Y, epochs=1)
    np.testing.assert_array_equal(function(X), before)


@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 5)])
def test_results_have_the_shape_of_y(kind, shape):
    net = small_sampled(kind, 3, np.prod(shape[1:], dtype=int)).fit(X[:5], np.ones(shape), epochs=1)
    p = net.predict(X[:5])
    assert p.mean.shape == p.std.shape == net.draw(0)(X[:5]).shape == shape
    assert net.predict(X[0]).std.shape == (1, *shape[1:])


def test_nan_is_named_and_changes_nothing(kind):
    net, bad = trained(kind), X.copy()
    before, bad[7, 1] = net.predict(X).std, np.nan
    for call in lambda: net.fit(bad, Y), lambda: net.predict(bad), lambda: net.jacobian(bad):
        with pytest.raises(ValueError, match="NaN at row 7, column 1"):
            call()
    with pytest.raises(FloatingPointError, match="not finite"):
        net.fit(1e200 * X, Y)
    np.testing.assert_array_equal(net.predict(X).std, before)
    assert net.fit(bad, Y, epochs=1, skip_failed=True).n_skipped == 1


def test_bad_settings_are_refused(kind):
    for settings in {"loss": "l1"}, {"learning_rate": -1}, {"passes": 0}, {"prior_weight": np.nan}:
        with pytest.raises(ValueError, match=next(iter(settings))):
            small_sampled(kind, **settings)
    with pytest.raises(ValueError, match="probabilities"):
        small_sampled(kind, loss="cross_entropy").fit(X, Y)


def go_on(net):
    return net.fit(X, Y, epochs=2).predict(X).std


def test_a_fit_in_two_parts_equals_one_in_float32(kind, tmp_path):
    net = trained(kind, dtype="float32")
    net.save(tmp_path / "net.tagi")
    twins = [tg.load(tmp_path / "net.tagi"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    assert {repr(twin) for twin in twins} == {repr(net)}
    results = [go_on(twin) for twin in twins]
    whole = small_sampled(kind, learning_rate=0.01, dtype="float32").fit(X, Y, epochs=5)
    np.testing.assert_array_equal(results, [whole.predict(X).std] * 3)


def test_derivatives_are_those_of_the_samples(kind):
    net, x = trained(kind), X[:4]
    slopes = [(net.sample(x + h) - net.sample(x - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    result = tg.gradient(net, x)
    assert_close(result.mean, np.stack(slopes, -1).mean(axis=0), 1e-6)
    assert_close(result.std, np.stack(slopes, -1).std(axis=0), 1e-6)


@pytest.mark.slow
def test_every_study_accepts_it(kind):
    x = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
    net = small_sampled(kind, 2, 1, learning_rate=0.01).fit(x, x @ [2, 1], 0.1, 30, 50)
    inputs = tg.Inputs([stats.uniform(-1, 2)] * 2)
    var = net.predict_mean(inputs.sample(4096, "sobol")).var()
    assert tg.propagate(net, inputs, tolerance=0.01).input_var == pytest.approx(var, 0.02)
    np.testing.assert_allclose(tg.sobol(net, inputs, tolerance=0.01).first, [0.8, 0.2], atol=0.03)
    np.testing.assert_allclose(tg.minimize(net, inputs).x, -1, atol=0.01)
    with warnings.catch_warnings(action="ignore", category=tg.ReliabilityWarning):
        found = tg.infer_inputs(net, [1.0], inputs, 0.01, fixed={1: 0.0})
    assert found.mean[0] == pytest.approx(0.5, abs=0.07)
    assert tg.suggest(net, inputs, 3).shape == (3, 2)
    assert tg.exceedance(net, inputs, 0).probability == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("rows", [16, 2000])
def test_a_stream_counts_the_spread_once(kind, rows):
    (x, y), (new_x, new_y) = toy_data(2000, noise=0.05), toy_data(2000, noise=0.05, seed=1)
    net = small_sampled(kind, learning_rate=0.005)
    for first in range(0, 30_000, rows):
        net.partial_fit(x[first % 2000 :][:rows], y[first % 2000 :][:rows])
    p = net.predict(new_x)
    assert p.noise_var.mean() < 1.5 * np.mean((p.mean - new_y) ** 2)
    assert np.mean(abs(p.mean - new_y) < 1.96 * p.std) > 0.9
