"""Another library's tensor, as a view of a path's units.

A graph is followed on one row, or on copies of it, so its rows are an axis like any other. An
operator that only moves entries is run by its own library, on the entries' numbers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

import numpy as np
lazy from scipy.sparse import csr_array

from tagi_cy._network import Network
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.types import Array, Indices
from tagi_cy.interop._path import Path, UnsupportedError, filled, joined, linear
from tagi_cy.layers import Conv1d, Gather, Layer, Linear
from tagi_cy.layers._base import Shape
from tagi_cy.layers._routing import numbered

# With so few inputs or outputs, a dense layer is the fastest way to choose and scale units.
NARROW = 32


def once[**P](
    function: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Where the first axis holds copies of a row, work on one of them."""

    @functools.wraps(function)
    def on_one_row(x: Tensor, /, *arguments: P.args, **options: P.kwargs) -> Tensor:
        if not x.repeats:
            return function(x, *arguments, **options)
        result = function(x.view(lambda a: a[:1]), *arguments, **options)
        return result.broadcast((x.shape[0], *result.shape[1:]))

    return on_one_row


class Tensor:
    """scale · units[index] + shift. All three have the tensor's shape, and the units are counted in
    the user's order. `traces` and `relatives` are for `_elementwise`."""

    def __init__(self, path: Path, index: Indices, scale: Any = 1.0, shift: Any = 0.0) -> None:
        self.path = path
        self.index, self.scale, self.shift = np.broadcast_arrays(index, scale, shift)
        self.shape: Shape = self.index.shape
        self.ndim, self.size = self.index.ndim, self.index.size
        require_memory(100.0 * self.size, f"A tensor of the shape {self.shape}", "Use fewer units.")
        self.traces: dict[Tensor, Array] = {}
        self.relatives: list[tuple[Tensor, Array]] = []
        self._paths: dict[Shape, Path] = {}

    @classmethod
    def of(cls, path: Path, shape: Shape | None = None) -> Tensor:
        return cls(path, numbered(shape or (1, *path.shape)))

    @classmethod
    def input(cls, shape: Shape) -> Tensor:
        """A network takes rows of up to three axes, and others flattened."""
        path = Path(shape[1:] if 1 < len(shape) < 5 else (math.prod(shape[1:]),))
        return cls.of(path, (1, *shape[1:])).broadcast(shape)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.index, self.scale, self.shift

    @property
    def repeats(self) -> bool:
        return self.ndim > 1 and self.shape[0] > 1 and all((a == a[0]).all() for a in self.arrays)

    def view(self, move: Callable[[Any], Any]) -> Tensor:
        return Tensor(self.path, *map(move, self.arrays))

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        return self.view(lambda a: a.reshape(shape))

    def broadcast(self, shape: Shape) -> Tensor:
        return self if shape == self.shape else self.view(lambda a: np.broadcast_to(a, shape))

    def _by_unit(self) -> tuple[Array, Array] | None:
        """Each unit's scale and shift, if the tensor has every unit, and always with the same."""
        scale, shift = np.full((2, self.path.size), np.nan)
        scale[self.index], shift[self.index] = self.scale, self.shift
        agree = (scale[self.index] == self.scale).all() and (shift[self.index] == self.shift).all()
        if not agree or np.isnan(scale).any():
            return None
        return scale.reshape(self.path.shape), shift.reshape(self.path.shape)

    def affine(self, scale: Any = 1.0, shift: Any = 0.0) -> Tensor:
        result = Tensor(self.path, self.index, self.scale * scale, self.shift * scale + shift)
        path = (by_unit := result._by_unit()) and self.path.absorbing(*by_unit)
        return Tensor(path, result.index) if path else result

    def _matrix(self) -> Any:
        """(entries, units)."""
        places = np.arange(self.size), self.index.ravel()
        return csr_array((self.scale.ravel(), places), (self.size, self.path.size))

    def as_path(self, shape: Shape) -> Path:
        """The entries, in order, as units of that shape."""
        if shape not in self._paths:
            self._paths[shape] = self._laid_out(shape)
        return self._paths[shape]

    def _laid_out(self, shape: Shape) -> Path:
        path = self.path
        index, scale, shift = (a.reshape(shape) for a in self.arrays)
        in_order = np.array_equal(index.ravel(), np.arange(path.size))
        if in_order and (scale == 1).all() and not shift.any():
            return path.reshaped(shape)
        if isinstance(last := path.layer, Linear) and (
            self.size <= path.size or last.n_inputs <= NARROW
        ):
            weights, biases = (self._matrix() @ a for a in (last.weight_mean, last.bias_mean))
            return path.instead(linear(weights, biases + shift.ravel())).reshaped(shape)
        if len(path.shape) == 1 and min(path.size, self.size) <= NARROW:
            return path.then(linear(self._matrix().toarray(), shift.ravel())).reshaped(shape)
        if in_order:
            return path.reshaped(shape).rescaled(scale, shift)
        return path.then(Gather(index[None], scale[None])).rescaled(np.ones(shape), shift)

    def _usual_shape(self) -> Shape:
        is_image = self.ndim in (3, 4) and self.shape[0] == 1 and len(self.path.shape) > 1
        return self.shape[1:] if is_image else (self.size,)

    @once
    def settled(self) -> Tensor:
        """The same, on units that have its shape."""
        if self.ndim not in (3, 4) or self.shape[0] > 1:
            return self
        units = Tensor(self.path, self.index, self.scale != 0)
        return Tensor(units.as_path(self.shape[1:]), numbered(self.shape), self.scale, self.shift)

    @once
    def activated(self, layer: Layer) -> Tensor:
        if by_unit := self._by_unit():
            units = Tensor(self.path, numbered(self.path.shape), *by_unit)
            return Tensor(units.as_path(self.path.shape).then(layer), self.index)
        return Tensor.of(self.as_path(self._usual_shape()).then(layer), self.shape)

    def plus(self, other: Tensor) -> Tensor:
        shape = np.broadcast_shapes(self.shape, other.shape)
        a, b = self.broadcast(shape), other.broadcast(shape)
        if a.path is b.path and (a.index == b.index).all():
            return Tensor(a.path, a.index, a.scale + b.scale, a.shift + b.shift)
        if a.repeats and b.repeats:
            return a.view(lambda x: x[:1]).plus(b.view(lambda x: x[:1])).broadcast(shape)
        # The sum keeps the layout of a term that has all its path's units once.
        for term in a, b:
            order, layout = np.argsort(term.index, axis=None), term.path.shape
            if np.array_equal(term.index.ravel()[order], np.arange(term.path.size)):
                a, b = (each.view(lambda x, k=order: x.ravel()[k]) for each in (a, b))  # type: ignore[misc]
                return Tensor(a.as_path(layout).plus(b.as_path(layout)), term.index)
        layout = a._usual_shape()
        return Tensor.of(a.as_path(layout).plus(b.as_path(layout)), shape)

    def across(self, axes: Sequence[int], layer: Layer) -> Tensor:
        """Through a layer to which those axes are the channels. If it changes their number, there
        is one such axis."""
        front = range(len(axes))
        x = self.view(lambda a: np.moveaxis(a, axes, front))
        channels = math.prod(x.shape[: len(axes)])
        sides = [n for n in x.shape[len(axes) :] if n > 1]
        if len(sides) > 2 or isinstance(layer, Conv1d):
            sides = [x.size // channels]
        path = x.as_path((channels, *sides)).then(layer)
        shape = x.shape if path.size == x.size else (path.shape[0], *x.shape[1:])
        return Tensor(path, np.moveaxis(numbered(shape), front, axes))

    @once
    def dense(self, weights: Array, biases: Any = 0.0) -> Tensor:
        """Along the last axis. `weights` is (out, in)."""
        n_out, n_in = weights.shape
        if n_in != self.shape[-1]:
            raise ValueError(f"Weights for {n_in} inputs do not fit the shape {self.shape}.")
        if self.size > n_in:
            return self.across([-1], filled(Conv1d(n_in, n_out, 1), weights[..., None], biases))
        x = self
        if len(self.path.shape) > 1 and self.size < self.path.size:
            x = Tensor.of(self.as_path((n_in,)))
        require_memory(24.0 * n_out * x.path.size, "A dense layer", "Use fewer units.")
        layer = linear(weights @ x._matrix(), weights @ x.shift.ravel() + biases)
        return Tensor.of(x.path.reshaped((x.path.size,)).then(layer), (*self.shape[:-1], n_out))

    def network(self, rows: int) -> Network:
        """With this as its output, when its input had that many rows."""
        by_row = self.reshaped((rows, -1)) if self.size % rows == 0 else None
        if by_row is None or not (rows == 1 or by_row.repeats):
            raise UnsupportedError("an output that varies over the rows, or mixes them")
        row = by_row.view(lambda a: a[0])
        return row.as_path(self.path.shape if row.size == self.path.size else row.shape).network()


def moved(move: Callable[[list[Array]], Sequence[Any]], operands: Sequence[Any]) -> list[Any]:
    """The results of an operator that only copies entries of its operands, or fills in zeros."""
    ends = np.cumsum([1, *(each.size for each in operands)])
    numbers = [
        np.arange(start, start + each.size, dtype=float).reshape(each.shape)
        for start, each in zip(ends, operands, strict=False)
    ]
    results = []
    for result in move(numbers):
        places = np.asarray(result).astype(np.int64)
        same = (x for x, own in zip(operands, numbers, strict=True) if np.array_equal(own, places))
        results.append(next(same, None))
        if results[-1] is None:
            results[-1] = _picked(operands, places, np.searchsorted(ends, places, "right") - 1)
    return results


def _picked(operands: Sequence[Any], places: Indices, owners: Indices) -> Any:
    is_used = np.bincount(owners.ravel() + 1, minlength=len(operands) + 1)[1:] > 0
    used = {k: x for k, x in enumerate(operands) if isinstance(x, Tensor) and is_used[k]}
    if len({x.path for x in used.values()}) > 1:
        used = {k: x.settled() for k, x in used.items()}
    path, starts = (
        joined(list(dict.fromkeys(x.path for x in used.values()))) if used else (None, {})
    )
    parts: list[tuple[Any, ...]] = [(0, 0.0, 0.0)]
    for k, each in enumerate(operands):
        if x := used.get(k):
            parts.append((x.index + starts[x.path], x.scale, x.shift))
        else:
            zeros = np.zeros(each.shape, np.int64)
            parts.append((zeros, zeros, zeros if isinstance(each, Tensor) else each))
    index, scale, shift = (np.concatenate(a, axis=None)[places] for a in zip(*parts, strict=True))
    return Tensor(path, index, scale, shift) if path else shift
