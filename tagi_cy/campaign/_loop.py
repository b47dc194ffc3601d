"""Keeps the workers busy, until the budget is spent or the goal is reached."""

import collections
import concurrent.futures as futures
import contextlib
import functools
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tagi_cy._core.categories import as_label
from tagi_cy._io.files import write_table, write_text
from tagi_cy._runtime.threads import thread_count
from tagi_cy._utils import validation as check
from tagi_cy._utils.design import Design
from tagi_cy._utils.progress import progress_bar
from tagi_cy._utils.types import Array
from tagi_cy.campaign._command import Command, log_tail
from tagi_cy.campaign._journal import RESULT, Journal, Record, read_json
from tagi_cy.campaign._planning import Goal, Planner, Progress, Runs, values_of
from tagi_cy.campaign._processes import GRACE
from tagi_cy.campaign._workers import UNNAMED, Job, LocalWorkers, Simulator, flattened, perform
from tagi_cy.studies import Inputs
from tagi_cy.studies._responses import Limits
from tagi_cy.studies._suggest import MOST_RUNS, checked_goal
from tagi_cy.surrogate import Surrogate
lazy from tagi_cy._report import Story, page

MOST_BUDGET = 10**6
TRIAL = 8  # runs that must all fail for the simulator to count as broken
ATTEMPTS = 3  # at a run whose worker is lost each time
BATCH = 0.04  # of the runs so far, that are planned at once if planning is the slower part


@dataclass(frozen=True, repr=False)
class Campaign:
    """The result of `run`. The runs that the user gave come first, and then the others by number.

    Attributes
    ----------
    model : Surrogate
    x, y : ndarray
        (n, X), and (n, Y) or (n,), with NaN for a failed run.
    failed : ndarray
        (n,) booleans.
    errors : dict
        Why each run failed, by its number, which names its folder.
    history : list
        The `runs`, the goal's `value` and its `error` along the way.
    reached : bool
        Whether it stopped at the accuracy, rather than the budget.
    folder : Path
    """

    model: Surrogate
    x: Any
    y: Array
    failed: np.ndarray
    errors: dict[int, str]
    history: list[Progress]
    reached: bool
    folder: Path

    def __repr__(self) -> str:
        reached = ", and the accuracy is reached" * self.reached
        title = f"{len(self.x):,} runs in {self.folder}; {self.failed.sum():,} failed{reached}."
        return f"{title}\n{self.model}"


