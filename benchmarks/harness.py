"""Timing, isolation and resumable results, shared by all benchmarks."""

import json
import multiprocessing
import os
import pickle
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tagi_cy as tg
from tagi_cy._core.compile import dense_layers

CORES = sorted(os.sched_getaffinity(0))
THREADS = (1, 2)


@dataclass(frozen=True)
class Session:
    """One invocation's options, and the rows that earlier ones finished."""

    folder: Path
    quick: bool
    fresh: bool
    data: Path | None
    runs: Path | None
    images: Path | None
    networks: list[str] | None

    @property
    def seconds(self) -> float:
        """How long to repeat each timing."""
        return 0.2 if self.quick else 1.0

    def row(self, key: str, measure: Callable[[], Any], peer_accuracy: bool = False) -> Any:
        """Measure once and keep the result. A timed row holds peer and product together, so a
        ratio never mixes two runs. A peer's accuracy does not change, and outlives --fresh."""
        group = "peers" if peer_accuracy else "quick" if self.quick else "full"
        path = self.folder / group / f"{key}.json"
        if not path.exists() or (self.fresh and not peer_accuracy):
            text = json.dumps(measure())
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_text(text)
            path.with_suffix(".part").replace(path)
        return json.loads(path.read_text())


def isolated(threads: int, function: Callable[..., Any], *args: Any) -> Any:
    """Call in a new process confined to that many cores, which every thread pool respects."""
    os.sched_setaffinity(0, CORES[:threads])
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *args).result()
    finally:
        os.sched_setaffinity(0, CORES)


def in_pytagi(function: str, *args: Any) -> Any:
    """Call a function of peers/cutagi.py, in the interpreter that PYTAGI_PYTHON names."""
    command = os.environ["PYTAGI_PYTHON"], "-P", Path(__file__).parent / "peers/cutagi.py"
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps((function, args))))


def at_each_thread_count(function: Callable[..., Any], *args: Any) -> list[Any]:
    return [isolated(threads, function, *args) for threads in THREADS]


def median_times(calls: Iterable[Callable[[], Any]], seconds: float) -> list[float]:
    """Each call's median time, taking turns so that all meet the same noise."""
    times: dict[Callable[[], Any], list[float]] = {call: [] for call in calls}
    for call in times:
        call()
    end, rounds = time.perf_counter() + seconds * len(times), 0
    while rounds < 3 or time.perf_counter() < end:
        rounds += 1
        for call, samples in times.items():
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times.values()]


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def median_time(call: Callable[[], Any], seconds: float) -> float:
    return median_times([call], seconds)[0]


def dense(widths: Iterable[int], activation: type = tg.ReLU, **options: Any) -> tg.Network:
    """Unless asked, with no calibration, which no peer has: the rows and the work are theirs."""
    return tg.Network(dense_layers(list(widths), activation()), **{"calibrate": False} | options)


def parameters(net: tg.Network) -> list[tuple[np.ndarray, ...]]:
    names = "weight_mean", "weight_var", "bias_mean", "bias_var"
    return [tuple(np.array(getattr(layer, name)) for name in names) for layer in net.layers[::2]]


def smooth_data(n: int, n_inputs: int, n_outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs uniform on ±2, and sines of random directions with a little noise."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(n_inputs, n_outputs))
    x = rng.uniform(-2, 2, (n, n_inputs))
    y = np.sin(1.5 * x @ (directions / np.linalg.norm(directions, axis=0)))
    return x, y + 0.05 * rng.normal(size=y.shape)


def trained(widths: tuple[int, ...], activation: type = tg.ReLU) -> tg.Network:
    x, y = smooth_data(4096, widths[0], widths[-1])
    return dense(widths, activation).fit(x, y, 0.05, epochs=10, batch_size=32, progress=False)


def name_of(widths: Iterable[int]) -> str:
    return "-".join(map(str, widths))


def figure(value: float) -> str:
    """Three significant digits."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: str | float) -> None:
    print("|", " | ".join(c if isinstance(c, str) else figure(c) for c in cells), "|", flush=True)
