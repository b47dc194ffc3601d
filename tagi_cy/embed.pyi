from tagi_cy._network import Network

class Evaluator:
    def __init__(
        self, network: Network, propagation: bool = True, tolerance: float | None = 0.01
    ) -> None: ...
    @property
    def n_inputs(self) -> int: ...
    @property
    def n_outputs(self) -> int: ...
