"""Designs and data on which a surrogate could be confidently wrong."""

import copy
import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.stats import qmc
from support import assert_close, central_differences, runs

import tagi_cy as tg
from tagi_cy.cli import main
from tagi_cy.surrogate.cross_fit import stack_weights


def uniform(n, d, seed=0):
    return np.random.default_rng(seed).random((n, d))


def grid(levels, d):
    return np.array(list(itertools.product(np.linspace(0, 1, levels), repeat=d)))


def smooth(x):
    return np.exp(x[:, 0]) * np.sin(2 * x[:, 1] + 0.3) + x[:, 2] ** 2


def wavy(x):
    return np.sin(5 * x[:, 0]) * np.cos(4 * x[:, 1]) + x[:, 2]


def branin(x):
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def bumps(x):
    centres, widths = uniform(4, 6, 7), 3 + 12 * uniform(4, 6, 8)
    return np.exp(-np.sum(widths * (x[:, None] - centres) ** 2, axis=2) / 2) @ [1, -1.2, 3, 3.2]


def fit_and_test(x, function, **settings):
    model, points = tg.Surrogate(**settings).fit(x, function(x)), uniform(2000, x.shape[1], 99)
    return model, model.validate(points, function(points))


def refit_errors(x, y, group):
    errors = np.empty(len(y))
    for k in range(10):
        own = group % 10 == k
        errors[own] = tg.Surrogate().fit(x[~own], y[~own]).predict_mean(x[own]) - y[own]
    return errors


def at_levels(count):
    x = uniform(60, 3)
    x[:, 1] = np.floor(x[:, 1] * count) / (count - 1)
    return x


def morris():
    rng, points = np.random.default_rng(0), []
    for _ in range(10):
        points.append(point := rng.integers(4, size=3))
        points += [point := (point + 2 * move) % 4 for move in rng.permutation(np.eye(3))]
    return np.array(points) / 3


@pytest.mark.parametrize("seed", range(3))
def test_a_grid_of_three_levels_is_interpolated_and_not_oversold(seed):
    model, result = fit_and_test(grid(3, 3), smooth, seed=seed)
    assert model.cross_validation.q2 < result.q2 > 0.99
    assert "Whole levels were held out" in repr(model)


STRUCTURED = {
    "5 by 5": (grid(5, 2), branin),
    "7 by 7": (grid(7, 2), branin),
    "4 by 4 by 4": (grid(4, 3), wavy),
    "Morris": (morris(), wavy),
    **{f"{count} levels": (at_levels(count), smooth) for count in (2, 3, 4)},
}


@pytest.mark.parametrize("name", STRUCTURED)
@pytest.mark.slow
def test_intervals_and_scores_speak_for_the_points_between_levels(name):
    model, result = fit_and_test(*STRUCTURED[name])
    assert result.coverage >= 0.85
    if name == "2 levels":
        assert "No score can speak for points between the two levels of x1" in repr(model)
    else:
        assert model.cross_validation.q2 < result.q2 + 0.1


def test_intervals_stay_sharp_at_the_levels_themselves():
    model, x = tg.Surrogate().fit(at_levels(2), smooth(at_levels(2))), uniform(500, 3, 1)
    x[:, 1] = x[:, 1].round()
    assert np.median(model.predict(x).std) < 0.01


def test_a_one_at_a_time_study_leaves_room_for_interactions():
    x = 1 + np.vstack([np.zeros(4), np.kron(np.eye(4), np.r_[-4:0, 1:5][:, None] / 5)])
    model, inputs = tg.Surrogate().fit(x, x.prod(axis=1)), tg.Inputs([stats.uniform(0.2, 1.6)] * 4)
    points = inputs.sample(2000)
    assert model.validate(points, points.prod(axis=1)).coverage >= 0.85
    low, high = tg.sobol(model, inputs).total_interval
    assert np.all((low < 0.326) & (high > 0.326))


