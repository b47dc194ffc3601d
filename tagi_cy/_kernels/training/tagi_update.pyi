from tagi_cy._kernels.core.plan import Plan
from tagi_cy._kernels.training.train import Learner
from tagi_cy._utils.types import Array

class TagiUpdate(Learner):
    def __init__(self, plan: Plan, levels: Array) -> None: ...
