"""A progress bar for long calls, shown only on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(
    total: int, unit: str, wanted: bool, title: str = "Training"
) -> Iterator[Callable[[int], None]]:
    """Yields a function to be told how much is done. The bar appears after a second."""
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=title, unit=unit, unit_scale=True, delay=1, miniters=0) as bar:

        def report(done: int) -> None:
            bar.update(done - bar.n)

        yield report
        report(total)
