from tagi_cy._kernels.ops.weights import Weights
from tagi_cy._kernels.training.train import Learner
from tagi_cy._utils.types import Array, Indices

class Adam(Learner):
    def __init__(
        self,
        weights: Weights,
        prior_outputs: Array | None,
        moments: Array,
        steps: Indices,
        precision: Array,
        levels: Array,
        loss: str,
        passes: int,
        replicas: int,
        rate: float,
        decay: float,
        perturbation: float,
        seed: int,
        member: int,
    ) -> None: ...
