"""The flow of water through a borehole between two aquifers (Harper and Gupta, 1983)."""

import numpy as np
lazy from scipy import stats

from tagi_cy._utils.types import Array
from tagi_cy.studies import Inputs

RANGES = {
    "well_radius": (0.05, 0.15),
    "influence_radius": (100, 50_000),
    "upper_transmissivity": (63_070, 115_600),
    "upper_head": (990, 1110),
    "lower_transmissivity": (63.1, 116),
    "lower_head": (700, 820),
    "length": (1120, 1680),
    "conductivity": (9855, 12_045),
}
INPUTS = '[inputs]\nwell_radius = { distribution = "normal", mean = 0.1, std = 0.016 }\n' + "".join(
    f'{name} = {{ distribution = "uniform", low = {low}, high = {high} }}\n'
    for name, (low, high) in list(RANGES.items())[1:]
)


def flow(x: Array) -> Array:
    well, influence, upper, upper_head, lower, lower_head, length, conductivity = x.T
    spread = np.log(influence / well)
    resistance = 1 + 2 * length * upper / (spread * well**2 * conductivity) + upper / lower
    return np.asarray(2 * np.pi * upper * (upper_head - lower_head) / (spread * resistance))


def table(n: int, seed: int) -> str:
    """A Latin hypercube of runs, as CSV."""
    x = Inputs([stats.uniform(low, high - low) for low, high in RANGES.values()]).sample(
        n, seed=seed
    )
    rows = (",".join(f"{value:.9g}" for value in row) for row in np.column_stack([x, flow(x)]))
    return "\n".join([",".join([*RANGES, "flow"]), *rows, ""])
