"""Surrogate's time to fit, predict and update beside Kriging and BoTorch, and on large data."""

import copy
import functools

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
from simulators import Problem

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


def compare_update(problem: Problem, designs: int) -> list[float]:
    """Medians of a refit's time over an update's, and of the update's RMSE over the refit's."""
    ratios = []
    for design in range(designs):
        x, y, *test = problem._replace(runs=problem.runs + 10).data(design)
        old = tg.Surrogate().fit(x[:-10], y[:-10], progress=False)
        updated, quick = timed(functools.partial(copy.deepcopy(old).update, x[-10:], y[-10:]))
        refitted, slow = timed(functools.partial(old.fit, x, y, progress=False))
        ratios.append([slow / quick, updated.validate(*test).rmse / refitted.validate(*test).rmse])
    return np.median(ratios, axis=0).tolist()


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

    print_header("Ten more runs", "function, runs", "x faster than a refit", "RMSE over a refit's")
    for problem in PROBLEMS[: 1 if session.quick else 3]:
        measure = functools.partial(compare_update, problem, 1 if session.quick else 5)
        print_row(f"{problem.name}, {problem.runs}", *session.row(f"update-{problem}", measure))

    print_header(
        "The last-layer posterior", "rows", "inputs", "outputs", "fit, s", "Q²", "95% covers"
    )
    for size in SIZES[2:3] if session.quick else SIZES:
        key = "large-" + "-".join(map(str, size))
        elapsed, q2, coverage = session.row(key, functools.partial(time_large, *size))
        print_row(*(f"{count:,}" for count in size), elapsed, q2, f"{coverage:.1%}")
