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
