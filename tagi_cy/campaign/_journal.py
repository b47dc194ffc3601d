"""A campaign's folder. Each run has its own, and nothing else is needed to go on.

    campaign.json               the inputs' description, and any runs that the user gave
    runs/000001/inputs.json     written before the run starts
    runs/000001/result.json     written by the worker itself, as soon as the run ends

A result is written over a file that was reserved for it and then renamed, so it appears whole or
not at all, and needs no free space.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tagi_cy._io.files import write_text
from tagi_cy.campaign._processes import locked
from tagi_cy.studies import Inputs

type Record = dict[str, Any]  # "outputs" or "error"; and "start" and "end", in Unix time
VERSION = 1
INPUTS, RESULT, RESERVED = "inputs.json", "result.json", ".reserved"
LEAST_RESERVED = 4096  # bytes
_held: set[IO[str]] = set()


def _let_go() -> None:
    """A forked worker may outlive the campaign, and must not keep its folder locked."""
    while _held:
        _held.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it, or remove it.") from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def store(folder: Path, record: Record) -> None:
    (reserved := folder / RESERVED).touch()
    with reserved.open("r+b") as file:
        file.write(json.dumps(record).encode())
        file.truncate()
        file.flush()
        os.fsync(file.fileno())
    reserved.replace(folder / RESULT)
    _sync(folder)


def _description(inputs: Inputs) -> dict[str, Any]:
    """By name, so that their order is free: what tells one distribution from another."""
    names, levels = inputs.names or (), np.linspace(0.001, 0.999, 41)
    order, found = np.argsort(names), {}
    for k in order.tolist():
        numbers = [inputs.marginals[k].quantile(levels), inputs.copula()[1][k, order]]
        if linear := inputs.linear:
            numbers += [linear.matrix[:, k], linear.low.clip(-1e308), linear.high.clip(max=1e308)]
        labels = list(inputs.categorical[k].labels) if k in inputs.categorical else []
        found[names[k]] = [labels, np.concatenate(numbers).tolist()]
    return found


def _is_same(one: Any, other: Any) -> bool:
    if not one or not other or one[0] != other[0] or len(one[1]) != len(other[1]):
        return False
    return bool(np.allclose(one[1], other[1], 1e-9, 1e-12 * min(np.ptp(one[1][:41]), 1)))


class Journal:
    """`planned` and `records` are by the runs' numbers, from 1."""

    def __init__(self, folder: Path, inputs: Inputs, given: list[Record] | None) -> None:
        self.folder, self.stop, self._reserve = folder, folder / "runs" / ".stop", LEAST_RESERVED
        path, description = folder / "campaign.json", _description(inputs)
        if (head := read_json(path)) is None:
            for name in "runs", "runs.csv", "model.tagi", "report.html":
                if (folder / name).exists():
                    raise FileExistsError(
                        f"{folder / name} is no campaign's own. Choose another folder."
                    )
            head = {"version": VERSION, "inputs": description, "given": given or []}
            write_text(path, json.dumps(head))
        if not isinstance(head, dict) or head.get("version") != VERSION:
            raise ValueError(
                f"{path} is not a campaign that this version of tagi_cy can go on with."
            )
        for name in {**head["inputs"], **description}:
            if not _is_same(head["inputs"].get(name), description.get(name)):
                raise ValueError(
                    f"{folder} holds a campaign in which the input {name!r} is different. Choose "
                    "another folder; the runs so far can seed that campaign."
                )
        if given is not None and given != head["given"]:
            write_text(path, json.dumps(head := head | {"given": given}))
        self.given: list[Record] = head["given"]
        (folder / "runs").mkdir(exist_ok=True)
        self.stop.unlink(missing_ok=True)
        self.planned: dict[int, dict[str, Any]] = {}
        self.records: dict[int, Record] = {}
        for number in sorted(int(p.name) for p in (folder / "runs").iterdir() if p.name.isdigit()):
            if (values := read_json(self.folder_of(number) / INPUTS)) is not None:
                self.planned[number] = {name: values[name] for name in inputs.names or ()}
                if record := read_json(self.folder_of(number) / RESULT):
                    self.records[number] = record
        self._last = max(self.planned, default=0)

    @classmethod
    @contextlib.contextmanager
    def opened(cls, folder: Path, inputs: Inputs, given: list[Record] | None) -> Iterator[Journal]:
        def refuse() -> None:
            raise FileExistsError(f"Another campaign is running in {folder}.")

        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".lock", refuse) as lock:
            _held.add(lock)
            try:
                yield cls(folder, inputs, given)
            finally:
                _held.discard(lock)

    def folder_of(self, number: int) -> Path:
        return self.folder / "runs" / f"{number:06}"

    def plan(self, values: dict[str, Any]) -> int:
        (folder := self.folder_of(number := self._last + 1)).mkdir(exist_ok=True)
        write_text(folder / RESERVED, " " * self._reserve)
        write_text(folder / INPUTS, json.dumps(values))
        self.planned[number], self._last = values, number
        return number

    def finish(self, number: int, record: Record) -> None:
        """The worker has stored it, unless it could not."""
        if not ((folder := self.folder_of(number)) / RESULT).exists():
            store(folder, record)
        self.records[number] = record
        self._reserve = max(self._reserve, 64 * len(record.get("outputs", ())))

    def forget(self, number: int) -> None:
        """A failure, so that the run is made again."""
        (self.folder_of(number) / RESULT).unlink()
        del self.records[number]
