"""Coverage beyond the runs: each design fills only a part of a simulator's domain."""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
from harness import Session, dense, print_header, print_row
from peers.kriging import kriging
from scipy.stats import qmc
from solvers import HELD_OUT, Solver

import tagi_cy as tg
from tagi_cy._core.lack_of_fit import LackOfFit

EDGES = 1e-9, 0.1, 0.25, 0.5, 1, np.inf  # of the distance, in ranges of the runs
LEAST_POINTS = 16  # that give a coverage
Runs = tuple[np.ndarray, np.ndarray]


def designs(solver: Solver, seed: int) -> list[tuple[Runs, Runs]]:
    """Runs and test points. Three designs have a third of one input's range, at either end, and
    three have 55% of every input's."""
    width, rng, found = len(solver.low), np.random.default_rng(seed), []
    for index, n in enumerate([5 * width, 10 * width, 150] * 2):
        low, size = np.zeros(width), np.ones(width)
        if index < 3:
            k = rng.integers(width)
            low[k], size[k] = 2 / 3 * rng.integers(2), 1 / 3
        else:
            low, size = rng.uniform(0, 0.45, width), 0.55 * size
        unit = low + size * qmc.LatinHypercube(width, seed=index).random(n)
        found.append((solver.runs(unit), solver.runs(rng.random((1500, width)))))
    return found


def coverages(runs: Runs, test: Runs) -> list[list[float]]:
    """Ours, ours without the widening, and Kriging's."""
    x, model = test[0], tg.Surrogate().fit(*runs, progress=False)
    intervals = [model.predict(x).interval()]
    model._result = replace(model._fitted, extent=None)
    mean, std = kriging(*runs)(x)
    intervals += [model.predict(x).interval(), (mean - 1.96 * std, mean + 1.96 * std)]
    return by_distance(intervals, runs, test)


def network_coverages(runs: Runs, test: Runs) -> list[list[float]]:
    """On the standardised runs: a `Network`'s, the same without growth, and a variational one's."""
    (x, y), (points, truth) = (
        [(a - own.mean(axis=0)) / own.std(axis=0) for a, own in zip(pair, runs, strict=True)]
        for pair in (runs, test)
    )
    first = tg.VariationalLinear(width := x.shape[1], 50, mean_activation=tg.ReLU())
    net = dense((width, 50, 1), calibrate=True).fit(x, y, epochs=200)
    intervals = [net.predict(points).interval()]
    net._calibration = LackOfFit(net._calibration.scales * [[1], [1], [0]], net._calibration.box)
    other = tg.VariationalNetwork([first, tg.VariationalLinear(50, 1)]).fit(x, y, epochs=200)
    intervals += [each.predict(points).interval() for each in (net, other)]
    return by_distance(intervals, (x, y), (points, truth))


def by_distance(intervals: list, runs: Runs, test: Runs) -> list[list[float]]:
    (x, y), low, high = test, runs[0].min(axis=0), runs[0].max(axis=0)
    distance = np.linalg.norm((x - x.clip(low, high)) / (high - low), axis=1)
    bands = [(near <= distance) & (distance < far) for near, far in pairwise(EDGES)]
    covered = [(below <= y) & (y <= above) for below, above in intervals]
    return [
        [each[band].mean() if band.sum() >= LEAST_POINTS else np.nan for band in bands]
        for each in covered
    ]


def table(session: Session, measure: Callable, *names: str) -> None:
    rows = [
        session.row(f"beyond-{names[0]}-{solver.name}-{index}", functools.partial(measure, *design))
        for seed, solver in enumerate(HELD_OUT[: 1 if session.quick else None])
        for index, design in enumerate(designs(solver, seed)[: 1 if session.quick else None])
    ]
    print_header("Beyond the runs: mean coverage (worst)", "distance", *names)
    for (near, far), band in zip(pairwise(EDGES), np.transpose(rows), strict=True):
        cells = (f"{np.nanmean(each):.0%} ({np.nanmin(each):.0%})" for each in band)
        print_row(f"{near:.2g} to {far:.2g}".replace("1e-09", "0"), *cells)


def main(session: Session) -> None:
    table(session, coverages, "Surrogate", "without the widening", "Kriging")
    table(session, network_coverages, "Network", "without the growth", "VariationalNetwork")
