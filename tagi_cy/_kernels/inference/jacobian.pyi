from tagi_cy._kernels.core.plan import Plan
from tagi_cy._utils.types import Array

def jacobian(plan: Plan, x: Array, gain: Array, n_threads: int) -> bool: ...
