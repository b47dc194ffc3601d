"""TAGI's optimisation: condition the inputs on a derivative of zero."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._core.model import Model
from tagi_cy._utils.points import sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, table
from tagi_cy.studies._inputs import Inputs

RESTARTS = 8
MOST_ITERATIONS = 100


@dataclass(frozen=True, repr=False)
class Minimum:
    x: Any  # (X,), with labels for categorical inputs
    value: float
    std: float  # the epistemic std of that value
    converged: bool
    names: tuple[str, ...]
    notes: list[str]

    def __repr__(self) -> str:
        footer = f"The output there is {self.value:.6g}, with the std {self.std:.2g}.", *self.notes
        return table("input", self.names, {"at": self.x}, *footer)


def _descend(
    value: Callable[[Array], Array], slope: Callable[[Array], Array], point: Array
) -> tuple[float, bool, Array]:
    """Within the unit box. Under a belief of std s about x, the derivative g has the
    cross-covariance s² H with x, and conditioning on g = 0 moves x by −H⁻¹ g. Taking H's
    eigenvalues by their size makes that a move downhill. The belief narrows as the moves do."""
    width, std = len(point), 0.05
    best, lengths = float(value(point[None])[0]), 2.0 ** np.arange(1, -20, -1)[:, None]
    for _ in range(MOST_ITERATIONS):
        slopes = slope(point + std * np.vstack([np.zeros(width), np.eye(width), -np.eye(width)]))
        up, down = np.split(slopes[1:], 2)
        g, curvature = slopes[0], (up - down + (up - down).T) / (4 * std)
        free = ~((point <= 0) & (g > 0) | (point >= 1) & (g < 0))
        sizes, axes = np.linalg.eigh(curvature[np.ix_(free, free)])
        step = np.zeros(width)
        step[free] = -axes @ (
            g[free] @ axes / (abs(sizes) + 1e-3 * np.linalg.norm(g[free]) + 1e-300)
        )
        steepest = -g / (np.max(abs(g)) + 1e-300)
        trials = np.clip(point + np.vstack([lengths * step, lengths * steepest]), 0, 1)
        values = value(trials)
        moved = 0.0
        if values.min() < best:
            moved = np.max(abs(trials[values.argmin()] - point))
            best, point = float(values.min()), trials[values.argmin()]
        if moved < 1e-7 and std < 1e-4:
            return best, True, point
        std = min(max(moved, std / 10, 1e-6), 0.05)
    return best, False, point


def _search(
    value: Callable[[Array], Array], slope: Callable[[Array], Array], point: Array, counts: Array
) -> tuple[float, bool, Array]:
    """Descents, in turn with the best change of one input that has those counts of levels."""
    for _ in range(MOST_ITERATIONS):
        best, converged, point = _descend(value, slope, point)
        trials = [point]
        for k in np.flatnonzero(counts):
            steps = np.unique(np.geomspace(1, counts[k], 256).round()) / counts[k]
            trials += list(point + np.outer(np.append(steps, -steps), np.arange(len(point)) == k))
        values = value(points := np.clip(trials, 0, 1))
        if values.min() >= min(best, values[0]):
            return best, converged, point
        point = points[values.argmin()]
    return float(values.min()), False, point


def minimize(
    model: Model,
    inputs: Inputs,
    *,
    output: int | str | None = None,
    maximize: bool = False,
    seed: int = 0,
) -> Minimum:
    """The least, or greatest, predicted output within the inputs' `box()`."""
    study = Study.of(model)
    inputs, (study, k), sign = study.match(inputs), study.on_output(output), -1 if maximize else 1
    (low, high), counts = inputs.box(), inputs.level_counts()

    def at(unit: Array) -> Array:
        return inputs.from_box(unit) if counts.any() else low + unit * (high - low)

    def value(unit: Array) -> Array:
        return sign * study.mean(at(unit))[:, k]

    def slope(unit: Array) -> Array:
        return np.asarray(
            sign * study.model.jacobian(at(unit))[:, k] * (high - low) * (counts == 0)
        )

    starts, results = sobol_engine(len(low), seed).random(2048), []
    values = value(starts)
    for _ in range(RESTARTS):
        start = starts[values.argmin()]
        results.append(_search(value, slope, start, counts))
        values[np.max(abs(starts - start), axis=1) < 0.15] = np.inf
    _, converged, unit = min(results, key=lambda result: result[0])
    x = at(unit[None])[0]
    if not converged:
        study.note(f"The search had not converged after {MOST_ITERATIONS} steps.")
    study.check_range(x[None], "the best inputs")
    mean, var, _ = study.moments(x[None])
    names = tuple(study.input_names)
    x = inputs.labelled(x[None])[0]
    return Minimum(x, float(mean[0, k]), float(var[0, k]) ** 0.5, converged, names, study.notes)