@pytest.mark.parametrize("posterior", ["full", "last_layer", "diagonal"])
def test_a_runs_own_output_does_not_move_its_prediction(posterior):
    x, y = runs(48, noise=0.3)
    moved = np.where(np.arange(48) == 5, y + 30, y)
    first, second = (tg.Surrogate(posterior).fit(x, v).cross_validation for v in (y, moved))
    assert abs(second.mean[5] - first.mean[5]) < 3
    assert np.sqrt(np.mean((first.mean - y) ** 2)) == pytest.approx(first.rmse)
    assert np.mean(abs(first.mean - y) <= 1.959964 * first.std) == first.coverage


@pytest.mark.slow
def test_pure_noise_is_not_explained():
    noise = np.random.default_rng(0).normal(size=(20, 12))
    q2 = [tg.Surrogate().fit(uniform(12, 8, k), noise[k]).cross_validation.q2 for k in range(20)]
    assert np.median(q2) < 0
    assert max(q2) < 0.8


@pytest.mark.slow
def test_copies_share_a_fold_and_the_claim_is_that_of_refits():
    x = np.tile(uniform(20, 3), (2, 1))
    held = tg.Surrogate().fit(x, wavy(x)).cross_validation
    assert_close(held.mean[:20], held.mean[20:], 1e-9)
    real = np.sqrt(np.mean(refit_errors(x, wavy(x), np.arange(40) % 20) ** 2))
    assert 0.6 < held.rmse / real < 1.6


@pytest.mark.parametrize("cases", [8, 40])
@pytest.mark.slow
def test_sweeps_are_scored_on_new_cases(cases):
    x = np.column_stack([np.repeat(uniform(cases, 2), 6, 0), np.tile(np.linspace(0, 1, 6), cases)])
    model, result = fit_and_test(x, wavy, iterations=36)
    assert model.cross_validation.rmse > result.rmse / 2
    assert result.coverage >= 0.85


@pytest.mark.slow
def test_few_runs_of_many_inputs_are_not_oversold():
    slopes = np.random.default_rng(5).normal(size=40) / np.arange(1, 41) ** 0.5
    model, result = fit_and_test(
        uniform(100, 40), lambda x: np.sin((x - 0.5) @ slopes) + np.sin(9 * x).mean(axis=1)
    )
    assert result.coverage >= 0.9
    assert model.cross_validation.q2 < result.q2 + 0.1


@pytest.mark.slow
def test_small_designs_hold_on_their_worst_and_beat_the_mean():
    results = [
        fit_and_test(qmc.LatinHypercube(d, seed=seed).random(per_input * d), function)[1]
        for function, d, per_input in (
            (smooth, 3, 5),
            (wavy, 3, 10),
            (branin, 2, 10),
            (bumps, 6, 10),
        )
        for seed in range(5)
    ]
    covered = np.array([result.coverage for result in results])
    assert covered.min() >= 0.6
    assert np.mean(covered >= 0.85) >= 0.9
    assert covered.mean() >= 0.93
    assert min(result.q2 for result in results) > 0


@pytest.mark.slow
def test_a_bowl_in_twenty_inputs():
    assert fit_and_test(uniform(300, 20), lambda x: np.sum((x - 0.5) ** 2, axis=1))[1].q2 > 0.999


@pytest.mark.slow
def test_a_member_that_runs_away_loses_its_say():
    x, y = runs(200)
    model, points = tg.Surrogate(iterations=48).fit(x, y), runs(500, 1)[0]
    before = model.predict_mean(points)
    network = next(s.member for s in model._fitted.committee.seats if s.member.name == "network")
    object.__setattr__(network, "shift", 1e6)
    assert np.sqrt(np.mean((model.predict_mean(points) - before) ** 2)) < 0.1 * y.std()


def test_weights_go_by_precision_on_few_rows_and_cancel_errors_on_many():
    noise = np.random.default_rng(0).normal(size=(2, 100_000))
    errors = np.array([noise[0], -2 * noise[0] + 0.01 * noise[1]])
    assert_close(stack_weights(errors, np.array([1, 4])), [2 / 3, 1 / 3], 0.01)
    assert_close(stack_weights(np.array([[1.0], [-2]]), np.array([1, 4])), [0.8, 0.2], 0.01)


