"""Optional dependencies, imported where they are used."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}. Install tagi_cy with its {extra!r} extra: "
            f'pip install ".[{extra}]" in the checkout.'
        ) from error
