"""The usable runs in the user's units, with their row numbers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tagi_cy._core.categories import find_categories, with_new_labels
from tagi_cy._core.runs import Columns, Runs, read_runs, remembered
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, Names, State
from tagi_cy.surrogate.data import take

MOST_FIDELITIES = 16


@dataclass(frozen=True)
class Table:
    x: Array
    y: Array
    noise_std: Array | None  # (n, Y)
    numbers: Indices  # counted through the ranks in order, and on through the updates
    gradients: Array | None = None  # (n, Y, X), with NaN where unknown
    fidelity: Indices | None = None

    def _map(self, function: Callable[[Any], Any]) -> Table:
        parts: list[Any] = [None if a is None else function(a) for a in vars(self).values()]
        return Table(*parts)

    def __getitem__(self, rows: Indices) -> Table:
        """A float64 copy."""
        return self._map(lambda a: a[rows] if a.ndim == 1 else take(a, rows))

    def joined(self, ranks: Ranks) -> Table:
        """The rows of all ranks."""
        return self._map(ranks.stack)

    def rows(self, part: slice) -> Table:
        """A view."""
        return self._map(lambda a: a[part])

    @staticmethod
    def stacked(tables: list[Table]) -> Table:
        if any(table.gradients is not None for table in tables):
            tables = [replace(table, gradients=table.every_gradient()) for table in tables]
        fields = zip(*(vars(table).values() for table in tables), strict=True)
        parts: list[Any] = [None if each[0] is None else np.concatenate(each) for each in fields]
        return Table(*parts)

    def every_gradient(self) -> Array:
        unknown = np.broadcast_to(np.nan, (*self.y.shape, self.x.shape[1]))
        return unknown if self.gradients is None else self.gradients

    def levels(self, ranks: Ranks = ALONE) -> list[int | None]:
        """The fidelities of all ranks, from the lowest, or just None."""
        if self.fidelity is None:
            return [None]
        return list(np.unique(ranks.stack(np.unique(self.fidelity))).tolist())

    def at_level(self, level: int | None) -> Table:
        return self if self.fidelity is None else self[np.flatnonzero(self.fidelity == level)]

    def outputs(self, chosen: slice | Indices) -> Table:
        parts = self.y, self.noise_std, self.gradients
        y, std, gradients = (None if a is None else a[:, chosen] for a in parts)
        assert y is not None
        return replace(self, y=y, noise_std=std, gradients=gradients)

    def state(self) -> State:
        return vars(self).copy()

    @classmethod
    def from_state(cls, state: State, widths: tuple[int, int]) -> Table:
        n, (n_in, n_out) = np.size(state["numbers"]), widths
        shapes = (n, n_in), (n, n_out), (n, n_out), (n,), (n, n_out, n_in), (n,)
        parts: list[Any] = []
        for key, shape in zip(cls.__annotations__, shapes, strict=True):
            absent = state[key] is None and key not in ("x", "y", "numbers")
            array = None if absent else check.shaped(state[key], key, shape)
            parts.append(array.astype(np.int64) if array is not None and len(shape) == 1 else array)
        return cls(*parts)


def _read_gradients(given: Any, runs: Runs) -> Array:
    (n, n_inputs), n_outputs, columns = runs.x.shape, runs.y.shape[1], runs.columns
    if hasattr(given, "columns") and set(given.columns) & set(columns.input_names or ()):
        for name in [name for name in given.columns if name not in (columns.input_names or ())][:1]:
            raise ValueError(f"gradients has the column {name!r}, which is not an input.")
        frame, given = given, np.full((len(given), n_inputs), np.nan)
        for name in frame.columns:
            given[:, (columns.input_names or ()).index(name)] = check.as_doubles(frame[name], name)
    array, shape = check.as_doubles(given, "gradients"), (n, n_outputs, n_inputs)
    short = [(n, n_inputs), (n,) * (n_inputs == 1)] if n_outputs == 1 else []
    if array.shape not in (shape, *filter(None, short)):
        other = f" or {short[0]}" if short else ""
        raise ValueError(f"gradients must have the shape {shape}{other}, not {array.shape}.")
    array = runs.used(array.reshape(shape))
    for row, _, k in np.argwhere(np.isinf(array))[:1]:
        raise ValueError(
            f"gradients is infinite at row {row if runs.rows is None else runs.rows[row]}, for "
            f"input {k}. Use NaN where a derivative is unknown."
        )
    if columns.categories:  # which have none
        array = np.where(np.isin(np.arange(n_inputs), list(columns.categories)), np.nan, array)
    return array


def _read_fidelity(given: Any, runs: Runs) -> Indices:
    array, n = check.as_doubles(given, "fidelity"), len(runs.x)
    if array.shape not in ((), (n,), (n, 1)):
        raise ValueError(
            f"fidelity must be one number or have the shape ({n},), not {array.shape}."
        )
    levels = runs.used(np.broadcast_to(array.ravel(), n))
    for row in np.flatnonzero(~((abs(levels) < 2**53) & (levels == np.round(levels))))[:1]:
        raise ValueError(
            f"fidelity must hold whole numbers, higher for better runs, not {levels[row]} at row "
            f"{row if runs.rows is None else runs.rows[row]}."
        )
    return levels.astype(np.int64)


def table_of(runs: Runs, gradients: Any = None, fidelity: Any = None, first: int = 0) -> Table:
    """Views of the caller's arrays, unless rows were skipped."""
    ranks = runs.ranks
    y, first = runs.used(runs.y), first + ranks.own_part(len(runs.x)).start
    std = None if runs.noise_std is None else np.broadcast_to(runs.used(runs.noise_std), y.shape)
    numbers = np.arange(len(y)) if runs.rows is None else runs.rows
    ranks.agree((gradients is None, fidelity is None), "whether gradients and fidelity are None")
    slopes, levels = ranks.together(
        lambda: (
            None if gradients is None else _read_gradients(gradients, runs),
            None if fidelity is None else _read_fidelity(fidelity, runs),
        )
    )
    if slopes is not None and all(ranks.gather(bool(np.isnan(slopes).all()))):
        slopes = None
    return Table(runs.used(runs.x), y, std, first + numbers, slopes, levels)


def require_runs(table: Table, ranks: Ranks) -> None:
    if len(levels := table.levels(ranks)) > MOST_FIDELITIES:
        raise ValueError(f"fidelity has {len(levels):,} levels, and may have {MOST_FIDELITIES}.")
    for level in levels:
        count = len(table.x) if table.fidelity is None else np.sum(table.fidelity == level)
        if ranks.total(count) < 2:
            where = "" if level is None else f" of fidelity {level}"
            raise ValueError(f"A surrogate needs at least two runs{where} to tell how wrong it is.")


def read_first(x: Any, y: Any, noise_std: Any, skip_failed: bool, ranks: Ranks) -> Runs:
    """The runs of a fit, whose columns may hold labels."""
    names: Names = ranks.together(lambda: check.column_names(x))
    categories, integers = find_categories(x, names, ranks)
    known = Columns(categories=categories, integers=integers)
    return remembered(read_runs(x, y, noise_std, skip_failed, known, ranks=ranks), known)


def widened(columns: Columns, x: Any, n_inputs: int) -> Columns:
    """With the categories that new runs add."""
    if not columns.categories:
        return columns
    names = columns.input_names
    x = check.by_name(x, "x", names)
    return replace(columns, categories=with_new_labels(x, columns.categories, n_inputs, names))
