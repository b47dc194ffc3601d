from tagi_cy._kernels.core.operation import Operation

class Sample(Operation):
    def __init__(self, source: int, other: int | None, std: float = 0) -> None: ...

class Dropout(Operation):
    def __init__(self, source: int, rate: float) -> None: ...
