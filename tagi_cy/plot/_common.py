"""The colours, axes and labels that the pictures share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._utils import validation as check
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, position

BLUE, ORANGE, GREY = "#0044AA", "#E69F00", "0.45"
COLOURS = BLUE, ORANGE, "#009E73", "#CC79A7", "#56B4E9", GREY
MOST_POINTS, MOST_BARS = 2000, 20
Column = int | str | None


def _axes(ax: Any) -> Any:
    return ax or import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _plain(name: str) -> str:
    """Dollar signs would start a formula."""
    return name.replace("$", r"\$")


def _output(study: Study, output: Column) -> tuple[int, str]:
    k = position(output, study.output_names, "output")
    return k, _plain(study.output_names[k])


def _column(values: Array, k: int) -> Array:
    return values if values.ndim == 1 else values[:, k]


def _positions(positions: ArrayLike | None, count: int, ax: Any) -> tuple[Array, slice]:
    """Those of the outputs that are shown, and which they are."""
    along = (
        np.arange(float(count)) if positions is None else check.as_doubles(positions, "positions")
    )
    if along.shape != (count,):
        raise ValueError(f"positions must have the shape ({count},), not {along.shape}.")
    ax.set(xlabel="output" if positions is None else "position")
    return along[shown := slice(None, None, 1 + (count - 1) // MOST_POINTS)], shown
