from tagi_cy._utils.types import Array

def independent_centres(
    table: object, order: int, points: Array, tolerance: float
) -> tuple[Array, Array]: ...
def apply_triangle(lower: Array, rows: Array) -> None: ...

class Expansion:
    def __init__(
        self,
        table: object,
        order: int,
        origin: Array,
        kappas: Array,
        floor: float,
        ceiling: float,
        metric: Array,
        centres: Array,
        weights: Array,
    ) -> None: ...
    def run(
        self, x: Array, basis: Array | None = None, by_inputs: Array | None = None
    ) -> Array: ...
