"""Surrogate beside well-set Kriging, on numerical simulators and on public tables of runs."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
from designs import STRUCTURED
from harness import Session, print_header, print_row
from peers.kriging import kriging
from solvers import HELD_OUT, TUNED, Solver

import tagi_cy as tg

Runs = tuple[np.ndarray, np.ndarray]
BUDGETS = {"5 runs an input": (5, 0), "10 runs an input": (10, 0), "200 runs": (0, 200)}
MOST_OUTPUTS = 8  # of a table, evenly spaced


def fit(x: np.ndarray, y: np.ndarray) -> tg.Surrogate:
    return tg.Surrogate().fit(x, y, progress=False)


def refit_errors(x: np.ndarray, y: np.ndarray, predict: Callable, n_folds: int) -> np.ndarray:
    """Of real refits. Copies of a run share a fold."""
    group = np.unique(x, axis=0, return_inverse=True)[1].ravel()
    fold, errors = np.random.default_rng(0).permutation(len(x))[group] % n_folds, np.empty(y.shape)
    for k in np.unique(fold):
        errors[fold == k] = predict(x[fold != k], y[fold != k], x[fold == k]) - y[fold == k]
    return errors


def our_mean(x: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray:
    return fit(x, y).predict_mean(points)


def kriging_mean(x: np.ndarray, y: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.transpose([kriging(x, column)(points)[0] for column in y.T])


@functools.cache
def test_runs(name: str) -> Runs:
    return next(solver for solver in TUNED + HELD_OUT if solver.name == name).test_runs()


def score_ours(runs: Runs, name: str, refits: bool) -> list[float]:
    """The test RMSE, coverage and log-likelihood, and how the claims compare with real refits."""
    model, claims = fit(*runs), [np.nan, np.nan]
    result, claimed = model.validate(*test_runs(name)), model.cross_validation
    if refits:
        mse = np.mean(refit_errors(*runs, our_mean, 10) ** 2)
        claims = [claimed.rmse / mse**0.5, claimed.q2 - (1 - mse / runs[1].var())]
    return [result.rmse, result.coverage, result.log_likelihood, *claims]


def score_kriging(runs: Runs, name: str) -> list[float]:
    x, y = test_runs(name)
    mean, std = kriging(*runs)(x)
    scores = (y - mean) / std
    likelihood = -np.mean(scores**2 / 2 + np.log(std * (2 * np.pi) ** 0.5))
    return [np.mean((y - mean) ** 2) ** 0.5, np.mean(abs(scores) < 1.96), likelihood]


def compare(session: Session, solver: Solver, key: str, runs: Runs, refits: bool) -> list[float]:
    key = f"{solver.name}-{key}"
    ours = session.row(f"ours-{key}", lambda: score_ours(runs, solver.name, refits))
    peer = session.row(f"kriging-{key}", lambda: score_kriging(runs, solver.name), True)
    return [peer[0] / ours[0], ours[1], peer[1], ours[2] - peer[2], *ours[3:]]


def print_summary(name: str, rows: list[list[float]]) -> None:
    gain, covers, peer_covers, likelihood, claimed, excess = np.transpose(rows)
    checked, claims = ~np.isnan(claimed), ["", ""]
    if checked.any():
        claims = [f"{np.median(claimed[checked]):.2f}", f"{np.mean(excess[checked] > 0.1):.0%}"]
    print_row(
        *(name, str(len(rows)), statistics.geometric_mean(gain), f"{np.mean(gain < 1 / 1.5):.1%}"),
        *(f"{covers.mean():.1%}", f"{np.mean(covers >= 0.85):.0%}", f"{covers.min():.0%}"),
        *(f"{peer_covers.mean():.0%}", f"{np.median(likelihood):+.2f}", *claims),
    )


def simulators(session: Session, title: str, solvers: list[Solver]) -> None:
    print_header(
        f"Simulators, {title}",
        *("design", "designs", "x Kriging", "1.5x worse", "95% covers", "at least 85%", "worst"),
        *("Kriging covers", "log-likelihood gain", "claimed RMSE over refits'", "Q² 0.1 too high"),
    )
    hypercubes, structured = [], []
    for name, (per_input, fixed) in BUDGETS.items():
        rows = []
        for solver in solvers:
            n = per_input * len(solver.low) + fixed
            for seed in range(1 if session.quick else 3 if fixed else 8):
                runs, refits = solver.latin_hypercube(n, seed), seed < (1 if fixed else 3)
                refits = refits and not session.quick
                rows.append(compare(session, solver, f"{n}-{seed}", runs, refits))
        print_summary(name, rows)
        hypercubes += rows
    print_summary("**all Latin hypercubes**", hypercubes)
    for design in STRUCTURED[: 1 if session.quick else None]:
        rows = []
        for index, solver in enumerate(solvers):
            runs = solver.runs(design(len(solver.low), np.random.default_rng(index)))
            rows.append(compare(session, solver, design.__name__, runs, refits=False))
        print_summary(design.__name__.replace("_", " "), rows)
        structured += rows
    print_summary("**all structured**", structured)


def table_errors(path: Path, predict: Callable) -> list[float]:
    data = np.load(path)
    x, y = data["x"].astype(float), data["y"].astype(float)
    y = y[:, :: -(-y.shape[1] // MOST_OUTPUTS)]
    n_folds = 5 if len(x) < 500 else 2
    return np.sqrt(
        np.mean(refit_errors(x, y, predict, n_folds) ** 2, axis=0) / y.var(axis=0)
    ).tolist()


def tables(session: Session, folder: Path) -> None:
    print_header("Tables of runs", "table", "outputs", "RMSE over std", "Kriging", "x Kriging")
    gains = []
    for path in sorted(folder.glob("*.npz")):
        ours, peer = (
            np.array(
                session.row(
                    f"{f.__name__}-{path.stem}",
                    functools.partial(table_errors, path, f),
                    f is kriging_mean,
                )
            )
            for f in (our_mean, kriging_mean)
        )
        gains += (own := np.maximum(peer, 1e-4) / np.maximum(ours, 1e-4)).tolist()
        print_row(path.stem, str(len(ours)), *map(statistics.geometric_mean, (ours, peer, own)))
    print_row("**all outputs**", str(len(gains)), "", "", statistics.geometric_mean(gains))


def main(session: Session) -> None:
    if session.quick:
        simulators(session, "one of those not tuned on", HELD_OUT[3:4])
        return
    simulators(session, "tuned on", TUNED)
    simulators(session, "held out", HELD_OUT)
    if session.runs is None:
        print("\nThe tables need --runs.")
    else:
        tables(session, session.runs)
