"""Shapley effects and groups of inputs, against closed forms."""

import itertools
import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import special, stats
from scipy.optimize import LinearConstraint
from support import dense, random_covariance

import tagi_cy as tg


def linear_gaussian_effects(slopes, cov, groups):
    """By the definition: every order, and Schur's complement for what is left unexplained."""

    def explained(known):
        shared = cov[known] @ slopes
        return shared @ np.linalg.pinv(cov[np.ix_(known, known)], 1e-10) @ shared if known else 0

    gains = np.zeros(len(groups))
    for order in itertools.permutations(range(len(groups))):
        known = []
        for k in order:
            gains[k] += explained(known + groups[k]) - explained(known)
            known += groups[k]
    return gains / gains.sum()


@pytest.mark.parametrize("seed", range(4))
def test_shapley_effects_of_linear_gaussian_models(seed):
    rng = np.random.default_rng(seed)
    slopes, cov, net = rng.normal(size=5), random_covariance(rng, 5), dense([5, 1])
    net.layers[0].weight_mean, net.layers[0].weight_var = slopes[None], 0
    groups = [[0, 3], [1], [2], [4]] if seed % 2 else [[k] for k in range(5)]
    inputs, truth = tg.Inputs.gaussian(slopes, cov), linear_gaussian_effects(slopes, cov, groups)
    exact, sampled = (tg.shapley(f, inputs, groups=groups) for f in (net, lambda x: x @ slopes))
    assert (exact.method, sampled.method) == ("closed form", "quasi-Monte Carlo")
    np.testing.assert_allclose(exact.effects[0], truth, atol=1e-9)
    np.testing.assert_allclose(sampled.effects, truth, atol=0.005)


def test_the_closed_form_holds_through_a_hidden_layer():
    net = dense([3, 20, 2]).layerwise().network
    inputs = tg.Inputs.gaussian([0.1, 0, -0.3], random_covariance(np.random.default_rng(0), 3))
    exact, sampled = tg.shapley(net, inputs), tg.shapley(net.predict_mean, inputs)
    np.testing.assert_allclose(exact.effects, sampled.effects, atol=0.005)
    assert len(tg.plot.shapley(exact, output=1, ax=Figure().subplots()).patches) == 3
    assert json.loads(json.dumps(exact.to_dict()))["rows"][4]["input"] == "y1: x1"


@pytest.mark.parametrize("count", [3, pytest.param(7, marks=pytest.mark.slow)])
def test_shapley_effects_under_a_constraint(count):
    slopes, row = np.arange(count) ** 2 - 1.0, np.linspace(1, 2, count)
    inputs = tg.Inputs([stats.norm()] * count, constraints=LinearConstraint(row, 1, 1))
    cov = np.eye(count) - np.outer(row, row) / (row @ row)
    truth = linear_gaussian_effects(slopes, cov, [[k] for k in range(count)])
    found = tg.shapley(lambda x: x @ slopes, inputs, tolerance=0.01)
    np.testing.assert_allclose(found.effects, truth, atol=0.015)


def ishigami(x):
    return np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2


def test_groups_and_effects_of_ishigamis_function():
    inputs = tg.Inputs(dict.fromkeys("abc", stats.uniform(-np.pi, 2 * np.pi)))
    result = tg.sobol(ishigami, inputs, groups={"pair": ["c", "a"]})
    assert result.names == ("pair", "b")
    np.testing.assert_allclose([result.first, result.total], [[0.5576, 0.4424]] * 2, atol=0.003)
    result = tg.sobol(ishigami, inputs, groups=[[1, 2]])
    assert (result.names[1], result.second[0, 1]) == ("b + c", pytest.approx(0.2437, abs=0.003))
    np.testing.assert_allclose(
        tg.shapley(ishigami, inputs).effects, [0.4357, 0.4424, 0.1218], atol=0.005
    )
    for groups, message in (
        ([["a"], ["a", "b"]], "twice"),
        (["ab"], "a list"),
        ({"b": [0]}, "name of"),
    ):
        with pytest.raises(ValueError, match=message):
            tg.sobol(ishigami, inputs, groups=groups)


def test_inputs_may_depend_on_each_other_within_a_group():
    correlation = np.eye(5)
    correlation[0, 1] = correlation[1, 0] = 0.5
    marginals = [stats.norm()] * 3 + [stats.uniform()] * 2
    inputs = tg.Inputs(marginals, correlation, constraints=LinearConstraint([0, 0, 0, 1, 1], 1, 1))
    result = tg.sobol(
        lambda x: x @ [1, 1, 1, 7, 1], inputs, groups=[[0, 1], [3, 4]], tolerance=0.01
    )
    np.testing.assert_allclose(result.first, np.array([3, 1, 3]) / 7, atol=0.015)


