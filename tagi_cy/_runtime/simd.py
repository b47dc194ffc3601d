"""The instruction set that the kernels run on."""

import importlib
import os
from typing import Any

import numpy as np

from tagi_cy._kernels.simd import cpu


def instruction_set() -> str:
    """The best that the processor has, unless TAGI_CY_SIMD names another."""
    available = cpu.instruction_sets()
    chosen = os.environ.get("TAGI_CY_SIMD") or available[-1]
    if chosen not in available:
        raise ValueError(f"TAGI_CY_SIMD is {chosen!r}, but this CPU has {', '.join(available)}.")
    return chosen


def kernel_table(dtype: np.dtype[Any]) -> object:
    module = importlib.import_module(f"tagi_cy._kernels.simd.{instruction_set()}")
    return getattr(module, dtype.name)
