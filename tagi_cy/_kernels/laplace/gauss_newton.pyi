from tagi_cy._kernels.laplace.linearise import Linearisation
from tagi_cy._utils.types import Array

class GaussNewton:
    misfit: float
    def __init__(self, model: Linearisation, x: Array, y: Array, weight: Array) -> None: ...
    def step(
        self,
        theta: Array,
        prior_std: Array,
        noise: float,
        damping: float,
        gamma: Array | None = None,
    ) -> float: ...

def absorb_rows(triangle: Array, block: Array, is_triangle: bool = False) -> None: ...
def inverse_factor(triangle: Array) -> Array: ...