def test_an_input_over_decades_gets_its_logarithm():
    x = 10 ** (uniform(2060, 3) * [8, 2, 0.3] - [22, 3, 0])
    y = np.log10(x[:, 0]) + 2 * np.log10(x[:, 1]) + x[:, 2]
    model = tg.Surrogate().fit(x[:60], y[:60])
    assert abs(model.predict_mean(x) - y).max() < 1e-3
    assert_close(model.jacobian(x[:5])[:, 0, 0] * x[:5, 0], np.full(5, 1 / np.log(10)), 1e-3)
    assert np.isfinite(model.predict([0, -1e-9, 1]).std).all()


def rate(x):
    return np.exp(12 * x[:, 0] - 6 * x[:, 1] + np.sin(3 * x[:, 2]))


@functools.cache
def decades(sign=1):
    x = uniform(80, 3)
    return tg.Surrogate().fit(
        x, sign * rate(x) * np.exp(np.random.default_rng(1).normal(0, 0.1, 80))
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_an_output_over_decades_keeps_its_sign_in_intervals_and_draws(sign):
    model, x = decades(sign), uniform(2000, 3, 1)
    p, y = model.predict(x), sign * rate(x) * np.exp(np.random.default_rng(2).normal(0, 0.1, 2000))
    low, high = p.interval()
    assert np.all(sign * np.array([p.mean, low, high, model.draw(0)(x)]) > 0)
    assert 0.88 < np.mean((low <= y) & (y <= high)) == model.validate(x, y).coverage < 0.99
    assert np.median(abs(np.log(sign * p.mean / rate(x)))) < 0.05
    assert_close(model.jacobian(x[:3])[:, 0], central_differences(model, x[:3], [1e-5] * 3), 1e-6)


@pytest.mark.slow
def test_studies_and_scores_follow_the_logarithm():
    model, inputs, x = decades(), tg.Inputs([stats.uniform()] * 3), uniform(200_000, 3, 1)
    assert tg.propagate(model, inputs).quantile([0.05]) == pytest.approx(
        np.quantile(rate(x), 0.05), rel=0.1
    )
    assert tg.exceedance(model, inputs, 0.05, below=True).probability == pytest.approx(
        np.mean(rate(x) < 0.05), rel=0.1
    )
    assert tg.exceedance(model, inputs, 0, below=True).interval == (0, 0)
    p, y = model.predict(x[:50]), rate(x[:50])
    densities = stats.lognorm(np.log(p.at_score(1) / p.mean), scale=p.mean).logpdf(y)
    assert model.validate(x[:50], y).log_likelihood == pytest.approx(densities.mean())
    points = x[0] + np.vstack([np.zeros(3), 1e-5 * np.eye(3)])
    draws = np.array([model.draw(seed)(points) for seed in range(1000)])
    assert draws[:, 0].var() == pytest.approx(p.epistemic_var[0], rel=0.15)
    slopes = (draws[:, 1:] - draws[:, :1]) / 1e-5
    np.testing.assert_allclose(slopes.var(axis=0), model.jacobian_var(x[0])[0, 0], rtol=0.2)


@pytest.mark.parametrize("shape", [lambda u: u, lambda u: np.exp(4 * u)], ids=["straight", "steep"])
@pytest.mark.slow
def test_a_margin_that_is_positive_in_every_run_may_still_fail(shape):
    x = uniform(60, 2)
    load = shape(x.sum(axis=1))
    margin, weakest = load - load.min() + 1e-3, [0, 0]
    assert tg.Surrogate().fit(x, margin).predict_mean(weakest) < 0
    assert tg.Surrogate(output_bounds=(0, None)).fit(x, margin).predict(weakest).interval()[0] >= 0


@pytest.mark.slow
def test_bounds_hold_by_name_whether_or_not_runs_touch_them(tmp_path):
    x, points = uniform(60, 2), 3 * uniform(500, 2, 1) - 1
    t = 30 * (x[:, 0] - x[:, 1] ** 2)
    y = pd.DataFrame({"free": t, "share": 1 / (1 + np.exp(-t)), "cut": t.clip(0, 9)})
    tg.Surrogate(output_bounds={"share": (0, 1), 2: (0, 9)}, iterations=30).fit(x, y).save(
        tmp_path / "m"
    )
    model = tg.load(tmp_path / "m")
    p = model.predict(points)
    values = np.array([p.mean, *p.interval(0.999), model.draw(0)(points)])
    assert values[..., 0].min() < 0 <= values[..., 1:].min()
    assert np.all(values[..., 1:] <= [1, 9])
    assert model.cross_validation.q2[1] > 0.999


BAD_RUNS = {
    "a mark of failure": (30, [3], lambda y: -9999),
    "the same mark thrice": (60, [3, 17, 40], lambda y: -9999),
    "a huge one": (30, [29], lambda y: 1e30),
    "tripled": (80, [11], lambda y: 3 * y),
}


@pytest.mark.parametrize("name", BAD_RUNS)
@pytest.mark.parametrize("posterior", ["full", "last_layer"])
def test_bad_runs_are_named_and_leave_the_clean_fit(name, posterior):
    n, rows, spoil = BAD_RUNS[name]
    x, y = uniform(n, 3), 1 + smooth(uniform(n, 3))
    model, spoiled = tg.Surrogate(posterior, iterations=9), y.copy()
    clean = model.fit(np.delete(x, rows, 0), np.delete(y, rows)).predict_mean(x)
    spoiled[rows] = spoil(y[rows])
    held = model.fit(x, spoiled).cross_validation
    assert (held.outliers, held.n_rows) == (rows, n - len(rows))
    np.testing.assert_array_equal(model.predict_mean(x), clean)
    assert_close(held.mean[rows], clean[rows], 1e-9)
    assert f" {', '.join(map(str, rows))} (from 0)" in repr(model)


@pytest.mark.slow
def test_a_bad_run_keeps_its_row_number_past_skipped_ones_and_reaches_the_report(tmp_path, capsys):
    table = pd.DataFrame(uniform(30, 3), columns=list("abc")).assign(y=smooth(uniform(30, 3)))
    table.loc[1, "y"], table.loc[7, "y"] = np.nan, -9999
    table.to_csv(tmp_path / "runs.csv", index=False)
    files = [str(tmp_path / name) for name in ("runs.csv", "m.tagi", "report.html")]
    bounds = "--bounds", "y", "none", "5"
    assert main(["fit", files[0], "--target", "y", "--skip-failed", "-o", files[1], *bounds]) == 0
    printed = capsys.readouterr()
    assert "row 7 (from 0)" in printed.out
    assert "line 9" in printed.err
    assert np.isnan(tg.load(files[1]).cross_validation.mean).nonzero()[0].tolist() == [1]
    assert tg.load(files[1]).predict_mean([4, 0.5, 4]) <= 5
    assert main(["report", files[1], "-o", files[2]]) == 0
    assert "row 7 (from 0)" in (tmp_path / "report.html").read_text()


FEATURES = {
    "peak": lambda x: x[:, 0] + 3 * np.exp(-np.sum((x - [0.4, 0.6]) ** 2, axis=1) / 0.005),
    "jump": lambda x: x[:, 0] * x[:, 1] + 2 * (x.sum(axis=1) > 1.7),
    "one run that dwarfs the rest": lambda x: np.exp(-60 * x @ [1, 0.5]) * np.sin(9 * x[:, 1]),
}


@pytest.mark.parametrize("name", FEATURES)
def test_true_features_are_not_thrown_away(name):
    for seed in range(6):
        x = qmc.LatinHypercube(2, seed=seed).random(80)
        model = tg.Surrogate("diagonal", iterations=1).fit(x, FEATURES[name](x))
        assert model.cross_validation.outliers == []


@pytest.mark.slow
def test_an_update_in_a_new_region_is_a_refit():
    x = uniform(64, 2) * [0.4, 1]
    x[60:, 0] += 0.6
    updated = tg.Surrogate().fit(x[:60], branin(x[:60])).update(x[60:], branin(x[60:]))
    refitted = tg.Surrogate().fit(x, branin(x))
    np.testing.assert_array_equal(updated.predict(x).std, refitted.predict(x).std)
    assert updated.cross_validation == refitted.cross_validation


@pytest.mark.slow
def test_an_expected_update_is_absorbed_and_extends_the_cross_validation():
    (x, y), test = runs(106, noise=0.1), runs(2000, 1, noise=0.1)
    old = tg.Surrogate().fit(x[:100], y[:100])
    model = copy.deepcopy(old).update(x[100:], y[100:])
    held = model.cross_validation
    assert_close(held.mean, np.append(old.cross_validation.mean, old.predict_mean(x[100:])), 1e-9)
    assert held.q2 == pytest.approx(1 - np.mean((held.mean - y) ** 2) / y.var())
    assert model.validate(*test).rmse < 1.5 * tg.Surrogate().fit(x, y).validate(*test).rmse
    assert model.update(x[:1] * 1.01, [-9999]).cross_validation.outliers == [106]


@pytest.mark.slow
def test_an_update_beyond_the_range_is_a_refit_even_if_it_was_well_predicted():
    x = np.vstack([uniform(40, 2), [1.2, 0.5]])
    y = x.sum(axis=1) + 0.1 * np.sin(1e4 * x[:, 1])
    updated = tg.Surrogate().fit(x[:40], y[:40]).update(x[40:], y[40:])
    assert updated.cross_validation == tg.Surrogate().fit(x, y).cross_validation


@pytest.mark.slow
def test_an_update_that_a_logarithm_cannot_hold_fits_again():
    model = copy.deepcopy(decades()).update([0.01, 0.99, 0.5], [0.0])
    assert model.cross_validation.mean.shape == (81,)


def test_a_model_that_keeps_no_runs_says_when_it_needs_a_refit():
    model = tg.Surrogate("last_layer", iterations=20).fit(*runs(100))
    assert model._fitted.runs is None
    with pytest.warns(tg.ReliabilityWarning, match="keeps no runs"):
        model.update(runs(9, 1)[0], runs(9, 1)[1] + 500)


@pytest.mark.parametrize("limit", ["rows", "inputs"])
@pytest.mark.slow
def test_one_more_row_or_input_is_no_cliff(limit, monkeypatch):
    monkeypatch.setattr("tagi_cy.surrogate.network.MOST_ROWS", 200)
    for module in "network_training", "process_training", "recipe":
        monkeypatch.setattr(f"tagi_cy.surrogate.{module}.MOST_INPUTS", 6)
    errors = []
    for more in 0, 1:
        x = uniform(201, 7)[: 200 + more * (limit == "rows"), : 6 + more * (limit == "inputs")]
        model = tg.Surrogate(iterations=48).fit(x, smooth(x) + 0.01 * np.sin(1e4 * x[:, 0]))
        points = uniform(1000, 7, 1)[:, : x.shape[1]]
        errors.append(model.validate(points, smooth(points)).rmse)
    model.update(x[:3] + 0.01, smooth(x[:3] + 0.01))
    assert model.validate(points, smooth(points)).rmse < 1.5 * errors[1]
    assert errors[1] < 1.5 * errors[0] < 0.01


@pytest.mark.slow
def test_a_member_that_fits_as_many_runs_as_inputs_by_chance_does_not_take_over():
    """The best predictor's squared error is `std`². A constant adds 0.4 of that."""
    added = []
    for seed in 100, 101, 102:
        problem = tg.testbed.Problem(60, 1, 0.01, seed=seed)
        mean = tg.Surrogate().fit(problem.x, problem.y, 0.01).predict_mean(problem.test_x)
        added.append(np.mean((mean - problem.mean) ** 2) / np.mean(problem.std**2))
    assert np.mean(added) < 1.4
