"""TAGI's optimisation: condition the inputs on a derivative of zero."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tagi_cy._core.model import Model
from tagi_cy._utils.points import sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, position, table
from tagi_cy.studies._inputs import Inputs

RESTARTS = 8
MOST_ITERATIONS = 100


@dataclass(frozen=True, repr=False)
class Minimum:
    x: Array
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
    low, high = study.match(inputs).box()
    k, sign = position(output, study.output_names, "output"), -1 if maximize else 1

    def value(unit: Array) -> Array:
        return sign * study.mean(low + unit * (high - low))[:, k]

    def slope(unit: Array) -> Array:
        return np.asarray(sign * model.jacobian(low + unit * (high - low))[:, k] * (high - low))

    starts, results = sobol_engine(len(low), seed).random(2048), []
    values = value(starts)
    for _ in range(RESTARTS):
        start = starts[values.argmin()]
        results.append(_descend(value, slope, start))
        values[np.max(abs(starts - start), axis=1) < 0.15] = np.inf
    _, converged, unit = min(results, key=lambda result: result[0])
    x = low + unit * (high - low)
    if not converged:
        study.note(f"The search had not converged after {MOST_ITERATIONS} steps.")
    study.check_range(x[None], "the best inputs")
    mean, var, _ = study.moments(x[None])
    names = tuple(study.input_names)
    return Minimum(x, float(mean[0, k]), float(var[0, k]) ** 0.5, converged, names, study.notes)
