"""Normalisations, the softmax, and the weight and bias for each unit that follow them."""

import math
from collections.abc import Sequence
from typing import ClassVar, Literal, final

import numpy as np

from tagi_cy._kernels.ops import batch_norm
from tagi_cy._kernels.ops.normalise import Normalisation
from tagi_cy._utils.types import Array, State
from tagi_cy._utils.validation import real_number, whole_number
from tagi_cy.layers._base import MAX_WIDTH, Builder, Layer, Parameter, Shape, checked_shape


class Scaled(Layer):
    """Ends in a weight and a bias for each channel, or for each unit of a whole image."""

    weight_mean = Parameter()
    weight_var = Parameter()
    bias_mean = Parameter()
    bias_var = Parameter()
    # Each group's mean and variance.
    starts: ClassVar[dict[str, tuple[float, float]]] = {"weight": (1, 0.01), "bias": (0, 0.01)}

    def __init__(self, shape: int | Sequence[int]) -> None:
        super().__init__()
        self._shape = checked_shape(shape if isinstance(shape, Sequence) else [shape], "shape")

    def settings(self) -> State:
        return {"shape": self._shape if self._shape[1:] else self._shape[0]}

    def output_shape(self, shape: Shape) -> Shape:
        if self._shape[1:] and shape != self._shape:
            raise ValueError(f"takes the shape {self._shape} but is given {shape}")
        if shape[0] != self._shape[0]:
            raise ValueError(f"takes {self._shape[0]} channels but is given {shape[0]}")
        return shape

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.starts, self._shape)

    def prior(self, rng: np.random.Generator, sampled: bool) -> dict[str, Array | float]:
        return {
            f"{group}_{moment}": value
            for group, pair in self.starts.items()
            for moment, value in zip(("mean", "var"), pair, strict=True)
        }

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        channels, *sides = self._shape
        strides = 1, *(channels * math.prod(sides[k + 1 :]) for k in range(len(sides)))
        return builder.add(batch_norm.Rescale(source, math.prod(self._shape), strides), self)


@final
class Rescale(Scaled):
    """weight · x + bias, unit by unit.

    Parameters
    ----------
    shape : int or tuple of int
        The number of channels or units, each with a weight and a bias; or an image's whole shape,
        for a pair at each of its units.

    Attributes
    ----------
    weight_mean, weight_var, bias_mean, bias_var : ndarray
        Of that shape. They start at 1 and 0, with variances of 0.01.

    Examples
    --------
    >>> layer = tg.Rescale(2)
    >>> layer.weight_mean, layer.bias_mean = [2, 3], 1
    >>> tg.Network([layer], input_shape=(2,)).predict_mean([[1, 1]])
    array([[3., 4.]])
    """


@final
class BatchNorm(Scaled):
    """Standardises each channel of an image, or each unit, and gives it a weight and a bias.

    Training goes by the batch's moments, and all else by their running averages.

    Parameters
    ----------
    channels : int
        The number of channels or units.
    epsilon : float, default 1e-5
        Added to each variance.

    Attributes
    ----------
    weight_mean, weight_var, bias_mean, bias_var : ndarray of shape (channels,)
        As for `Rescale`.
    running_mean, running_var : ndarray of shape (channels,)
        Each batch moves them a tenth of the way to its own moments.

    Examples
    --------
    >>> tg.Network([tg.Conv2d(1, 4, 3), tg.BatchNorm(4)], input_shape=(1, 5, 5)).n_outputs
    36
    """

    running_mean = Parameter("centre_mean")
    running_var = Parameter("spread_mean")
    starts = Scaled.starts | {"centre": (0, 0), "spread": (1, 0)}

    def __init__(self, channels: int, *, epsilon: float = 1e-5) -> None:
        super().__init__(whole_number(channels, "channels", most=MAX_WIDTH))
        self._epsilon = real_number(epsilon, "epsilon", least=1e-30)

    def settings(self) -> State:
        return {"channels": self._shape[0], "epsilon": self._epsilon}

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        slot = builder.add(batch_norm.Standardise(source, self._shape[0], self._epsilon), self)
        return super().emit(builder, slot, shape)


class RowNorm(Scaled):
    """Normalises within each row, so that a row's result does not depend on the others."""

    kind: ClassVar[Literal["layer", "rms"]]

    def __init__(self, shape: int | Sequence[int], *, epsilon: float = 1e-5) -> None:
        super().__init__(shape)
        self._epsilon = real_number(epsilon, "epsilon", least=1e-30)

    def settings(self) -> State:
        return super().settings() | {"epsilon": self._epsilon}

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        operation = Normalisation(source, math.prod(self._shape), self.kind, self._epsilon)
        return super().emit(builder, builder.add(operation), shape)


@final
class LayerNorm(RowNorm):
    """weight · (x − mean(x))/√(var(x) + epsilon) + bias, within each row.

    Parameters
    ----------
    shape : int or tuple of int
        The number of units, or of an image's channels, which are then normalised at each pixel; or
        an image's whole shape, to normalise all of it together.
    epsilon : float, default 1e-5
        Added to the variance.

    Attributes
    ----------
    weight_mean, weight_var, bias_mean, bias_var : ndarray
        As for `Rescale`.

    Examples
    --------
    >>> tg.Network([tg.LayerNorm(2)], input_shape=(2,)).predict_mean([[3, 7]]).round(3)
    array([[-1.,  1.]])
    """

    kind = "layer"


@final
class RMSNorm(RowNorm):
    """weight · x/√(mean(x²) + epsilon), within each row.

    Parameters
    ----------
    shape : int or tuple of int
        As for `LayerNorm`.
    epsilon : float, default 1e-5
        Added to the mean square.

    Attributes
    ----------
    weight_mean, weight_var, bias_mean, bias_var : ndarray
        As for `Rescale`, but the bias starts with no variance, and so stays at zero.

    Examples
    --------
    >>> tg.Network([tg.RMSNorm(2)], input_shape=(2,)).predict_mean([[1, 7]]).round(3)
    array([[0.2, 1.4]])
    """

    kind = "rms"
    starts = Scaled.starts | {"bias": (0, 0)}


@final
class Softmax(Layer):
    """exp(x)/Σ exp(x), over the units, or over an image's channels at each pixel.

    Examples
    --------
    >>> tg.Network([tg.Softmax()], input_shape=(2,)).predict_mean([[0, np.log(3)]])
    array([[0.25, 0.75]])
    """

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        return builder.add(Normalisation(source, shape[0], "softmax"))
