from tagi_cy._kernels.core.operation import Operation

class Conv(Operation):
    def __init__(self, source: int, window: dict[str, int], channels: int) -> None: ...
