from tagi_cy._utils.types import Array

def first_defect(
    stack: Array, tolerance: float, n_threads: int
) -> tuple[int, str, int, int] | None: ...
