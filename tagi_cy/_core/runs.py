"""Training data, checked once for every kind of model."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tagi_cy._core import constraints
from tagi_cy._core.attempts import Attempts
from tagi_cy._core.categories import Categories, as_label, encode, require_known
from tagi_cy._kernels.core.arrays import column_bounds
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, Names, State


@dataclass(frozen=True)
class Columns:
    """What a model remembers of the tables that it was trained on."""

    input_names: Names = None
    output_names: Names = None
    flat: bool = False  # whether y was one-dimensional
    bounds: Array | None = None  # (2, X): the least and greatest value of each input
    categories: Categories = field(default_factory=dict)
    integers: tuple[int, ...] = ()  # the inputs of an integer type
    equations: Array | None = None  # (C, X + 1): linear ones that all runs satisfy
    attempts: Attempts | None = None

    def rows(self, x: Any, name: str, width: int) -> NDArray[Any]:
        """The inputs as numbers (n, width)."""
        names, categories = self.input_names, self.categories
        if not categories:
            return check.as_rows(x, name, width, names)
        rows = check.as_rows(
            encode(check.by_name(x, name, names), categories, width, names), name, width
        )
        require_known(rows, categories, names)
        return rows

    def state(self) -> State:
        attempts = self.attempts and self.attempts.state()
        return vars(self) | {"categories": list(self.categories.items()), "attempts": attempts}

    @classmethod
    def from_state(cls, state: State, n_inputs: int, n_outputs: int) -> Columns:
        inputs, outputs = (
            None if state[key] is None else tuple(map(str, state[key]))
            for key in ("input_names", "output_names")
        )
        every = range(n_inputs)
        categories = {every[k]: tuple(labels) for k, labels in state["categories"]}
        integers = tuple(every[k] for k in state["integers"])
        if (equations := state["equations"]) is not None:
            equations = check.shaped(equations, "equations", (len(equations), n_inputs + 1))
        attempts = state["attempts"] and Attempts.from_state(state["attempts"], n_inputs)
        flat, bounds = bool(state["flat"]), state["bounds"]
        columns = cls(inputs, outputs, flat, bounds, categories, integers, equations, attempts)
        if (
            (inputs is not None and len(inputs) != n_inputs)
            or (outputs is not None and len(outputs) != n_outputs)
            or not all(
                c and all(as_label(a) is a is not None for a in c) for c in categories.values()
            )
            or (columns.flat and n_outputs != 1)
            or (columns.bounds is not None and columns.bounds.shape != (2, n_inputs))
        ):
            raise ValueError("the description of the columns does not fit the model")
        return columns


@dataclass(frozen=True)
class Runs:
    """Views of the caller's arrays, with the rows that may be used."""

    x: Array  # (n, X)
    y: Array  # (n, Y)
    noise_std: Array | None  # broadcasts to (n, Y)
    rows: Indices | None  # None: all of them
    columns: Columns
    counts: Indices  # of each rank's usable rows
    n_skipped: int  # on all ranks
    ranks: Ranks

    @property
    def n_total(self) -> int:
        return int(self.counts.sum()) if len(self.counts) > 1 else self.n_used

    @property
    def n_used(self) -> int:
        return len(self.x if self.rows is None else self.rows)

    def used(self, table: Array) -> Array:
        """The usable rows of x, y or noise_std."""
        return table if self.rows is None or len(table) < len(self.x) else table[self.rows]


def _checked_bounds(
    table: Array, rows: Indices | None, name: str, names: Names, dtype: np.dtype[Any]
) -> Array:
    bounds = column_bounds(table, rows, check.LARGEST[dtype])
    if bounds is None:
        if rows is not None:
            table = np.nan_to_num(table, posinf=0, neginf=0)  # what is left is too large
        check.require_finite(table, name, names, dtype, check.SKIP_ADVICE)
    assert bounds is not None
    return bounds


def read_runs(
    x: Any,
    y: Any,
    noise_std: Any,
    skip_failed: bool,
    known: Columns,
    widths: tuple[int, int] | tuple[None, None] = (None, None),
    dtype: np.dtype[Any] = check.FLOATS[0],
    ranks: Ranks = ALONE,
    may_all_fail: bool = False,
) -> Runs:
    """Check a call's data against the columns that are `known` from earlier ones."""
    runs = ranks.together(lambda: _own_runs(x, y, noise_std, skip_failed, known, widths, dtype))
    if ranks.size > 1:
        runs = _joined(runs, ranks)
    if runs.n_total == 0 and not (may_all_fail and runs.n_skipped):
        raise ValueError(
            "Every row has a NaN or an infinity, so none is left to train on."
            if runs.n_skipped
            else "x and y have no rows."
        )
    return runs


