"""The inputs' distribution given linear constraints, as a weighted map of independent points.

Inputs are drawn one after another, each within the interval from which the later ones can still
meet the constraints. The weight is the product of those intervals' probabilities (Geweke,
Hajivassiliou and Keane's simulator). An equation leaves its last input one value, whose weight is
its density there.

Alone, that would let the first inputs use up a sum. Given the sum, each marginal is nearly its own
times an exponential (Gibbs' conditioning principle), so each is drawn with that tilt, and the
weight undoes it. The weights are exact whatever the tilt.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import optimize, sparse
lazy from scipy.special import logsumexp, ndtr, ndtri

from tagi_cy._utils.types import Array
from tagi_cy.studies._empirical import Empirical
from tagi_cy.studies._marginal import Marginal

ROUNDING = 1e-9  # of an input's range
GRID = np.linspace(-5, 5, 201)  # the normal scores between which a tilt is constant


class Linear(NamedTuple):
    """low ≤ matrix · x ≤ high."""

    matrix: Array  # (C, X)
    low: Array
    high: Array

    @classmethod
    def read(cls, constraints: Any, width: int) -> Linear | None:
        single = isinstance(constraints, optimize.LinearConstraint)
        parts = []
        for each in [constraints] if single else constraints:
            if not isinstance(each, optimize.LinearConstraint):
                raise TypeError(
                    f"A constraint must be a scipy.optimize.LinearConstraint, not {each!r}."
                )
            matrix = np.array(each.A.toarray() if sparse.issparse(each.A) else each.A, float)
            if matrix.shape[1] != width or not np.isfinite(matrix).all():
                raise ValueError(
                    f"A constraint needs a finite coefficient for each of the {width} inputs."
                )
            if not np.all((each.lb <= each.ub) & (each.lb < np.inf) & (each.ub > -np.inf)):
                raise ValueError("A constraint's lower limit must not be above its upper one.")
            parts.append(cls(matrix, np.array(each.lb, float), np.array(each.ub, float)))
        return cls.joined(*parts)

    @classmethod
    def joined(cls, *parts: Linear | None) -> Linear | None:
        given = [part for part in parts if part is not None and len(part.low)]
        return cls(*map(np.concatenate, zip(*given, strict=True))) if given else None

    def excess(self, x: Array, ranges: Array) -> Array:
        """(n,): the greatest violation, over that sum's range; zero within rounding."""
        sums, unit = x @ self.matrix.T, abs(self.matrix) @ ranges + 1e-300
        slack = ROUNDING * unit + 1e-14 * abs(x) @ abs(self.matrix).T
        beyond = np.maximum(self.low - sums, sums - self.high)
        return np.asarray(np.max(np.where(beyond > slack, beyond, 0) / unit, axis=1))


def _tilts(
    marginals: Sequence[Marginal], linear: Linear, shift: Array, root: Array | None
) -> dict[int, Array]:
    """For each constrained input, the tilted probability below each edge of the grid. The
    multipliers minimise the dual of the least relative entropy that meets the constraints.

    Under a copula, an input's own draw also moves the later ones, by its column of `root`.
    """
    used = np.flatnonzero(linear.matrix.any(axis=0)).tolist()
    masses = np.diff(ndtr(GRID), prepend=0, append=1)
    values = np.array([marginals[k].quantile(np.cumsum(masses) - masses / 2) for k in used])
    values -= (means := values @ masses)[:, None]
    stds, matrix = np.sqrt(values**2 @ masses), np.vstack([linear.matrix, -linear.matrix])[:, used]
    least = np.concatenate([linear.low, -linear.high]) - matrix @ (means + stds * shift[used])
    if root is not None:
        matrix = matrix * stds @ root[np.ix_(used, used)] / np.where(stds > 0, stds, np.inf)
    unit = np.sqrt(matrix**2 @ stds**2)
    rows = np.isfinite(least) & (unit > 0)
    matrix, least = matrix[rows] / unit[rows, None], least[rows] / unit[rows]

    def tilted(multipliers: Array) -> tuple[Array, Array]:
        logs = (multipliers @ matrix)[:, None] * values + np.log(masses)
        totals = logsumexp(logs, axis=1)
        return np.exp(logs - totals[:, None]), totals

    def dual(multipliers: Array) -> tuple[float, Array]:
        shares, totals = tilted(multipliers)
        slope = matrix @ np.sum(shares * values, axis=1) - least + 2e-6 * multipliers
        return totals.sum() - multipliers @ (least - 1e-6 * multipliers), slope

    found = np.zeros(len(least))
    if len(least):
        found = optimize.minimize(dual, found, jac=True, bounds=[(0, None)] * len(least)).x
    tables = np.cumsum(tilted(found)[0] + 1e-9 * masses, axis=1)
    return {k: np.append(0, table / table[-1]) for k, table in zip(used, tables, strict=True)}


