from tagi_cy._kernels.core.operation import Operation

class Dense(Operation):
    def __init__(self, source: int, n_out: int) -> None: ...
