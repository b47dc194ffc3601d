"""Dense layers and convolutions with independent Gaussian parameters."""

from typing import final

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
    """A dense layer. `weight_mean` and `weight_var` are (n_outputs, n_inputs); `bias_mean` and
    `bias_var` are (n_outputs,)."""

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
    """A convolution, padded with zeros. Sizes are a number or a pair (down, across).
    `weight_mean` and `weight_var` are (out_channels, in_channels, down, across)."""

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
