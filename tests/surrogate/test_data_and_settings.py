"""The data and settings that users give a surrogate, and its life in a process."""

import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from support import assert_close, runs

import tagi_cy as tg

every_posterior = pytest.mark.parametrize("posterior", ["full", "last_layer", "diagonal"])
X, Y = runs(60, noise=0.05)


def quick(posterior="auto", **settings):
    return tg.Surrogate(posterior, iterations=12, **settings)


@every_posterior
@pytest.mark.parametrize(
    ("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e3), (1e150, 0), (1e9, 1e9)]
)
@pytest.mark.parametrize("noise_std", [None, 2.0])
@pytest.mark.slow
def test_a_change_of_units_changes_only_the_units(posterior, scale, shift, noise_std):
    factor, offset = np.array([1, scale, 1]), np.array([0, shift, 0])
    expected = quick(posterior).fit(X, Y, noise_std).predict(X)
    model = quick(posterior).fit(
        X * factor + offset, Y * scale + shift, noise_std and noise_std * scale
    )
    actual = model.predict(X * factor + offset)
    assert_close((actual.mean - shift) / scale, expected.mean, 1e-9)
    assert_close(actual.std / scale, expected.std, 1e-7)


def test_a_shift_that_rounds_the_data_changes_little():
    expected = tg.Surrogate().fit(X, Y).predict(X)
    offset = np.array([0, 1e9, 1e9])
    actual = tg.Surrogate().fit(X + offset, Y + 1e9).predict(X + offset)
    assert np.max(abs(actual.mean - 1e9 - expected.mean) / expected.std) < 0.5


@every_posterior
@pytest.mark.parametrize("n", [2, 3, 5, 60])
@pytest.mark.slow
def test_constant_columns_and_a_handful_of_rows(posterior, n):
    x, y = np.column_stack([X, np.full(60, 0.1)]), np.column_stack([Y, np.full(60, -7.3)])
    model = tg.Surrogate(posterior).fit(x[:n], y[:n])
    p = model.predict(x)
    assert np.all(p.mean[:, 1] == -7.3)
    assert not p.std[:, 1].any()
    assert model.validate(x[:n], y[:n]).coverage[0] > 0.9
    assert model.cross_validation.q2[1] == 1
    if posterior == "full":  # which keeps its runs, and fits again
        assert model.update(x + 1, y).cross_validation.n_rows == n + 60
        return
    with pytest.raises(ValueError, match="Column 3 of x was constant"):
        model.update(x + 1, y)


@every_posterior
def test_one_input_repeated_gives_the_mean_and_the_spread(posterior):
    p = tg.Surrogate(posterior).fit(np.ones((60, 2)), Y).predict([1, 1])
    assert p.mean == pytest.approx(Y.mean(), abs=0.2 * Y.std())
    assert p.std == pytest.approx(Y.std(), rel=0.25)


@every_posterior
@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 2), (4, 4)], ids=str)
def test_predictions_have_the_shape_of_y(posterior, shape):
    y = np.random.default_rng(0).integers(0, 100, shape).tolist()
    model = quick(posterior).fit(np.asfortranarray(X[:4]), y)
    for n in 0, 1, 4, 2100:
        x = np.resize(X, (n, 3))
        p = model.predict(x)
        assert p.mean.shape == p.std.shape == p.noise_var.shape == (n, *shape[1:])
        assert model.draw(0)(x).shape == p.mean.shape
    assert_close(model.predict(X[7]).std, p.std[7:8], 1e-9)
    assert np.shape(model.cross_validation.q2) == shape[1:]


def test_columns_are_kept_and_matched_by_name():
    frame = pd.DataFrame(X, columns=["gap", "load", "depth"])
    model = quick().fit(frame, pd.DataFrame({"flow": Y, "drop": -Y}))
    assert (model.input_names, model.output_names) == (tuple(frame), ("flow", "drop"))
    np.testing.assert_array_equal(model.predict(frame.iloc[:, ::-1]).mean, model.predict(X).mean)
    result = model.validate(frame, pd.DataFrame({"drop": -Y, "flow": Y}))
    assert np.all(result.q2 > 0.5)
    assert "drop" in repr(result)
    with pytest.raises(ValueError, match="lacks the column 'load'"):
        model.predict(frame.drop(columns="load"))


