import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import dense, toy_data

import tagi_cy as tg

X, Y = toy_data(300, noise=0.1)
NET = dense([3, 20, 2]).fit(X, Y, epochs=5)
INPUTS = tg.Inputs([stats.norm()] * 3)


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_prediction_has_separate_bands(ax):
    assert tg.plot.prediction(NET, 1, at=[0.5, 0, 0], limits=(-1, 1), output=1, ax=ax) is ax
    p = NET.predict(np.column_stack([np.full(200, 0.5), np.linspace(-1, 1, 200), np.zeros(200)]))
    np.testing.assert_allclose(ax.lines[0].get_ydata(), p.mean[:, 1])
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections]
    expected = [np.max(p.mean + 1.96 * np.sqrt(var), axis=0)[1] for var in (p.var, p.epistemic_var)]
    np.testing.assert_allclose(tops, expected)


def test_parity_pairs_observed_with_predicted(ax):
    points = tg.plot.parity(NET, X, Y, output=0, ax=ax).lines[0].get_xydata()
    np.testing.assert_allclose(points.T, [Y[:, 0], NET.predict(X).mean[:, 0]])


def test_calibration_counts_the_runs_inside(ax):
    levels, covered = tg.plot.calibration(NET, X, Y, output=1, ax=ax).lines[0].get_data()
    low, high = NET.predict(X).interval(levels[79])
    assert covered[79] == np.mean((low <= Y) & (high >= Y), axis=0)[1]


def test_a_distribution_marks_its_quantiles(ax):
    result = tg.propagate(NET, INPUTS)
    marks = [line.get_xdata()[0] for line in tg.plot.distribution(result, output=1, ax=ax).lines]
    np.testing.assert_allclose(marks, [result.mean[1], *result.quantile([0.025, 0.975])[:, 1]])


def test_sobol_bars_are_sorted(ax):
    indices = tg.sobol(NET, INPUTS, tolerance=0.01)
    widths = [bar.get_width() for bar in tg.plot.sobol(indices, output=0, ax=ax).patches]
    np.testing.assert_allclose(widths[3:], np.sort(indices.total[0])[::-1])
    assert ax.get_yticklabels()[0].get_text() == f"x{indices.total[0].argmax()}"


def test_history_makes_its_own_figure(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    np.testing.assert_array_equal(tg.plot.history(NET).lines[1].get_ydata(), NET.history[:, 1])


def test_what_is_left_open_is_asked_for(ax):
    with pytest.raises(ValueError, match="output must be one of"):
        tg.plot.parity(NET, X, Y, ax=ax)
    with pytest.raises(ValueError, match="pass limits and at"):
        tg.plot.prediction(dense([1, 1]), ax=ax)
    with pytest.raises(ValueError, match="has been fitted"):
        tg.plot.history(dense([1, 1]), ax=ax)


def test_the_gains_are_the_papers(ax):
    linear, mixture, exact = (line.get_xydata().T for line in tg.plot.gains(ax=ax).lines)
    a = exact[0]
    omega, kappa = stats.norm.cdf(a), stats.truncnorm(-a, np.inf).var()
    expected = [a > 0, np.sqrt(omega * kappa), omega]
    np.testing.assert_allclose([linear[1], mixture[1], exact[1]], expected, atol=1e-9)


def test_a_correlation_matrix_leaves_out_units_that_do_not_vary(ax):
    options = {"rule": "linear", "layers": True, "parameter_uncertainty": False}
    hidden = NET.propagate(X[:2], std=0.3, **options).layers[1]
    shown, varies = tg.plot.correlation(hidden, point=1, ax=ax).images[0], hidden.var[1] > 0
    np.testing.assert_array_equal(shown.get_array().mask, ~np.outer(varies, varies))
    np.testing.assert_allclose(shown.get_array().diagonal()[varies], 1)


def test_errors_are_drawn_by_depth_and_by_input_std(ax):
    found = tg.compare_rules(NET, X[0], std=0.5, samples=256)
    lines = tg.plot.error_by_depth(found, error="mean", ax=ax).lines
    np.testing.assert_allclose([line.get_ydata() for line in lines], 100 * found.mean)
    other = tg.plot.error_by_input_std(NET, X[0], [0.1, 0.5], samples=256, ax=Figure().subplots())
    np.testing.assert_allclose(
        [line.get_ydata()[1] for line in other.lines], 100 * found.std[:, -1]
    )
