"""The uncertainty testbed: each method's KL divergence from the exact posterior."""

import functools
import itertools
from pathlib import Path

import numpy as np
from harness import Session, dense, print_header, print_row
from sampled_speed import METHODS, build, testbed_widths

import tagi_cy as tg
from tagi_cy._core.compile import dense_layers
from tagi_cy.testbed import Problem

CELLS = [
    (n_inputs, ratio, noise)
    for n_inputs, ratio, noise in itertools.product((10, 100, 1000), (1, 10, 100), (0.01, 0.1, 1))
    if n_inputs * ratio <= 10_000
]
SEEDS = range(2)
# The comparators' defaults were chosen on seed 100, with at most 1,000 rows and 100 inputs.
DEFAULTS = {method: (method, {}) for method in [*METHODS, "Network", "Surrogate"]}
# The authors' std layer starts as large as the mean layer, and each pass has a squared loss.
AS_AUTHORS = {"calibrate": False, "initial_std": 1, "loss": "squared"}
VARIANTS = {
    "VariationalNetwork, calibrate=False": ("VariationalNetwork", {"calibrate": False}),
    "VariationalNetwork, the authors' loss and start": ("VariationalNetwork", AS_AUTHORS),
} | {
    f"BayesByBackprop, the authors' prior of {width}": ("BayesByBackprop", {"prior_std": width})
    for width in (1, 10, 100, 200)
}


def authors_backprop(widths: tuple[int, ...], prior_std: float, seed: int) -> object:
    """Their P weights start at zero, with log 2/√P of the prior's std."""
    layers = dense_layers(widths, tg.ReLU())
    for layer in layers[::2]:
        layer.weight_mean = layer.bias_mean = 0
        layer.weight_var, layer.bias_var = prior_std**2 / layer.n_inputs, prior_std**2
    count = sum((n_in + 1) * n_out for n_in, n_out in itertools.pairwise(widths))
    return tg.BayesByBackprop(
        layers, initial_std=np.log(2) / count**0.5, dtype="float32", seed=seed
    )


def fitted(method: str, problem: Problem, seed: int, **settings: object) -> object:
    """Every method is told the noise. The sampled ones take 1,000 steps of 100 rows."""
    data, (n, n_inputs) = (problem.x, problem.y, problem.noise_std), problem.x.shape
    widths = testbed_widths(method, n_inputs)
    if method == "Surrogate":
        return tg.Surrogate(seed=seed).fit(*data, progress=False)
    if method == "Network":
        return dense(widths, seed=seed, calibrate=True).fit(*data, progress=False)
    if "prior_std" in settings:
        net = authors_backprop(widths, settings["prior_std"], seed)
    else:
        usual = {"calibrate": True} if method == "VariationalNetwork" else {}
        net = build(method, widths, seed=seed, **usual | settings)
    return net.fit(*data, epochs=1000 // max(n // 100, 1), batch_size=100, progress=False)


def scores(cell: tuple, seed: int, entries: dict) -> list[list[float]]:
    """Against the exact reference, and against the authors'."""
    problems = [Problem(*cell, seed=seed, reference=name) for name in ("exact", "authors")]
    models = (fitted(method, problems[0], seed, **more) for method, more in entries.values())
    return [[problem.score(model) for problem in problems] for model in models]


def measured(session: Session, name: str, cells: list, seeds: range, entries: dict) -> np.ndarray:
    """(seeds, cells, entries, references)."""

    def row(cell: tuple, seed: int) -> list:
        key = f"{name}-{'-'.join(map(str, cell))}-{seed}"
        return session.row(key, functools.partial(scores, cell, seed, entries))

    return np.array([[row(cell, seed) for cell in cells] for seed in seeds])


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
    methods = list(DEFAULTS)
    cells, seeds = (CELLS[4:5], SEEDS[:1]) if session.quick else (CELLS, SEEDS)
    both = measured(session, "testbed", cells, seeds, DEFAULTS)
    table = both[..., 0]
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
    small = [k for k, cell in enumerate(cells) if cell[0] * cell[1] <= 1000]
    variants = measured(session, "variants", [cells[k] for k in small], seeds[:1], VARIANTS)
    print_header(f"The ranking, on {len(small)} cells", "method", "exact reference", "the authors'")
    for name, values in zip(
        [*METHODS, *VARIANTS],
        [*both[0, small, : len(METHODS)].mean(axis=0), *variants[0].mean(axis=0)],
        strict=True,
    ):
        print_row(name, *values)
