"""The derivatives of the outputs by the inputs, with their uncertainty."""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.model import Model
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, table
from tagi_cy.studies._inputs import Inputs


class Gradient:
    """`mean` and `std` of dy/dx: (n, Y, X) at points, and (Y, X) under uncertain inputs.
    A one-dimensional y has no Y."""

    def __init__(self, study: Study, mean: Array, var: Array) -> None:
        self._study, self._points, self.notes = study, mean.shape[:-2], study.notes
        self.mean, self.std = study.shaped(mean, -2), study.shaped(np.sqrt(var), -2)

    def __repr__(self) -> str:
        rows = [f" at row {k}" for k in range(min(self._points[0], 51))] if self._points else [""]
        names = itertools.product(rows, self._study.output_names, self._study.input_names)
        labels = [f"d{y}/d{x}{row}" for row, y, x in itertools.islice(names, 50)]
        footer = [f"and {self.mean.size - 50:,} more"] * (self.mean.size > 50) + self.notes
        return table("derivative", labels, {"mean": self.mean, "std": self.std}, *footer)


def gradient(model: Model, x: ArrayLike | Inputs, *, seed: int = 0) -> Gradient:
    """dy/dx at the points x (n, X), where the std is the epistemic uncertainty.

    Given `Inputs`, it is averaged over them, and the std includes its variation across them.
    """
    study = Study.of(model)
    if not isinstance(x, Inputs):
        points = model._columns.rows(x, "x", model.n_inputs)
        study.check_range(points, "the points")
        return Gradient(study, model.jacobian(points), model.jacobian_var(points))
    points = study.match(x).sample(2**13, "sobol", seed=seed)
    first = model.jacobian(points[:1])[0]
    sums = np.zeros((2, *first.shape))
    for rows in check.slabs(len(points), first.size):
        slopes = model.jacobian(points[rows]) - first
        sums += slopes.sum(axis=0), np.sum(slopes**2, axis=0)
    mean, second = sums / len(points)
    parts = (points[:256][rows] for rows in check.slabs(256, first.size))
    epistemic = sum(model.jacobian_var(part).sum(axis=0) for part in parts) / 256
    return Gradient(study, first + mean, np.maximum(second - mean**2, 0) + epistemic)
