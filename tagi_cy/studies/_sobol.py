"""Sobol' indices: each input's share of the outputs' variance.

For independent points a and b, let a′ and b′ be those with one group of inputs swapped. The
changes f(a′) − f(a) and f(b) − f(b′) covary by twice the group's first-order variance, and each
varies by twice its total one (Azzini, Mara and Rosati). The error of both then shrinks with the
group's own total index, so an input that matters little needs few points.
"""

import functools
from collections.abc import Callable
from typing import Any, override

import numpy as np

from tagi_cy._core.cubature import checked_tolerance
from tagi_cy._core.model import Model
from tagi_cy._results import BY_POINTS, CLOSED_FORM
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import sobol_engine, unit_points
from tagi_cy._utils.types import Array
from tagi_cy._utils.types import Indices as Places
from tagi_cy.studies._checks import Study
from tagi_cy.studies._closed_form import ClosedForm
from tagi_cy.studies._function import Function
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._result import Table
from tagi_cy.studies._sampling import Goal, Rows, error_of, model_error, refine
from tagi_cy.studies._shares import FIELD_COST, MOST_EVALUATIONS, Control, Groups, Shares

MOST_INPUTS = 10_600  # half the coordinates that Sobol' points have
MOST_GAP = 0.005  # of the variance, between a model and its control variate
# Of a function, the points (2, n, X) and the groups' members (G, X): sums along the groups.
type Estimator = Callable[[Rows, Array, np.ndarray], Array]


def _swapped(function: Rows, points: Array, members: np.ndarray) -> Array:
    """(2, G + 1, n, Y): f at a and at b, and then with each group swapped."""
    x = np.empty((2, len(members) + 1, *points.shape[1:]), points.dtype)
    x[:] = points[:, None]
    groups, columns = np.nonzero(members)
    x[:, groups + 1, :, columns] = points[::-1].transpose(2, 0, 1)[columns]
    return np.asarray(function(x.reshape(-1, x.shape[3])), float).reshape(*x.shape[:3], -1)


