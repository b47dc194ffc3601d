"""A class names a function; the network's rule names the approximation."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, final

import numpy as np

from tagi_cy._kernels.core.operation import Operation
from tagi_cy._kernels.ops import activation
from tagi_cy._kernels.ops.prelu import ParametricRectifier
from tagi_cy._kernels.ops.randomness import Dropout
from tagi_cy._utils.types import Array, State
from tagi_cy._utils.validation import whole_number
from tagi_cy.layers._base import MAX_WIDTH, Builder, Layer, Parameter, Shape
from tagi_cy.layers._formula import Term, sigmoid, steps_of


class Nonlinearity(Layer):
    """A function of each unit by itself, after which `MCDropout` drops units."""

    rules: ClassVar[tuple[str, ...]] = ("linear", "exact")

    @abstractmethod
    def operation(self, source: int) -> Operation: ...

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        slot = builder.add(self.operation(source), self)
        return builder.add(Dropout(slot, builder.dropout)) if builder.dropout else slot


class Activation(Nonlinearity):
    """One that has no parameters."""

    family: ClassVar[str]

    def constants(self) -> State:
        """The `slope`, `scale` or `steps` that pick the function from its family."""
        return {}

    def operation(self, source: int) -> activation.Activation:
        return activation.Activation(source, self.family, **self.constants())


class Smooth(Activation):
    """One that is defined by its formula alone. The formula must be as smooth as tanh, and grow no
    faster than a polynomial, for the quadrature that gives its moments."""

    family = "formula"

    @staticmethod
    @abstractmethod
    def formula(z: Term) -> Term: ...

    def constants(self) -> State:
        return {"steps": steps_of(self.formula)}


def checked_activation(value: Any, name: str) -> Activation:
    if not isinstance(value, Activation):
        raise TypeError(f"{name} must be an activation such as GELU(), not {value!r}.")
    return value


def _finite(value: float, name: str) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{name} must be finite, not {value}.")
    return number


@final
class ReLU(Activation):
    """max(z, 0). Under ``rule="lambda"`` it is the mixture ReLU.

    Examples
    --------
    >>> tg.Network([tg.ReLU()], input_shape=(2,)).predict_mean([[0, 2]]).round(3)
    array([[0., 2.]])
    """

    rules = ("linear", "lambda", "exact")
    family = "rectifier"


@final
class LeakyReLU(Activation):
    """z above zero, and slope · z below.

    Parameters
    ----------
    slope : float, default 0.01
        Any finite number; −1 gives the absolute value.

    Examples
    --------
    >>> tg.Network([tg.LeakyReLU(0.1)], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.1,  2. ]])
    """

    family = "rectifier"

    def __init__(self, slope: float = 0.01) -> None:
        super().__init__()
        self._slope = _finite(slope, "slope")

    @property
    def slope(self) -> float:
        """The slope below zero."""
        return self._slope

    def settings(self) -> State:
        return {"slope": self.slope}

    def constants(self) -> State:
        return self.settings()


@final
class PReLU(Nonlinearity):
    """z above zero, and a learned slope times z below.

    Parameters
    ----------
    channels : int, default 1
        1 for one slope, or the number of units or channels, for a slope each.

    Attributes
    ----------
    slope_mean, slope_var : ndarray of shape (channels,)
        They start at 0.25 and 0.01.

    Examples
    --------
    >>> tg.Network([tg.PReLU()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.25,  2.  ]])
    """

    slope_mean = Parameter()
    slope_var = Parameter()

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        self._channels = whole_number(channels, "channels", most=MAX_WIDTH)

    def settings(self) -> State:
        return {"channels": self._channels}

    def output_shape(self, shape: Shape) -> Shape:
        if self._channels not in (1, shape[0]):
            raise ValueError(f"takes {self._channels} channels but is given {shape[0]}")
        return shape

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"slope": (self._channels,)}

    def prior(self, rng: np.random.Generator, sampled: bool) -> dict[str, Array | float]:
        return {"slope_mean": 0.25, "slope_var": 0.01}

    def operation(self, source: int) -> Operation:
        return ParametricRectifier(source, self._channels)


@final
class ELU(Activation):
    """z above zero, and alpha · (exp(z) − 1) below.

    Parameters
    ----------
    alpha : float, default 1
        The function's distance from zero, far below it.

    Examples
    --------
    >>> tg.Network([tg.ELU()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.632,  2.   ]])
    """

    family = "elu"

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self._alpha = _finite(alpha, "alpha")

    def settings(self) -> State:
        return {"alpha": self._alpha}

    def constants(self) -> State:
        return {"slope": self._alpha, "scale": 1.0}


@final
class SELU(Activation):
    """The multiple of an ELU that keeps a standard normal unit's mean and variance.

    Examples
    --------
    >>> tg.Network([tg.SELU()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-1.111,  2.101]])
    """

    family = "elu"

    def constants(self) -> State:
        return {"slope": 1.7580993408473768, "scale": 1.0507009873554805}


@final
class GELU(Activation):
    """z Φ(z), in its exact form.

    Examples
    --------
    >>> tg.Network([tg.GELU()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.159,  1.954]])
    """

    family = "gelu"


@final
class TanhGELU(Smooth):
    """The approximation of the GELU by tanh, which PyTorch has as ``approximate="tanh"``.

    Examples
    --------
    >>> tg.Network([tg.TanhGELU()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.159,  1.955]])
    """

    @staticmethod
    def formula(z: Term) -> Term:
        return z * sigmoid(math.sqrt(8 / math.pi) * z * (1 + 0.044715 * z * z))


@final
class Mish(Smooth):
    """z tanh(softplus(z)).

    Examples
    --------
    >>> tg.Network([tg.Mish()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.303,  1.944]])
    """

    @staticmethod
    def formula(z: Term) -> Term:
        rise = sigmoid(z)
        odds = rise * (2 - rise)  # 1 − exp(−2 softplus(z)), which keeps its digits far below zero
        return z * (odds / (2 - odds))


@final
class Softplus(Activation):
    """log(1 + exp(z)).

    Examples
    --------
    >>> tg.Network([tg.Softplus()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[0.313, 2.127]])
    """

    family = "softplus"


@final
class SiLU(Activation):
    """z/(1 + exp(−z)).

    Examples
    --------
    >>> tg.Network([tg.SiLU()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.269,  1.762]])
    """

    family = "silu"


@final
class Sigmoid(Activation):
    """1/(1 + exp(−z)).

    Examples
    --------
    >>> tg.Network([tg.Sigmoid()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[0.269, 0.881]])
    """

    family = "sigmoid"


@final
class Tanh(Activation):
    """The hyperbolic tangent.

    Examples
    --------
    >>> tg.Network([tg.Tanh()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.762,  0.964]])
    """

    family = "tanh"


@final
class Sine(Activation):
    """sin(z).

    Examples
    --------
    >>> tg.Network([tg.Sine()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[-0.841,  0.909]])
    """

    family = "sine"


@final
class Exp(Activation):
    """exp(z), for an output that must be positive.

    Examples
    --------
    >>> tg.Network([tg.Exp()], input_shape=(2,)).predict_mean([[-1, 2]]).round(3)
    array([[0.368, 7.389]])
    """

    family = "exponential"
