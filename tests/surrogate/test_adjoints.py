"""Training on gradients."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc
from support import assert_close

import tagi_cy as tg

UNITS, NAMES = np.array([1e-3, 1, 500]), ["gap", "angle", "load"]


def runs(n, seed=0):
    u = 2 * qmc.LatinHypercube(3, seed=seed).random(n) - 1
    a, b, c = u.T
    slopes = np.column_stack([2 * np.cos(2 * a + b), np.cos(2 * a + b) + c, b + 2 * c])
    return (
        pd.DataFrame(u * UNITS, columns=NAMES),
        50 * (np.sin(2 * a + b) + b * c + c**2),
        50 * slopes / UNITS,
    )


(X, Y, G), NEW = runs(12), runs(300, 1)[:2]


def scores(gradients, y=Y):
    return tg.Surrogate(iterations=24).fit(X, y, gradients=gradients).validate(*NEW)


@pytest.fixture(scope="module")
def alone():
    return scores(None).rmse


def test_gradients_make_few_runs_enough(alone):
    model = tg.Surrogate().fit(X, Y, gradients=G)
    assert model.validate(*NEW).rmse < alone / 5
    assert_close(model.jacobian(X)[:, 0] * UNITS, G * UNITS, 0.01)


@pytest.mark.slow
def test_intervals_hold_on_the_worst_designs():
    fits = (
        tg.Surrogate().fit(x, y, gradients=g) for x, y, g in (runs(12, s) for s in range(2, 22))
    )
    covered = np.array([model.validate(*NEW).coverage for model in fits])
    assert (covered.mean() > 0.92, np.mean(covered >= 0.85) >= 0.9, covered.min() > 0.6) == (
        True,
    ) * 3


def test_some_runs_and_inputs_may_have_none(alone):
    assert scores(np.where(np.arange(12)[:, None] < 8, G, np.nan)).rmse < alone / 2
    assert scores(pd.DataFrame(G, columns=NAMES)[["load", "gap"]]).rmse < alone / 2
    assert scores(np.nan * G).rmse == alone


def test_noise_in_the_gradients_is_not_taken_for_the_values(alone):
    noisy = G + np.random.default_rng(0).normal(0, 10, G.shape) / UNITS
    found = scores(noisy)
    assert (found.rmse < alone / 1.5, found.coverage > 0.85) == (True, True)


@pytest.mark.parametrize(
    ("factors", "fault"),
    [([1, -1, 1], "sign"), ([1e-3, 1, 1], "unit"), ([1, 57.3, 1], "unit"), ([-1, -1, -1], "sign")],
)
def test_a_wrong_sign_or_unit_is_named_and_does_no_harm(alone, factors, fault):
    with pytest.warns(tg.ReliabilityWarning) as caught:
        found = scores(G * factors)
    wrong = [name for name, factor in zip(NAMES, factors, strict=True) if factor != 1]
    assert [str(each.message).split()[3] for each in caught] == wrong
    assert all(f"their {fault} must" in str(each.message) for each in caught)
    assert found.rmse < 1.3 * alone


def test_logarithms_and_several_outputs():
    def simulate(n, seed):
        x = 10 ** np.random.default_rng(seed).uniform([-2, 0], [2, 0.5], (n, 2))
        y = np.column_stack([x[:, 0] ** 2 * x[:, 1], np.log(x[:, 0]) + np.sin(x[:, 1])])
        second = np.column_stack([1 / x[:, 0], np.cos(x[:, 1])])
        return x, y, np.stack([y[:, :1] * [2, 1] / x, second], axis=1)

    (x, y, g), (new, truth, _) = simulate(14, 0), simulate(100, 1)
    model = tg.Surrogate(iterations=6).fit(x[:12], y[:12], gradients=g[:12])
    mean = model.update(x[12:], y[12:]).predict_mean(new)
    assert np.median(abs(mean / truth - 1), axis=0).max() < 1e-3
    assert np.isnan(model._fitted.runs.gradients).mean() == 1 / 7


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"shape \(12, 1, 3\) or \(12, 3\), not \(3, 12\)"):
        scores(G.T)
    with pytest.raises(ValueError, match="infinite at row 0, for input 0"):
        scores(np.inf * abs(G))
    with pytest.raises(ValueError, match="gradients need"):
        tg.Surrogate("last_layer").fit(X, Y, gradients=G)


def test_a_misspelt_column_of_gradients_is_refused():
    x = pd.DataFrame(np.random.default_rng(0).random((6, 2)), columns=["span", "load"])
    with pytest.raises(ValueError, match="'laod', which is not an input"):
        tg.Surrogate().fit(
            x, x["span"], gradients=x[["load", "span"]].rename(columns={"load": "laod"})
        )
