"""Averages over scrambled Sobol' points, refined until they are good enough.

Most errors meet the tolerance within a small share of the budget. Past that share, the cubature's
`patience`, an error is pursued only while that is worth it: the rest of the budget must be able to
bring it within the tolerance, and it must still matter beside the model's own uncertainty.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._core.cubature import unseen_variance
from tagi_cy._kernels.inference.cubature import growth_needed, margin, patience
from tagi_cy._utils.points import sobol_engine, unit_points
from tagi_cy._utils.types import Array, Indices
from tagi_cy.studies._checks import Study
from tagi_cy.studies._failures import Border
from tagi_cy.studies._inputs import Inputs

REPLICATES = 8  # independent scramblings, whose scatter gives the error
STUDENT = 2.36  # the 95% point for that many
DRAWS = 16  # from the model's posterior
CONTROL_COST = 0.25  # of the model's, at most
NEGLIGIBLE = 0.25  # of the model's own error, which a sampling error of that size widens by 3%
GAVE_UP = "The tolerance is out of reach, or too slow to be worth it beside the model's own error."
type Rows = Callable[[Array], Array]
# Of uniform points (n, width) and of some parts: each part's sums, along the first axis.
type Sums = Callable[[Array, Indices], Array]


def error_of(estimates: Array) -> Array:
    """The 95% half-width of the mean of the replicates' estimates."""
    return np.asarray(STUDENT * estimates.std(axis=0, ddof=1) / REPLICATES**0.5)


def _scatter(centre: Array, *draws: Array) -> Array:
    return np.asarray(2.13 * np.sqrt(np.mean((np.array(draws) - centre) ** 2, axis=0)))


def _of_each(estimate: Callable[[Rows], Array], draws: Rows, count: int) -> list[Array]:
    """An estimate asks every function for the same points. So the first finds the values of all
    the draws there, and the others read theirs."""
    kept: dict[bytes, Array] = {}

    def values(k: int, x: Array) -> Array:
        if (key := x.tobytes()) not in kept:
            kept[key] = draws(x)
        return np.asarray(kept[key][k])

    return [estimate(functools.partial(values, k)) for k in range(count)]


def model_error(study: Study, seed: int, estimate: Callable[[Rows], Array]) -> Array | float:
    """The 95% error that epistemic uncertainty leaves in what `estimate` finds of a function: the
    draws' results less the mean's, at the same points."""
    if study.is_exact:
        return 0.0
    sizes = list[int]()

    def mean(x: Array) -> Array:
        sizes.append(len(x))
        return study.model.predict_mean(x)

    results = [estimate(mean)]
    for seeds in study.seeds_together(seed, DRAWS, sum(sizes)):
        results += _of_each(estimate, study.model.draws(seeds), len(seeds))
    return _scatter(*results)


def border_error(
    study: Study, inputs: Inputs, estimate: Callable[[Inputs], Array]
) -> Array | float:
    """The same of an open border of failures, from the inputs within each plausible one. It is for
    an estimate whose points depend on the region; others can weigh one sample by all of them."""
    if not isinstance(border := study.failure_chance, Border):
        return 0.0
    return _scatter(*map(estimate, [inputs, *map(inputs.within, border.some_regions(DRAWS))]))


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


@dataclass(frozen=True)
class Goal:
    """`errors` gives the 95% errors (parts, ..., Y) of the replicates' averages. `model_errors`
    gives those that epistemic uncertainty leaves in the same quantities, and is called only if
    sampling is slow. It counts as slow `haste` times sooner than usual, and from then on waits
    only for that `share` of the outputs."""

    study: Study
    tolerance: float
    errors: Callable[[Array], Array]
    model_errors: Callable[[], Array | float]
    haste: int = 1
    share: float = 1

    def excess(self, averages: Array, allowed: Array | float) -> Array:
        """(parts, Y): each output's worst error over what is allowed. A field is judged whole."""
        ratios = self.errors(averages) / allowed
        if self.study.is_field:
            return np.array([[self.study.worst(part)] for part in ratios])
        return np.asarray(ratios.reshape(len(ratios), -1, ratios.shape[-1]).max(axis=1))

    def least_that_matters(self, averages: Array) -> Array:
        """(Y,): the tolerance for an output that is near it. For the others it is raised to what
        is negligible beside their worst model error."""
        own, model = (
            np.reshape(each, (-1, np.shape(each)[-1])).max(axis=0)
            for each in (self.errors(averages), np.atleast_1d(self.model_errors()))
        )
        is_far = own > margin * self.tolerance
        return np.asarray(np.fmax(self.tolerance, np.where(is_far, NEGLIGIBLE * model, 0)))

    def unseen(self, mean: Rows, inputs: Inputs, errors: Array, var: Array, n: int) -> Array:
        """(Y,): the share by which a tail beyond n points may raise `var`, for the outputs whose
        `errors` have missed the tolerance."""
        if self.study.worst(errors) <= self.tolerance:
            return np.zeros(len(var))
        engine = sobol_engine(len(inputs), [n, REPLICATES])
        shares = unseen_variance(
            lambda size: mean(inputs.from_unit(unit_points(engine, size))), n, var, len(inputs)
        )
        return np.where(errors.reshape(-1, len(var)).max(axis=0) > self.tolerance, shares, 0)


