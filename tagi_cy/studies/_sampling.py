"""Averages over scrambled Sobol' points, refined until they are good enough."""

from collections.abc import Callable

import numpy as np

from tagi_cy._utils.points import sobol_engine, unit_points
from tagi_cy._utils.types import Array

REPLICATES = 8  # independent scramblings, whose scatter gives the error
STUDENT = 2.36  # the 95% point for that many
CONTROL_COST = 0.25  # of the model's, at most
Sums = Callable[[Array], Array]


def error_of(estimates: Array) -> Array:
    """The 95% half-width of the mean of the replicates' estimates."""
    return np.asarray(STUDENT * estimates.std(axis=0, ddof=1) / REPLICATES**0.5)


class _Term:
    """The replicates' averages of what `sums` adds up over a block of points."""

    def __init__(self, sums: Sums, width: int, seed: list[int], block: int, least: int) -> None:
        self.sums, self.block = sums, 1 << max(block, 1).bit_length() - 1
        self.engines = [sobol_engine(width, [*seed, k]) for k in range(REPLICATES)]
        self.n, self.totals = 0, np.zeros(1)
        self.grow(least)

    def grow(self, more: int) -> None:
        size = min(more, self.block)
        blocks = ((unit_points(e, size) for _ in range(more // size)) for e in self.engines)
        self.totals = self.totals + np.array([sum(map(self.sums, each)) for each in blocks])
        self.n += more
        self.averages = self.totals / self.n


def refine(
    sums: Sums,
    width: int,
    seed: int,
    excess: Callable[[Array], float],
    most: int,
    block: int = 8192,
    least: int = 256,
    correction: Sums | None = None,
) -> tuple[Array, int]:
    """Each replicate's averages and their number of points. That doubles until `excess`, their
    error over the tolerance, is at most one, or would pass `most`.

    `sums` adds up its quantities over a block of uniform points (n, width). If those are of a cheap
    control variate, `correction` adds up the model's less its own, on as few points as it needs.
    """
    terms = {_Term(sums, width, [seed], block, least): 1.0}  # with the cost of a point
    if correction is not None:
        terms = dict.fromkeys(terms, CONTROL_COST)
        terms[_Term(correction, width, [seed, REPLICATES + 1], block, least)] = 1.0
    while True:
        averages = np.sum([term.averages for term in terms], axis=0)
        gains = {
            term: excess(averages.mean(axis=0) + term.averages - term.averages.mean(axis=0)) ** 2
            / (term.n * cost)
            for term, cost in terms.items()
        }
        term = max(gains, key=gains.__getitem__)
        if excess(averages) <= 1 or 2 * term.n * terms[term] * REPLICATES > most:
            return averages, next(iter(terms)).n * REPLICATES
        term.grow(term.n)