class _Loop:
    def __init__(
        self, journal: Journal, planner: Planner, submit: Callable[[Job], Any], workers: int
    ) -> None:
        self.journal, self.planner, self.submit, self.workers = journal, planner, submit, workers
        self.inputs, self.names = planner.inputs, list[str]()
        self.table: list[Record] = []  # in the order of their arrival
        self.active: dict[futures.Future[Record], int] = {}
        self.losses: collections.Counter[int] = collections.Counter()
        self.run_time, self.planning_time, self.trial = 0.0, 1.0, TRIAL
        saved = read_json(journal.folder / "runs" / "history.json") or []
        self.history = [
            Progress(int(n), *row) for goal, n, *row in saved if goal == repr(planner.goal)
        ]
        if not any("outputs" in record for record in journal.records.values()):
            # They failed for a cause that may have been mended since.
            self.trial += len(journal.records)
            for number in list(journal.records):
                journal.forget(number)
        self.table += [dict(record) for record in journal.given]
        self.names = next((list(each["outputs"]) for each in self.table if "outputs" in each), [])
        self.has_own_names = False
        for number, record in journal.records.items():
            self._take(record, number)
        self.backlog = collections.deque(sorted(journal.planned.keys() - journal.records))

    def _adopt(self, names: list[str]) -> None:
        """The simulator's own names for the outputs, which the given runs must have too."""
        self.planner.goal.check([name or "y" for name in names])
        if len(names) == len(self.names) == 1:
            for record in filter(lambda record: "outputs" in record, self.table):
                record["outputs"] = dict(zip(names, record["outputs"].values(), strict=True))
        elif self.names:
            check.require_columns(self.names, [name or "y" for name in names], "The given y")
        if names != self.names:
            self.planner = Planner(self.inputs, self.planner.goal, self.planner.seed)
        self.names, self.has_own_names = names, True

    def _take(self, record: Record, number: int) -> None:
        if outputs := record.get("outputs"):
            if not self.has_own_names:
                self._adopt(list(outputs))
            for name in [name for name in self.names if name not in outputs][:1]:
                record = {"error": f"It gave no {name or 'single number'}, as earlier runs did."}
        seconds = record.get("end", 0) - record.get("start", 0)
        self.run_time += (seconds - self.run_time) / min(len(self.journal.records), 16)
        self.table.append(record | {"inputs": self.journal.planned[number], "run": number})

    def runs(self, records: list[Record]) -> Runs:
        return Runs.of(records, self.inputs.names or (), self.names)

    def _collect(self, timeout: float | None) -> None:
        journal = self.journal
        for future in futures.wait(self.active, timeout, futures.FIRST_COMPLETED).done:
            number = self.active.pop(future)
            try:
                record = future.result()
            except Exception as error:
                if not (record := read_json(journal.folder_of(number) / RESULT)):
                    self._lost(number, error)
                    continue
            journal.finish(number, record)
            self._take(record, number)

    def _lost(self, number: int, error: Exception) -> None:
        """A run that ends its worker again and again, as by using up the memory, has failed."""
        self.losses[number] += 1
        if isinstance(error, OSError) and error.filename:
            raise error
        if self.losses[number] < ATTEMPTS:
            self.backlog.appendleft(number)
        else:
            record = {
                "error": f"Its worker was lost {ATTEMPTS} times. {type(error).__name__}: {error}"
            }
            self.journal.finish(number, record)
            self._take(record, number)

    def _require_some_success(self, is_last: bool) -> None:
        records = self.journal.records
        tried = len(records) >= self.trial or (is_last and records)
        if tried and not any("outputs" in record for record in records.values()):
            folder = self.journal.folder_of(number := min(records))
            raise RuntimeError(
                f"The first {len(records)} runs all failed, and will be made again at the next "
                f"start. In {folder}: {records[number]['error']}\n{log_tail(folder)}"
            )

    def _wanted(self) -> int:
        """Runs to have under way. Spare ones wait in the executor's queue, for the workers that
        come free while the next are planned."""
        if self.planning_time > self.run_time:
            return max(self.workers, min(int(BATCH * len(self.table)), MOST_RUNS // 2))
        spare = round(2 * self.workers * self.planning_time / self.run_time + 0.45)
        return self.workers + min(spare, self.workers - 1)

    def _measure(self, runs: Runs, growth: float) -> Progress | None:
        if self.history and len(runs.x) < max(
            growth * self.history[-1].runs, self.history[-1].runs + 1
        ):
            return None
        self.history.append(self.planner.progress(runs))
        rows = [[repr(self.planner.goal), *map(float, row)] for row in self.history]
        write_text(self.journal.folder / "runs" / "history.json", json.dumps(rows))
        return self.history[-1]

    def _next(self, n: int, accuracy: float | None) -> list[dict[str, Any]] | None:
        """None if the accuracy is reached."""
        planner, journal, start = self.planner, self.journal, time.perf_counter()
        runs = self.runs(self.table)
        if not planner.can_fit(runs):
            seed = planner.seed + len(journal.planned)
            return values_of(self.inputs, self.inputs.sample(n, seed=seed))
        self._measure(runs, 1.3 if planner.goal.threshold is not None and not accuracy else 1.03)
        if accuracy is not None and self.history[-1].error <= accuracy:
            return None
        waiting = [{"inputs": journal.planned[number]} for number in self.active.values()]
        found = planner.next_runs(runs, self.runs(waiting).x, n)
        self.planning_time = max(0.8 * self.planning_time, time.perf_counter() - start)
        return found

    def _first_design(self, size: int) -> collections.deque[dict[str, Any]]:
        """Its points that are not planned yet, each once."""
        if size <= len(self.journal.planned):
            return collections.deque()
        design = values_of(self.inputs, self.inputs.sample(size, seed=self.planner.seed))
        known = [
            *self.journal.planned.values(),
            *(record["inputs"] for record in self.journal.given),
        ]
        seen = {frozenset(values.items()) for values in known}
        fresh = {key: values for values in design if (key := frozenset(values.items())) not in seen}
        return collections.deque(list(fresh.values())[: size - len(self.journal.planned)])

    def drive(
        self, budget: int, first: int, accuracy: float | None, report: Callable[[int], None]
    ) -> bool:
        """Whether the accuracy was reached."""
        journal, queue, reached, is_open = self.journal, self._first_design(first), False, True
        while True:
            left = budget - len(journal.planned)
            wanted = 2 * self.workers if queue and self.has_own_names else self._wanted()
            room = wanted - len(self.active)
            if self.backlog and room > 0:
                self._start(self.backlog.popleft())
            elif queue and left > 0 and room > 0:
                self.backlog.append(journal.plan(queue.popleft()))
            elif is_open and left > 0 and room > 0 and not queue:
                if self.planning_time > self.run_time and journal.records:
                    # Runs that are quicker than the planning are worth a short wait.
                    futures.wait(
                        self.active, min(self.planning_time, 0.5 + 0.05 * len(self.active))
                    )
                    self._collect(0)
                    self._require_some_success(is_last=False)
                room = max(self._wanted() - len(self.active), 1)
                found = self._next(min(room, left, MOST_RUNS), accuracy)
                reached, is_open = found is None, bool(found)
                self.backlog.extend(map(journal.plan, found or ()))
                while self.backlog:
                    self._start(self.backlog.popleft())
                self._collect(0)
            elif self.active:
                self._collect(None)
            else:
                self._require_some_success(is_last=True)
                return reached
            self._require_some_success(is_last=False)
            report(min(len(journal.records), budget))

    def _start(self, number: int) -> None:
        job = Job(self.journal.folder_of(number), self.journal.planned[number], self.journal.stop)
        self.active[self.submit(job)] = number

    def stop(self, cause: BaseException) -> None:
        """Ctrl-C ends the runs that are under way. After an error they are left to finish."""
        running = [future for future in self.active if not (future.cancel() or future.done())]
        try:
            if isinstance(cause, Exception) and futures.wait(running, GRACE).not_done:
                print(
                    f"{cause}\nWaiting for the runs under way; Ctrl-C ends them.", file=sys.stderr
                )
                futures.wait(running)
        finally:
            with contextlib.suppress(OSError):
                self.journal.stop.touch()
            futures.wait(running, 3 * GRACE)

    def ordered(self) -> list[Record]:
        return sorted(self.table, key=lambda record: record.get("run", 0))

    def write_table(self) -> None:
        runs = self.runs(records := self.ordered())
        names = ["run", *(self.inputs.names or ()), *(name or "y" for name in self.names)]
        rows = zip(records, runs.x.tolist(), runs.y.tolist(), strict=True)
        numbers = iter(range(-len(self.journal.given), 0))
        write_table(
            self.journal.folder / "runs.csv",
            names,
            ([record.get("run") or next(numbers), *x, *y] for record, x, y in rows),
        )

    def result(self, reached: bool, wants_report: bool) -> Campaign:
        runs, folder = self.runs(records := self.ordered()), self.journal.folder
        planner = self.planner = Planner(self.inputs, self.planner.goal, self.planner.seed)
        model = planner.learn(runs)
        model.save(folder / "model.tagi")
        self._measure(runs, 1)
        errors = {
            each["run"]: each["error"] for each in records if "error" in each and "run" in each
        }
        if wants_report:
            try:
                story = Story(planner.goal.title, self.history, errors)
                text = page(
                    folder.name,
                    model,
                    planner.known_inputs(),
                    "the campaign's",
                    None,
                    planner.seed,
                    story,
                )
                write_text(folder / "report.html", text)
            except (ImportError, ValueError) as error:
                warnings.warn(f"No report was written. {error}", stacklevel=3)
        has_labels = any(isinstance(cell, str | bool) for cell in runs.x[0])
        x = Design.of(runs.x if has_labels else runs.x.astype(float), self.inputs.names)
        y = runs.y[:, 0] if self.names == [UNNAMED] else runs.y
        return Campaign(model, x, y, runs.failed, errors, self.history, reached, folder)


def _submitted(
    executor: futures.Executor, simulator: Simulator, job: Job
) -> futures.Future[Record]:
    return executor.submit(perform, simulator, job)


def _given(runs: tuple[Any, Any], inputs: Inputs) -> list[Record]:
    x, y = runs
    x = np.asarray(check.by_name(x, "The given x", inputs.names), object)
    names = check.column_names(y)
    if isinstance(y, Mapping):
        names, y = tuple(y), np.column_stack(list(y.values()))
    y = check.as_doubles(y, "The given y")
    if x.shape != (len(y), len(inputs)):
        raise ValueError(f"The given x must have the shape {len(y), len(inputs)}, not {x.shape}.")
    numbers = x.copy()
    for k in inputs.categorical:
        numbers[:, k] = [np.nan if as_label(cell) is None else 0 for cell in x[:, k]]
    check.require_finite(check.as_doubles(numbers, "The given x"), "The given x", inputs.names)
    records: list[Record] = []
    for values, row in zip(values_of(inputs, x), y, strict=True):
        outputs = dict(zip(names, np.ravel(row), strict=True)) if names else row
        record = (
            {"outputs": flattened(outputs)}
            if np.isfinite(row).all()
            else {"error": "It was given as failed."}
        )
        records.append(record | {"inputs": values})
    return records


def run(
    simulator: Simulator,
    inputs: Inputs,
    budget: int,
    goal: Any = None,
    folder: str | os.PathLike[str] = "study",
    executor: futures.Executor | None = None,
    *,
    threshold: float | None = None,
    output: int | str | None = None,
    constraints: Limits = None,
    accuracy: float | None = None,
    workers: int | None = None,
    first: int | None = None,
    runs: tuple[Any, Any] | None = None,
    report: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Campaign:
    """Run a first design, and then fit, suggest and run up to a budget or an accuracy.

    Every run is on disk as soon as it ends, and the same call goes on from wherever it stopped.

    Parameters
    ----------
    simulator : function or Command
        It takes one run's inputs as a dict, returns a number, a curve or a dict of those, and
        raises if it fails.
    inputs : Inputs
        Without names, they are x0, x1 and so on.
    budget : int
        The most runs, failed ones too. A later call may raise it.
    goal, threshold, output, constraints
        As in `suggest`.
    folder : path
        For the runs, and for ``runs.csv``, ``model.tagi`` and ``report.html``.
    executor : concurrent.futures.Executor, optional
        Its workers must see the folder. By default they are local processes.
    accuracy : float, optional
        At which to stop early. It bounds the cross-validated RMSE over the std; or the half-width
        of the probability's interval over that probability; or what the latest 2 X + 10 runs have
        gained on an optimum or a front, over the outputs' spread.
    workers : int, optional
        The runs at a time. By default the executor's own count, or else the cores, up to an eighth
        of the budget.
    first : int, optional
        The size of the first design, with any given runs.
    runs : (x, y), optional
        Runs that you already have. They do not count against the budget.
    report : bool
        Whether to write it.
    seed : int
    progress : bool
        Whether a long campaign shows a bar.

    Returns
    -------
    Campaign

    Examples
    --------
    >>> def simulator(run):
    ...     return {"sag": run["load"] ** 2}
    >>> inputs = tg.Inputs({"load": stats.uniform(1, 1)})
    >>> campaign = tg.run(simulator, inputs, budget=8, folder="study", report=False)
    >>> campaign.model.predict([1.5]).mean.round(2).ravel()
    array([2.25])
    """
    if not callable(simulator) or not isinstance(inputs, Inputs):
        raise TypeError("run takes a function or a Command, and then a tagi_cy.Inputs.")
    inputs = inputs._with(names=inputs.names or tuple(f"x{k}" for k in range(len(inputs))))
    aim = Goal(checked_goal(goal, threshold), threshold, output, constraints)
    budget = check.whole_number(budget, "budget", least=1 if runs else 2, most=MOST_BUDGET)
    accuracy = accuracy if accuracy is None else check.real_number(accuracy, "accuracy")
    if workers is None:
        own = getattr(executor, "num_workers", None) or getattr(executor, "_max_workers", None)
        workers = own or min(thread_count(None), math.ceil(budget / 8))
    workers = check.whole_number(workers, "workers", most=MOST_RUNS // 2)
    if isinstance(simulator, Command):
        simulator.check(values_of(inputs, inputs.sample(1))[0])
    with contextlib.ExitStack() as stack:
        given = runs and _given(runs, inputs)
        journal = stack.enter_context(Journal.opened(Path(folder).absolute(), inputs, given))
        size = aim.first_size(len(inputs), budget + len(journal.given)) if first is None else first
        size = check.whole_number(size, "first", least=0) - len(journal.given)
        submit: Callable[[Job], Any]
        if executor is None:
            submit = (local := LocalWorkers(simulator, workers)).submit
            stack.callback(lambda: local.pool.shutdown(cancel_futures=True))
        else:
            submit = functools.partial(_submitted, executor, simulator)
        loop = _Loop(journal, Planner(inputs, aim, seed), submit, workers)
        try:
            with progress_bar(budget, "runs", progress, "Campaign") as show:
                reached = loop.drive(budget, min(size, budget), accuracy, show)
        except BaseException as cause:
            loop.stop(cause)
            with contextlib.suppress(OSError):
                loop.write_table()
            raise
        loop.write_table()
        return loop.result(reached, report)
