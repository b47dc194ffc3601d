from tagi_cy._kernels.operations import Operation

class Pooling(Operation):
    def __init__(self, source: int, window: dict[str, int], maximum: bool) -> None: ...
