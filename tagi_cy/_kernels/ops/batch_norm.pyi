from tagi_cy._kernels.core.operation import Operation

class Standardise(Operation):
    def __init__(self, source: int, channels: int, epsilon: float) -> None: ...

class Rescale(Operation):
    def __init__(self, source: int, channels: int, strides: tuple[int, ...] = (1,)) -> None: ...
