"""Shapley effects: each input's share of the outputs' variance, whatever their dependence.

An input's effect is the variance that knowing it explains beyond the inputs before it, averaged
over all their orders (Owen; Song, Nelson and Staum).
"""

import functools
from collections.abc import Callable
from typing import Any, override

import numpy as np
lazy from scipy.special import comb, ndtri

from tagi_cy._core.cubature import checked_tolerance
from tagi_cy._core.model import Model
from tagi_cy._results import BY_POINTS, CLOSED_FORM
from tagi_cy._utils.points import sobol_engine, unit_points
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study
from tagi_cy.studies._closed_form import ClosedForm
from tagi_cy.studies._function import Function
from tagi_cy.studies._inputs import Inputs, jitter
from tagi_cy.studies._result import Table
from tagi_cy.studies._sampling import Goal, Rows, border_error, error_of, model_error, refine
from tagi_cy.studies._shares import FIELD_COST, MOST_EVALUATIONS, Groups, Shares

MOST_CLOSED, MOST_NESTED = 12, 6  # groups, of which every subset is taken
INNER, OUTER = 32, 64  # points of the nested estimate
MOST_INPUTS = 1000


def _every_subset(count: int) -> tuple[np.ndarray, Array]:
    """The subsets (S, G), and the weight (G, S) of each one's variance in each effect."""
    subsets = (np.arange(2**count)[:, None] >> np.arange(count)) % 2 > 0
    others = subsets.sum(axis=1) - subsets.T
    return subsets, (2 * subsets.T - 1) / (count * comb(count - 1, others))


def _along(keys: Array) -> tuple[np.ndarray, Array]:
    """The same for the orders in which the rows of keys (n, G) sort, and for their reverses."""
    ranks = np.argsort(np.argsort(np.vstack([keys, -keys])))[:, None]
    sizes = np.arange(keys.shape[1] + 1)[:, None]
    weights = 1.0 * (sizes == ranks + 1) - (sizes == ranks)
    return np.vstack(list(ranks < sizes)), np.vstack(list(weights)).T / len(ranks)


