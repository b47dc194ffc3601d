import os
import signal
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

# `python -m pytest` puts the checkout first on the path. Unless it was built in place, its
# tagi_cy has no compiled kernels and must not shadow the installed one.
CHECKOUT = Path(__file__).resolve().parents[1]
KERNELS = CHECKOUT / "tagi_cy" / "_kernels" / "simd"
if not any((KERNELS / f"cpu{suffix}").exists() for suffix in EXTENSION_SUFFIXES):
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != CHECKOUT]

from tagi_cy._kernels.simd.cpu import instruction_sets  # noqa: E402


def pytest_configure(config):
    """Workers inherit these, so that one's idle threads do not spin on another's core."""
    # A shell's background job ignores Ctrl-C, and the tests that send it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if config.getoption("numprocesses"):
        os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")


@pytest.fixture(params=instruction_sets())
def every_instruction_set(request, monkeypatch):
    """Networks built in the test run on each variant of the kernels that this CPU has."""
    monkeypatch.setenv("TAGI_CY_SIMD", request.param)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param
