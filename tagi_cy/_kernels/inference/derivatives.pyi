from tagi_cy._kernels.core.plan import Plan
from tagi_cy._utils.types import Array

def derivatives(plan: Plan, x: Array, result: Array, variance: bool, n_threads: int) -> bool: ...
