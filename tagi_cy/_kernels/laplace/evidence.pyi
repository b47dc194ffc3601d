from tagi_cy._utils.types import Array

LEAST_NUGGET: float
LEAST_SLOPE_NUGGET: float
NO_GUIDE: int

class Evidence:
    @property
    def variance(self) -> float: ...
    def __init__(
        self,
        table: object,
        order: int,
        rank: int,
        unit: Array,
        noise: Array,
        known: bool,
        centre: Array,
        root: Array,
        slopes: Array,
        gain: float,
    ) -> None: ...
    def cost(self, z: Array, gradient: Array) -> float: ...
    def minimise(self, z: Array, limit: int, tolerance: float) -> float: ...
