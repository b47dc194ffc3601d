"""The cores and memory that this process may use."""

import functools
import math
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from tagi_cy._kernels.core import parallel
from tagi_cy._utils.types import Array

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_users = Counter[str]()


def _numbers(path: Path) -> list[float]:
    """The numbers in a control file; none if it is absent or sets no limit."""
    try:
        return [value for word in path.read_text().split() if (value := float(word)) > 0]
    except OSError, ValueError:
        return []


def _cgroups(controller: str) -> list[Path]:
    """This process's control groups and their ancestors, whose limits all apply."""
    if not CGROUP_MEMBERSHIP.exists():
        return []
    folders = []
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            folders += [mount / folder for folder in (group, *group.parents)]
    return folders


@functools.cache
def cpu_quota() -> float:
    """The tightest cgroup quota, in cores."""
    quota = math.inf
    for group in _cgroups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        for pair in _numbers(group / "cpu.max"), version_1:
            if len(pair) == 2:
                quota = min(quota, pair[0] / pair[1])
    return quota


def usable_cores() -> int:
    return math.ceil(min(parallel.processors(), cpu_quota()))


def _inherited_limit(statistics: Path) -> list[float]:
    """Version 1's, from ancestors that a container does not show."""
    lines = statistics.read_text().splitlines() if statistics.exists() else []
    return [
        float(line.split()[1]) for line in lines if line.startswith("hierarchical_memory_limit")
    ]


@functools.cache
def memory_limits() -> dict[str, float]:
    """In bytes, by what sets them: the machine, and each control group that has a limit."""
    if sys.platform == "win32":
        return {"": math.inf}  # Windows does not overcommit: the allocation itself fails at once.
    limits = {"": float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))}
    for group in _cgroups("memory"):
        own = _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
        if own := own + _inherited_limit(group / "memory.stat"):
            limits[str(group)] = min(own)
    return limits


def share_memory(users: Counter[str]) -> None:
    """Take note of how many processes of a job are under each of `memory_limits`."""
    _users.update(users - _users)


def memory_limit() -> float:
    """This process's share of the tightest limit."""
    return min(limit / max(_users[name], 1) for name, limit in memory_limits().items())


def require_memory(size: float, what: str, advice: str) -> None:
    """Refuse an allocation that the system would grant, and later kill the process for."""
    if size > memory_limit():
        raise MemoryError(
            f"{what} would need {size / 1e9:,.1f} GB, but this process can use "
            f"{memory_limit() / 1e9:,.1f} GB. {advice}"
        )


def empty_table(rows: int, columns: int) -> Array:
    """In a temporary file, if a few such tables would not fit in memory."""
    if 8 * rows * columns < memory_limit() / 8:
        return np.empty((rows, columns))
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.float64, "w+", shape=(rows, columns)))
