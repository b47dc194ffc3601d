"""Pictures of a model's predictions and training."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.categories import codes_of
from tagi_cy._core.layered import LayeredModel
from tagi_cy._core.model import Model
from tagi_cy._core.runs import read_runs
from tagi_cy._results import Prediction
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.plot._common import (
    BLUE,
    GREY,
    MOST_POINTS,
    Column,
    _axes,
    _column,
    _output,
    _plain,
    _positions,
)
from tagi_cy.studies._checks import Study, position


def prediction(
    model: Model,
    along: Column = None,
    *,
    at: ArrayLike | None = None,
    limits: Sequence[float] | None = None,
    output: Column = None,
    ax: Any = None,
) -> Any:
    """The mean along one input, with 95% bands with the noise and without.

    Parameters
    ----------
    model : Model
        A fitted one.
    along : str or int, optional
        The input, if there are several.
    at : array_like of shape (X,), optional
        Where the others stay; by default in the middle of the training data.
    limits : pair of float, optional
        The input's range; by default that of the training data.
    output : str or int, optional
        One of several outputs, by name or position.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> x = np.linspace(-1, 1, 100)
    >>> net = tg.Network([tg.Linear(1, 9), tg.ReLU(), tg.Linear(9, 1)]).fit(x, x**2, epochs=5)
    >>> ax = tg.plot.prediction(net, limits=(-2, 2))
    """
    study, bounds = Study.of(model, judge=False), model.bounds
    j, (k, name) = position(along, study.input_names, "along"), _output(study, output)
    if bounds is None and (limits is None or (at is None and model.n_inputs > 1)):
        raise ValueError("The model has no training data to go by: pass limits and at.")
    ends = np.zeros((2, model.n_inputs)) if bounds is None else bounds
    centre, labels = ends.mean(axis=0), model.categories.get(j)
    for column, own in model.categories.items():
        centre[column] = codes_of(own)[0]
    if at is not None:
        centre = model._columns.rows(at, "at", model.n_inputs)[0]
    start, end = ends[:, j] if limits is None else limits
    values = codes_of(labels) if labels else np.linspace(start, end, 200)
    x, (study, k) = np.tile(centre.astype(float), (len(values), 1)), study.on_output(k)
    x[:, j] = values
    p, ax = study.model.predict(x), _axes(ax)
    ax.set(xlabel=_plain(study.input_names[j]), ylabel=name)
    if not labels:
        return _bands(ax, values, p, lambda array: _column(array, k))
    low, mean, high = (_column(p.at_score(score), k) for score in (-1.96, 0, 1.96))
    ax.errorbar(
        range(len(x)), mean, [mean - low, high - mean], fmt="o", color=BLUE, label="mean, 95%"
    )
    ax.set_xticks(range(len(x)), [_plain(str(label)) for label in labels])
    ax.legend()
    return ax


def _bands(ax: Any, along: Array, p: Prediction, pick: Callable[[Array], Array]) -> Any:
    for noise, colour, label in (True, "#F7DFA8", "with noise"), (False, "#A9C0E6", "without"):
        low, high = (pick(p.at_score(score, noise)) for score in (-1.96, 1.96))
        ax.fill_between(along, low, high, color=colour, linewidth=0, label=f"95%, {label}")
    ax.plot(along, pick(p.mean), color=BLUE, label="mean")
    ax.legend()
    return ax


def curve(
    model: Model,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    positions: ArrayLike | None = None,
    ax: Any = None,
) -> Any:
    """All the outputs at one point, as a curve with its 95% bands.

    Parameters
    ----------
    model : Model
    x : array_like
        One run's inputs.
    y : array_like, optional
        Its true outputs, to compare with.
    positions : array_like, optional
        (Y,): each output's time or place.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> net = tg.Network([tg.Linear(2, 8), tg.ReLU(), tg.Linear(8, 5)])
    >>> ax = tg.plot.curve(net, [0.5, 0.1])
    """
    if len((p := model.predict(x)).mean) != 1:
        raise ValueError(f"x must be one run, not {len(p.mean)}.")
    along, shown = _positions(positions, model.n_outputs, ax := _axes(ax))
    if y is not None:
        truth = check.as_rows(y, "y", model.n_outputs, model.output_names)[0]
        ax.plot(along, truth[shown], "--", color="black", linewidth=1, label="true", zorder=3)
    ax.set(ylabel="value")
    return _bands(ax, along, p, lambda array: array.ravel()[shown])


def _compared(
    model: Model, x: ArrayLike | None, y: ArrayLike | None, output: Column
) -> tuple[Array, Callable[[float], Array], str]:
    """One output's observed values, its predictions at a standard normal score, and its name."""
    k, name = _output(Study.of(model, judge=False), output)
    if x is None and y is None:
        kept, held = model.kept_runs(), getattr(model, "cross_validation", None)
        if kept is None or held is None or held.mean is None:
            raise ValueError("The model has no cross-validated runs to show: pass x and y.")
        mean, std = (_column(each, k)[kept.numbers] for each in (held.mean, held.std))
        scored = np.isfinite(mean + kept.y[:, k])
        return kept.y[scored, k], lambda score: (mean + score * std)[scored], name
    runs = read_runs(x, y, None, False, model._columns, (model.n_inputs, model.n_outputs))
    p = model.predict(runs.x)
    return runs.y[:, k], lambda score: _column(p.at_score(score), k), name


