"""Cython kernels: arrays in, arrays out, no policy."""

from importlib.util import find_spec

if find_spec("tagi_cy._kernels.simd.cpu") is None:
    raise ImportError(
        f"{__path__[0]} has no compiled kernels: this is the source checkout, which hides the "
        "installed tagi_cy. Run Python from another folder or with -P, or build the checkout "
        "in place with `pip install -e .`."
    )
