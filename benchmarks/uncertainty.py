"""The uncertainty testbed: each method's KL divergence from the exact posterior."""

import functools
import itertools
from pathlib import Path

import numpy as np
from harness import Session, dense, print_header, print_row
from sampled_speed import METHODS, build, testbed_widths

import tagi_cy as tg
from tagi_cy.testbed import Problem

CELLS = [
    (n_inputs, ratio, noise)
    for n_inputs, ratio, noise in itertools.product((10, 100, 1000), (1, 10, 100), (0.01, 0.1, 1))
    if n_inputs * ratio <= 10_000
]
SEEDS = range(2)
# Chosen, as were the comparators' defaults, on seed 100 with at most 1,000 rows and 100 inputs.
TUNED = {
    "VariationalNetwork": {"initial_std": 1.5, "passes": 1},
    "BayesByBackprop": {},
    "MCDropout": {},
    "Ensemble": {},
    "Hypermodel": {},
    "Network": {"epochs": 1},
    "Surrogate": {},
}


def fitted(method: str, problem: Problem, seed: int, **settings: object) -> object:
    """Every method is told the noise. The sampled ones take 1,000 steps of 100 rows."""
    data, (n, n_inputs) = (problem.x, problem.y, problem.noise_std), problem.x.shape
    if method == "Surrogate":
        return tg.Surrogate(seed=seed).fit(*data, progress=False)
    if method == "Network":
        net = dense((n_inputs, 50, 50, 1), seed=seed, calibrate=True)
        return net.fit(*data, **settings, progress=False)
    net = build(method, testbed_widths(method, n_inputs), seed=seed, **settings)
    return net.fit(*data, epochs=1000 // max(n // 100, 1), batch_size=100, progress=False)


def scores(cell: tuple, seed: int, methods: list[str]) -> list[float]:
    problem = Problem(*cell, seed=seed)
    return [problem.score(fitted(method, problem, seed, **TUNED[method])) for method in methods]


def draw(table: np.ndarray, wide: np.ndarray, methods: list[str], path: Path) -> None:
    """`table` is (seeds, cells, methods)."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, sharex=True)
    for axes, part, title in zip(
        panels, (table, table[:, wide]), ("All cells", "1,000 inputs"), strict=True
    ):
        cells = part.mean(axis=0)
        for row, values in enumerate(cells.T):
            axes.plot(
                values, np.full(len(values), row), "|", color="0.6", label="_" * row + "one cell"
            )
        axes.plot(cells.mean(axis=0), range(len(methods)), "o", color="#0044AA", label="mean")
        axes.set(xscale="log", title=title, xlabel="KL from the exact posterior")
    panels[0].set_yticks(range(len(methods)), methods)
    panels[0].invert_yaxis()
    panels[1].legend(loc="upper right")
    figure.savefig(path, dpi=100)


def main(session: Session) -> None:
    methods = [*METHODS, "Network", "Surrogate"]
    cells, seeds = (CELLS[4:5], SEEDS[:1]) if session.quick else (CELLS, SEEDS)
    table = np.array(
        [
            [
                session.row(
                    f"uncertainty-{'-'.join(map(str, cell))}-{seed}",
                    functools.partial(scores, cell, seed, methods),
                )
                for cell in cells
            ]
            for seed in seeds
        ]
    )
    widths = np.array([cell[0] for cell in cells])
    print_header(
        f"Testbed: KL over {len(cells)} cells and {len(seeds)} seeds",
        *("method", "mean", "std over cells", "median"),
        *(f"{width:,} inputs" for width in np.unique(widths)),
    )
    for method, values in zip(methods, table.mean(axis=0).T, strict=True):
        by_width = (values[widths == width].mean() for width in np.unique(widths))
        print_row(method, values.mean(), values.std(), np.median(values), *by_width)
    if not session.quick:
        draw(table, widths == 1000, methods, session.folder / "testbed.png")
