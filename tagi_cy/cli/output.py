"""What the commands write. Results go to standard output, and all else to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from tagi_cy._io.files import write_rows
from tagi_cy.studies._result import Result


def say(text: str) -> None:
    print(f"tagi-cy: {text}", file=sys.stderr)


def _stdout() -> TextIO:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")
    return sys.stdout


def write_csv(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    write_rows(_stdout(), names, rows)


def write_json(value: Any) -> None:
    print(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False), file=_stdout())


def show(result: Result, form: str) -> None:
    """In CSV, the facts of one number or word are columns that every row repeats."""
    if form == "text":
        print(result)
    elif form == "json":
        write_json(result.to_dict())
    else:
        table, facts = result.table(), result.scalar_facts()
        rows = zip(table.labels, table.rows(), strict=True)
        names = [table.corner, *table.columns, *facts]
        write_csv(names, ([label, *row, *facts.values()] for label, row in rows))


def require_replaceable(path: Path, start: bytes) -> None:
    """Checked before the work. Only a file of the same kind is ever replaced."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists():
        with path.open("rb") as file:
            if (head := file.read(200)) and start not in head:
                raise FileExistsError(
                    f"{path} exists and is another kind of file. Choose another name."
                )
