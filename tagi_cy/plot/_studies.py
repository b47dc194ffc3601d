"""Pictures of the studies' results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._utils.extras import import_extra
from tagi_cy.plot._common import (
    BLUE,
    COLOURS,
    GREY,
    MOST_BARS,
    Column,
    _axes,
    _output,
    _plain,
    _positions,
)
from tagi_cy.studies import Effects, Front, Inference
from tagi_cy.studies._checks import position
from tagi_cy.studies._propagate import Propagation
from tagi_cy.studies._shares import Shares
from tagi_cy.studies._sobol import Indices

MOST_CORNER = 10


def distribution(result: Propagation, *, output: Column = None, ax: Any = None) -> Any:
    """An output's density, with its mean and its central 95%.

    Parameters
    ----------
    result : Propagation
        From `tagi_cy.propagate`.
    output : str or int, optional
        One of several outputs, by name or position.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> inputs = tg.Inputs([stats.norm()] * 2)
    >>> ax = tg.plot.distribution(tg.propagate(lambda x: x[:, 0] + abs(x[:, 1]), inputs))
    """
    (k, name), ax = _output(result._study, output), _axes(ax)
    values = result._outcomes(np.array([k]))[:, 0]
    start, low, first, third, high, end = np.quantile(
        values, [5e-4, 0.025, 0.25, 0.75, 0.975, 0.9995]
    )
    # A long tail would leave the bulk in one bar. So the axis is logarithmic, or else cut short.
    is_long = end - start > 20 * (third - first) > 0
    if is_log := is_long and start > 0 and np.log(end / start) < 20 * np.log(third / first):
        ax.set_xscale("log")
    elif is_long:
        start, end = max(start, first - 8 * (third - first)), min(end, third + 8 * (third - first))
        name += f" ({np.mean((values < start) | (values > end)):.1%} lie beyond the axis)"
    margin = 0 if end - start > 1e-12 * abs(end) else 0.5 + 0.01 * abs(end)
    spaced: Any = np.geomspace if is_log else np.linspace
    edges = spaced(start - margin, end + margin, 61)
    widths = np.diff(np.log10(edges) if is_log else edges)
    ax.hist(
        values,
        edges,
        weights=np.full(len(values), 1 / len(values) / widths[0]),
        color=BLUE,
        alpha=0.5,
    )
    ax.axvline(np.ravel(result.mean)[k], color=BLUE, label="mean")
    ax.axvline(low, color=GREY, linestyle="--", label="2.5% and 97.5%")
    ax.axvline(high, color=GREY, linestyle="--")
    ax.set(
        xlabel=name, ylabel="density" + " a decade" * bool(is_log), ylim=(0, 1.2 * ax.get_ylim()[1])
    )
    ax.set_xlim(edges[0], edges[-1])
    ax.legend(loc="upper center", ncols=2, framealpha=1)
    return ax


def _bars(result: Shares, kinds: dict[str, tuple[str, str]], output: Column, ax: Any) -> Any:
    """`kinds` has, by label, the names of the shares and of their interval. The last sorts them."""
    (k, name), ax, height = _output(result._study, output), _axes(ax), 0.8 / len(kinds)
    arrays = {label: [getattr(result, a), *getattr(result, b)] for label, (a, b) in kinds.items()}
    rows = {label: np.reshape(a, (3, -1, len(result.names)))[:, k] for label, a in arrays.items()}
    order = np.argsort(-list(rows.values())[-1][0], kind="stable")[:MOST_BARS]
    for j, (label, row) in enumerate(rows.items()):
        (value, low, high), places = row[:, order], np.arange(len(order)) + (j + 0.5) * height - 0.4
        errors = np.clip([value - low, high - value], 0, None)
        ax.barh(places, value, height, xerr=errors, color=COLOURS[j], label=label)
    ax.set_yticks(range(len(order)), [_plain(result.names[j]) for j in order])
    ax.set(xlabel=f"share of the variance of {name}", ylim=(len(order) - 0.4, -0.6))
    ax.legend(loc="lower right")
    return ax


def sobol(indices: Indices, *, output: Column = None, ax: Any = None) -> Any:
    """The first and total indices of the 20 inputs that matter most, with their intervals.

    Parameters
    ----------
    indices : Indices
        From `tagi_cy.sobol`.
    output : str or int, optional
        One of several outputs, by name or position.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> inputs = tg.Inputs([stats.norm()] * 2)
    >>> ax = tg.plot.sobol(tg.sobol(lambda x: x[:, 0] + 2 * x[:, 1], inputs))
    """
    return _bars(indices, {a: (a, f"{a}_interval") for a in ("first", "total")}, output, ax)


def shapley(effects: Effects, *, output: Column = None, ax: Any = None) -> Any:
    """The effects of the 20 inputs that matter most, with their intervals.

    Parameters
    ----------
    effects : Effects
        From `tagi_cy.shapley`.
    output : int or str, optional
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> inputs = tg.Inputs([stats.norm()] * 2)
    >>> ax = tg.plot.shapley(tg.shapley(lambda x: x[:, 0] + 2 * x[:, 1], inputs))
    """
    return _bars(effects, {"Shapley effect": ("effects", "interval")}, output, ax)


def sobol_along(indices: Indices, *, positions: ArrayLike | None = None, ax: Any = None) -> Any:
    """The indices along a curve, of the six inputs that matter most. The first ones are dashed.

    Parameters
    ----------
    indices : Indices
        From `tagi_cy.sobol`.
    positions : array_like, optional
        (Y,): each output's time or place.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> inputs = tg.Inputs([stats.norm()] * 2)
    >>> indices = tg.sobol(lambda x: x[:, :1] + np.arange(5) * x[:, 1:], inputs)
    >>> ax = tg.plot.sobol_along(indices)
    """
    first, total = np.atleast_2d(indices.first), np.atleast_2d(indices.total)
    along, shown = _positions(positions, len(total), ax := _axes(ax))
    order, lines = np.argsort(-indices.aggregated_total, kind="stable")[: len(COLOURS)], []
    for j, colour in zip(order, COLOURS, strict=False):
        ax.plot(along, first[shown, j], "--", color=colour, linewidth=1)
        lines += ax.plot(along, total[shown, j], color=colour)
    ax.set(ylabel="total index (first: dashed)", ylim=(0, 1.02))
    ax.legend(lines, [_plain(indices.names[j]) for j in order], fontsize="small")
    return ax


def pareto(front: Front, *, objectives: Sequence[Column] = (0, 1), ax: Any = None) -> Any:
    """Two objectives of a front, with their 95% intervals. A third is the points' colour.

    Parameters
    ----------
    front : Front
        From `tagi_cy.pareto`.
    objectives : pair
        Their names, or their positions among the front's.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> inputs = tg.Inputs([stats.uniform(1, 3)])
    >>> front = tg.pareto(lambda x: np.hstack([x, 1 / x]), inputs, {0: "min", 1: "min"}, n=5)
    >>> ax = tg.plot.pareto(front)
    """
    names, ax, values = front.objectives, _axes(ax), front.values.T
    i, j = (position(key, names, "An objective") for key in objectives)
    errors = abs(np.array(front.interval) - front.values)
    ax.errorbar(values[i], values[j], errors[..., j], errors[..., i], "none", ecolor=GREY)
    if others := [k for k in range(len(names)) if k not in (i, j)]:
        points = ax.scatter(values[i], values[j], 20, values[others[0]], zorder=3)
        ax.figure.colorbar(points, ax=ax, label=_plain(names[others[0]]))
    else:
        ax.scatter(values[i], values[j], 20, BLUE, zorder=3)
    ax.set(xlabel=_plain(names[i]), ylabel=_plain(names[j]))
    return ax


def corner(
    posterior: Inference, inputs: Sequence[Column] | None = None, *, figure: Any = None
) -> Any:
    """The posterior of each input, and of each pair.

    Parameters
    ----------
    posterior : Inference
        From `tagi_cy.infer_inputs`.
    inputs : list, optional
        By name or position. By default, the first ten that vary, with any unknown noise.
    figure : matplotlib.figure.Figure, optional

    Returns
    -------
    ndarray
        The grid of axes.

    Examples
    --------
    >>> inputs = tg.Inputs([stats.norm()] * 2)
    >>> axes = tg.plot.corner(tg.infer_inputs(lambda x: x.sum(axis=1), 1, inputs, 0.5))
    """
    names, samples = posterior.table().labels, np.hstack([posterior.samples, posterior.noise_std])
    shown = [k for k, column in enumerate(samples.T) if np.any(column != column[0])][:MOST_CORNER]
    if inputs is not None:
        shown = [position(key, names, "An input") for key in inputs]
    size, columns = len(shown), []
    if figure is None:
        inches = 1.5 + 1.5 * size
        figure = import_extra("matplotlib.pyplot", "plot").figure(
            None, (inches, inches), layout="constrained"
        )
    grid = figure.subplots(size, size, sharex="col", squeeze=False)
    for k in shown:
        labels, values = None, samples[:, k]
        if names[k] in posterior.probabilities or len(set(values.tolist())) <= MOST_BARS:
            labels, values = np.unique(values, return_inverse=True)
        low, high = np.quantile(values := values.astype(float), [0.0005, 0.9995])
        edges = np.linspace(low, high, 41) if labels is None else np.arange(len(labels) + 1) - 0.5
        columns.append((values, edges, labels))
    for (i, j), ax in np.ndenumerate(grid):
        if j > i:
            ax.set_visible(False)
        elif j == i:
            ax.hist(*columns[i][:2], color=BLUE, alpha=0.6)
            ax.set_yticks([])
        else:
            ax.hist2d(columns[j][0], columns[i][0], [columns[j][1], columns[i][1]], cmap="Blues")
        for axis, k, is_outer in (ax.xaxis, j, i == size - 1), (ax.yaxis, i, j == 0 < i):
            if (labels := columns[k][2]) is not None and (axis is ax.xaxis or j < i):
                axis.set_ticks(range(len(labels)), [_plain(str(label)) for label in labels])
            axis.set_label_text(_plain(names[shown[k]]) * is_outer)
        ax.tick_params(labelleft=j == 0, labelsize="small")
        ax.tick_params("x", rotation=45)
    return grid
