"""The best point of a space: SciPy's optimisers from several starts, and discrete moves."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import optimize

from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study
from tagi_cy.studies._responses import Responses
from tagi_cy.studies._space import Space

MOST_ITERATIONS = 200
INSIDE = 1e-8  # by which a solver aims within a limit, since it may stop just beyond its aim
SAFE = 0.9  # the least `Study.success` of a design
APART = 0.15  # of the box, between starts
STILL = 1e-6  # of the box
INFEASIBLE = 1e12


class Problem(NamedTuple):
    """Make the greatest of the first `n_goals` columns least, with the others at most zero."""

    values: Callable[[Array], Array]  # from x (n, X) to (n, columns)
    slopes: Callable[[Array], Array]  # from x (X,) to (columns, X)
    n_goals: int = 1


class Found(NamedTuple):
    merit: float
    x: Array
    converged: bool

    @property
    def feasible(self) -> bool:
        return self.merit < INFEASIBLE


def differences(function: Callable[[Array], Array], x: Array, space: Space) -> Array:
    """(columns, X): central ones, by the continuous inputs."""
    steps = np.diag(1e-5 * space.ranges)[space.smooth]
    ends = (x + steps).clip(*space.box), (x - steps).clip(*space.box)
    up, down = np.split(function(np.vstack(ends)), 2)
    slopes = np.zeros((up.shape[1], len(x)))
    slopes[:, space.smooth] = (up - down).T / np.sum(ends[0] - ends[1], axis=1)
    return slopes


def nominal(responses: Responses, space: Space) -> Problem:
    def slopes(x: Array) -> Array:
        margins = differences(responses.margins, x, space) if responses.scores.any() else 0
        return np.asarray(responses.jacobian(x[None])[0] + margins)

    return Problem(lambda x: responses.mean(x) + responses.margins(x), slopes, responses.n_goals)


def where_it_works(problem: Problem, study: Study, space: Space) -> Problem:
    """With one more limit, if the simulator fails anywhere."""
    if study.failure_chance is None:
        return problem

    def risk(x: Array) -> Array:
        return SAFE - study.success(x)[:, None]

    return problem._replace(
        values=lambda x: np.hstack([problem.values(x), risk(x)]),
        slopes=lambda x: np.vstack([problem.slopes(x), differences(risk, x, space)]),
    )


def _room(limits: Array) -> Array:
    """What a solver must keep from falling below zero. It aims a little within each limit, but one
    that holds is never reported as broken: an output may lie flat on its limit, as max(0, g) does,
    and no step could mend that."""
    return np.where(limits > 0, -limits - INSIDE, np.maximum(-limits - INSIDE, 0))


class Search:
    def __init__(self, problem: Problem, space: Space) -> None:
        self.problem, self.space = problem, space

    def merits(self, x: Array, values: Array | None = None) -> Array:
        """The goal, or for an infeasible point a huge number that grows with its violation."""
        values = self.problem.values(x) if values is None else values
        goals, limits = np.hsplit(values, [self.problem.n_goals])
        excess = limits.clip(0).sum(axis=1) + self.space.excess(x)
        return np.where(
            excess > 0, INFEASIBLE * (1 + excess), goals.max(axis=1).clip(max=INFEASIBLE / 2)
        )

    def _linear(self, start: Array, extra: int) -> list[Any]:
        """The inputs' constraints on the unit coordinates of the continuous ones. SLSQP needs its
        equations to be independent, so they are replaced by an orthonormal basis."""
        if (linear := self.space.linear) is None:
            return []
        smooth, (low, _) = self.space.smooth, self.space.box
        matrix = np.pad((linear.matrix * self.space.ranges)[:, smooth], [(0, 0), (0, extra)])
        at, sizes = linear.matrix @ np.where(smooth, low, start), abs(matrix).sum(axis=1)
        equal, limits = (linear.low == linear.high) & (sizes > 0), []
        if (rows := (linear.low < linear.high) & (sizes > 0)).any():
            ends = ((end - at)[rows] / sizes[rows] for end in (linear.low, linear.high))
            limits.append(optimize.LinearConstraint(matrix[rows] / sizes[rows, None], *ends))
        if equal.any():
            left, values, axes = np.linalg.svd(matrix[equal] / sizes[equal, None], False)
            kept = values > 1e-9
            sums = ((linear.low - at)[equal] / sizes[equal] @ left)[kept] / values[kept]
            limits.append(optimize.LinearConstraint(axes[kept], sums, sums))
        return limits

    def descend(self, start: Array, iterations: int = MOST_ITERATIONS) -> Found:
        """Over the continuous inputs. Several goals are held below one more variable."""
        problem, space = self.problem, self.space
        smooth, width, extra = space.smooth, space.smooth.sum(), int(problem.n_goals > 1)
        first = problem.values(start[None])
        best = Found(self.merits(start[None], first)[0], start, True)
        if width == 0:
            return best
        above = (np.arange(first.shape[1]) < problem.n_goals)[:, None] * np.ones(extra)

        def point(key: bytes) -> Array:
            x, unit = start.copy(), np.frombuffer(key)[:width]
            x[smooth] = space.box[0, smooth] + unit * space.ranges[smooth]
            return np.asarray(x.clip(*space.box))

        @functools.lru_cache(1)
        def values(key: bytes) -> Array:
            nonlocal best
            found = problem.values(x := point(key)[None])
            if (merit := self.merits(x, found)[0]) < best.merit:
                best = Found(merit, x[0], True)
            level = np.frombuffer(key)[width:]
            return np.concatenate([level, found[0] - above @ level])

        @functools.lru_cache(1)
        def slopes(key: bytes) -> Array:
            own = np.hstack([(problem.slopes(point(key)) * space.ranges)[:, smooth], -above])
            return np.vstack([np.eye(extra, width + extra, width), own])

        latest: Array = np.full(len(start), np.inf)

        def stop_at_rest(v: Array) -> None:
            """At the best point, steps this short only follow a surrogate's rounding."""
            nonlocal latest
            before, latest = latest, point(v.tobytes())
            if np.all(abs(np.array([before, best.x]) - latest) <= STILL * space.ranges):
                raise StopIteration

        limits = self._linear(start, extra)
        if first.shape[1] > 1:
            limits.append({"type": "ineq", "fun": lambda v: _room(values(v.tobytes())[1:])})
            limits[-1]["jac"] = lambda v: -slopes(v.tobytes())[1:]
        result = optimize.minimize(  # type: ignore[call-overload]
            lambda v: values(v.tobytes())[0],
            np.append(
                space.to_unit(start[None])[0, smooth], [first[0, : problem.n_goals].max()] * extra
            ),
            jac=lambda v: slopes(v.tobytes())[0].copy(),
            method="SLSQP" if limits else "L-BFGS-B",
            bounds=[(0, 1)] * width + [(None, None)] * extra,
            constraints=limits,
            # Asked for more, SLSQP spends its line searches on a surrogate's rounding.
            tol=INSIDE if limits else 1e-10,
            callback=stop_at_rest,
            options={"maxiter": iterations},
        )
        return best._replace(converged=result.nit < iterations)

    def improve(self, found: Found) -> Found:
        """Changes of the discrete inputs, for as long as one is better. If none is as it stands,
        the continuous inputs are solved again for each of the most promising."""
        tried = {found.x[~self.space.smooth].tobytes()}
        while len(x := self.space.neighbours(found.x)):
            x = x[np.argsort(self.merits(x))]
            trials = (row for row in x[:16] if row[~self.space.smooth].tobytes() not in tried)
            for row in trials:
                tried.add(row[~self.space.smooth].tobytes())
                if (trial := self.descend(row)).merit < found.merit:
                    found = trial
                    break
            else:
                break
        return found

    def starts(self, x: Array, merits: Array, count: int) -> list[Array]:
        """The best of the points that lie apart."""
        unit, merits, chosen = self.space.to_unit(x), merits.copy(), list[Array]()
        while len(chosen) < count and merits.min() < np.inf:
            chosen.append(x[k := merits.argmin()])
            merits[np.max(abs(unit - unit[k]), axis=1) < APART] = np.inf
        return chosen

    def best(self, x: Array, count: int, report: Callable[[float], None]) -> Found:
        """From that many of the candidates x."""
        results = []
        for start in self.starts(x, self.merits(x), count):
            results.append(self.descend(start))
            report(len(results) / (count + 1))
        return self.improve(min(results, key=lambda found: found.merit))
