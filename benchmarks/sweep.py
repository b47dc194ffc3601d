"""Seeded configurations that no other benchmark uses, beside the obvious NumPy.

Rows come worst first. Ours, at one and at two threads, and NumPy at its own default take turns, so
every call of ours comes right after the caller's own products.
"""

import compileall
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from itertools import pairwise
from unittest import mock

import numpy as np
from harness import (
    Session,
    dense,
    isolated,
    median_time,
    median_times,
    name_of,
    parameters,
    print_header,
    print_row,
)
from sampled_speed import build
from scipy.special import ndtr

import tagi_cy as tg
from tagi_cy._kernels.simd.cpu import instruction_sets

COUNT = 60
SEED = 2027  # nothing was tuned on it; take a new one after tuning
# OpenBLAS on a processor that has no more than that instruction set.
CORE_TYPES = {"baseline": "Nehalem", "avx2": "Haswell"}
WORK = 3e8  # multiplications in a call, at most


def forward(layers: list, x: np.ndarray, var: np.ndarray | None = None) -> list:
    """Each layer's input mean and gain, and at last the output's mean and variance."""
    states = []
    for index, (w, v, b, c) in enumerate(layers):
        gain = None
        if index:
            std = np.sqrt(var)
            score = x / std
            gain, pdf = ndtr(score), np.exp(-0.5 * score**2) * 0.3989423
            mean = x * gain + std * pdf
            x, var = mean, np.maximum(x * mean + var * gain - mean**2, 1e-20)
        states.append((x, gain))
        x, var = x @ w.T + b, x**2 @ v.T + c + (0 if var is None else var @ (v + w**2).T)
    return [*states, (x, var)]


def train(layers: list, x: np.ndarray, y: np.ndarray, batch: int) -> None:
    """All of the published step, whose results are dropped."""
    for first in range(0, len(x), batch):
        *states, (mean, var) = forward(layers, x[first : first + batch])
        precision = 1 / (var + 1)
        innovation = (y[first : first + batch] - mean) * precision
        for (w, v, _, _), (a, gain) in zip(layers[::-1], states[::-1], strict=True):
            _ = w + v * (innovation.T @ a), v - v**2 * (precision.T @ a**2)
            if gain is not None:
                innovation, precision = innovation @ w * gain, precision @ w**2 * gain**2


def linearised(layers: list, x: np.ndarray, covariances: bool) -> np.ndarray:
    """The derivatives at the mean parameters, or the covariance that they give."""
    slopes = layers[0][0].T
    for (w, _, b, _), (after, *_) in pairwise(layers):
        x = np.maximum(x @ w.T + b, 0)
        slopes = (slopes * (x > 0)[:, None]) @ after.T
    return slopes.swapaxes(-1, -2) @ slopes if covariances else slopes


def sample(net: object, x: np.ndarray) -> tuple:
    rng = np.random.default_rng(0)
    for layer in net.layers:
        mean, std = x @ layer.weight.T + layer.bias, x @ layer.std_weight.T + layer.std_bias
        noise = rng.standard_normal((100, 1, len(layer.bias)), net.dtype)
        x = (mean if layer is net.layers[-1] else np.maximum(mean, 0)) + std * noise
    return x.mean(axis=0), x.var(axis=0)


def calls(task: str, widths: tuple, rows: int, dtype: str) -> tuple[object, Callable, Callable]:
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=(rows, width)).astype(dtype) for width in (widths[0], widths[-1]))
    if task == "sample":
        net = build("VariationalNetwork", widths, dtype=dtype)
        return net, lambda: net.predict(x), lambda: sample(net, x)
    net = dense(
        widths, dtype=dtype, rule="linear" if task in ("jacobian", "propagate") else "exact"
    )
    layers = parameters(net)
    ours, theirs = {
        "predict": (lambda: net.predict(x), lambda: forward(layers, x)),
        "fit": (lambda: net.fit(x, y, 1.0, 1, 23, progress=False), lambda: train(layers, x, y, 23)),
        "jacobian": (lambda: net.jacobian(x), lambda: linearised(layers, x, False)),
        "propagate": (lambda: net.propagate(x, std=1), lambda: covariance(layers, x)),
    }[task]
    return net, ours, theirs


