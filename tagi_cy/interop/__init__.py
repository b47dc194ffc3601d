"""Networks trained by other libraries, as `Network`s that predict the same."""

from tagi_cy.interop._onnx import from_onnx
from tagi_cy.interop._pytagi import from_pytagi
from tagi_cy.interop._sklearn import from_sklearn
from tagi_cy.interop._torch import from_torch

__all__ = ["from_onnx", "from_pytagi", "from_sklearn", "from_torch"]
