"""Another Cython module, compiled against the installed package."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import (
    IMAGE_NETWORKS,
    assert_close,
    dense,
    everything,
    random_covariance,
    runs,
    small_sampled,
    toy_data,
)

import tagi_cy as tg
from tagi_cy.embed import Evaluator

USER = """
from tagi_cy.embed cimport Evaluator

def predict(Evaluator evaluator, const double[:, ::1] x, double[:, :, ::1] out):
    cdef int status
    with nogil:
        status = evaluator.predict(
            x.shape[0], &x[0, 0], &out[0, 0, 0], &out[1, 0, 0], &out[2, 0, 0]
        )
    return status

def propagate(Evaluator evaluator, double[::1] mean, double[:, ::1] cov, double[::1] mean_out,
              double[:, ::1] cov_out, double[:, ::1] cross):
    cdef int status
    with nogil:
        status = evaluator.propagate(
            &mean[0], &cov[0, 0], &mean_out[0], &cov_out[0, 0], &cross[0, 0]
        )
    return status
"""


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("user")
    (folder / "user.pyx").write_text(USER)
    environment = os.environ | {"CFLAGS": "-O0", "PYTHONPATH": str(Path(tg.__file__).parents[1])}
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-3", "-i", "user.pyx"]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    (library,) = [*folder.glob("user*.so"), *folder.glob("user*.pyd")]
    spec = importlib.util.spec_from_file_location("user", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def networks():
    shape, layers = IMAGE_NETWORKS["residual"]
    yield dense([3, 40, 9, 2], tg.GELU(), heteroscedastic=True).fit(*toy_data(50), epochs=2)
    yield tg.Network(layers, input_shape=shape).fit(*toy_data(50, 24), epochs=2)


@pytest.mark.parametrize("net", list(networks()), ids=["dense", "images"])
@pytest.mark.parametrize("tolerance", [0.03, None])
def test_threads_predict_and_propagate_as_python_does(calls, net, tolerance):
    def work(seed):
        evaluator, x, out = (
            Evaluator(net, tolerance=tolerance),
            2 * toy_data(300, net.n_inputs, seed=seed)[0],
            np.empty((3, 300, 2)),
        )
        cov = random_covariance(np.random.default_rng(seed), net.n_inputs)
        results = np.empty(2), np.empty((2, 2)), np.empty((net.n_inputs, 2))
        assert calls.predict(evaluator, x * np.nan, out) == 1
        assert calls.propagate(evaluator, x[0] * 1e300, cov, *results) == 1
        assert calls.propagate(evaluator, x[0], -cov, *results) == 1
        assert (
            calls.predict(evaluator, x, out) == calls.propagate(evaluator, x[0], cov, *results) == 0
        )
        p, m = net.predict(x), net.propagate(x[0], cov, tolerance=tolerance)
        assert_close(out, np.array([p.mean, p.epistemic_var, p.noise_var]), 1e-13)
        for actual, expected in zip(results, (m.mean, m.cov, m.cross_cov), strict=True):
            assert_close(actual, expected[0], 1e-13)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(6)))


def test_a_call_allocates_nothing_and_ignores_later_training(calls):
    net, (x, y) = dense([3, 300, 2], dtype="float32"), toy_data(2000)
    evaluator, expected, out = Evaluator(net), net.predict(x).mean, np.empty((3, 2000, 2))
    net.fit(x, y, epochs=1)
    tracemalloc.start()
    calls.predict(evaluator, x, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000  # the caller's two memory views
    assert_close(out[0], expected, 1e-5)


def surrogates():
    x, y = runs(40, noise=0.1)
    yield "runs", x, tg.Surrogate().fit(x, np.column_stack([y, np.exp(y / 40)]))
    frame, y, more = everything()
    yield "a field", np.array([[0.7, 0], [1.6, 2], [1, 1]]), tg.Surrogate().fit(frame, y, **more)


@pytest.mark.slow
def test_threads_evaluate_different_surrogates_as_python_does(calls):
    def work(case):
        name, x, model = case
        evaluator, size = Evaluator(model), model.n_outputs
        out, p = np.empty((3, len(x), size)), model.predict(x)
        assert calls.predict(evaluator, x * np.nan, out) == 1
        assert calls.predict(evaluator, x, out) == 0
        for actual, expected in zip(out, (p.mean, p.epistemic_var, p.noise_var), strict=True):
            assert_close(actual, expected, 1e-5)
        cov = np.diag(np.var(x, axis=0) / 20 * ([1, 0] if name == "a field" else 1))
        results = np.empty(size), np.empty((size, size)), np.empty((x.shape[1], size))
        assert calls.propagate(evaluator, x[0], -cov, *results) == 1
        assert calls.propagate(Evaluator(model, False), x[0], cov, *results) == 1
        assert calls.propagate(evaluator, x[0], cov, *results) == 0
        m = model.propagate(x[0], cov, tolerance=0.003)
        errors = [results[0] - m.mean[0], np.sqrt(np.diag(results[1])) - m.std[0]]
        assert np.all(np.abs(errors) < 0.013 * m.std[0])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, list(surrogates()) * 2))


def test_only_a_network_or_a_fitted_surrogate_is_taken():
    with pytest.raises(TypeError, match="a Network or a Surrogate"):
        Evaluator(small_sampled(tg.MCDropout))
    with pytest.raises((ValueError, RuntimeError), match="fit"):
        Evaluator(tg.Surrogate())
