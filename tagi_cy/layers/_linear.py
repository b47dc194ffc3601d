"""Dense layers and convolutions with independent Gaussian parameters."""

from typing import ClassVar, final

import numpy as np

from tagi_cy._utils.types import Array, State
from tagi_cy.layers._base import Builder, Layer, Parameter, Shape
from tagi_cy.layers._geometry import Geometry, Pair, Window


class Weighted(Layer):
    """A layer that has a geometry."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry

    def settings(self) -> State:
        return self.geometry.settings()

    def input_shape(self) -> Shape | None:
        return self.geometry.input_shape()

    def output_shape(self, shape: Shape) -> Shape:
        return self.geometry.output_shape(shape)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.geometry.shapes()

    def prior(self, rng: np.random.Generator, sampled: bool) -> dict[str, Array | float]:
        return self.geometry.prior(rng, sampled)


class Affine(Weighted):
    """Assign an array or one number to any of the parameters."""

    weight_mean = Parameter()
    weight_var = Parameter()
    bias_mean = Parameter()
    bias_var = Parameter()

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        return builder.add(self.geometry.operation(source, shape), self)


@final
class Linear(Affine):
    """A dense layer with independent Gaussian parameters.

    Parameters
    ----------
    n_inputs, n_outputs : int
        The numbers of units before and after it.

    Attributes
    ----------
    weight_mean, weight_var : ndarray of shape (n_outputs, n_inputs)
    bias_mean, bias_var : ndarray of shape (n_outputs,)
        Assign an array or one number to any of the four, before or after building a network. A
        parameter with no variance never changes.

    Examples
    --------
    >>> layer = tg.Linear(2, 1)
    >>> layer.weight_mean, layer.bias_mean = [[1, 2]], 0.5
    >>> tg.Network([layer]).predict_mean([[1, 1]])
    array([[3.5]])
    """

    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__(Geometry.dense(n_inputs, n_outputs))

    @property
    def n_inputs(self) -> int:
        return self.geometry.n_in

    @property
    def n_outputs(self) -> int:
        return self.geometry.n_out


@final
class Conv2d(Affine):
    """A convolution of an image (channels, height, width), padded with zeros.

    Parameters
    ----------
    in_channels, out_channels : int
        The numbers of channels before and after it.
    kernel_size, stride, padding : int or pair of int
        A number for both sides, or (down, across).

    Attributes
    ----------
    weight_mean, weight_var : ndarray of shape (out_channels, in_channels, down, across)
    bias_mean, bias_var : ndarray of shape (out_channels,)
        As for `Linear`.

    Examples
    --------
    >>> net = tg.Network([tg.Conv2d(1, 4, 3, padding=1)], input_shape=(1, 8, 8))
    >>> net.layers[0].weight_mean.shape, net.n_outputs
    ((4, 1, 3, 3), 256)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
    ) -> None:
        window = Window.of(kernel_size, stride, padding)
        super().__init__(Geometry.conv(in_channels, out_channels, window))


@final
class Conv1d(Affine):
    """A convolution of a sequence (channels, length), padded with zeros.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding : int
        As for `Conv2d`.

    Attributes
    ----------
    weight_mean, weight_var : ndarray of shape (out_channels, in_channels, kernel_size)
    bias_mean, bias_var : ndarray of shape (out_channels,)
        As for `Linear`.

    Examples
    --------
    >>> tg.Network([tg.Conv1d(2, 1, 5)], input_shape=(2, 20)).n_outputs
    16
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
    ) -> None:
        window = Window.of(kernel_size, stride, padding, 1)
        super().__init__(Geometry.conv(in_channels, out_channels, window))


class Transposed(Affine):
    sides: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        output_padding: Pair = 0,
    ) -> None:
        window = Window.of(kernel_size, stride, padding, self.sides)
        super().__init__(Geometry.conv(in_channels, out_channels, window, output_padding))


@final
class ConvTranspose2d(Transposed):
    """The transpose of a convolution, which enlarges an image.

    A side of n pixels becomes (n − 1) · stride + kernel_size − 2 · padding + output_padding.

    Parameters
    ----------
    in_channels, out_channels : int
        The numbers of channels before and after it.
    kernel_size, stride, padding : int or pair of int
        Of the convolution that leads from the output's size to the input's.
    output_padding : int or pair of int, default 0
        Pixels added at the far end of each side; fewer than the stride.

    Attributes
    ----------
    weight_mean, weight_var : ndarray of shape (in_channels, out_channels, down, across)
    bias_mean, bias_var : ndarray of shape (out_channels,)
        As for `Linear`.

    Examples
    --------
    >>> tg.Network([tg.ConvTranspose2d(3, 1, 4, 2, 1)], input_shape=(3, 5, 5)).n_outputs
    100
    """

    sides = 2


@final
class ConvTranspose1d(Transposed):
    """The transpose of a convolution of a sequence (channels, length).

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, output_padding : int
        As for `ConvTranspose2d`.

    Attributes
    ----------
    weight_mean, weight_var : ndarray of shape (in_channels, out_channels, kernel_size)
    bias_mean, bias_var : ndarray of shape (out_channels,)
        As for `Linear`.

    Examples
    --------
    >>> tg.Network([tg.ConvTranspose1d(3, 1, 4, 2, 1)], input_shape=(3, 5)).n_outputs
    10
    """

    sides = 1
