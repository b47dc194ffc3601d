"""Columns of labels, and the numbers that stand for them in arrays."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils.types import Array, Names

type Label = str | bool | int | float
type Categories = Mapping[int, tuple[Label, ...]]  # by the column's position
MOST_CATEGORIES = 200  # of one column


def codes_of(labels: Sequence[Label]) -> Array:
    """Numbers and booleans stand for themselves, and text for its position."""
    if any(isinstance(label, str) for label in labels):
        return np.arange(len(labels), dtype=float)
    return np.array(labels, float)


def as_label(value: Any) -> Label | None:
    """None if it is missing."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value).__name__ == "NAType" or value != value:
        return None
    return value if isinstance(value, str | int | float) else str(value)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except TypeError, ValueError:
        return False
    return not isinstance(value, bool | np.bool_)


def _split(table: Any, width: int | None) -> list[Any] | None:
    """The columns of a data frame, or of anything else that holds more than numbers."""
    if hasattr(table, "get_columns"):  # polars
        return list(table.get_columns())
    if hasattr(table, "columns") and hasattr(table, "iloc"):
        return [column for _, column in table.items()]
    if _declared(table) and width in (None, 1):
        return [table]
    try:
        if np.asarray(table).dtype.kind not in "OUT":
            return None
        cells = np.array(table, object)
    except ValueError:  # ragged, which the reader of numbers explains
        return None
    if cells.ndim < 2:
        cells = cells.reshape((-1, 1) if width in (None, 1) else (1, -1))
    return list(cells.T) if cells.ndim == 2 else None


def _declared(column: Any) -> bool:
    """Whether it has a category type of pandas or polars."""
    return str(getattr(column, "dtype", "")).lower().startswith(("categor", "enum"))


def _cells(column: Any) -> list[Any]:
    return list(column.to_list() if hasattr(column, "to_list") else column)


def _title(k: int, names: Names) -> str:
    return f"Column {k} of x" if names is None else f"The column {names[k]!r} of x"


def _survey(column: Any, title: str) -> tuple[set[Label] | None, bool]:
    """Its labels, or None if it holds numbers; and whether those are of an integer type."""
    kind = np.asarray(column).dtype.kind
    if kind not in "OUTb" and not _declared(column):
        return None, str(column.dtype).lower().startswith(("int", "uint"))
    cells = [cell for cell in _cells(column) if as_label(cell) is not None]
    if not _declared(column):
        words = [cell for cell in cells if not _is_number(cell)]
        if not words:
            return None, all(isinstance(cell, numbers.Integral) for cell in cells)
        if 2 * len(words) <= len(cells):
            raise ValueError(
                f"{title} has {words[0]!r} among numbers. Mend that cell, or give the column a "
                "category type if all are labels."
            )
    return {label for cell in cells if (label := as_label(cell)) is not None}, False


def ordered(labels: Iterable[Label]) -> list[Label]:
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def find_categories(table: Any, names: Names, ranks: Ranks) -> tuple[Categories, tuple[int, ...]]:
    """Of the rows of all ranks: the labels of each categorical column, and the integer columns."""

    def survey() -> tuple[list[tuple[set[Label] | None, bool]], int]:
        columns = _split(table, None) or []
        titles = [
            _title(k, names if len(names or ()) == len(columns) else None)
            for k in range(len(columns))
        ]
        return list(map(_survey, columns, titles, strict=True)), len(columns[0]) if columns else 0

    parts = [part for part in ranks.gather(ranks.together(survey)) if part[1]]
    categories, integers, n = {}, [], sum(count for _, count in parts)
    for k, found in enumerate(zip(*(own for own, _ in parts), strict=False)):
        if labels := set().union(*(own or () for own, _ in found)):
            if len(labels) > min(max(n / 2, 4), MOST_CATEGORIES):
                raise ValueError(
                    f"{_title(k, names)} has {len(labels):,} categories in {n:,} rows. An input "
                    f"needs two runs a category, and has at most {MOST_CATEGORIES}. Leave it out "
                    "if it labels the runs."
                )
            categories[k] = tuple(ordered(labels))
        elif all(whole for _, whole in found):
            integers.append(k)
    return categories, tuple(integers)


def with_new_labels(table: Any, categories: Categories, width: int, names: Names) -> Categories:
    """Those that the table adds come last, so that no code changes."""
    columns, result = _split(table, width), dict(categories)
    for k, old in categories.items() if columns and len(columns) == width else ():
        assert columns is not None
        known, textual = _lookup(old, as_codes=False), isinstance(old[-1], str)
        new = {label for cell in _cells(columns[k]) if (label := as_label(cell)) is not None}
        new = {label for label in new - known.keys() if isinstance(label, str) == textual}
        if len(old) + len(new) > MOST_CATEGORIES:
            raise ValueError(f"{_title(k, names)} would have over {MOST_CATEGORIES} categories.")
        result[k] = (*old, *ordered(new))
    return result


def _lookup(labels: Sequence[Label], as_codes: bool) -> dict[Label | None, float]:
    codes = codes_of(labels).tolist()
    table: dict[Label | None, float] = {code: code for code in codes if as_codes}
    return table | dict(zip(labels, codes, strict=True)) | {None: np.nan}


def _refuse(value: Any, row: int, title: str, labels: Sequence[Label]) -> NoReturn:
    known = ", ".join(map(repr, labels[:20])) + ", ..." * (len(labels) > 20)
    raise ValueError(
        f"{title} has {value!r} at row {row}, which is none of its categories: {known}."
    )


def code_of(label: Any, labels: Sequence[Label], name: str) -> float:
    if (code := _lookup(labels, as_codes=False).get(as_label(label), np.nan)) != code:
        raise ValueError(f"{label!r} is none of the categories of {name}: {list(labels[:20])}.")
    return code


def encode(table: Any, categories: Categories, width: int | None, names: Names) -> Any:
    """With codes in place of labels. An array of numbers has them already."""
    columns = _split(table, width) if categories else None
    if columns is None or len(columns) != (width or len(columns)):
        return table
    result = np.empty((len(columns[0]), len(columns)))
    for k, column in enumerate(columns):
        if k not in categories:
            if np.asarray(column).dtype.kind not in "fiub":
                column = [np.nan if as_label(cell) is None else cell for cell in _cells(column)]
            try:
                result[:, k] = np.array(column, float)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{_title(k, names)} must hold numbers: {error}") from None
            continue
        codes = _lookup(categories[k], as_codes=not hasattr(table, "columns"))
        for row, label in enumerate(map(as_label, _cells(column))):
            if (code := codes.get(label, codes.get(str(label)))) is None:
                _refuse(label, row, _title(k, names), categories[k])
            result[row, k] = code
    return result


def require_known(x: Array, categories: Categories, names: Names) -> None:
    """NaN passes."""
    for k, labels in categories.items():
        for row in np.flatnonzero(~np.isin(x[:, k], codes_of(labels)) & ~np.isnan(x[:, k]))[:1]:
            _refuse(x[row, k].item(), int(row), _title(k, names), labels)
