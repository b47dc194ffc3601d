"""Living in someone else's process: threads, signals, forks, memory and global state."""

import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import tqdm
from support import dense, flat_parameters, toy_data

import tagi_cy as tg
from tagi_cy._kernels.core import parallel
from tagi_cy._runtime import blas, threads
from tagi_cy._runtime import limits as process_limits

needs_openmp = pytest.mark.skipif(not parallel.has_openmp, reason="built without OpenMP")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's interfaces")


def run_python(code, **environment):
    """With this same tagi_cy: -P keeps an unbuilt checkout off the path."""
    result = subprocess.run(
        [sys.executable, "-P", "-c", f"import numpy as np, tagi_cy as tg\n{code}"],
        env=os.environ | {"PYTHONPATH": str(Path(tg.__file__).parents[1])} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def everything(widths, batch_size, **options):
    x, y = toy_data(600, widths[0], widths[-1])
    net = dense(widths, heteroscedastic=True, **options).fit(x, y, None, 1, batch_size)
    results = [flat_parameters(net), net.predict(x).std, net.predict(x[:1]).mean]
    cases = (1, "full", None), (9, "full", None), (600, "diagonal", None), (2, "full", 0.2)
    for n, mode, tolerance in cases:
        moments = net.propagate(x[:n], std=0.5, covariance=mode, tolerance=tolerance)
        results += [moments.cov, moments.cross_cov]
    return np.concatenate([array.ravel() for array in results])


@pytest.mark.parametrize(
    ("widths", "batch_size"),
    [([20, 100, 100, 3], 70), ([200, 400, 300, 4], 300), ([2100, 420, 2], 256)],
    ids=["split by rows", "split by units", "BLAS"],
)
@pytest.mark.slow
def test_the_thread_count_changes_no_bit(widths, batch_size, dtype):
    expected = everything(widths, batch_size, dtype=dtype, n_threads=1)
    for n_threads in 2, 7, 64:
        actual = everything(widths, batch_size, dtype=dtype, n_threads=n_threads)
        np.testing.assert_array_equal(actual, expected)


@needs_openmp
@linux_only
@pytest.mark.parametrize(
    "call",
    [
        "fit(x, x[:, :4], epochs=1, batch_size=128)",
        "predict(x)",
        "propagate(x[0], std=1, tolerance=None)",
    ],
)
def test_large_calls_start_the_threads_and_small_ones_do_not(call):
    output = run_python(f"""
import os
count = lambda: len(os.listdir("/proc/self/task"))
start = count()
for width in 4, 600:
    x = np.ones((2 * width, width))
    net = tg.Network([tg.Linear(width, width), tg.ReLU(), tg.Linear(width, 4)], n_threads=3)
    net.{call}
    print(count() > start)
""")
    assert output.split() == ["False", "True"]


def loops_of(call):
    """The number of iterations in each parallel loop."""
    parallel.time_loops(loops := [])
    try:
        call()
    finally:
        parallel.time_loops(None)
    return [len(seconds) for *_, seconds in loops]


@needs_openmp
@pytest.mark.parametrize("n_threads", [16, 32, 128])
def test_many_rows_have_a_task_for_nearly_every_thread(n_threads):
    net, x = (
        dense([256, 512, 512, 16], dtype="float32", n_threads=n_threads),
        np.ones((10_000, 256)),
    )
    assert loops_of(lambda: net.predict(x))[-1] >= 125


@needs_openmp
def test_a_wide_layer_has_sixteen_tiles():
    net, x = dense([512, 512, 512], dtype="float32", n_threads=16), np.ones((256, 512))
    assert min(loops_of(lambda: net.partial_fit(x, x, 1, batch_size=256))) >= 16


@needs_openmp
@linux_only
def test_the_executors_threads_have_every_core_and_end_when_idle():
    code = """
import os, threading
from tagi_cy._runtime import threads
threads.EXECUTOR_SECONDS, both = 0.1, threading.Barrier(2)
cores = lambda _: (both.wait(), len(os.sched_getaffinity(0)))[1]
print(max(threads.parallel_map(cores, range(2), 2)))
for thread in threading.enumerate()[1:]:
    thread.join()
"""
    assert int(run_python(code, OMP_PROC_BIND="true")) == len(os.sched_getaffinity(0))


def test_tasks_still_run_while_python_exits():
    code = """
import atexit
atexit.register(lambda: print(tg._runtime.threads.parallel_map(abs, [-1, -2], 2)))
"""
    assert run_python(code) == "[1, 2]\n"


@needs_openmp
def test_an_error_ends_the_tasks_that_ask():
    def task(index):
        both.wait()
        assert threads.thread_count(8) == 1
        while index:
            threads.check_cancelled()
        raise KeyboardInterrupt

    both = threading.Barrier(2)
    with pytest.raises(KeyboardInterrupt):
        threads.parallel_map(task, range(2), 2)


@needs_openmp
@pytest.mark.parametrize(
    "setting", ["OMP_THREAD_LIMIT=1", "OMP_DYNAMIC=true", "OMP_PROC_BIND=true"]
)
@pytest.mark.slow
def test_openmps_settings_change_no_result(setting):
    code = """
net = tg.Network([tg.Linear(90, 200), tg.ReLU(), tg.Linear(200, 4)], n_threads=5)
x = np.random.default_rng(0).normal(size=(900, 90))
print(net.fit(x, x[:, :4], None, 1, 100).predict(x).std.sum().hex())
print(tg._runtime.threads.thread_count(None))
"""
    assert run_python(code, **dict([setting.split("=")])) == run_python(code)


def test_tasks_on_threads_run_once_each_and_pass_their_error_on():
    calls = []
    assert threads.parallel_map(lambda k: calls.append(k) or -k, range(500), 7) == [
        -k for k in range(500)
    ]
    assert sorted(calls) == list(range(500))
    with pytest.raises(ZeroDivisionError):
        threads.parallel_map(lambda k: 1 / (k - 333), range(500), 7)
    tiny = threads.parallel_map(lambda _: np.float64(1e-300) * np.float64(1e-20), range(500), 3)
    assert min(tiny) > 0


def test_two_processes_give_the_same_bits_and_leave_numpys_generator_alone():
    code = """
state = repr(np.random.get_state())
x = np.random.default_rng(0).normal(size=(200, 3))
for seed in 5, 6:
    net = tg.Network([tg.Linear(3, 20), tg.GELU(), tg.Linear(20, 1)], seed=seed)
    print(net.fit(x, x[:, 0], epochs=3).predict(x[:9]).std.tobytes().hex())
assert state == repr(np.random.get_state())
"""
    first, second = run_python(code), run_python(code)
    assert first == second
    assert len(set(first.split())) == 2


def test_threads_predict_at_once_and_the_hosts_state_survives():
    net, x = dense([30, 200, 200, 2]), toy_data(3000, 30)[0]
    sizes = [1, 3000, 17, 800] * 8
    expected = {n: net.predict(x[:n]).std for n in set(sizes)}
    with threadpoolctl.threadpool_limits(2):
        limits = threadpoolctl.threadpool_info()
        with ThreadPoolExecutor(4) as pool:
            for n, std in zip(
                sizes, pool.map(lambda n: net.predict(x[:n]).std, sizes), strict=True
            ):
                np.testing.assert_array_equal(std, expected[n])
        net.fit(x, x[:, :2], epochs=1).propagate(x[:3], std=1)
        assert threadpoolctl.threadpool_info() == limits
    assert np.float64(1e-300) * np.float64(1e-20) > 0  # denormals are not flushed


@needs_openmp
def test_the_default_thread_count_follows_the_limits():
    assert threads.thread_count(None) == min(
        parallel.openmp_threads(), process_limits.usable_cores()
    )
    with threadpoolctl.threadpool_limits(1):
        assert threads.thread_count(None) == 1
    assert "default threads  1\n" in run_python("tg.show_config()", OMP_NUM_THREADS="1")


@linux_only
def test_the_default_thread_count_follows_affinity():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); tg.show_config()"
    assert "default threads  1\n" in run_python(code)


