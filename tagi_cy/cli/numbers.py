"""A table's cells as numbers and as labels."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tagi_cy._core.categories import Label
from tagi_cy._utils.types import Array
from tagi_cy.cli.tables import Table

MISSING = {"", "-", "--", "?", "na", "n/a", "nan", "-nan", "null", "none", "failed", "inf", "-inf"}
# A number in brackets, as a fraction, or with a unit or a currency.
DRESSED = re.compile(r"(?:[\w.]+\(|[$€£¥(\[{<>~≈]\s*)*[-+−]?[.,]?\d")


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


def is_missing(cell: Any) -> bool:
    return isinstance(cell, str) and (cell.casefold() in MISSING or bool(re.match("#[A-Z]", cell)))


def _value(cell: Any, decimal: str) -> float | None:
    if isinstance(cell, str):
        matches = GRAMMARS[decimal].fullmatch(cell)
        return float(cell.translate(TRANSLATIONS[decimal])) if matches else None
    return float(cell) if isinstance(cell, int | float) else None


def is_number(cell: Any) -> bool:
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
        value = math.nan if is_missing(cell) else _value(cell, decimal)
        if value is None:
            other = f" with a decimal {decimal}, as the others are" if is_number(cell) else ""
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


def holds_text(table: Table, column: int) -> bool:
    """Whether most of its first cells are no numbers. Dressed ones count as numbers, to be refused
    when they are read, unless they are a few that repeat, such as the grades 304L and 6061-T6."""
    cells = [cell for cell in table.cells[column].iloc[:1000] if not is_missing(cell)]
    plain = sum(map(is_number, cells))
    dressed = [cell for cell in cells if DRESSED.match(str(cell)) and not is_number(cell)]
    endings = {re.sub(r"[\d.,]", "", str(cell)) for cell in dressed}
    are_grades = len(endings) > 1 and len(set(dressed)) <= len(dressed) / 2
    return 2 * (plain + len(dressed) * (not are_grades)) < len(cells)


def text_columns(table: Table, columns: Sequence[int]) -> list[int]:
    return [column for column in columns if holds_text(table, column)]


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
        elif is_missing(cell) and text.casefold() not in ("none", "failed"):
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
