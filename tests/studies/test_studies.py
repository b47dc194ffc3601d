"""Propagation, derivatives and Sobol' indices against known answers."""

import functools

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import (
    ACTIVATIONS_AND_RULES,
    assert_close,
    central_differences,
    dense,
    randomise_variances,
    runs,
    toy_data,
)

import tagi_cy as tg

BOX = tg.Inputs([stats.uniform(-1e-3, 2e-3), stats.uniform(15, 10), stats.uniform(-10_200, 400)])
GAUSSIAN = tg.Inputs.gaussian([0.1, -0.2, 0.3], np.diag([1, 0.5, 0.2]))
every_posterior = pytest.mark.parametrize("posterior", ["full", "last_layer", "diagonal"])


@functools.cache
def surrogate(posterior, **settings):
    return tg.Surrogate(posterior, **settings).fit(*runs(150, noise=0.02))


def fixed(widths, activation=None):
    return dense(widths, activation or tg.ReLU()).layerwise().network


def test_designs_follow_the_marginals_and_the_copula():
    marginals = {"a": stats.lognorm(0.5), "b": stats.uniform(2, 3), "c": 7.0}
    inputs = tg.Inputs(marginals, [[1, 0.6, 0], [0.6, 1, 0], [0, 0, 1]])
    for method in "lhs", "sobol", "random":
        a, b, c = inputs.sample(3000, method).T
        assert stats.kstest(a, marginals["a"].cdf).pvalue > 1e-3
        assert stats.kstest(b, marginals["b"].cdf).pvalue > 1e-3
        assert np.all(c == 7)
        assert stats.spearmanr(a, b)[0] == pytest.approx(6 / np.pi * np.arcsin(0.3), abs=0.04)
    strata = np.sort(tg.Inputs([stats.uniform()]).sample(50)[:, 0] * 50).astype(int)
    np.testing.assert_array_equal(strata, np.arange(50))


def test_propagation_is_closed_form_only_where_that_is_exact():
    shallow, deep = fixed([3, 20, 2]), fixed([3, 20, 20, 2])
    exact, sampled = (tg.propagate(shallow, GAUSSIAN, method=m) for m in ("auto", "sampling"))
    assert (exact.method, sampled.method) == ("closed form", "quasi-Monte Carlo")
    assert 0 < sampled.error <= 1e-3
    assert np.all(abs(sampled.mean - exact.mean) < 2e-3 * exact.std)
    assert_close(sampled.cov, exact.cov, 4e-3)
    for model, inputs in (deep, GAUSSIAN), (dense([3, 20, 2]), GAUSSIAN), (shallow, BOX):
        assert tg.propagate(model, inputs).method == "quasi-Monte Carlo"
    layerwise = tg.propagate(deep, GAUSSIAN, method="layerwise")
    pure = deep.propagate(*GAUSSIAN.gaussian_moments(), tolerance=None)
    assert_close(layerwise.cov, pure.cov[0], 1e-12)
    controlled, sampled = (tg.propagate(deep, GAUSSIAN, method=m) for m in ("auto", "sampling"))
    assert 0 < controlled.error <= 1e-3
    assert_close(controlled.cov, sampled.cov, 4e-3)
    assert "error unknown" in repr(layerwise)


@every_posterior
@pytest.mark.slow
def test_a_surrogates_output_distribution(posterior):
    model, y = surrogate(posterior), runs(400_000, seed=3, noise=0.02)[1]
    result = tg.propagate(model, BOX)
    assert result.mean == pytest.approx(y.mean(), abs=0.03 * y.std())
    assert result.std == pytest.approx(y.std(), rel=0.03)
    assert result.var == pytest.approx(result.input_var + result.epistemic_var + result.noise_var)
    levels = [0.05, 0.5, 0.95]
    np.testing.assert_allclose(result.quantile(levels), np.quantile(y, levels), atol=0.1 * y.std())
    narrow = tg.Inputs.gaussian([0, 20, -1e4], np.diag([2e-5, 0.1, 4]) ** 2)
    layerwise, sampled = (tg.propagate(model, narrow, method=m) for m in ("layerwise", "sampling"))
    assert layerwise.std == pytest.approx(sampled.std, rel=0.05)