def use_cgroups(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(process_limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(process_limits, "CGROUP_MEMBERSHIP", tmp_path / "membership")


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, np.inf),
    ],
)
def test_cgroup_quotas_are_read(membership, files, quota, tmp_path, monkeypatch):
    use_cgroups(files | {"membership": membership}, tmp_path, monkeypatch)
    monkeypatch.setattr(process_limits, "cpu_quota", process_limits.cpu_quota.__wrapped__)
    assert process_limits.cpu_quota() == quota
    assert 1 <= threads.thread_count(None) <= np.ceil(quota)


@linux_only
def test_memory_limits_are_read_and_shared_between_ranks(tmp_path, monkeypatch):
    files = {
        "membership": "4:memory:/job/task",
        "memory/job/memory.stat": "cache 12\nhierarchical_memory_limit 8000000",
        "memory/job/task/memory.limit_in_bytes": "3000000",
    }
    use_cgroups(files, tmp_path, monkeypatch)
    monkeypatch.setattr(process_limits, "memory_limits", process_limits.memory_limits.__wrapped__)
    monkeypatch.setattr(process_limits, "_users", Counter())
    assert process_limits.memory_limit() == 3e6
    for ranks in 4, 2:  # a part of the job's ranks frees nothing
        process_limits.share_memory(Counter({str(tmp_path / "memory/job"): ranks}))
        assert process_limits.memory_limit() == 2e6


