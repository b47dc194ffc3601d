"""A design under scatter: the mean or a quantile of its goal, and the reliability of its limits.

Both are averages over fixed points of the scatter, so they are smooth in the design, and their
derivatives are averages of the model's. A reliability r holds if the r quantile of the greatest
limit is at most zero. A far quantile takes its points by importance sampling, from unit Gaussians
whose centres the cross-entropy method moves into that tail.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.special import logsumexp, ndtr, ndtri

from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._mixture import spread_out
from tagi_cy.studies._responses import Responses
from tagi_cy.studies._search import Found, Problem, Search, nominal, where_it_works
from tagi_cy.studies._space import Space

COARSE, FINE, CHECK = 256, 4096, 32768  # points of the scatter
CENTRES, MOST_MODES = 4, 8  # for each limit, and the limits that get them
SMOOTHING = 0.05  # of a quantile, in normal scores
ROUNDS = 5


def whole_inputs(design: Inputs, scatter: Inputs) -> Inputs:
    """The design's inputs, and then the others."""
    if not isinstance(scatter, Inputs) or not isinstance(design, Inputs):
        raise TypeError("Describe the design and its scatter with tagi_cy.Inputs.")
    if not (design.names and scatter.names):
        if len(design) != len(scatter):
            raise ValueError(
                "uncertain must have every input, unless it and the design have names."
            )
        return design
    pairs = zip(scatter.names, scatter.marginals, strict=True)
    others = {name: marginal for name, marginal in pairs if name not in design.names}
    return design.joined(Inputs(others)) if others else design


class Points(NamedTuple):
    moves: Array  # (m, X), to add to a design
    weights: Array  # (m,), whose sum estimates one
    u: Array


def _quantile_weights(values: Array, weights: Array, level: float) -> Array:
    """(n, m): what each value counts in its row's smoothed quantile."""
    order = np.argsort(-values, axis=1)
    beyond = np.cumsum(weights[order], axis=1).clip(max=1)
    beyond[:, -1] = 1
    shares, result = ndtr((ndtri(beyond) + ndtri(level)) / SMOOTHING), np.empty(values.shape)
    np.put_along_axis(result, order, np.diff(shares, prepend=0), axis=1)
    return result


