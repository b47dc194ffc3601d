"""Pictures of models and studies. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._comparison import ERRORS, SAMPLING, RuleComparison, compare_rules
from tagi_cy._core.categories import codes_of
from tagi_cy._core.layered import LayeredModel
from tagi_cy._core.model import Model
from tagi_cy._core.runs import read_runs
from tagi_cy._network import Network
from tagi_cy._results import Moments, Prediction
from tagi_cy._utils import validation as check
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array, Rule
from tagi_cy.layers import ReLU
from tagi_cy.studies._checks import Study, position
from tagi_cy.studies._propagate import Propagation
from tagi_cy.studies._sobol import Indices

BLUE, ORANGE, GREY = "#0044AA", "#E69F00", "0.45"
COLOURS = BLUE, ORANGE, "#009E73", "#CC79A7", "#56B4E9", GREY
MOST_POINTS, MOST_BARS = 2000, 20
RULE_COLOURS: dict[Rule, str] = {"linear": "#CC79A7", "lambda": ORANGE, "exact": BLUE}
Column = int | str | None


def _axes(ax: Any) -> Any:
    return ax or import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _plain(name: str) -> str:
    """Dollar signs would start a formula."""
    return name.replace("$", r"\$")


def _output(study: Study, output: Column) -> tuple[int, str]:
    k = position(output, study.output_names, "output")
    return k, _plain(study.output_names[k])


def _column(values: Array, k: int) -> Array:
    return values if values.ndim == 1 else values[:, k]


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

    The other inputs stay `at` a point. It and the `limits` default to the middle and the ends of
    the training data.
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


def _positions(positions: ArrayLike | None, count: int, ax: Any) -> tuple[Array, slice]:
    """Those of the outputs that are shown, and which they are."""
    along = (
        np.arange(float(count)) if positions is None else check.as_doubles(positions, "positions")
    )
    if along.shape != (count,):
        raise ValueError(f"positions must have the shape ({count},), not {along.shape}.")
    ax.set(xlabel="output" if positions is None else "position")
    return along[shown := slice(None, None, 1 + (count - 1) // MOST_POINTS)], shown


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
    model: Model, x: ArrayLike, y: ArrayLike, output: Column
) -> tuple[Array, Callable[[float], Array], str]:
    """One output's observed values, its predictions at a standard normal score, and its name."""
    k, name = _output(Study.of(model, judge=False), output)
    runs = read_runs(x, y, None, False, model._columns, (model.n_inputs, model.n_outputs))
    p = model.predict(runs.x)
    return runs.y[:, k], lambda score: _column(p.at_score(score), k), name


def parity(
    model: Model, x: ArrayLike, y: ArrayLike, *, output: Column = None, ax: Any = None
) -> Any:
    """Predicted against observed, with 95% intervals, for up to 2,000 unseen runs."""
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
    model: Model, x: ArrayLike, y: ArrayLike, *, output: Column = None, ax: Any = None
) -> Any:
    """The share of unseen runs that each central interval holds, beside what chance allows."""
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


def distribution(result: Propagation, *, output: Column = None, ax: Any = None) -> Any:
    """An output's density from `tagi_cy.propagate`, with its mean and its central 95%."""
    (k, name), ax = _output(result._study, output), _axes(ax)
    values = result._outcomes(np.array([k]))[:, 0]
    far_low, low, high, far_high = np.quantile(values, [0.0005, 0.025, 0.975, 0.9995])
    margin = 0 if far_high - far_low > 1e-12 * abs(far_high) else 0.5 + 0.01 * abs(far_high)
    ax.hist(
        values, 60, range=(far_low - margin, far_high + margin), density=True, color=BLUE, alpha=0.5
    )
    ax.axvline(np.ravel(result.mean)[k], color=BLUE, label="mean")
    ax.axvline(low, color=GREY, linestyle="--", label="2.5% and 97.5%")
    ax.axvline(high, color=GREY, linestyle="--")
    ax.set(xlabel=name, ylabel="density", ylim=(0, 1.2 * ax.get_ylim()[1]))
    ax.legend(loc="upper center", ncols=2, framealpha=1)
    return ax


def sobol(indices: Indices, *, output: Column = None, ax: Any = None) -> Any:
    """The first and total indices of the 20 inputs that matter most, with their intervals."""
    (k, name), names, ax = _output(indices._study, output), indices._study.input_names, _axes(ax)
    order = np.argsort(-np.atleast_2d(indices.total)[k], kind="stable")[:MOST_BARS]
    for kind, offset, colour in ("first", -0.2, BLUE), ("total", 0.2, ORANGE):
        arrays = getattr(indices, kind), *getattr(indices, f"{kind}_interval")
        value, low, high = (np.atleast_2d(array)[k, order] for array in arrays)
        errors = np.clip([value - low, high - value], 0, None)
        ax.barh(np.arange(len(order)) + offset, value, 0.4, xerr=errors, color=colour, label=kind)
    ax.set_yticks(range(len(order)), [_plain(names[j]) for j in order])
    ax.set(xlabel=f"share of the variance of {name}", ylim=(len(order) - 0.4, -0.6))
    ax.legend(loc="lower right")
    return ax


