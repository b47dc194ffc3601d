"""The next simulator runs."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.spatial import KDTree

from tagi_cy._core.model import KeptRuns, Model
from tagi_cy._utils import validation as check
from tagi_cy._utils.design import Design
from tagi_cy._utils.types import Array
from tagi_cy.studies._acquisition import Acquisition, Error, Improvement, Threshold
from tagi_cy.studies._beliefs import Beliefs, OfModel, OfRuns
from tagi_cy.studies._checks import Study, position
from tagi_cy.studies._exceedance import finite_threshold
from tagi_cy.studies._function import Function
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._pareto import unbeaten
from tagi_cy.studies._responses import Limits, Responses, read_objectives
from tagi_cy.studies._search import SAFE, Problem, Search, differences
from tagi_cy.studies._space import Space
from tagi_cy.studies._subsets import subset_simulation

MOST_RUNS = 2000
FIELD_OUTPUTS = 128  # that stand for all
PARENTS, CHILDREN = (8, 4, 2), 256  # in each round of the search about the best candidates
SAME = 1e-6  # of the box: runs that are nearer count as one
GOALS = "error", "threshold", "minimum", "maximum"


def _read_costs(costs: Mapping[int, float] | Sequence[float], levels: Sequence[int]) -> Array:
    if not levels:
        raise ValueError("costs are for a model that was fitted with fidelity.")
    by_level = costs if isinstance(costs, Mapping) else dict(zip(levels, costs, strict=False))
    if len(costs) != len(levels) or set(by_level) != set(levels):
        raise ValueError(f"costs must have one number for each of the fidelities {list(levels)}.")
    values = [check.real_number(by_level[level], "A cost", least=1e-100) for level in levels]
    return np.array(values) / values[-1]


class Exhausted(ValueError):
    def __init__(self, left: int, wanted: int) -> None:
        super().__init__(
            f"The inputs have only {left:,} likely combinations that have not been run, "
            f"not {wanted:,}."
        )
        self.left = left


def checked_goal(goal: Any, threshold: float | None) -> Any:
    goal = goal or ("error" if threshold is None else "threshold")
    if not isinstance(goal, Mapping):
        check.one_of(goal, "goal, unless it is a dict of objectives,", GOALS)
    if (goal == "threshold") != (threshold is not None):
        raise ValueError('Pass a threshold if, and only if, the goal is "threshold".')
    if threshold is not None:
        finite_threshold(threshold)
    return goal


def read_goals(
    names: Sequence[str], is_field: bool, goal: Any, output: int | str | None
) -> dict[int, float]:
    """By output, 1 or -1."""
    if isinstance(goal, Mapping):
        if output is not None:
            raise ValueError("The goal names the outputs of a front, so leave out output.")
        return read_objectives(goal, names)
    if goal != "error" or output is not None:
        return {position(output, names, "output"): -1.0 if goal == "maximum" else 1.0}
    count = FIELD_OUTPUTS if is_field else len(names)
    return dict.fromkeys(np.linspace(0, len(names) - 1, count).round().astype(int).tolist(), 1.0)


def _is_noisy(runs: KeptRuns) -> bool:
    """Whether a run is known to give another result when it is repeated."""
    if runs.noise_std is not None:
        return bool(runs.noise_std.any())
    good = np.hstack([runs.x, runs.y])[np.isfinite(runs.y).all(axis=1)]
    return len(np.unique(good, axis=0)) > len(np.unique(good[:, : runs.x.shape[1]], axis=0))


class _Planner:
    """Finds candidates for runs, and chooses among them."""

    def __init__(
        self, responses: Responses, space: Space, beliefs: Beliefs, tried: Array, seed: int
    ) -> None:
        self.responses, self.study, self.space = responses, responses.study, space
        self.beliefs, self.seed, self.tried = beliefs, seed, KDTree(space.to_unit(tried))

    def penalties(self, x: Array) -> Array:
        """To add to the log worth. The model's variance is huge where runs fail, so no mere factor
        would keep them away."""
        success = self.study.success(x)
        logs = np.log(success + 1e-300) - 1e13 * (SAFE - success).clip(0)
        new = self.tried.query(self.space.to_unit(x), distance_upper_bound=SAME)[0] > SAME
        return np.where(new & (self.space.excess(x) == 0), logs, -np.inf)

    def near_threshold(self, inputs: Inputs, threshold: float) -> Array:
        """Likely inputs whose side of the threshold is uncertain, however far out that is."""

        def uncertainty(x: Array) -> Array:
            mean, std = self.beliefs(x)
            return np.asarray(2 * std[:, 0] - abs(mean[:, 0] - threshold))

        return inputs.weighted(subset_simulation(uncertainty, inputs, 2**13, [self.seed])[1])[0]

    def _about(self, parents: Array, rng: np.random.Generator) -> Array:
        """Points at all distances from those, along some of the inputs."""
        space, shape = self.space, (CHILDREN, parents.shape[1])
        sizes = 0.3 * 0.003 ** rng.random((CHILDREN, 1))
        moves = rng.normal(size=shape) * (rng.random(shape) < rng.uniform(0.2, 1.5, sizes.shape))
        moves *= np.where(space.counts > 0, np.sqrt(sizes), sizes)
        return space.repaired(
            space.from_unit((np.resize(space.to_unit(parents), shape) + moves).clip(0, 1))
        )

    def refined(self, x: Array, worth: Acquisition, best_runs: Array) -> Array:
        """With points about the best runs and candidates, and local optima of the worth."""

        def loss(x: Array) -> Array:
            return -worth(self.beliefs(x))[:, None]

        rng, scores = np.random.default_rng(self.seed), np.empty(0)
        search = Search(Problem(loss, lambda x: differences(loss, x, self.space)), self.space)
        for count in PARENTS:
            x = np.vstack([x, self._about(best_runs, rng)])
            fresh = x[len(scores) :]
            scores = np.append(scores, loss(fresh)[:, 0] - self.penalties(fresh))
            if len(best_runs := np.array(search.starts(x, scores, count))) == 0:
                return x
        return np.vstack([x, *(search.descend(start, 15).x for start in best_runs)])

    def _parts(self, x: Array) -> Array:
        """(fidelities, n): each one's share in the goals' variance."""
        responses, count = self.responses, self.responses.n_goals
        var = self.study.model.variance_by_fidelity(x)[:, responses.outputs[:count]]
        totals = np.maximum.accumulate(np.einsum("nyk,y->kn", var, responses.scales[:count] ** -2))
        return np.asarray(np.diff(totals + 1e-300, axis=0, prepend=0) / (totals[-1] + 1e-300))

    def _shortlist(self, x: Array, worth: Acquisition, least: int, n: int) -> tuple[Array, Array]:
        """The better candidates and their penalties, since draws are costly."""
        penalties = self.penalties(x := np.unique(x, axis=0))
        if (count := np.sum(penalties > -np.inf)) < least:
            raise Exhausted(int(count), least)
        most = 1 if n == 1 else max(256 if self.study.is_field else 512, 8 * n)
        kept = np.argsort(-worth(self.beliefs(x)) - penalties, kind="stable")[: min(most, count)]
        return x[kept], penalties[kept]

    def choose(
        self, x: Array, worth: Acquisition, pending: Array, costs: Array, n: int
    ) -> tuple[Array, list[int]]:
        """The runs and their fidelities. A run removes the variance of those up to its own.

        Take the run of most worth for its cost, lower the others' variances as if it had given its
        mean, and repeat: a pivoted Cholesky factorisation of the posterior's correlation. The
        pending runs are taken first.
        """
        first, total = len(pending), len(pending) + n
        x, penalties = self._shortlist(x, worth, -(-n // len(costs)), total * len(costs))
        if total * len(costs) == 1:
            return x, [0]
        x, penalties = np.vstack([pending, x]), np.append(np.full(first, -np.inf), penalties)
        belief, correlations = self.beliefs(x), self.beliefs.correlations(x)
        parts = self._parts(x) if len(costs) > 1 else np.ones((1, len(x)))
        left, columns = np.ones(parts.shape), np.zeros((len(parts), total, len(x)))
        unit, penalties, chosen, levels = (
            self.space.to_unit(x),
            np.tile(penalties, (len(parts), 1)),
            [],
            [],
        )
        for row in range(total):
            level, pick = len(parts) - 1, row
            if row >= first:
                removed = np.cumsum(parts * left, axis=0) + 1e-100
                scores = worth(belief._replace(std=belief.std * np.sqrt(removed[-1])[:, None]))
                scores = scores + np.log(removed / removed[-1] / costs[:, None]) + penalties
                level, pick = divmod(int(scores.argmax()), len(x))
                chosen.append(pick)
                levels.append(level)
            worth.meet(belief.mean[pick, None])
            penalties[level, np.linalg.norm(unit - unit[pick], axis=1) < SAME] = -np.inf
            correlation = correlations(pick)
            for own, rest in zip(columns[: level + 1], left, strict=False):
                own[row] = (correlation - own[:row, pick] @ own[:row]) / (rest[pick] + 1e-6) ** 0.5
                rest[:] = np.maximum(rest - own[row].clip(-1, 1, own[row]) ** 2, 1e-12)
            self.study.report((row + 1) / total)
        return x[chosen], levels


def _improvement(
    responses: Responses, space: Space, runs: KeptRuns | None, x: Array, seed: int
) -> tuple[Beliefs, Improvement, Array]:
    """The beliefs, the worth, and the best points so far. Those are among the runs that lie in
    the space, or else among the candidates x."""
    beliefs: Beliefs = OfModel(responses, space, seed)
    if runs is not None:
        good = np.flatnonzero(np.isfinite(runs.y[:, responses.wanted]).all(axis=1))
        if OfRuns.suits(responses, runs):
            beliefs = OfRuns(responses, space, runs, good)
        inside = np.all(abs(space.to_unit(known := runs.x[good]) - 0.5) <= 0.5 + SAME, axis=1)
        x = known[inside] if inside.any() else x
    worth, mean = Improvement(responses.n_goals, seed), beliefs(x).mean
    worth.meet(mean)
    goals, limits = np.hsplit(mean, [responses.n_goals])
    order = np.lexsort([goals[:, 0], limits.clip(0).sum(axis=1)])
    if responses.n_goals > 1:
        return beliefs, worth, x[np.random.default_rng(seed).permutation(unbeaten(goals))]
    return beliefs, worth, x[order[:3]]


def suggest(
    model: Model | Function,
    inputs: Inputs,
    n: int = 1,
    goal: Literal["error", "threshold", "minimum", "maximum"] | Mapping[Any, str] | None = None,
    *,
    threshold: float | None = None,
    output: int | str | None = None,
    constraints: Limits = None,
    pending: ArrayLike | None = None,
    costs: Mapping[int, float] | Sequence[float] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Any:
    """New runs that do not repeat each other's information, away from where runs have failed.

    Parameters
    ----------
    model : Model or function
    inputs : Inputs
    n : int
        The number of runs.
    goal : {"error", "threshold", "minimum", "maximum"} or dict, optional
        "error", the default, lowers the error overall. "threshold", the default if one is given,
        settles which inputs pass it. The others seek the greatest expected improvement; a dict of
        objectives, as in `pareto`, seeks that of their front.
    threshold : float, optional
    output : int or str, optional
        The one that the goal is about. For "error" it may be all of them.
    constraints : dict, optional
        By output name or position, its limits (low, high); None leaves an end open.
    pending : array_like, optional
        (m, X): runs that are under way.
    costs : dict or sequence, optional
        Of a run at each of the model's `fidelities`. Without them, all runs are of the highest.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    x : ndarray
        (n, X), in the order of the model's columns, with labels for categorical inputs.
    fidelity : ndarray
        (n,), only if `costs` is given.

    Examples
    --------
    >>> x = np.array([0.0, 0.1, 0.2, 0.3, 0.7, 0.8, 0.9, 1.0])
    >>> model = tg.Surrogate().fit(x, (x - 0.5) ** 2)
    >>> tg.suggest(model, tg.Inputs([stats.uniform()]), 1, "minimum").round(1).tolist()
    [[0.5]]
    """
    goal, n = checked_goal(goal, threshold), check.whole_number(n, "n", most=MOST_RUNS)
    with Study.running("Next runs", model, inputs, progress, judge=False) as (study, inputs):
        model, space = study.model, Space(inputs)
        prices = np.ones(1) if costs is None else _read_costs(costs, model.fidelities)
        waiting = np.empty((0, len(inputs)))
        if pending is not None and np.size(pending):
            waiting = np.asarray(model._columns.rows(pending, "pending", len(inputs)), float)
            check.require_finite(waiting, "pending", model.input_names)
            check.whole_number(len(waiting), "The number of pending runs", most=MOST_RUNS)
        runs, attempts = model.kept_runs(), model.attempts
        tried = np.vstack([waiting, *(each.x for each in (runs, attempts) if each)])
        # A loop that keeps its seed still gets new candidates after every run.
        seed = int(np.random.default_rng([seed, len(tried)]).integers(2**32))
        if runs and not space.smooth.any() and _is_noisy(runs):
            tried = attempts.x[attempts.failed] if attempts else tried[:0]
        count, improves = max(1024, 1 << (4 * n).bit_length()), goal not in ("error", "threshold")
        x = space.spread(count, seed) if improves else inputs.sample(4 * count, "sobol", seed=seed)
        goals = read_goals(study.output_names, study.is_field, goal, output)
        responses = Responses(study, goals, constraints, 0.5, x[:128])
        worth: Acquisition
        if improves:
            beliefs, worth, best = _improvement(responses, space, runs, x, seed)
            planner = _Planner(responses, space, beliefs, tried, seed)
            x = planner.refined(x, worth, best)
        else:
            planner = _Planner(responses, space, OfModel(responses, space, seed), tried, seed)
            worth = Error(responses.n_goals)
        if threshold is not None:
            level = (threshold - responses.origins[0]) / responses.scales[0]
            x = np.vstack([planner.near_threshold(inputs, level), x[: 4 * n + 64]])
            worth = Threshold(level)
        x, levels = planner.choose(x, worth, waiting, prices, n)
        chosen = Design.of(inputs.labelled(x), inputs.names or model.input_names)
        return chosen if costs is None else (chosen, np.array(model.fidelities)[levels])
