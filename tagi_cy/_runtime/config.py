"""A report of what the process runs on."""

import numpy as np
import scipy

from tagi_cy._kernels.core import parallel
from tagi_cy._kernels.simd import cpu
from tagi_cy._runtime.blas import blas_libraries
from tagi_cy._runtime.simd import instruction_set
from tagi_cy._runtime.threads import thread_count
from tagi_cy._version import __version__


def show_config() -> None:
    """Print the instruction set, threads and BLAS that are in use.

    Examples
    --------
    >>> tg.show_config()
    tagi_cy ...
    """
    libraries = [
        f"{blas.internal_api} {blas.version} ({getattr(blas, 'architecture', 'any processor')})"
        for blas in blas_libraries()
    ]
    rows = {
        "tagi_cy": __version__,
        "instruction set": f"{instruction_set()} (of {', '.join(cpu.instruction_sets())})",
        "OpenMP": "yes" if parallel.has_openmp else "no",
        "default threads": thread_count(None),
        "BLAS": ", ".join(libraries) or "not visible to threadpoolctl",
        "NumPy": np.__version__,
        "SciPy": scipy.__version__,
    }
    for name, value in rows.items():
        print(f"{name:<17}{value}")