def sobol_along(indices: Indices, *, positions: ArrayLike | None = None, ax: Any = None) -> Any:
    """The indices along a curve, of the six inputs that matter most. The first ones are dashed.

    Parameters
    ----------
    indices : Indices
        From `tagi_cy.sobol`.
    positions : array_like, optional
        (Y,): each output's time or place.
    ax : matplotlib.axes.Axes, optional
    """
    first, total = np.atleast_2d(indices.first), np.atleast_2d(indices.total)
    along, shown = _positions(positions, len(total), ax := _axes(ax))
    order, lines = np.argsort(-indices.aggregated_total, kind="stable")[: len(COLOURS)], []
    for j, colour in zip(order, COLOURS, strict=False):
        ax.plot(along, first[shown, j], "--", color=colour, linewidth=1)
        lines += ax.plot(along, total[shown, j], color=colour)
    ax.set(ylabel="total index (first: dashed)", ylim=(0, 1.02))
    ax.legend(lines, [_plain(indices._study.input_names[j]) for j in order], fontsize="small")
    return ax


def history(network: LayeredModel, *, ax: Any = None) -> Any:
    """The training error in each epoch of the latest fit, for up to ten outputs."""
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


def correlation(moments: Moments, *, point: int = 0, ax: Any = None) -> Any:
    """The correlation matrix of a layer's units. Those that do not vary are grey.

    Parameters
    ----------
    moments : Moments
        From `Network.propagate`, or one of its `layers`.
    point : int
        Which of the propagated points.
    ax : matplotlib.axes.Axes, optional
    """
    if not -len(moments.mean) <= point < len(moments.mean):
        raise ValueError(f"There is no point {point} among {len(moments.mean)}.")
    std, ax = np.where(moments.std[point] > 0, moments.std[point], np.nan), _axes(ax)
    image = ax.imshow(moments.cov[point] / std / std[:, None], cmap="RdBu_r", vmin=-1, vmax=1)
    ax.set(xlabel="unit", ylabel="unit", facecolor=GREY)
    for axis in ax.xaxis, ax.yaxis:
        axis.get_major_locator().set_params(integer=True)
    ax.figure.colorbar(image, ax=ax, label="correlation")
    return ax


def gains(*, ax: Any = None) -> Any:
    """The mixture ReLU's λ, beside the exact gain and the linearised one.

    Parameters
    ----------
    ax : matplotlib.axes.Axes, optional
    """
    unit, means, ax = Network([ReLU()], input_shape=(1,)), np.linspace(-4, 4, 400), _axes(ax)
    for rule, colour in RULE_COLOURS.items():
        gain = unit.propagate(means, std=1, rule=rule).cross_cov.ravel()
        ax.plot(means, gain, color=colour, label="λ" if rule == "lambda" else rule)
    ax.set(xlabel="mean over std, before the ReLU", ylabel="gain")
    ax.legend()
    return ax


def _error_lines(ax: Any, x: ArrayLike, errors: Array, methods: Sequence[str], name: str) -> Any:
    """`errors` is (methods, x)."""
    ax, colours = _axes(ax), {SAMPLING: GREY} | {str(k): v for k, v in RULE_COLOURS.items()}
    scale = 1 if name == "correlation" else 100
    for method, values in zip(methods, scale * errors, strict=True):
        rule, _, mode = method.partition(", ")
        style = {"full": "-", "diagonal": "--", "": ":"}[mode]
        ax.plot(x, values, style, marker=".", color=colours[rule], label=method)
    ax.set(ylabel=f"error of {name}" + ", % of std" * (scale > 1))
    if np.any(errors > 0):
        ax.set_yscale("log", nonpositive="mask")
    ax.legend(fontsize="small")
    return ax


def error_by_depth(comparison: RuleComparison, *, error: str = "std", ax: Any = None) -> Any:
    """Each rule's error after each layer.

    Parameters
    ----------
    comparison : RuleComparison
        From `tagi_cy.compare_rules`.
    error : {"mean", "std", "correlation"}
    ax : matplotlib.axes.Axes, optional
    """
    check.one_of(error, "error", ERRORS)
    depths = np.arange(len(comparison.layers))
    ax = _error_lines(ax, depths, getattr(comparison, error), comparison.methods, error)
    ax.set_xticks(depths, comparison.layers, rotation=30, ha="right")
    return ax


def error_by_input_std(
    network: Network,
    mean: ArrayLike,
    stds: Sequence[float] = (0.03, 0.1, 0.3, 1.0),
    *,
    error: str = "std",
    ax: Any = None,
    **options: Any,
) -> Any:
    """Each rule's error at the output, as independent inputs grow more uncertain.

    Parameters
    ----------
    network : Network
    mean : array_like
        The inputs' means, (X,) or (n, X).
    stds : sequence of float
        Positive, and each the same for all inputs.
    error : {"mean", "std", "correlation"}
    ax : matplotlib.axes.Axes, optional
    **options
        For `tagi_cy.compare_rules`.
    """
    check.one_of(error, "error", ERRORS)
    if len(stds) == 0 or min(stds) <= 0:
        raise ValueError(f"stds must be one or more positive numbers, not {stds}.")
    found = [compare_rules(network, mean, std=std, **options) for std in stds]
    errors = np.transpose([getattr(each, error)[:, -1] for each in found])
    ax = _error_lines(ax, stds, errors, found[0].methods, error)
    ax.set(xlabel="std of the inputs", xscale="log")
    return ax
