from tagi_cy._kernels.core.plan import Plan
from tagi_cy._utils.types import Array, Indices

class Linearisation:
    floor: float
    ceiling: float
    def __init__(self, plan: Plan, places: Indices, warps: bool) -> None: ...
    def run(
        self,
        theta: Array,
        x: Array,
        column_scale: Array | None = None,
        by_parameters: Array | None = None,
        by_inputs: Array | None = None,
    ) -> Array: ...
    def moments(
        self, theta: Array, x: Array, scale: Array, factor: Array
    ) -> tuple[Array, Array]: ...

def warp(table: object, values: Array, kappas: Array, limit: float, of_outputs: bool) -> Array: ...
