from collections.abc import Callable

from tagi_cy._utils.types import Array, Indices

class Learner: ...

def train(
    learners: list[Learner],
    rule: int,
    x: Array,
    y: Array,
    rows: Indices | None,
    known_std: Array | None,
    batch_size: int,
    errors: Array,
    seed: int | None,
    first_epoch: int,
    counts: Indices,
    rank: int,
    exchange: Callable[[Array], None] | None,
    progress: Callable[[int], None],
    n_threads: int,
) -> bool: ...