@pytest.mark.slow
def test_a_function_of_one_direction_among_many_inputs():
    """No polynomial follows it, so a network of sines is the control variate."""
    w = np.random.default_rng(0).uniform(0.1, 0.7, 12)
    inputs = tg.Inputs([stats.uniform(-1, 2)] * 11 + [stats.randint(0, 3)])
    result = tg.sobol(lambda x: np.exp(2j * x @ w).real, inputs)
    once, twice = (
        np.append(np.sinc(k * w[:11] / np.pi), np.exp(1j * k * w[11] * np.arange(3)).mean())
        for k in (2, 4)
    )

    def explained(known):
        same, opposite = np.where(known, twice, once**2), np.where(known, 1, abs(once) ** 2)
        return (same.prod(-1).real + opposite.prod(-1)) / 2 - once.prod().real ** 2

    whole, each = explained(np.ones(12, bool)), np.eye(12, dtype=bool)
    assert type(result._control).__name__ == "Waves"
    np.testing.assert_allclose(result.first, explained(each) / whole, atol=0.003)
    np.testing.assert_allclose(result.total, 1 - explained(~each) / whole, atol=0.003)
    pair = explained(each[3] | each[5]) - explained(each[3]) - explained(each[5])
    assert result.second[3, 5] == pytest.approx(pair / whole, abs=0.003)
    subsets = (np.arange(2**12)[:, None] >> np.arange(12)) % 2 > 0
    orders = 12 * special.comb(11, subsets.sum(axis=1) - subsets.T)
    effects = tg.shapley(lambda x: np.cos(2 * x @ w), inputs).effects
    np.testing.assert_allclose(
        effects, (2 * subsets.T - 1) / orders @ explained(subsets) / whole, atol=0.005
    )


SPREADS = np.array([1.6, 1, 0.7])


def lognormal_product(sizes):
    """It notes the size of each call. Its terms' variances are products of exp(spread²) − 1."""
    return lambda x: sizes.append(len(x)) or np.exp(x @ SPREADS)


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
def test_a_heavy_tail_is_given_up_early_with_intervals_that_hold(seed, monkeypatch):
    for module in "_sobol", "_shapley":
        monkeypatch.setattr(f"tagi_cy.studies.{module}.MOST_EVALUATIONS", 2**21)
    inputs, sizes = tg.Inputs([stats.norm()] * 3), []
    own, whole = np.expm1(SPREADS**2), np.expm1(SPREADS @ SPREADS)
    with pytest.warns(tg.ReliabilityWarning, match="out of reach"):
        indices = tg.sobol(lognormal_product(sizes), inputs, seed=seed)
    with pytest.warns(tg.ReliabilityWarning, match="out of reach"):
        effects = tg.shapley(lognormal_product(sizes), inputs, seed=seed)
    assert sum(sizes) < 2**20  # of 2²³
    for (low, high), truth in (
        (indices.first_interval, own),
        (indices.total_interval, own * (whole + 1) / (own + 1)),
        (effects.interval, own * (1 + (own.sum() - own) / 2) + own.prod() / 3),
    ):
        assert np.all((low <= truth / whole) & (truth / whole <= high))


def test_a_heavy_tail_leaves_the_other_outputs_their_tolerance():
    inputs, sizes = tg.Inputs([stats.norm()] * 3), []
    heavy = lognormal_product(sizes)
    with pytest.warns(tg.ReliabilityWarning, match="for 1 of the outputs, and .* for heavy"):
        result = tg.propagate(lambda x: {"heavy": heavy(x), "plain": x[:, 0] * x[:, 1]}, inputs)
    assert sum(sizes) < 2**21  # of 2²³
    true_std = np.sqrt(np.exp(SPREADS @ SPREADS) * np.expm1(SPREADS @ SPREADS))
    assert abs(result.std[0] - true_std) < result.error * result.std[0] < result.std[0]
    assert result.std[1] == pytest.approx(1, abs=1e-3)


def test_a_slow_error_is_not_pursued_far_below_the_models_own(monkeypatch):
    monkeypatch.setattr("tagi_cy.studies._sobol.MOST_EVALUATIONS", 2**18)
    net, inputs = dense([4, 20, 20, 1]), tg.Inputs([stats.uniform(-2, 4)] * 4)
    assert tg.sobol(net.predict_mean, inputs, tolerance=4e-5).error <= 4e-5
    with pytest.warns(tg.ReliabilityWarning, match="model's own error"):
        result = tg.sobol(net, inputs, tolerance=4e-5)
    assert result.error < np.max(np.ptp(result.total_interval, axis=0)) / 8
