"""Files that are replaced whole or not at all, and tables in which text stays text."""

import contextlib
import csv
import io
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Write beside the target and rename, so that a failure leaves the old file whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {target.parent}.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it exists and is not a file.")
    draft = target.with_name(f".tagi-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is not None:  # a full disk's error names no file
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _as_text(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads."""
    if not isinstance(cell, str | bool):
        return cell
    text = str(cell)
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@＝＋－＠") else text


def write_rows(stream: IO[str], names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As CSV. Text is always quoted, so that no locale's separator can start a new cell in it."""
    writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, names))
    writer.writerows(map(_as_text, row) for row in rows)


def write_table(
    path: str | os.PathLike[str], names: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    write_rows(text := io.StringIO(), names, rows)
    write_text(path, text.getvalue())
