"""The outputs that a design should make least, and the limits that others must keep."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy from scipy.special import ndtri

from tagi_cy._results import Prediction
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, position

type Limits = Mapping[Any, tuple[float | None, float | None]] | None
BAND = 1e-6  # of an output's spread, within which it equals a value


def read_objectives(objectives: Any, names: Sequence[str]) -> dict[int, float]:
    """By output, 1 to minimise it or -1 to maximise it."""
    if not isinstance(objectives, Mapping):
        raise TypeError(f'objectives must be a dict like {{"mass": "min"}}, not {objectives!r}.')
    goals = {}
    for key, sense in objectives.items():
        check.one_of(sense, f"The objective for {key}", ("min", "max"))
        goals[position(key, names, "An objective")] = 1.0 if sense == "min" else -1.0
    if not 2 <= len(goals) == len(objectives):
        raise ValueError("A front needs two or more different outputs as objectives.")
    return goals


def read_limits(limits: Limits, names: Sequence[str]) -> list[tuple[int, float, float, bool]]:
    """Rows of the output, the sign, the limit, and whether it is one side of an equation."""
    rows = []
    if not isinstance(limits or {}, Mapping):
        raise TypeError(
            'constraints must be a dict like {"stress": (None, 250)}. Linear constraints on the '
            "inputs belong in Inputs."
        )
    for key, pair in (limits or {}).items():
        k = position(key, names, "A constraint's output")
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"The limits of {names[k]} must be a pair (low, high), not {pair!r}.")
        low, high = (
            end if a is None else float(a) for a, end in zip(pair, (-np.inf, np.inf), strict=True)
        )
        if not (low <= high and low < np.inf and high > -np.inf):
            raise ValueError(f"No value of {names[k]} lies within the limits {tuple(pair)}.")
        rows += [
            (k, sign, a, low == high) for sign, a in ((-1.0, low), (1.0, high)) if np.isfinite(a)
        ]
    return rows


def spread(values: Array, origins: Array | float = 0) -> Array:
    """Of each column, which a few extreme rows do not set. The only size that a constant one has
    in its own units is its distance from its origin."""
    low, high = np.quantile(values, [0.16, 0.84], axis=0)
    scale = np.where(high > low, (high - low) / 2, (values - values[0]).std(axis=0))
    scale = np.where(scale > 0, scale, abs(values[0] - origins))
    return np.asarray(np.where(scale > 0, scale, 1))


class Responses:
    """Columns that are each sign · (output − origin)/scale. The first `n_goals` are to be least.
    The others must be at most zero, at the normal `scores` of the model's uncertainty."""

    def __init__(
        self, study: Study, goals: Mapping[int, float], limits: Limits, confidence: float, x: Array
    ) -> None:
        """The scales are the spreads over the points x."""
        check.real_number(confidence, "confidence", least=0.5, below=1)
        rows = [(k, sign, 0.0, True) for k, sign in goals.items()]
        table = np.array(rows + read_limits(limits, study.output_names), float).reshape(-1, 4)
        wanted, places = np.unique(table[:, 0].astype(np.int64), return_inverse=True)
        self.study, outputs = study.focused(wanted)
        self.outputs, self.n_goals, self.signs = outputs[places], len(goals), table[:, 1]
        self.wanted = wanted[places]  # among the whole model's outputs
        self.names = [self.study.output_names[k] for k in self.outputs.tolist()]
        y, count = self.study.mean(x)[:, self.outputs], len(goals)
        self.scales = self.signs * spread(y, table[:, 2])
        self.origins = table[:, 2] + BAND * self.scales * table[:, 3]
        self.origins[:count] = np.median(y[:, :count], axis=0)
        self.scores = ndtri(confidence) * (1 - table[:, 3]) * (not study.is_exact)

    def scaled(self, y: Array) -> Array:
        return np.asarray((y.reshape(len(y), -1)[:, self.outputs] - self.origins) / self.scales)

    def mean(self, x: Array) -> Array:
        return self.scaled(self.study.mean(x))

    def at_score(self, p: Prediction, score: float) -> Array:
        up, down = (self.scaled(p.at_score(a, noise=False)) for a in (score, -score))
        return np.where(self.signs > 0, up, down)

    def margins(self, x: Array) -> Array:
        """What the model's uncertainty adds to the columns."""
        if not self.scores.any():
            return np.zeros((len(x), len(self.outputs)))
        p = self.study.model.predict(x)
        return np.asarray(
            (self.at_score(p, self.scores.max()) - self.scaled(p.mean)) * (self.scores > 0)
        )

    def jacobian(self, x: Array) -> Array:
        """(n, columns, X), of the mean."""
        return np.asarray(self.study.model.jacobian(x)[:, self.outputs] / self.scales[:, None])

    def reported(self, x: Array) -> tuple[Array, Array]:
        """The columns' outputs in their own units, and their epistemic stds."""
        mean, var, _ = self.study.moments(x)
        return mean[:, self.outputs], np.sqrt(var[:, self.outputs])
