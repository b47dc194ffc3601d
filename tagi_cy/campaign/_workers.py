"""One run, wherever it is made; and the local processes that make runs by default."""

import contextlib
import errno
import multiprocessing
import os
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy.campaign._command import LOG, Command
from tagi_cy.campaign._journal import RESULT, Record, read_json, store
from tagi_cy.campaign._processes import Interrupted, ending, locked, require_wanted, supervise

type Simulator = Callable[[dict[str, Any]], Any]
LEAST_FREE = 2**20  # bytes, below which a failure is put down to the disk
UNNAMED = ""  # the key of a simulator's one number


class Job(NamedTuple):
    folder: Path
    values: dict[str, Any]
    stop: Path


def flattened(result: Any) -> dict[str, float]:
    """Each number by name. Those of a curve are numbered."""
    found = {}
    for name, value in result.items() if isinstance(result, Mapping) else [(UNNAMED, result)]:
        if value is None:
            raise ValueError(f"The simulator gave None for {name or 'its result'}.")
        array = check.as_doubles(value, f"The output {name}".strip())
        if array.ndim == 0:
            found[str(name)] = float(array)
        else:
            found |= {f"{name or 'y'}_{k}": a for k, a in enumerate(array.ravel().tolist())}
    if not found:
        raise ValueError("The simulator gave no outputs.")
    for name in (name for name, value in found.items() if not np.isfinite(value)):
        raise ValueError(f"{name or 'The result'} is {found[name]}.")
    return found


def _failure(folder: Path, error: BaseException) -> Record:
    """A full disk, or a broken file system, says nothing about these inputs."""
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT) or shutil.disk_usage(folder).free < LEAST_FREE:
        raise OSError(number or errno.ENOSPC, "The disk is full", str(folder)) from error
    with (folder / LOG).open("a", encoding="utf-8", errors="replace") as log:
        traceback.print_exception(error, file=log)
    return {"error": f"{type(error).__name__}: {error}"[:1000]}


def perform(simulator: Simulator, job: Job) -> Record:
    """A worker of an earlier start may still be at this run, and then its result is awaited."""
    folder, values, stop = job
    with locked(folder / "run.lock", lambda: require_wanted(stop)):
        if record := read_json(folder / RESULT):
            return dict(record)
        require_wanted(stop)
        start = time.time()
        try:
            if isinstance(simulator, Command):
                result = simulator.run_in(folder, values, int(folder.name), stop)
            else:
                result = simulator(dict(values))
            record = {"outputs": flattened(result)}
        except Interrupted:
            raise
        except (Exception, SystemExit) as error:
            record = _failure(folder, error)
        record |= {"start": start, "end": time.time()}
        with contextlib.suppress(OSError):  # the campaign then tries, from what is returned
            store(folder, record)
        return dict(record)


_simulator: Simulator  # of this local worker


def _start_worker(simulator: Simulator, parent: int) -> None:
    global _simulator
    _simulator = simulator
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 1, 1)


def _child(job: Job, pipe: Any) -> None:
    """In a session of its own, it finishes and stores its run even if the campaign is killed."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if not isinstance(_simulator, Command):
        sys.stdout = sys.stderr = log = (job.folder / LOG).open("a", 1, "utf-8", "replace")
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
    try:
        answer: Any = perform(_simulator, job)
    except (Interrupted, OSError) as error:
        answer = error
    with contextlib.suppress(OSError):
        pipe.send(answer)


def _isolated(job: Job) -> Record:
    """In a process of its own, so that a crash is known to be this run's, and ends no other."""
    context, start, answers = multiprocessing.get_context("fork"), time.time(), list[Any]()
    reader, writer = context.Pipe(duplex=False)
    (child := context.Process(target=_child, args=(job, writer))).start()
    writer.close()

    def has_ended(seconds: float) -> bool:
        with contextlib.suppress(EOFError):
            if not answers and child.is_alive() and not reader.poll(seconds):
                return False
            if not answers and reader.poll():
                answers.append(reader.recv())
        child.join(seconds)
        return child.exitcode is not None

    with reader:  # a Command watches for the stop itself, since its solver has another group
        supervise(
            child.pid or 0, has_ended, None, None if isinstance(_simulator, Command) else job.stop
        )
    if answers and isinstance(answers[0], Exception):
        raise answers[0]
    if record := answers[0] if answers else read_json(job.folder / RESULT):
        return dict(record)
    if (code := child.exitcode or 0) in (-signal.SIGKILL, -signal.SIGTERM):
        raise Interrupted(f"The run {ending(code)}.")
    record = _failure(job.folder, RuntimeError(f"The simulator {ending(code)}."))
    store(job.folder, record := record | {"start": start, "end": time.time()})
    return record


class LocalWorkers:
    """They are forked, so a simulator need not be picklable, nor its script guarded."""

    def __init__(self, simulator: Simulator, count: int) -> None:
        self.settings = (
            count,
            multiprocessing.get_context("fork"),
            _start_worker,
            (simulator, os.getpid()),
        )
        self.pool = ProcessPoolExecutor(*self.settings)

    def submit(self, job: Job) -> Future[Record]:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            try:
                return self.pool.submit(_isolated, job)
            except BrokenExecutor:
                self.pool.shutdown()
                self.pool = ProcessPoolExecutor(*self.settings)
                return self.pool.submit(_isolated, job)
