from tagi_cy._kernels.core.plan import Plan
from tagi_cy._utils.types import Array

class Weights:
    def __init__(
        self, plan: Plan, kind: str, copies: Array, prior: Array | None, prior_scale: float
    ) -> None: ...
