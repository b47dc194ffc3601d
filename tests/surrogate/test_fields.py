"""Many outputs that follow from a few coordinates."""

import pickle
import tracemalloc

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import assert_close

import tagi_cy as tg
from tagi_cy.surrogate.white_noise import WhiteNoise

NODES = np.linspace(0, 1, 300)
INPUTS = tg.Inputs({"place": stats.uniform(0.3, 0.4), "height": stats.uniform(1, 1)})


def bump(x, nodes=NODES):
    return x[:, 1:] * np.exp(-(((nodes - x[:, :1]) / 0.3) ** 2)) - 0.5


X, NEW = INPUTS.sample(30), INPUTS.sample(200, seed=1)


def quick(x, y, *more, **options):
    return tg.Surrogate(iterations=6, **options).fit(x, y, *more)


def relative_error(model, truth, x=NEW):
    return np.sqrt(np.mean((model.predict_mean(x) - truth) ** 2, axis=0)) / truth.std(axis=0)


@pytest.fixture(scope="module")
def field():
    return quick(X, bump(X))


def test_a_short_basis_is_accurate_honest_and_small(field):
    scores, held = field.validate(NEW, bump(NEW)), field.cross_validation
    assert field._fitted.projection.rank < 20
    assert scores.q2.min() > 0.999
    assert 0.9 < scores.coverage.mean() <= 1
    assert 0.5 < held.rmse.mean() / scores.rmse.mean() < 6
    assert_close(np.sqrt(np.mean((held.mean - bump(X)) ** 2, axis=0)), held.rmse, 1e-6)
    assert len(pickle.dumps(field)) < 8e6
    assert "300 outputs" in repr(field)


@pytest.mark.parametrize("summary", [np.mean, np.max])
def test_a_sum_or_a_maximum_has_an_honest_interval(field, summary):
    x, truth = NEW[:60], summary(bump(NEW[:60]), axis=1)
    for fields in field.predict(x).sample(200), [field.draw(seed)(x) for seed in range(40)]:
        low, high = np.quantile(summary(fields, axis=2), [0.025, 0.975], axis=0)
        assert np.mean((low <= truth) & (truth <= high)) >= 0.85
        error = summary(field.predict_mean(x), axis=1) - truth
        assert np.mean(high - low) < 40 * np.sqrt(np.mean(error**2))


def test_draws_are_smooth_and_have_the_predicted_spread(field):
    p = field.predict(NEW[:20])
    moves = np.array([field.draw(seed)(NEW[:20]) - p.mean for seed in range(100)])
    assert np.mean(moves**2 / p.epistemic_var) == pytest.approx(1, abs=0.2)
    assert np.mean(np.diff(moves) ** 2) < 0.05 * np.mean(moves**2)


def test_the_covariance_is_its_factors_and_that_of_the_samples(field):
    p = field.predict(NEW[:1])
    assert p.cov_factor.shape[2] < 30
    assert_close(p.cov[0], p.cov_factor[0] @ p.cov_factor[0].T + np.diag(p.cov_diag[0]), 1e-12)
    assert_close(np.diag(p.cov[0]), p.var[0], 1e-9)
    assert_close(np.cov(p.sample(20_000)[:, 0].T), p.cov[0], 0.05)


def test_derivatives_are_those_of_the_mean(field):
    moves = 1e-4 * np.eye(2)
    slopes = [field.predict_mean(NEW[:4] + h) - field.predict_mean(NEW[:4] - h) for h in moves]
    assert_close(field.jacobian(NEW[:4]), np.stack(slopes, axis=2) / 2e-4, 1e-4)
    true = np.stack([bump(NEW[:40] + h) - bump(NEW[:40] - h) for h in moves], axis=2) / 2e-4
    found = tg.gradient(field, NEW[:40])
    assert np.mean(abs(found.mean - true) < 3 * found.std) > 0.85


