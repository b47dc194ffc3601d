"""Jobs that are killed, and tables that do not fit in memory."""

import multiprocessing
import time
import tracemalloc

import numpy as np
import pytest
from support import dense, small_sampled, toy_data

import tagi_cy as tg
from tagi_cy._runtime import limits

multiprocessing.set_forkserver_preload(["tagi_cy", "scipy.stats", "pytest"])
X, Y = toy_data(150)
JOBS = {
    "network": (lambda: dense([3, 20, 2]), {"epochs": 40}),
    "hypermodel": (lambda: small_sampled(tg.Hypermodel), {"epochs": 30}),
    "full": (lambda: tg.Surrogate(iterations=24, members=2), {}),
    "last_layer": (lambda: tg.Surrogate("last_layer", hidden=8, iterations=40), {}),
}


def job(name, path):
    make, options = JOBS[name]
    return make().fit(X, Y, **options, checkpoint=path, checkpoint_seconds=0)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_a_job_that_is_killed_again_and_again_ends_as_one_left_alone(name, tmp_path):
    path, expected = tmp_path / "job.tagi", job(name, None).predict(X)

    def version():
        return path.stat().st_mtime_ns if path.exists() else None

    for delay in 0, 0.003, 0.011:
        seen, process = version(), multiprocessing.Process(target=job, args=(name, path))
        process.start()
        while version() == seen and process.is_alive():
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
        process.join()
        tg.load(path)
    for model in job(name, path), job(name, path), tg.load(path):
        np.testing.assert_array_equal(model.predict(X).mean, expected.mean)
        np.testing.assert_array_equal(model.predict(X).std, expected.std)


@pytest.mark.parametrize("name", ["network", "full"])
@pytest.mark.slow
def test_a_finished_job_is_not_done_again(name, tmp_path):
    job(name, path := tmp_path / "job.tagi")
    written = path.stat().st_mtime_ns
    job(name, path)
    assert path.stat().st_mtime_ns == written


def test_another_jobs_file_is_neither_resumed_nor_replaced(tmp_path):
    job("network", path := tmp_path / "job.tagi")
    content = path.read_bytes()
    for model, y in (dense([3, 20, 2]), -Y), (dense([3, 20, 2], seed=1), Y), (tg.Surrogate(), Y):
        with pytest.raises(ValueError, match="not a checkpoint of this model"):
            model.fit(X, y, checkpoint=path)
    with pytest.raises(ValueError, match="further than 3 epochs"):
        dense([3, 20, 2]).fit(X, Y, epochs=3, checkpoint=path)
    assert path.read_bytes() == content


@pytest.mark.slow
def test_a_table_of_over_a_gibibyte_streams_with_each_row_once(tmp_path):
    n, width = 70_001, 4096
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (n, width))  # sparse
    y = np.sqrt(np.arange(n, dtype=float))
    net = tg.Network([tg.Linear(width, 1)], dtype="float32", calibrate=False)
    net.layers[0].weight_var = net.layers[0].bias_var = net.layers[0].bias_mean = 0
    tracemalloc.start()
    net.fit(x, y, 1.0, epochs=1, batch_size=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e7
    assert net.history[0, 0] ** 2 == pytest.approx((n - 1) / 2, rel=1e-11)


@pytest.mark.slow
def test_a_surrogate_keeps_its_copies_of_a_large_table_in_files(monkeypatch):
    x, y = toy_data(60_000, 100, 1)
    model = tg.Surrogate("last_layer", hidden=4, iterations=1, heteroscedastic=False)
    expected = model.fit(x, y).predict(x[:5]).std
    monkeypatch.setattr(limits, "memory_limit", lambda: 1e8)
    tracemalloc.start()
    actual = model.fit(x, y).predict(x[:5]).std
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(actual, expected)
    assert peak < x.nbytes
