"""Pictures in the manner of the paper's figures 5 to 7."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tagi_cy import Network, ReLU
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy.demo.experiment import RULES, SAMPLED, Curves, compare, cubic

TITLES = {"linear": "locally linearised ReLU", "lambda": "mixture ReLU", "exact": "exact moments"}
COLOURS = {"linear": "#E69F00", "lambda": "#CC3311", "exact": "#009E73"}
SAMPLED_STYLE = {"color": "#0044AA", "linestyle": "--", "label": SAMPLED}


def _grid(rows: int, columns: int, title: str) -> tuple[Any, Any]:
    figure = import_extra("matplotlib.figure", "plot").Figure(
        figsize=(3 * columns, 2.5 * rows + 0.8), layout="constrained"
    )
    figure.suptitle(title)
    return figure, figure.subplots(rows, columns, sharex=True)


def _finish(figure: Any, axes: Any, x_label: str, y_labels: list[str]) -> Any:
    for panel in axes[-1]:
        panel.set_xlabel(x_label)
    for panel, label in zip(axes[:, 0], y_labels, strict=True):
        panel.set_ylabel(label)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def unit_figure() -> Any:
    figure, axes = _grid(3, 3, "One unit: A = max(Z, 0) for a Gaussian Z")
    means = np.linspace(-3, 3, 61)
    for panels, std in zip(axes.T, (0.25, 1.0, 2.0), strict=True):
        panels[0].set_title(f"std of Z = {std}")
        for name, curve in compare(Network([ReLU()], input_shape=(1,)), means, std).items():
            style = SAMPLED_STYLE if name == SAMPLED else {"color": COLOURS[name], "label": name}
            for panel, values in zip(panels, (curve.mean, curve.std, curve.cross_cov), strict=True):
                panel.plot(means, values, linewidth=3.5 if name == "lambda" else 1.5, **style)
    return _finish(figure, axes, "mean of Z", ["mean of A", "std of A", "cov(A, Z)"])


def network_figure(rule: str, means: Array, results: dict[float, dict[str, Curves]]) -> Any:
    figure, axes = _grid(2, len(results), f'rule="{rule}": {TITLES[rule]}')
    for (top, bottom), (std, curves) in zip(axes.T, results.items(), strict=True):
        ours, truth, colour = curves[rule], curves[SAMPLED], COLOURS[rule]
        top.set_title(f"input std {std:.2f}")
        top.plot(means, cubic(means), color="black", linewidth=1, label="x³ − x/2")
        top.plot(means, ours.mean, color=colour, label="TAGI")
        top.fill_between(means, ours.mean - ours.std, ours.mean + ours.std, color=colour, alpha=0.2)
        top.plot(means, truth.mean, **SAMPLED_STYLE)
        for side in -1, 1:
            top.plot(means, truth.mean + side * truth.std, ":", color=SAMPLED_STYLE["color"])
        bottom.plot(means, ours.std, color=colour)
        bottom.plot(means, truth.std, **SAMPLED_STYLE)
        bottom.set_ylim(bottom=0)
    return _finish(figure, axes, "mean of x", ["mean of y ± std", "std of y"])


def all_figures(means: Array, results: dict[float, dict[str, Curves]]) -> Iterator[tuple[str, Any]]:
    yield "unit", unit_figure()
    for rule in RULES:
        yield rule, network_figure(rule, means, results)
