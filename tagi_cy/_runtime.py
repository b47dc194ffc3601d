"""The instruction set and the threads that the kernels run on."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import scipy
from numpy.typing import NDArray

from tagi_cy._kernels import cpu, crew, team
from tagi_cy._limits import usable_cores
from tagi_cy._types import Array
from tagi_cy._version import __version__

T = TypeVar("T")


def instruction_set() -> str:
    """The best that the processor has, unless TAGI_CY_SIMD names another."""
    available = cpu.instruction_sets()
    chosen = os.environ.get("TAGI_CY_SIMD") or available[-1]
    if chosen not in available:
        raise ValueError(f"TAGI_CY_SIMD is {chosen!r}, but this CPU has {', '.join(available)}.")
    return chosen


def kernel_table(dtype: np.dtype[Any]) -> object:
    module = importlib.import_module(f"tagi_cy._kernels.simd.{instruction_set()}")
    return getattr(module, dtype.name)


@functools.cache
def _blas_libraries() -> list[Any]:
    """Found once: the search takes milliseconds. NumPy's and SciPy's are loaded by now."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


Limit = tuple[Callable[[], int], Callable[[int], object]]  # reads it, and sets it


@functools.cache
def _blas_limits() -> tuple[list[Limit], list[Limit]]:
    """Those that hold for the whole process, and those that hold for the calling thread."""
    shared, own = [], []
    for blas in _blas_libraries():
        limit: Limit = blas.get_num_threads, blas.set_num_threads
        if blas.internal_api == "mkl" or getattr(blas, "threading_layer", "") == "openmp":
            own.append(limit)
            continue
        if blas.internal_api == "openblas":
            # threadpoolctl 3.8 gives this limit to the first thread that sets it, and ignores all
            # others from then on. Here any thread may be first in or last out.
            name = next(name for name in blas.check_symbols if hasattr(blas.dynlib, name))
            limit = limit[0], getattr(blas.dynlib, name.replace("_get_", "_set_"))
        shared.append(limit)
    return shared, own


class _Hold:
    """The first user in sets the limits to one, and the last one out restores them."""

    def __init__(self) -> None:
        self.users = 0
        self.host_limits: list[tuple[Callable[[int], object], int]] = []

    def enter(self, limits: list[Limit]) -> None:
        if self.users == 0:
            self.host_limits = [(set_limit, limit()) for limit, set_limit in limits]
            for set_limit, _ in self.host_limits:
                set_limit(1)
        self.users += 1

    def leave(self) -> None:
        self.users -= 1
        while self.users == 0 and self.host_limits:
            set_limit, limit = self.host_limits.pop()
            set_limit(limit)


class _ThreadHold(threading.local, _Hold):
    host_openmp = 0  # a BLAS on OpenMP shares that limit, which is also our default

    def __init__(self) -> None:
        _Hold.__init__(self)


class _SerialBlas:
    """Holds BLAS to one thread, whose own pool would fight ours and change the order of sums."""

    def __init__(self) -> None:
        self.lock, self.process, self.thread = threading.Lock(), _Hold(), _ThreadHold()

    def openmp_threads(self) -> int:
        return self.thread.host_openmp if self.thread.users else crew.openmp_threads()

    def __enter__(self) -> None:
        shared, own = _blas_limits()
        self.thread.host_openmp = self.openmp_threads()
        self.thread.enter(own)
        with self.lock:
            self.process.enter(shared)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.process.leave()
        self.thread.leave()


serial_blas = _SerialBlas()
_forked = False


def _after_fork() -> None:
    """GNU OpenMP is unsafe after a fork, and the threads that held the BLAS limit are gone."""
    global _forked
    _forked = True
    serial_blas.lock = threading.Lock()
    serial_blas.process.users = 1 + serial_blas.thread.users
    serial_blas.process.leave()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def thread_count(requested: int | None) -> int:
    if _forked or not crew.has_openmp:
        return 1
    return requested or min(serial_blas.openmp_threads(), usable_cores())


def run_kernel(kernel: Callable[..., T], work: float, n_threads: int | None, *args: Any) -> T:
    """Call kernel(*args, threads). Work too small for threads or BLAS skips their set-up."""
    if work < team.threaded_work:
        return kernel(*args, 1)
    with serial_blas:
        return kernel(*args, thread_count(n_threads))


def show_config() -> None:
    """Print the instruction set, threads and BLAS that are in use."""
    libraries = [
        f"{blas.internal_api} {blas.version} ({getattr(blas, 'architecture', 'any processor')})"
        for blas in _blas_libraries()
    ]
    rows = {
        "tagi_cy": __version__,
        "instruction set": f"{instruction_set()} (of {', '.join(cpu.instruction_sets())})",
        "OpenMP": "yes" if crew.has_openmp else "no",
        "default threads": thread_count(None),
        "BLAS": ", ".join(libraries) or "not visible to threadpoolctl",
        "NumPy": np.__version__,
        "SciPy": scipy.__version__,
    }
    for name, value in rows.items():
        print(f"{name:<17}{value}")


def parallel_map(
    function: Callable[[Any], T], items: Sequence[Any], n_threads: int | None
) -> list[T]:
    """Threads for short tasks that release the GIL. An interrupt drops those not yet started."""
    workers = min(thread_count(n_threads), len(items))
    with serial_blas:
        if workers <= 1:
            return [function(item) for item in items]

        results: list[Any] = [None] * len(items)

        def task(index: int) -> None:
            with serial_blas:
                results[index] = function(items[index])

        team.call_each(task, len(items), workers)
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
