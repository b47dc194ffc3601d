from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tagi_cy._kernels.core.operation import Operation

class Plan:
    output: int
    widths: tuple[int, ...]
    size: int
    copies: NDArray[np.uint8]
    mean: NDArray[np.uint8]
    var: NDArray[np.uint8]
    work: float
    full_work: float
    def __init__(
        self,
        table: object,
        n_inputs: int,
        operations: Sequence[Operation],
        output: int,
        n_copies: int,
        require_memory: Callable[[float, str, str], None],
    ) -> None: ...

def aligned_zeros(size: int) -> NDArray[np.uint8]: ...
