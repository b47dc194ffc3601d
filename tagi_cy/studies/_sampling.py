"""Averages over scrambled Sobol' points, refined until they are good enough."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tagi_cy._utils.points import sobol_engine, unit_points
from tagi_cy._utils.types import Array, Indices

REPLICATES = 8  # independent scramblings, whose scatter gives the error
STUDENT = 2.36  # the 95% point for that many
CONTROL_COST = 0.25  # of the model's, at most
# Of uniform points (n, width) and of some parts: each part's sums, along the first axis.
type Sums = Callable[[Array, Indices], Array]


def error_of(estimates: Array) -> Array:
    """The 95% half-width of the mean of the replicates' estimates."""
    return np.asarray(STUDENT * estimates.std(axis=0, ddof=1) / REPLICATES**0.5)


def resampled(logs: Array, n: int, rng: np.random.Generator) -> Indices:
    """That many places, in proportion to the log weights, by systematic resampling."""
    totals = np.cumsum(np.exp(logs - logs.max()))
    return np.searchsorted(totals, (np.arange(n) + rng.random()) / n * totals[-1])


class _Term:
    """The replicates' averages (replicates, parts, ...) of what `sums` adds up."""

    def __init__(self, sums: Sums, width: int, seed: list[int], cost: float) -> None:
        self.sums, self.cost, self.n = sums, cost, 0
        self.engines = [sobol_engine(width, [*seed, k]) for k in range(REPLICATES)]

    def grow(self, more: int, parts: Indices, block: int, tick: Callable[[int], None]) -> None:
        size, totals = min(more, 1 << max(block, 1).bit_length() - 1), list[Any]()
        for engine in self.engines:
            totals.append(
                sum(self.sums(unit_points(engine, size), parts) for _ in range(more // size))
            )
            tick(more)
        if self.n == 0:
            self.averages: Array = np.zeros(np.shape(totals))
        self.averages[:, parts] = (self.n * self.averages[:, parts] + totals) / (self.n + more)
        self.n += more


def refine(
    sums: Sums,
    width: int,
    seed: int,
    excess: Callable[[Array], Array | float],
    most: int,
    report: Callable[[float], None],
    *,
    block: int = 8192,
    least: int = 256,
    n_parts: int = 1,
    correction: Sums | None = None,
) -> Array:
    """Each replicate's averages (replicates, parts, ...). Points are added for the parts whose
    `excess`, their error over the tolerance, is above one, until all have had `most` on average.

    If `sums` are those of a cheap control variate, `correction` adds up the model's less its own,
    on as few points as it needs.
    """
    terms = [_Term(sums, width, [seed], 1 if correction is None else CONTROL_COST)]
    if correction is not None:
        terms.append(_Term(correction, width, [seed, REPLICATES + 1], 1))
    parts, spent, expected = np.arange(n_parts), 0.0, np.inf

    def tick(points: int) -> None:
        nonlocal spent
        spent += points * term.cost * len(parts) / n_parts
        report(spent / expected)

    for term in terms:
        term.grow(least, parts, block, tick)
    while True:
        averages = np.sum([term.averages for term in terms], axis=0)
        errors = np.atleast_1d(excess(averages))
        if len(parts := parts[errors[parts] > 1]) == 0:
            return averages
        term = terms[0]
        if correction is not None:
            alone = (averages.mean(axis=0) + t.averages - t.averages.mean(axis=0) for t in terms)
            squares = [np.sum(np.atleast_1d(excess(each))[parts] ** 2) for each in alone]
            term = terms[int(np.argmax(np.divide(squares, [t.n * t.cost for t in terms])))]
        # Sobol' points are most even in powers of two, so only the last steps are shorter.
        more = 1 << (term.n // (1 if errors.max() > 1.3 else 2)).bit_length() - 1
        price = REPLICATES * term.cost / n_parts
        if spent + more * len(parts) * price > most:
            return averages
        expected = min(spent + term.n * price * np.sum(errors[parts] ** 2 - 0.5), most)
        term.grow(more, parts, block, tick)
