"""Points beyond the runs, where no held-out run has tested the variance."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import tagi_cy as tg
from tagi_cy.demo import borehole

WELL = tg.Inputs([stats.uniform(low, high - low) for low, high in borehole.RANGES.values()])


def saturating(x):
    return np.tanh(x[:, 0]) * (2 + x[:, 1])


@pytest.fixture(scope="module")
def model():
    x = np.random.default_rng(0).random((40, 2))
    return tg.Surrogate().fit(x, saturating(x))


@pytest.mark.parametrize(
    "n, seed", [(30, 0), *(pytest.param(n, 1, marks=pytest.mark.slow) for n in (30, 80, 150))]
)
def test_intervals_hold_far_beyond_a_close_fit(n, seed):
    x = WELL.sample(n, seed=seed)
    fitted, points = tg.Surrogate().fit(x, borehole.flow(x)), np.array(WELL.sample(200, seed=9))
    for radius in 0.2, 0.3, 0.5:  # the runs reach 0.15
        points[:, 0] = radius
        assert fitted.validate(points, borehole.flow(points)).coverage > 0.85


def test_the_variance_is_unchanged_among_the_runs_and_grows_steadily_beyond(model):
    x = np.column_stack([np.linspace(0.1, 4, 391), np.full(391, 0.5)])
    plain = replace(model._fitted, extent=None).moments(x)
    p = model.predict(x)
    ratio = p.epistemic_var / plain[1][:, 0]
    np.testing.assert_array_equal(p.mean, plain[0][:, 0])
    np.testing.assert_array_equal(ratio[x[:, 0] < 1], 1)
    assert np.all(ratio[x[:, 0] > 1.1] > 1) and np.all(np.diff(np.log(ratio)) < 0.2)
    assert np.all(abs(p.mean - saturating(x))[x[:, 0] > 1.5] < 2 * p.std[x[:, 0] > 1.5])


@pytest.mark.slow
def test_draws_and_their_slopes_widen_alike(model):
    x, step = np.array([[1.5, 0.5], [0.5, -0.8]]), np.array([1e-3, 0])
    draws = np.array(
        [model.draw(seed)(np.vstack([x, x + step, x - step])) for seed in range(600)]
    ).reshape(600, 3, 2)
    slopes = (draws[:, 1] - draws[:, 2]) / 2e-3
    np.testing.assert_allclose(draws[:, 0].var(axis=0), model.predict(x).epistemic_var, 0.25)
    np.testing.assert_allclose(slopes.var(axis=0), model.jacobian_var(x)[:, 0, 0], 0.25)


@pytest.mark.slow
def test_absorbed_runs_move_the_ends():
    x = np.random.default_rng(0).random((300, 2))
    fitted = tg.Surrogate(posterior="last_layer").fit(x[:290], x[:290] @ [1, 2], 0.01)
    x[290:, 0] += 1
    before = fitted._fitted
    assert before.extent.lost(x, before.encode(x)).max() > 0.3
    after = fitted.update(x[290:], x[290:] @ [1, 2], 0.01)._fitted
    assert after.extent.lost(x, after.encode(x)).max() < 1e-6


@pytest.mark.parametrize("value", [0, 0.1, -3e9])
def test_nothing_is_claimed_for_another_value_of_an_input_that_no_run_varied(value):
    x = np.column_stack([np.linspace(0, 1, 40), np.full(40, value)])
    fitted = tg.Surrogate(hidden=4, warp=False, members=1).fit(x, y := np.sin(2 * x[:, 0]))
    p = fitted.predict([[0.5, value], [0.5, np.float32(value)], [0.5, 1.01 * value + 1e-9]])
    np.testing.assert_allclose(p.mean, p.mean[0], 1e-12)
    assert p.std[1] == pytest.approx(p.std[0]) and p.std[0] < 0.05 * y.std() < y.std() < p.std[2]
