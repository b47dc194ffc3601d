"""What holds alike for every kind of model."""

import copy
import functools
import gc
import multiprocessing
import pickle
import signal
import tempfile
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from support import FORMS, SAMPLED, assert_close, dense, linear_layers, small_sampled, toy_data
lazy from sklearn.neural_network import MLPRegressor
lazy from sklearn.pipeline import make_pipeline
lazy from sklearn.preprocessing import StandardScaler

import tagi_cy as tg

SURROGATES = ["full", "last_layer", "diagonal"]
NETWORKS = ["Network", "layers", "imported"]
FOREIGN = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("torch", "onnx")]
KINDS = [*NETWORKS, *SURROGATES, *(kind.__name__ for kind in SAMPLED), "Classifier"]
every_model = pytest.mark.parametrize("kind", KINDS + FOREIGN)
X, Y = toy_data(60)


def mixed_layers(n_inputs):
    return [
        *(tg.Linear(n_inputs, 8), tg.LayerNorm(8), tg.PReLU(), tg.Reshape((4, 2))),
        *(
            tg.ConvTranspose1d(4, 3, 2),
            tg.Concatenate([[tg.Softmax()], [tg.Slice(1, None), tg.ELU()]]),
        ),
        *(tg.Flatten(), tg.Gather([0, 4, 8, 9, 11, 14]), tg.Mish(), tg.Linear(6, 2)),
    ]


def imported(n_inputs, n_threads=None):
    mlp = MLPRegressor(hidden_layer_sizes=7, max_iter=1, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # that it has not converged
        net = tg.from_sklearn(make_pipeline(StandardScaler(), mlp).fit(*toy_data(9, n_inputs)))
    net.n_threads = n_threads
    return net


@functools.cache
def foreign(kind, n_inputs):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, row = torch.nn, torch.zeros(2, n_inputs)
    module = nn.Sequential(nn.Linear(n_inputs, 7), nn.LayerNorm(7), nn.SiLU(), nn.Linear(7, 2))
    if kind == "torch":
        return tg.from_torch(module)
    pytest.importorskip("onnx")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (row,), path := f"{folder}/module.onnx", dynamo=False)
        return tg.from_onnx(path)


def untrained(kind, n_inputs=3, **options):
    if kind == "layers":
        return tg.Network(mixed_layers(n_inputs), **options)
    if kind == "imported":
        return imported(n_inputs, **options)
    if kind in ("torch", "onnx"):
        net = copy.deepcopy(foreign(kind, n_inputs))
        net.n_threads = options.get("n_threads")
        return net
    if kind in SURROGATES:
        small = {"members": 2, "hidden": 5} if kind == "full" else {}
        return tg.Surrogate(kind, iterations=3, **small, **options)
    if kind in ("Network", "Classifier"):
        net = dense([n_inputs, 19, 2], **options)
        return net if kind == "Network" else tg.Classifier(net)
    return small_sampled(getattr(tg, kind), n_inputs, **options)


def fit(model, x=X, y=Y, epochs=2, **options):
    if isinstance(model, tg.Surrogate):
        return model.fit(x, y, **options)
    y = np.argmax(np.asarray(y), axis=1) if isinstance(model, tg.Classifier) else y
    return model.fit(x, y, epochs=epochs, batch_size=100, **options)


def answer(model, x=X):
    if isinstance(model, tg.Classifier):
        return model.predict_proba(x)
    p = model.predict(x)
    return np.hstack([p.mean, p.std])


@functools.cache
def _trained(kind):
    return fit(untrained(kind))


def trained(kind):
    return copy.deepcopy(_trained(kind))


@every_model
def test_a_row_does_not_depend_on_the_others(kind):
    model, x = trained(kind), toy_data(6000)[0]
    whole = answer(model, x)
    for rows in slice(0, 1), slice(17, 90), slice(5990, None), slice(3, 1500):
        assert_close(answer(model, x[rows]), whole[rows], 1e-11)
    assert answer(model, x[:0]).shape == whole[:0].shape


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_draws_together_are_those_of_their_seeds(kind):
    model = trained(kind)
    assert_close(model.draws([7, 2])(X), np.array([model.draw(k)(X) for k in (7, 2)]), 1e-9)


@every_model
@pytest.mark.slow
def test_memory_stays_flat_and_many_rows_need_little(kind):
    model, x = trained(kind), np.broadcast_to(X[0], (150_000, 3))
    predict = getattr(model, "predict_proba", model.predict)

    def held_after(calls):
        for call in range(calls):
            predict(x[: 1 + call * 7 % 100])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    early, late, _results = held_after(100), held_after(500), predict(x)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert late - early < 20_000
    assert peak - kept < 30e6


