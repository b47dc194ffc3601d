"""The arrays that users pass, good and bad."""

import numpy as np
import pandas as pd
import pytest
from support import FORMS, assert_close, dense, flat_parameters, toy_data

import tagi_cy as tg


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_array_gives_the_same_and_is_not_modified(form, tmp_path, dtype):
    x, y = (np.round(3 * table) for table in toy_data(40))
    given_x, given_y = FORMS[form](x.copy(), tmp_path), FORMS[form](y.copy(), tmp_path)
    plain = dense([3, 9, 2], dtype=dtype).fit(x, y, epochs=2)
    net = dense([3, 9, 2], dtype=dtype).fit(given_x, given_y, epochs=2)
    np.testing.assert_array_equal(net.predict(given_x).std, plain.predict(x).std)
    np.testing.assert_array_equal(net.propagate(given_x, std=1).cov, plain.propagate(x, std=1).cov)
    np.testing.assert_array_equal(net.bounds, [x.min(axis=0), x.max(axis=0)])
    np.testing.assert_array_equal(np.asarray(given_x, float), x)
    np.testing.assert_array_equal(np.asarray(given_y, float), y)


@pytest.mark.parametrize("shape", [(7,), (7, 1), (7, 3), (1,), (1, 1), (1, 3), (3, 3)], ids=str)
def test_predictions_have_the_shape_of_y(shape):
    x, n_outputs = np.ones((shape[0], 2)), (*shape, 1)[1]
    net = dense([2, 4, n_outputs]).fit(x, np.ones(shape), epochs=1)
    p = net.predict(x)
    for array in p.mean, p.std, p.var, p.epistemic_var, p.noise_var, *p.interval():
        assert array.shape == shape
    assert p.cov.shape == (shape[0], n_outputs, n_outputs)
    assert net.predict(x[:0]).mean.shape == (0, *shape[1:])
    assert net.propagate(x[:0], std=1).cov.shape == (0, n_outputs, n_outputs)


def test_a_prediction_adds_its_variances():
    p = tg.Prediction(np.array([[1.0, 2.0]]), np.array([[9.0, 0.0]]), np.array([[16.0, 1.0]]))
    np.testing.assert_array_equal(p.cov, [[[25, 0], [0, 1]]])
    np.testing.assert_allclose(p.interval(0.95)[1], [[1 + 5 * 1.959964, 2 + 1.959964]])
    with pytest.raises(ValueError, match="between 0 and 1"):
        p.interval(95)


@pytest.mark.parametrize("activation", [tg.ReLU(), tg.GELU()], ids=str)
def test_a_row_does_not_depend_on_the_others(activation, dtype):
    net, x = dense([3, 70, 33, 2], activation, dtype=dtype), toy_data(1000)[0]
    x[500] *= 50
    whole = net.predict(x)
    for rows in slice(1), slice(3, 700), slice(499, 500), slice(990, None), slice(17, 50):
        part, tolerance = net.predict(x[rows]), 100 * np.finfo(dtype).eps
        assert_close(part.mean, whole.mean[rows], tolerance)
        assert_close(part.var, whole.var[rows], tolerance)


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "-inf")])
def test_a_bad_number_is_located_and_changes_nothing(value, word):
    x, y = toy_data(30)
    net = dense([3, 8, 2]).fit(x, y, epochs=1)
    before, std = flat_parameters(net), net.predict(x).std
    bad_x, bad_y = x.copy(), y.copy()
    bad_x[21, 2] = bad_y[29, 1] = value
    for call in net.predict, lambda a: net.fit(a, y, 3), lambda a: net.propagate(a, std=1):
        with pytest.raises(ValueError, match=f"has {word} at row 21, column 2"):
            call(bad_x)
    with pytest.raises(ValueError, match=f"y has {word} at row 29, column 1"):
        net.partial_fit(x, bad_y, 3)
    np.testing.assert_array_equal(flat_parameters(net), before)
    np.testing.assert_array_equal(net.predict(x).std, std)


def test_masked_and_missing_entries_are_not_read_as_numbers():
    x = toy_data(5)[0]
    frame = pd.DataFrame(x).astype("Float64")
    frame.iloc[3, 1] = pd.NA
    for table in frame, np.ma.masked_equal(x, x[3, 1]):
        with pytest.raises(ValueError, match="NaN at row 3, column 1"):
            dense([3, 2]).predict(table)


def test_failed_runs_are_skipped_and_counted():
    x, y = toy_data(30)
    std = np.linspace(0.1, 0.2, 30)
    x[3, 0], y[3, 1], y[8, 0], std[8] = np.nan, np.nan, np.inf, np.nan
    keep = ~np.isin(np.arange(30), [3, 8])
    net = dense([3, 8, 2]).fit(x, y, std, epochs=2, skip_failed=True)
    clean = dense([3, 8, 2]).fit(x[keep], y[keep], std[keep], epochs=2)
    assert (net.n_skipped, clean.n_skipped) == (2, 0)
    np.testing.assert_array_equal(net.predict(x[keep]).std, clean.predict(x[keep]).std)
    with pytest.raises(ValueError, match="none is left"):
        net.fit(x[3:4], y[3:4], skip_failed=True)


