"""Campaigns: what they gain on one Latin hypercube, their own time, and how busy workers are."""

import functools
import json
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import solvers
from harness import Session, print_header, print_row
from scipy import stats

import tagi_cy as tg

SEEDS = range(2)
RUNS_AN_INPUT = 15
SQUARE = tg.Inputs([stats.uniform()] * 2)


def campaign(*arguments: object, **options: object) -> tuple[tg.Campaign, np.ndarray]:
    """And each run's start and end."""
    with tempfile.TemporaryDirectory() as folder:
        result = tg.run(*arguments, folder=folder, report=False, **options)
        records = (json.loads(path.read_text()) for path in Path(folder).glob("runs/*/result.json"))
        return result, np.array([[record["start"], record["end"]] for record in records])


def gain(solver: solvers.Solver, seed: int) -> float:
    """A Latin hypercube's test RMSE over that of a campaign with four workers."""
    marginals = map(stats.uniform, solver.low, solver.high - solver.low, strict=True)
    inputs, (x, y) = tg.Inputs(list(marginals)), solver.test_runs()
    budget = RUNS_AN_INPUT * len(inputs)

    def simulator(values: dict) -> float:
        return solver.solve(*np.array([*values.values()])[:, None])[0]

    models = (
        tg.Surrogate().fit(*solver.latin_hypercube(budget, seed)),
        campaign(simulator, inputs, budget, workers=4, seed=seed)[0].model,
    )
    return np.divide(*(np.linalg.norm(model.predict_mean(x) - y) for model in models))


def wave(values: dict) -> float:
    return np.sin(5 * values["x0"]) * values["x1"]


def own_time(budget: int) -> list[float]:
    """Seconds a run of a design, until the last run ends."""
    _, times = campaign(wave, SQUARE, budget, first=budget, workers=2)
    return [np.ptp(times) / budget]


def busy_share() -> float:
    """Of eight workers, from the first run's start to the last one's end."""

    def slow(values: dict) -> float:
        time.sleep(5 + 10 * (1e6 * values["x0"] % 1))
        return wave(values)

    times = campaign(slow, SQUARE, 96, workers=8)[1]
    return np.diff(times).sum() / (8 * np.ptp(times))


def main(session: Session) -> None:
    if session.quick:
        return
    warnings.simplefilter("ignore", tg.ReliabilityWarning)
    print_header("A hypercube's error over a campaign's", "simulator", "geometric mean", "least")
    gains = []
    for solver in solvers.HELD_OUT:
        row = [
            session.row(f"campaign-{solver.name}-{seed}", functools.partial(gain, solver, seed))
            for seed in SEEDS
        ]
        gains += row
        print_row(solver.name, stats.gmean(row), min(row))
    print_row("all", stats.gmean(gains), min(gains))
    (seconds,) = session.row("campaign-own-time", functools.partial(own_time, 10_000))
    print(f"\nA run of 10,000 takes {1000 * seconds:.1f} ms of our own.")
    print(f"Eight workers are {session.row('campaign-busy', busy_share):.1%} busy.")
