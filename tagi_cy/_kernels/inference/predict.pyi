from tagi_cy._kernels.core.plan import Plan
from tagi_cy._utils.types import Array

def predict(
    plan: Plan,
    rule: int,
    x: Array,
    levels: Array | None,
    calibration: Array | None,
    flat: bool,
    n_threads: int,
) -> tuple[Array, ...] | None: ...
