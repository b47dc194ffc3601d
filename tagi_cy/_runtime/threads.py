"""How many threads a call gets: OpenMP's in the kernels, and an executor's for Python's tasks."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tagi_cy._kernels.core import parallel
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._runtime.limits import usable_cores
from tagi_cy._utils.types import Array

MOST_THREADS = 1024
EXECUTOR_SECONDS = 5  # for which its threads are kept for further calls


class _Running(threading.local):
    errors: list[BaseException] | None = None  # of the map whose task this thread is in


_running = _Running()
_executors: weakref.WeakSet[futures.ThreadPoolExecutor] = weakref.WeakSet()
_forked = False


def _after_fork() -> None:
    """GNU OpenMP is unsafe after a fork."""
    global _forked
    _forked = True
    serial_blas.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def thread_count(requested: int | None) -> int:
    """One within a task of `parallel_map`, whose other tasks have the other cores."""
    if _forked or not parallel.has_openmp or _running.errors is not None:
        return 1
    return requested or min(serial_blas.openmp_threads(), usable_cores())


def run_kernel[T](kernel: Callable[..., T], work: float, n_threads: int | None, *args: Any) -> T:
    """Call kernel(*args, threads). Work too small for threads or BLAS skips their set-up."""
    if work < parallel.threaded_work:
        return kernel(*args, 1)
    with serial_blas:
        return kernel(*args, thread_count(n_threads))


def _unbind() -> None:
    """A new thread inherits the one core that OMP_PROC_BIND has given its parent."""
    if sys.platform == "linux" and (processors := parallel.placed_processors()):
        os.sched_setaffinity(0, processors)


def _executor() -> futures.ThreadPoolExecutor:
    """Its threads start as they are needed, and end once neither the timer nor a call holds it."""
    for executor in _executors.copy():
        return executor
    executor = futures.ThreadPoolExecutor(MOST_THREADS, "tagi_cy", _unbind)
    timer = threading.Timer(EXECUTOR_SECONDS, [executor].clear)
    timer.daemon = True
    timer.start()
    _executors.add(executor)
    return executor


def check_cancelled() -> None:
    """For a long task of `parallel_map`, since only the main thread sees Ctrl-C."""
    if _running.errors:
        raise futures.CancelledError


def parallel_map[T](
    function: Callable[[Any], T], items: Sequence[Any], n_threads: int | None
) -> list[T]:
    """For tasks that release the GIL, begun in their order by the caller and the executor. An
    error or an interrupt drops those not yet begun."""
    workers = min(thread_count(n_threads), len(items))
    results: list[Any] = [None] * len(items)
    if workers <= 1:
        with serial_blas:
            for index, item in enumerate(items):
                check_cancelled()
                results[index] = function(item)
        return results
    waiting, errors = iter(range(len(items))), list[BaseException]()
    started: list[futures.Future[None]] = []

    def work() -> None:
        _running.errors = errors
        try:
            with serial_blas:
                for index in waiting:
                    check_cancelled()
                    results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)
        finally:
            _running.errors = None

    with serial_blas:
        try:
            with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no threads
                executor = _executor()
                started.extend(executor.submit(work) for _ in range(workers - 1))
            work()
            futures.wait(started)
        except BaseException as error:
            errors.append(error)
            futures.wait(started)
    if errors:
        raise errors[0]
    return results


def map_rows(
    function: Callable[[Any], tuple[Array, ...]], x: NDArray[Any], block: int, n_threads: int | None
) -> tuple[Array, ...]:
    """A row-wise function, on that many rows at a time so that its scratch stays small."""
    block = max(block, 1)
    if len(x) <= block:
        return function(x)
    whole: dict[int, Array] = {}

    def fill(first: int) -> None:
        for index, part in enumerate(function(x[first : first + block])):
            if index not in whole:  # of two threads that get here, one's array is kept
                whole.setdefault(index, np.empty((len(x), *part.shape[1:]), part.dtype))
            whole[index][first : first + block] = part

    parallel_map(fill, range(0, len(x), block), n_threads)
    return tuple(whole[index] for index in range(len(whole)))
