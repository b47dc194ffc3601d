"""Pooling, flattening, batch normalisation and residual blocks."""

import math
from collections.abc import Iterable
from typing import ClassVar, final

import numpy as np

from tagi_cy._kernels.ops.batch_norm import Rescale, Standardise
from tagi_cy._kernels.ops.pooling import Pooling
from tagi_cy._kernels.ops.routing import Selection, Sum
from tagi_cy._utils.types import Array, State
from tagi_cy._utils.validation import real_number, whole_number
from tagi_cy.layers._base import (
    MAX_WIDTH,
    Builder,
    Layer,
    Parameter,
    Shape,
    checked_layers,
    shape_after,
)
from tagi_cy.layers._geometry import Pair, Window


def transpose(builder: Builder, source: int, rows: int, columns: int) -> int:
    """Between the user's images, channel by channel, and the kernels', pixel by pixel."""
    if rows == 1 or columns == 1:
        return source
    return builder.add(Selection(source, columns, rows, 1, columns, 0))


@final
class Flatten(Layer):
    """An image as units, in the order of its (channels, height, width)."""

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        return transpose(builder, source, math.prod(shape[1:]), shape[0])


class Pool(Layer):
    maximum: ClassVar[bool]

    def __init__(self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> None:
        super().__init__()
        self._window = Window.of(kernel_size, kernel_size if stride is None else stride, padding)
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
    """The mean of each window, in which padding counts as zeros."""

    maximum = False


@final
class MaxPool2d(Pool):
    """Each window's unit of greatest mean, with that unit's variance and covariances."""

    maximum = True


@final
class BatchNorm(Layer):
    """Standardises each channel of an image, or each unit, and gives it a weight and a bias.

    Training goes by the batch's moments, and all else by `running_mean` and `running_var`.
    """

    weight_mean = Parameter()
    weight_var = Parameter()
    bias_mean = Parameter()
    bias_var = Parameter()
    running_mean = Parameter("centre_mean")
    running_var = Parameter("spread_mean")

    def __init__(self, channels: int, *, epsilon: float = 1e-5) -> None:
        super().__init__()
        self._channels = whole_number(channels, "channels", most=MAX_WIDTH)
        self._epsilon = real_number(epsilon, "epsilon", least=1e-30)

    def settings(self) -> State:
        return {"channels": self._channels, "epsilon": self._epsilon}

    def output_shape(self, shape: Shape) -> Shape:
        if shape[0] != self._channels:
            raise ValueError(f"takes {self._channels} channels but is given {shape[0]}")
        return shape

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("weight", "bias", "centre", "spread"), (self._channels,))

    def prior(self, rng: np.random.Generator, sampled: bool) -> dict[str, Array | float]:
        starts = {"weight": (1, 0.01), "bias": (0, 0.01), "centre": (0, 0), "spread": (1, 0)}
        return {
            f"{group}_{moment}": value
            for group, pair in starts.items()
            for moment, value in zip(("mean", "var"), pair, strict=True)
        }

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        slot = builder.add(Standardise(source, self._channels, self._epsilon), self)
        return builder.add(Rescale(slot, self._channels), self)


@final
class Residual(Layer):
    """layers(x) + x, or layers(x) + shortcut(x)."""

    def __init__(self, layers: Iterable[Layer], shortcut: Iterable[Layer] = ()) -> None:
        super().__init__()
        self.layers, self.shortcut = (
            tuple(layer.copy() for layer in checked_layers(part)) for part in (layers, shortcut)
        )
        if not self.layers:
            raise ValueError("A Residual needs at least one layer.")

    def settings(self) -> State:
        return {"layers": list(self.layers), "shortcut": list(self.shortcut)}

    def children(self) -> tuple[Layer, ...]:
        return self.layers + self.shortcut

    def input_shape(self) -> Shape | None:
        return next((layer.input_shape() for layer in self.layers if layer.shapes()), None)

    def output_shape(self, shape: Shape) -> Shape:
        result = shape_after(self.layers, shape, "has a mistake: its layer")
        skipped = shape_after(self.shortcut, shape, "has a mistake: its shortcut's layer")
        if result != skipped:
            raise ValueError(f"cannot add {result} to {skipped}; give it a shortcut that fits")
        return result

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        slots = (builder.chain(part, source, shape) for part in (self.layers, self.shortcut))
        earlier, later = sorted(slots)
        if earlier == later:
            raise ValueError(f"{self} has no layer that does anything.")
        return builder.add(Sum(later, earlier, source))
