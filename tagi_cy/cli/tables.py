"""Finds the header and the rows in a table as people save it. pandas reads the file."""

import collections
import io
import re
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tagi_cy._utils.extras import import_extra

MOST_BYTES = 2**30
MOST_COLUMNS = 20_000
HEAD = 200  # lines in which the header is sought
SEPARATORS = "\t", ";", "|", ",", r"\s{2,}", r"\s+"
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

    def place(self, line: int, column: int) -> str:
        word = "line" if self.separator else "row"
        return f"{self.path}, {word} {line}, column {self.names[column]!r}"


def _split(pandas: Any, lines: list[str], separator: str) -> Any:
    """Every line as a row, however long it is."""
    if separator.startswith("\\"):
        lines, separator = [re.sub(separator, "\t", line.strip()) for line in lines], "\t"
    width = 1 + max(line.count(separator) for line in lines)
    if width > MOST_COLUMNS or width * len(lines) > 100 * sum(map(len, lines)) + 10**6:
        raise ValueError(f"it has a line of {width:,} columns")
    text = io.StringIO("\n".join(lines))
    options = {
        "dtype": object,
        "na_filter": False,
        "skip_blank_lines": False,
        "skipinitialspace": True,
    }
    return pandas.read_csv(text, sep=separator, names=range(width), **options)


def _header(frame: Any, wanted: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """How well the best row serves as the header, and its position."""
    keys, rows = set(map(key, wanted)), frame.iloc[:HEAD].to_numpy().tolist()
    counts = [sum(str(cell).strip() != "" for cell in row) for row in rows]
    found = [len(keys & {key(cell) for cell in row}) for row in rows]
    index = max(range(len(rows)), key=lambda k: (found[k], counts[k]), default=0)
    usual = collections.Counter(filter(None, counts[index + 1 :])).most_common(1)
    fits = bool(usual) and usual[0][0] == counts[index]
    return ((found[index], fits, counts[index]) if rows else (0, 0, 0)), index


def _read_text(pandas: Any, path: Path, wanted: Sequence[str], encoding: str) -> tuple[Any, str]:
    try:
        lines = path.read_text(encoding).split("\n")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not text in {encoding.removesuffix('-sig')} ({error}). Save it as UTF-8 or "
            "xlsx, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    if not any(line.strip() for line in lines):
        raise ValueError(f"{path} is empty.")

    def merit(separator: str) -> tuple[int, ...]:
        try:
            return _header(_split(pandas, lines[:HEAD], separator), wanted)[0]
        except ValueError:
            return (-1,)

    # NumPy's savetxt starts the header with #, which is no column.
    lines[:HEAD] = [re.sub(r"^#\s+(?=\w)", "#", line) for line in lines[:HEAD]]
    separator = max(SEPARATORS, key=merit)
    try:
        return _split(pandas, lines, separator), separator
    except ValueError as error:
        raise ValueError(f"{path} cannot be split into columns: {error}") from None


def _read_workbook(pandas: Any, path: Path, wanted: Sequence[str], sheet: str | None) -> Any:
    import_extra("openpyxl", "cli")
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles
            sheets = pandas.read_excel(
                path, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
    except OSError:
        raise
    except Exception as error:  # damage can surface as any error of zip or XML
        raise ValueError(f"{path} is not an xlsx workbook, or is damaged ({error}).") from None
    names = [name for name, frame in sheets.items() if _header(frame, wanted)[0][0]] or [*sheets][
        :1
    ]
    if sheet is not None:
        names = [name for name in sheets if key(name) == key(sheet)]
    if len(names) != 1:
        raise ValueError(
            f"{path} has the sheets {', '.join(map(repr, sheets))}. Choose one with --sheet."
        )
    return sheets[names[0]]


def _strip(cell: Any) -> Any:
    return cell.strip() if isinstance(cell, str) else "#ERROR" if cell != cell else cell


def read_table(
    path: Path, needed: Sequence[str], sheet: str | None, encoding: str, likely: Sequence[str] = ()
) -> Table:
    """The header is the row that has the most of the `needed` and the `likely` names."""
    wanted = [*needed, *likely]
    pandas = import_extra("pandas", "cli")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is over 1 GiB. Fit such data from Python, on a memory map.")
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        frame, separator = _read_workbook(pandas, path, wanted, sheet), None
    else:
        frame, separator = _read_text(pandas, path, wanted, encoding)
    if frame.empty:
        raise ValueError(f"{path} is empty.")
    header = _header(frame, wanted)[1]
    cells = np.frompyfunc(_strip, 1, 1)(frame.to_numpy()[header:])
    filled = cells != ""
    columns = np.flatnonzero(filled.any(axis=0))
    names = [" ".join(str(name).split()) for name in cells[0, columns]]
    names[0] = names[0].removeprefix("#") or names[0]
    comments = np.array([str(cell).startswith("# ") for cell in cells[:, 0]])
    rows = np.flatnonzero((filled.any(axis=1) & ~comments)[1:]) + 1
    body = pandas.DataFrame(cells[np.ix_(rows, columns)], rows + header + 1, dtype=object)
    table = Table(path, names, body, separator, [])
    for name in needed:
        find(name, names, path)
    return _checked_rows(table)


def _checked_rows(table: Table) -> Table:
    """Without the notes below the last row. Rows that cannot be lined up with the header, and
    rows of totals, are refused."""
    cells, filled = table.cells, table.cells.to_numpy() != ""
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
        ragged = (filled != named).any(axis=1)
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
