from tagi_cy._kernels.ops.weights import Weights
from tagi_cy._utils.types import Array

def sample(
    members: list[Weights],
    x: Array,
    key: int,
    noise_key: int,
    first: int,
    values: Array,
    slopes: Array | None,
    n_threads: int,
) -> bool: ...
