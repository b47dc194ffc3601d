"""The shape of a dense layer or a convolution, for TAGI's layers and the variational ones."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._kernels.core.operation import Operation
from tagi_cy._kernels.ops.conv import Conv, ConvTranspose
from tagi_cy._kernels.ops.dense import Dense
from tagi_cy._utils.types import Array, State
from tagi_cy._utils.validation import whole_number
from tagi_cy.layers._base import MAX_WIDTH, Shape

Pair = int | tuple[int, int]


def sizes_of(value: Any, name: str, least: int, sides: int) -> tuple[int, ...]:
    if np.shape(value) not in ((), (sides,)):
        pair = " or a pair (down, across)" * (sides - 1)
        raise ValueError(f"{name} must be a number{pair}, not {value!r}.")
    each = value if np.ndim(value) else [value] * sides
    return tuple(whole_number(size, name, least, 4096) for size in each)


def one_or_each(sizes: tuple[int, ...]) -> int | tuple[int, ...]:
    return sizes if len(set(sizes)) > 1 else sizes[0]


def require_image(shape: Shape, sides: int) -> None:
    if len(shape) != 1 + sides:
        what, axes = ("an image", "height, width") if sides == 2 else ("a sequence", "length")
        given = shape if shape[1:] else f"{shape[0]} units"
        raise ValueError(
            f"takes {what} but is given {given}; use input_shape=(channels, {axes}), or Reshape"
        )


@dataclass(frozen=True)
class Window:
    """Each has a number for each side: one of a sequence, or two of an image."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    @classmethod
    def of(cls, size: Pair, stride: Pair, padding: Pair, sides: int = 2) -> Window:
        return cls(
            sizes_of(size, "kernel_size", 1, sides),
            sizes_of(stride, "stride", 1, sides),
            sizes_of(padding, "padding", 0, sides),
        )

    def positions(self, shape: Shape) -> tuple[int, ...]:
        """The sides of the output."""
        require_image(shape, len(self.size))
        sides = zip(shape[1:], self.size, self.stride, self.padding, strict=True)
        counts = tuple((n + 2 * pad - size) // stride + 1 for n, size, stride, pad in sides)
        if min(counts) < 1:
            given = " by ".join(map(str, shape[1:]))
            raise ValueError(f"has a window larger than its input of {given}")
        return counts

    def covered(self, shape: Shape, extra: tuple[int, ...]) -> tuple[int, ...]:
        """The sides of an input whose output has that shape, with `extra` pixels left over."""
        require_image(shape, len(self.size))
        sides = zip(shape[1:], self.size, self.stride, self.padding, extra, strict=True)
        counts = tuple((n - 1) * step + size - 2 * pad + more for n, size, step, pad, more in sides)
        if min(counts) < 1:
            raise ValueError(f"has so much padding that nothing is left of {shape}")
        return counts

    def on(self, shape: Shape) -> dict[str, int]:
        """As the kernels take it, to which a sequence is an image of one line."""
        names = "height width size_y size_x stride_y stride_x pad_y pad_x out_height out_width"
        pairs = shape[1:], self.size, self.stride, self.padding, self.positions(shape)
        lines = zip((1, 1, 1, 0, 1), pairs, strict=True)
        values = (value for line, pair in lines for value in (line, *pair)[-2:])
        return {"channels": shape[0]} | dict(zip(names.split(), values, strict=True))

    def settings(self) -> State:
        pairs = {"kernel_size": self.size, "stride": self.stride, "padding": self.padding}
        return {name: one_or_each(pair) for name, pair in pairs.items()}


@dataclass(frozen=True)
class Geometry:
    """From units to units, or with a window from channels to channels. With an
    `output_padding`, the convolution is transposed."""

    n_in: int
    n_out: int
    window: Window | None = None
    output_padding: tuple[int, ...] = ()

    @classmethod
    def dense(cls, n_inputs: int, n_outputs: int) -> Geometry:
        return cls(
            whole_number(n_inputs, "n_inputs", most=MAX_WIDTH),
            whole_number(n_outputs, "n_outputs", most=MAX_WIDTH),
        )

    @classmethod
    def conv(
        cls, in_channels: int, out_channels: int, window: Window, output_padding: Pair | None = None
    ) -> Geometry:
        extra: tuple[int, ...] = ()
        if output_padding is not None:
            extra = sizes_of(output_padding, "output_padding", 0, len(window.size))
            if any(np.greater_equal(extra, window.stride)):
                raise ValueError(f"output_padding must be below the stride, not {output_padding}.")
        return cls(
            whole_number(in_channels, "in_channels", most=MAX_WIDTH),
            whole_number(out_channels, "out_channels", most=MAX_WIDTH),
            window,
            extra,
        )

    def settings(self) -> State:
        if self.window is None:
            return {"n_inputs": self.n_in, "n_outputs": self.n_out}
        channels = {"in_channels": self.n_in, "out_channels": self.n_out}
        extra = {"output_padding": one_or_each(self.output_padding)} if self.output_padding else {}
        return channels | self.window.settings() | extra

    def input_shape(self) -> Shape | None:
        return None if self.window else (self.n_in,)

    def output_shape(self, shape: Shape) -> Shape:
        if self.window is None and len(shape) > 1:
            raise ValueError(f"takes units but is given an image {shape}; put Flatten() before it")
        positions: tuple[int, ...] = ()
        if self.window and self.output_padding:
            positions = self.window.covered(shape, self.output_padding)
        elif self.window:
            positions = self.window.positions(shape)
        if shape[0] != self.n_in:
            what = "channels" if self.window else "units"
            raise ValueError(f"takes {self.n_in} {what} but is given {shape[0]}")
        return (self.n_out, *positions)

    def operation(self, source: int, shape: Shape, copies: int = 1) -> Operation:
        """With that many times the outputs, side by side."""
        if self.window is None:
            return Dense(source, copies * self.n_out)
        if self.output_padding:
            window = self.window.on(self.output_shape(shape))
            return ConvTranspose(source, window, self.n_in, len(shape) == 3)
        return Conv(source, self.window.on(shape), copies * self.n_out, len(shape) == 3)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        size = self.window.size if self.window else ()
        channels = (self.n_in, self.n_out) if self.output_padding else (self.n_out, self.n_in)
        return {"weight": (*channels, *size), "bias": (self.n_out,)}

    def prior(self, rng: np.random.Generator, sampled: bool) -> dict[str, Array | float]:
        """Variances of order 1/inputs keep units of order one, and random means break the
        symmetry. A dense layer's wider biases spread its kinks over the inputs' range.

        Convolutions come in deep stacks, so their means keep the signal's size through a ReLU,
        and under TAGI their variances are small enough not to drown it.
        """
        shape = self.shapes()["weight"]
        inputs = self.n_in * math.prod(shape[2:])
        if self.window and self.output_padding:
            inputs = max(inputs // math.prod(self.window.stride), self.n_in)
        var = 1 / inputs
        weights, biases, share = (2, 0.3, 2 if sampled else 0.1) if self.window else (0.5, 3, 1)
        return {
            "weight_mean": rng.normal(0, (weights * var) ** 0.5, shape),
            "weight_var": share * var,
            "bias_mean": rng.normal(0, (biases * var) ** 0.5, self.n_out),
            "bias_var": 4 * share * var,
        }
