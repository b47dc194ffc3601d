"""One loader for every kind of model."""

import os
from typing import Any

from tagi_cy._archive import NewerFormatError, read_archive
from tagi_cy._model import Model
from tagi_cy._network import Network
from tagi_cy.surrogate import Surrogate

KINDS: dict[str, type[Model]] = {kind.__name__: kind for kind in (Network, Surrogate)}


def load(path: str | os.PathLike[str]) -> Any:
    """Open a model written by `save`. No code in the file is ever run."""
    with open(path, "rb") as file:
        try:
            kind, state = read_archive(file)
            if kind not in KINDS:
                raise NewerFormatError(f"holds a {kind!r}, which needs a newer tagi_cy.")
            return KINDS[kind]._from_state(state)
        except NewerFormatError as error:
            raise ValueError(f"{path} {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # damage can surface as any error of zip, JSON or NumPy
            reason = f"missing or unknown: {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{path} is not a tagi_cy model, or is truncated or damaged ({reason})."
            ) from error
