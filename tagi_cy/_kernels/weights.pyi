from tagi_cy._kernels.plan import Plan
from tagi_cy._types import Array

class Weights:
    def __init__(
        self, plan: Plan, kind: str, planes: Array, prior: Array | None, prior_scale: float
    ) -> None: ...
