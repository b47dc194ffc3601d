"""A simulator that fails in a region: what models remember of it, and what the studies do."""

import pickle
import warnings

import numpy as np
import pytest
from scipy import stats
from support import dense

import tagi_cy as tg

SQUARE = tg.Inputs([stats.uniform()] * 2)
pytestmark = pytest.mark.filterwarnings("ignore:The simulator fails on")


def runaway(x):
    """It has no solution above a line, which cuts off 18% of the square."""
    room = 1.4 - x.sum(axis=1)
    return np.where(room > 0, x[:, 0] - np.sqrt(abs(room)), np.nan)


@pytest.fixture(scope="module")
def model():
    return tg.Surrogate().fit(x := SQUARE.sample(80), runaway(x), skip_failed=True)


@pytest.mark.slow
def test_results_are_for_where_it_works(model):
    y = runaway(SQUARE.sample(2**16, "sobol"))
    for each, within in (model, 0.04), (runaway, 0.003):
        with pytest.warns(tg.ReliabilityWarning, match="fails on about"):
            result = tg.propagate(each, SQUARE)
        assert result.failing == pytest.approx(0.18, abs=within)
        assert [result.mean, result.std] == pytest.approx([np.nanmean(y), np.nanstd(y)], abs=within)
        chance = tg.exceedance(each, SQUARE, 0).probability
        assert chance == pytest.approx(np.mean(y[~np.isnan(y)] > 0), abs=2 * within)
    assert runaway(tg.minimize(model, SQUARE, maximize=True).x[None])[0] > 0.6


def test_every_study_reports_the_share(model):
    with warnings.catch_warnings(action="ignore", category=tg.ReliabilityWarning):
        results = [
            tg.sobol(model, SQUARE, tolerance=0.02),
            tg.shapley(model, SQUARE, tolerance=0.05),
            tg.gradient(model, SQUARE),
            tg.infer_inputs(model, 0.2, SQUARE, 0.05),
        ]
    assert all(0.14 < result.failing < 0.22 and "fails on" in repr(result) for result in results)
    assert np.isnan(runaway(results[-1].samples)).mean() < 0.1


@pytest.mark.parametrize("goal", ["error", "maximum"])
@pytest.mark.slow
def test_suggestions_steer_clear(model, goal):
    model, failed = pickle.loads(pickle.dumps(model)), []
    for _ in range(4):
        model.update(x := tg.suggest(model, SQUARE, 5, goal), y := runaway(x), skip_failed=True)
        failed += np.isnan(y).tolist()
    assert np.mean(failed) <= 0.25


def test_a_first_failure_may_come_alone(tmp_path):
    model = tg.Surrogate().fit(x := SQUARE.sample(10) / 2, runaway(x))
    before = model.predict(x)
    assert model.attempts is None
    model.update([[0.9, 0.9]], [np.nan], skip_failed=True).save(tmp_path / "m")
    model = tg.load(tmp_path / "m")
    assert (model.n_skipped, len(model.attempts.x), len(model.cross_validation.mean)) == (1, 11, 11)
    assert model.attempts.x[model.attempts.failed].tolist() == [[0.9, 0.9]]
    np.testing.assert_array_equal(model.predict(x).std, before.std)
    assert model.update(x[:1] + 0.01, runaway(x[:1] + 0.01)).attempts.weight.sum() == 12


def test_failures_at_random_rule_nothing_out():
    x = SQUARE.sample(20_000)
    y = np.where(np.random.default_rng(0).random(len(x)) < 0.6, np.nan, x.sum(axis=1))
    net = dense([2, 1]).fit(x, y, epochs=2, skip_failed=True)
    assert len(net.attempts.x) <= 4096
    result = tg.propagate(net, SQUARE)
    assert result.failing == pytest.approx(0.6, abs=0.02)
    assert result.mean == pytest.approx(net.predict_mean(x).mean(), abs=1e-3)
    assert tg.minimize(net, SQUARE).x == pytest.approx([0, 0])


def test_a_function_that_goes_wrong_is_named():
    for function, message in [
        (lambda x: x[0], "a row for each row"),
        (lambda x: x[:, 0] * np.nan, "at all of"),
        (lambda x: np.where(x[:, 0] > 5, np.nan, x[:, 0]), r"NaN or infinity at \[5"),
    ]:
        with pytest.raises(ValueError, match=message):
            tg.exceedance(function, tg.Inputs([stats.norm()] * 2), 4.9)


@pytest.mark.filterwarnings("ignore:.* outside the training data")
def test_the_error_counts_a_border_that_the_runs_leave_open():
    """The model is exact, and no run lies between 0.5 and 0.9, where the border does."""
    line, errors = tg.Inputs([stats.uniform()]), []
    for x in np.r_[0:0.5:30j, 0.9:1:6j], np.linspace(0, 1, 400):
        net = dense([1, 1]).fit(x[:, None], np.where(x < 0.85, x, np.nan), 0.01, skip_failed=True)
        net.layers[0].weight_mean, net.layers[0].bias_mean = 1, 0
        result = tg.propagate(net, line)
        errors.append(result.error * np.sqrt(result.input_var.item()))
        assert abs(result.mean - 0.425) < errors[-1]
    assert errors[0] < 0.15
    assert errors[1] < 0.015


@pytest.mark.filterwarnings("ignore:.* outside the training data")
def test_a_probability_and_a_posterior_count_an_open_border():
    """All that pass the threshold lie where no run does, beyond the likeliest border."""
    x, line = np.r_[0:0.5:30j, 0.9:1:6j], tg.Inputs([stats.uniform()])
    net = dense([1, 1]).fit(x[:, None], np.where(x < 0.8, x, np.nan), 0.01, skip_failed=True)
    first = net.layers[0]
    first.weight_mean, first.bias_mean, first.weight_var, first.bias_var = 1, 0, 0, 0
    result = tg.exceedance(net, line, 0.75)
    assert result.probability == 0
    assert 0.05 / 0.8 < result.interval[1] < 0.2
    assert abs(tg.infer_inputs(net, 0.78, line, 0.005).mean.item() - 0.78) < 0.005


@pytest.mark.slow
def test_shapley_intervals_count_an_open_border():
    x = np.random.default_rng(0).random((400, 2))
    truth, widths = tg.shapley(lambda x: np.where(x[:, 0] < 0.8, x.sum(1), np.nan), SQUARE), []
    for rows in x[(x[:, 0] < 0.5) | (x[:, 0] > 0.9)][:40], x:
        y = np.where(rows[:, 0] < 0.8, rows.sum(axis=1), np.nan)
        net = dense([2, 1]).fit(rows, y, 0.01, skip_failed=True)
        first = net.layers[0]
        first.weight_mean, first.bias_mean, first.weight_var, first.bias_var = 1, 0, 0, 0
        low, high = tg.shapley(net, SQUARE).interval
        assert np.all((low < truth.effects) & (truth.effects < high))
        widths.append(np.max(high - low))
    assert widths[1] < widths[0] / 2


@pytest.mark.slow
def test_the_error_holds_the_truth_over_designs():
    truth, held = runaway(SQUARE.sample(2**16, "sobol")), []
    for seed in range(6):
        x = SQUARE.sample(30, "random", seed=seed)
        result = tg.propagate(tg.Surrogate().fit(x, runaway(x), skip_failed=True), SQUARE)
        std = np.sqrt(result.input_var)
        miss = max(abs(result.mean - np.nanmean(truth)), abs(std - np.nanstd(truth)))
        held.append(miss <= result.error * std)
    assert sum(held) >= 5
