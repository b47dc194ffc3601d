"""The commands that make a design and drive a simulator."""

import contextlib
import functools
import runpy
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tagi_cy as tg
from tagi_cy._utils import validation as check
from tagi_cy._utils.extras import import_extra
from tagi_cy.campaign._planning import values_of
from tagi_cy.cli.distributions import LISTS, inputs_in, read_toml
from tagi_cy.cli.labels import is_label
from tagi_cy.cli.numbers import read_cells
from tagi_cy.cli.output import say, write_csv, write_json
from tagi_cy.cli.tables import find, read_table

SETTINGS = "budget", "goal", "threshold", "output", "accuracy", "first", "report", "seed"
PARTS = "inputs", *LISTS, "limits", "folder", "runs", "simulator", "workers"
COMMAND = "templates", "outputs", "timeout", "files", "dakota"


def design(options: Namespace) -> None:
    """Print a space-filling design for an inputs file."""
    document = read_toml(options.inputs)
    _require_keys(document, (*SETTINGS, *PARTS), options.inputs)
    inputs = inputs_in(document, options.inputs)
    n = check.whole_number(options.n, "-n", most=10**7 // len(inputs))
    rows = values_of(inputs, inputs.sample(n, options.method, seed=options.seed))
    if options.format == "json":
        write_json(rows)
    else:
        write_csv(inputs.names or (), (list(row.values()) for row in rows))


def _require_keys(table: Any, known: tuple[str, ...], where: object) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table of {', '.join(known)}.")
    for name in table.keys() - set(known):
        raise ValueError(f"{where} has {name!r}, which is none of {', '.join(known)}.")


class _Script(NamedTuple):
    """A function in a file, which each worker loads for itself."""

    path: Path
    name: str

    @functools.cache  # noqa: B019
    def function(self) -> Any:
        sys.path.insert(0, str(self.path.parent))
        try:
            return runpy.run_path(str(self.path))[self.name]
        except KeyError:
            raise ValueError(f"{self.path} defines no {self.name}.") from None

    def __call__(self, values: dict[str, Any]) -> Any:
        return self.function()(values)


def _simulator(table: Any, path: Path) -> Any:
    _require_keys(table, ("command", "function", *COMMAND), f"{path}: [simulator]")
    if set(table) == {"function"} and ":" in str(table["function"]):
        file, _, name = table["function"].rpartition(":")
        (script := _Script(path.parent.absolute() / file, name)).function()
        return script
    if "function" in table or not {"command", "outputs"} <= set(table):
        raise ValueError(
            f'{path}: [simulator] has either function = "file.py:name", or command and outputs.'
        )
    options = {name: table[name] for name in COMMAND if name in table}
    return tg.Command(table["command"], directory=path.parent, **options)


class _Slurm(ThreadPoolExecutor):
    """A job for each run, through submitit, and a thread that waits for it."""

    def __init__(self, count: int, folder: Path, options: dict[str, Any]) -> None:
        super().__init__(count)
        self.jobs = set[Any]()
        self.slurm = import_extra("submitit", "slurm").SlurmExecutor(folder / "slurm")
        self.slurm.update_parameters(**options)

    def submit(self, function: Any, /, *arguments: Any, **_: Any) -> Any:
        def await_job() -> Any:
            self.jobs.add(job := self.slurm.submit(function, *arguments))
            try:
                return job.result()
            finally:
                self.jobs.discard(job)

        return super().submit(await_job)

    def __exit__(self, *_: object) -> Any:
        for job in list(self.jobs):
            job.cancel(check=False)
        self.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _workers(table: Any, folder: Path, path: Path) -> Iterator[tuple[Executor | None, int | None]]:
    _require_keys(table, ("kind", "count", "address", "options"), f"{path}: [workers]")
    kind, count, options = table.get("kind", "local"), table.get("count"), table.get("options", {})
    check.one_of(kind, "The workers' kind", ("local", "mpi", "dask", "slurm"))
    count = count if count is None else check.whole_number(count, "The workers' count")
    if ("address" in table and kind != "dask") or (options and kind == "local"):
        raise ValueError(f"{path}: {kind} workers take no address, and local ones no options.")
    if kind == "local":
        yield None, count
    elif kind == "mpi":
        with import_extra("mpi4py.futures", "mpi").MPIPoolExecutor(count, **options) as pool:
            yield pool, pool.num_workers
    elif kind == "dask":
        if "address" not in table:
            options = {
                "n_workers": count,
                "threads_per_worker": 1,
                "dashboard_address": None,
            } | options
        with import_extra("distributed", "dask").Client(table.get("address"), **options) as client:
            yield client.get_executor(pure=False), count or sum(client.nthreads().values()) or 1
    elif count is None or "time" not in options:
        raise ValueError(f"{path}: Slurm's workers need a count, and options.time in minutes.")
    else:
        with _Slurm(count, folder, options) as pool:
            yield pool, count


def _given(options: Namespace, path: Path, inputs: tg.Inputs) -> tuple[Any, Any]:
    """Every other column of numbers is an output."""
    table = read_table(path, inputs.names or (), options.sheet, options.encoding)
    columns = [find(name, table.names, path) for name in inputs.names or ()]
    others = [k for k in range(len(table.names)) if k not in columns and not is_label(table, k)]
    if not others:
        raise ValueError(f"{path} has no column of outputs.")
    labels = {columns[k]: c.labels for k, c in inputs.categorical.items()}
    words = {k: own for k, own in labels.items() if any(type(a) in (str, bool) for a in own)}
    advice = None if options.skip_failed else " Pass --skip-failed to take it as a failed run."
    x, y = np.hsplit(
        read_cells(table, columns + others, words, options.decimal, advice), [len(columns)]
    )
    known = [all(cell is not None and cell == cell for cell in row) for row in x.tolist()]
    x, y = x[known], y[known].astype(float)
    for note in (*table.notes, f"{path} gives {np.isfinite(y).all(axis=1).sum():,} complete runs."):
        say(note)
    return x, dict(zip((table.names[k] for k in others), y.T, strict=True))


def run(options: Namespace) -> None:
    """Drive a simulator as a study file says, or go on where it stopped."""
    document = read_toml(path := options.study)
    _require_keys(document, (*SETTINGS, *PARTS), path)
    for name in {"budget", "simulator"} - set(document):
        raise ValueError(f"{path} lacks {name}.")
    inputs, simulator = inputs_in(document, path), _simulator(document["simulator"], path)
    settings = {name: document[name] for name in SETTINGS if name in document}
    _require_keys(limits := document.get("limits", {}), tuple(limits), f"{path}: [limits]")
    for name, ends in limits.items():
        _require_keys(ends, ("low", "high"), f"{path}: the limit of {name}")
    settings["constraints"] = {name: (a.get("low"), a.get("high")) for name, a in limits.items()}
    if "runs" in document:
        settings["runs"] = _given(options, path.parent / document["runs"], inputs)
    folder = path.parent / document.get("folder", path.stem)
    # A scheduler's request to end is like Ctrl-C.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _workers(document.get("workers", {}), folder, path) as (executor, count):
            print(
                tg.run(
                    simulator, inputs, folder=folder, executor=executor, workers=count, **settings
                )
            )
    finally:
        signal.signal(signal.SIGTERM, before)
    say(f"Wrote the runs and the model to {folder}.")
