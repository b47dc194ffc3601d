"""A fit's progress in a file, so that the same job, started again, goes on from there."""

import copy
import hashlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tagi_cy._io.archive import read_archive, reading, write_archive
from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import State

PathLike = str | os.PathLike[str]


def fingerprint(*values: Any) -> str:
    """Of trees of plain values and arrays."""
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, dict):
            add(list(value.items()))
        elif isinstance(value, list | tuple):
            for item in (len(value), *value):
                add(item)
        elif isinstance(value, np.ndarray) and value.ndim:
            add(value.shape)
            for rows in check.slabs(len(value), math.prod(value.shape[1:])):
                digest.update(np.ascontiguousarray(value[rows]).data)
        else:
            digest.update(repr(value).encode())

    add(values)
    return digest.hexdigest()[:24]


class Checkpoint:
    """Rank 0 reads and writes. `job` is what this rank starts from; another job's file is never
    resumed or overwritten."""

    def __init__(self, path: PathLike, seconds: float, kind: str, job: Any, ranks: Ranks) -> None:
        self.path, self.kind, self.ranks = Path(path), kind, ranks
        self.seconds = check.real_number(seconds, "checkpoint_seconds", least=0)
        self.job = fingerprint(ranks.gather(fingerprint(kind, job)))
        self.due = -math.inf  # the first chance is taken, which shows a bad path early

    def _read(self) -> State | None:
        if self.ranks.rank or not self.path.exists():
            return None
        with reading(self.path) as file:
            state = read_archive(file)[1]
        if state.get("job") != self.job:
            raise ValueError(
                f"{self.path} is not a checkpoint of this model, data, settings and number of "
                "ranks. Name another file, or remove it to start afresh."
            )
        return state

    def load(self) -> State | None:
        return self.ranks.first(self.ranks.together(self._read))

    def offer(self, state: Callable[[], State], last: bool = False) -> None:
        def write() -> None:
            if self.ranks.rank == 0 and (last or time.monotonic() >= self.due):
                write_archive(self.path, self.kind, state() | {"job": self.job})
                self.due = time.monotonic() + self.seconds

        self.ranks.together(write)


class Journal:
    """For a job that is a fixed sequence of costly steps: those that are on file are not redone."""

    def __init__(self, store: Checkpoint, start: State, entries: list[Any]) -> None:
        self.store, self.start, self.entries, self.position = store, start, entries, 0

    def step(self, work: Callable[[], Any]) -> Any:
        """The work's result, which is a tree of plain values and arrays."""
        if self.position == len(self.entries):
            self.entries.append(copy.deepcopy(work()))
            self.store.offer(lambda: self.start | {"journal": self.entries})
        self.position += 1
        return copy.deepcopy(self.entries[self.position - 1])
