"""The inputs' posterior against closed forms and against quadrature on a grid."""

import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import optimize, stats
from support import assert_close, dense, random_covariance

import tagi_cy as tg

SQUARE = tg.Inputs([stats.uniform()] * 2)


def grid(*ends, n=500):
    axes = [low + (high - low) * (np.arange(n) + 0.5) / n for low, high in ends]
    return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(ends))


def assert_matches(mean, std, points, logs, within=0.05):
    weights = np.exp(logs - logs.max())
    true_mean = np.average(points, 0, weights)
    true_std = np.sqrt(np.average((points - true_mean) ** 2, 0, weights))
    assert np.all(abs(mean - true_mean) < within * true_std), (mean, true_mean, true_std)
    np.testing.assert_allclose(std, true_std, rtol=within)


def linear(a, bias_var=0):
    net = dense(np.shape(a)[::-1])
    layer = net.layers[0]
    layer.weight_mean, layer.weight_var, layer.bias_mean, layer.bias_var = a, 0, 0, bias_var
    return net


def test_conditioning_is_the_answer_on_a_linear_network():
    rng = np.random.default_rng(0)
    a, mean, cov = rng.normal(size=(3, 4)), rng.normal(size=4), random_covariance(rng, 4)
    y, prior = a @ mean + [0.3, np.nan, -0.2], tg.Inputs.gaussian(mean, cov)
    result = tg.infer_inputs(linear(a), y, prior, [0.1, 1, 0.2], fixed={3: mean[3] + 0.1})
    seen, values = np.vstack([a[[0, 2]], np.eye(4)[3]]), [0.3, -0.2, 0.1]
    gain = cov @ seen.T @ np.linalg.inv(seen @ cov @ seen.T + np.diag([0.01, 0.04, 0]))
    assert_close(result.mean, mean + gain @ values, 1e-7)
    assert_close(result.cov, cov - gain @ seen @ cov, 1e-7)
    assert (result.converged, result.reachable, result.unique) == (True, True, True)
    assert result.method == "Gaussian conditioning"
    assert_close(result.quantile(0.8413), result.mean + result.std, 0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_posterior_in_a_corner_of_its_prior(seed):
    result, x = (
        tg.infer_inputs(lambda x: x.sum(1), 1.98, SQUARE, 0.02, seed=seed),
        grid(*[(0.8, 1)] * 2),
    )
    assert_matches(result.mean, result.std, x, -(((x.sum(1) - 1.98) / 0.02) ** 2) / 2)
    assert result.samples.max() <= 1
    assert result.effective_size >= 8000
    assert (result.converged, result.reachable, result.unique) == (True, True, True)


def test_a_ridge_among_thirty_inputs_leaves_no_chain_stuck():
    def simulator(x):
        calls.append(len(x))
        return x[:, 0] ** 2 + x[:, 1:].sum(axis=1) / 10

    calls = []
    found = tg.infer_inputs(simulator, 2.1, tg.Inputs([stats.uniform()] * 30), 0.05)
    first = grid((0, 1))
    logs = stats.norm.logpdf(2.1, first[:, 0] ** 2 + 1.45, np.sqrt(0.05**2 + 29 / 1200))
    assert_matches(found.mean[:1], found.std[:1], first, logs)
    assert found.effective_size >= 8000
    assert sum(calls) < 400_000


def test_a_curved_ridge_is_one_mode():
    result, x = (
        tg.infer_inputs(lambda x: x.prod(1), 0.1, SQUARE, 0.002),
        grid((0, 1), (0, 1), n=1500),
    )
    assert_matches(result.mean, result.std, x, -(((x.prod(1) - 0.1) / 0.002) ** 2) / 2)
    assert result.unique


@pytest.mark.parametrize("seed", range(3))
def test_two_modes_have_their_weights(seed):
    prior = tg.Inputs([stats.norm(0.4), stats.norm()])
    with pytest.warns(tg.ReliabilityWarning, match="2 modes"):
        result = tg.infer_inputs(lambda x: abs(x[:, 0]), 1.5, prior, 0.01, seed=seed)
    heavy, light = result.modes
    assert heavy.weight == pytest.approx(1 / (1 + np.exp(-2 * 1.5 * 0.4)), abs=0.02)
    assert [heavy.mean[0], light.mean[0]] == pytest.approx([1.5, -1.5], abs=0.002)
    assert not result.unique


def decay(x):
    return x[:, 0] * np.exp(-x[:, 1] * x[:, 2])


@pytest.mark.parametrize("noise", ["unknown", stats.loguniform(1e-3, 1)])
def test_settings_and_an_unknown_noise(noise):
    times = np.linspace(0, 4, 12)
    y = 0.8 * np.exp(-0.5 * times) + 0.03 * np.random.default_rng(0).normal(size=12)
    prior = tg.Inputs({"size": stats.uniform(), "rate": stats.uniform()})
    result = tg.infer_inputs(decay, y, prior, noise, fixed={"time": times})
    x = grid((0.6, 1), (0.3, 0.8), np.log([0.005, 0.15]), n=70)
    squares = np.sum((x[:, :1] * np.exp(-x[:, 1:2] * times) - y) ** 2, axis=1)
    logs, x[:, 2] = -squares * np.exp(-2 * x[:, 2]) / 2 - 12 * x[:, 2], np.exp(x[:, 2])
    mean, std = (np.delete(result.table().columns[name], 2) for name in ("mean", "std"))
    assert_matches(mean, std, x, logs)
    axes = tg.plot.corner(result, figure=Figure())
    assert [ax.get_xlabel() for ax in axes[-1]] == ["size", "rate", "noise std"]


def test_each_output_may_have_its_own_unknown_noise():
    y = [0.5, 50] + np.random.default_rng(0).normal(size=(200, 2)) * [0.01, 3]
    result = tg.infer_inputs(lambda x: x * [1, 100], y, SQUARE, ["unknown"] * 2)
    np.testing.assert_allclose(result.noise_std.mean(axis=0), y.std(axis=0), rtol=0.02)


def test_the_models_error_is_shared_by_repeats_and_settings():
    """Fifty measurements cannot average away one error of the model's bias."""
    net, prior = linear([[1.0, 1.0]], 0.1**2), tg.Inputs([stats.norm(0, 10), 0])
    times = np.linspace(0, 1, 50)
    for y, fixed in (times + 2, {1: times}), (np.full(50, 2.0), None):
        result = tg.infer_inputs(net, y, prior, 0.05, fixed=fixed)
        assert result.std[0] == pytest.approx(np.sqrt(0.1**2 + 0.05**2 / 50), rel=0.02)


def test_the_models_error_counts_where_it_is():
    net = linear([[1.0]])
    net.layers[0].weight_var = 0.3**2
    result, x = (
        tg.infer_inputs(net, 1, tg.Inputs([stats.uniform(0, 6)]), 0.05),
        grid((0, 6), n=5000),
    )
    logs = stats.norm.logpdf(1, x[:, 0], np.hypot(0.3 * x[:, 0], 0.05))
    assert_matches(result.mean, result.std, x, logs, 0.06)


def test_categories_and_constraints_have_posteriors():
    prior = tg.Inputs({"metal": tg.Categorical(["tin", "zinc"], [0.3, 0.7]), "t": stats.norm()})
    with warnings.catch_warnings(action="ignore", category=tg.ReliabilityWarning):
        result = tg.infer_inputs(
            lambda x: (x[:, 0] == "tin") + x[:, 1].astype(float), 1.5, prior, 0.1
        )
    odds = [0.3, 0.7] * stats.norm(0, 1.01**0.5).pdf([0.5, 1.5])
    assert result.probabilities["metal"]["tin"] == pytest.approx(odds[0] / odds.sum(), abs=0.02)
    assert set(result.samples[:, 0]) == {"tin", "zinc"}
    blend = tg.Inputs([stats.uniform()] * 3, constraints=optimize.LinearConstraint([1] * 3, 1, 1))
    result, x = tg.infer_inputs(lambda x: x @ [1, 2, 4], 1.5, blend, 0.2), grid((0, 1), (0, 1))
    x = np.column_stack([x, 1 - x.sum(1)])[x.sum(1) < 1]
    assert_matches(result.mean, result.std, x, -(((x @ [1, 2, 4] - 1.5) / 0.2) ** 2) / 2)


@pytest.mark.slow
def test_a_posterior_that_is_too_thin_says_so():
    with warnings.catch_warnings(action="ignore", category=tg.ReliabilityWarning):
        result = tg.infer_inputs(lambda x: np.sum(x**2, axis=1), 0.5, SQUARE)
    assert (result.converged, result.reachable, "too thin" in repr(result)) == (False, True, True)
    assert result.mean == pytest.approx([2**0.5 / np.pi] * 2, abs=0.03)


def test_the_check_of_the_fit():
    normal = tg.Inputs([stats.norm()] * 2)
    for target in -1, 30:
        with warnings.catch_warnings(action="ignore", category=tg.ReliabilityWarning):
            result = tg.infer_inputs(lambda x: abs(x[:, 0]), target, normal, 0.01)
        assert not result.reachable
        assert "out of reach" in repr(result)
    result = tg.infer_inputs(lambda x: x, [1, -2], normal, 0.5)
    assert result.p_value == pytest.approx(stats.chi2(2).sf(5 / 1.25), rel=1e-3)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, 2], {"fixed": {0: [0.1, 0.2, 0.3]}}, "a row for each of 3 settings"),
        ([1, 2], {"fixed": {0: [0.1, 0.2], 1: [1, 2, 3]}}, "equally long"),
        (1, {"fixed": {0: 0.5, 1: 0.5}}, "nothing to infer"),
        (1, {"fixed": {0: np.nan}}, "finite value"),
        (1, {"noise_std": "guess"}, "'unknown'"),
        (1, {"noise_std": stats.norm()}, "no negative values"),
        (1, {"noise_std": -1}, "not negative"),
        (np.nan, {}, "not all NaN"),
    ],
)
def test_refusals(y, options, message):
    with pytest.raises(ValueError, match=message):
        tg.infer_inputs(lambda x: x.sum(1), y, SQUARE, **options)