class Restriction:
    def __init__(self, marginals: Sequence[Marginal], linear: Linear) -> None:
        self.marginals, self.linear = marginals, linear
        self.support = np.transpose([marginal.support for marginal in marginals])
        self.ranges = np.array([np.ptp(marginal.ends) for marginal in marginals])
        self.used = linear.matrix.any(axis=0)
        for k in np.flatnonzero(self.used).tolist():
            if (values := marginals[k].values) is not None and np.any(np.diff(values) < 0):
                raise ValueError(f"To constrain input {k}, list its numbers in ascending order.")
        # In units of each range, and from the middle, since the solver's tolerances are absolute.
        middle = np.array([marginal.ends.mean() for marginal in marginals])
        scale = np.where(self.ranges > 0, self.ranges, 1)
        unit, at = abs(linear.matrix) @ scale + 1e-300, linear.matrix @ middle
        limits = (linear.low - at) / unit, (linear.high - at) / unit
        found = optimize.milp(
            np.zeros(len(scale)),
            bounds=optimize.Bounds(*((self.support - middle) / scale)),
            constraints=optimize.LinearConstraint(linear.matrix * scale / unit[:, None], *limits),
        )
        if found.status == 2:
            raise ValueError("No inputs within their marginals meet the constraints.")
        self._tilts: dict[bytes, dict[int, Array]] = {}
        # An equation's last input is best continuous, and wide.
        widths = np.max(abs(linear.matrix) * self.ranges / unit[:, None], axis=0)
        smooth = np.array([not marginal.discrete for marginal in marginals]) & (self.ranges > 0)
        self.order = np.lexsort([widths, smooth, ~self.used])

    def _eliminated(self, order: np.ndarray) -> tuple[Linear, dict[int, int]]:
        """The constraints, and then copies from which each equation's last input is eliminated;
        and by those inputs, their equations."""
        matrix, low, high = (part.copy() for part in self.linear)
        sizes, pivots = abs(matrix) @ self.ranges + 1e-300, {}
        left = low == high
        for k in order[::-1].tolist():
            shares = left * abs(matrix[:, k]) * self.ranges[k] / sizes
            if shares.max() > ROUNDING:
                left[row := int(shares.argmax())] = False
                pivots[k] = row + len(low)
                factors = matrix[:, k] / matrix[row, k] * (left | (low != high))
                low, high = low - factors * low[row], high - factors * high[row]
                matrix -= np.outer(factors, matrix[row])
                matrix[abs(matrix) * self.ranges < 1e-13 * sizes[:, None] * (self.ranges > 0)] = 0
        joined = Linear.joined(self.linear, Linear(matrix, low, high))
        assert joined is not None
        return joined, pivots

    def _interval(self, k: int, rows: Linear, sums: Array, later: np.ndarray) -> Array:
        """(2, n): the values of input k from which the later ones can meet every constraint."""
        own = np.flatnonzero(rows.matrix[:, k])
        reach = np.sort(rows.matrix[own][:, later] * self.support[:, None, later], axis=0).sum(2)
        ends, factors = np.array([rows.low[own], rows.high[own]]) - reach[::-1], rows.matrix[own, k]
        ends = (np.where(factors > 0, ends, ends[::-1])[..., None] - sums[own]) / factors[:, None]
        low, high = self.support[:, k]
        return np.array([ends[0].max(axis=0, initial=low), ends[1].min(axis=0, initial=high)])

    def weighted(
        self, u: Array, order: np.ndarray, shift: Array, root: Array | None
    ) -> tuple[Array, Array]:
        """The inputs and their log weights at standard normal points u. `root` is the Cholesky
        factor of the copula in that order, so an input depends on the earlier ones' u alone."""
        (rows, pivots), edges = self._eliminated(order), np.concatenate([[0], ndtr(GRID), [1]])
        if (key := b"" if root is None else order.tobytes()) not in self._tilts:
            back = np.ix_(*[np.argsort(order)] * 2)
            by_input = None if root is None else root[back]
            self._tilts[key] = _tilts(self.marginals, self.linear, shift, by_input)
        x, u, logs = np.empty(u.shape[::-1]), u.T[order], np.zeros(len(u))
        sums = np.zeros((len(rows.low), len(logs)))
        for j, k in enumerate(order.tolist()):
            marginal, std = self.marginals[k], 1 if root is None else root[j, j]
            mean = 0 if root is None else shift[k] + root[j, :j] @ u[:j]
            if not (self.used[k] and self.ranges[k]):
                x[k] = marginal.value(mean + std * u[j])
                sums += np.outer(rows.matrix[:, k], x[k])
                continue
            ends = self._interval(k, rows, sums, order[j + 1 :])
            margin = 100 * ROUNDING * self.ranges[k]
            logs[ends[0] > ends[1] + margin] = -np.inf
            if (row := pivots.get(k)) is not None:
                ends[:] = (rows.low[row] - sums[row]) / rows.matrix[row, k]
                if isinstance(marginal.given, Empirical) and not marginal.discrete:
                    margin = 0.02 * self.ranges[k]  # its density is smoothed over that
            levels = marginal.level(ends + np.array([[-margin], [margin]]))
            if root is not None:
                levels = ndtr((ndtri(levels) - mean) / std)
            table = edges if k in pivots else self._tilts[key][k]
            start, end = np.interp(levels, edges, table)
            level = np.interp(start + (end - start) * ndtr(u[j]), table, edges)
            cell = np.searchsorted(edges[1:-1], level)
            with np.errstate(divide="ignore"):
                logs += np.log((end - start).clip(0) * (np.diff(edges) / np.diff(table))[cell])
            level = level.clip(1e-15, 1 - 1e-15)
            if root is None:
                value = marginal.quantile(level)
            else:
                u[j] = ndtri(level)
                value = marginal.value(mean + std * u[j])
            x[k] = value if marginal.discrete else value.clip(*ends).clip(*self.support[:, k])
            sums += np.outer(rows.matrix[:, k], x[k])
        return x.T.copy(), np.where(self.linear.excess(x.T, self.ranges) > 0, -np.inf, logs)
