import numpy as np
from numpy.typing import NDArray

from tagi_cy._kernels.core.plan import Plan
from tagi_cy._utils.types import Array

def scratch_bytes(
    plan: Plan,
    parameter_var: NDArray[np.uint8],
    calibrated: bool,
    n: int,
    whole_input: bool,
    n_threads: int,
) -> int: ...
def propagate_within(
    plan: Plan,
    single: Plan | None,
    parameter_var: NDArray[np.uint8],
    calibration: Array | None,
    directions: NDArray[np.uint32],
    tolerance: float,
    mean_in: Array,
    var_in: Array,
    cov_in: Array | None,
    mean: Array,
    var: Array,
    cov: Array | None,
    cross_cov: Array,
    error: Array,
    n_threads: int,
) -> bool: ...
