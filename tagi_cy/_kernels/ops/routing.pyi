import numpy as np
from numpy.typing import NDArray

from tagi_cy._kernels.core.operation import Operation
from tagi_cy._utils.types import Array

class Sum(Operation):
    def __init__(self, source: int, other: int, fork: int) -> None: ...

class Selection(Operation):
    def __init__(
        self, source: int, passes: int, count: int, length: int, step: int, first: int
    ) -> None: ...

class Routing(Operation):
    def __init__(self, source: int, sources: NDArray[np.intp], weights: Array) -> None: ...
