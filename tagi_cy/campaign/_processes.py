"""Locks that end with their holder, and process groups that end when they must."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO
lazy import fcntl

POLL, GRACE = 0.2, 2.0  # seconds


class Interrupted(Exception):
    """The run was ended from outside, so it has neither a result nor a failure."""


@contextlib.contextmanager
def locked(path: Path, if_held: Callable[[], None]) -> Iterator[IO[str]]:
    """If another holds it, `if_held` is called until it is free."""
    with path.open("a+") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if_held()
                time.sleep(POLL)
        yield file


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def require_wanted(stop: Path | None) -> None:
    """The campaign makes that file when it is stopped, which reaches workers on any machine."""
    if stop is not None and stop.exists():
        raise Interrupted("The campaign was stopped.")


def supervise(
    pid: int, has_ended: Callable[[float], bool], timeout: float | None, stop: Path | None
) -> None:
    """Wait for the leader of a process group. However that ends, nothing of the group is left."""
    deadline = time.monotonic() + (timeout or math.inf)
    try:
        while not has_ended(max(min(POLL, deadline - time.monotonic()), 0)):
            require_wanted(stop)
            if time.monotonic() >= deadline:
                raise TimeoutError(f"It took longer than {timeout:g} s.")
    finally:
        signal_group(pid, signal.SIGTERM)
        try:
            has_ended(GRACE)
        finally:
            signal_group(pid, signal.SIGKILL)
            has_ended(GRACE)


def ending(code: int) -> str:
    return (
        f"was ended by signal {-code}, {signal.strsignal(-code)}"
        if code < 0
        else f"exited with status {code}"
    )
