"""A campaign's table of runs, its surrogate, and how far it has come towards its goal."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tagi_cy._core.model import ReliabilityWarning
from tagi_cy._utils.types import Array
from tagi_cy.campaign._journal import Record
from tagi_cy.campaign._workers import UNNAMED
from tagi_cy.studies import Categorical, Inputs, exceedance, suggest
from tagi_cy.studies._checks import Study
from tagi_cy.studies._marginal import Marginal
from tagi_cy.studies._pareto import unbeaten
from tagi_cy.studies._responses import Limits, read_limits, spread
from tagi_cy.studies._suggest import Exhausted, read_goals
from tagi_cy.surrogate import Surrogate

LEAST_RUNS = 4


class _Named(np.ndarray):
    """An array that gives a model its columns' names, as a data frame would."""

    columns: Sequence[str] = ()

    @classmethod
    def of(cls, array: np.ndarray, names: Sequence[str]) -> _Named:
        (named := array.view(cls)).columns = list(names)
        return named


def values_of(inputs: Inputs, rows: Any) -> list[dict[str, Any]]:
    """Each row by name, with whole numbers for the inputs that have no others."""
    whole = [
        m.discrete and not np.any(m.ends % 1 if m.values is None else m.values % 1)
        for m in inputs.marginals
    ]
    labels = {k: {label: label for label in c.labels} for k, c in inputs.categorical.items()}
    return [
        {
            name: labels[k].get(a, a)
            if k in labels
            else int(a)
            if whole[k] and a % 1 == 0
            else float(a)
            for k, (name, a) in enumerate(zip(inputs.names or (), row, strict=True))
        }
        for row in np.asarray(rows).tolist()
    ]


class Runs(NamedTuple):
    """With NaN for the outputs of a failed one."""

    x: Any  # (n, X) objects
    y: Array  # (n, Y)
    names: list[str]  # of the outputs

    @classmethod
    def of(cls, records: Sequence[Record], inputs: Sequence[str], names: list[str]) -> Runs:
        x = np.array([[record["inputs"][name] for name in inputs] for record in records], object)
        outputs = (record.get("outputs", {}) for record in records)
        y = np.array([[each.get(name, np.nan) for name in names] for each in outputs], float)
        return cls(x.reshape(len(records), len(inputs)), y.reshape(len(records), len(names)), names)

    @property
    def failed(self) -> np.ndarray:
        return np.asarray(np.isnan(self.y).any(axis=1) | (not self.names))

    def for_model(self, inputs: Sequence[str]) -> tuple[Any, Any]:
        flat = self.names == [UNNAMED]
        return _Named.of(self.x, inputs), self.y[:, 0] if flat else _Named.of(self.y, self.names)


class Progress(NamedTuple):
    """What a campaign knew after some of its runs."""

    runs: int
    value: float  # the relative error, the probability, the best output, or the front's size
    error: float  # what `accuracy` is compared with


