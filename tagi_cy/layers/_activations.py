"""A class names a function; the network's rule names the approximation."""

import math
from typing import final

from tagi_cy._kernels.operations import Activation
from tagi_cy._types import State
from tagi_cy.layers._base import Layer


@final
class ReLU(Layer):
    """max(z, 0). Under rule="lambda" it is the mixture ReLU."""

    def operation(self, source: int) -> Activation:
        return Activation(source, "rectifier")


@final
class LeakyReLU(Layer):
    """z above zero and slope · z below."""

    rules = ("linear", "exact")

    def __init__(self, slope: float = 0.01) -> None:
        super().__init__()
        self._slope = float(slope)
        if not math.isfinite(self._slope):
            raise ValueError(f"slope must be finite, not {slope}.")

    @property
    def slope(self) -> float:
        return self._slope

    def operation(self, source: int) -> Activation:
        return Activation(source, "rectifier", self.slope)

    def settings(self) -> State:
        return {"slope": self.slope}


@final
class GELU(Layer):
    """z Φ(z), in its exact form."""

    rules = ("linear", "exact")

    def operation(self, source: int) -> Activation:
        return Activation(source, "gelu")
