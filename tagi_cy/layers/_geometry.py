"""The shape of a dense layer or a convolution, for TAGI's layers and the variational ones."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._kernels.core.operation import Operation
from tagi_cy._kernels.ops.conv import Conv
from tagi_cy._kernels.ops.dense import Dense
from tagi_cy._utils.types import Array, State
from tagi_cy._utils.validation import whole_number
from tagi_cy.layers._base import MAX_WIDTH, Shape

Pair = int | tuple[int, int]


def _pair(value: Any, name: str, least: int) -> tuple[int, int]:
    if np.shape(value) not in ((), (2,)):
        raise ValueError(f"{name} must be a number or a pair (down, across), not {value!r}.")
    down, across = value if np.ndim(value) else (value, value)
    return whole_number(down, name, least, 4096), whole_number(across, name, least, 4096)


def require_image(shape: Shape) -> None:
    if len(shape) != 3:
        raise ValueError(
            f"takes an image but is given {shape[0]} units; a network of images needs "
            "input_shape=(channels, height, width)"
        )


@dataclass(frozen=True)
class Window:
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]

    @classmethod
    def of(cls, size: Pair, stride: Pair, padding: Pair) -> Window:
        return cls(
            _pair(size, "kernel_size", 1), _pair(stride, "stride", 1), _pair(padding, "padding", 0)
        )

    def positions(self, shape: Shape) -> tuple[int, ...]:
        """The output's height and width."""
        require_image(shape)
        sides = zip(shape[1:], self.size, self.stride, self.padding, strict=True)
        counts = tuple((n + 2 * pad - size) // stride + 1 for n, size, stride, pad in sides)
        if min(counts) < 1:
            raise ValueError(f"has a window larger than its input of {shape[1]} by {shape[2]}")
        return counts

    def on(self, shape: Shape) -> dict[str, int]:
        """As the kernels take it."""
        names = "channels height width size_y size_x stride_y stride_x pad_y pad_x"
        values = *shape, *self.size, *self.stride, *self.padding, *self.positions(shape)
        return dict(zip([*names.split(), "out_height", "out_width"], values, strict=True))

    def settings(self) -> State:
        pairs = {"kernel_size": self.size, "stride": self.stride, "padding": self.padding}
        return {name: pair[0] if pair[0] == pair[1] else pair for name, pair in pairs.items()}


@dataclass(frozen=True)
class Geometry:
    """From units to units, or with a window from channels to channels."""

    n_in: int
    n_out: int
    window: Window | None = None

    @classmethod
    def dense(cls, n_inputs: int, n_outputs: int) -> Geometry:
        return cls(
            whole_number(n_inputs, "n_inputs", most=MAX_WIDTH),
            whole_number(n_outputs, "n_outputs", most=MAX_WIDTH),
        )

    @classmethod
    def conv(cls, in_channels: int, out_channels: int, window: Window) -> Geometry:
        return cls(
            whole_number(in_channels, "in_channels", most=MAX_WIDTH),
            whole_number(out_channels, "out_channels", most=MAX_WIDTH),
            window,
        )

    def settings(self) -> State:
        if self.window is None:
            return {"n_inputs": self.n_in, "n_outputs": self.n_out}
        return {"in_channels": self.n_in, "out_channels": self.n_out} | self.window.settings()

    def input_shape(self) -> Shape | None:
        return None if self.window else (self.n_in,)

    def output_shape(self, shape: Shape) -> Shape:
        if self.window is None and len(shape) > 1:
            raise ValueError(f"takes units but is given an image {shape}; put Flatten() before it")
        positions = self.window.positions(shape) if self.window else ()
        if shape[0] != self.n_in:
            what = "channels" if self.window else "units"
            raise ValueError(f"takes {self.n_in} {what} but is given {shape[0]}")
        return (self.n_out, *positions)

    def operation(self, source: int, shape: Shape, copies: int = 1) -> Operation:
        """With that many times the outputs, side by side."""
        if self.window is None:
            return Dense(source, copies * self.n_out)
        return Conv(source, self.window.on(shape), copies * self.n_out)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        size = self.window.size if self.window else ()
        return {"weight": (self.n_out, self.n_in, *size), "bias": (self.n_out,)}

    def prior(self, rng: np.random.Generator, sampled: bool) -> dict[str, Array | float]:
        """Variances of order 1/inputs keep units of order one, and random means break the
        symmetry. A dense layer's wider biases spread its kinks over the inputs' range.

        Convolutions come in deep stacks, so their means keep the signal's size through a ReLU,
        and under TAGI their variances are small enough not to drown it.
        """
        shape = self.shapes()["weight"]
        var = 1 / math.prod(shape[1:])
        weights, biases, share = (2, 0.3, 2 if sampled else 0.1) if self.window else (0.5, 3, 1)
        return {
            "weight_mean": rng.normal(0, (weights * var) ** 0.5, shape),
            "weight_var": share * var,
            "bias_mean": rng.normal(0, (biases * var) ** 0.5, self.n_out),
            "bias_var": 4 * share * var,
        }
