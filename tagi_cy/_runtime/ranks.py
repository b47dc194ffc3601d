"""The processes that train one model together. A lone process is the case of one rank."""

import contextlib
import itertools
import math
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tagi_cy._kernels.core.parallel import processors
from tagi_cy._runtime.limits import cpu_quota, memory_limits, share_memory
from tagi_cy._runtime.threads import thread_count
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array

MESSAGE = 2**24  # numbers that are summed at a time
SHORT = 2**15  # numbers from all ranks, few enough for each rank to add them all


def _plain_kind(error: BaseException) -> type[BaseException]:
    """Its nearest built-in class that can be made from a message alone."""
    for kind in type(error).__mro__:
        if kind.__module__ == "builtins":
            with contextlib.suppress(TypeError):
                return type(kind(""))
    raise AssertionError


class Ranks:
    """Every rank must call the same methods in the same order."""

    def __init__(self, comm: Any = None) -> None:
        self.comm, self.rank, self.size = None, 0, 1
        if comm is not None:
            self.mpi = import_extra("mpi4py.MPI", "mpi")
            if not isinstance(comm, self.mpi.Intracomm):
                raise TypeError(f"comm must be an mpi4py communicator, not {comm!r}.")
            self.rank, self.size = comm.Get_rank(), comm.Get_size()
            self.comm = comm if self.size > 1 else None
            # The plain methods fail past 2 GiB before MPI 4. These do not, but send more messages.
            self.large = import_extra("mpi4py.util.pkl5", "mpi").Intracomm(comm)
            share_memory(Counter(n for names in self._on_this_host(memory_limits()) for n in names))

    def _on_this_host[T](self, value: T) -> list[T]:
        host = socket.gethostname()
        return [other for name, other in self.gather((host, value)) if name == host]

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value."""
        return [value] if self.comm is None else list(self.comm.allgather(value))

    def first[T](self, value: T) -> T:
        """Rank 0's value. Different processors round differently, and must not decide apart."""
        return value if self.comm is None else self.large.bcast(value if self.rank == 0 else None)

    def stack(self, rows: NDArray[Any]) -> NDArray[Any]:
        return rows if self.comm is None else np.concatenate(self.large.allgather(rows))

    def ends(self, table: Array) -> tuple[Array, Array]:
        """Each column's least and greatest value, over the rows of all ranks."""
        empty = np.full((2, table.shape[1]), [[np.inf], [-np.inf]])
        own = np.array([table.min(axis=0), table.max(axis=0)]) if len(table) else empty
        return self.widest(own)

    def widest(self, ends: Array) -> tuple[Array, Array]:
        """From each rank's least and greatest values (2, columns), those of all."""
        every = np.array(self.gather(ends), float)
        return every[:, 0].min(axis=0), every[:, 1].max(axis=0)

    def own_part(self, count: int) -> slice:
        """Where this rank's rows, which are that many, lie among the stacked ones."""
        first = sum(self.gather(count)[: self.rank])
        return slice(first, first + count)

    def add_in_place(self, array: Array) -> None:
        """In the order of the ranks. MPI's own reductions may choose another from one job to the
        next, and so would round differently after a resume."""
        for first in range(0, len(array) if self.comm else 0, MESSAGE):
            self._add(self.comm, array[first : first + MESSAGE])

    def _add(self, comm: Any, array: Array) -> None:
        if len(array) * self.size <= SHORT:
            comm.Allgather(array, terms := np.empty((self.size, len(array)), array.dtype))
            np.add.reduce(terms, out=array)
            return
        # Each rank sums one part.
        edges = [len(array) * rank // self.size for rank in range(self.size + 1)]
        counts = [end - start for start, end in itertools.pairwise(edges)]
        terms = np.empty((self.size, counts[self.rank]), array.dtype)
        comm.Alltoallv([array, counts], terms)
        np.add.reduce(terms, out=array[edges[self.rank] : edges[self.rank + 1]])
        comm.Allgatherv(self.mpi.IN_PLACE, [array, counts])

    def total(self, values: Any) -> Array:
        result = np.array(values, float, order="C")
        self.add_in_place(result.reshape(-1))
        return result

    def together[T](self, work: Callable[[], T]) -> T:
        """The work's result on this rank. If it fails on any rank, it raises on all."""
        if self.comm is None:
            return work()
        try:
            result = work()
        except BaseException as error:
            self.gather((_plain_kind(error), str(error)))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise failure[0](f"On rank {rank}: {failure[1]}")
        return result

    def agree(self, value: Any, what: str) -> None:
        first, *others = self.gather(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(f"Ranks 0 and {rank} differ in {what}: {first} and {other}.")

    def spread[T](
        self, function: Callable[[Sequence[Any]], Sequence[T]], items: Sequence[Any]
    ) -> list[T]:
        """function(items), with each rank computing a contiguous part."""
        edges = [len(items) * rank // self.size for rank in (self.rank, self.rank + 1)]
        mine = items[edges[0] : edges[1]]
        parts = self.gather(self.together(lambda: function(mine) if len(mine) else []))
        return [result for part in parts for result in part]

    def threads(self, requested: int | None) -> int | None:
        """Unless a number is requested, this rank's share of the cores that it may run on."""
        if self.comm is None:
            return requested
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
        neighbours = self._on_this_host(list(cores))
        users = Counter(core for used in neighbours for core in used)
        # A thread that OpenMP has bound shows one core, which then stands for all of the rank's.
        share = sum(1 / users[core] for core in cores) * processors() / len(cores)
        share = min(share, cpu_quota() / len(neighbours))
        return requested or max(1, min(thread_count(None), math.floor(share + 1e-9)))


ALONE = Ranks()
