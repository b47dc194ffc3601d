from tagi_cy._kernels.plan import Plan
from tagi_cy._types import Array

def slopes(plan: Plan, x: Array, gain: Array, n_threads: int) -> bool: ...
