"""The designs that no other beats in every objective.

Each is the solution of one scalar problem (Pascoletti and Serafini): from a reference point
between the objectives' separate optima, go as far as possible along the diagonal. Unlike a weighted
sum, that reaches the parts of a front that are not convex.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, override

import numpy as np

from tagi_cy._core.model import Model
from tagi_cy._utils import validation as check
from tagi_cy._utils.design import Design
from tagi_cy._utils.points import sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study
from tagi_cy.studies._function import Function
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._minimize import CANDIDATES, CONFIDENCE
from tagi_cy.studies._responses import Limits, Responses, read_objectives
from tagi_cy.studies._result import Result, Table
from tagi_cy.studies._search import Found, Problem, Search, nominal, where_it_works
from tagi_cy.studies._space import Space

MOST_POINTS = 2000
TIE = 1e-4  # the weight of the other objectives, so that none is worse than it need be


@dataclass(frozen=True, repr=False)
class Front(Result):
    """The result of `pareto`: m designs, in the order of the first of P objectives.

    Attributes
    ----------
    x : ndarray
        (m, X), with labels for categorical inputs.
    values, std : ndarray
        (m, P): the objectives, and their epistemic stds.
    interval : pair of ndarray
        The objectives' 95% intervals.
    names, objectives : tuple of str
        Of the inputs, and of those outputs.
    """

    x: Any
    values: Array
    std: Array
    interval: tuple[Array, Array]
    names: tuple[str, ...]
    objectives: tuple[str, ...]
    failing: float
    notes: list[str]

    @override
    def table(self) -> Table:
        columns: dict[str, Any] = {}
        for name, values, std in zip(self.objectives, self.values.T, self.std.T, strict=True):
            columns |= {name: values, f"{name} std": std}
        columns |= dict(zip(self.names, np.asarray(self.x).T, strict=True))
        return Table("design", [str(k) for k in range(len(self.x))], columns)

    @override
    def _summary(self) -> str:
        return ""


def unbeaten(values: Array, slack: Array | float = 0) -> np.ndarray:
    """The rows, by the first column, that no earlier one matches in all to within the slack."""
    kept: list[int] = []
    for k in np.argsort(np.sum(values / (np.ptp(values, axis=0) + 1e-300), axis=1), kind="stable"):
        if not np.all(values[kept] <= values[k] + slack, axis=1).any():
            kept.append(k)
    return np.asarray(np.array(kept, int)[np.argsort(values[kept, 0])])


def simplex_points(count: int, n: int, seed: int) -> Array:
    """(n, count): even weights that sum to one."""
    cuts = (np.arange(n)[:, None] + 1) / (n + 1)
    if count > 2:
        cuts = np.sort(sobol_engine(count - 1, seed).random(1 << n.bit_length())[:n])
    return np.diff(cuts, prepend=0, append=1)


class _Sweep:
    """It keeps every point that it has met, as a start for the later problems."""

    def __init__(self, problem: Problem, space: Space, x: Array) -> None:
        self.problem, self.space, self.x, self.values = problem, space, x, problem.values(x)

    def solve(self, weights: Array, offsets: Array, starts: int) -> Found:
        """The least of the greatest of weights · objectives − offsets."""
        whole, count = self.problem, self.problem.n_goals

        def mixed(values: Array) -> Array:
            return np.hstack([values[:, :count] @ weights.T, values[:, count:]])

        shift = np.pad(offsets, (0, self.values.shape[1] - count))
        problem = Problem(
            lambda x: mixed(whole.values(x)) - shift,
            lambda x: mixed(whole.slopes(x).T).T,
            len(weights),
        )
        search = Search(problem, self.space)
        chosen = search.starts(self.x, search.merits(self.x, mixed(self.values) - shift), starts)
        found = search.improve(min(map(search.descend, chosen), key=lambda found: found.merit))
        self.x = np.vstack([self.x, found.x])
        self.values = np.vstack([self.values, whole.values(found.x[None])])
        return found


def pareto(
    model: Model | Function,
    inputs: Inputs,
    objectives: Mapping[Any, Literal["min", "max"]],
    *,
    constraints: Limits = None,
    confidence: float = CONFIDENCE,
    n: int = 40,
    seed: int = 0,
    progress: bool = True,
) -> Front:
    """The front of several objectives.

    Parameters
    ----------
    model : Model or function
    inputs : Inputs
    objectives : dict
        "min" or "max", by output name or position.
    constraints, confidence
        As in `minimize`.
    n : int
        The number of designs to look for. A front with gaps, or of few designs, gives fewer.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    Front

    Examples
    --------
    >>> def beam(x):
    ...     return {"mass": x[:, 0], "sag": 1 / x[:, 0]}
    >>> inputs = tg.Inputs([stats.uniform(1, 3)])
    >>> front = tg.pareto(beam, inputs, {"mass": "min", "sag": "min"}, n=5)
    >>> front.values.prod(axis=1).round(3)
    array([1., 1., 1., 1., 1.])
    """
    with Study.running("Pareto front", model, inputs, progress, ranges=False) as (study, inputs):
        count = len(goals := read_objectives(objectives, study.output_names))
        n, space = check.whole_number(n, "n", least=count, most=MOST_POINTS), Space(inputs)
        x = space.spread(CANDIDATES, seed)
        responses = Responses(study, goals, constraints, confidence, x)
        sweep = _Sweep(where_it_works(nominal(responses, space), study, space), space, x)
        results = [sweep.solve(row[None], np.zeros(1), 6) for row in np.eye(count) + TIE]
        if not any(found.feasible for found in results):
            raise ValueError(
                "No design was found that meets the constraints, with a margin for the model's "
                "uncertainty. minimize gives the one that breaks them least."
            )
        corners = sweep.values[-count:, :count]
        ranges = np.maximum(np.ptp(corners, axis=0), 1e-6)
        weights = (np.eye(count) + TIE) / ranges
        for shares in simplex_points(count, n - count, seed):
            results.append(sweep.solve(weights, weights @ (shares @ corners), 2))
            study.report(len(results) / n)
        feasible = np.array([found.feasible for found in results])
        x, values = sweep.x[-n:][feasible], sweep.values[-n:, :count][feasible]
        x = x[unbeaten(values, 1e-6 * ranges)]
        x = x[:: int(responses.signs[0])]
        study.check_range(x, "the front's designs")
        mean, std = (each[:, :count] for each in responses.reported(x))
        low, high = (
            responses.study.at_score(x, a, False)[:, responses.outputs[:count]]
            for a in (-1.96, 1.96)
        )
        names = tuple(study.input_names), tuple(responses.names[:count])
        designs = Design.of(inputs.labelled(x), inputs.names)
        return Front(designs, mean, std, (low, high), *names, study.failing, study.notes)