def parity(
    model: Model,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    output: Column = None,
    ax: Any = None,
) -> Any:
    """Predicted against observed, with 95% intervals, for up to 2,000 runs.

    Parameters
    ----------
    model : Model
        A fitted one.
    x, y : array_like, optional
        Runs that it has not seen. Without them, a surrogate's cross-validation is shown.
    output : str or int, optional
        One of several outputs, by name or position.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> x = np.linspace(-1, 1, 100)
    >>> net = tg.Network([tg.Linear(1, 9), tg.ReLU(), tg.Linear(9, 1)]).fit(x, x**2, epochs=5)
    >>> ax = tg.plot.parity(net, x + 0.01, (x + 0.01) ** 2)
    """
    truth, at_score, name = _compared(model, x, y, output)
    low, mean, high = map(at_score, (-1.96, 0, 1.96))
    ax, shown = _axes(ax), slice(None, None, 1 + (len(truth) - 1) // MOST_POINTS)
    ax.errorbar(
        truth[shown],
        mean[shown],
        np.array([mean - low, high - mean])[:, shown],
        fmt="o",
        markersize=3,
        color=BLUE,
        elinewidth=0.6,
        alpha=0.7,
    )
    ends = [truth.min(), truth.max()]
    ax.plot(ends, ends, color=GREY, linewidth=1)
    ax.set(xlabel=f"observed {name}", ylabel=f"predicted {name}, with 95% interval")
    return ax


def calibration(
    model: Model,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    output: Column = None,
    ax: Any = None,
) -> Any:
    """The share of runs that each central interval holds, beside what chance allows.

    Parameters
    ----------
    model : Model
        A fitted one.
    x, y : array_like, optional
        Runs that it has not seen. Without them, a surrogate's cross-validation is shown.
    output : str or int, optional
        One of several outputs, by name or position.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> x = np.linspace(-1, 1, 100)
    >>> net = tg.Network([tg.Linear(1, 9), tg.ReLU(), tg.Linear(9, 1)]).fit(x, x**2, epochs=5)
    >>> ax = tg.plot.calibration(net, x + 0.01, (x + 0.01) ** 2)
    """
    truth, at_score, name = _compared(model, x, y, output)
    levels, ax = np.linspace(0.01, 0.99, 99), _axes(ax)
    scores = (NormalDist().inv_cdf((1 + level) / 2) for level in levels)
    covered = [np.mean((at_score(-z) <= truth) & (truth <= at_score(z))) for z in scores]
    chance = 1.96 * np.sqrt(levels * (1 - levels) / len(truth))
    ax.fill_between(levels, levels - chance, levels + chance, color="0.85", label="if calibrated")
    ax.plot(levels, covered, color=BLUE, label="observed")
    ax.set(
        xlabel=f"level of the interval for {name}",
        ylabel="share of runs inside",
        xlim=(0, 1),
        ylim=(0, 1),
    )
    ax.legend(loc="lower right")
    return ax


def history(network: LayeredModel, *, ax: Any = None) -> Any:
    """The training error in each epoch of the latest fit, for up to ten outputs.

    Parameters
    ----------
    network : Network or a sampled network
        One that has been through ``fit``.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> x = np.linspace(-1, 1, 100)
    >>> net = tg.Network([tg.Linear(1, 9), tg.ReLU(), tg.Linear(9, 1)]).fit(x, x**2, epochs=5)
    >>> ax = tg.plot.history(net)
    """
    if not isinstance(network, LayeredModel) or len(network.history) == 0:
        raise ValueError("A history needs a Network or a sampled network that has been fitted.")
    errors, ax = network.history, _axes(ax)
    names = Study.of(network).output_names[:10]
    lines = ax.plot(
        np.arange(1, len(errors) + 1), errors[:, :10], marker="." if len(errors) < 30 else ""
    )
    ax.set(xlabel="epoch", ylabel="training RMSE", yscale="log" if errors.min() > 0 else "linear")
    ax.xaxis.get_major_locator().set_params(integer=True)
    ax.legend(lines, map(_plain, names))
    return ax
