import pytest

from tagi_cy._kernels.cpu import instruction_sets


@pytest.fixture(params=instruction_sets())
def every_instruction_set(request, monkeypatch):
    """Networks built in the test run on each variant of the kernels that this CPU has."""
    monkeypatch.setenv("TAGI_CY_SIMD", request.param)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param
