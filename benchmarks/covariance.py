"""Time of full-covariance propagation through trained networks at input std 0.5, beside JAX."""

import functools
from statistics import geometric_mean

import numpy as np
from harness import (
    Session,
    at_each_thread_count,
    dense,
    median_time,
    name_of,
    parameters,
    print_header,
    print_row,
    trained,
)

import tagi_cy as tg

POINTS = {(8, 50, 1): 2048, (20, 128, 128, 4): 256, (64, 512, 512, 16): 16, (1, 128, 1): 512}
WIDE = (64, 1024, 1024, 16)


def inputs(net: tg.Network, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Correlated inputs of std 0.5, with a covariance for each point."""
    rng = np.random.default_rng(1)
    factor = rng.normal(size=(n, net.n_inputs, 4 * net.n_inputs))
    factor *= 0.5 / np.linalg.norm(factor, axis=2, keepdims=True)
    cov = factor @ factor.transpose(0, 2, 1)
    return rng.uniform(-1.5, 1.5, (n, net.n_inputs)), cov


def time_ours(net: tg.Network, rule: str, n: int, seconds: float) -> float:
    mean, cov = inputs(net, n)
    return median_time(lambda: net.propagate(mean, cov, rule=rule, tolerance=None), seconds) / n


def time_jax(net: tg.Network, rule: str, n: int, seconds: float) -> float:
    """At the better of two batch sizes: vmap holds every point's matrices at once."""
    from peers.jax_tagi import propagation_runner

    times = []
    for count in n, max(1, n // 16):
        mean, cov = inputs(net, count)
        run = propagation_runner(parameters(net), rule, mean, cov)
        ours = net.propagate(mean, cov, rule=rule, tolerance=None)
        for theirs, expected in zip(run(), (ours.mean, ours.cov, ours.cross_cov), strict=True):
            np.testing.assert_allclose(theirs, expected, atol=1e-3 * np.abs(expected).max())
        times.append(median_time(run, seconds / 2) / count)
    return min(times)


def measure(widths: tuple[int, ...], *args: object) -> list:
    net = trained(widths)
    return [at_each_thread_count(timer, net, *args) for timer in (time_ours, time_jax)]


def main(session: Session) -> None:
    print_header(
        "Full covariance: microseconds a point",
        "network",
        "rule",
        "1 thread",
        "2 threads",
        "JAX",
        "x JAX",
    )
    for rule in "lambda", "exact":
        ratios = []
        for widths, n in list(POINTS.items())[: 1 if session.quick else None]:
            ours, jax = session.row(
                f"covariance-{name_of(widths)}-{rule}",
                functools.partial(measure, widths, rule, n, session.seconds),
            )
            ratios.append(min(jax) / ours[1])
            print_row(name_of(widths), rule, *(1e6 * t for t in (*ours, min(jax))), ratios[-1])
        print_row("geometric mean", rule, "", "", "", geometric_mean(ratios))
    if session.quick:
        return
    print_header("One wide point: milliseconds", "network", "1 thread", "2 threads", "speed-up")
    one, two = session.row(
        "covariance-wide",
        lambda: at_each_thread_count(time_ours, dense(WIDE), "exact", 1, session.seconds),
    )
    print_row(name_of(WIDE), 1e3 * one, 1e3 * two, one / two)