class Effects(Shares):
    """The result of `shapley`. G is the number of inputs, or of groups and of the inputs in none.

    Attributes
    ----------
    names : tuple of str
        (G,).
    effects : ndarray
        (Y, G), or (G,) for a one-dimensional y. An output's effects sum to one.
    aggregated_effects : ndarray
        (G,): the shares of the sum of all the outputs' variances.
    method : str
    error : float
        The 95% bound of the computation alone. Of a field, it holds for nine outputs in ten.
    """

    def __init__(
        self, study: Study, inputs: Inputs, groups: Groups, tolerance: float, seed: int
    ) -> None:
        super().__init__(study, groups, inputs.sample(64, "random"), seed)
        self._inputs, count, width = inputs, len(self.names), len(inputs)
        closed, self._width = ClosedForm.of(study, inputs, tolerance), count + 2 * width
        self.method = CLOSED_FORM if closed and count <= MOST_CLOSED else BY_POINTS
        self._block = 2**21 // ((count + 1) * (width + len(self._centre)) + width**2) + 1
        self._block = OUTER if inputs.restricted else min(self._block, 4096)

        def exactly(subsets: np.ndarray, weights: Array) -> Array:
            assert closed is not None
            return np.asarray(weights @ closed.explained(subsets[:, self._owners]))

        control = None
        if inputs.independent and not closed:
            pilot = self._sums(study.mean, inputs, self._few_points(32))
            control = self._control_for(study.mean, inputs, abs(self._normalised(pilot)))
        known = control.effects(self._owners) if control else np.zeros(1)

        def sums(u: Array, _: object) -> Array:
            if closed:
                return len(u) * exactly(*_along(u[:, :count]))[None]
            found = self._sums(study.mean, inputs, u)
            if control:
                keys, a, b = np.split(u, [count, count + width], axis=1)
                found += len(u) * known - self._chains(control, keys, a, b, control.points)
            return found[None]

        def errors(averages: Array) -> Array:
            return error_of(self._normalised(averages))

        self._errors: Array
        if self.method == CLOSED_FORM:
            parts, self._errors = exactly(*_every_subset(count)), np.zeros(1)
        else:
            cost = 16 * count if closed else count + 1
            if inputs.restricted:
                cost = INNER * (2**count if count <= MOST_NESTED else 2 * count)
            goal = Goal(study, tolerance, errors, lambda: self._model_errors)
            most = 2 * MOST_EVALUATIONS // (FIELD_COST if study.is_field else 1) // cost
            averages, n = refine(
                *(sums, self._width, seed, goal, most),
                block=16 if closed else self._block,
                least=16 if closed else 2 * OUTER,
            )
            parts, scatter = averages.mean(axis=0)[0], errors(averages)[0]
            unseen = goal.unseen(study.mean, inputs, scatter, parts.sum(axis=0), n)
            self._errors = self._widened(scatter, unseen)
        self._errors = self._errors + (closed.error if closed else 0)
        self._effects, self.error = self._normalised(parts.clip(0)), study.worst(self._errors)
        self.effects = self._by_output(self._effects)
        self.aggregated_effects = parts.clip(0).sum(axis=1) / (parts.clip(0).sum() + 1e-300)
        self._note_if_missed(self.error, tolerance)

    def _normalised(self, parts: Array) -> Array:
        return self._shares(parts, parts.sum(axis=-2, keepdims=True))

    def _few_points(self, count: int) -> Array:
        return unit_points(sobol_engine(self._width, self._seed), count)

    def _sums(self, function: Callable[[Array], Any], inputs: Inputs, u: Array) -> Array:
        """(G, Y), from uniform points (n, G + 2 X)."""

        def centred(x: Array) -> Array:
            return np.asarray(function(x).reshape(len(x), -1) - self._centre)

        keys, a, b = np.split(u, [len(self.names), len(self.names) + len(inputs)], axis=1)
        if not inputs.restricted:
            return self._chains(centred, keys, a, b, inputs.from_unit)
        count = len(self.names)
        subsets, weights = _every_subset(count) if count <= MOST_NESTED else _along(keys[:1])
        inner = unit_points(sobol_engine(a.shape[1], self._seed), INNER // 2)
        shifts = np.stack([b, np.random.default_rng(u[0].view(np.uint64)).random(b.shape)])
        points = ndtri(((shifts[:, :, None] + inner) % 1).clip(1e-12))
        outer = ndtri(a)
        left = [self._left(centred, inputs, each[self._owners], outer, points) for each in subsets]
        return np.asarray(-len(u) * weights @ left)

    def _chains(self, function: Rows, keys: Array, a: Array, b: Array, points: Rows) -> Array:
        """Each point has an order of its own, along which its coordinates turn from b to a. Half
        the squared distance of f from its last value is the variance still unexplained. `points`
        gives what f takes at the levels of independent inputs."""
        inputs, (n, count) = self._inputs, keys.shape
        ranks = np.argsort(np.argsort(keys))
        known = ranks[:, self._owners] < np.arange(count + 1)[:, None, None]
        if inputs.independent:
            x = np.where(known, points(a), points(b))
        else:
            (shift, cov), order = inputs.copula(), np.argsort(ranks[:, self._owners], kind="stable")
            root = np.linalg.cholesky(cov[order[..., None], order[:, None]] + jitter(len(cov)))
            back, rows = np.argsort(order), np.arange(n)[:, None, None]
            root = root[rows, back[:, None], back[..., None]]
            x = inputs.at_scores(
                shift + (np.where(known, ndtri(a), ndtri(b)).swapaxes(0, 1) @ root).swapaxes(0, 1)
            )
        y = function(x.reshape(-1, len(inputs))).reshape(count + 1, n, -1)
        gains = -np.diff((y - y[-1]) ** 2, axis=0) / 2
        return np.asarray(gains[ranks.T, np.arange(n)].sum(axis=1))

    def _left(
        self, function: Rows, inputs: Inputs, known: np.ndarray, outer: Array, inner: Array
    ) -> Array:
        """(Y,): E var(Y | the known inputs), for inputs with weights. The inner points (2, n, K, X)
        come in two independent halves, so that the product of their means has no bias."""
        if known.all():
            return np.zeros(len(self._centre))
        usual = inputs.order()
        order = usual[np.argsort(~known[usual], kind="stable")]
        u = np.where(known, outer[:, None], inner)
        x, logs = inputs.weighted(u.reshape(-1, len(known)), order)
        if logs.max() == -np.inf:
            raise ValueError("Shapley effects cannot be sampled under these constraints.")
        weights, y = np.exp(logs - logs.max()), np.zeros((len(x), len(self._centre)))
        y[weights > 0] = function(x[weights > 0])
        weights, y = weights.reshape(*u.shape[:3], 1), y.reshape(*u.shape[:3], -1)
        totals = weights.sum(axis=2)
        y -= (weights * y).sum(axis=(0, 2))[:, None] / (totals.sum(axis=0)[:, None] + 1e-300)
        means = (weights * y).sum(axis=2) / (totals + 1e-300)
        squares = np.sum(weights * y * y, axis=(0, 2)) - totals.sum(axis=0) * means[0] * means[1]
        return np.asarray(squares.sum(axis=0) / totals.sum())

    @functools.cached_property
    def _model_errors(self) -> Array:
        study, inputs = self._study, self._inputs
        u = self._few_points(
            16 if inputs.restricted else 1 << min(self._block, 512).bit_length() - 1
        )

        def estimate(function: Rows, inputs: Inputs) -> Array:
            return self._normalised(self._sums(function, inputs, u) / len(u))

        return np.asarray(
            np.hypot(
                model_error(study, self._seed, lambda function: estimate(function, inputs)),
                border_error(study, inputs, lambda within: estimate(study.mean, within)),
            )
        )

    @functools.cached_property
    def interval(self) -> tuple[Any, ...]:
        """(low, high) at 95%, from the model's uncertainty and the computation's error."""
        ends = self._interval(self._effects, self._errors, self._model_errors)
        return tuple(map(self._by_output, ends))

    @override
    def table(self) -> Table:
        return self._table({"effect": ("effects", "interval")})


def shapley(
    model: Model | Function,
    inputs: Inputs,
    *,
    groups: Groups = None,
    tolerance: float = 3e-3,
    seed: int = 0,
    progress: bool = True,
) -> Effects:
    """The Shapley effects of the model's mean, which hold for dependent inputs too.

    Parameters
    ----------
    model : Model or function
    inputs : Inputs
        At most 1,000.
    groups : dict of lists, or list of lists, optional
        Inputs, by name or position, that count as one.
    tolerance : float
        Of each effect, at 95%.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    Effects

    Examples
    --------
    >>> inputs = tg.Inputs.gaussian([0, 0], [[1, 0.9], [0.9, 1]])
    >>> tg.shapley(lambda x: x[:, 0], inputs).effects.round(1)
    array([0.6, 0.4])
    """
    checked_tolerance(tolerance)
    with Study.running("Shapley effects", model, inputs, progress) as (study, inputs):
        if len(inputs) > MOST_INPUTS:
            raise ValueError(f"shapley takes up to {MOST_INPUTS:,} inputs, not {len(inputs):,}.")
        return Effects(study, inputs, groups, tolerance, seed)