def test_a_shallow_unwarped_surrogate_has_a_closed_form():
    model = surrogate("full", hidden=12, warp=False)
    inputs = tg.Inputs.gaussian([0, 20, -1e4], np.diag([3e-4, 1.5, 60]) ** 2)
    exact, sampled = (tg.propagate(model, inputs, method=m) for m in ("auto", "sampling"))
    assert exact.method == tg.sobol(model, inputs).method == "closed form"
    np.testing.assert_allclose([exact.mean, exact.std], [sampled.mean, sampled.std], atol=0.05)


def test_derivatives_for_robust_design():
    net, (mean, cov) = fixed([3, 20, 2], tg.GELU()), GAUSSIAN.gaussian_moments()
    up, down = (net.propagate(mean + h * np.eye(3), cov) for h in (1e-5, -1e-5))
    result = tg.propagate(net, GAUSSIAN)
    assert_close(result.mean_gradient, (up.mean - down.mean).T / 2e-5, 2e-3)
    assert_close(result.std_gradient, (up.std - down.std).T / 2e-5, 1e-2)
    assert_close(tg.gradient(net, GAUSSIAN).mean, result.mean_gradient, 2e-3)


@pytest.mark.parametrize(("activation", "rule"), ACTIVATIONS_AND_RULES, ids=str)
def test_a_networks_gradient_is_that_of_its_prediction(activation, rule):
    net, x = randomise_variances(dense([3, 12, 9, 2], activation, rule=rule)), toy_data(20)[0]
    assert_close(tg.gradient(net, x).mean, central_differences(net, x, [1e-6] * 3), 1e-7)


@pytest.mark.parametrize("activation", [tg.ReLU(), tg.GELU()], ids=str)
@pytest.mark.slow
def test_a_networks_gradient_std_is_that_of_its_draws(activation):
    net, x = dense([3, 12, 2], activation).fit(*toy_data(30), 0.3, epochs=1), toy_data(1)[0]
    points = x + 1e-6 * np.vstack([np.zeros(3), np.eye(3)])
    values = np.array([net.draw(seed)(points) for seed in range(4000)])
    slopes = (values[:, 1:] - values[:, :1]) / 1e-6
    np.testing.assert_allclose(tg.gradient(net, x).std[0], slopes.std(axis=0).T, rtol=0.06)


@every_posterior
@pytest.mark.slow
def test_a_surrogates_gradient_and_its_std(posterior):
    model, x = surrogate(posterior), runs(4, seed=9)[0]
    steps, result = np.array([1e-8, 5e-5, 2e-3]), tg.gradient(model, x)
    assert_close(result.mean * steps, central_differences(model, x, steps) * steps, 1e-6)
    points = x[0] + np.vstack([np.zeros(3), np.diag(steps)])
    values = np.array([model.draw(seed)(points) for seed in range(1000)])
    slopes = (values[:, 1:] - values[:, :1]) / steps
    np.testing.assert_allclose(result.std[0], slopes.std(axis=0), rtol=0.1)
    assert "dy0/dx2 at row 3" in repr(result)


def test_closed_form_indices_agree_with_sampled_ones():
    net = fixed([3, 20, 2])
    exact = tg.sobol(net, GAUSSIAN)
    # The same Gaussians, in a form that is not recognised as such.
    pairs = zip([0.1, -0.2, 0.3], np.sqrt([1, 0.5, 0.2]), strict=True)
    sampled = tg.sobol(net, tg.Inputs([stats.skewnorm(0, *pair) for pair in pairs]))
    assert (exact.method, sampled.method) == ("closed form", "quasi-Monte Carlo")
    for name in "first", "total", "second":
        np.testing.assert_allclose(getattr(sampled, name), getattr(exact, name), atol=4e-3)
    assert np.all(exact.derivative_based >= exact.total)


