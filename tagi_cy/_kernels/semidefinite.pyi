from tagi_cy._types import Array

def first_defect(
    stack: Array, tolerance: float, _n_threads: int
) -> tuple[int, str, int, int] | None: ...
