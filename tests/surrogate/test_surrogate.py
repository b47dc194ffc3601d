"""What a surrogate achieves: accuracy, honest intervals, noise, updates and draws."""

import copy
import functools
import warnings

import numpy as np
import pytest
from support import assert_close, runs, toy_data

import tagi_cy as tg

POSTERIORS = ["full", "last_layer", "diagonal"]
every_posterior = pytest.mark.parametrize("posterior", POSTERIORS)
TEST = runs(3000, seed=100)


@functools.cache
def fitted(posterior, n=200, noise=0.0, design=0, iterations=None):
    return tg.Surrogate(posterior, iterations=iterations).fit(*runs(n, design, noise))


@pytest.mark.parametrize(
    ("posterior", "q2"), [("full", 0.9999), ("last_layer", 0.99), ("diagonal", 0.9)]
)
def test_each_posterior_is_accurate_and_knows_it(posterior, q2):
    model = fitted(posterior)
    result, expected = model.validate(*TEST), model.cross_validation
    assert result.q2 > q2
    assert expected.rmse > result.rmse / 3
    assert 0.90 <= expected.coverage <= 0.99
    assert model.posterior == posterior
    assert f"posterior='{posterior}'" in repr(model)


@pytest.mark.parametrize(
    ("posterior", "noise"), [("full", 0.02), ("last_layer", 0), ("diagonal", 0)]
)
@pytest.mark.slow
def test_the_claimed_error_is_not_far_above_the_real_one(posterior, noise):
    """Without noise, the best of eight networks can be far better than one blind network."""
    model = fitted(posterior, 200, noise)
    assert model.cross_validation.rmse < 3 * model.validate(*runs(3000, 100, noise)).rmse


@pytest.mark.slow
def test_a_power_law_is_found_from_few_runs():
    x = np.random.default_rng(0).lognormal(0, 0.3, (2060, 4)) * [1, 10, 1e3, 1e-2]
    y = x[:, 0] ** 2.5 * np.sqrt(x[:, 1]) / (x[:, 2] * x[:, 3])
    warped, plain = (tg.Surrogate(warp=w).fit(x[:60], y[:60]) for w in (None, False))
    assert (
        warped.validate(x[60:], y[60:]).rmse < 1e-3 * y.std() < plain.validate(x[60:], y[60:]).rmse
    )


@pytest.mark.parametrize(
    ("posterior", "n", "iterations"),
    [
        ("full", 100, None),
        ("full", 100, 1440),
        ("full", 200, None),
        ("full", 1000, None),
        ("last_layer", 200, None),
        ("diagonal", 200, None),
        ("auto", 10_000, 30),
        ("last_layer", 1000, None),
        ("last_layer", 10_000, None),
        ("diagonal", 100, 3000),
        ("diagonal", 10_000, None),
    ],
)
@pytest.mark.slow
def test_noise_free_intervals_hold_on_the_worst_design_and_not_by_width(posterior, n, iterations):
    for design in range(1 if n >= 500 else 2 if iterations else 4):
        model = fitted(posterior, n, 0, design, iterations)
        result = model.validate(*TEST)
        assert result.coverage >= 0.85
        assert np.median(model.predict(TEST[0]).std) < 2 * result.rmse


@every_posterior
@pytest.mark.slow
def test_the_epistemic_variance_grows_away_from_the_data(posterior):
    model, (x, _) = fitted(posterior), TEST
    centre = x.mean(axis=0)
    near, far, farther = (
        np.median(model.predict(centre + k * (x - centre)).epistemic_var) for k in (1, 3, 10)
    )
    assert 2 * near < far < farther


@every_posterior
@pytest.mark.slow
def test_draws_have_the_predicted_moments(posterior):
    model, x = fitted(posterior), TEST[0][:6]
    draws, p = np.array([model.draw(seed)(x) for seed in range(1500)]), model.predict(x)
    assert np.all(abs(draws.mean(axis=0) - p.mean) < 4 * np.sqrt(p.epistemic_var / 1500))
    np.testing.assert_allclose(draws.var(axis=0), p.epistemic_var, rtol=0.15)
    assert_close(model.draw(3)(TEST[0])[:6], draws[3], 1e-10)


@every_posterior
@pytest.mark.slow
def test_repeated_inputs_show_the_noise(posterior):
    x, y = (np.repeat(array, 10, axis=0) for array in runs(60))
    y = y + 8 * np.random.default_rng(1).normal(size=600)
    noise_var = tg.Surrogate(posterior).fit(x, y).predict(x).noise_var
    assert np.sqrt(noise_var.mean()) == pytest.approx(8, rel=0.2)


