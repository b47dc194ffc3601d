from tagi_cy._kernels.plan import Plan
from tagi_cy._kernels.train import Learner
from tagi_cy._types import Array

class Conditioning(Learner):
    def __init__(self, plan: Plan, levels: Array) -> None: ...
