"""Fields, categories, fidelities and gradients, beside well-set Kriging and SMT."""

import functools
import pickle
import statistics
from collections.abc import Callable

import field_solvers
import numpy as np
import pandas as pd
import solvers
from harness import Session, print_header, print_row, timed
from peers import smt_models
from peers.kriging import kriging
from scipy.stats import qmc
from solvers import Array, Solver

import tagi_cy as tg

N_TEST, MOST_COMPONENTS = 400, 20
# Those with a derivative everywhere.
SMOOTH = {
    "tuned on": [solvers.duffing, solvers.fin, solvers.cantilever, solvers.aquifer],
    "held out": [solvers.tunnelling, solvers.plume, solvers.triode, solvers.fermenter],
}


def design(solver: Solver, n: int, seed: int) -> Array:
    return qmc.LatinHypercube(len(solver.low), seed=seed).random(n)


def ours(*data: object, **more: object) -> tuple[tg.Surrogate, float]:
    return timed(lambda: tg.Surrogate().fit(*data, **more, progress=False))


def error(mean: Array, truth: Array) -> float:
    return float(np.sqrt(np.mean((mean - truth) ** 2) / truth.var(axis=0).mean()))


def covered(ends: tuple[Array, Array], truth: Array) -> float:
    return float(np.mean((ends[0] <= truth) & (truth <= ends[1])))


def best_of(fits: list[Callable], points: Array, truth: Array) -> tuple[float, float]:
    """The least test error among a peer's settings, and the time of that one fit."""
    return min((error(mean(points), truth), seconds) for mean, seconds in map(timed, fits))


def components_and_kriging(x: Array, y: Array, points: Array) -> Array:
    _, sizes, axes = np.linalg.svd(centred := y - y.mean(axis=0), full_matrices=False)
    needed = np.searchsorted(np.cumsum(sizes**2) / np.sum(sizes**2), 0.99999) + 1
    axes = axes[: min(needed, MOST_COMPONENTS)]
    scores = [kriging(x, column)(points)[0] for column in axes @ centred.T]
    return np.transpose(scores) @ axes + y.mean(axis=0)


def field(solver: Solver, n: int) -> list[float]:
    unit, test = design(solver, n, 0), design(solver, N_TEST, 99)
    (x, y), (points, truth) = solver.runs(unit), solver.runs(test)
    model, seconds = ours(x, y)
    own, p = error(model.predict_mean(points), truth), model.predict(points)
    samples = np.hstack([model.predict(part).sample(400) for part in np.split(points[:200], 10)])
    ends = [np.quantile(f(samples, axis=2), [0.025, 0.975], axis=0) for f in (np.sum, np.max)]
    peer, peer_seconds = (
        best_of([lambda: smt_models.pod(unit, y)], test, truth) if n < 100 else [np.nan] * 2
    )
    return [
        *(
            own,
            error(components_and_kriging(x, y, points), truth) / own,
            peer / own,
            peer_seconds / seconds,
        ),
        *(
            covered(p.interval(), truth),
            covered(ends[0], truth[:200].sum(1)),
            covered(ends[1], truth[:200].max(1)),
        ),
    ]


def field_size(n_outputs: int) -> list[float]:
    """The chip's board on a finer mesh: the time over that of one node, and the size in MB."""
    x, y = field_solvers.chip.runs(design(field_solvers.chip, 200, 0))
    side = round(n_outputs**0.5)
    model, seconds = ours(x, field_solvers.resampled(y.reshape(-1, 20, 20), side, side))
    one = statistics.median(ours(x, y[:, k])[1] for k in (50, 210, 333))
    return [seconds, seconds / one, len(pickle.dumps(model)) / 1e6]


def categorical(solver: Solver, n: int, seed: int) -> list[float]:
    """A material of five kinds sets the first two inputs, a switch the third, and a count from 0
    to 5 the fourth, if another is left."""
    materials = qmc.LatinHypercube(2, seed=len(solver.name)).random(5)
    whole = {2: 6} if len(solver.low) > 4 else {}

    def runs(n: int, seed: int) -> tuple[Array, Array, Array, pd.DataFrame]:
        unit = design(solver, n, seed)
        codes = unit[:, 1:].copy()
        for k, count in ({0: 5, 1: 2} | whole).items():
            codes[:, k] = np.floor(count * codes[:, k])
        unit[:, :2], unit[:, 2] = materials[codes[:, 0].astype(int)], 0.2 + 0.6 * codes[:, 1]
        unit[:, 3] = codes[:, 2] / 5 if whole else unit[:, 3]
        x, y = solver.runs(unit)
        frame = pd.DataFrame(x[:, 3:]).add_prefix("x")
        frame["x0"] = codes[:, 2].astype(int) if whole else frame["x0"]
        frame["material"] = np.array(list("ABCDE"))[codes[:, 0].astype(int)]
        frame["switch"] = codes[:, 1] > 0
        return codes, np.hstack([codes[:, [0]] == np.arange(5), codes[:, [1]], x[:, 3:]]), y, frame

    (codes, hot, y, frame), (test, test_hot, truth, test_frame) = runs(n, seed), runs(N_TEST, 99)
    model, seconds = ours(frame, y)
    own, kernels = error(model.predict_mean(test_frame), truth), ("CONT_RELAX", "HOMO_HSPHERE")
    fits = [functools.partial(smt_models.mixed, codes, y, {0: 5, 1: 2}, whole, k) for k in kernels]
    peer, peer_seconds = best_of(fits, test, truth)
    one_hot = error(kriging(hot, y)(test_hot)[0], truth)
    coverage = model.validate(test_frame, truth).coverage
    return [own, min(peer, one_hot) / own, peer / own, peer_seconds / seconds, coverage]


