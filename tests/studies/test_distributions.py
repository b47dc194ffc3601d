"""Inputs that are discrete, measured, dependent or constrained."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import LinearConstraint
from support import dense, toy_data

import tagi_cy as tg


def blend(count):
    return tg.Inputs([stats.uniform()] * count, constraints=[LinearConstraint([1] * count, 1, 1)])


@pytest.mark.parametrize("count", [2, 4, 15])
def test_uniform_fractions_are_uniform_over_the_blends(count):
    x = blend(count).sample(3000, "random")
    np.testing.assert_allclose(x.sum(axis=1), 1, atol=1e-12)
    for column in x.T[[0, -1]]:
        assert stats.kstest(column, stats.beta(1, count - 1).cdf).pvalue > 1e-3
    result = tg.propagate(lambda x: x[:, 0], blend(count), tolerance=0.01)
    truth = stats.beta(1, count - 1)
    assert [result.mean, result.std] == pytest.approx([truth.mean(), truth.std()], rel=0.02)


def test_an_equation_conditions_correlated_gaussians():
    cov, row = np.array([[1, 0.6, 0.2], [0.6, 1, -0.3], [0.2, -0.3, 1]]), np.array([1, 2, 1])
    inputs = tg.Inputs([stats.norm()] * 3, cov, constraints=LinearConstraint(row, 9, 9))
    x, gain = inputs.sample(8000), cov @ row / (row @ cov @ row)
    np.testing.assert_allclose(x.mean(axis=0), 9 * gain, atol=0.02)
    np.testing.assert_allclose(np.cov(x.T), cov - np.outer(gain, row @ cov), atol=0.03)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_overlapping_constraints_agree_with_plain_rejection(seed):
    rng = np.random.default_rng(seed)
    marginals = [stats.randint(0, 5), stats.poisson(2), stats.lognorm(0.5), stats.norm(1, 2), 3.0]
    z, rows = tg.Inputs(marginals).sample(400_000, "random"), rng.normal(size=(2, 5))
    limits = np.quantile(z @ rows.T, 0.6, axis=0)
    constraints = [LinearConstraint([1, 1, 0, 0, 0], 4, 4), LinearConstraint(rows, ub=limits)]
    x = tg.Inputs(marginals, constraints=constraints).sample(8000)
    z = z[(z[:, 0] + z[:, 1] == 4) & np.all(z @ rows.T <= limits, axis=1)]
    assert np.all(abs(x.mean(axis=0) - z.mean(axis=0)) <= 0.06 * z.std(axis=0))
    np.testing.assert_allclose(x.std(axis=0), z.std(axis=0), rtol=0.05)


@pytest.mark.slow
def test_rare_events_under_a_constraint():
    result = tg.exceedance(lambda x: x[:, 1], blend(4), 0.99)
    assert result.probability == pytest.approx(0.01**3, rel=0.15)
    assert result.point.sum() == pytest.approx(1)


@pytest.mark.parametrize("name", ["uniform", "norm"])
def test_a_distributions_name_does_not_make_it_another(name):
    family = stats.rv_discrete(name=name, values=([1, 2.5, 10], [0.2, 0.3, 0.5]))
    inputs = tg.Inputs([family(loc=1)])
    assert set(inputs.sample(50)[:, 0]) == {2, 3.5, 11}
    assert tg.propagate(lambda x: x[:, 0], inputs).mean == pytest.approx(6.95, abs=0.01)
    assert tg.minimize(lambda x: (x[:, 0] - 5) ** 2, inputs).x == [3.5]


def test_measured_samples():
    samples = np.random.default_rng(0).lognormal(size=200)
    x = tg.Inputs([tg.Empirical(samples), tg.Empirical([3, 3, 8, 20])]).sample(2**14, "sobol")
    assert x[:, 0].mean() == pytest.approx(samples.mean(), rel=1e-3)
    assert samples.min() <= x[:, 0].min() < x[:, 0].max() <= samples.max()
    assert (set(x[:, 1]), np.mean(x[:, 1] == 3)) == ({3, 8, 20}, 0.5)


def test_a_table_gives_the_marginals_and_their_dependence():
    rng = np.random.default_rng(0)
    z = rng.multivariate_normal([0] * 4, 0.4 * np.eye(4) + 0.6, 4000)
    table = pd.DataFrame({"a": np.exp(z[:, 0]), "b": z[:, 1], "n": (z[:, 2] > 0.5) + 2, "c": 1.5})
    table["metal"] = np.array(["tin", "zinc", "iron"])[np.digitize(z[:, 3], [-0.5, 0.5])]
    inputs = tg.Inputs.from_samples(table)
    made = pd.DataFrame(inputs.sample(20_000), columns=inputs.names).infer_objects()
    for frame in table, made:
        frame["metal"] = frame.metal.map({"tin": 0, "zinc": 1, "iron": 2})
    np.testing.assert_allclose(made.mean(), table.mean(), atol=0.02)
    np.testing.assert_allclose(made.corr("spearman"), table.corr("spearman"), atol=0.04)
    assert set(made.n) == {2, 3}
    fractions = rng.dirichlet([2, 3, 4, 5], 500)
    x = tg.Inputs.from_samples(fractions.round(3)).sample(5000)
    np.testing.assert_allclose(x.sum(axis=1), 1, atol=1e-12)
    np.testing.assert_allclose([x.mean(0), x.std(0)], [fractions.mean(0), fractions.std(0)], 0.05)


def test_a_design_is_matched_to_the_models_columns_by_name():
    x, y = toy_data(50, n_outputs=1)
    net = dense([3, 8, 1]).fit(pd.DataFrame(x, columns=list("abc")), y.ravel(), epochs=2)
    design = tg.Inputs({"c": stats.norm(), "a": stats.uniform(), "b": 0.5}).sample(6)
    expected = net.predict_mean(np.asarray(design)[:, [1, 2, 0]])
    for same in design, design.copy(), copy.deepcopy(design), pickle.loads(pickle.dumps(design)):
        np.testing.assert_array_equal(net.predict_mean(same), expected)
    for rows in slice(2, 4), [1, 3], expected > np.median(expected), (slice(2), slice(None)), 3:
        first = rows[0] if isinstance(rows, tuple) else rows
        np.testing.assert_allclose(net.predict_mean(design[rows]), expected[first], 1e-12)
    np.testing.assert_array_equal(net.predict_mean(design[:, [1, 2, 0]]), expected)
    np.testing.assert_allclose([net.predict_mean(row[None])[0] for row in design], expected, 1e-12)
    assert type(design[:, 0]) is type(2 * design) is type(design.sum(axis=1)) is np.ndarray
    with pytest.raises(ValueError, match="lacks the column 'c'"):
        net.predict(tg.Inputs({"a": 0, "b": 0, "d": 0}).sample(2))


@pytest.mark.parametrize("digits", [3, 17])
@pytest.mark.slow
def test_studies_keep_to_the_plane_of_the_runs(digits, tmp_path):
    x = np.random.default_rng(0).dirichlet(np.ones(4), 80)
    model = tg.Surrogate().fit(x.round(digits), x @ [3, 5, 4, 6] - 8 * x[:, 0] * x[:, 2])
    model.save(tmp_path / "m")
    np.testing.assert_array_equal((model := tg.load(tmp_path / "m")).equations, [[1] * 5])
    box = tg.Inputs([stats.uniform()] * 4)
    with pytest.warns(tg.ReliabilityWarning, match=r"x0 \+ x1 \+ x2 \+ x3 = 1"):
        assert tg.minimize(model, box).value == pytest.approx(1.469, abs=0.03)
    default = tg.Inputs.from_model(model)
    np.testing.assert_allclose(tg.suggest(model, default, 4, "minimum").sum(axis=1), 1, 1e-8)
    with pytest.raises(ValueError, match="share a constraint"):
        tg.sobol(model, default)
    with pytest.raises(ValueError, match="= 1, which these inputs cannot meet"):
        tg.propagate(model, tg.Inputs([stats.uniform(0.3, 0.2)] * 4))


def test_only_real_equations_are_found_and_kept():
    rng = np.random.default_rng(0)
    for seed in range(50):
        x = np.random.default_rng(seed).lognormal(0, 1 + seed % 3, (8 + seed % 4, 4))
        x[0, :2] = 1e6
        assert len(dense([4, 1]).partial_fit(x / 1e6, x[:, 0] / 1e6).equations) == 0
    x = rng.uniform(size=(30, 5))
    x[:, 1], x[:, 4] = 2.5 * x[:, 0] - 1, 3 - x[:, 2] - x[:, 3]
    net = dense([5, 1]).partial_fit(x, x[:, 0])
    assert sorted(net.equations.tolist()) == [[0, 0, 1, 1, 1, 3], [1, -0.4, 0, 0, 0, 0.4]]
    x[:, 4] = 1
    assert net.partial_fit(x, x[:, 0]).equations.tolist() == [[1, -0.4, 0, 0, 0, 0.4]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tg.Inputs([np.ones(3)]), "Empirical"),
        (lambda: tg.Inputs([stats.gamma]), "valid parameters"),
        (lambda: tg.Empirical([1, np.nan]), "NaN at row 1"),
        (lambda: tg.Empirical(np.ones((3, 2))), r"shape \(n,\)"),
        (lambda: tg.Inputs([0, 1], constraints=[lambda x: x]), "LinearConstraint"),
        (lambda: tg.Inputs([0, 1], constraints=LinearConstraint([1], 0, 1)), "each of the 2"),
        (lambda: tg.Inputs([stats.uniform()], constraints=LinearConstraint([1], 2, 3)), "No inp"),
        (lambda: tg.Inputs.from_samples([[1, 2]]), "two rows"),
        (lambda: tg.sobol(lambda x: x[:, 0], tg.Inputs([0.0] * 10_601)), "10,600 inputs"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
