from tagi_cy._network import Network
from tagi_cy.surrogate import Surrogate

class Evaluator:
    def __init__(
        self,
        network: Network | Surrogate,
        propagation: bool = True,
        tolerance: float | None = 0.01,
    ) -> None: ...
    @property
    def n_inputs(self) -> int: ...
    @property
    def n_outputs(self) -> int: ...
