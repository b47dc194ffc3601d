"""Cheap and costly runs."""

import numpy as np
import pytest
from scipy import stats
from support import assert_close, everything

import tagi_cy as tg

INPUTS = tg.Inputs([stats.uniform()])
GRID = np.linspace(0.02, 0.98, 100)


def fine(x):
    return (6 * x - 2) ** 2 * np.sin(12 * x - 4)


def coarse(x):
    return 0.5 * fine(x) + 10 * x


def both(cheap, costly, low=coarse, high=fine):
    levels = np.repeat([0, 1], [len(cheap), len(costly)])
    x, y = np.append(cheap, costly), np.append(low(cheap), high(costly))
    return tg.Surrogate(iterations=12).fit(x, y, fidelity=levels)


@pytest.fixture(scope="module")
def model():
    return both(np.linspace(0, 1, 30), np.linspace(0.01, 0.99, 6))


def test_cheap_runs_give_the_shape_and_the_costly_level_is_scored(model):
    assert model.fidelities == (0, 1)
    scores, held = model.validate(GRID, fine(GRID)), model.cross_validation
    assert (scores.q2 > 0.995, scores.coverage > 0.9) == (True, True)
    assert (held.n_rows, np.flatnonzero(~np.isnan(held.mean)).tolist()) == (6, list(range(30, 36)))
    assert_close(model.predict(GRID, fidelity=0).mean, coarse(GRID), 0.01)
    mixed = model.validate([0.3, 0.4, 0.5], [0, *fine(np.array([0.4, 0.5]))], fidelity=[0, 1, 1])
    assert (mixed.n_rows, mixed.rmse < 0.3) == (2, True)


def test_derivatives_and_draws_pass_through_the_cheap_model(model):
    x = GRID[::10]
    slopes = (model.predict_mean(x + 1e-4) - model.predict_mean(x - 1e-4)) / 2e-4
    assert_close(model.jacobian(x)[:, 0, 0], slopes, 1e-3)
    draws = np.array([model.draw(seed)(np.append(x, x + 1e-3)) for seed in range(300)])
    np.testing.assert_allclose(draws[:, :10].var(axis=0), model.predict(x).epistemic_var, rtol=0.35)
    changes = (draws[:, 10:] - draws[:, :10]) / 1e-3
    np.testing.assert_allclose(changes.var(axis=0), model.jacobian_var(x)[:, 0, 0], rtol=0.5)


def test_a_relation_that_is_not_linear():
    def wave(x):
        return np.sin(8 * np.pi * x)

    def high(x):
        return (x - 1.5) * wave(x) ** 2

    model = both(np.linspace(0, 1, 60), INPUTS.sample(20)[:, 0], wave, high)
    assert model.validate(GRID, high(GRID)).q2 > 0.98


def test_useless_cheap_runs_leave_the_costly_model_as_it_is():
    costly, rng = INPUTS.sample(14)[:, 0], np.random.default_rng(0)
    alone = tg.Surrogate(iterations=12).fit(costly, fine(costly)).predict(GRID)
    for low in (lambda x: rng.normal(size=len(x))), (lambda x: np.sin(40 * x)):
        assert_close(both(np.linspace(0, 1, 40), costly, low).predict(GRID).mean, alone.mean, 0)


@pytest.mark.parametrize("seed", range(4))
def test_three_costly_runs_are_not_confidently_wrong(seed):
    cheap = np.random.default_rng(seed).random(30)
    assert both(cheap, cheap[:3]).validate(GRID, fine(GRID)).coverage >= 0.85


def test_three_levels_and_updates_at_each():
    x = np.concatenate([np.linspace(0, 1, n) for n in (30, 9, 5)])
    levels = np.repeat([-1, 2, 7], [30, 9, 5])
    y = np.select([levels == -1, levels == 2], [coarse(x), fine(x)], 2 * fine(x) + 1)
    model = tg.Surrogate(iterations=6).fit(x, y, fidelity=levels)
    model.update([0.37], coarse(np.array([0.37])), fidelity=-1)
    model.update([0.61], 2 * fine(np.array([0.61])) + 1, fidelity=[7])
    assert (model.fidelities, model.cross_validation.n_rows) == ((-1, 2, 7), 6)
    assert model.validate(GRID, 2 * fine(GRID) + 1).q2 > 0.99


@pytest.mark.slow
def test_the_costs_decide_the_level():
    model = both(np.linspace(0, 1, 12), np.linspace(0, 1, 6))
    x, levels = tg.suggest(model, INPUTS, 4, costs={0: 1e-4, 1: 1})
    assert (x.shape, levels.tolist()) == ((4, 1), [0] * 4)
    assert tg.suggest(model, INPUTS, 4, costs=[1, 1])[1].tolist() == [1] * 4
    assert tg.suggest(model, INPUTS, 2).shape == (2, 1)


def test_mistakes_are_named(model):
    x = np.linspace(0, 1, 6)
    for call, message in [
        (lambda: tg.Surrogate().fit(x, x, fidelity=[0] * 5 + [1]), "two runs of fidelity 1"),
        (lambda: tg.Surrogate().fit(x, x, fidelity=x), "whole numbers"),
        (lambda: tg.Surrogate().fit(x, x, fidelity=[0, 1]), r"shape \(6,\)"),
        (lambda: model.update(x, x), "Pass fidelity to update"),
        (lambda: model.predict(x, fidelity=2), r"one of \[0, 1\]"),
        (lambda: tg.suggest(model, INPUTS, costs={0: 1}), "each of the fidelities"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_a_field_with_categories_and_gradients_resumes_saves_and_updates(tmp_path):
    (x, y, more), (new, truth, _) = everything(), everything(60, 1)

    def job(**options):
        return tg.Surrogate(iterations=3, **options).fit(x, y, **more, checkpoint=tmp_path / "job")

    p = (model := job(n_threads=2)).predict(new)
    assert_close(p.mean[40:], truth[40:], 0.02)
    assert_close(model.predict_mean(new[:40], fidelity=0), truth[:40], 0.01)
    for again in (
        job(),
        tg.load(tmp_path / "job"),
        tg.Surrogate(iterations=3, n_threads=1).fit(x, y, **more),
    ):
        assert_close(again.predict(new).std, p.std, 0)
    assert model.update(new[-2:], truth[-2:], fidelity=1).cross_validation.n_rows == 10
