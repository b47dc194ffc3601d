"""Surrogate's time to fit, predict and update beside Kriging and BoTorch, and on large data."""

import copy
import functools
import itertools

import numpy as np
from harness import (
    Session,
    at_each_thread_count,
    median_time,
    print_header,
    print_row,
    smooth_data,
    timed,
)
from scipy.stats import qmc
from simulators import Problem
from solvers import HELD_OUT, Solver

import tagi_cy as tg

PROBLEMS = [
    Problem("Ishigami", 200),
    Problem("Borehole", 200),
    Problem("WingWeight", 200),
    Problem("Piston", 1000),
    Problem("Borehole", 1000),
]
# Rows, inputs and outputs: each large size beside a tenth of it.
SIZES = [(100_000, 8, 1), (1_000_000, 8, 1), (5000, 100, 1), (5000, 1000, 1)]
SIZES += [(200, 4, 1000), (200, 4, 10_000)]


def time_ours(problem: Problem, seconds: float) -> tuple[float, float]:
    x, y, x_test, _ = problem.data(0)
    model = tg.Surrogate()
    fit = median_time(lambda: model.fit(x, y, progress=False), seconds / 2)
    return fit, median_time(lambda: model.predict(x_test).std, seconds / 4) / len(x_test)


def time_kriging(problem: Problem, seconds: float) -> tuple[float, float]:
    from peers.kriging import kriging

    x, y, x_test, _ = problem.data(0)
    predict, elapsed = timed(lambda: kriging(x, y))
    return elapsed, median_time(lambda: predict(x_test), seconds / 4) / len(x_test)


def time_botorch(problem: Problem, seconds: float) -> float:
    from peers.kriging import botorch_process

    x, y, *_ = problem.data(0)
    botorch_process(x[:20], y[:20])
    return timed(lambda: botorch_process(x, y))[1]


def time_all(problem: Problem, seconds: float) -> list:
    timers = time_ours, time_kriging, time_botorch
    return [at_each_thread_count(timer, problem, seconds) for timer in timers]


def compare_update(solver: Solver, n: int, beyond: bool) -> list[float]:
    """A refit's time over an update's with 5% more runs, and the update's RMSE over the refit's.
    The new runs lie among the old ones, or beyond them along one input."""
    more, d = n // 20, len(solver.low)
    unit = qmc.LatinHypercube(d, seed=1).random(n + more)
    if beyond:
        unit[:, 0] = np.append(0.7 * unit[:n, 0], 0.7 + 0.3 * unit[n:, 0])
    (x, y), test = solver.runs(unit), solver.test_runs()
    old = tg.Surrogate().fit(x[:n], y[:n], progress=False)
    updated, quick = timed(functools.partial(copy.deepcopy(old).update, x[n:], y[n:]))
    refitted, slow = timed(functools.partial(old.fit, x, y, progress=False))
    return [slow / quick, updated.validate(*test).rmse / refitted.validate(*test).rmse]


def updates(session: Session) -> None:
    print_header(
        "5% more runs", "runs", "where", "x faster than a refit", "RMSE over a refit's", "worst"
    )
    for n, beyond in itertools.product((60, 200), (False, True)):
        rows = [
            session.row(
                f"update-{s.name}-{n}-{beyond}", functools.partial(compare_update, s, n, beyond)
            )
            for s in HELD_OUT[: 1 if session.quick else None]
        ]
        where = "beyond the old ones" if beyond else "among them"
        print_row(str(n), where, *np.median(rows, axis=0), max(row[1] for row in rows))


def time_large(n: int, n_inputs: int, n_outputs: int) -> list[float]:
    x, y = smooth_data(n + 1000, n_inputs, n_outputs)
    model, elapsed = timed(lambda: tg.Surrogate("last_layer").fit(x[:n], y[:n], progress=False))
    result = model.validate(x[n:], y[n:])
    return [elapsed, np.mean(result.q2), np.mean(result.coverage)]


def main(session: Session) -> None:
    print_header(
        "Surrogate beside Kriging and BoTorch",
        *("function, runs", "fit, s", "Kriging", "BoTorch", "x the faster"),
        *("predict, µs", "Kriging", "x Kriging"),
    )
    for problem in PROBLEMS[: 2 if session.quick else None]:
        key, measure = f"speed-{problem}", functools.partial(time_all, problem, session.seconds)
        ours, kriging, botorch = session.row(key, measure)
        (fit, predict), (peer_fit, peer_predict) = ours[-1], np.min(kriging, axis=0)
        fits = fit, peer_fit, min(botorch), min(peer_fit, *botorch) / fit
        predictions = 1e6 * predict, 1e6 * peer_predict, peer_predict / predict
        print_row(f"{problem.name}, {problem.runs}", *fits, *predictions)

    updates(session)

    print_header(
        "The last-layer posterior", "rows", "inputs", "outputs", "fit, s", "Q²", "95% covers"
    )
    for size in SIZES[2:3] if session.quick else SIZES:
        key = "large-" + "-".join(map(str, size))
        elapsed, q2, coverage = session.row(key, functools.partial(time_large, *size))
        print_row(*(f"{count:,}" for count in size), elapsed, q2, f"{coverage:.1%}")
