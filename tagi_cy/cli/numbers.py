"""Which of a table's columns are inputs, and their cells as numbers."""

import datetime
import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tagi_cy._core.categories import Label
from tagi_cy._utils.types import Array
from tagi_cy.cli.tables import Table, key

MISSING = {"", "-", "--", "?", "na", "n/a", "nan", "-nan", "null", "none", "failed", "inf", "-inf"}
RUN_NAMES = re.compile(
    r"(run|case|sample|sim|simulation|row|trial|experiment|test|point)?(id|no\.?|nr\.?|num|number|index|idx)?"
)
DATE_NAMES = re.compile(r"(run|start|end)?(date|datetime|timestamp|datum)")
DATE = re.compile(r"\d{1,4}([-/.])\w{1,9}\1\d{1,4}\b|\d{1,2}:\d\d|.*\b[^\W\d]{3,9}\b.*\b\d{4}\b")


def _grammar(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group} '’\xa0\u202f]\d{{3}})+)"
    return re.compile(
        rf"[-+−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eEdD][-+−]?\d+)?", re.ASCII
    )


GRAMMARS = {"point": _grammar(".", ","), "comma": _grammar(",", ".")}
SPELLING = {"d": "e", "D": "e", "−": "-"} | dict.fromkeys(" '’\xa0\u202f", "")
TRANSLATIONS = {
    "point": str.maketrans(SPELLING | {",": ""}),
    "comma": str.maketrans(SPELLING | {".": "", ",": "."}),
}


def _is_missing(cell: Any) -> bool:
    return isinstance(cell, str) and (cell.casefold() in MISSING or bool(re.match("#[A-Z]", cell)))


def _value(cell: Any, decimal: str) -> float | None:
    if isinstance(cell, str):
        matches = GRAMMARS[decimal].fullmatch(cell)
        return float(cell.translate(TRANSLATIONS[decimal])) if matches else None
    return float(cell) if isinstance(cell, int | float) else None


def _is_number(cell: Any) -> bool:
    return any(_value(cell, decimal) is not None for decimal in GRAMMARS)


def decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """From the first cell that only one mark explains. With none, 1.234 has a decimal point unless
    semicolons hint otherwise, and 1,234 is never guessed."""
    ambiguous = None
    for column in columns:
        for line, cell in table.cells[column].items():
            if isinstance(cell, str) and ("." in cell or "," in cell):
                fitting = [name for name, grammar in GRAMMARS.items() if grammar.fullmatch(cell)]
                if len(fitting) == 1:
                    return fitting[0]
                if fitting and ("," in cell or table.separator == ";"):
                    ambiguous = ambiguous or f"{table.place(line, column)}: {cell!r}"
    if ambiguous:
        raise ValueError(
            f"{ambiguous} could have a decimal mark or thousands. Pass --decimal point or "
            "--decimal comma."
        )
    return "point"


def _column(table: Table, column: int, decimal: str, missing_advice: str | None) -> Array:
    cells = table.cells[column]
    try:
        quick = cells.to_numpy().astype(float)
        if decimal == "point" and np.isfinite(quick).all() and "_" not in "".join(map(str, cells)):
            return np.asarray(quick)
    except ValueError, TypeError:
        pass
    values = []
    for line, cell in cells.items():
        value = math.nan if _is_missing(cell) else _value(cell, decimal)
        if value is None:
            other = f" with a decimal {decimal}, as the others are" if _is_number(cell) else ""
            raise ValueError(
                f"{table.place(line, column)}: {str(cell)[:40]!r} is not a number{other}."
            )
        if not math.isfinite(value) and missing_advice is not None:
            raise ValueError(
                f"{table.place(line, column)}: the value is missing ({cell!r}).{missing_advice}"
            )
        values.append(value)
    return np.array(values)


def read_numbers(
    table: Table, columns: Sequence[int], decimal: str | None, missing_advice: str | None = ""
) -> Array:
    """(rows, columns). A missing value is an error with that advice, or NaN if it is None."""
    decimal = decimal or decimal_mark(table, columns)
    values = np.column_stack([_column(table, k, decimal, missing_advice) for k in columns])
    last, others = values[-1], values[:-1]
    if len(others) > 3 and len(columns) > 1 and np.any(last != 0):
        sums = others.sum(axis=0)
        if np.allclose(last, sums, 1e-6, 0) and np.all(others.std(axis=0) > 0):
            raise ValueError(
                f"{table.path}, line {table.cells.index[-1]}: it is the sum of the other rows, "
                "not a run. Remove it."
            )
    return values