def test_the_instruction_set_can_be_chosen(monkeypatch, capsys):
    monkeypatch.setenv("TAGI_CY_SIMD", "baseline")
    tg.show_config()
    assert "instruction set  baseline" in capsys.readouterr().out
    monkeypatch.setenv("TAGI_CY_SIMD", "avx9")
    with pytest.raises(ValueError, match="this CPU has baseline"):
        dense([1, 1])


def train_more(net):
    x, y = toy_data(300, 30)
    return net.fit(x, y, epochs=1, batch_size=100).predict(x).std


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "method", sorted({"spawn", "fork"} & set(multiprocessing.get_all_start_methods()))
)
def test_a_worker_process_goes_on_identically(method):
    net = dense([30, 200, 200, 2], n_threads=2)
    train_more(net)  # so that OpenMP's threads exist before the fork
    with multiprocessing.get_context(method).Pool(1) as pool:
        std = pool.apply_async(train_more, [net]).get(timeout=60)
    np.testing.assert_array_equal(std, train_more(net))


ENDLESS_CALLS = {
    "tiny steps": ([3, 5, 2], lambda net, x: net.fit(x[:9], x[:9, :2], epochs=10**12)),
    "one huge batch": ([3, 1500, 1500, 2], lambda net, x: net.fit(x, x[:, :2], None, 1, len(x))),
    "predict": ([3, 1500, 1500, 2], lambda net, x: net.predict(x)),
    "propagate": ([3, 300, 300, 2], lambda net, x: net.propagate(x, std=1, tolerance=None)),
    "one tight point": (
        [3, 300, 300, 2],
        lambda net, x: net.propagate(x[0], std=1, tolerance=1e-5),
    ),
}


@pytest.mark.parametrize("name", ENDLESS_CALLS)
def test_ctrl_c_stops_a_long_call_and_leaves_a_usable_model(name):
    widths, call = ENDLESS_CALLS[name]
    net, x = dense(widths), np.broadcast_to([0.1, 0.2, 0.3], (3_000_000, 3))
    limits = threadpoolctl.threadpool_info()
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        call(net, x)
    assert threadpoolctl.threadpool_info() == limits
    assert np.all(net.partial_fit(x[:2], x[:2, :2]).predict(x[:2]).std > 0)


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    bar = tqdm.tqdm
    monkeypatch.setattr(bar, "monitor_interval", 0)
    monkeypatch.setattr(tqdm, "tqdm", lambda **kw: bar(**kw | {"delay": 0, "mininterval": 0}))
    outputs = []
    for stream, wanted in (Terminal(), True), (Terminal(), False), (io.StringIO(), True):
        monkeypatch.setattr(sys, "stderr", stream)
        dense([3, 200, 200, 2]).fit(*toy_data(8000), epochs=1, progress=wanted)
        outputs.append(stream.getvalue())
    assert "100%" in outputs[0]
    assert outputs[0].count("%") > 3
    assert outputs[1:] == ["", ""]


@pytest.fixture
def traced():
    """The kernels take all their memory through NumPy, so it is all traced."""
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


@pytest.mark.slow
def test_many_calls_of_varying_size_leave_memory_flat(traced):
    net, (x, y) = dense([3, 20, 2]), toy_data(100)
    for call in range(3400):
        n = 1 + call * 7 % 100
        net.partial_fit(x[:n], y[:n]).predict(x[:n])
        net.propagate(x[:n], np.eye(3))
        if call == 99:
            early = traced()[0]
    assert traced()[0] - early < 200_000


@pytest.mark.parametrize("kind", [np.float32, np.int8])
def test_a_million_rows_need_little_beyond_the_results(kind, traced):
    x = np.broadcast_to(np.ones(40, kind), (1_000_000, 40))
    results = 3 * dense([40, 50, 1]).predict(x).mean.nbytes
    assert traced()[1] - results < 20e6


def test_propagation_scratch_does_not_grow_with_the_points(traced):
    dense([2, 200, 1], n_threads=2).propagate(np.zeros((5000, 2)), std=1, rule="lambda")
    assert traced()[1] < 2 * (4 * 200**2 * 8)


def test_any_thread_may_hold_blas_to_one_thread():
    def limits():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}

    def inside():
        with blas.serial_blas:
            return limits()

    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        assert (inside(), pool.submit(inside).result(), limits()) == ({1}, {1}, {2})


def test_a_blas_with_a_limit_for_each_thread_is_held_in_each(monkeypatch):
    own = threading.local()
    limit = lambda: getattr(own, "limit", 5), lambda count: setattr(own, "limit", count)
    monkeypatch.setattr(blas, "_blas_limits", lambda: ([], [limit]))
    assert threads.parallel_map(lambda _: limit[0](), range(8), 3) == [1] * 8
    assert limit[0]() == 5
