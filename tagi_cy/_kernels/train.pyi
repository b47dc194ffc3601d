from collections.abc import Callable

from tagi_cy._kernels.plan import Plan
from tagi_cy._types import Array, Indices

def train(
    plan: Plan,
    rule: int,
    x: Array,
    y: Array,
    rows: Indices | None,
    known_std: Array | None,
    levels: Array,
    batch_size: int,
    errors: Array,
    seed: int | None,
    first_epoch: int,
    progress: Callable[[int], None],
    n_threads: int,
) -> bool: ...
