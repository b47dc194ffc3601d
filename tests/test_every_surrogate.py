"""What holds alike for a surrogate of every kind of runs."""

import copy
import functools
import gc
import multiprocessing
import pickle
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from support import FORMS, assert_close

import tagi_cy as tg

MIXED = "categories, bounds and failures"
SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("fidelities", "gradients", "field")]
every_kind = pytest.mark.parametrize("kind", [MIXED, *SLOW])


def simulator(kind, x):
    """The first output lies between 0 and 1."""
    a, b, c = x.T[:3, :, None]
    phases = np.linspace(0, 2, 300 if kind == "field" else 2)
    return 0.4 + np.sin(2 * a + phases) / 4 + (b * b + a * c / 2) / 8


def design(n, seed=0):
    return np.column_stack([np.random.default_rng(seed).random((n, 2)), np.arange(n) % 3])


def runs(kind, n=12, seed=0):
    """x, y, and the arrays that go with their rows."""
    x = design(n, seed)
    y = simulator(kind, x)
    if kind == "fidelities":
        costly = np.arange(n) % 2
        return x, np.where(costly[:, None], y, 0.8 * y + x[:, :1] / 9), {"fidelity": costly}
    if kind == "gradients":
        moves = (simulator(kind, x + h) - simulator(kind, x - h) for h in 1e-5 * np.eye(3))
        return x, y, {"gradients": np.stack(list(moves), axis=2) / 2e-5}
    y[(x[:, 0] > 0.8) & (kind == MIXED)] = np.nan
    return x, y, {}


def table(kind, x):
    frame = pd.DataFrame(x, columns=list("abcd")[: x.shape[1]])
    return frame.assign(c=frame.c.map(dict(enumerate("pqr")))) if kind == MIXED else frame


def fit(kind, x, y, more, bounds=(0, 1), model=None, **settings):
    settings = {"iterations": 3, "members": 1, "hidden": 4} | settings
    model = model or tg.Surrogate(output_bounds={0: bounds} if kind == MIXED else {}, **settings)
    return model.fit(table(kind, x), y, **more, skip_failed=kind == MIXED)


NEW = design(60, 1) * [0.8, 1, 1]


def answer(model, x=NEW):
    p = model.predict(x)
    return np.hstack([p.mean, p.std])


@functools.cache
def _trained(kind):
    return fit(kind, *runs(kind), n_threads=1)


def trained(kind):
    return copy.deepcopy(_trained(kind))


@every_kind
def test_rows_are_independent_and_columns_go_by_name(kind):
    model, x = trained(kind), table(kind, design(300, 1))
    whole = answer(model, x)
    for rows in slice(0), slice(1), slice(17, 19), slice(3, None):
        part = answer(model, x[rows].assign(d=1)[list("cdab")])
        np.testing.assert_allclose(part, whole[rows], rtol=1e-6, atol=1e-9, strict=True)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        model.predict(x[["a", "c"]])


@every_kind
def test_draws_together_are_those_of_their_seeds(kind):
    model, x = trained(kind), table(kind, NEW * [2, 1, 1])
    assert_close(model.draws([7, 2])(x), np.array([model.draw(k)(x) for k in (7, 2)]), 1e-9)


@every_kind
def test_a_narrowed_model_gives_its_outputs_as_the_whole_one_does(kind):
    model, x = trained(kind), NEW * [2, 1, 1]
    part = model.narrowed([1])
    assert part.n_outputs == 1
    for call in (
        lambda m: m.predict_mean(x),
        lambda m: m.predict(x).std,
        lambda m: m.predict(x).at_score(2),
        lambda m: m.variance_by_fidelity(x),
        lambda m: m.jacobian(x),
        lambda m: m.jacobian_var(x),
        lambda m: m.draw(3)(x),
    ):
        assert_close(call(part), call(model)[:, 1:2], 1e-12)


@pytest.mark.parametrize("kind", [MIXED, *SLOW[:2]])
@pytest.mark.parametrize("columns", [0, slice(1), slice(2)], ids=["(n,)", "(n, 1)", "(n, m)"])
@pytest.mark.slow
def test_std_has_the_shape_of_the_mean(kind, columns):
    x, y, more = runs(kind)
    more = {key: a[:, columns] if key == "gradients" else a for key, a in more.items()}
    model = fit(kind, x, y[:, columns], more)
    for n in 1, 2, 5:
        p = model.predict(table(kind, NEW[:n]))
        assert p.std.shape == p.mean.shape == y[:n, columns].shape


@pytest.mark.slow
def test_a_fields_std_has_the_shape_of_its_mean():
    for n in 1, 300:
        p = trained("field").predict(design(n))
        assert p.std.shape == p.mean.shape == (n, 300)


@every_kind
@pytest.mark.slow
def test_ten_thousand_calls_leave_memory_flat(kind):
    model = trained(kind)

    def blocks_after(calls):
        for call in range(calls):
            model.predict(NEW[: 1 + call * 7 % 20])
        gc.collect()
        return sys.getallocatedblocks()

    early = blocks_after(100)
    assert blocks_after(10_000) - early < 1000


@every_kind
def test_a_bad_number_is_located_and_changes_nothing(kind):
    model, (x, y, more) = trained(kind), runs(kind)
    before, x[3, 1] = answer(model), np.inf
    for call in model.fit, model.update, lambda x, *_, **__: model.predict(x):
        with pytest.raises(ValueError, match=r"inf at row 3, column 1 \('b'\)"):
            call(table(kind, x), np.nan_to_num(y), **more)
    np.testing.assert_array_equal(answer(model), before)


