"""A model of the speed-up on many cores, from times taken on one.

A call is cut into tasks for that many threads, but runs them all on the calling thread. Each task
is timed, and so is the serial remainder. The tasks are then dealt to the cores as their schedule
would deal them. Python's tasks also cannot end before their time under the GIL has passed.

The model knows nothing of memory bandwidth, shared caches or clock speeds, so it is an upper bound.
"""

import contextlib
import functools
import heapq
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pyximport
from harness import Session, dense, median_times, name_of, print_header, print_row, smooth_data
from solvers import HELD_OUT

import tagi_cy as tg
from tagi_cy._core.compile import dense_layers
from tagi_cy._kernels.core import parallel
from tagi_cy._runtime import threads

CORES = 2, 4, 8, 16, 32, 64, 128
# To start and end a parallel loop or map, for each doubling of the threads. These are assumed.
LOOP_SECONDS, MAP_SECONDS = 1e-6, 5e-5
ROWS = 10_000
Call = Callable[[int], Any]  # of the thread count


class Region(NamedTuple):
    elapsed: float
    is_static: bool
    tasks: np.ndarray
    overhead: float
    under_gil: float = 0

    def seconds_on(self, cores: int) -> float:
        ends = [0.0] * cores
        for index, seconds in enumerate(self.tasks.tolist()):
            if self.is_static:
                ends[index % cores] += seconds
            else:
                heapq.heapreplace(ends, ends[0] + seconds)
        return max(*ends, self.under_gil) + self.overhead * math.log2(cores)


@functools.cache
def gil_probe() -> Any:
    pyximport.install()
    import gil_probe

    return gil_probe


@contextlib.contextmanager
def timed_maps(regions: list[Region]) -> Iterator[None]:
    """With an executor that does nothing, the caller takes all the tasks."""
    original, probe, finished = threads.parallel_map, gil_probe(), Future()
    finished.set_result(None)

    def parallel_map(function: Callable, items: Sequence, n_threads: int | None) -> list:
        if min(threads.thread_count(n_threads), len(items)) <= 1:
            return original(function, items, n_threads)
        marks, held = [], probe.seconds()

        def task(item: Any) -> Any:
            marks.append(time.perf_counter())
            return function(item)

        start, results = time.perf_counter(), original(task, items, n_threads)
        marks.append(time.perf_counter())
        tasks, held = np.diff(marks), min(probe.seconds() - held, marks[-1] - marks[0])
        regions.append(Region(marks[-1] - start, False, tasks, MAP_SECONDS, held))
        return results

    class Idle:
        def submit(self, _work: Callable) -> Future:
            return finished

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(threads, "_executor", Idle))
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get("parallel_map") is original:
                stack.enter_context(mock.patch.object(module, "parallel_map", parallel_map))
        yield


def trace(call: Call, cores: int, in_python: bool) -> tuple[float, list[Region]]:
    """The serial remainder, and the parallel regions."""
    regions, loops = [], []
    with timed_maps(regions):
        parallel.time_loops(loops)
        gil_probe().switch(in_python)
        start = time.perf_counter()
        call(cores)
        total = time.perf_counter() - start
        gil_probe().switch(False)
        parallel.time_loops(None)
    regions += [Region(b - a, static, np.array(t), LOOP_SECONDS) for a, b, static, t in loops]
    return total - sum(region.elapsed for region in regions), regions


def bound(call: Call, cores: int, repeats: int, in_python: bool) -> float:
    """Each time is the least of the repeats, as the machine's noise only ever adds."""
    remainders, runs = zip(*(trace(call, cores, in_python) for _ in range(repeats)), strict=True)
    one = many = min(remainders)
    for alike in zip(*runs, strict=True):
        tasks = np.min([region.tasks for region in alike], axis=0)
        region = alike[0]._replace(tasks=tasks, under_gil=min(r.under_gil for r in alike))
        one, many = one + tasks.sum(), many + region.seconds_on(cores)
    return one / many


def on_threads(model: tg.Model, method: str, *args: Any, **options: Any) -> Call:
    def call(n_threads: int) -> Any:
        model.n_threads = n_threads
        return getattr(model, method)(*args, **options)

    return call


def over_rows(widths: tuple[int, ...], method: str, **options: Any) -> Call:
    model = dense(widths)
    if method == "sample":
        model = tg.BayesByBackprop(dense_layers(widths, tg.ReLU()))
    return on_threads(model, method, smooth_data(ROWS, widths[0], 1)[0], **options)


def training() -> Call:
    net, data = dense((256, 512, 512, 16), dtype="float32"), smooth_data(1024, 256, 16)
    return on_threads(net, "fit", *data, 0.05, 4, 256, progress=False)


def one_covariance() -> Call:
    return on_threads(
        dense((64, 1024, 1024, 16)), "propagate", np.zeros(64), std=0.5, tolerance=None
    )


def default_fit() -> Call:
    return on_threads(tg.Surrogate(), "fit", *HELD_OUT[0].latin_hypercube(500, 0), progress=False)


def last_layer_fit(n: int) -> Call:
    return on_threads(tg.Surrogate("last_layer"), "fit", *smooth_data(n, 8, 1), progress=False)


def surrogate_predict() -> Call:
    model = tg.Surrogate().fit(*HELD_OUT[0].latin_hypercube(500, 0), progress=False)
    rows = np.random.default_rng(0).uniform(*model.bounds, (ROWS, model.n_inputs))
    return on_threads(model, "predict", rows)


SMALL, MIDDLE, WIDE = (8, 50, 1), (20, 128, 128, 4), (256, 512, 512, 16)
ROW_CALLS = [(widths, "predict", {}) for widths in (SMALL, MIDDLE, WIDE)]
ROW_CALLS += [(widths, "propagate", {"std": 0.5, "tolerance": None}) for widths in (SMALL, MIDDLE)]
ROW_CALLS += [(WIDE, "propagate", {"std": 0.5, "covariance": "diagonal"})]
ROW_CALLS += [(SMALL, "sample", {}), (MIDDLE, "sample", {}), (WIDE, "sample", {"samples": 10})]
ROW_CALLS += [(widths, "jacobian", {}) for widths in (SMALL, MIDDLE, WIDE)]
KERNELS = {
    f"{method} {name_of(widths)}": functools.partial(over_rows, widths, method, **options)
    for widths, method, options in ROW_CALLS
} | {"fit 256-512-512-16, batch 256": training, "one covariance, width 1,024": one_covariance}
SURROGATES = {
    "Surrogate fit, 500 runs": default_fit,
    "last-layer fit, 100,000 rows": functools.partial(last_layer_fit, 100_000),
    "last-layer fit, 2,000 rows": functools.partial(last_layer_fit, 2000),
    "Surrogate predict": surrogate_predict,
}


def measure(name: str, seconds: float) -> list[float]:
    """The time on one thread, the measured speed-up on two, and the bounds."""
    call = (KERNELS | SURROGATES)[name]()
    one, two = median_times([functools.partial(call, count) for count in (1, 2)], seconds)
    repeats = int(np.clip(3 * seconds / one, 3, 20))
    return [one, one / two, *(bound(call, n, repeats, name in SURROGATES) for n in CORES)]


def main(session: Session) -> None:
    print_header(
        "Speed-up, modelled from one thread",
        *("call", "one thread, ms", "measured on 2", *map(str, CORES)),
    )
    for name in list(KERNELS)[:2] if session.quick else KERNELS | SURROGATES:
        one, *gains = session.row(
            f"scaling-{name}", functools.partial(measure, name, session.seconds)
        )
        print_row(name, 1e3 * one, *gains)
