"""A class names a function; the network's rule names the approximation."""

import math
from typing import Any, ClassVar, final

from tagi_cy._kernels.ops import activation
from tagi_cy._kernels.ops.randomness import Dropout
from tagi_cy._utils.types import State
from tagi_cy.layers._base import Builder, Layer, Shape


class Activation(Layer):
    rules: ClassVar[tuple[str, ...]] = ("linear", "exact")
    family: ClassVar[str]

    def operation(self, source: int) -> activation.Activation:
        return activation.Activation(source, self.family, **self.settings())

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        slot = builder.add(self.operation(source))
        return builder.add(Dropout(slot, builder.dropout)) if builder.dropout else slot


def checked_activation(value: Any, name: str) -> Activation:
    if not isinstance(value, Activation):
        raise TypeError(f"{name} must be an activation such as GELU(), not {value!r}.")
    return value


@final
class ReLU(Activation):
    """max(z, 0). Under rule="lambda" it is the mixture ReLU."""

    rules = ("linear", "lambda", "exact")
    family = "rectifier"


@final
class LeakyReLU(Activation):
    """z above zero and slope · z below."""

    family = "rectifier"

    def __init__(self, slope: float = 0.01) -> None:
        super().__init__()
        self._slope = float(slope)
        if not math.isfinite(self._slope):
            raise ValueError(f"slope must be finite, not {slope}.")

    @property
    def slope(self) -> float:
        return self._slope

    def settings(self) -> State:
        return {"slope": self.slope}


@final
class GELU(Activation):
    """z Φ(z), in its exact form."""

    family = "gelu"


@final
class Softplus(Activation):
    """log(1 + exp(z))."""

    family = "softplus"


@final
class SiLU(Activation):
    """z/(1 + exp(−z))."""

    family = "silu"


@final
class Sigmoid(Activation):
    """1/(1 + exp(−z))."""

    family = "sigmoid"


@final
class Tanh(Activation):
    family = "tanh"


@final
class Sine(Activation):
    family = "sine"
