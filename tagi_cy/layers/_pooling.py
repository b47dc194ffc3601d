"""Average and max pooling."""

from typing import ClassVar, final

import numpy as np

from tagi_cy._kernels.ops.pooling import Pooling
from tagi_cy._utils.types import State
from tagi_cy.layers._base import Builder, Layer, Shape
from tagi_cy.layers._geometry import Pair, Window


class Pool(Layer):
    maximum: ClassVar[bool]
    sides: ClassVar[int]

    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        super().__init__()
        stride = kernel_size if stride is None else stride
        self._window = Window.of(kernel_size, stride, padding, self.sides)
        if any(np.multiply(self._window.padding, 2) > self._window.size):
            raise ValueError(f"padding must be at most half of kernel_size, not {padding}.")

    def settings(self) -> State:
        return self._window.settings()

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *self._window.positions(shape))

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        return builder.add(Pooling(source, self._window.on(shape), self.maximum))


@final
class AvgPool2d(Pool):
    """The mean of each window of an image.

    Parameters
    ----------
    kernel_size : int or pair of int
        The window's size, or (down, across).
    stride : int or pair of int, optional
        The window's size by default.
    padding : int or pair of int, default 0
        At most half the window. It counts as zeros.

    Examples
    --------
    >>> tg.Network([tg.AvgPool2d(2)], input_shape=(1, 2, 2)).predict_mean([[1, 2, 3, 6]])
    array([[3.]])
    """

    maximum, sides = False, 2


@final
class MaxPool2d(Pool):
    """Each window's unit of greatest mean, with that unit's variance and covariances.

    Parameters
    ----------
    kernel_size, stride, padding : int or pair of int
        As for `AvgPool2d`, but the padding is never chosen.

    Examples
    --------
    >>> tg.Network([tg.MaxPool2d(2)], input_shape=(1, 2, 2)).predict_mean([[1, 2, 3, 6]])
    array([[6.]])
    """

    maximum, sides = True, 2


@final
class AvgPool1d(Pool):
    """The mean of each window of a sequence (channels, length).

    Parameters
    ----------
    kernel_size, stride, padding : int
        As for `AvgPool2d`.

    Examples
    --------
    >>> tg.Network([tg.AvgPool1d(2)], input_shape=(1, 4)).predict_mean([[1, 2, 3, 6]])
    array([[1.5, 4.5]])
    """

    maximum, sides = False, 1


@final
class MaxPool1d(Pool):
    """The unit of greatest mean in each window of a sequence (channels, length).

    Parameters
    ----------
    kernel_size, stride, padding : int
        As for `MaxPool2d`.

    Examples
    --------
    >>> tg.Network([tg.MaxPool1d(2)], input_shape=(1, 4)).predict_mean([[1, 2, 3, 6]])
    array([[2., 6.]])
    """

    maximum, sides = True, 1
