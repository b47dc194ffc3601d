from tagi_cy._kernels.train import Learner
from tagi_cy._kernels.weights import Weights
from tagi_cy._types import Array, Indices

class Descent(Learner):
    def __init__(
        self,
        weights: Weights,
        moments: Array,
        steps: Indices,
        precision: Array,
        levels: Array,
        loss: str,
        passes: int,
        copies: int,
        rate: float,
        decay: float,
        perturbation: float,
        seed: int,
        member: int,
    ) -> None: ...