def fresh_answer(kind, n_threads):
    x, y = toy_data(300, 3 if kind == "full" else 600)
    return answer(fit(untrained(kind, x.shape[1], n_threads=n_threads), x, y), np.tile(x, (9, 1)))


def go_on(model):
    return answer(model.update(X[:5] + 0.1, Y[:5]) if hasattr(model, "update") else fit(model))


@pytest.fixture(scope="module")
def spawned():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(timeout=120)


@every_model
@pytest.mark.slow
def test_threads_and_processes_change_no_bit(kind, spawned):
    state = repr(np.random.get_state())  # noqa: NPY002
    expected = spawned(fresh_answer, kind, 1)
    for n_threads in 2, 7, 64:
        np.testing.assert_array_equal(fresh_answer(kind, n_threads), expected)
    assert repr(np.random.get_state()) == state  # noqa: NPY002


@every_model
@pytest.mark.slow
def test_every_form_of_table_gives_the_same_and_is_left_alone(kind, tmp_path):
    x, y = np.rint(3 * X), np.rint(3 * Y)
    expected = answer(fit(untrained(kind), x, y), x)
    for form in FORMS.values():
        given = form(x.copy(), tmp_path), form(y.copy(), tmp_path)
        assert_close(answer(fit(untrained(kind), *given), given[0]), expected, 1e-6)
        np.testing.assert_array_equal(np.hstack(given).astype(float), np.hstack([x, y]))


@every_model
def test_a_bad_number_is_located_or_skipped(kind):
    model, bad = trained(kind), X.copy()
    before, bad[7, 1] = answer(model), np.nan
    for call in fit, answer:
        with pytest.raises(ValueError, match="NaN at row 7, column 1"):
            call(model, bad)
    np.testing.assert_array_equal(answer(model), before)
    fit(model, bad, skip_failed=True)
    assert getattr(model, "network", model).n_skipped == 1
    assert np.isfinite(answer(model)).all()


@every_model
@pytest.mark.parametrize("long_call", ["fit", "predict"])
def test_ctrl_c_leaves_a_usable_model(kind, long_call):
    model = trained(kind)
    if kind in SURROGATES and long_call == "fit":
        model = tg.Surrogate(kind, iterations=10**9)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        while long_call == "predict":
            answer(model, np.broadcast_to(X[0], (3_000_000, 3)))
        fit(model, epochs=10**9)
    if "not fitted" not in repr(model):
        assert np.isfinite(go_on(model)).all()
    assert ("not fitted" in repr(model)) == (kind in SURROGATES and long_call == "fit")


@every_model
def test_columns_are_matched_by_name(kind):
    frame = pd.DataFrame(X, columns=list("abc"))
    model = fit(untrained(kind), frame)
    np.testing.assert_array_equal(answer(model, frame.assign(d=1)[list("cdab")]), answer(model))
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        answer(model, frame[["a", "c"]])


@pytest.mark.parametrize("kind", ["Network", "imported", *SURROGATES, "VariationalNetwork"])
def test_covariances_are_checked_and_may_be_singular(kind):
    model, mean = trained(kind), X[:2]
    for problem, given in {
        "not negative": {"std": [1, -1, 1]},
        "symmetric": {"cov": np.eye(3) + np.eye(3, k=1) / 2},
        "semi-definite": {"cov": 2 - np.eye(3)},
    }.items():
        with pytest.raises(ValueError, match=problem):
            model.propagate(mean, **given)
    assert np.all(model.propagate(mean, np.ones((3, 3))).std > 0)
    p = model.predict(mean, None) if kind == "VariationalNetwork" else model.predict(mean)
    assert_close(model.propagate(mean, std=0).mean, p.mean, 1e-9)
    assert_close(model.propagate(mean, std=0).var, p.epistemic_var, 1e-9)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@every_model
def test_every_kind_of_copy_goes_on_identically(kind, tmp_path, spawned):
    model = fit(untrained(kind))
    model.save(tmp_path / "model.tagi")
    twins = tg.load(tmp_path / "model.tagi"), pickle.loads(pickle.dumps(model)), trained(kind)
    assert {repr(twin) for twin in twins} == {repr(model)}
    np.testing.assert_array_equal([answer(twin) for twin in twins], [answer(model)] * 3)
    results = [*map(go_on, twins), spawned(go_on, model)]
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results.append(pool.apply_async(go_on, [model]).get(timeout=60))
    np.testing.assert_array_equal(results, [go_on(model)] * len(results))


