from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tagi_cy._utils.types import Array

replicates: int
principal: int
patience: int
margin: float

def growth_needed(excess: Array, fallen: Array, grown: float, /) -> Array: ...
def integrate(
    table: object,
    mean: Callable[[Array], tuple[Array, Array]],
    variance: Callable[[Array], Array] | None,
    centre: Array,
    slopes: Array,
    directions: NDArray[np.uint32],
    tolerance: float,
    seed: int,
    block: int,
    inputs: int,
    parameters: int,
) -> tuple[Array, Array, Array, float]: ...
def covariance_root(table: object, cov: Array) -> Array: ...
