"""A file's cells, as a frame with no header. pandas reads them."""

import codecs
import datetime
import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tagi_cy._utils.extras import import_extra

MOST_COLUMNS = 20_000
HEAD = 200  # lines in which the header is sought
SEPARATORS = "\t", ";", "|", ",", r"\s{2,}", r"\s+"
# How well a frame's best row serves as its header; first, how many wanted names it has.
type Merit = Callable[[Any], tuple[int, ...]]


class Source(NamedTuple):
    frame: Any
    separator: str | None = None
    comments: tuple[int, ...] = ()  # rows that may be the header, but are no runs
    notes: tuple[str, ...] = ()


def decoded(path: Path, encoding: str = "utf-8") -> str:
    """A byte-order mark overrides the encoding."""
    webencodings = import_extra("webencodings", "cli")
    try:
        assumed = webencodings.Encoding(encoding, codecs.lookup(encoding))
        return str(webencodings.decode(path.read_bytes(), assumed, "strict")[0])
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not text in {encoding} ({error}). Save it as UTF-8, or name a table's "
            "encoding, as in --encoding cp1252."
        ) from None


def _split(lines: list[str], separator: str) -> Any:
    """Every line as a row, however long it is."""
    if separator.startswith("\\"):
        lines, separator = [re.sub(separator, "\t", line.strip()) for line in lines], "\t"
    width = 1 + max(line.count(separator) for line in lines)
    if width > MOST_COLUMNS or width * len(lines) > 100 * sum(map(len, lines)) + 10**6:
        raise ValueError(f"it has a line of {width:,} columns")
    return import_extra("pandas", "cli").read_csv(
        io.StringIO("\n".join(lines)),
        sep=separator,
        names=range(width),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )


def read_text(path: Path, encoding: str, merit: Merit) -> Source:
    lines = re.split(r"\r\n?|\n", decoded(path, encoding))
    if not any(line.strip() for line in lines):
        raise ValueError(f"{path} is empty.")
    # NumPy and COMSOL write the header as a comment.
    comments = tuple(k for k, line in enumerate(lines) if re.match(r"[#%] +[^\s,;|]", line))
    for k in comments:
        lines[k] = lines[k][1:].lstrip() * (k < HEAD)

    def merit_of(separator: str) -> tuple[int, ...]:
        try:
            return merit(_split(lines[:HEAD], separator))
        except ValueError:
            return (-1,)

    separator = max(SEPARATORS, key=merit_of)
    try:
        return Source(_split(lines, separator), separator, comments)
    except ValueError as error:
        raise ValueError(f"{path} cannot be split into columns: {error}") from None


def read_parquet(path: Path) -> Source:
    pandas, arrow = import_extra("pandas", "cli"), import_extra("pyarrow", "cli")
    try:
        frame = pandas.read_parquet(path)
    except arrow.ArrowException as error:
        raise ValueError(f"{path} is not a Parquet file, or is damaged ({error}).") from None
    frame = frame.reset_index(drop=not any(frame.index.names))
    cells = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    return Source(pandas.DataFrame([list(frame), *cells], dtype=object))


def _require_results(path: Path, values: Any, formulas: Any) -> None:
    """A program that writes a workbook leaves its formulas with no result, or all with zero."""
    rows = formulas.iter_rows()
    cells = [values[cell.coordinate] for row in rows for cell in row if cell.data_type == "f"]
    blank = [cell for cell in cells if cell.value is None and cell.data_type == "n"]
    if blank or (len(cells) > 1 and all(cell.value == 0 for cell in cells)):
        raise ValueError(
            f"{path}: its formulas, as in {(blank or cells)[0].coordinate}, have no stored "
            "results. Open it in a spreadsheet, recalculate, and save it."
        )


def read_workbook(path: Path, choose: Callable[[dict[str, Any]], str]) -> Source:
    """`choose` picks a sheet's name, given all their frames."""
    pandas, openpyxl = import_extra("pandas", "cli"), import_extra("openpyxl", "cli")
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles
            content = path.read_bytes()
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(content), data_only=a) for a in (True, False)
            )
            sheets = pandas.read_excel(
                io.BytesIO(content), None, header=None, dtype=object, na_filter=False
            )
    except OSError:
        raise
    except Exception as error:  # damage can surface as any error of zip or XML
        raise ValueError(f"{path} is not an xlsx workbook, or is damaged ({error}).") from None
    name = choose(sheets)
    _require_results(path, values[name], formulas[name])
    hidden = sum(row.hidden for row in values[name].row_dimensions.values())
    notes = (f"{hidden:,} hidden rows of {path} are read with the others.",) * bool(hidden)
    return Source(sheets[name], notes=notes)


def stripped(cell: Any) -> Any:
    """A duration is its days, as a workbook stores it."""
    if isinstance(cell, datetime.timedelta):
        return cell / datetime.timedelta(days=1)
    return cell.strip() if isinstance(cell, str) else "#ERROR" if cell != cell else cell
