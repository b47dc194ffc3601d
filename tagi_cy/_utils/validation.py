"""Turns what users pass into arrays that the kernels can read, or says what is wrong."""

import math
import numbers
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tagi_cy._utils.design import Design
from tagi_cy._utils.types import Array, Indices, Names

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
SKIP_ADVICE = " Pass skip_failed=True to leave out the rows with NaN or infinity."
LARGEST: dict[Any, float] = {dtype: float(np.finfo(dtype).max) for dtype in FLOATS}


def whole_number(value: Any, name: str, least: int = 1, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        bound = f"at least {least}" if int(value) < least else f"at most {most:,}"
        raise ValueError(f"{name} must be {bound}, not {value}.")
    return int(value)


def real_number(value: Any, name: str, least: float = 0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not least <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least {least:g} and {limit}, not {value}.")
    return float(value)


def one_of(value: Any, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def slabs(n_rows: int, row_size: int) -> Iterator[slice]:
    """Ranges of rows that keep temporary arrays at about a million numbers."""
    step = max(1, 2**20 // max(row_size, 1))
    return (slice(first, first + step) for first in range(0, n_rows, step))


def as_numbers(values: Any, name: str) -> NDArray[Any]:
    """An array of real numbers, of whatever type they have; missing ones are NaN."""
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)
        array = np.asarray(values)
        if array.dtype.kind == "O":
            if hasattr(values, "to_numpy"):
                return np.asarray(values.to_numpy(dtype=np.float64, na_value=np.nan))
            return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def is_readable(array: NDArray[Any]) -> bool:
    return array.dtype in FLOATS and array.flags.aligned


def as_floats(values: Any, name: str) -> Array:
    """float32 or float64, copied only if it is neither."""
    array = as_numbers(values, name)
    return array if is_readable(array) else array.astype(np.float64)


def as_doubles(values: Any, name: str) -> Array:
    return as_floats(values, name).astype(np.float64, copy=False)


def column_names(table: Any) -> Names:
    """A data frame's column names, or a series' name, if they are text."""
    labels = getattr(table, "columns", [getattr(table, "name", None)])
    if not all(isinstance(label, str) for label in labels):
        return None
    names = tuple(map(str, labels))
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"The column name {repeated!r} appears more than once.")
    return names


def require_columns(labels: Collection[Any], names: Collection[str], name: str) -> None:
    present = set(labels)
    if missing := [column for column in names if column not in present]:
        raise ValueError(f"{name} lacks the column {', '.join(map(repr, missing))}.")


def by_name(table: Any, name: str, names: Names) -> Any:
    """The columns `names` of a data frame or a design, or those entries of one of its rows."""
    if names and isinstance(table, Design) and set(own := table.names or ()) & set(names):
        require_columns(own, names, name)
        return np.asarray(table)[..., [own.index(column) for column in names]]
    if names is None or isinstance(table, np.ndarray | list | tuple):
        return table
    labels = list(getattr(table, "columns", getattr(table, "index", [])))
    is_frame = hasattr(table, "columns")
    if not any(isinstance(label, str) for label in labels) or not (is_frame or len(names) > 1):
        return table
    if labels == list(names):
        return table
    require_columns(labels, names, name)
    return table[list(names)]


def as_rows(table: Any, name: str, width: int | None, names: Names = None) -> NDArray[Any]:
    """Shape (n, width). A vector is one column, or one row if the model has several columns."""
    if type(table) is np.ndarray and table.shape[1:] == (width,) and table.dtype in FLOATS:
        return table
    array = as_numbers(by_name(table, name, names), name)
    shape = array.shape
    if array.ndim < 2:
        array = array.reshape((-1, 1) if width in (None, 1) else (1, -1))
    if array.ndim != 2 or array.shape[1] != (width or max(array.shape[1], 1)):
        raise ValueError(f"{name} must have the shape (rows, {width or 'columns'}), not {shape}.")
    return array


def _is_usable(block: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    if dtype.itemsize < block.dtype.itemsize:
        return np.asarray(np.abs(block) <= LARGEST[dtype])
    return np.asarray(np.isfinite(block))


def require_finite(
    array: NDArray[Any],
    name: str,
    names: Names = None,
    dtype: np.dtype[Any] = FLOATS[0],
    advice: str = "",
) -> None:
    """Name the first entry of a table that is NaN or infinite, or would be in `dtype`."""
    for rows in slabs(len(array), array.shape[1]):
        usable = _is_usable(array[rows], dtype)
        if not usable.all():
            row, column = np.argwhere(~usable)[0] + (rows.start, 0)
            value = array[row, column]
            problem = f"{value}, too large for {dtype}," if np.isfinite(value) else f"{value}"
            label = f" ({names[column]!r})" if names else ""
            raise ValueError(
                f"{name} has {problem.replace('nan', 'NaN')} at row {row}, column {column}{label}."
                + advice
            )


def finite_rows(*tables: NDArray[Any]) -> Indices:
    keep = np.ones(len(tables[0]), dtype=bool)
    for table in tables:
        for rows in slabs(len(table), table.shape[1]):
            keep[rows] &= np.isfinite(table[rows]).all(axis=1)
    return np.flatnonzero(keep).astype(np.int64)


def require_non_negative(array: Array, name: str) -> None:
    if array.size == 1 and 0 <= array.item() < math.inf:  # a tenth of the time of the two below
        return
    if array.size and not (array.min() >= 0 and array.max() < np.inf):
        index = np.argwhere(~((array >= 0) & (array < np.inf)))[0].tolist()
        place = f" at index {index}" if index else ""
        raise ValueError(
            f"{name} must be finite and not negative, but has {array[tuple(index)]}{place}."
        )


def as_stds(values: Any, name: str, n_rows: int, width: int, names: Names = None) -> Array:
    """Standard deviations, one for all, for each column, row or entry, as two dimensions that
    broadcast to (n_rows, width)."""
    array = as_doubles(by_name(values, name, names), name)
    shape = array.shape
    if shape == (n_rows,) == (width,) and width > 1 and np.ptp(array) > 0:
        raise ValueError(
            f"{name} has the shape {shape}, which could mean one value a row or one a column. "
            f"Pass the shape ({n_rows}, 1) for rows or (1, {width}) for columns."
        )
    if array.ndim < 2:
        array = array.reshape((1, -1) if array.size in (1, width) else (-1, 1))
    if array.ndim != 2 or array.shape[0] not in (1, n_rows) or array.shape[1] not in (1, width):
        raise ValueError(
            f"{name} must be one number or have the shape ({width},), ({n_rows},) or "
            f"({n_rows}, {width}), not {shape}."
        )
    return array


def shaped(array: Any, name: str, shape: tuple[int, ...]) -> Array:
    """An array from a saved state, which must have exactly this shape."""
    if not isinstance(array, np.ndarray) or array.shape != shape:
        raise ValueError(f"{name} is not an array of the shape {shape}")
    return np.require(array, np.float64, ["C", "A"])
