"""Exceedance, input inference, optimisation and the next runs, against known answers."""

import numpy as np
import pytest
from scipy import stats
from support import dense

import tagi_cy as tg

NORMAL = tg.Inputs([stats.norm()] * 2)


def network(*layers):
    """Fixed weights and biases, with ReLUs between them."""
    net = dense([np.shape(layers[0][0])[1], *(len(w) for w, _ in layers)])
    for layer, (weights, biases) in zip(net.layers[::2], layers, strict=True):
        layer.weight_mean, layer.bias_mean = weights, biases
        layer.weight_var = layer.bias_var = 0
    return net


ABSOLUTE = network(([[1, 0], [-1, 0]], 0), ([[1, 1]], 0))


def four_branch(x):
    along, across = (x[:, 0] + x[:, 1]) / 2**0.5, x[:, 0] - x[:, 1]
    return np.minimum(3 + 0.1 * across**2 - abs(along), 6 / 2**0.5 - abs(across))


@pytest.mark.parametrize("threshold", [0.5, 3, 4.9])
def test_exceedance_finds_both_tails(threshold):
    result, truth = tg.exceedance(ABSOLUTE, NORMAL, threshold), 2 * stats.norm.sf(threshold)
    assert result.probability == pytest.approx(truth, rel=0.08)
    assert abs(result.probability - truth) < 2 * result.error
    assert result.interval[0] < result.probability < result.interval[1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("steepness", [1, 5, 50])
def test_exceedance_finds_a_failure_that_comes_with_no_warning(steepness, seed):
    def margin(x):
        return np.maximum(x[:, 0] - 4.5, steepness * (x[:, 1] - 4.3))

    found = tg.exceedance(margin, tg.Inputs([stats.norm()] * 6), 0, seed=seed)
    truth = 1 - stats.norm.cdf(4.5) * stats.norm.cdf(4.3)
    assert abs(found.probability - truth) < 2 * found.error < 0.05 * truth


def across(x, count):
    """Independent standard normals that each take in all the inputs."""
    return x @ np.linalg.qr(np.random.default_rng(0).normal(size=(x.shape[1], count)))[0]


def cliffs(v):
    return np.maximum(v[:, 0] - 4.5, 50 * (v[:, 1:].max(axis=1) - 4.6))


def shell_and_cliff(x):
    radius = stats.chi2(x.shape[1] - 1).isf(stats.norm.sf(4.5))
    return np.maximum(np.sum(x[:, 1:] ** 2, axis=1) - radius, 500 * (x[:, 0] - 4.6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("margin", "width", "n_cliffs"),
    [
        (lambda x: cliffs(x[:, :2]), 70, 1),
        (lambda x: cliffs(x[:, :21]), 90, 20),
        (lambda x: cliffs(across(x, 2)), 150, 1),
        (lambda x: cliffs(across(x, 5)), 50, 4),
        (shell_and_cliff, 30, 1),
        (shell_and_cliff, 80, 1),
    ],
)
def test_exceedance_loses_no_cliff_among_many_inputs(margin, width, n_cliffs):
    found = tg.exceedance(margin, tg.Inputs([stats.norm()] * width), 0)
    truth = 1 - stats.norm.cdf(4.5) * stats.norm.cdf(4.6) ** n_cliffs
    assert abs(found.probability - truth) < 2 * found.error < 0.2 * truth


@pytest.mark.parametrize("distance", [4.3, pytest.param(6, marks=pytest.mark.slow)])
def test_exceedance_of_an_output_that_is_flat_until_it_fails(distance):
    found = tg.exceedance(lambda x: 1.0 * (x.sum(axis=1) > distance * 2**0.5), NORMAL, 0.5)
    assert found.probability == pytest.approx(stats.norm.sf(distance), rel=0.03)


def test_a_function_need_not_be_defined_far_from_the_failures():
    found = tg.exceedance(lambda x: x[:, 0] + 0 * np.sqrt(x[:, 1] + 5.5), NORMAL, 5.5)
    assert found.probability == pytest.approx(stats.norm.sf(5.5), rel=0.02)


@pytest.mark.parametrize("seed", [1, 2])
def test_scouts_at_undefined_points_do_not_end_the_search(seed):
    def margin(x):
        return np.maximum(x[:, 0] - 4.5, 50 * (x[:, 1] - 4.3)) + 0 * np.sqrt(x[:, 2] + 5.2)

    found = tg.exceedance(margin, tg.Inputs([stats.norm()] * 6), 0, seed=seed)
    truth = 1 - stats.norm.cdf(4.5) * stats.norm.cdf(4.3)
    assert found.probability == pytest.approx(truth, rel=0.05)


def test_exceedance_of_a_skewed_input_and_in_many_dimensions():
    skewed = stats.lognorm(1)
    result = tg.exceedance(network(([[1]], 0)), tg.Inputs([skewed]), skewed.isf(1e-6))
    assert result.probability == pytest.approx(1e-6, rel=0.1)
    total = network((np.ones((1, 64)) / 8, 0))
    result = tg.exceedance(total, tg.Inputs([stats.norm()] * 64), -4, below=True)
    assert result.probability == pytest.approx(stats.norm.sf(4), rel=0.1)
    bounded = tg.Inputs([stats.uniform()] * 2)
    assert [tg.exceedance(ABSOLUTE, bounded, t).probability for t in (2, -1)] == [0, 1]


def test_the_interval_holds_the_epistemic_uncertainty():
    net = network(([[1, 0]], 0))
    net.layers[0].bias_var = 0.2**2
    low, high = tg.exceedance(net, NORMAL, 3).interval
    biases = net.draws(range(80))([[0, 0]]).ravel()  # those that the study draws
    ends = np.quantile(biases, [0.975, 0.025], method="weibull")
    assert biases.std() == pytest.approx(0.2, rel=0.2)
    assert stats.norm.isf([high, low]) == pytest.approx(3 - ends, abs=0.03)


def test_minimize_and_suggestions_towards_the_minimum():
    inputs = tg.Inputs({"a": stats.uniform(-2, 4), "b": stats.uniform(0, 100)})
    x = inputs.sample(60)
    y = (x[:, 0] - 0.7) ** 2 * (1 + x[:, 1] / 200) + np.sin(x[:, 1] / 15)
    model = tg.Surrogate().fit(x, y)
    best = tg.minimize(model, inputs)
    assert best.x == pytest.approx([0.7, 22.5 * np.pi], rel=0.01)
    assert (best.value, best.converged) == (pytest.approx(-1, abs=1e-3), True)
    assert tg.minimize(model, inputs, maximize=True).x == pytest.approx([-2, 100])
    assert tg.suggest(model, inputs, 3, "minimum")[0] == pytest.approx(best.x, rel=0.1)


def test_suggestions_go_where_there_are_no_runs():
    inputs = tg.Inputs([stats.uniform(-1, 2)] * 2)
    x = inputs.sample(120)
    x = x[x[:, 0] < 0.2]
    points = tg.suggest(tg.Surrogate().fit(x, np.sin(4 * x[:, 0]) * np.cos(3 * x[:, 1])), inputs, 8)
    assert np.mean(points[:, 0] > 0.2) >= 0.75
    assert np.linalg.norm(points[:, None] - points, axis=2)[np.triu_indices(8, 1)].min() > 0.1


@pytest.mark.slow
def test_a_loop_on_four_branch_finds_its_failure_probability():
    x = NORMAL.sample(30)
    model = tg.Surrogate().fit(x, four_branch(x))
    for step in range(12):
        x = tg.suggest(model, NORMAL, 10, threshold=0, seed=step)
        model.update(x, four_branch(x))
    result = tg.exceedance(model, NORMAL, 0, below=True)
    assert result.probability == pytest.approx(4.46e-3, rel=0.1)


def test_series_and_parallel_systems():
    """The second mode's margin is nearly flat until it fails, so levels of both would lose it."""
    result = tg.exceedance(
        lambda x: np.column_stack([x[:, 0], np.exp(3 * x[:, 1])]), NORMAL, [4.2, np.exp(12)]
    )
    assert result.probability == pytest.approx(stats.norm.sf([4.2, 4]).sum(), rel=0.06)
    assert [*result.point, result.reliability_index] == pytest.approx([0, 4, 4], abs=1e-3)
    twins = tg.exceedance(lambda x: x[:, [0, 0]], NORMAL, [2, 2.5])
    assert twins.probability == pytest.approx(stats.norm.sf(2), rel=0.02)
    both = tg.exceedance(
        lambda x: {"a": x[:, 0], "b": 5 * x[:, 1]},
        NORMAL,
        {"a": 3, 1: -10},
        below=["b"],
        system="all",
    )
    assert both.probability == pytest.approx(stats.norm.sf([3, 2]).prod(), rel=0.1)
    assert (both.event, both.point) == ("a > 3 and b < -10", pytest.approx([3, -2], abs=1e-3))
