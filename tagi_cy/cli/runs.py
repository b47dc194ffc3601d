"""Which of a table's columns play which part in a fit."""

import re
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np

from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy.cli.labels import input_columns
from tagi_cy.cli.numbers import (
    decimal_mark,
    is_missing,
    is_number,
    read_cells,
    read_numbers,
    text_columns,
)
from tagi_cy.cli.tables import Table, find, key, read_table, side_by_side


class FitTable(NamedTuple):
    table: Table
    x: Any  # a data frame, as is the next
    y: Any
    gradients: Array | None
    fidelity: Array | None


def _targets(table: Table, name: str) -> list[int]:
    """A star stands for any text, unless a column has that very name."""
    if "*" not in name or name in table.names:
        return [find(name, table.names, table.path)]
    pattern = re.compile(".*".join(map(re.escape, key(name).split("*"))))
    if found := [k for k, each in enumerate(table.names) if pattern.fullmatch(key(each))]:
        return found
    raise ValueError(f"{table.path} has no column like {name!r}.")


def _derivatives(
    table: Table, options: Namespace, targets: list[int]
) -> dict[int, tuple[int, int]]:
    """By column, those of the target and of the input. A name like dT/dx needs no option."""
    places, found, wanted = {key(name): k for k, name in enumerate(table.names)}, {}, set(targets)
    for column, name in enumerate(table.names):
        match = re.fullmatch(r"[d∂]\(?(.+?)\)?/[d∂]\(?(.+?)\)?", key(name))
        if match and places.get(match[1]) in wanted and match[2] in places and column not in wanted:
            found[column] = places[match[1]], places[match[2]]
    for names in options.gradient:
        target, source, column = (find(name, table.names, table.path) for name in names)
        if target not in wanted:
            raise ValueError(f"--gradient starts with a target, which {names[0]!r} is not.")
        found[column] = target, source
    return found


def _typed(
    table: Table, values: Any, inputs: list[int], words: list[int], options: Namespace
) -> Any:
    pandas, names = import_extra("pandas", "cli"), [table.names[k] for k in inputs]
    frame = pandas.DataFrame(values, columns=names)
    frame = frame.astype({table.names[k]: "category" if k in words else float for k in inputs})
    flags = [a for a in names if frame[a].dtype == float and set(frame[a].dropna()) == {0, 1}]
    for name in {*flags, *(names[find(name, names, "The inputs")] for name in options.integer)}:
        if frame[name].dtype != float or (frame[name].dropna() % 1).any():
            raise ValueError(f"{table.path}: the column {name!r} must hold whole numbers alone.")
        frame[name] = frame[name].astype("Int64")
    chosen = [names[find(name, names, "The inputs")] for name in options.categorical]
    return frame.astype(dict.fromkeys(chosen, "category"))


def read_fit_table(options: Namespace) -> FitTable:
    others = [
        *(options.columns or ()),
        *options.ignore,
        *[options.fidelity] * bool(options.fidelity),
    ]
    wanted = [name for name in options.target if "*" not in name] + others
    if options.outputs is None:
        table = read_table(options.table, wanted, options.sheet, options.encoding)
    else:
        table = read_table(options.table, (), options.sheet, options.encoding, wanted)
        second = read_table(
            options.outputs, (), None, options.encoding, wanted, len(table.names) + 1
        )
        table = side_by_side(table, second)
    targets = [column for name in options.target for column in _targets(table, name)]
    named = [find(name, table.names, table.path) for name in others]
    if len({*targets, *named}) < len(targets) + len(named):
        raise ValueError(
            "A column is named twice among --target, --columns, --ignore and --fidelity."
        )
    derivatives = {k: v for k, v in _derivatives(table, options, targets).items() if k not in named}
    typed = [find(name, table.names, table.path) for name in options.categorical + options.integer]
    inputs = named[: len(options.columns or ())]
    inputs = inputs or input_columns(table, {*targets, *named, *derivatives}, typed)
    declared = [k for k in typed[: len(options.categorical)] if k in inputs]
    worded = {k for k in declared if not all(is_number(c) or is_missing(c) for c in table.cells[k])}
    words, levels = (
        sorted({*worded, *text_columns(table, inputs)}),
        named[-1:] * bool(options.fidelity),
    )
    advice = None if options.skip_failed else " Pass --skip-failed to leave out such runs."
    values = read_cells(
        table, inputs + targets + levels, dict.fromkeys(words, ()), options.decimal, advice
    )
    x, y, fidelity = np.hsplit(values, np.cumsum([len(inputs), len(targets)]))
    derivatives, gradients = {k: v for k, v in derivatives.items() if v[1] in inputs}, None
    if derivatives:
        gradients = np.full((*y.shape, len(inputs)), np.nan)
        mark = options.decimal or decimal_mark(
            table, [*set(inputs + targets) - set(words), *derivatives]
        )
        for column, (target, source) in derivatives.items():
            place = slice(None), targets.index(target), inputs.index(source)
            gradients[place] = read_numbers(table, [column], mark, None)[:, 0]
        table.notes.append(f"{len(derivatives):,} of the columns are derivatives.")
    y = import_extra("pandas", "cli").DataFrame(
        y.astype(float), columns=[table.names[k] for k in targets]
    )
    x = _typed(table, x, inputs, words, options)
    for name in x.select_dtypes("category"):
        counts = x[name].value_counts().iloc[:20]
        listed = ", ".join(f"{label!r} {count:,} times" for label, count in counts.items())
        table.notes.append(f"The column {name!r} is categorical: {listed}.")
    return FitTable(table, x, y, gradients, fidelity.astype(float) if levels else None)
