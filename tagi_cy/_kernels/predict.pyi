from tagi_cy._kernels.plan import Plan
from tagi_cy._types import Array

def predict(
    plan: Plan, rule: int, x: Array, levels: Array | None, flat: bool, n_threads: int
) -> tuple[Array, ...] | None: ...