def norm(solver: Solver, unit: Array, coarse: bool = False) -> Array:
    x = solver.low + unit * (solver.high - solver.low)
    return np.sqrt(np.mean(solver.solve(*x.T, coarse=coarse) ** 2, axis=1))


def fidelities(solver: Solver, seed: int) -> list[float]:
    """The field's norm, from 20 cheap and 3 costly runs an input. Then the error over that of the
    costly runs alone, with true and with useless cheap runs, and the coverage from three."""
    d, test = len(solver.low), design(solver, N_TEST, 99)
    few, truth = design(solver, 3 * d, seed), norm(solver, test)
    many = np.vstack([design(solver, 17 * d, seed + 50), few])
    cheap, costly = norm(solver, many, coarse=True), norm(solver, few)

    def both(below: Array, count: int = len(few)) -> tuple[tg.Surrogate, float]:
        x = solver.low + np.vstack([many, few[:count]]) * (solver.high - solver.low)
        return ours(x, np.append(below, costly[:count]), fidelity=np.arange(len(x)) >= len(many))

    def scored(model: tg.Surrogate) -> float:
        return error(model.predict_mean(points), truth)

    points, (model, seconds) = solver.low + test * (solver.high - solver.low), both(cheap)
    own = scored(model)
    alone = scored(ours(solver.low + few * (solver.high - solver.low), costly)[0])
    peer, peer_seconds = best_of(
        [lambda: smt_models.multi_fidelity((many, cheap), (few, costly))], test, truth
    )
    useless = both(np.sin(3 * many @ np.random.default_rng(seed).normal(size=d) / d**0.5))[0]
    return [
        *(own, peer / own, peer_seconds / seconds, own / alone, scored(useless) / alone),
        *(each.validate(points, truth).coverage for each in (model, both(cheap, 3)[0])),
    ]


def gradients(solver: Solver, seed: int) -> list[float]:
    """Four runs an input."""
    d = len(solver.low)
    unit, test = design(solver, 4 * d, seed), design(solver, N_TEST, 99)
    (x, y), (points, truth) = solver.runs(unit), solver.runs(test)
    slopes = [
        (solver.runs(unit + h)[1] - solver.runs(unit - h)[1]) / 2e-5 for h in 1e-5 * np.eye(d)
    ]
    slopes = np.transpose(slopes)
    model, seconds = ours(x, y, gradients=slopes / (solver.high - solver.low))
    own = error(model.predict_mean(points), truth)
    fits = [functools.partial(smt_models.gradient_kriging, unit, y, slopes, k) for k in (2, 3, 4)]
    fits.append(functools.partial(smt_models.gradient_network, unit, y, slopes))
    peer, peer_seconds = best_of(fits, test, truth)
    alone = error(ours(x, y)[0].predict_mean(points), truth)
    return [
        own,
        peer / own,
        peer_seconds / seconds,
        alone / own,
        model.validate(points, truth).coverage,
    ]


def table(session: Session, title: str, columns: list[str], cases: dict[str, Callable]) -> None:
    """Ratios are summed up by their geometric mean, and coverages by their mean."""
    print_header(title, "case", "RMSE over std", *columns)
    rows = []
    for name, measure in list(cases.items())[: 1 if session.quick else None]:
        rows.append(session.row(f"{measure.func.__name__}-{name.replace(', ', '-')}", measure))
        print_row(name, *rows[-1])
    by_column = [column[~np.isnan(column)] for column in np.transpose(rows)[1:]]
    means = [
        np.mean(values) if "cover" in name else statistics.geometric_mean(values)
        for name, values in zip(columns, by_column, strict=True)
    ]
    for name, values in (
        ("mean", means),
        ("least", map(min, by_column)),
        ("most", map(max, by_column)),
    ):
        print_row(f"**{name}**", "", *values)


def sections(half: str) -> dict[str, tuple[list[str], dict[str, Callable]]]:
    fields, scalars = (
        m.TUNED if half == "tuned on" else m.HELD_OUT for m in (field_solvers, solvers)
    )
    speed, case = "x SMT's speed", functools.partial
    return {
        "Fields": (
            [
                "x components and Kriging",
                "x SMT",
                speed,
                "95% covers",
                "sum covered",
                "maximum covered",
            ],
            {f"{s.name}, {n}": case(field, s, n) for n in (60, 200) for s in fields},
        ),
        "Categories": (
            ["x the better peer", "x SMT", speed, "95% covers"],
            {f"{s.name}, 60": case(categorical, s, 60, 0) for s in scalars},
        ),
        "Fidelities": (
            [
                "x MFK",
                speed,
                "over costly alone",
                "the same, useless cheap runs",
                "95% covers",
                "covers, 3 costly runs",
            ],
            {f"{s.name}, {seed}": case(fidelities, s, seed) for seed in range(2) for s in fields},
        ),
        "Gradients": (
            ["x SMT's best", speed, "x values alone", "95% covers"],
            {
                f"{s.name}, {seed}": case(gradients, s, seed)
                for seed in range(2)
                for s in SMOOTH[half]
            },
        ),
    }


def main(session: Session) -> None:
    for half in list(SMOOTH)[session.quick :]:
        for title, (columns, cases) in sections(half).items():
            table(session, f"{title}, {half}", columns, cases)
    print_header("A field's size, 200 runs", "outputs", "fit, s", "over one output", "MB")
    for size in () if session.quick else (10_000, 100_000):
        print_row(
            f"{size:,}", *session.row(f"field-size-{size}", functools.partial(field_size, size))
        )