@every_model
def test_a_damaged_file_is_refused_or_unchanged(kind, tmp_path):
    model, path, rng = trained(kind), tmp_path / "model.tagi", np.random.default_rng(0)
    model.save(path)
    content, refusals = path.read_bytes(), 0
    for at in rng.integers(len(content), size=20):
        for damaged in content[:at], content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]:
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(answer(tg.load(path)), answer(model))
            except ValueError as error:
                refusals += "truncated or damaged" in str(error)
    assert refusals > 25


@every_model
def test_threads_may_share_it_and_the_hosts_state_survives(kind):
    model, x, limits = trained(kind), np.tile(X, (50, 1)), threadpoolctl.threadpool_info()
    expected = answer(model, x)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: answer(model, x), range(8)))
    np.testing.assert_array_equal(results, [expected] * 8)
    assert threadpoolctl.threadpool_info() == limits
    assert np.float64(1e-300) * np.float64(1e-20) > 0  # denormals are not flushed


@pytest.mark.parametrize("kind", NETWORKS + FOREIGN)
def test_every_way_to_propagate_checks_its_inputs_and_matches_their_names(kind):
    frame = pd.DataFrame(X, columns=list("abc"))
    net, mean, mixed = fit(untrained(kind), frame), frame[:1], list("cab")
    singular = pd.DataFrame([[1, 0.5, 0], [0.5, 0.25, 0], [0, 0, 0]], list("abc"), list("abc"))
    for call in (
        functools.partial(net.propagate, tolerance=0.05),
        functools.partial(tg.compare_rules, net, samples=64),
    ):
        expected = call(X[:1], singular.to_numpy()).std
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(call(mean[mixed], singular.loc[mixed, mixed]).std, expected)
        for problem, given in {
            "not negative": {"mean": mean, "std": [1, -1, 1]},
            "symmetric": {"mean": mean, "cov": np.tri(3)},
            "semi-definite": {"mean": mean, "cov": 2 - np.eye(3)},
            "NaN at row 0, column 1": {"mean": mean.assign(b=np.nan), "std": 1},
            "lacks the column 'b'": {"mean": mean[["a", "c"]], "std": 1},
        }.items():
            with pytest.raises(ValueError, match=problem):
                call(**given)
    known, p = net.propagate(X, std=0, covariance="diagonal"), net.predict(X)
    assert_close(known.mean, p.mean, 1e-12)
    assert_close(known.var, p.epistemic_var, 1e-12)


def test_a_linear_network_of_any_layers_gives_a_s_a_transposed():
    layers = [
        *(tg.Linear(3, 8), tg.Reshape((2, 2, 2)), tg.ConvTranspose2d(2, 2, 2)),
        *(
            tg.Concatenate([[], [tg.Slice(1, None), tg.Rescale((1, 3, 3))]]),
            tg.Upsample(2, "linear"),
        ),
    ]
    net, cov = tg.Network(layers), np.cov(X.T)
    at = net.predict_mean(np.eye(4, 3))
    matrix = (at[:3] - at[3]).T
    for tolerance in None, 0.1:
        found = net.propagate(X[0], cov, parameter_uncertainty=False, tolerance=tolerance)
        assert_close(found.cov[0], matrix @ cov @ matrix.T, 1e-12)


@pytest.mark.parametrize("call", [tg.Network.propagate, tg.compare_rules])
def test_a_covariance_too_large_for_any_way_to_propagate_is_refused_with_its_size(call):
    net = tg.Network(
        [tg.Mish(), tg.Upsample(1000), tg.Upsample(1000), tg.Softmax()], input_shape=(1, 1)
    )
    with pytest.raises(MemoryError, match=r"would need [\d,.]+ GB"):
        call(net, [0], std=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        [tg.LayerNorm(16), tg.PReLU(16)],
        [tg.Mish(), tg.Reshape((8, 2)), tg.ConvTranspose1d(8, 4, 3), tg.TanhGELU(), tg.Flatten()],
    ],
    ids=["normalised", "smooth and transposed"],
)
def test_ten_thousand_sharp_updates_through_other_layers(inner):
    layers = [tg.Linear(3, 16), *inner, tg.Linear(16, 2), tg.Softmax()]
    x, share = np.tile(X[:8], (32, 1)), np.tile(0.5 + Y[:8, 0] / 3, 32)
    y = np.column_stack([share, 1 - share])
    net = tg.Network(layers, dtype="float32", n_threads=1)
    p = net.fit(x, y, 1e-6, epochs=10_000, batch_size=256).predict(x)
    assert np.all(np.isfinite(p.var) & (p.epistemic_var > 0))
    assert all(np.all(layer.weight_var > 0) for layer in linear_layers(net))
    assert_close(p.mean, y, 0.01)
