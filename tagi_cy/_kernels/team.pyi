from collections.abc import Callable

threaded_work: float

def call_each(function: Callable[[int], None], n: int, n_threads: int) -> None: ...
