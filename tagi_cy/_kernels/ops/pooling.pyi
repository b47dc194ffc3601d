from tagi_cy._kernels.core.operation import Operation

class Pooling(Operation):
    def __init__(self, source: int, window: dict[str, int], maximum: bool) -> None: ...