def _in_reach(excess: Array, fallen: Array, grown: float, left: float) -> np.ndarray:
    """(Y,): the outputs of which the budget may yet remove all the `excess` (parts, Y). That has
    `fallen` by a factor while the points have `grown` by another, and what is `left` would multiply
    one part's points by 1 + left.

    The parts grow together, and each drops out when it is done.
    """
    needed = growth_needed(excess, fallen, grown) - 1
    ends = np.sort(np.append(needed.max(axis=1), 0))
    costs = np.cumsum(ends) + ends * np.arange(len(ends))[::-1]
    return np.asarray(needed.max(axis=0) <= np.interp(left, costs, ends, right=np.inf))


def refine(
    sums: Sums,
    width: int,
    seed: int,
    goal: Goal,
    most: int,
    *,
    block: int = 8192,
    least: int = 256,
    n_parts: int = 1,
    correction: Sums | None = None,
) -> tuple[Array, int]:
    """Each replicate's averages (replicates, parts, ...), and the most points that a part has had.
    They are added for the parts whose errors are still pursued, up to `most` on average.

    If `sums` are those of a cheap control variate, `correction` adds up the model's less its own,
    on as few points as it needs.
    """
    terms = [_Term(sums, width, [seed], 1 if correction is None else CONTROL_COST)]
    if correction is not None:
        terms.append(_Term(correction, width, [seed, REPLICATES + 1], 1))
    parts, spent, expected = np.arange(n_parts), 0.0, np.inf
    allowed: Array | float = goal.tolerance

    def tick(points: int) -> None:
        nonlocal spent
        spent += points * term.cost * len(parts) / n_parts
        goal.study.report(spent / expected)

    def slowest() -> _Term:
        """The term that gains most for its cost."""
        if len(terms) == 1:
            return terms[0]
        alone = (averages.mean(axis=0) + t.averages - t.averages.mean(axis=0) for t in terms)
        squares = [np.sum(goal.excess(a, allowed)[parts].max(axis=1) ** 2) for a in alone]
        return terms[int(np.argmax(np.divide(squares, [t.n * t.cost for t in terms])))]

    for term in terms:
        term.grow(least, parts, block, tick)
    averages = np.sum([each.averages for each in terms], axis=0)
    first, is_slow = averages, False
    while True:
        excess = goal.excess(averages, allowed)
        if len(parts := parts[excess[parts].max(axis=1) > 1]) == 0:
            break
        if not is_slow and patience * goal.haste * spent >= most:
            is_slow, allowed = True, goal.least_that_matters(averages)
            continue
        term, excess = slowest(), excess[parts]
        price = REPLICATES * term.cost / n_parts
        if is_slow:
            fallen = goal.excess(first, allowed)[parts] / excess.clip(1e-100)
            excess *= _in_reach(excess, fallen, term.n / least, (most - spent) / (term.n * price))
        worst = np.quantile(excess, goal.share if is_slow else 1, axis=1, method="higher")
        parts, worst = parts[worst > 1], worst[worst > 1]
        # Sobol' points are most even in powers of two, so only the last steps are shorter.
        more = 1 << (term.n // (1 if np.any(worst > 1.3) else 2)).bit_length() - 1
        if len(parts) == 0 or spent + more * len(parts) * price > most:
            break
        expected = min(spent + term.n * price * float(np.sum(worst**2 - 0.5)), most)
        term.grow(more, parts, block, tick)
        averages = np.sum([each.averages for each in terms], axis=0)
    return averages, REPLICATES * terms[0].n
