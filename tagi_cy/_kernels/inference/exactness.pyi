import numpy as np
from numpy.typing import NDArray

from tagi_cy._kernels.core.plan import Plan

def is_exact(plan: Plan, parameter_var: NDArray[np.uint8], inputs_vary: bool) -> bool: ...
