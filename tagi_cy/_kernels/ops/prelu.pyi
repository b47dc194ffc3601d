from tagi_cy._kernels.core.operation import Operation

class ParametricRectifier(Operation):
    def __init__(self, source: int, channels: int) -> None: ...