@every_posterior
@pytest.mark.slow
def test_each_output_has_its_own_noise(posterior):
    x, y = toy_data(600 if posterior == "full" else 6000, noise=np.array([0.01, 1]))
    noise_var = tg.Surrogate(posterior).fit(x, y).predict(x).noise_var
    np.testing.assert_allclose(np.sqrt(np.median(noise_var, axis=0)), [0.01, 1], rtol=0.25)


@every_posterior
@pytest.mark.slow
def test_known_noise_stays_with_its_row(posterior):
    x, y = runs(600)
    std = np.where(np.arange(600) % 3, 0.5, 400)
    y = y + std * np.random.default_rng(1).normal(size=600)
    test = runs(3000, seed=100, noise=0.5 / 40)
    result = tg.Surrogate(posterior).fit(x, y, std).validate(*test, noise_std=0.5)
    assert result.q2 > 0.95
    assert 0.90 <= result.coverage <= 0.99


@every_posterior
@pytest.mark.slow
def test_noise_depends_on_the_input_only_where_it_does(posterior):
    assert not fitted(posterior, 800, 0.2).heteroscedastic
    rng = np.random.default_rng(2)
    x = rng.uniform(-1, 1, (6000, 2))
    y = np.sin(3 * x[:, 1]) + 0.05 * 10 ** (x[:, 0] / 2 + 0.5) * rng.normal(size=6000)
    model = tg.Surrogate(posterior).fit(x[:1000], y[:1000])
    assert model.heteroscedastic
    for part in x[:, 0] < -0.5, x[:, 0] > 0.5:
        assert 0.90 <= model.validate(x[part], y[part]).coverage <= 0.99
    assert model.update(x[1000:1010], y[1000:1010]).validate(x, y).q2 > 0.8
    assert not tg.Surrogate(posterior, heteroscedastic=False).fit(x[:500], y[:500]).heteroscedastic


@every_posterior
def test_an_update_learns_the_new_runs(posterior):
    model, (x, y) = copy.deepcopy(fitted(posterior)), runs(3000, seed=5)
    worst = np.argsort(abs(model.predict(x).mean - y))[-10:]
    before, old_draw = model.validate(x[worst], y[worst]).rmse, model.draw(0)
    values = old_draw(x[:5])
    model.update(x[:10], y[:10])
    assert model.validate(*TEST).rmse < 1.1 * fitted(posterior).validate(*TEST).rmse
    with warnings.catch_warnings(action="ignore", category=tg.ReliabilityWarning):
        model.update(x[worst], y[worst])
    assert model.validate(x[worst], y[worst]).rmse < before * (
        1 if posterior == "diagonal" else 0.6
    )
    np.testing.assert_array_equal(old_draw(x[:5]), values)


@every_posterior
@pytest.mark.slow
def test_repeated_rows_of_tiny_noise_stay_finite_and_fit(posterior):
    x, y = (np.repeat(table, 8, axis=0) for table in runs(100))
    p = tg.Surrogate(posterior, iterations=60).fit(x, y, 1e-6).predict(x)
    assert np.all(np.isfinite(p.epistemic_var) & (p.epistemic_var > 0))
    assert np.sqrt(np.mean((p.mean - y) ** 2)) < 0.2 * y.std()


def test_many_outputs_of_varying_noise_share_one_decomposition():
    (x, y), rng = toy_data(3000, 2, 80, noise=0), np.random.default_rng(1)
    y += 0.1 * np.exp(0.5 * x[:, np.arange(80) % 2]) * rng.normal(size=y.shape)
    model = tg.Surrogate("last_layer", iterations=5).fit(x[:2600], y[:2600])
    assert model.heteroscedastic
    assert len(model._fitted.committee.seats[0].member.output.bases) == 1
    assert 0.93 < model.validate(x[2600:], y[2600:]).coverage.mean() < 0.97


