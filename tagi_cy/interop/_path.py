"""The layers that lead from a network's input to some of its units. Paths form a tree, and where
two of them meet again, what they do not have in common becomes the branches of one layer."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tagi_cy._core.compile import MAX_LAYERS
from tagi_cy._network import Network, at_means
from tagi_cy._utils.types import Array
from tagi_cy.layers import Activation, Concatenate, Flatten, Layer, Linear, Reshape, Residual
from tagi_cy.layers._base import Shape, shape_after, walk
from tagi_cy.layers._linear import Affine, Transposed
from tagi_cy.layers._normalisation import Rescale, Scaled
from tagi_cy.layers._routing import Reshaping

_serials = itertools.count()


class UnsupportedError(ValueError):
    def __init__(self, what: object) -> None:
        super().__init__(f"tagi_cy has no layer for {what}.")
        self.what = what


def require(owner: object, **settings: tuple[Any, Any]) -> None:
    """Each is (given, the only value that has a layer)."""
    for name, (given, wanted) in settings.items():
        if np.any(np.asarray(given) != wanted):
            raise UnsupportedError(f"{owner} with {name}={given!r}")


def filled(layer: Affine | Scaled, weights: Any, biases: Any) -> Layer:
    layer.weight_mean, layer.bias_mean = weights, 0.0 if biases is None else biases
    return layer


def linear(weights: Array, biases: Any) -> Layer:
    """`weights` is (out, in)."""
    return filled(Linear(weights.shape[1], len(weights)), weights, biases)


def _by_channel(*arrays: Array) -> list[Array] | None:
    """If none of them varies over the pixels."""
    tables = [a.reshape(len(a), -1) for a in arrays]
    return [t[:, 0] for t in tables] if all((t == t[:, :1]).all() for t in tables) else None


class Path:
    def __init__(
        self, shape: Shape, parent: Path | None = None, layer: Layer | None = None
    ) -> None:
        self.shape, self.size, self.parent, self.layer = shape, math.prod(shape), parent, layer
        self.serial = next(_serials)
        self.count: int = parent.count + len(list(walk([layer]))) if parent and layer else 0
        self._joins: dict[Path, tuple[Path, int, int]] = {}
        if self.count > MAX_LAYERS:
            raise UnsupportedError(f"a graph that comes to more than {MAX_LAYERS} layers")

    def then(self, layer: Layer) -> Path:
        return Path(shape_after([layer], self.shape), self, layer)

    def instead(self, layer: Layer) -> Path:
        """With that in place of the last layer."""
        assert self.parent is not None
        return self.parent.then(layer)

    def reshaped(self, shape: Shape) -> Path:
        if shape == self.shape:
            return self
        if self.parent and isinstance(self.layer, Reshaping):
            return self.parent.reshaped(shape)
        return self.then(Reshape(shape) if shape[1:] else Flatten())

    def absorbing(self, scale: Array, shift: Array) -> Path | None:
        """With each unit's scale and shift folded into the last layer, if it can take them."""
        last = self.layer
        if not isinstance(last, Affine | Scaled):
            return None
        if last.bias_mean.shape != self.shape:
            if (reduced := _by_channel(scale, shift)) is None:
                return None
            scale, shift = reduced
        axis = isinstance(last, Transposed)
        factors = np.expand_dims(scale, tuple(range(scale.ndim, last.weight_mean.ndim - axis)))
        twin = type(last)(**last.settings())
        return self.instead(
            filled(twin, last.weight_mean * factors, last.bias_mean * scale + shift)
        )

    def rescaled(self, scale: Array, shift: Array) -> Path:
        if (scale == 1).all() and not shift.any():
            return self
        weights, biases = _by_channel(scale, shift) or (scale, shift)
        return self.absorbing(scale, shift) or self.then(
            filled(Rescale(weights.shape), weights, biases)
        )

    def _ancestors(self) -> list[Path]:
        """From the input to this one."""
        paths = [self]
        while paths[-1].parent:
            paths.append(paths[-1].parent)
        return paths[::-1]

    def _fork(self, other: Path) -> tuple[Path, list[Any], list[Any]]:
        """The last path that both pass, and the layers of each after it."""
        ours, theirs = self._ancestors(), other._ancestors()
        shared = sum(a is b for a, b in zip(ours, theirs, strict=False))
        return ours[shared - 1], *([p.layer for p in each[shared:]] for each in (ours, theirs))  # type: ignore[return-value]

    def plus(self, other: Path) -> Path:
        if other is self:
            return self.rescaled(np.full(self.shape, 2.0), np.zeros(self.shape))
        fork, *branches = self._fork(other)
        return fork.then(Residual(*sorted(branches, key=len, reverse=True)))

    def beside(self, other: Path) -> tuple[Path, int, int]:
        """A path with the units of both, and where each one's start in it."""
        if other not in self._joins:
            pair = self, other
            if self.shape[1:] != other.shape[1:]:
                pair = self.reshaped((self.size,)), other.reshaped((other.size,))
            fork, *branches = pair[0]._fork(pair[1])
            path = _stacked(fork, *branches) or fork.then(Concatenate(branches))
            self._joins[other], other._joins[self] = (path, 0, self.size), (path, self.size, 0)
        return self._joins[other]

    def network(self) -> Network:
        start, *paths = self._ancestors()
        layers: list[Any] = [path.layer for path in paths]
        if all(isinstance(layer, Reshaping) for layer in layers):
            layers.append(filled(Rescale(self.shape[0]), 1, 0))
        return at_means(layers, start.shape, None)


def _stacked(fork: Path, *branches: list[Layer]) -> Path | None:
    """Two dense layers with the same activation are one, whose covariance is then exact."""
    if len(fork.shape) > 1:
        return None
    parts, ends = [], []
    for branch in branches:
        if branch and isinstance(first := branch[0], Linear):
            parts.append((first.weight_mean, first.bias_mean))
        ends.append(branch[bool(branch) and isinstance(branch[0], Linear) :])
    same = repr(ends[0]) == repr(ends[1]) and all(isinstance(a, Activation) for a in ends[0])
    if len(parts) < 2 or not same:
        return None
    path = fork.then(linear(*map(np.concatenate, zip(*parts, strict=True))))
    for layer in ends[0]:
        path = path.then(layer)
    return path


def joined(paths: Sequence[Path]) -> tuple[Path, dict[Path, int]]:
    """One path with the units of all, and where each one's start. Of several, the oldest are joined
    first, so that a dense block reuses its earlier joins; and a bare input last, so that the
    features of it can be stacked."""
    order = list(paths)
    if len(order) > 2:
        order.sort(key=lambda path: (not path.parent and not path._joins, path.serial))
    whole, starts = order[0], {order[0]: 0}
    for path in order[1:]:
        whole, old, new = whole.beside(path)
        starts = {each: start + old for each, start in starts.items()} | {path: new}
    return whole, starts