@every_kind
def test_covariances_are_checked_and_may_be_singular(kind):
    model, mean = trained(kind), NEW[:1]
    for problem, given in {
        "not negative": {"std": [1, -1, 0]},
        "symmetric": {"cov": np.tri(3)},
        "semi-definite": {"cov": 2 - np.eye(3)},
    }.items():
        with pytest.raises(ValueError, match=problem):
            model.propagate(mean, **given)
    along, p = np.array([1e-2, 1e-2, 0]), model.predict(mean)
    found = model.propagate(mean, np.outer(along, along))
    assert_close(found.cross_cov[0], np.outer(along, model.jacobian(mean)[0] @ along), 0.02)
    assert_close(model.propagate(mean, std=0).mean, p.mean, 1e-9)
    assert_close(model.propagate(mean, std=0).var, p.epistemic_var, 1e-6)


@every_kind
def test_copies_and_threads_predict_alike_and_a_cut_file_is_refused(kind, tmp_path):
    model, path, limits = trained(kind), tmp_path / "model.tagi", threadpoolctl.threadpool_info()
    model.save(path)
    twins = [model, model, tg.load(path), pickle.loads(pickle.dumps(model))]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(answer, twins)), [answer(_trained(kind))] * 4)
    assert threadpoolctl.threadpool_info() == limits
    assert np.float64(1e-300) * np.float64(1e-20) > 0  # denormals are not flushed
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated or damaged"):
        tg.load(path)


def go_on(kind, model=None):
    x, y, more = runs(kind, 2, 2)
    model = model or fit(kind, *runs(kind), n_threads=7)
    return answer(model.update(table(kind, x), y, **more, skip_failed=True))


@pytest.fixture(scope="module")
def spawned():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda *arguments: pool.apply_async(go_on, arguments).get(timeout=120)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@every_kind
@pytest.mark.slow
def test_other_processes_fit_and_go_on_with_the_same_bits(kind, spawned):
    state = repr(np.random.get_state())  # noqa: NPY002
    results = [spawned(kind)]
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results.append(pool.apply_async(go_on, [kind, trained(kind)]).get(timeout=60))
    expected = go_on(kind, trained(kind))
    np.testing.assert_array_equal(results, [expected] * len(results))
    assert repr(np.random.get_state()) == state  # noqa: NPY002


@every_kind
@pytest.mark.slow
def test_a_change_of_units_changes_only_the_units(kind):
    (x, y, more), expected = runs(kind), trained(kind).predict(NEW)
    factor, offset, scale, shift = np.array([1e-9, 1e9, 1]), np.array([0, 1e12, 0]), 1e-9, 1e-7
    if kind == "gradients":
        more = {"gradients": more["gradients"] * scale / factor}
    model = fit(kind, x * factor + offset, y * scale + shift, more, (shift, shift + scale))
    actual = model.predict(NEW * factor + offset)
    assert np.max(abs((actual.mean - shift) / scale - expected.mean) / expected.std) < 0.01
    np.testing.assert_allclose(actual.std / scale, expected.std, rtol=0.01)


@every_kind
@pytest.mark.slow
def test_constant_columns_and_a_handful_of_rows_fit(kind):
    x, y, more = runs(kind, 6)
    x, y[:, 1] = np.column_stack([x, np.full(6, 0.1)]), -7.3
    if kind == "gradients":
        more = {"gradients": np.pad(more["gradients"] * [[1], [0]], [(0, 0), (0, 0), (0, 1)])}
    given = {key: FORMS["read-only"](a, None) for key, a in more.items()}
    p = fit(kind, x, FORMS["strided"](y, None), given).predict(x)
    assert (set(p.mean[:, 1]), set(p.std[:, 1])) == ({-7.3}, {0})
    assert np.all(p.std[:, 0] > 0)


@pytest.mark.parametrize("kind", [MIXED, "fidelities"])
@pytest.mark.slow
def test_repeated_runs_show_each_outputs_own_noise(kind):
    x, y, more = runs(kind, 30)
    rows = np.arange(150) % 30
    noise = np.random.default_rng(1).normal(0, [0.01, 1], (150, 2))
    model = fit(kind, x[rows], y[rows] + noise, {key: a[rows] for key, a in more.items()})
    found = np.sqrt(model.predict(NEW).noise_var.mean(axis=0))
    np.testing.assert_allclose(found, [0.01, 1], rtol=0.2)


@pytest.mark.parametrize("kind", [MIXED, "fidelities"])
@pytest.mark.slow
def test_known_noise_stays_with_its_row(kind):
    (x, y, more), rng = runs(kind, 60), np.random.default_rng(1)
    std = rng.choice([1e-4, 0.05], (60, 1))
    model = fit(kind, x, y + std * rng.normal(size=y.shape), more | {"noise_std": std})
    assert np.std(model.predict_mean(NEW) - simulator(kind, NEW)) < 0.005


@pytest.mark.parametrize("kind", [MIXED, "fidelities"])
@pytest.mark.slow
def test_many_rows_need_little_beyond_the_results(kind):
    model, x = trained(kind), np.broadcast_to(NEW[0], (100_000, 3))
    tracemalloc.start()
    _results = model.predict(x)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - kept < 30e6


@every_kind
@pytest.mark.slow
def test_ctrl_c_leaves_it_unfitted(kind):
    model, limits = tg.Surrogate(iterations=10**9), threadpoolctl.threadpool_info()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        fit(kind, *runs(kind), model=model)
    assert threadpoolctl.threadpool_info() == limits
    assert "not fitted" in repr(model)
