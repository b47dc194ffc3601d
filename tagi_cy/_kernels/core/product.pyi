from tagi_cy._utils.types import Array

def repeat_product(
    table: object, a: Array, b: Array, c: Array, blas: bool, repeats: int
) -> None: ...
