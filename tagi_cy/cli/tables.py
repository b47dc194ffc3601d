"""Finds the header and the rows in a table as people save it."""

import collections
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tagi_cy._utils.extras import import_extra
from tagi_cy.cli.sources import HEAD, Source, read_parquet, read_text, read_workbook, stripped

MOST_BYTES = 2**30
VALUE = re.compile(r"[-+−]?[\d.,]+([eEdD]\S+)?|(?i:nan|na|n/a|failed)")
SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average|avg|median|min|max|std|stdev)\W*")


def key(name: object) -> str:
    """What names are matched by: no case, and spaces, underscores and hyphens all alike."""
    text = unicodedata.normalize("NFKC", str(name)).strip(" #\ufeff").casefold()
    return re.sub(r"[\s_-]+", "", text)


def find(name: str, names: Sequence[str], where: object) -> int:
    """The position of that name: as it is spelt, or else by its key."""
    hits = [k for k, other in enumerate(names) if other == name.strip()]
    hits = hits or [k for k, other in enumerate(names) if key(other) == key(name)]
    if len(hits) > 1:
        raise ValueError(f"{where} has more than one column named {name!r}.")
    if not hits:
        raise ValueError(
            f"{where} has no column {name!r}; it has {', '.join(map(repr, names[:20]))}."
        )
    return hits[0]


@dataclass(frozen=True)
class Table:
    """`cells` is a data frame of text, with columns by position and the file's line numbers for
    its index. A workbook's numbers stay numbers."""

    path: Path
    names: list[str]
    cells: Any
    separator: str | None
    notes: list[str]
    borrowed: dict[int, tuple[Table, int]] = field(default_factory=dict)  # columns of another file

    def place(self, line: int, column: int) -> str:
        if column in self.borrowed:
            other, column = self.borrowed[column]
            return other.place(other.cells.index[self.cells.index.get_loc(line)], column)
        word = "line" if self.separator else "row"
        return f"{self.path}, {word} {line}, column {self.names[column]!r}"