class Robust:
    """`space` has the design's inputs, with the others fixed at the middle of their scatter."""

    def __init__(
        self, study: Study, inputs: Inputs, design: Inputs, scatter: Inputs, seed: int
    ) -> None:
        names, self.study, self.seed = list(study.input_names), study, seed
        by_name = design.names and scatter.names
        own = scatter.names if by_name else design.names or names
        check.require_columns(names, own or (), "The model")
        self.places = np.array([names.index(name) for name in own or ()])
        self.designed = np.isin(names, design.names or ()) if by_name else np.ones(len(names), bool)
        categories = study.model.categories
        self.scatter = scatter.coded_for(
            {
                j: categories[k]
                for j, k in enumerate(self.places.tolist())
                if k in categories and not self.designed[k]
            },
            own or (),
        )
        for k, (low, high) in zip(self.places, self.scatter.box().T, strict=True):
            if self.designed[k] and (low > 0 or high < 0 or (k in categories and low < high)):
                raise ValueError(
                    f"{names[k]} is in the design and in uncertain, where it must then be scatter "
                    "about zero that is added to a number. For an input that you do not choose, "
                    "leave it out of the design."
                )
        self.middle = np.zeros(len(names))
        self.middle[self.places] = self.scatter.typical() * ~self.designed[self.places]
        others = np.flatnonzero(~self.designed).tolist()
        self.space = Space(inputs.given({k: self.middle[k] for k in others}, informs=()))

    def points(self, n: int, centres: Array | None = None, seed: int = 0) -> Points:
        """A quarter are about the origin, which bounds the weights."""
        engine = sobol_engine(len(self.scatter), [self.seed, seed])
        u, logs = normal_points(engine, n), np.zeros(n)
        total = np.exp(self.scatter.weighted(u)[1]).mean()
        if centres is not None and len(centres):
            every = np.vstack([np.zeros((-(-len(centres) // 3), u.shape[1])), centres])
            own = np.arange(n) * len(every) // n
            u = u + every[own]
            shares = np.log(np.bincount(own, minlength=len(every)).clip(1e-300) / n)
            logs = -logsumexp(u @ every.T - np.sum(every**2, axis=1) / 2 + shares, axis=1)
        values, more = self.scatter.weighted(u)
        moves, kept = np.zeros((n, len(self.middle))), more > -np.inf
        moves[:, self.places] = values
        return Points((moves - self.middle)[kept], np.exp(logs + more)[kept] / (n * total), u[kept])

    def _centres(self, column: Callable[[Array], Array], x: Array, level: float) -> Array:
        """Within the tail of one column beyond its quantile, at the design x."""
        centres, rng = np.empty((0, len(self.scatter))), np.random.default_rng(self.seed)
        for _ in range(10):
            points = self.points(FINE // 2, centres)
            order = np.argsort(-column(x + points.moves))
            count = np.searchsorted(np.cumsum(points.weights[order]), 1 - level)
            tail = order[: max(count, len(order) // 10)]
            u, weights = points.u[tail], points.weights[tail]
            parts = weights * (spread_out(u, weights, CENTRES, rng) == np.arange(CENTRES)[:, None])
            parts = parts[parts.any(axis=1)]
            centres = parts @ u / parts.sum(axis=1, keepdims=True)
            if count >= len(tail):
                break
        return centres

    def _tail(self, responses: Responses, columns: slice, x: Array, level: float) -> Array:
        """Centres for those of the columns that are nearest to their limits."""
        y = responses.mean(x + self.points(COARSE).moves)
        nearness = (y.mean(axis=0) / (y.std(axis=0) + 1e-300))[columns]
        chosen = np.arange(y.shape[1])[columns][np.argsort(-nearness)[:MOST_MODES]]

        def column(k: int) -> Callable[[Array], Array]:
            return lambda z: responses.mean(z)[:, k]

        return np.concatenate([self._centres(column(k), x, level) for k in chosen.tolist()])

    def _column(
        self, responses: Responses, columns: slice, points: Points, level: float | None, near: Array
    ) -> Problem:
        """The mean, or the quantile, of the greatest of those columns. The margins for the model's
        uncertainty stay as they are at the design `near`."""
        margins = responses.margins(near + points.moves)[:, columns] if columns.start else 0

        def parts(x: Array) -> tuple[Array, Array]:
            y = responses.mean((x[:, None] + points.moves).reshape(-1, x.shape[1]))
            y = y[:, columns].reshape(len(x), len(points.moves), -1) + margins
            if level is None:
                return y, np.tile(points.weights / points.weights.sum(), (len(x), 1))
            return y, _quantile_weights(y.max(axis=2), points.weights, level)

        def values(x: Array) -> Array:
            slabs = (parts(x[rows]) for rows in check.slabs(len(x), points.moves.size))
            return np.concatenate([np.sum(y.max(axis=2) * weights, axis=1) for y, weights in slabs])

        def slopes(x: Array) -> Array:
            (y,), (weights,) = parts(x[None])
            rows = np.flatnonzero(weights > 1e-6 * weights.max())
            each = responses.jacobian(x + points.moves[rows])[:, columns]
            return np.asarray(weights[rows] @ each[np.arange(len(rows)), y[rows].argmax(axis=1)])

        return Problem(values, slopes)

    def solve(
        self,
        responses: Responses,
        quantile: float | None,
        reliability: float | None,
        candidates: Array,
    ) -> tuple[Found, float, float | None]:
        """The design, its goal's column, and the reliability of the model's mean there."""
        study, space, goal, limits = self.study, self.space, slice(0, 1), slice(1, None)

        def search(x: Array, n: int, aim: float | None) -> tuple[Search, Array | None]:
            centres = None if quantile is None else self._tail(responses, goal, x, quantile)
            points = self.points(n if quantile else n // 4, centres)
            columns, centres = [self._column(responses, goal, points, quantile, x)], None
            if aim is not None:
                centres = self._tail(responses, limits, x, aim)
                columns.append(self._column(responses, limits, self.points(n, centres), aim, x))
            problem = Problem(
                lambda x: np.column_stack([column.values(x) for column in columns]),
                lambda x: np.array([column.slopes(x) for column in columns]),
            )
            return Search(where_it_works(problem, study, space), space), centres

        start = Search(nominal(responses, space), space).best(candidates, 2, lambda share: None).x
        coarse, aim = search(start, COARSE, reliability)[0], reliability
        found = coarse.best(
            np.vstack([start, candidates[:256]]), 6, lambda share: study.report(share / 2)
        )
        for step in range(ROUNDS):
            (fine, centres), before = search(found.x, FINE, aim), found.x
            found, reached = fine.descend(found.x, 50), None
            study.report(0.5 + (step + 1) / (2 * ROUNDS))
            settled = np.max(abs(found.x - before) / (space.ranges + 1e-300)) < 0.01
            if reliability is not None and aim is not None:
                points = self.points(CHECK, centres, 1)
                fails = responses.mean(found.x + points.moves)[:, limits].max(axis=1) > 0
                reached = 1 - float(points.weights @ fails)
                if found.feasible and reached < reliability:
                    aim, settled = 1 - 0.99 * (1 - aim) * (1 - reliability) / (1 - reached), False
            if settled:
                break
        return (
            found._replace(converged=bool(settled)),
            fine.problem.values(found.x[None])[0, 0],
            reached,
        )
