"""The next simulator runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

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
FIELD_OUTPUTS = 128  # that stand for all


def _choose(
    x: Array, parts: Array, costs: Array, draws: Array, worth: Callable[[Array], Array], n: int
) -> tuple[list[int], list[int]]:
    """The candidates and their fidelities. `parts` (fidelities, candidates) are the variances due
    to each, which a run removes up to its own.

    Take the run of most worth for its cost, lower the others' variances as if it had been made,
    and repeat: a pivoted Cholesky factorisation of the posterior's correlation. That comes from a
    few draws, so it is faded with distance, which also gives it full rank.
    """
    unit = draws / (np.linalg.norm(draws, axis=0) + 1e-300)
    z = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-300)
    left, columns = np.ones(parts.shape), np.zeros((len(parts), n, len(x)))
    chosen: list[int] = []
    levels: list[int] = []
    for row in range(n):
        removed = np.cumsum(parts * left, axis=0)
        scores = (
            worth(removed[-1] + 1e-300)
            * (removed + 1e-300)
            / (removed[-1] + 1e-300)
            / costs[:, None]
        )
        scores[left < 1e-6] = scores[levels, chosen] = -np.inf
        level, pick = divmod(int(scores.argmax()), len(x))
        chosen, levels = [*chosen, pick], [*levels, level]
        nearness = np.exp(-np.mean((z - z[pick]) ** 2, axis=1) / 2)
        correlation = (0.9 * (unit[:, pick] @ unit) + 0.1 * nearness**8) * nearness
        for own, rest in zip(columns[: level + 1], left, strict=False):
            own[row] = (correlation - own[:row, pick] @ own[:row]) / max(rest[pick], 1e-6) ** 0.5
            rest[:] = np.maximum(rest - own[row] ** 2, 0)
    return chosen, levels


def _read_costs(costs: Mapping[int, float] | Sequence[float], levels: Sequence[int]) -> Array:
    if not levels:
        raise ValueError("costs are for a model that was fitted with fidelity.")
    by_level = costs if isinstance(costs, Mapping) else dict(zip(levels, costs, strict=False))
    if len(costs) != len(levels) or set(by_level) != set(levels):
        raise ValueError(f"costs must have one number for each of the fidelities {list(levels)}.")
    values = [check.real_number(by_level[level], "A cost", least=1e-100) for level in levels]
    return np.array(values) / values[-1]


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
    costs: Mapping[int, float] | Sequence[float] | None = None,
    seed: int = 0,
) -> Any:
    """A batch of runs that do not repeat each other's information.

    Parameters
    ----------
    model : Model
    inputs : Inputs
    n : int
        The number of runs.
    goal : {"error", "threshold", "minimum"}, optional
        "error", the default, lowers the error overall. "threshold", the default if one is given,
        settles which inputs pass it. "minimum" seeks the greatest expected improvement.
    threshold : float, optional
    output : int or str, optional
        The one that the goal is about. For "error" it may be all of them.
    costs : dict or sequence, optional
        Of a run at each of the model's `fidelities`. Without them, all runs are of the highest.
    seed : int

    Returns
    -------
    x : ndarray
        (n, X), with labels for categorical inputs.
    fidelity : ndarray
        (n,), only if `costs` is given.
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
    prices = np.ones(1) if costs is None else _read_costs(costs, model.fidelities)
    wanted = np.arange(model.n_outputs)
    if not everything:
        wanted = np.array([position(output, study.output_names, "output")])
    elif study.is_field:
        wanted = np.unique(np.linspace(0, len(wanted) - 1, FIELD_OUTPUTS).astype(np.int64))
    study, outputs = study.focused(wanted)
    k = int(outputs[0])
    if threshold is not None:
        x = np.vstack([_near_threshold(study, inputs, k, threshold, seed), x[: 4 * n]])
    elif goal == "minimum":
        x = inputs.from_box(sobol_engine(len(inputs), seed).random(count))
    if np.all((inputs.level_counts() > 0) | (np.ptp(x, axis=0) == 0)):  # so that candidates repeat
        x = np.unique(x, axis=0)
        if len(x) * len(prices) < n:
            raise ValueError(f"The inputs have only {len(x):,} likely combinations, not {n:,}.")

    means, variances, _ = study.moments(x)
    units = means[:, outputs].std(axis=0) + 1e-150 if everything else np.ones(1)
    by_level = variances[..., None] if costs is None else study.model.variance_by_fidelity(x)
    totals = np.maximum.accumulate(np.einsum("nyk,y->kn", by_level[:, outputs], units**-2))
    mean, least = means[:, k], means[:, k].min()

    def worth(var: Array) -> Array:
        if goal == "error":
            return var.copy()
        std = np.sqrt(var)
        # The expected improvement on the least mean, or the expected depth on the wrong side.
        a = ((least - mean if threshold is None else -abs(mean - threshold)) / std).clip(-30)
        return np.asarray(std * (a * ndtr(a) + np.exp(-0.5 * a * a) / np.sqrt(2 * np.pi)))

    if study.is_field:  # its draws are costly, so only the better candidates get them
        kept = np.argsort(-worth(totals[-1] + 1e-300), kind="stable")[: max(256, 8 * n)]
        x, means, mean, totals = x[kept], means[kept], mean[kept], totals[:, kept]
    moves = (study.model.draw(seed + draw)(x).reshape(len(x), -1) - means for draw in range(DRAWS))
    draws = np.array([(move[:, outputs] / units).sum(axis=1) for move in moves])
    chosen, levels = _choose(x, np.diff(totals, axis=0, prepend=0), prices, draws, worth, n)
    runs = inputs.labelled(x[chosen])
    return runs if costs is None else (runs, np.array(model.fidelities)[levels])
