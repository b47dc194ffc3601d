import numpy as np
from numpy.typing import NDArray

from tagi_cy._kernels.core.plan import Plan
from tagi_cy._utils.types import Array

def scratch_bytes(
    plan: Plan, rule: int, n: int, full: bool, whole_input: bool, n_threads: int
) -> int: ...
def propagate(
    plan: Plan,
    rule: int,
    parameter_var: NDArray[np.uint8],
    mean_in: Array,
    var_in: Array,
    cov_in: Array | None,
    mean: Array,
    var: Array,
    cov: Array | None,
    cross_cov: Array,
    gains: bool,
    n_threads: int,
) -> bool: ...