@pytest.mark.parametrize("noise_std", [None, 0.01])
@pytest.mark.slow
def test_many_inputs_do_as_well_as_least_squares_and_go_on_learning(noise_std):
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=(3000, 120)), rng.normal(size=(120, 2)) / 11
    truth = x @ slopes + [0, 5] + [0, 0.5] * np.sin(3 * x[:, :1])
    y, model = (
        truth + 0.01 * rng.normal(size=truth.shape),
        tg.Surrogate("last_layer", iterations=20),
    )

    def error(mean):
        return np.sqrt(np.mean((mean - truth[2000:]) ** 2, axis=0))

    for n, learn in (300, model.fit), (2000, model.update):
        first, design = 0 if n == 300 else 300, np.column_stack([x, np.ones(3000)])
        learn(x[first:n], y[first:n], noise_std)
        trend = design[2000:] @ np.linalg.lstsq(design[:n], y[:n], rcond=None)[0]
        assert np.all(error(model.predict_mean(x[2000:])) < 1.3 * error(trend))
        assert np.all(model.validate(x[2000:], y[2000:]).coverage > 0.9)
    assert_close(model.layerwise().network.predict(x).mean, model.predict_mean(x), 1e-9)
    assert_close(model.jacobian(x[:3]), model.layerwise().network.jacobian(x[:3]), 1e-9)


@every_posterior
@pytest.mark.slow
def test_exact_runs_declared_so_are_calibrated_and_drawn_alike(posterior):
    model = tg.Surrogate(posterior, iterations=40).fit(*runs(400), noise_std=0)
    assert 0.88 < model.validate(*TEST).coverage < 0.995
    draws = [model.draw(seed)(TEST[0][:4]) for seed in range(400)]
    np.testing.assert_allclose(np.std(draws, axis=0), model.predict(TEST[0][:4]).std, rtol=0.15)


@pytest.mark.parametrize("noise_std", [None, 0.05])
@pytest.mark.slow
def test_thousands_of_outputs_are_fitted_as_well_as_a_few(noise_std):
    x, y = toy_data(400, 3, 4000)
    few, many = (
        tg.Surrogate("last_layer", iterations=30)
        .fit(x[:200], y[:200, :width], noise_std)
        .validate(x[200:], y[200:, :width])
        for width in (50, 4000)
    )
    assert many.rmse[:50].mean() < 1.25 * few.rmse.mean()
    assert 0.9 < many.coverage.mean() < 0.99


@pytest.mark.slow
def test_doubled_runs_are_fitted_and_calibrated_again():
    model = tg.Surrogate().fit(*runs(20)).update(*runs(130, seed=1))
    assert model.cross_validation.n_rows == 150
    assert model.validate(*TEST).q2 > 0.999


@pytest.mark.parametrize(
    ("posterior", "n", "n_inputs", "n_outputs"),
    [
        ("last_layer", 25_000, 3, 1),
        ("last_layer", 400, 150, 1),
        ("last_layer", 150, 3, 600),
        ("auto", 150, 3, 600),
    ],
)
@pytest.mark.slow
def test_large_problems_are_served(posterior, n, n_inputs, n_outputs):
    x, y = toy_data(n + 500, n_inputs, n_outputs)
    model = tg.Surrogate(posterior).fit(x[:n], y[:n])
    result = model.validate(x[n:], y[n:])
    assert model.posterior == posterior.replace("auto", "full")
    assert np.mean(result.q2) > 0.4
    assert 0.90 <= np.mean(result.coverage) <= 0.99


@pytest.mark.slow
def test_validation_is_the_textbook_scores():
    model, (x, y) = fitted("full", 800, 0.2), runs(500, seed=7, noise=0.2)
    p, result = model.predict(x), model.validate(x, y)
    low, high = p.interval(0.95)
    assert result.q2 == pytest.approx(1 - np.mean((p.mean - y) ** 2) / y.var())
    assert result.coverage == np.mean((low <= y) & (y <= high))
    densities = np.exp(-0.5 * (p.mean - y) ** 2 / p.var) / np.sqrt(2 * np.pi * p.var)
    assert result.log_likelihood == pytest.approx(np.log(densities).mean())


def test_a_signal_that_known_noise_hides_is_still_uncertain():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 10))
    p = (
        tg.Surrogate()
        .fit(x, 0.1 * x[:, 0] + rng.normal(size=30), 1.0)
        .predict(rng.normal(size=(200, 10)))
    )
    assert p.epistemic_var.mean() > 0.05


@pytest.mark.parametrize("activation", [tg.Tanh(), tg.Sigmoid(), tg.SiLU()], ids=str)
def test_members_of_unequal_depth_make_one_network_under_any_activation(activation):
    x, y = runs(40)
    model = tg.Surrogate(activation=activation, iterations=9).fit(x, y)
    network, before, after = model.layerwise()
    mean = after(network.predict(before(x)).mean)[:, 0]
    np.testing.assert_allclose(mean, model.predict(x).mean, atol=1e-3 * y.std())
