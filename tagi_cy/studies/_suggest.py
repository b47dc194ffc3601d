"""The next simulator runs."""

from collections.abc import Callable
from typing import Literal

import numpy as np
lazy from scipy.special import ndtr

from tagi_cy._core.model import Model
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, position
from tagi_cy.studies._exceedance import signed_margin, subset_simulation
from tagi_cy.studies._inputs import Inputs

DRAWS = 32
MOST_RUNS = 2000


def _choose(x: Array, var: Array, draws: Array, worth: Callable[[Array], Array], n: int) -> Array:
    """Take the candidate of most worth, lower the others' variances as if it had been run, and
    repeat: a pivoted Cholesky factorisation of the posterior's correlation. That comes from a few
    draws, so it is faded with distance, which also gives it full rank."""
    unit = draws / (np.linalg.norm(draws, axis=0) + 1e-300)
    z = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-300)
    left, columns = np.ones(len(x)), np.zeros((n, len(x)))
    chosen: list[int] = []
    for row in range(n):
        scores = worth(var * left + 1e-300)
        scores[left < 1e-6] = scores[chosen] = -np.inf
        chosen.append(pick := int(scores.argmax()))
        nearness = np.exp(-np.mean((z - z[pick]) ** 2, axis=1) / 2)
        correlation = (0.9 * (unit[:, pick] @ unit) + 0.1 * nearness**8) * nearness
        columns[row] = (correlation - columns[:row, pick] @ columns[:row]) / max(
            left[pick], 1e-6
        ) ** 0.5
        left = np.maximum(left - columns[row] ** 2, 0)
    return x[chosen]


def _near_threshold(study: Study, inputs: Inputs, k: int, threshold: float, seed: int) -> Array:
    """Likely inputs whose side of the threshold is uncertain, however far out that is."""
    margin = signed_margin(threshold, below=False)

    def uncertainty(u: Array) -> Array:
        mean, var, _ = study.moments(inputs.from_normal(u))
        return np.asarray(2 * np.sqrt(var[:, k]) - abs(margin(mean[:, k])))

    points = subset_simulation(uncertainty, len(inputs), 2**13, [seed])[1]
    return inputs.from_normal(np.unique(points, axis=0))


def suggest(
    model: Model,
    inputs: Inputs,
    n: int = 1,
    goal: Literal["error", "threshold", "minimum"] | None = None,
    *,
    threshold: float | None = None,
    output: int | str | None = None,
    seed: int = 0,
) -> Array:
    """A batch (n, X) of runs that do not repeat each other's information.

    "error", the default, lowers the error overall. "threshold", the default if one is given,
    settles which inputs pass it. "minimum" seeks the greatest expected improvement.
    """
    goal = goal or ("error" if threshold is None else "threshold")
    check.one_of(goal, "goal", ("error", "threshold", "minimum"))
    if (goal == "threshold") != (threshold is not None):
        raise ValueError('Pass a threshold if, and only if, the goal is "threshold".')
    n, study = check.whole_number(n, "n", most=MOST_RUNS), Study.of(model, judge=False)
    inputs = study.match(inputs)
    count = max(4096, 1 << (4 * n).bit_length())
    x = inputs.sample(count, "sobol", seed=seed)
    everything = goal == "error" and output is None
    k = 0 if everything else position(output, study.output_names, "output")
    if threshold is not None:
        x = np.vstack([_near_threshold(study, inputs, k, threshold, seed), x[: 4 * n]])
    elif goal == "minimum":
        low, high = inputs.box()
        x = low + (high - low) * sobol_engine(len(low), seed).random(count)

    means, variances, _ = study.moments(x)
    outputs = slice(None) if everything else slice(k, k + 1)
    units = means[:, outputs].std(axis=0) + 1e-150 if everything else np.ones(1)
    mean, var = means[:, k], np.sum(variances[:, outputs] / units**2, axis=1)
    draws = [
        ((model.draw(seed + draw)(x).reshape(len(x), -1) - means)[:, outputs] / units).sum(axis=1)
        for draw in range(DRAWS)
    ]

    def worth(var: Array) -> Array:
        if goal == "error":
            return var.copy()
        std = np.sqrt(var)
        # The expected improvement on the least mean, or the expected depth on the wrong side.
        a = ((mean.min() - mean if threshold is None else -abs(mean - threshold)) / std).clip(-30)
        return np.asarray(std * (a * ndtr(a) + np.exp(-0.5 * a * a) / np.sqrt(2 * np.pi)))

    return _choose(x, var, np.array(draws), worth, n)
