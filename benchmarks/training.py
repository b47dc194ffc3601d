"""Time of a training step in float32, beside pytagi, JAX and the machine's sgemm rate."""

import functools
from itertools import pairwise

import numpy as np
from harness import (
    Session,
    at_each_thread_count,
    dense,
    in_pytagi,
    median_time,
    name_of,
    parameters,
    print_header,
    print_row,
    smooth_data,
)
from scipy.linalg.blas import sgemm

SHAPES = [
    ((1, 50, 1), 1),
    ((8, 50, 1), 16),
    ((32, 128, 128, 8), 32),
    ((784, 100, 100, 10), 16),
    ((256, 512, 512, 16), 128),
    ((1024, 1024, 1024, 64), 256),
]
NOISE_STD = 0.1
Widths = tuple[int, ...]


def operations(widths: Widths, batch: int) -> int:
    """The first layer has four products a step and each other has seven."""
    first, *others = (a * b for a, b in pairwise(widths))
    return 2 * batch * (4 * first + 7 * sum(others))


def epoch_data(
    widths: Widths, batch: int, work: float = 2e10
) -> tuple[np.ndarray, np.ndarray, int]:
    steps = int(np.clip(work / operations(widths, batch), 1, 20_000 // batch))
    x, y = smooth_data(steps * batch, widths[0], widths[-1])
    return x.astype(np.float32), y.astype(np.float32), steps


def time_ours(widths: Widths, batch: int, seconds: float) -> tuple[float, float]:
    """A step through `fit`, shuffling and checks included, and sgemm's time for as much work."""
    x, y, steps = epoch_data(widths, batch, 6e10 * seconds)
    net = dense(widths, dtype="float32")
    ours = median_time(lambda: net.fit(x, y, NOISE_STD, 1, batch, progress=False), seconds)
    # Afterwards, because OpenBLAS's threads spin on for a while and would take a core.
    a, c = np.ones((2048, 2048), np.float32, order="F"), np.ones((2048, 2048), "f", order="F")
    product = median_time(lambda: sgemm(1, a, a, 0, c, overwrite_c=True), seconds)
    return ours / steps, product * operations(widths, batch) / (2 * 2048**3)


def time_jax(widths: Widths, batch: int, seconds: float) -> float:
    from peers.jax_tagi import epoch_runner

    x, y, steps = epoch_data(widths, batch, 6e10 * seconds)
    net = dense(widths, dtype="float32")
    run = epoch_runner(parameters(net), x, y, NOISE_STD, batch)
    before, after = (np.asarray(layers[-1][2]) for layers in (parameters(net), run()))
    assert np.isfinite(after).all() and np.any(after != before)
    return median_time(run, seconds) / steps


def time_pytagi(widths: Widths, batch: int, seconds: float) -> float:
    """With its plain ReLU, which is faster than the mixture ReLU that matches our rule."""
    x, y, steps = epoch_data(widths, batch, 3e8)
    return (
        in_pytagi("epoch_time", ("dense", widths, "ReLU"), batch, seconds, x, y, NOISE_STD) / steps
    )


def measure(*args: object) -> list:
    return [at_each_thread_count(timer, *args) for timer in (time_ours, time_jax, time_pytagi)]


def main(session: Session) -> None:
    print_header(
        "Training: microseconds a step",
        *("network, batch", "1 thread", "2 threads", "JAX", "pytagi", "x JAX", "x pytagi"),
        "% of sgemm, 1 and 2 threads",
    )
    for widths, batch in SHAPES[2:3] if session.quick else SHAPES:
        ours, jax, pytagi = session.row(
            f"training-{name_of(widths)}",
            functools.partial(measure, widths, batch, session.seconds),
        )
        (one, _), (two, _) = ours
        print_row(
            f"{name_of(widths)}, {batch}",
            *(1e6 * time for time in (one, two, min(jax), min(pytagi))),
            min(jax) / two,
            min(pytagi) / two,
            ", ".join(f"{100 * limit / time:.0f}" for time, limit in ours),
        )
