"""Holds BLAS to one thread while our own threads run."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from tagi_cy._kernels.core import parallel


@functools.cache
def blas_libraries() -> list[Any]:
    """Found once: the search takes milliseconds. NumPy's and SciPy's are loaded by now."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


Limit = tuple[Callable[[], int], Callable[[int], object]]  # reads it, and sets it


@functools.cache
def _blas_limits() -> tuple[list[Limit], list[Limit]]:
    """Those that hold for the whole process, and those that hold for the calling thread."""
    shared, own = [], []
    for blas in blas_libraries():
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
        return self.thread.host_openmp if self.thread.users else parallel.openmp_threads()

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

    def after_fork(self) -> None:
        """The other threads that held the limit are gone."""
        self.lock = threading.Lock()
        self.process.users = 1 + self.thread.users
        self.process.leave()


serial_blas = _SerialBlas()
