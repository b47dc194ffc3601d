"""Which of a table's columns are inputs, and which only label its runs."""

import datetime
import re
from collections.abc import Collection
from typing import NoReturn

import numpy as np

from tagi_cy.cli.numbers import holds_text, is_missing, is_number
from tagi_cy.cli.tables import Table

RUN_WORDS = {"run", "case", "sample", "sim", "simulation", "row", "trial", "experiment", "test"}
RUN_WORDS |= {"point", "job", "eval", "id", "index", "idx", "unnamed"}
COUNTING_WORDS = {"no", "nr", "num", "number", "name", "order", "std", "update", "0"}
DATE_NAMES = re.compile(r"(run|start|end)?(date|datetime|timestamp|datum)")
DATE = re.compile(r"\d{1,4}([-/.])\w{1,9}\1\d{1,4}\b|\d{1,2}:\d\d|.*\b[^\W\d]{3,9}\b.*\b\d{4}\b")
TIME = re.compile(r"\d+:\d\d(:\d\d)?(\.\d+)?")


def _words(name: str) -> list[str]:
    """As in job_id, RunOrder and runid."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z]{3})(?=(?:id|no|nr|num|number)$)", " ", name)
    return re.findall(r"[^\W_]+", spaced.casefold())


def _names_runs(name: str) -> bool:
    words = set(_words(name))
    return bool(words & RUN_WORDS) and words <= RUN_WORDS | COUNTING_WORDS


def is_label(table: Table, column: int) -> bool:
    """Of a column that is known to be no input."""
    name = table.names[column]
    words = _words(name)
    named = set(words) <= RUN_WORDS | COUNTING_WORDS or DATE_NAMES.fullmatch("".join(words))
    return bool(name and (named or holds_text(table, column)))


def _ask(table: Table, name: str, sign: str) -> NoReturn:
    raise ValueError(
        f"{table.path}: the column {name!r} {sign}, so it may be a label. Pass --ignore {name!r}, "
        "or list the inputs with --columns."
    )


def _why_no_input(table: Table, column: int) -> str | None:
    """A column of numbers is a label only if both its name and its values say so. If just one of
    them does, the user is asked."""
    name, cells = table.names[column], table.cells[column]
    given = [cell for cell in cells if not is_missing(cell)]
    if not (first := given[:1000]):
        return "empty"
    words, dates = _words(name), datetime.date | datetime.time
    dated = DATE_NAMES.fullmatch("".join(words))
    if not dated and all(TIME.fullmatch(str(cell)) for cell in first):
        _ask(table, name, "has times of day or durations")
    if all(isinstance(c, dates) or (not is_number(c) and DATE.match(str(c))) for c in first):
        return "dates"
    if holds_text(table, column):
        repeats = 1 < len(set(first)) <= len(first) / 2 and len(given) > 0.9 * len(cells)
        return None if repeats else "text"
    if not all(re.fullmatch(r"\d+(\.\d*)?", str(cell)) for cell in first):
        return None
    values = np.array(first, float)
    whole, rising = not np.any(values % 1), np.all(np.diff(values) > 0)
    distinct = whole and len(set(values)) == len(values)
    counts = distinct and np.ptp(values) < 1.25 * len(given)
    if (counts or (distinct and rising)) and set(words) <= RUN_WORDS | COUNTING_WORDS:
        return "run numbers"
    if counts and len(given) > 9 and len(table.names) > 2:
        _ask(table, name, "counts the rows")
    if (distinct and _names_runs(name)) or (dated and (whole or rising)):
        _ask(table, name, f"has {'whole' if whole else 'rising'} numbers under such a name")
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