def test_a_cheap_control_variate_does_not_bias_the_indices(monkeypatch):
    net, inputs = (
        dense([3, 20, 2]).fit(*toy_data(300), epochs=5),
        tg.Inputs([stats.uniform(-2, 4)] * 3),
    )
    monkeypatch.setattr(tg.Network, "rough_mean", lambda self: None)
    plain, calls = tg.sobol(net, inputs, tolerance=5e-4), []

    def tilted(x):
        calls.append(len(x))
        return net.predict_mean(x) + 0.025 * x[:, :1] + 3

    monkeypatch.setattr(tg.Network, "rough_mean", lambda self: tilted)
    monkeypatch.setattr(tg.Indices, "_fitted_control", lambda self: None)
    helped = tg.sobol(net, inputs)
    for name in "first", "total", "second":
        np.testing.assert_allclose(getattr(helped, name), getattr(plain, name), atol=4e-3)
    assert sum(calls) > 5000


@pytest.mark.slow
def test_ishigami_with_an_inert_input_and_a_constant_output():
    inputs = tg.Inputs([stats.uniform(-np.pi, 2 * np.pi)] * 4)
    x = inputs.sample(300)
    y = np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2
    result = tg.sobol(tg.Surrogate().fit(x, np.column_stack([y, np.full(300, 5.0)])), inputs)
    np.testing.assert_allclose(result.first[0], [0.3139, 0.4424, 0, 0], atol=0.01)
    np.testing.assert_allclose(result.total[0], [0.5576, 0.4424, 0.2437, 0], atol=0.01)
    assert result.second[0, 0, 2] == pytest.approx(0.2437, abs=0.01)
    assert result.first_interval[0][0, 3] == result.total_interval[0][0, 3] == 0
    assert not result.total[1].any()
    assert "y0: x3" in repr(result)


@pytest.mark.slow
def test_fewer_runs_widen_the_intervals():
    few = tg.Surrogate().fit(*runs(40, noise=0.1))
    wide, narrow = (
        np.ptp(tg.sobol(m, BOX).first_interval, axis=0) for m in (few, surrogate("full"))
    )
    assert np.all(wide[:2] > 2 * narrow[:2])


def test_inputs_are_matched_by_name():
    x, y = toy_data(100, n_outputs=1)
    net = dense([3, 8, 1]).fit(pd.DataFrame(x, columns=list("abc")), y.ravel(), epochs=2)
    mean = pd.Series([0.1, 0.2, 0.3], list("abc"))
    cov = pd.DataFrame(np.cov(x.T) / 4, list("abc"), list("abc"))
    plain = tg.propagate(net, tg.Inputs.gaussian(mean.to_numpy(), cov.to_numpy()))
    mixed = tg.propagate(net, tg.Inputs.gaussian(mean[["c", "a", "b"]], cov))
    assert mixed.mean == pytest.approx(plain.mean, abs=1e-9)
    with pytest.raises(ValueError, match="lacks the column 'c'"):
        tg.propagate(net, tg.Inputs({"a": 0, "b": 0, "d": 0}))


def test_studies_say_when_they_cannot_be_trusted():
    x, y = runs(40)
    shuffled = tg.Surrogate().fit(x, np.random.default_rng(0).permutation(y))
    with pytest.warns(tg.ReliabilityWarning, match="fits y0 badly"):
        assert "badly" in repr(tg.propagate(shuffled, BOX))
    with pytest.warns(tg.ReliabilityWarning, match="outside the training data, above all in x1"):
        tg.gradient(surrogate("full"), tg.Inputs([0, stats.uniform(24, 10), -1e4]))
    with pytest.raises(ValueError, match="need independent inputs"):
        tg.sobol(fixed([2, 1]), tg.Inputs.gaussian([0, 0], [[1, 0.5], [0.5, 1]]))
    with pytest.raises(ValueError, match="not positive semi-definite"):
        tg.Inputs.gaussian([0, 0], [[1, 2], [2, 1]])
    with pytest.raises(ValueError, match="valid parameters"):
        tg.Inputs([stats.norm(0, -1)])