@dataclass(frozen=True)
class Goal:
    kind: Any
    threshold: float | None
    output: int | str | None
    constraints: Limits

    @property
    def title(self) -> str:
        titles = {"error": "cross-validated RMSE over the std", "threshold": "probability above"}
        if isinstance(self.kind, Mapping):
            return "runs on the front"
        return titles.get(self.kind, f"{self.kind} so far")

    def first_size(self, n_inputs: int, budget: int) -> int:
        """A surrogate of the whole space needs a wider start than a search does."""
        is_search = self.kind not in ("error", "threshold")
        return min(
            max(2 * n_inputs + 4, 0 if is_search else budget // 3),
            max(budget // 2, LEAST_RUNS),
            budget,
        )

    def check(self, names: list[str]) -> None:
        read_goals(names, False, self.kind, self.output)
        read_limits(self.constraints, names)

    def progress(self, model: Surrogate, inputs: Inputs, runs: Runs, seed: int) -> Progress:
        n, names = len(runs.y), [name or "y" for name in runs.names]
        goals = read_goals(names, False, self.kind, self.output)
        if self.kind == "error":
            errors = np.sqrt(1 - np.minimum(model.expected_q2()[list(goals)], 1))
            return Progress(n, *[Study.of(model, judge=False).worst(errors)] * 2)
        if self.threshold is not None:
            found = exceedance(
                model, inputs, self.threshold, output=self.output, seed=seed, progress=False
            )
            rarer = min(found.probability, 1 - found.probability)
            return Progress(
                n, found.probability, np.ptp(found.interval) / 2 / rarer if rarer else math.inf
            )
        feasible, values = ~runs.failed, runs.y[:, list(goals)] * list(goals.values())
        for k, sign, limit, _ in read_limits(self.constraints, names):
            feasible &= sign * (runs.y[:, k] - limit) <= 0
        if not feasible.any():
            return Progress(n, math.nan, math.inf)
        # By how much the latest runs have moved the front, over the outputs' spread.
        front = values[feasible][unbeaten(values[feasible])]
        earlier, gain = values[feasible & (np.arange(n) < n - 2 * len(inputs) - 10)], math.inf
        if len(earlier):
            gaps = (earlier[unbeaten(earlier), None] - front) / spread(values[~runs.failed])
            gain = float(gaps.max(axis=2).min(axis=0).max())
        best = front[0, 0] * next(iter(goals.values()))
        return Progress(n, float(best) if len(goals) == 1 else len(front), gain)


class Planner:
    """Keeps a surrogate of the records so far."""

    def __init__(self, inputs: Inputs, goal: Goal, seed: int) -> None:
        self.inputs, self.goal, self.seed = inputs, goal, seed
        self.model: Surrogate | None = None
        self._seen = 0

    def can_fit(self, runs: Runs) -> bool:
        labels = [len(set(runs.x[:, k])) for k in self.inputs.categorical]
        return bool(
            np.sum(~runs.failed) >= LEAST_RUNS and len(runs.x) >= 2 * max(labels, default=0)
        )

    def learn(self, runs: Runs) -> Surrogate:
        """Earlier runs come first, and in the same order."""
        names, new = (
            self.inputs.names or (),
            Runs(runs.x[self._seen :], runs.y[self._seen :], runs.names),
        )
        if self.model is None:
            self.model = Surrogate(seed=self.seed).fit(
                *runs.for_model(names), skip_failed=True, progress=False
            )
        elif len(new.x):
            self.model.update(*new.for_model(names), skip_failed=True)
        self._seen = len(runs.x)
        return self.model

    def known_inputs(self) -> Inputs:
        """Without the categories that no run has had, which the model cannot take."""
        marginals = list(self.inputs.marginals)
        for k, known in (self.model.categories if self.model else {}).items():
            given = self.inputs.categorical[k]
            shares = given.probabilities * [label in known for label in given.labels]
            labels = [label for label, share in zip(given.labels, shares, strict=True) if share]
            marginals[k] = Marginal(Categorical(labels, shares[shares > 0] / shares.sum()))
        return self.inputs._with(marginals=marginals)

    def progress(self, runs: Runs) -> Progress:
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            return self.goal.progress(self.learn(runs), self.known_inputs(), runs, self.seed)

    def next_runs(self, runs: Runs, pending: Any, n: int) -> list[dict[str, Any]]:
        """Fewer if discrete inputs have no more combinations."""
        model, goal = self.learn(runs), self.goal
        for k, labels in model.categories.items():
            pending = pending[[label in labels for label in pending[:, k]]]
        options: dict[str, Any] = {
            "threshold": goal.threshold,
            "output": goal.output,
            "constraints": goal.constraints,
        }
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            try:
                x = suggest(
                    model,
                    self.known_inputs(),
                    n,
                    goal.kind,
                    **options,
                    pending=pending,
                    seed=self.seed,
                    progress=False,
                )
            except Exhausted as error:
                return self.next_runs(runs, pending, error.left) if error.left else []
        return values_of(self.inputs, x)
