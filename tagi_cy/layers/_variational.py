"""Layers that output a draw from a Gaussian whose mean and std they compute (equation 6)."""

import math
from typing import final

import numpy as np

from tagi_cy._kernels.ops.randomness import Sample
from tagi_cy._kernels.ops.routing import Selection
from tagi_cy._utils.types import Array, State
from tagi_cy._utils.validation import real_number
from tagi_cy.layers._activations import Activation, checked_activation
from tagi_cy.layers._base import Binding, Builder, Layer, Parameter, Shape
from tagi_cy.layers._geometry import Geometry, Pair, Window
from tagi_cy.layers._linear import Conv2d, Linear, Weighted


class Variational(Weighted):
    """output_activation(mean_activation(L(x)) + std_activation(L′(x)) · ε), for standard normal ε.

    L has `weight` and `bias`, and L′ `std_weight` and `std_bias`. An activation of None is the
    identity. L′ starts at `initial_std` times the size of L. A number for `std` takes its
    place (equation 13).
    """

    weight = Parameter("weight_mean")
    bias = Parameter("bias_mean")
    std_weight = Parameter("std_weight_mean")
    std_bias = Parameter("std_bias_mean")

    def __init__(
        self,
        geometry: Geometry,
        activations: tuple[Activation | None, ...],
        std: float | None,
        initial_std: float,
    ) -> None:
        super().__init__(geometry)
        names = "mean_activation", "std_activation", "output_activation"
        self._activations = {
            name: None if given is None else checked_activation(given, name)
            for name, given in zip(names, activations, strict=True)
        }
        self._std = None if std is None else real_number(std, "std", least=0)
        self._initial_std = real_number(initial_std, "initial_std", least=1e-12)
        if std is not None and self._activations["std_activation"]:
            raise ValueError("A layer with a constant std takes no std_activation.")

    @property
    def std(self) -> float | None:
        """The constant std, or None if it is learned."""
        return self._std

    def settings(self) -> State:
        return (
            super().settings()
            | self._activations
            | {"std": self._std, "initial_std": self._initial_std}
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().shapes()
        return shapes | {f"std_{name}": shapes[name] for name in shapes if self._std is None}

    def prior(self, rng: np.random.Generator, sampled: bool) -> dict[str, Array | float]:
        """A softplus or sigmoid gives a small std from below zero."""
        values, other, size = (
            super().prior(rng, sampled),
            super().prior(rng, sampled),
            self._initial_std,
        )
        activation = self._activations["std_activation"]
        logarithmic = activation is not None and activation.family in ("softplus", "sigmoid")
        other["bias_mean"] = math.log(size) if logarithmic else other["bias_mean"] * size
        other["weight_mean"] *= size
        return values | {f"std_{name}": other[name] for name in other if self._std is None}

    def at_mean(self) -> list[Layer]:
        """The plain layers that it is at ε = 0."""
        plain: Layer = (Conv2d if self.geometry.window else Linear)(**self.geometry.settings())
        plain.arrays = {name: a for name, a in self.arrays.items() if not name.startswith("std")}
        after = self._activations["mean_activation"], self._activations["output_activation"]
        return [plain, *filter(None, after)]

    def _activate(self, builder: Builder, name: str, slot: int, marginal: bool = False) -> int:
        if (activation := self._activations[f"{name}_activation"]) is None:
            return slot
        operation = activation.operation(slot)
        operation.marginal = marginal
        return builder.add(operation)

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        channels, *sides = self.output_shape(shape)
        fused = self._std is None and not builder.moments
        std = None
        if self._std is None:
            # Draws need both sub-layers in one product. Moments need only the std's variances.
            product = self.geometry.operation(source, shape, 1 + fused)
            product.marginal = not fused
            both = std = builder.add(product, self if fused else None)
            builder.bindings += [
                Binding(self, f"std_{name}", product, name, channels * fused)
                for name in ("weight", "bias")
            ]
            halves = 1, math.prod(sides), channels, 2 * channels
            if fused:
                std = builder.add(Selection(both, *halves, channels))
            std = self._activate(builder, "std", std, marginal=not fused)
        if fused:
            mean = builder.add(Selection(both, *halves, 0))
        else:
            mean = builder.add(self.geometry.operation(source, shape), self)
        mean = self._activate(builder, "mean", mean)
        drawn = builder.add(Sample(mean, std, (self._std or 0) * builder.noisy))
        return self._activate(builder, "output", drawn)


@final
class VariationalLinear(Variational):
    """A dense layer that draws its outputs.

    It gives output_activation(mean_activation(L(x)) + std_activation(L′(x)) · ε), for standard
    normal ε.

    Parameters
    ----------
    n_inputs, n_outputs : int
        The numbers of units before and after it.
    mean_activation, std_activation, output_activation : Activation, optional
        Each is the identity by default.
    std : float, optional
        A constant std, in place of the learned one.
    initial_std : float, default 0.1
        The starting size of L′, over that of L.

    Attributes
    ----------
    weight, bias, std_weight, std_bias : ndarray
        Of L and of L′, in the shapes that `Linear` has.

    Examples
    --------
    >>> tg.VariationalNetwork([tg.VariationalLinear(3, 2)]).layers[0].std_weight.shape
    (2, 3)
    """

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        *,
        mean_activation: Activation | None = None,
        std_activation: Activation | None = None,
        output_activation: Activation | None = None,
        std: float | None = None,
        initial_std: float = 0.1,
    ) -> None:
        activations = mean_activation, std_activation, output_activation
        super().__init__(Geometry.dense(n_inputs, n_outputs), activations, std, initial_std)


@final
class VariationalConv2d(Variational):
    """A convolution that draws its outputs.

    It gives output_activation(mean_activation(L(x)) + std_activation(L′(x)) · ε), for standard
    normal ε.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding
        As for `Conv2d`.
    mean_activation, std_activation, output_activation : Activation, optional
        Each is the identity by default.
    std : float, optional
        A constant std, in place of the learned one.
    initial_std : float, default 0.1
        The starting size of L′, over that of L.

    Attributes
    ----------
    weight, bias, std_weight, std_bias : ndarray
        Of L and of L′, in the shapes that `Conv2d` has.

    Examples
    --------
    >>> tg.VariationalNetwork([tg.VariationalConv2d(1, 2, 3)], input_shape=(1, 4, 4)).n_outputs
    8
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        mean_activation: Activation | None = None,
        std_activation: Activation | None = None,
        output_activation: Activation | None = None,
        std: float | None = None,
        initial_std: float = 0.1,
    ) -> None:
        geometry = Geometry.conv(in_channels, out_channels, Window.of(kernel_size, stride, padding))
        super().__init__(
            geometry, (mean_activation, std_activation, output_activation), std, initial_std
        )
