"""A tensor of another library's graph, as the layers that lead to it from the input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tagi_cy._network import Network, at_means
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.types import Array
from tagi_cy.layers import AvgPool2d, BatchNorm, Conv2d, Flatten, Layer, Linear, Residual
from tagi_cy.layers._base import Shape, shape_after
from tagi_cy.layers._linear import Affine


class UnsupportedError(ValueError):
    def __init__(self, what: object) -> None:
        super().__init__(f"tagi_cy has no layer for {what}.")


def require(owner: object, **settings: tuple[Any, Any]) -> None:
    """Each is (given, the only value that has a layer)."""
    for name, (given, wanted) in settings.items():
        if np.any(np.asarray(given) != wanted):
            raise UnsupportedError(f"{owner} with {name}={given!r}")


def _filled(layer: Affine, weights: Array, biases: Any) -> Affine:
    layer.weight_mean, layer.bias_mean = weights, 0.0 if biases is None else biases
    return layer


@dataclass(frozen=True)
class Path:
    start: Shape
    layers: tuple[Layer, ...] = ()
    # A scale and a shift by channel that wait to be folded into the next dense layer.
    pending: tuple[Array, Array] | None = None

    @property
    def shape(self) -> Shape:
        return shape_after(self.layers, self.start)

    def with_scaling(self) -> Path:
        if self.pending is None:
            return self
        if len(self.shape) == 1:
            require_memory(40.0 * self.shape[0] ** 2, "A layer that scales each unit", "Use fewer.")
            return self.dense(np.eye(self.shape[0]), None)
        layer = BatchNorm(self.shape[0], epsilon=1e-30)
        layer.weight_mean, layer.bias_mean = self.pending
        return Path(self.start, (*self.layers, layer))

    def then(self, layer: Layer) -> Path:
        path = Path(self.start, (*self.with_scaling().layers, layer))
        shape_after(path.layers, path.start)
        return path

    def dense(self, weights: Array, biases: Any) -> Path:
        """`weights` is (out, in)."""
        if len(self.shape) > 1:
            raise UnsupportedError("a dense layer along one side of an image")
        if self.pending is not None:
            scale, shift = self.pending
            weights, biases = weights * scale, weights @ shift + (0 if biases is None else biases)
        layer = _filled(Linear(weights.shape[1], len(weights)), weights, biases)
        return replace(self, pending=None).then(layer)

    def conv(self, weights: Array, biases: Any, stride: Any, padding: Any) -> Path:
        n_out, n_in, down, across = weights.shape
        return self.then(
            _filled(Conv2d(n_in, n_out, (down, across), stride, padding), weights, biases)
        )

    def affine(self, scale: Any = 1.0, shift: Any = 0.0) -> Path:
        """By channel. It is folded into a neighbouring layer where there is one."""
        scale, shift = (
            np.broadcast_to(np.ravel(a), self.shape[:1]).astype(float) for a in (scale, shift)
        )
        last = self.layers[-1] if self.layers else None
        if isinstance(last, Affine):
            weights = (last.weight_mean.T * scale).T
            twin = _filled(type(last)(**last.settings()), weights, last.bias_mean * scale + shift)
            return Path(self.start, (*self.layers[:-1], twin))
        old_scale, old_shift = self.pending or (1, 0)
        return replace(self, pending=(old_scale * scale, old_shift * scale + shift))

    def normalised(self, weight: Any, bias: Any, mean: Array, var: Array, epsilon: float) -> Path:
        scale = (1 if weight is None else weight) / np.sqrt(var + epsilon)
        return self.affine(scale, (0 if bias is None else bias) - mean * scale)

    def averaged(self) -> Path:
        if len(self.shape) != 3:
            raise UnsupportedError("a mean over anything but an image's pixels")
        return self.then(AvgPool2d((self.shape[1], self.shape[2])))

    def reshaped(self, shape: Sequence[int]) -> Path:
        """To that shape of one row, in which a side may be −1."""
        if tuple(shape) == self.shape:
            return self
        if tuple(shape) not in ((-1,), (math.prod(self.shape),)):
            raise UnsupportedError(f"reshaping {self.shape} to {tuple(shape)}")
        return self if len(self.shape) == 1 else self.then(Flatten())

    def plus(self, other: Path) -> Path:
        """What the two have in common, and then a residual block."""
        short, long = sorted((self.with_scaling().layers, other.with_scaling().layers), key=len)
        shared = next((k for k, layer in enumerate(short) if layer is not long[k]), len(short))
        if shared == len(long):
            return self.affine(2.0)
        return Path(self.start, long[:shared]).then(Residual(long[shared:], short[shared:]))

    def network(self) -> Network:
        return at_means(self.with_scaling().layers, self.start, None)


def _by_channel(x: Path, constant: Any) -> Any:
    if isinstance(constant, Path):
        raise UnsupportedError("a product or quotient of two tensors")
    sides = np.shape(constant)[::-1] + (1,) * len(x.shape)  # as broadcasting lines them up
    if math.prod(sides) != sides[len(x.shape) - 1]:
        raise UnsupportedError("arithmetic with a constant that varies over the rows or an image")
    return constant


def _add(a: Any, b: Any) -> Path:
    x, other = (a, b) if isinstance(a, Path) else (b, a)
    return (
        Path.plus(x, other) if isinstance(other, Path) else Path.affine(x, 1, _by_channel(x, other))
    )


def _multiply(a: Any, b: Any) -> Any:
    x, other = (a, b) if isinstance(a, Path) else (b, a)
    return x.affine(_by_channel(x, other)) if isinstance(x, Path) else a * b


def _divide(a: Any, b: Any) -> Path:
    if isinstance(b, Path):
        raise UnsupportedError("a division by a tensor")
    return Path.affine(a, 1 / _by_channel(a, b))


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, _multiply(b, -1)),
    "mul": _multiply,
    "div": _divide,
}
