"""Surrogate's test error on simulators, beside Kriging and sparse chaos, with default settings."""

import functools
import statistics
from collections.abc import Callable

import numpy as np
from harness import Session, print_header, print_row
from peers.surrogates import Predictor, sklearn_kriging, smt_kriging, sparse_chaos
from simulators import HELD_OUT, TUNED, Problem

import tagi_cy as tg

FLOOR = 1e-4
PEERS = sklearn_kriging, smt_kriging, sparse_chaos


def surrogate(x: np.ndarray, y: np.ndarray) -> Predictor:
    model = tg.Surrogate().fit(x, y, progress=False)
    return lambda points: ((p := model.predict(points)).mean, p.std)


def score(fit: Callable[..., Predictor], problem: Problem, design: int) -> tuple[float, float]:
    """Test RMSE over the output's std, and the coverage of the 95% interval."""
    x, y, x_test, y_test = problem.data(design)
    known = [problem.function().prob_input.marginals] if fit is sparse_chaos else []
    mean, std = fit(x, y, *known)(x_test)
    error = mean - y_test
    return np.sqrt(np.mean(error**2)) / y_test.std(), np.mean(abs(error) <= 1.96 * std)


def scores(session: Session, fit: Callable[..., Predictor], problem: Problem) -> np.ndarray:
    """The medians over the designs."""
    rows = [
        session.row(
            f"{fit.__name__}-{problem}-{design}",
            functools.partial(score, fit, problem, design),
            peer_accuracy=fit in PEERS,
        )
        for design in range(1 if session.quick else 3)
    ]
    return np.median(rows, axis=0)


def main(session: Session) -> None:
    print_header(
        "Simulators: test RMSE over the output's std",
        *("function, runs", "ours", "95% covers", "scikit-learn", "SMT", "chaos", "x Kriging"),
    )
    groups = {"tuned on": TUNED, "held out": HELD_OUT}
    for title, problems in (
        {"quick": [TUNED[0], HELD_OUT[0]]} if session.quick else groups
    ).items():
        gains = []
        for problem in problems:
            ours, covered = scores(session, surrogate, problem)
            peers = [scores(session, fit, problem)[0] for fit in PEERS]
            gains.append(max(min(peers[:2]), FLOOR) / max(ours, FLOOR))
            errors = [f"{error:.2g}" for error in (ours, *peers)]
            name = f"{problem.name}, {problem.runs}"
            print_row(name, errors[0], f"{covered:.0%}", *errors[1:], gains[-1])
        print_row(f"**geometric mean, {title}**", *[""] * 5, statistics.geometric_mean(gains))
