"""The saved file: an uncompressed zip of `model.json` and one `.npy` for each array."""

import contextlib
import io
import json
import math
import os
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tagi_cy._io.files import replacing
from tagi_cy._io.migrations import FORMAT_VERSION, NewerFormatError, migrate, require_readable
from tagi_cy._utils.types import State
from tagi_cy._version import __version__

FORMAT = "tagi_cy"
DESCRIPTION = "model.json"
MAX_DESCRIPTION_BYTES = 2**26


def _write(file: IO[bytes], kind: str, state: State) -> None:
    # A bare ZipInfo has a fixed date, so equal models give equal bytes.
    with zipfile.ZipFile(file, "w") as archive:

        def store(array: NDArray[Any]) -> dict[str, str]:
            name = f"arrays/{len(archive.filelist)}.npy"
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(array, order="C"), (1, 0), allow_pickle=False)
            return {"$array": name}

        header = {"format": FORMAT, "version": FORMAT_VERSION, "written_by": __version__}
        text = json.dumps(header | {"kind": kind, "model": state}, default=store, indent=1)
        archive.writestr(zipfile.ZipInfo(DESCRIPTION), text)


def write_archive(path: str | os.PathLike[str], kind: str, state: State) -> None:
    with replacing(path) as file:
        _write(file, kind, state)


class _Members:
    """Reads no more bytes in all than the file has, whatever sizes it declares."""

    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self.archive = archive
        self.left = file_size

    def open(self, name: str, most: float = math.inf) -> IO[bytes]:
        info = self.archive.getinfo(name)
        size = max(info.file_size, info.compress_size)
        self.left -= size
        if info.compress_type != zipfile.ZIP_STORED or self.left < 0 or size > most:
            raise ValueError(f"{name} is compressed or larger than it can be")
        return self.archive.open(info)

    def resolve(self, node: Any) -> Any:
        """The tree with its arrays in place of their names."""
        if isinstance(node, list):
            return [self.resolve(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$array" not in node:
            return {key: self.resolve(value) for key, value in node.items()}
        with self.open(node["$array"]) as member:
            # Reading to the end checks the member's checksum, before its header is believed.
            content = io.BytesIO(member.read())
        npy.read_magic(content)
        shape, fortran_order, dtype = npy.read_array_header_1_0(content)
        if dtype.kind not in "fi" or fortran_order:
            raise ValueError(f"{node['$array']} is not a plain array of numbers")
        return np.frombuffer(content.getbuffer(), dtype, offset=content.tell()).reshape(shape)


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """The open file. Whatever goes wrong with its content becomes a ValueError that names it."""
    with open(path, "rb") as file:
        try:
            yield file
        except NewerFormatError as error:
            raise ValueError(f"{path} {error.reason}") from None
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as any error of zip, JSON or NumPy
            reason = f"missing or unknown: {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{path} is not a tagi_cy model, or is truncated or damaged ({reason})."
            ) from error


def read_archive(file: IO[bytes]) -> tuple[str, State]:
    """The model's kind, and its state in today's format."""
    with zipfile.ZipFile(file) as archive:
        members = _Members(archive, os.fstat(file.fileno()).st_size)
        if DESCRIPTION not in archive.namelist():
            raise ValueError(f"it has no {DESCRIPTION}")
        with members.open(DESCRIPTION, MAX_DESCRIPTION_BYTES) as member:
            document = json.load(member)
        if document["format"] != FORMAT:
            raise ValueError("it is in another program's format")
        require_readable(document["version"])  # before its arrays are looked for
        kind, state = document["kind"], members.resolve(document["model"])
        return kind, migrate(kind, state, document["version"])