def test_overflow_is_an_error_and_spoils_nothing():
    x, y = toy_data(10)
    net = dense([3, 8, 2], dtype="float32")
    before, mean = flat_parameters(net), net.predict(x).mean
    with pytest.raises(ValueError, match="too large for float32"):
        net.fit(x * 1e300, y)
    for call in net.predict, lambda a: net.fit(a, y):
        with pytest.raises(FloatingPointError, match="not finite in float32"):
            call(x * 1e30)
    with pytest.raises(FloatingPointError, match="not finite in float64"):
        net.propagate(x * 1e200, std=1)
    np.testing.assert_array_equal(flat_parameters(net), before)
    np.testing.assert_array_equal(net.predict(x).mean, mean)
    assert np.all(net.fit(x, y).predict(x).noise_var < 1)


def test_columns_are_matched_by_name():
    x, y = toy_data(20)
    frame, targets = pd.DataFrame(x, columns=["a", "b", "c"]), pd.DataFrame(y, columns=["u", "v"])
    net = dense([3, 8, 2]).fit(frame, targets, epochs=1)
    assert (net.input_names, net.output_names) == (("a", "b", "c"), ("u", "v"))
    mixed = frame[["c", "a", "b"]].assign(label="run")
    np.testing.assert_array_equal(net.predict(mixed).mean, net.predict(x).mean)
    np.testing.assert_array_equal(net.predict(mixed.iloc[2]).mean, net.predict(x[2]).mean)
    shuffled = frame[["c", "a", "b"]]
    expected = net.propagate(x, np.cov(x.T)).cov
    np.testing.assert_allclose(net.propagate(shuffled, shuffled.cov()).cov, expected)
    expected = net.propagate(x, std=x.std(axis=0, ddof=1)).cov
    np.testing.assert_allclose(net.propagate(shuffled, std=shuffled.std()).cov, expected)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        net.predict(frame[["a", "c"]])
    with pytest.raises(ValueError, match=r"column 1 \('b'\)"):
        net.predict(frame.assign(b=np.nan))


X, Y = toy_data(2)
BAD_CALLS = {
    r"shape \(rows, 3\)": lambda net: net.predict(X[:, :2]),
    "rectangular": lambda net: net.predict([[1, 2, 3], [1]]),
    "real numbers": lambda net: net.predict(X + 1j),
    "2 rows but y has 1": lambda net: net.fit(X, Y[:1]),
    "no rows": lambda net: net.fit(X[:0], Y[:0]),
    "epochs must be at least 1": lambda net: net.fit(X, Y, epochs=0),
    "batch_size must be a whole": lambda net: net.fit(X, Y, batch_size=2.5),
    "noise_std must be finite and not negative": lambda net: net.fit(X, Y, -1),
    "one value a row or one a column": lambda net: net.fit(X, Y, [0.1, 0.2]),
    "std must be finite and not negative": lambda net: net.propagate(X, std=[1, -1, 1]),
    "either cov or std": lambda net: net.propagate(X),
    "pass std instead": lambda net: net.propagate(X, np.ones(3)),
    "negative variance": lambda net: net.propagate(X, np.diag([1, -1e-9, 1])),
    "not symmetric": lambda net: net.propagate(X, 1e-20 * np.tri(3)),
    r"cov\[1\] is not positive": lambda net: net.propagate(X, [np.eye(3), 1.8 * np.eye(3) - 0.8]),
    "cov is not positive": lambda net: net.propagate(X, [[0, 1e-9, 0], [1e-9, 1, 0], [0, 0, 1]]),
    "cov has a NaN": lambda net: net.propagate(X, np.full((3, 3), np.nan)),
    "covariance must be one of": lambda net: net.propagate(X, std=1, covariance="diag"),
    "rule must be one of": lambda net: net.propagate(X, std=1, rule="mrelu"),
    r"has the shape \(4, 3\)": lambda net: setattr(net.layers[0], "weight_mean", np.ones((3, 4))),
    "bias_var must be finite": lambda net: setattr(net.layers[0], "bias_var", -1),
    r"Layer 1, Linear\(5, 1\), takes 5": lambda _: tg.Network([tg.Linear(3, 4), tg.Linear(5, 1)]),
    "must be a layer": lambda _: tg.Network([tg.Linear(3, 4), tg.ReLU]),
    "ReLU only": lambda _: dense([3, 4, 1], tg.GELU(), rule="lambda"),
    "float32 or float64": lambda _: dense([3, 1], dtype="float16"),
    "leave out noise_std": lambda _: dense([3, 2], heteroscedastic=True).fit(X, Y, 0.1),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_mistake_names_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](dense([3, 4, 2]))


def test_a_large_indefinite_covariance_is_refused():
    cov = np.ones((40, 40))
    assert dense([40, 1]).propagate(np.zeros(40), cov).var > 0
    cov[30, 2] = cov[2, 30] = 0.99
    with pytest.raises(ValueError, match="not positive semi-definite"):
        dense([40, 1]).propagate(np.zeros(40), cov)


def test_a_covariance_too_large_for_memory_is_refused_with_its_size():
    net = dense([1, 2_000_000, 1])
    with pytest.raises(MemoryError, match=r"would need 32,0\d\d\.\d GB"):
        net.propagate([0.0], std=1)
    assert net.propagate([0.0], std=1, covariance="diagonal").var > 0


def test_a_network_copies_its_layers_and_keeps_what_was_assigned():
    layer = tg.Linear(2, 1)
    layer.weight_mean, layer.bias_mean = [[1, 2]], 3
    first, second = tg.Network([layer]), tg.Network([layer])
    first.layers[0].weight_mean[0, 1] = 10
    assert (first.predict([1, 1]).mean, second.predict([1, 1]).mean) == (14, 6)
    with pytest.raises(AttributeError, match=r"network\.layers"):
        _ = layer.weight_var