@pytest.mark.slow
def test_studies_agree_with_the_simulator(field):
    sample = bump(INPUTS.sample(2**13, "sobol"))
    moments, indices = tg.propagate(field, INPUTS), tg.sobol(field, INPUTS, tolerance=0.01)
    assert_close(moments.mean, sample.mean(axis=0), 0.003)
    assert_close(moments.cov, np.cov(sample.T), 0.02)
    assert_close(moments.quantile(0.9), np.quantile(sample, 0.9, axis=0), 0.01)
    places = np.linspace(0.3, 0.7, 201)[1::2]
    by_place = bump(np.column_stack([places, np.full(100, 1.5)])).var(axis=0)
    assert_close(indices.first[:, 0], by_place / sample.var(axis=0), 0.02)
    assert indices.aggregated_first[0] == pytest.approx(
        by_place.sum() / sample.var(0).sum(), abs=0.01
    )
    assert "Over all 300 outputs" in repr(indices)
    chance = tg.exceedance(field, INPUTS, 1.0, output=150).probability
    assert chance == pytest.approx(np.mean(sample[:, 150] > 1), abs=0.01)
    assert_close(tg.minimize(field, INPUTS, output=150, maximize=True).x, [NODES[150], 2], 0.01)
    assert tg.suggest(field, INPUTS, 3).shape == (3, 2)
    found = tg.infer_inputs(field, bump(NEW[:1])[0], INPUTS, 0.001)
    assert np.all(abs(found.mean - NEW[0]) < 4 * found.std)
    curve = tg.plot.curve(field, NEW[0], bump(NEW[:1]), positions=NODES, ax=Figure().subplots())
    assert_close(curve.lines[1].get_ydata(), field.predict_mean(NEW[0])[0], 1e-12)
    along = tg.plot.sobol_along(indices, ax=Figure().subplots())
    assert_close(along.lines[1].get_ydata(), indices.total[:, indices.aggregated_total.argmax()], 0)


@pytest.mark.slow
def test_an_output_on_its_own_scale_and_course_is_not_drowned():
    def outputs(x):
        return np.column_stack([1e6 * bump(x, np.linspace(0, 1, 3000)), 1e-6 * np.sin(5 * x[:, 1])])

    assert relative_error(quick(X, outputs(X)), outputs(NEW))[[1500, -1]].max() < 0.03


@pytest.mark.slow
def test_white_noise_is_averaged_out_and_kept_apart():
    y = bump(X) + np.random.default_rng(0).normal(0, 0.02, (30, 300))
    for given in None, 0.02:
        p = quick(X, y, given).predict(NEW)
        assert np.sqrt(p.cov_diag.mean()) == pytest.approx(0.02, rel=0.15)
        assert np.sqrt(np.mean((p.mean - bump(NEW)) ** 2)) < 0.014
        assert np.mean(abs(p.mean - bump(NEW)) < 1.96 * np.sqrt(p.epistemic_var)) > 0.8


@pytest.mark.slow
def test_constants_bounds_and_a_bad_run():
    y = np.column_stack([np.maximum(bump(X), 0), np.full(30, 7.0)])
    p = quick(X, y, output_bounds=(0, None)).predict(NEW)
    assert (p.interval()[0].min(), p.mean[:, -1].tolist(), p.std[:, -1].max()) == (0, [7] * 200, 0)
    assert quick(X, np.ones((30, 12))).predict(NEW).mean.tolist() == [[1] * 12] * 200
    spoilt = np.where(np.arange(30)[:, None] == 4, -9999, bump(X))
    model = quick(X, spoilt)
    assert list(model.cross_validation.outliers) == [4]
    assert relative_error(model, bump(NEW)).max() < 0.03


def test_a_positive_field_over_decades_stays_positive():
    def decay(x):
        return x[:, 1:] * np.exp(-40 * x[:, :1] * NODES)

    model = quick(X, decay(X))
    assert model.predict(NEW).interval()[0].min() > 0
    assert np.median(abs(model.predict_mean(NEW) / decay(NEW) - 1)) < 1e-3


@pytest.mark.slow
def test_updates_absorb_near_runs_and_fit_again_for_far_ones():
    far = NEW[:10] + np.array([0.4, 0])
    model = quick(X, bump(X))
    assert model.update([[0.5, 1.5]], bump(np.array([[0.5, 1.5]])))._fitted.n_rows == 30
    assert model.cross_validation.mean.shape == (31, 300)
    assert model.update(far, bump(far))._fitted.n_rows == 41
    assert_close(model.predict_mean(far), bump(far), 0.02)


def test_two_outputs_that_err_together_have_an_honest_sum_and_difference():
    def pair(x):
        rough = np.sin(25 * x[:, :1] * x[:, 1:])
        return x + rough * [0.3, 0.3]

    p = quick(X, pair(X)).predict(NEW)
    correlation = p.cov[:, 0, 1] / p.std.prod(axis=1)
    assert correlation.min() > 0.6
    assert (
        np.mean(abs((p.mean - pair(NEW)).sum(axis=1)) < 2 * np.sqrt(p.cov.sum(axis=(1, 2)))) > 0.88
    )