def _header(frame: Any, wanted: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """How well the best row serves as the header, and its position."""
    keys, rows = set(map(key, wanted)), frame.iloc[:HEAD].to_numpy().tolist()
    counts = [sum(str(cell).strip() != "" for cell in row) for row in rows]
    found = [len(keys & {key(cell) for cell in row}) for row in rows]
    index = max(range(len(rows)), key=lambda k: (found[k], counts[k]), default=0)
    usual = collections.Counter(filter(None, counts[index + 1 :])).most_common(1)
    fits = bool(usual) and usual[0][0] == counts[index]
    return ((found[index], fits, counts[index]) if rows else (0, 0, 0)), index


def _source(path: Path, wanted: Sequence[str], sheet: str | None, encoding: str) -> Source:
    def merit(frame: Any) -> tuple[int, ...]:
        return _header(frame, wanted)[0]

    def choose(sheets: dict[str, Any]) -> str:
        names = [name for name, frame in sheets.items() if merit(frame)[0]] or [*sheets][:1]
        if sheet is not None:
            names = [name for name in sheets if key(name) == key(sheet)]
        if len(names) != 1:
            listed = ", ".join(map(repr, sheets))
            raise ValueError(f"{path} has the sheets {listed}. Choose one with --sheet.")
        return names[0]

    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over 1 GiB. Fit such data from Python, on a memory map.")
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        return read_workbook(path, choose)
    return (
        read_parquet(path)
        if path.suffix.lower() in (".parquet", ".pq")
        else read_text(path, encoding, merit)
    )


def _has_digit(cell: Any) -> bool:
    return bool(re.match(r"[-+−]?[.,]?\d", str(cell)))


def _are_row_names(cells: np.ndarray) -> bool:
    numbers = [str(k + 1) for k in range(len(cells))]
    return len(cells) > 2 and (cells.tolist() == numbers or not any(map(_has_digit, cells)))


def read_table(
    path: Path,
    needed: Sequence[str],
    sheet: str | None,
    encoding: str,
    likely: Sequence[str] = (),
    first_number: int = 1,
) -> Table:
    """The header is the row that has the most of the `needed` and the `likely` names. A table of
    numbers alone has its columns numbered, from `first_number`."""
    wanted = [*needed, *likely]
    frame, separator, comments, notes = _source(path, wanted, sheet, encoding)
    cells = np.frompyfunc(stripped, 1, 1)(frame.to_numpy())
    filled = cells != ""
    if not filled.any():
        raise ValueError(f"{path} is empty.")
    rows = np.setdiff1d(np.flatnonzero(filled.any(axis=1)), comments)
    header = _header(frame, [name for name in wanted if not name.isdigit()] or wanted)[1]
    top = [str(cell) for cell in cells[rows[:1]].ravel() if cell != ""]
    counting = [[str(k + start) for k in range(len(top))] for start in (0, 1)]
    named = any(key(cell) in map(key, wanted) for cell in cells[header] if not _has_digit(cell))
    if (
        top
        and not named
        and all(map(_has_digit, top))
        and top not in counting
        and all(map(str.isdigit, wanted))
    ):
        titles = np.where(
            filled[rows].any(axis=0), np.cumsum(filled[rows].any(axis=0)) + first_number - 1, ""
        )
    else:
        titles, rows = cells[header], rows[rows > header]
        # R writes no name for its column of row names.
        longer = np.all(filled[rows].sum(axis=1) == filled[header].sum() + 1)
        if longer and titles[0] != "" == titles[-1] and _are_row_names(cells[rows, 0]):
            titles = np.roll(titles, 1)
    columns = np.flatnonzero(filled[rows].any(axis=0) | (titles != ""))
    names = [" ".join(str(name).split()) for name in titles[columns]]
    names[0] = names[0].removeprefix("#") or names[0]
    body = import_extra("pandas", "cli").DataFrame(
        cells[np.ix_(rows, columns)], rows + 1, dtype=object
    )
    table = Table(path, names, body, separator, list(notes))
    for name in needed:
        find(name, names, path)
    return _checked_rows(table)


def side_by_side(first: Table, second: Table) -> Table:
    """Row by row. A column that both have must be the same in both."""
    if len(first.cells) != len(second.cells):
        counts = f"{len(first.cells):,} rows, but {second.path} has {len(second.cells):,}"
        raise ValueError(f"{first.path} has {counts}.")
    cells, names, places = first.cells.copy(), list(first.names), {}
    for column, name in enumerate(second.names):
        own = second.cells[column].to_numpy()
        if key(name) not in map(key, first.names):
            places[len(names)] = second, column
            cells[len(names)] = own
            names.append(name)
        elif (
            differ := own.astype(str) != cells[find(name, first.names, first.path)].to_numpy(str)
        ).any():
            place = second.place(second.cells.index[differ.argmax()], column)
            raise ValueError(f"{place}: it differs from {first.path}, whose rows must match.")
    return Table(first.path, names, cells, first.separator, first.notes + second.notes, places)


def _checked_rows(table: Table) -> Table:
    """Without a first row of units, and the notes below the last row. Rows that cannot be lined
    up with the header, and rows of totals, are refused."""
    cells = table.cells
    if len(cells) > 1:
        numeric = list(map(_has_digit, cells.iloc[1]))
        units = [str(cell) for cell in cells.iloc[0, numeric]]
        if len(units) > 1 and any(units) and not any(map(VALUE.fullmatch, units)):
            table.notes.append(f"Line {cells.index[0]} is taken to hold the units.")
            cells = cells.iloc[1:]
    filled = cells.to_numpy() != ""
    end = len(cells)
    while end and len(table.names) > 1 and filled[end - 1].sum() == 1:
        if not re.search(r"[^\W\d]{3}.* ", str(cells.iloc[end - 1, filled[end - 1].argmax()])):
            break
        end -= 1
        table.notes.append(f"Line {cells.index[end]} is taken to be a note.")
    cells, filled = cells.iloc[:end], filled[:end]
    if end == 0:
        raise ValueError(f"{table.path} has no rows below its header.")
    named = np.array([name != "" for name in table.names])
    ragged = filled[:, named.argmax() :][:, ~named[named.argmax() :]].any(axis=1)
    if table.separator and table.separator.startswith("\\"):
        ragged = (filled != named)[:, named.argmax() :].any(axis=1)
    if ragged.any():
        raise ValueError(
            f"{table.path}, line {cells.index[ragged.argmax()]}: its cells do not line up with "
            f"the header's {named.sum()} names."
        )
    for line, row in cells.iloc[-6:].iterrows():
        if label := next((c for c in row if SUMMARY.fullmatch(str(c).casefold())), None):
            raise ValueError(
                f"{table.path}, line {line}: {label!r} looks like a summary, not a run. Remove "
                "that row."
            )
    return Table(table.path, table.names, cells, table.separator, table.notes)
