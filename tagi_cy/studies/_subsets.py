"""Points from a rare region, by subset simulation (Au and Beck)."""

from collections.abc import Callable

import numpy as np

from tagi_cy._utils.points import normal_points, sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._sampling import resampled

type Score = Callable[[Array], Array]
CHAIN = 8  # each level keeps one point in this many, and grows a chain of that length from it
MOST_LEVELS = 12


def scored(score: Score, inputs: Inputs, u: Array) -> Array:
    """Each row of normal coordinates u, followed by its log weight and its score."""
    x, logs = inputs.weighted(u)
    values, possible = np.full(len(u), -np.inf), logs > -np.inf
    if possible.any():
        values[possible] = score(x if possible.all() else x[possible])
    return np.column_stack([u, logs, values])


def chains(
    score: Score,
    inputs: Inputs,
    state: Array,
    level: float,
    stride: float,
    rng: np.random.Generator,
) -> tuple[Array, float]:
    """CHAIN points from each `scored` one, by moves that leave the inputs' distribution above that
    level unchanged; and the stride that they have arrived at."""
    chain = []
    for _ in range(2 * CHAIN):
        u = state[:, :-2]
        trial = scored(
            score, inputs, np.sqrt(1 - stride**2) * u + stride * rng.normal(size=u.shape)
        )
        moves = trial[:, -1] > level
        if inputs.restricted:
            moves &= rng.exponential(size=len(u)) > state[:, -2] - trial[:, -2]
        chain.append(state := np.where(moves[:, None], trial, state))
        stride = min(stride * np.exp(moves.mean() - 0.4), 1)
    return np.concatenate(chain[1::2]), stride


def subset_simulation(score: Score, inputs: Inputs, n: int, seed: list[int]) -> tuple[float, Array]:
    """P(score(x) > 0), and the normal coordinates of points from that region.

    The probability is a product of shares, each of a level reached from the last by Markov chains.
    It is zero if no level gets there.
    """
    rng = np.random.default_rng(seed)
    points = scored(score, inputs, normal_points(sobol_engine(len(inputs), rng), n))
    if inputs.restricted:
        # Even steps through the weights would beat against the order of Sobol' points. In the
        # order of the scores, they keep every level's share to within one point.
        points = points[np.argsort(points[:, -1], kind="stable")]
        points = points[resampled(points[:, -2], n, rng)]
    probability, stride = 1.0, 0.6
    for _ in range(MOST_LEVELS):
        values = points[:, -1]
        level = np.partition(values, -n // CHAIN - 1)[-n // CHAIN - 1]
        above = np.flatnonzero(values > level)
        if level > 0 or len(above) == 0 or np.sum(values > 0) >= len(above):
            break
        probability *= len(above) / n
        starts = points[np.resize(rng.permutation(above), n // CHAIN)]
        points, stride = chains(score, inputs, starts, level, stride, rng)
    inside = points[:, -1] > 0
    return probability * float(inside.mean()), points[inside, :-2]
