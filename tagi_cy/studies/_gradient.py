"""The derivatives of the outputs by the inputs, with their uncertainty."""

import itertools
from typing import override

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.constraints import in_words
from tagi_cy._core.model import Model
from tagi_cy._core.runs import Columns
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study
from tagi_cy.studies._function import STEP, Exact, Function
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._result import MOST_SHOWN, Result, Table


class Gradient(Result):
    """The result of `gradient`.

    Attributes
    ----------
    mean, std : ndarray
        Of dy/dx: (n, Y, X) at points, and (Y, X) under uncertain inputs. A one-dimensional y has
        no Y.
    """

    def __init__(self, study: Study, mean: Array, var: Array) -> None:
        self._study, self._points = study, mean.shape[:-2]
        self.mean, self.std = study.shaped(mean, -2), study.shaped(np.sqrt(var), -2)
        self.notes, self.failing = study.notes, study.failing
        for equation in study.model.equations:
            study.note(
                f"Every training run has {in_words(equation, study.input_names)}, so only the "
                "derivatives along that plane are known."
            )

    def _first_rows(self, count: int) -> Table:
        rows = [f" at row {k}" for k in range(min(*self._points, count))] if self._points else [""]
        names = itertools.product(rows, self._study.output_names, self._study.input_names)
        labels = [f"d{y}/d{x}{row}" for row, y, x in itertools.islice(names, count)]
        columns = {"mean": self.mean.ravel()[:count], "std": self.std.ravel()[:count]}
        return Table("derivative", labels, columns)

    @override
    def table(self) -> Table:
        require_memory(400.0 * self.mean.size, "The derivatives' table", "Use mean and std.")
        return self._first_rows(self.mean.size)

    @override
    def _summary(self) -> str:
        return f"and {self.mean.size - MOST_SHOWN:,} more" if self.mean.size > MOST_SHOWN else ""

    def __repr__(self) -> str:
        return self._first_rows(MOST_SHOWN).text(*self._summary().splitlines(), *self.notes)


def _at_points(model: Model | Function, x: ArrayLike) -> Gradient:
    if callable(model) and not isinstance(model, Model):
        names, x = check.column_names(x), np.atleast_2d(check.as_doubles(x, "x"))
        check.require_finite(x, "x", names)
        sizes, endless = abs(x).max(axis=0), np.outer([-1, 1], np.full(x.shape[1], np.inf))
        steps = STEP * np.where(sizes > 0, sizes, 1)
        model = Exact(model, x, steps, endless, np.asarray, Columns(names))
    study = Study.of(model)
    points = study.model._columns.rows(x, "x", study.model.n_inputs)
    study.check_range(points, "the points")
    return Gradient(study, study.model.jacobian(points), study.model.jacobian_var(points))


def gradient(
    model: Model | Function, x: ArrayLike | Inputs, *, seed: int = 0, progress: bool = True
) -> Gradient:
    """The derivatives of the outputs by the inputs.

    Parameters
    ----------
    model : Model or function
    x : array_like or Inputs
        At points (n, X), the std is the epistemic uncertainty. Under `Inputs`, the derivatives are
        averaged, and the std includes their variation.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    Gradient

    Examples
    --------
    >>> tg.gradient(lambda x: x[:, 0] * x[:, 1], [[2.0, 3.0]]).mean.round(3)
    array([[3., 2.]])
    """
    if not isinstance(x, Inputs):
        return _at_points(model, x)
    with Study.running("Derivatives", model, x, progress) as (study, inputs):
        points, model = inputs.sample(2**13, "sobol", seed=seed), study.model
        first = model.jacobian(points[:1])[0]
        sums = np.zeros((2, *first.shape))
        for rows in check.slabs(len(points), first.size):
            slopes = model.jacobian(points[rows]) - first
            sums += slopes.sum(axis=0), np.sum(slopes**2, axis=0)
            study.report(rows.stop / len(points))
        mean, second = sums / len(points)
        parts = (points[:256][rows] for rows in check.slabs(256, first.size))
        epistemic = sum(model.jacobian_var(part).sum(axis=0) for part in parts) / 256
        return Gradient(study, first + mean, np.maximum(second - mean**2, 0) + epistemic)
