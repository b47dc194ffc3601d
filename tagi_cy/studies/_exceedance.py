"""The probability that an output passes a threshold."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tagi_cy._core.model import Model
from tagi_cy._utils.points import normal_points, sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._sampling import REPLICATES, error_of

CHAIN = 8  # each level keeps one point in this many, and grows a chain of that length from it
POINTS = 2**14  # a level
MOST_LEVELS = 12
DRAWS = 40


def subset_simulation(
    score: Callable[[Array], Array], width: int, n: int, seed: list[int]
) -> tuple[float, Array]:
    """P(score(u) > 0) for standard normal u, and points from that region (Au and Beck).

    The probability is a product of shares, each of a level reached from the last by Markov chains
    whose moves leave the normal distribution unchanged. It is zero if no level gets there.
    """
    rng = np.random.default_rng(seed)
    u = normal_points(sobol_engine(width, rng), n)
    values, probability, stride = score(u), 1.0, 0.6
    for _ in range(MOST_LEVELS):
        level = np.partition(values, -n // CHAIN - 1)[-n // CHAIN - 1]
        above = np.flatnonzero(values > level)
        if level > 0 or len(above) == 0 or np.sum(values > 0) >= len(above):
            break
        probability *= len(above) / n
        seeds = np.resize(rng.permutation(above), n // CHAIN)
        point, value, chain = u[seeds], values[seeds], []
        for _ in range(2 * CHAIN):
            trial = np.sqrt(1 - stride**2) * point + stride * rng.normal(size=point.shape)
            trial_value = score(trial)
            moves = trial_value > level
            point, value = (
                np.where(moves[:, None], trial, point),
                np.where(moves, trial_value, value),
            )
            stride = min(stride * np.exp(moves.mean() - 0.4), 1)
            chain.append((point, value))
        u, values = (np.concatenate(part) for part in zip(*chain[1::2], strict=True))
    return probability * float(np.mean(values > 0)), u[values > 0]


def signed_margin(threshold: float, below: bool) -> Callable[[Array], Array]:
    if not np.isfinite(threshold):
        raise ValueError(f"threshold must be a finite number, not {threshold}.")
    return lambda y: threshold - y if below else y - threshold


@dataclass(frozen=True, repr=False)
class Exceedance:
    probability: float
    interval: tuple[float, float]  # at 95%, from epistemic uncertainty and sampling error
    error: float  # the sampling error alone, at 95%
    event: str
    notes: list[str]

    def __repr__(self) -> str:
        low, high = self.interval
        lines = [
            f"P({self.event})  {self.probability:.3g}",
            f"95% interval    {low:.3g} to {high:.3g}",
            f"sampling error  {self.error:.2g}",
        ]
        return "\n".join(lines + self.notes)


def exceedance(
    model: Model,
    inputs: Inputs,
    threshold: float,
    *,
    below: bool = False,
    output: int | str | None = None,
    seed: int = 0,
) -> Exceedance:
    """The probability that a noise-free output is above the threshold, or `below` it.

    It is found by subset simulation, which assumes no shape of the tail, and reaches 1e-10.
    """
    study, margin = Study.of(model), signed_margin(threshold, below)
    inputs, (study, k) = study.match(inputs), study.on_output(output)

    def at_mean(u: Array) -> Array:
        return margin(study.mean(inputs.from_normal(u))[:, k])

    def at_worst(u: Array) -> Array:
        return margin(study.at_score(inputs.from_normal(u), -3 if below else 3, noise=False)[:, k])

    runs = [subset_simulation(at_mean, len(inputs), POINTS, [seed, r]) for r in range(REPLICATES)]
    estimates = np.array([probability for probability, _ in runs])
    probability, error = float(estimates.mean()), float(error_of(estimates))
    # Sobol' points are so even that all replicates may count alike, to within one point.
    error = max(error, probability / POINTS)
    study.check_range(inputs.from_normal(runs[0][1]), "the inputs that pass the threshold")

    # Hardly any draw passes the threshold outside this wider region. Comparing each with the
    # mean function on the same points cancels the region's own sampling error.
    region, u = subset_simulation(at_worst, len(inputs), 2**13, [seed, REPLICATES])
    low = high = probability
    if len(u):
        u = u[:: 1 + len(u) // 1024] if study.is_field else u  # whose draws are costly
        x = inputs.from_normal(u)
        draws = (
            study.model.draw(seed + draw)(x).reshape(len(x), -1)[:, k] for draw in range(DRAWS)
        )
        shares, base = [np.mean(margin(y) > 0) for y in draws], np.mean(at_mean(u) > 0)
        unit = probability / base if base * len(u) >= 100 else region
        low, high = unit * np.quantile(shares, [0.025, 0.975])
    interval = (
        max(probability - float(np.hypot(max(probability - low, 0), error)), 0),
        min(probability + float(np.hypot(max(high - probability, 0), error)), 1),
    )
    event = f"{study.output_names[k]} {'<' if below else '>'} {threshold:g}"
    return Exceedance(probability, interval, error, event, study.notes)