def test_a_failed_run_is_named_or_skipped():
    y = np.where(np.arange(60) == 17, np.nan, Y)
    model = quick().fit(X, Y)
    mean = model.predict(X).mean
    for call in model.fit, model.update, model.validate:
        with pytest.raises(ValueError, match="y has NaN at row 17, column 0"):
            call(X, y)
    np.testing.assert_array_equal(model.predict(X).mean, mean)
    clean = quick().fit(np.delete(X, 17, axis=0), np.delete(Y, 17))
    assert model.fit(X, y, skip_failed=True).n_skipped == 1
    np.testing.assert_array_equal(model.predict(X).mean, clean.predict(X).mean)


OVERRIDES = {
    "hidden": [5],
    "activation": tg.ReLU(),
    "members": 2,
    "warp": False,
    "prior_scale": 0.5,
    "heteroscedastic": True,
    "x_scaling": (X[0], [1e-3, 5, 200]),
    "y_scaling": (0, 100),
    "seed": 1,
}


@pytest.mark.parametrize("name", OVERRIDES)
@pytest.mark.slow
def test_each_override_takes_effect_and_is_saved(name, tmp_path):
    quick(**{name: OVERRIDES[name]}).save(tmp_path / "model.tagi")
    model = tg.load(tmp_path / "model.tagi").fit(X, Y)
    assert model.validate(X, Y).q2 > 0.3
    assert np.all(model.predict(X).std != quick().fit(X, Y).predict(X).std)


BAD_CALLS = {
    "not fitted": lambda: quick().predict(X),
    "at least two runs": lambda: quick().fit(X[:1], Y[:1]),
    "posterior must be one of": lambda: quick("joint"),
    "hidden must be at least 1": lambda: quick(hidden=[4, 0]),
    "activation must be": lambda: quick(activation="gelu"),
    'posterior="full" only': lambda: quick("diagonal", members=3),
    "positive scales": lambda: quick(x_scaling=(0, 0)),
    "1 or 3 centres": lambda: quick(x_scaling=([0, 0], 1)).fit(X, Y),
    "if, and only if": lambda: quick().fit(X, Y, 0.1).update(X, Y),
    "must be a pair": lambda: quick(output_bounds=3),
    "low end below the high": lambda: quick(output_bounds={0: (1, 1)}),
    "a number or None": lambda: quick(output_bounds=("0", 1)),
    "names 'flow', but the outputs are": lambda: quick(output_bounds={"flow": (0, 1)}).fit(X, Y),
    "at row 0, column 0, outside its output_bounds": lambda: quick(output_bounds=(0, 1)).fit(X, Y),
    "far outside": lambda: quick().fit(X, Y).predict(X * 1e300),
    r"would need [\d,.]+ GB": lambda: quick("full", hidden=[1000, 1000]).fit(X, Y),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_mistake_names_its_cause(message):
    with pytest.raises((ValueError, TypeError, FloatingPointError, MemoryError), match=message):
        BAD_CALLS[message]()


def go_on(model):
    return model.update(*runs(5, seed=1)).predict(np.tile(X, (40, 1))).std


@every_posterior
def test_copies_keep_the_shape_of_the_noise(posterior, tmp_path):
    model = quick(posterior, heteroscedastic=True).fit(X, Y)
    model.save(tmp_path / "model.tagi")
    twins = [
        tg.load(tmp_path / "model.tagi"),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ]
    assert {repr(twin) for twin in twins} == {repr(model)}
    results = [go_on(twin) for twin in twins]
    np.testing.assert_array_equal(results, [go_on(model)] * len(results))


@pytest.mark.slow
def test_many_rows_need_little_beyond_the_results():
    model, x = quick(members=1, hidden=4).fit(X, Y), np.broadcast_to(X[0], (1_000_000, 3))
    tracemalloc.start()
    results = 3 * model.predict(x).mean.nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - results < 20e6
