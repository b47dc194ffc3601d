"""Layers that move units about: reshaping, slicing, upsampling and any other fixed choice."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._kernels.ops.routing import Routing, Selection
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.layers._base import Builder, Layer, Shape, checked_shape
from tagi_cy.layers._geometry import Pair, one_or_each, require_image, sizes_of


def transpose(builder: Builder, source: int, rows: int, columns: int) -> int:
    """Between the user's images, channel by channel, and the kernels', pixel by pixel."""
    if rows == 1 or columns == 1:
        return source
    return builder.add(Selection(source, columns, rows, 1, columns, 0))


def numbered(shape: Shape) -> Indices:
    require_memory(100.0 * math.prod(shape), f"Moving {math.prod(shape):,} units", "Use fewer.")
    return np.arange(math.prod(shape)).reshape(shape)


def route(builder: Builder, source: int, shape: Shape, indices: Indices, weights: Array) -> int:
    """Σ weights[k] · x[indices[k]], where both are (terms, *result) and count x's units in the
    user's order. Terms that repeat a unit are merged, so that it gives its variance only once."""
    channel, pixel = np.divmod(indices, math.prod(shape[1:]))
    stored = np.moveaxis(pixel * shape[0] + channel, 1, -1).reshape(len(indices), -1)
    order = np.argsort(stored, axis=0, kind="stable")
    sources: Any = np.take_along_axis(stored, order, 0)
    factors: Any = np.take_along_axis(np.moveaxis(weights, 1, -1).reshape(stored.shape), order, 0)
    for k in np.flatnonzero((sources[1:] == sources[:-1]).any(axis=1)):
        repeats = sources[k + 1] == sources[k]
        factors[k + 1, repeats] += factors[k, repeats]
        factors[k, repeats] = 0
    return builder.add(Routing(source, sources, factors))


def along(
    axis: int, indices: Indices, weights: Array, terms: tuple[Indices, Array]
) -> tuple[Indices, Array]:
    """Follow a map's `terms` by one along an axis of its result, of (terms, length) arrays."""
    factors = np.expand_dims(weights, tuple(range(2, terms[0].ndim - axis)))
    require_memory(
        100.0 * terms[0].size / terms[0].shape[axis + 1] * indices.size, "It", "Use less."
    )
    taken: list[Any] = [np.take(a, indices, axis + 1) for a in terms]
    moved = (np.moveaxis(a, axis + 1, 0) for a in (taken[0], taken[1] * factors))
    first, second = (a.reshape(-1, *a.shape[2:]) for a in moved)
    return first, second


class Reshaping(Layer):
    """Keeps the units in the user's order."""

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        channels, *sides = self.output_shape(shape)
        if channels == shape[0]:
            return source
        flat = transpose(builder, source, math.prod(shape[1:]), shape[0])
        return transpose(builder, flat, channels, math.prod(sides))


@final
class Flatten(Reshaping):
    """An image as units, in the order of its (channels, height, width).

    Examples
    --------
    >>> layers = [tg.Conv2d(1, 2, 3), tg.Flatten(), tg.Linear(8, 1)]
    >>> tg.Network(layers, input_shape=(1, 4, 4)).n_outputs
    1
    """

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)


@final
class Reshape(Reshaping):
    """Each row's units in another shape, in NumPy's order.

    Parameters
    ----------
    shape : tuple of int
        (units,), (channels, length) or (channels, height, width).

    Examples
    --------
    >>> tg.Network([tg.Linear(3, 32), tg.Reshape((2, 4, 4)), tg.Conv2d(2, 1, 3)]).n_outputs
    4
    """

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self._shape = checked_shape(shape, "shape")

    def settings(self) -> State:
        return {"shape": self._shape}

    def output_shape(self, shape: Shape) -> Shape:
        if math.prod(shape) != math.prod(self._shape):
            raise ValueError(f"takes {math.prod(self._shape)} units but is given {shape}")
        return self._shape


class Routed(Layer):
    """A fixed linear map, in which each unit of the result has a few terms."""

    @abstractmethod
    def terms(self, shape: Shape) -> tuple[Indices, Array]:
        """The arguments of `route`."""

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        return route(builder, source, shape, *self.terms(shape))


