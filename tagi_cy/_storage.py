"""One loader for every kind of model."""

import os
from typing import Any

from tagi_cy._classifier import NETWORKS, Classifier
from tagi_cy._core.model import Saved
from tagi_cy._io.archive import read_archive, reading
from tagi_cy._io.migrations import NewerFormatError
from tagi_cy.surrogate import Surrogate

KINDS: dict[str, type[Saved]] = {**NETWORKS, "Surrogate": Surrogate, "Classifier": Classifier}


def load(path: str | os.PathLike[str]) -> Any:
    """Open a model that was saved by this version or an earlier one.

    No code in the file is ever run.

    Parameters
    ----------
    path : str or path-like
        A file written by a model's ``save``.

    Returns
    -------
    Model or Classifier

    Raises
    ------
    ValueError
        If the file is damaged, foreign, or from a newer version.

    Examples
    --------
    >>> tg.Network([tg.Linear(3, 2)]).save("net.tagi")
    >>> tg.load("net.tagi").layers
    (Linear(3, 2),)
    """
    with reading(path) as file:
        kind, state = read_archive(file)
        if kind not in KINDS:
            raise NewerFormatError(f"holds a {kind!r}, which needs a newer tagi_cy.")
        return KINDS[kind]._rebuilt(state)