def covariance(layers: list, x: np.ndarray) -> tuple:
    """Full mode under the linear rule, for inputs of unit variance."""
    x, cov = x.astype(float), np.eye(x.shape[1])
    cross = cov
    for index, (w, v, b, c) in enumerate(layers):
        if index:
            gain = x > 0
            x, cov, cross = x * gain, cov * gain[:, None] * gain[:, :, None], cross * gain[:, None]
        own = (x**2 + np.diagonal(cov, 0, -2, -1)) @ v.T + c
        x, cov, cross = x @ w.T + b, w @ cov @ w.T + own[:, None] * np.eye(len(b)), cross @ w.T
    return x, cov, cross


def configuration(seed: int) -> tuple:
    rng = np.random.default_rng([SEED, seed])
    task = ("predict", "fit", "sample", "propagate", "jacobian")[seed % 5]
    outputs = [1, 3, 41] + [700, 10_000] * (seed % 5 < 3)
    hidden = rng.choice([37, 83, 301], rng.integers(1, 3)).tolist()
    widths = (int(rng.choice([1, 6, 90, 1000])), *hidden, int(rng.choice(outputs)))
    size = sum(np.multiply(widths[1:], widths[:-1])) + 30 * sum(widths)
    size *= {"sample": 100, "propagate": max(widths), "jacobian": widths[0]}.get(task, 3)
    rows = max(
        1,
        min(
            int(rng.choice([1, 29, 1100, 10**6])), int(WORK * (10 if seed % 15 == 0 else 1) / size)
        ),
    )
    sets = instruction_sets()
    return (
        task,
        widths,
        rows,
        str(rng.choice(["float32", "float64"])),
        str(rng.choice(sets + sets[-1:])),
    )


def measure(seed: int, seconds: float) -> list[float]:
    *arguments, instruction_set = configuration(seed)
    os.environ["TAGI_CY_SIMD"] = instruction_set
    (one, on_one, theirs), (two, on_two, again) = calls(*arguments), calls(*arguments)
    one.n_threads, two.n_threads = 1, 2
    times = median_times([on_one, theirs, on_two, again], seconds)
    del os.environ["TAGI_CY_SIMD"]
    return [times[0], times[2], min(times[1], times[3])]


def import_times() -> list[float]:
    def run(modules: str) -> float:
        return median_time(
            lambda: subprocess.run([sys.executable, "-c", f"import {modules}"], check=True), 2
        )

    compileall.compile_dir(tg.__path__[0], quiet=1)  # as an installation does
    return [run("numpy, scipy.linalg"), run("numpy, scipy.linalg, tagi_cy")]


def measure_all(seeds: list[int], seconds: float) -> list[list[float]]:
    return [measure(seed, seconds) for seed in seeds]


def on_an_older_processor(seconds: float) -> list[float]:
    """Our gains on the narrower instruction sets, with BLAS held to the same one."""
    gains = []
    for instruction_set, core_type in CORE_TYPES.items():
        seeds = [seed for seed in range(COUNT) if configuration(seed)[-1] == instruction_set]
        with mock.patch.dict(os.environ, OPENBLAS_CORETYPE=core_type):
            gains += [theirs / two for _, two, theirs in isolated(2, measure_all, seeds, seconds)]
    return gains


def summary(gains: np.ndarray) -> str:
    mean = np.exp(np.log(gains).mean())
    return (
        f"{mean:.1f} times NumPy's speed over {len(gains)} calls, and slower in {sum(gains < 1)}."
    )


def main(session: Session) -> None:
    seeds = range(5 if session.quick else COUNT)
    times = {
        s: session.row(f"sweep-{s}", functools.partial(measure, s, session.seconds / 10))
        for s in seeds
    }
    print_header(
        "Sweep: microseconds a call",
        "call",
        "1 thread",
        "2 threads",
        "NumPy",
        "x NumPy",
        "2 over 1",
    )
    for seed, (one, two, theirs) in sorted(times.items(), key=lambda item: item[1][2] / item[1][1]):
        task, widths, rows, dtype, instruction_set = configuration(seed)
        label = f"{task} {name_of(widths)}, {rows:,} rows, {dtype}, {instruction_set}"
        print_row(label, 1e6 * one, 1e6 * two, 1e6 * theirs, theirs / two, two / one)
    one, two, theirs = np.transpose(list(times.values()))
    print(f"\n{summary(theirs / two)} Two threads take over 10% longer in {sum(two > 1.1 * one)}.")
    if not session.quick:
        if "avx512" in instruction_sets():
            older = functools.partial(on_an_older_processor, session.seconds / 10)
            print("With BLAS held back too:", summary(np.array(session.row("sweep-older", older))))
        before, after = session.row("import", import_times)
        print(f"Importing adds {1e3 * (after - before):.0f} ms to NumPy and scipy.linalg.")
