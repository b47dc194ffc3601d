"""Averages over scrambled Sobol' points, refined until they are good enough."""

from collections.abc import Callable

import numpy as np

from tagi_cy._points import normal_points, sobol_engine
from tagi_cy._types import Array

REPLICATES = 8  # independent scramblings, whose scatter gives the error
STUDENT = 2.36  # the 95% point for that many


def error_of(estimates: Array) -> Array:
    """The 95% half-width of the mean of the replicates' estimates."""
    return np.asarray(STUDENT * estimates.std(axis=0, ddof=1) / REPLICATES**0.5)


def refine(
    sums: Callable[[Array], Array],
    width: int,
    seed: int,
    is_enough: Callable[[Array], bool],
    most: int,
    block: int = 8192,
    least: int = 256,
) -> tuple[Array, int]:
    """Each replicate's averages and their number of points, which doubles up to `most`.

    `sums` adds up its quantities over a block of standard normal points (n, width).
    """
    engines = [sobol_engine(width, [seed, k]) for k in range(REPLICATES)]
    block = 1 << max(block, 1).bit_length() - 1
    totals, n, more = np.zeros(1), 0, least
    while True:
        size = min(more, block)
        totals = totals + np.array(
            [sum(sums(normal_points(e, size)) for _ in range(more // size)) for e in engines]
        )
        n = more = n + more
        if is_enough(totals / n) or 2 * n * REPLICATES > most:
            return totals / n, n * REPLICATES


def check_tolerance(tolerance: float) -> None:
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance}.")