@pytest.mark.slow
def test_one_more_unrelated_output_makes_no_cliff(monkeypatch):
    monkeypatch.setattr("tagi_cy.surrogate.basis.ALL_ANCHORS", 8)
    for module in "basis", "recipe", "fitting", "field_fitting":
        monkeypatch.setattr(f"tagi_cy.surrogate.{module}.MOST_OUTPUTS", 48)
    rng = np.random.default_rng(0)
    x, new, directions = rng.random((40, 5)), rng.random((200, 5)), rng.normal(size=(5, 49))
    errors = [
        relative_error(quick(x, np.sin(x @ own)), np.sin(new @ own), new).mean()
        for own in (directions[:, :48], directions)
    ]
    assert max(errors) < min(1.5 * min(errors), 0.1)


@pytest.mark.parametrize(
    "noise", ["learned", *(pytest.param(k, marks=pytest.mark.slow) for k in ("known", "by row"))]
)
def test_a_noisy_fields_intervals_hold_its_noise_free_values(noise):
    x, rng = np.asarray(INPUTS.sample(60)), np.random.default_rng(0)
    std = np.resize([0.4, 0.001], (60, 1)) if noise == "by row" else 0.3
    y = bump(x) + std * rng.normal(size=(60, len(NODES)))
    p = quick(x, y, None if noise == "learned" else std, members=1).predict(NEW)
    errors = p.mean - bump(NEW)
    assert np.mean(errors**2 < 1.96**2 * p.epistemic_var) > 0.92
    assert np.mean(p.epistemic_var) < 3**2 * np.mean(errors**2)
    assert np.sqrt(np.mean(errors**2)) < (0.04 if noise == "by row" else 0.09)


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2, 3))])
def test_quiet_and_noisy_outputs_each_recover_their_own_noise(seed):
    x, std = np.asarray(INPUTS.sample(80, seed=seed)), np.resize([0.003, 0.3], 300)
    y = bump(x) + std * np.random.default_rng(seed).normal(size=(80, 300))
    model = quick(x, y, members=1)
    ratios = np.sqrt(model.predict(NEW).noise_var.mean(axis=0)) / std
    assert not model.heteroscedastic
    for own in ratios[::2], ratios[1::2]:
        np.testing.assert_allclose(np.quantile(own, [0.1, 0.5, 0.9]), 1, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_noisy_outputs_do_not_spoil_the_quiet_ones(seed):
    x, quiet = np.asarray(INPUTS.sample(80, seed=seed)), np.arange(300) < 150
    y = bump(x) + np.where(quiet, 0.002, 0.2) * np.random.default_rng(seed).normal(size=(80, 300))
    errors = np.sqrt(np.mean((quick(x, y, members=1).predict_mean(NEW) - bump(NEW)) ** 2, axis=0))
    assert np.median(errors[quiet]) < 0.002  # each is below its own noise
    assert np.median(errors[~quiet]) < 0.2 / 3


@pytest.mark.parametrize("seed", range(3))
def test_what_few_runs_leave_of_a_smooth_field_is_not_taken_for_noise(seed):
    rng = np.random.default_rng(seed)
    smooth = np.tanh(40 * (NODES - rng.random((20, 1))))
    for z, expected in (smooth, False), (smooth + rng.normal(0, 0.5, smooth.shape), True):
        assert WhiteNoise.of(z, z.mean(axis=0)).is_real(z) is expected


@pytest.mark.slow
def test_noise_that_the_outputs_share_is_not_taken_for_white():
    x, rng = np.asarray(INPUTS.sample(80)), np.random.default_rng(0)
    y = bump(x) + rng.normal(0, 0.05, (80, 1)) + rng.normal(0, 0.02, (80, 300))
    p = quick(x, y, members=1).predict(NEW)
    assert np.sqrt(p.cov_diag.mean()) == pytest.approx(0.02, rel=0.2)
    assert 0.035 < np.std(p.sample(50).mean(axis=2) - p.mean.mean(axis=1)) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_white_noise_follows_the_inputs(seed):
    def observed(x):
        return bump(x) + 0.1 * (x[:, 1:] - 0.8) * rng.normal(size=(len(x), 300))

    x, rng = np.asarray(INPUTS.sample(80, seed=seed)), np.random.default_rng(seed)
    model, new = quick(x, observed(x), members=1), np.asarray(NEW)
    p = model.predict(new)
    held = abs(observed(new) - p.mean) < 1.96 * p.std
    assert model.heteroscedastic
    assert 0.91 < held[new[:, 1] > 1.8].mean() < 0.985
    assert 0.91 < held[new[:, 1] < 1.2].mean() < 0.995
    assert_close(p.cov_diag + np.sum(p.cov_factor**2, axis=2), p.var, 1e-9)


@pytest.mark.slow
def test_a_prediction_needs_little_memory_beyond_its_results():
    model, x = quick(X, bump(X), members=1), np.tile(np.asarray(NEW), (100, 1))
    tracemalloc.start()
    _results = model.predict(x)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - kept < 50e6