def _pick_and_freeze(function: Rows, points: Array, members: np.ndarray) -> Array:
    """(G, 3, Y): sums for the first-order, the total and the whole variance."""
    sums = []
    for part in check.slabs(len(members), points.size // 8):
        a, b = _swapped(function, points, members[part])
        one, other, dot = a[1:] - a[0], b[0] - b[1:], functools.partial(np.einsum, "kny,kny->ky")
        whole = dot(a - b, a - b)
        total = dot(one, one) + dot(other, other)
        sums.append(np.stack([2 * dot(one, other), total, whole[0] + whole[1:]], axis=1) / 4)
    return np.concatenate(sums)


def _interactions(function: Rows, points: Array, members: np.ndarray) -> Array:
    """(G, G, Y). The changes that group i makes to f(a), and group j to f(b), covary by S_ij."""
    a, b = _swapped(function, points, members)
    total = np.einsum("iny,jny->ijy", a[1:] - a[0], b[1:] - b[0], optimize=True)
    return np.asarray((total + total.transpose(1, 0, 2)) / 2)


def _halves(u: Array) -> Array:
    return np.stack(np.split(u, 2, axis=1))


class Indices(Shares):
    """The result of `sobol`. G is the number of inputs, or of groups and of the inputs in none.

    Attributes
    ----------
    names : tuple of str
        (G,).
    first, total : ndarray
        (Y, G), or (G,) for a one-dimensional y.
    aggregated_first, aggregated_total : ndarray
        (G,): the shares of the sum of all the outputs' variances.
    method : str
    error : float
        The 95% bound of the computation alone. Of a field, it holds for nine outputs in ten.
    """

    def __init__(
        self, study: Study, inputs: Inputs, groups: Groups, tolerance: float, seed: int
    ) -> None:
        super().__init__(study, groups, inputs.sample(64, "random"), seed)
        self._inputs, self._tolerance, members = inputs.within(None), tolerance, self._members
        self._require_independence()
        self._limits = None
        if study.failure_chance is not None:
            self._limits = np.quantile(study.mean(inputs.sample(4096, "sobol")), [0, 1], axis=0)
        size = (2 * len(members) + 2) * (len(inputs) + len(self._centre))
        self._block = max(4, min(4096, 2**22 // size))
        closed = self._closed = ClosedForm.of(study, inputs, tolerance)
        if closed:
            self.method, self._variance = CLOSED_FORM, closed.variance
            parts = closed.explained(members), closed.variance - closed.explained(~members)
            self._both = self._shares(np.stack(parts, axis=1), closed.variance)
            self._errors = np.full_like(self._both, closed.error)
        else:
            self.method = BY_POINTS
            self._sample()
        self.error = study.worst(self._errors)
        self._note_if_missed(self.error, tolerance)
        both = self._both.clip(0, 1).swapaxes(0, 1)
        self.first, self.total = map(self._by_output, both)
        whole = both @ self._variance / (self._variance.sum() + 1e-300)
        self.aggregated_first, self.aggregated_total = whole

    def _require_independence(self) -> None:
        names, owners = self._study.input_names, self._owners
        if self._inputs.independent:
            return
        for i, j in np.argwhere(self._inputs.linked() & (owners != owners[:, None])).tolist():
            raise ValueError(
                f"Sobol' indices need independent inputs, but {names[i]} and {names[j]} are "
                "correlated or share a constraint. Put them in one of the groups, or use shapley."
            )

    def _held(self, function: Callable[[Array], Any]) -> Rows:
        """Independence needs the inputs where the simulator fails too. The model may run away
        there, so it is held within the range that it has elsewhere."""
        if (limits := self._limits) is None:
            return function
        return lambda x: function(x).reshape(len(x), -1).clip(*limits)

    def _indices(self, averages: Array) -> Array:
        """(..., G, 2, Y)."""
        return self._shares(averages[..., :2, :], averages[..., 2:, :])

    def _pair(self, u: Array) -> Array:
        """The points a and b (2, n, X), from the halves of u (n, 2 X)."""
        levels = _halves(u)
        return self._inputs.from_unit(levels.reshape(2 * len(u), -1)).reshape(levels.shape)

    def _rough_control(self) -> Rows | None:
        """The model's cheap form, if it is close enough to carry most of the sampling."""
        if (rough := self._study.model.rough_mean()) is None:
            return None
        mean = self._study.mean(x := self._inputs.sample(256, "random"))
        try:
            gap = np.var(rough(x) - mean, axis=0)
        except FloatingPointError, ValueError:  # beyond single precision's range
            return None
        return self._held(rough) if np.all(gap <= MOST_GAP * mean.var(axis=0)) else None

    def _refine(
        self, estimator: Estimator, known: Array | None, goal: Goal, parts: int
    ) -> tuple[Array, int]:
        """The replicates' averages, and the number of points. `known` is the estimator's exact
        average for the control. With one part, that has all the groups."""
        control, rough, mean = self._control, self._rough, self._held(self._study.mean)
        members = self._members if parts > 1 else self._members[None]

        def of(function: Rows, points: Array, chosen: Places) -> Array:
            sums = estimator(function, points, members[chosen].reshape(-1, points.shape[2]))
            return sums if parts > 1 else sums[None]

        def sums(u: Array, chosen: Places) -> Array:
            total = of(rough or mean, self._pair(u), chosen)
            if control is None or known is None:
                return total
            exact = known[chosen] if parts > 1 else known
            return total + len(u) * exact - of(control, control.points(_halves(u)), chosen)

        def correction(u: Array, chosen: Places) -> Array:
            assert rough is not None
            return of(mean, points := self._pair(u), chosen) - of(rough, points, chosen)

        most = (
            MOST_EVALUATIONS // (FIELD_COST if self._study.is_field else 1) // (len(self.names) + 1)
        )
        with serial_blas:
            averages, n = refine(
                *(sums, 2 * len(self._inputs), self._seed, goal, most),
                block=self._block,
                least=32,
                n_parts=parts,
                correction=correction if rough else None,
            )
        return averages if parts > 1 else averages[:, 0], n

    def _fitted_control(self) -> Control | None:
        mean = self._held(self._study.mean)
        points = self._pair(unit_points(sobol_engine(2 * len(self._inputs), self._seed), 16))
        totals = self._indices(_pick_and_freeze(mean, points, self._members))[:, 1]
        return self._control_for(mean, self._inputs, totals)

    def _sample(self) -> None:
        control = self._control = self._fitted_control()
        self._rough, count = None if control else self._rough_control(), len(self.names)

        def errors(averages: Array) -> Array:
            return error_of(self._indices(averages))

        goal = Goal(self._study, self._tolerance, errors, lambda: self._model_errors)
        known = control.variances(self._owners) if control else None
        averages, n = self._refine(_pick_and_freeze, known, goal, count)
        self._both = self._indices(averages.mean(axis=0))
        scatter, self._variance = errors(averages), averages[:, :, 2].mean((0, 1))
        mean = self._held(self._study.mean)
        self._errors = self._widened(
            scatter, goal.unseen(mean, self._inputs, scatter, self._variance, n)
        )

    @functools.cached_property
    def second(self) -> Any:
        """(Y, G, G): the share of each pair's interaction alone, with zeros on the diagonal."""
        count, members = len(self.names), self._members
        result: Array = np.zeros((count, count, len(self._centre)))
        if self._closed and count > 1:
            i, j = np.triu_indices(count, 1)
            closed = self._shares(self._closed.explained(members[i] | members[j]), self._variance)
            result[i, j] = result[j, i] = closed - self._both[i, 0] - self._both[j, 0]
        elif count > 1:
            result = self._sampled_second()
        return self._by_output(result.clip(0, 1) * (1 - np.eye(count))[:, :, None])

    def _sampled_second(self) -> Array:
        def errors(averages: Array) -> Array:
            each = self._shares(error_of(averages[:, 0]), self._variance)
            return each[None, ~np.eye(len(each), dtype=bool)]

        def estimate(function: Rows) -> Array:
            sums = _interactions(self._held(function), points := self._few_points(), self._members)
            whole = _pick_and_freeze(self._held(function), points, self._members[:1])[0, 2]
            return self._shares(sums, whole)[~np.eye(len(sums), dtype=bool)]

        model_errors = functools.partial(model_error, self._study, self._seed, estimate)
        goal = Goal(self._study, self._tolerance, errors, model_errors)
        known = self._control.pairs(self._owners) if self._control else None
        averages, n = self._refine(_interactions, known, goal, 1)
        scatter, mean = errors(averages[:, None]), self._held(self._study.mean)
        unseen = goal.unseen(mean, self._inputs, scatter, self._variance, n)
        error = self._study.worst(self._widened(scatter, unseen))
        self._note_if_missed(error, self._tolerance, "The pairs' shares")
        return self._shares(averages.mean(axis=0), self._variance)

    def _few_points(self) -> Array:
        size = 1 << min(self._block, 256).bit_length() - 1
        return self._pair(unit_points(sobol_engine(2 * len(self._inputs), self._seed), size))

    @functools.cached_property
    def _model_errors(self) -> Array | float:
        points = self._few_points()

        def estimate(function: Rows) -> Array:
            sums = _pick_and_freeze(self._held(function), points, self._members)
            return self._indices(sums / points.shape[1])

        return model_error(self._study, self._seed, estimate)

    @property
    def _intervals(self) -> Array:
        return self._interval(self._both, self._errors, self._model_errors)

    @property
    def first_interval(self) -> tuple[Any, ...]:
        """(low, high) at 95%, from epistemic uncertainty and the computation's error."""
        return tuple(map(self._by_output, self._intervals[:, :, 0]))

    @property
    def total_interval(self) -> tuple[Any, ...]:
        """The same as `first_interval`, for the total indices."""
        return tuple(map(self._by_output, self._intervals[:, :, 1]))

    @functools.cached_property
    def derivative_based(self) -> Any:
        """E[(dy/dx)²] var(x)/var(y), summed over a group. For a Gaussian input it bounds the total
        index from above, and for a uniform one 12/π² times it does."""
        x = self._inputs.within(self._study.works if self._limits is not None else None)
        x = x.sample(2**13, "sobol", seed=self._seed)
        parts = np.array_split(x, 1 + x.size * len(self._centre) // 2**22)
        squares = sum(np.sum(self._study.model.jacobian(part) ** 2, axis=0) for part in parts)
        y = self._study.mean(x)
        parts_of_var = self._members @ np.transpose(squares / len(x) * x.var(axis=0))
        return self._by_output(self._shares(parts_of_var, np.var(y - y[0], axis=0)))

    @override
    def table(self) -> Table:
        return self._table({name: (name, f"{name}_interval") for name in ("first", "total")})


def sobol(
    model: Model | Function,
    inputs: Inputs,
    *,
    groups: Groups = None,
    tolerance: float = 2e-3,
    seed: int = 0,
    progress: bool = True,
) -> Indices:
    """The Sobol' indices of the model's mean.

    Parameters
    ----------
    model : Model or function
    inputs : Inputs
        Independent, except within a group.
    groups : dict of lists, or list of lists, optional
        Inputs, by name or position, that count as one.
    tolerance : float
        Of each index, at 95%.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    Indices

    Examples
    --------
    >>> inputs = tg.Inputs([stats.norm()] * 2)
    >>> tg.sobol(lambda x: x[:, 0] + 2 * x[:, 1], inputs).first.round(2)
    array([0.2, 0.8])
    """
    checked_tolerance(tolerance)
    with Study.running("Sobol' indices", model, inputs, progress) as (study, inputs):
        if len(inputs) > MOST_INPUTS:
            raise ValueError(f"sobol takes up to {MOST_INPUTS:,} inputs, not {len(inputs):,}.")
        return Indices(study, inputs, groups, tolerance, seed)
