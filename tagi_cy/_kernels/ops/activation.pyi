from numpy.typing import ArrayLike

from tagi_cy._kernels.core.operation import Operation
from tagi_cy._utils.types import Array

FAMILIES: tuple[str, ...]
ARITHMETIC: dict[str, int]

class Activation(Operation):
    def __init__(
        self, source: int, family: str, slope: float = 0, scale: float = 0, steps: ArrayLike = ()
    ) -> None: ...
    def evaluate(self, table: object, z: Array) -> tuple[Array, Array]: ...
