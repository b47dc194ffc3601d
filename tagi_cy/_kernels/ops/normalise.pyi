from typing import Literal

from tagi_cy._kernels.core.operation import Operation

class Normalisation(Operation):
    def __init__(
        self, source: int, length: int, kind: Literal["layer", "rms", "softmax"], epsilon: float = 0
    ) -> None: ...