def remembered(runs: Runs, known: Columns, earlier: Array | None = None) -> Runs:
    """Runs to train on, whose columns say what plane they lie on and where they failed.
    `earlier` has the inputs of the runs before these, if the model keeps them."""
    equations, attempts, ranks = known.equations, known.attempts, runs.ranks
    is_new = known.bounds is None or earlier is not None
    if not (is_new or runs.n_skipped or attempts or equations is not None):
        return runs
    good = np.arange(len(runs.x)) if runs.rows is None else runs.rows
    if runs.n_total and runs.x.shape[1] <= constraints.MOST_INPUTS:
        x = ranks.stack(np.asarray(runs.x[constraints.some(good)], float))
        if is_new:
            x = x if earlier is None else np.vstack([earlier, x])
            with serial_blas:
                equations = constraints.find_equations(x, known.categories)
        elif equations is not None and runs.columns.bounds is not None:
            kept = equations[constraints.hold(equations, x, runs.columns.bounds)]
            equations = kept if len(kept) else None
    if runs.n_skipped or attempts:
        failed = np.setdiff1d(check.finite_rows(runs.x), good)
        own = Attempts.of(runs.x, failed, True), Attempts.of(runs.x, good, False)
        parts = [part for each in ranks.gather(own) for part in each]
        if attempts:
            parts.append(attempts)
        elif earlier is not None:
            parts.append(Attempts.of(earlier, np.arange(len(earlier)), False))
        attempts = joined if (joined := Attempts.joined(parts)).failed.any() else None
    return replace(runs, columns=replace(runs.columns, equations=equations, attempts=attempts))


def _joined(runs: Runs, ranks: Ranks) -> Runs:
    """With the counts and the bounds of all ranks."""
    columns = runs.columns
    ranks.agree(runs.noise_std is None, "whether noise_std is None")
    ranks.agree((runs.x.shape[1], runs.y.shape[1]), "the numbers of inputs and outputs")
    ranks.agree((columns.input_names, columns.output_names), "the columns' names")
    ranks.agree(columns.flat, "whether y is one-dimensional")
    assert columns.bounds is not None
    counts, skipped = map(np.array, zip(*ranks.gather((runs.n_used, runs.n_skipped)), strict=True))
    columns = replace(columns, bounds=np.array(ranks.widest(columns.bounds)))
    return replace(runs, columns=columns, counts=counts, n_skipped=int(skipped.sum()), ranks=ranks)


def _own_runs(
    x: Any,
    y: Any,
    noise_std: Any,
    skip_failed: bool,
    known: Columns,
    widths: tuple[int, int] | tuple[None, None],
    dtype: np.dtype[Any],
) -> Runs:
    x, y = check.by_name(x, "x", known.input_names), check.by_name(y, "y", known.output_names)
    input_names = known.input_names or check.column_names(x)
    output_names = known.output_names or check.column_names(y)
    y = check.as_numbers(y, "y")
    flat = y.ndim < 2 and widths[1] in (None, 1)
    x = encode(x, known.categories, widths[0], input_names)
    x = check.as_floats(check.as_rows(x, "x", widths[0]), "x")
    y = check.as_floats(check.as_rows(y, "y", widths[1]), "y")
    if len(x) != len(y):
        raise ValueError(f"x has {len(x)} rows but y has {len(y)}.")
    # A series that is one row has that row's label for a name, which names no column.
    input_names = input_names if input_names and len(input_names) == x.shape[1] else None
    output_names = output_names if output_names and len(output_names) == y.shape[1] else None

    require_known(x, known.categories, input_names)
    rows = check.finite_rows(x, y) if skip_failed else None
    bounds = _checked_bounds(x, rows, "x", input_names, dtype)
    _checked_bounds(y, rows, "y", output_names, dtype)
    if known.bounds is not None:
        np.minimum(bounds[0], known.bounds[0], out=bounds[0])
        np.maximum(bounds[1], known.bounds[1], out=bounds[1])
    if noise_std is not None:
        noise_std = check.as_stds(noise_std, "noise_std", len(y), y.shape[1], output_names)
        if rows is not None and len(noise_std) > 1:
            # A failed run's noise may be missing too.
            noise_std = np.where(np.isin(np.arange(len(y)), rows)[:, None], noise_std, 0)
        check.require_non_negative(noise_std, "noise_std")
    n = len(x if rows is None else rows)
    columns = Columns(input_names, output_names, flat, bounds, known.categories, known.integers)
    return Runs(x, y, noise_std, rows, columns, np.array([n], np.int64), len(x) - n, ALONE)
