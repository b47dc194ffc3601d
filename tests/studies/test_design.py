"""Constrained, robust and multi-objective design, and the runs that lead there."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.optimize import LinearConstraint
from scipy.spatial.distance import cdist, pdist

import tagi_cy as tg

SQUARE = tg.Inputs([stats.uniform()] * 2)
METALS = {"steel": (7.8, 250), "aluminium": (2.7, 100), "titanium": (4.4, 150)}
BAR = tg.Inputs(
    {"area": stats.uniform(1, 9), "metal": tg.Categorical(METALS), "n": stats.randint(1, 7)}
)


def bar(x):
    """Mass, and stress over strength, of n parallel bars with joints of their own."""
    density, strength = np.transpose([METALS[name] for name in x[:, 1]])
    area, n = np.array(x[:, [0, 2]], float).T
    return {"mass": n * (density * area + 2), "use": 2500 / (n * area * strength)}


def test_limits_with_integers_and_categories():
    best = tg.minimize(bar, BAR, output="mass", constraints={"use": (None, 1)})
    assert best.x.tolist() == [pytest.approx(25 / 3), "aluminium", 3]
    assert (best.value, best.feasible) == (pytest.approx(73.5), True)
    assert 0.999999 < best.outputs["use"] <= 1
    with pytest.warns(tg.ReliabilityWarning, match="breaks them least"):
        best = tg.minimize(bar, BAR, output="mass", constraints={"use": (None, 0.1)})
    assert (best.x.tolist(), best.feasible) == ([10, "steel", 6], False)


@pytest.mark.slow
def test_a_surrogates_design_is_feasible_on_the_simulator():
    x = BAR.sample(150)
    model = tg.Surrogate().fit(x, np.column_stack(list(bar(x).values())))
    true = bar(tg.minimize(model, BAR, output=0, constraints={1: (None, 1)}).x[None])
    assert true["use"][0] <= 1
    assert true["mass"][0] == pytest.approx(73.5, rel=0.02)


def test_equations_on_inputs_and_on_outputs():
    rows = LinearConstraint([[1, 1, 0, 0], [0, 0, 1, 1], [2, 2, 0, 0]], [1, 40, 2], [1, 40, 2])
    inputs = tg.Inputs([stats.uniform()] * 2 + [stats.randint(0, 41)] * 2, constraints=rows)
    best = tg.minimize(lambda x: np.sum((x - [1, 0.4, 0, 0]) ** 2 * [1, 1, 1, 3], 1), inputs)
    assert best.x == pytest.approx([0.8, 0.2, 30, 10], abs=1e-4)
    circle = lambda x: np.column_stack([x.sum(1), np.sum(x**2, 1)])  # noqa: E731
    best = tg.minimize(circle, SQUARE, output=0, maximize=True, constraints={1: (0.5, 0.5)})
    assert best.x == pytest.approx([0.5, 0.5], abs=1e-4)


@pytest.mark.parametrize("reliability", [0.9, 0.999, 1 - 1e-7])
def test_a_reliable_design(reliability):
    design = tg.Inputs({"a": stats.uniform(1, 4), "b": stats.uniform(1, 4)})
    scatter = tg.Inputs({"load": stats.norm(3, 0.3), "a": stats.norm(0, 0.1)})
    best = tg.minimize(
        lambda x: {"cost": x[:, 0] ** 2 + x[:, 1] ** 2, "lack": x[:, 2] - x[:, 0] - x[:, 1]},
        design,
        output="cost",
        uncertain=scatter,
        constraints={"lack": (None, 0)},
        reliability=reliability,
    )
    side = (3 + stats.norm.ppf(reliability) * 0.1**0.5) / 2
    assert (best.names, best.x) == (("a", "b"), pytest.approx([side, side], abs=0.004))
    assert best.value == pytest.approx(2 * side**2 + 0.01, rel=3e-3)
    assert 0.9 < (1 - best.reliability) / (1 - reliability) <= 1


def test_a_reliability_is_of_all_the_limits_together():
    best = tg.minimize(
        lambda x: np.column_stack([x.sum(1), x]),
        tg.Inputs([stats.uniform(0, 10)] * 2),
        output=0,
        uncertain=tg.Inputs([stats.norm()] * 2),
        constraints={1: (0, None), 2: (0, None)},
        reliability=0.99,
    )
    assert best.x == pytest.approx([stats.norm.ppf(0.99**0.5)] * 2, abs=0.03)


@pytest.mark.parametrize("quantile", [None, 0.95])
def test_scatter_prefers_the_broad_optimum(quantile):
    def wells(x):
        return -np.exp(-((x[:, 0] - 1) ** 2) / 0.005) - 0.7 * np.exp(-((x[:, 0] - 3) ** 2))

    design, scatter = tg.Inputs([stats.uniform(0, 4)]), tg.Inputs([stats.norm(0, 0.2)])
    assert tg.minimize(wells, design).x == pytest.approx([1], abs=0.01)
    best = tg.minimize(wells, design, uncertain=scatter, quantile=quantile)
    value = -0.7 * np.exp(-((1.96 * 0.2) ** 2)) if quantile else -0.7 / 1.08**0.5
    assert [*best.x, best.value] == pytest.approx([3, value], abs=0.01)
    top = tg.minimize(
        lambda x: -wells(x), design, maximize=True, uncertain=scatter, quantile=quantile and 0.05
    )
    assert top.value == pytest.approx(-value, abs=0.01)


def arc(x):
    """Its front is the quarter of the unit circle, which no weighted sum reaches."""
    radius, angle = 1 + (x[:, 1] - 0.4) ** 2, np.pi / 2 * x[:, 0]
    return np.column_stack([radius * np.cos(angle), -radius * np.sin(angle)])


def test_a_front_that_is_not_convex():
    front = tg.pareto(arc, SQUARE, {0: "min", 1: "max"}, n=20)
    np.testing.assert_allclose(np.linalg.norm(front.values, axis=1), 1, atol=1e-6)
    assert len(front.x) >= 19
    assert 0 < np.diff(front.values[:, 0]).min() < np.diff(front.values[:, 0]).max() < 0.12
    cut = tg.pareto(arc, SQUARE, {0: "min", 1: "max"}, constraints={0: (None, 0.5)}, n=6)
    assert cut.values[-1, 0] == pytest.approx(0.5, abs=1e-4)
    ax = tg.plot.pareto(front, ax=Figure().subplots())
    np.testing.assert_array_equal(ax.collections[-1].get_offsets(), front.values)


def test_fronts_of_three_objectives_and_of_categories():
    corners = np.array([[0.1, 0.1], [0.9, 0.1], [0.1, 0.9]])
    goals = dict.fromkeys(range(3), "min")
    x = tg.pareto(lambda x: cdist(x, corners) ** 2, SQUARE, goals, n=25).x
    assert len(x) > 20
    assert np.all((x.min(axis=1) > 0.099) & (x.sum(axis=1) < 1.001))
    front = tg.pareto(bar, BAR, {"mass": "min", "use": "min"}, n=12)
    others = np.column_stack(list(bar(BAR.sample(5000)).values()))
    assert not np.all(others[:, None] < 0.999 * front.values, axis=2).any()


@pytest.mark.slow
def test_a_search_never_repeats_a_run():
    def f(x):
        return -((x[:, 0] - 1.5) ** 2) - x[:, 1]

    model = tg.Surrogate().fit(x := SQUARE.sample(6), f(x))
    for _ in range(8):
        x = np.vstack([x, new := tg.suggest(model, SQUARE, goal="maximum")])
        model.update(new, f(new))
    assert pdist(x).min() > 1e-6
    assert f(x).max() == pytest.approx(-0.25)
    levels = tg.Inputs([stats.randint(0, 4)] * 2)
    every = np.argwhere(np.ones((4, 4)))[np.random.default_rng(0).permutation(16)] * 1.0
    model = tg.Surrogate().fit(every[:10], f(every[:10]))
    for goal in "error", "minimum":
        new = tg.suggest(model, levels, 4, goal, pending=every[10:12])
        assert sorted(new.tolist()) == sorted(every[12:].tolist())
    with pytest.raises(ValueError, match="only 6 likely combinations that have not been run"):
        tg.suggest(model, levels, 7)


def test_runs_keep_away_from_pending_ones():
    model = tg.Surrogate().fit(x := SQUARE.sample(12), np.sin(7 * x[:, 0]) * np.cos(5 * x[:, 1]))
    for goal in "error", "minimum":
        first = tg.suggest(model, SQUARE, 2, goal)
        assert cdist(tg.suggest(model, SQUARE, 2, goal, pending=first), first).min() > 0.02


@pytest.mark.slow
def test_loops_reach_a_constrained_optimum_and_a_front():
    def f(x):
        return np.column_stack([x.sum(1), np.sum((x - 0.8) ** 2, 1)])

    model = tg.Surrogate().fit(x := SQUARE.sample(8), f(x))
    for _ in range(10):
        new = tg.suggest(model, SQUARE, 1, "minimum", output=0, constraints={1: (None, 0.18)})
        x = np.vstack([x, new])
        model.update(new, f(new))
    assert f(x)[f(x)[:, 1] <= 0.18, 0].min() == pytest.approx(1, abs=2e-3)
    model = tg.Surrogate().fit(x := SQUARE.sample(10), arc(x))
    for _ in range(3):
        model.update(new := tg.suggest(model, SQUARE, 5, {0: "min", 1: "max"}), arc(new))
    assert np.median(abs(new[:, 1] - 0.4)) < 0.05
    assert np.ptp(new[:, 0]) > 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": {"use": 1}}, "must be a pair"),
        ({"constraints": {"use": (2, 1)}}, "No value of use"),
        ({"constraints": [LinearConstraint([1, 0, 0])]}, "belong in Inputs"),
        ({"reliability": 0.9}, "pass uncertain"),
        ({"confidence": 1}, "confidence"),
        ({"uncertain": tg.Inputs({"area": stats.uniform(4, 1)})}, "scatter about zero"),
        ({"uncertain": tg.Inputs({"area": stats.norm()}), "reliability": 0.9}, "together"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tg.minimize(bar, BAR, output="mass", **options)
