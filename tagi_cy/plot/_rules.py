"""Pictures of covariance propagation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._comparison import ERRORS, SAMPLING, RuleComparison, compare_rules
from tagi_cy._network import Network
from tagi_cy._results import Moments
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Rule
from tagi_cy.layers import ReLU
from tagi_cy.plot._common import BLUE, GREY, ORANGE, _axes

RULE_COLOURS: dict[Rule, str] = {"linear": "#CC79A7", "lambda": ORANGE, "exact": BLUE}


def correlation(moments: Moments, *, point: int = 0, ax: Any = None) -> Any:
    """The correlation matrix of a layer's units. Those that do not vary are grey.

    Parameters
    ----------
    moments : Moments
        From `Network.propagate`, or one of its `layers`.
    point : int
        Which of the propagated points.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> net = tg.Network([tg.Linear(2, 8), tg.ReLU(), tg.Linear(8, 5)])
    >>> ax = tg.plot.correlation(net.propagate([0, 0], std=1, layers=True).layers[1])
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

    Examples
    --------
    >>> ax = tg.plot.gains()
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

    Examples
    --------
    >>> net = tg.Network([tg.Linear(2, 8), tg.ReLU(), tg.Linear(8, 5)])
    >>> ax = tg.plot.error_by_depth(tg.compare_rules(net, [0, 0], std=1, samples=1024))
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

    Examples
    --------
    >>> net = tg.Network([tg.Linear(2, 8), tg.ReLU(), tg.Linear(8, 5)])
    >>> ax = tg.plot.error_by_input_std(net, [0, 0], [0.1, 1])
    """
    check.one_of(error, "error", ERRORS)
    if len(stds) == 0 or min(stds) <= 0:
        raise ValueError(f"stds must be one or more positive numbers, not {stds}.")
    found = [compare_rules(network, mean, std=std, **options) for std in stds]
    errors = np.transpose([getattr(each, error)[:, -1] for each in found])
    ax = _error_lines(ax, stds, errors, found[0].methods, error)
    ax.set(xlabel="std of the inputs", xscale="log")
    return ax