def _holds_text(table: Table, column: int) -> bool:
    """Whether most of its first cells are no numbers. Numbers with a unit count as numbers, to be
    refused when they are read."""
    cells = [cell for cell in table.cells[column].iloc[:1000] if not _is_missing(cell)]
    bare = (
        re.sub(r"^[$€£¥(]\s*|(?<=\d)\s*[^\d\s]{1,6}$", "", c) if isinstance(c, str) else c
        for c in cells
    )
    return 2 * sum(map(_is_number, bare)) < len(cells)


def text_columns(table: Table, columns: Sequence[int]) -> list[int]:
    return [column for column in columns if _holds_text(table, column)]


def _spelling(label: object) -> str:
    return "".join(unicodedata.normalize("NFKC", str(label)).casefold().split()).rstrip(".,;:")


def _labels(table: Table, column: int, known: Sequence[Label], advice: str | None) -> list[Any]:
    """Words that differ only in case, spaces or a last stop are refused in a fit, and matched
    afterwards."""
    spellings, labels = {_spelling(label): label for label in known}, list[Any]()
    for line, cell in table.cells[column].items():
        text, place = unicodedata.normalize("NFC", str(cell)), table.place(line, column)
        if text in known:
            labels.append(text)
        elif _is_missing(cell) and text.casefold() not in ("none", "failed"):
            if advice is not None:
                raise ValueError(f"{place}: the value is missing ({text!r}).{advice}")
            labels.append(None)
        elif known and _spelling(text) not in spellings:
            raise ValueError(
                f"{place}: {text[:40]!r} is none of the categories {list(known[:20])}."
            )
        elif (label := spellings.setdefault(_spelling(text), text)) != text and not known:
            raise ValueError(f"{place}: {text[:40]!r} is elsewhere spelt {label!r}. Choose one.")
        else:
            labels.append(label)
    return labels


def read_cells(
    table: Table,
    columns: Sequence[int],
    words: Mapping[int, Sequence[Label]],
    decimal: str | None,
    missing_advice: str | None = "",
) -> Any:
    """As `read_numbers`, but an array of objects if some columns hold `words`. For each of those
    it has the known labels, or none."""
    numeric = [k for k, column in enumerate(columns) if column not in words]
    if len(numeric) == len(columns):
        return read_numbers(table, columns, decimal, missing_advice)
    values = np.empty((len(table.cells), len(columns)), object)
    if numeric:
        values[:, numeric] = read_numbers(
            table, [columns[k] for k in numeric], decimal, missing_advice
        )
    for column, known in words.items():
        values[:, columns.index(column)] = _labels(table, column, known, missing_advice)
    return values


def is_label(table: Table, column: int) -> bool:
    name = key(table.names[column])
    named = RUN_NAMES.fullmatch(name) or DATE_NAMES.fullmatch(name)
    return bool(name and (named or _holds_text(table, column)))


def _why_no_input(table: Table, column: int) -> str | None:
    name, cells = table.names[column], table.cells[column]
    given = cells[
        [not _is_missing(cell) for cell in cells.iloc[:1000]] + [False] * (len(cells) - 1000)
    ]
    advice = f"Pass --ignore {name!r}, or list the inputs with --columns."
    if given.empty and all(map(_is_missing, cells)):
        return "empty"
    if DATE_NAMES.fullmatch(key(name)) or (
        not given.empty
        and all(
            isinstance(c, datetime.date | datetime.time)
            or (not _is_number(c) and DATE.match(str(c)))
            for c in given
        )
    ):
        return "dates"
    if not given.empty and _holds_text(table, column):
        if 1 < given.nunique() <= len(given) / 2 and len(given) > 0.9 * min(len(cells), 1000):
            return None
        return "text"
    if not given.empty and all(re.fullmatch(r"\d+(\.0)?", str(cell)) for cell in given):
        steps = np.diff(given.astype(float))
        if RUN_NAMES.fullmatch(key(name).replace("unnamed:0", "")) and given.is_unique:
            return "run numbers"
        if len(steps) > 8 and np.all(steps == 1) and len(table.names) > 2:
            raise ValueError(
                f"{table.path}: the column {name!r} counts the rows, so it may be a label. {advice}"
            )
    return None


def input_columns(table: Table, taken: Collection[int], wanted: Collection[int] = ()) -> list[int]:
    """All but those `taken` and those that label the runs, which the table's notes then list.
    The `wanted` ones are no labels."""
    chosen = []
    for column, name in enumerate(table.names):
        if column in taken:
            continue
        if column not in wanted and (reason := _why_no_input(table, column)):
            table.notes.append(f"The column {name!r} is no input ({reason}).")
        elif name == "":
            raise ValueError(f"{table.path}: its column {column + 1} has numbers but no name.")
        else:
            chosen.append(column)
    if not chosen:
        raise ValueError(f"{table.path} has no column of numbers to be an input.")
    return chosen
