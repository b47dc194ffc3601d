from tagi_cy._kernels.core.operation import Operation

class Sum(Operation):
    def __init__(self, source: int, other: int, fork: int) -> None: ...

class Selection(Operation):
    def __init__(
        self, source: int, passes: int, count: int, length: int, step: int, first: int
    ) -> None: ...