@final
class Slice(Routed):
    """x[start:stop:step] along one axis of each row.

    Parameters
    ----------
    start, stop, step : int or None
        As in Python's slices.
    axis : int, default 0
        0 for the units or channels, and 1 or 2 for an image's sides.

    Examples
    --------
    >>> tg.Network([tg.Slice(1, 3)], input_shape=(4,)).predict_mean([[5, 6, 7, 8]])
    array([[6., 7.]])
    """

    def __init__(
        self, start: int | None, stop: int | None, step: int | None = None, *, axis: int = 0
    ) -> None:
        super().__init__()
        given = {"start": start, "stop": stop, "step": step}
        self._ends = {
            name: None if end is None else check.whole_number(end, name, least=-(2**62))
            for name, end in given.items()
        }
        self._axis = check.whole_number(axis, "axis", least=0, most=2)
        if step == 0:
            raise ValueError("step must not be zero.")

    def settings(self) -> State:
        return self._ends | {"axis": self._axis}

    def _kept(self, shape: Shape) -> range:
        return range(shape[self._axis] if self._axis < len(shape) else 0)[
            slice(*self._ends.values())
        ]

    def output_shape(self, shape: Shape) -> Shape:
        if not (kept := self._kept(shape)):
            raise ValueError(f"leaves nothing of {shape}")
        return (*shape[: self._axis], len(kept), *shape[self._axis + 1 :])

    def terms(self, shape: Shape) -> tuple[Indices, Array]:
        indices = np.take(numbered(shape), self._kept(shape), self._axis)[None]
        return indices, np.ones(indices.shape)


@final
class Upsample(Routed):
    """An image or a sequence, that many times as large.

    Parameters
    ----------
    scale : int or pair of int
        The factor along every side, or (down, across).
    mode : {"nearest", "linear"}, default "nearest"
        Repeat each pixel, or interpolate between the pixels' centres along each side. The second is
        PyTorch's "linear" or "bilinear", with ``align_corners=False``.

    Examples
    --------
    >>> tg.Network([tg.Upsample(2, "linear")], input_shape=(1, 2)).predict_mean([[0, 4]])
    array([[0., 1., 3., 4.]])
    """

    def __init__(self, scale: Pair, mode: Literal["nearest", "linear"] = "nearest") -> None:
        super().__init__()
        check.one_of(mode, "mode", ("nearest", "linear"))
        self._scale, self._mode = sizes_of(scale, "scale", 1, 2), mode

    def settings(self) -> State:
        return {"scale": one_or_each(self._scale), "mode": self._mode}

    def output_shape(self, shape: Shape) -> Shape:
        require_image(shape, 1 if len(shape) == 2 and len(set(self._scale)) == 1 else 2)
        return (shape[0], *(n * k for n, k in zip(shape[1:], self._scale, strict=False)))

    def terms(self, shape: Shape) -> tuple[Indices, Array]:
        terms: tuple[Indices, Array] = numbered(shape)[None], np.ones((1, *shape))
        for axis, (n, scale) in enumerate(zip(shape[1:], self._scale, strict=False), 1):
            centres = ((np.arange(n * scale) + 0.5) / scale - 0.5).clip(0, n - 1)
            if self._mode == "nearest":
                terms = along(axis, centres.round().astype(np.int64)[None], np.ones((1, 1)), terms)
            else:
                below, part = centres.astype(np.int64), centres % 1
                pairs = np.array([below, (below + 1).clip(0, n - 1)]), np.array([1 - part, part])
                terms = along(axis, *pairs, terms)
        return terms


@final
class Gather(Routed):
    """Any fixed choice of each row's units, or sums of them.

    It pads, permutes, repeats or interpolates where no other layer does.

    Parameters
    ----------
    indices : array_like of int
        For each unit of the result, its place in the flattened input. With `weights`, a first axis
        holds the terms of a sum.
    weights : array_like, optional
        Each term's factor, in the shape of `indices`.

    Examples
    --------
    >>> tg.Network([tg.Gather([2, 0, 0])], input_shape=(3,)).predict_mean([[5, 6, 7]])
    array([[7., 5., 5.]])
    >>> steps = tg.Gather([[1, 2], [0, 1]], weights=[[1, 1], [-1, -1]])
    >>> tg.Network([steps], input_shape=(3,)).predict_mean([[1, 4, 9]])
    array([[3., 5.]])
    """

    def __init__(self, indices: ArrayLike, weights: ArrayLike | None = None) -> None:
        super().__init__()
        self._indices: Any = np.array(indices)
        self._weights = None if weights is None else np.array(check.as_doubles(weights, "weights"))
        self._shape = checked_shape(
            self._indices.shape[weights is not None :], "The result's shape"
        )
        if (
            self._indices.dtype.kind not in "iu"
            or not self._indices.size
            or self._indices.min() < 0
        ):
            raise ValueError("indices must be whole numbers from zero on.")
        self._indices = self._indices.astype(np.int64, copy=False)
        self._last = int(self._indices.max())
        if self._weights is not None and (
            self._weights.shape != self._indices.shape or not np.isfinite(self._weights).all()
        ):
            raise ValueError(f"weights must be finite, and of the shape {self._indices.shape}.")

    def settings(self) -> State:
        return {"indices": self._indices, "weights": self._weights}

    def output_shape(self, shape: Shape) -> Shape:
        if self._last >= math.prod(shape):
            raise ValueError(f"takes unit {self._last} but is given {shape}")
        return self._shape

    def terms(self, shape: Shape) -> tuple[Indices, Array]:
        if self._weights is None:
            return self._indices[None], np.ones((1, *self._shape))
        return self._indices, self._weights

    def __repr__(self) -> str:
        return f"Gather(<{' by '.join(map(str, self._indices.shape))}>)"
