"""Products, convolutions, pools and normalisations of tensors, as the libraries define them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.linalg import block_diag

from tagi_cy import layers
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.types import Array
from tagi_cy.interop._path import UnsupportedError, filled, require
from tagi_cy.interop._tensor import Tensor, moved, once
from tagi_cy.layers._routing import along, numbered


class Window(NamedTuple):
    """Each has a number for each side. `before` and `after` are the padding."""

    size: Any
    stride: Any
    dilation: Any
    before: Any
    after: Any

    @classmethod
    def of(cls, x: Tensor, *settings: Any) -> Window:
        if x.ndim not in (3, 4) or (x.shape[0] > 1 and not x.repeats):
            raise UnsupportedError(f"a window on a tensor of the shape {x.shape}")
        return cls(*(np.broadcast_to(each, x.ndim - 2).astype(int) for each in settings))

    @property
    def is_even(self) -> bool:
        return bool((self.before == self.after).all() and (self.before >= 0).all())

    def arguments(self) -> list[Any]:
        """Of a layer."""
        return [a.squeeze().tolist() for a in (self.size, self.stride, self.before)]


def _through(x: Tensor, layer: layers.Layer) -> Tensor:
    return Tensor.of(x.as_path(x.shape[1:]).then(layer))


def _padded(x: Tensor, before: Any, after: Any, mode: Any = "constant") -> Tensor:
    """Less than nothing crops."""
    ends = [(0, 0), (0, 0), *zip(before, after, strict=True)]
    kept = tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in ends)
    require_memory(
        100.0 * np.prod(np.add(x.shape, np.sum(ends, 1)), dtype=float), "It", "Pad less."
    )
    result: Tensor = moved(lambda a: [np.pad(a[0], np.maximum(ends, 0), mode)[kept]], [x])[0]
    return result


def product(a: Any, b: Any) -> Any:
    """a @ b, where at least one of them is a constant matrix or vector."""
    if not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        return a @ b
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        raise UnsupportedError("a product of two tensors")
    x, matrix = (a, b) if isinstance(a, Tensor) else (b, a)
    if math.prod(matrix.shape[:-2]) > 1 and (matrix != matrix[(0,) * (matrix.ndim - 2)]).any():
        raise UnsupportedError("a product with a stack of different matrices")
    stack, matrix = matrix.shape[:-2], matrix[(0,) * (matrix.ndim - 2)]
    turn = x is b and x.ndim > 1
    if stack:
        x = x.broadcast((*np.broadcast_shapes(stack, x.shape[:-2]), *x.shape[-2:]))
    y: Tensor = x.view(np.matrix_transpose) if turn else x
    y = y.dense(np.atleast_2d(matrix.T if isinstance(a, Tensor) else matrix))
    if matrix.ndim == 1:
        return y.view(lambda entries: entries[..., 0])
    return y.view(np.matrix_transpose) if turn else y


def _plain_kernel(weights: Array, groups: int, dilation: Any) -> Array:
    """With zeros between the groups, and in a dilated kernel's gaps."""
    sides = (np.array(weights.shape[2:]) - 1) * dilation + 1
    shape = len(weights), groups * weights.shape[1], *sides
    require_memory(40.0 * np.prod(shape, dtype=float), "A kernel", "Dilate it less.")
    kernel, own = (
        np.zeros(shape),
        block_diag(*[np.ones((len(weights) // groups, shape[1] // groups))] * groups),
    )
    taps: Any = ..., *(slice(None, None, step) for step in dilation)
    kernel[taps][own > 0] = weights.reshape(-1, *weights.shape[2:])
    return kernel


@once
def convolved(x: Tensor, weights: Array, biases: Any, window: Window, groups: int) -> Tensor:
    kernel = _plain_kernel(weights, groups, window.dilation)
    window = window._replace(size=np.array(kernel.shape[2:]))
    if not window.is_even:
        x, window = _padded(x, window.before, window.after), window._replace(before=0 * window.size)
    kind = layers.Conv2d if x.ndim == 4 else layers.Conv1d
    return _through(
        x, filled(kind(kernel.shape[1], len(kernel), *window.arguments()), kernel, biases)
    )


@once
def transposed(x: Tensor, weights: Array, biases: Any, window: Window, groups: int) -> Tensor:
    """Any output padding has been taken off `after`."""
    kernel = _plain_kernel(weights, groups, window.dilation)
    kind: Any = layers.ConvTranspose2d if x.ndim == 4 else layers.ConvTranspose1d
    window, extra = window._replace(size=np.array(kernel.shape[2:])), window.before - window.after
    if ((extra >= 0) & (extra < window.stride) & (window.before >= 0)).all():
        layer = kind(*kernel.shape[:2], *window.arguments(), extra.squeeze().tolist())
        return _through(x, filled(layer, kernel, biases))
    whole = _through(x, filled(kind(*kernel.shape[:2], *window.arguments()[:2]), kernel, 0))
    shifts = 0.0 if biases is None else np.reshape(biases, (-1, *[1] * (x.ndim - 2)))
    return _padded(whole, -window.before, -window.after).affine(1, shifts)


@once
def maximum_pooled(x: Tensor, window: Window, sides: Sequence[int]) -> Tensor:
    """To those `sides`. Repeating the edge does for padding that is never chosen."""
    require("max pooling", dilation=(window.dilation.tolist(), 1))
    reach = (np.array(sides) - 1) * window.stride + window.size - window.before - x.shape[2:]
    if not (
        window.is_even
        and (reach <= window.after).all()
        and (2 * window.before <= window.size).all()
    ):
        x, window = _padded(x, window.before, reach, "edge"), window._replace(before=0 * reach)
    return _through(x, (layers.MaxPool2d if x.ndim == 4 else layers.MaxPool1d)(*window.arguments()))


@once
def average_pooled(x: Tensor, window: Window) -> Tensor:
    return _through(x, (layers.AvgPool2d if x.ndim == 4 else layers.AvgPool1d)(*window.arguments()))


@once
def resampled(x: Tensor, resample: Callable[[Array], Array]) -> Tensor:
    """Through a linear operator that treats every channel alike, and each side by itself. Its
    matrix along a side is what it gives for a channel for each position, that is one there."""
    Window.of(x, *[1] * 5)
    sides = x.shape[2:]
    total = resample(np.ones((1, 1, *sides)))[0, 0]
    middle = np.unravel_index(np.argmax(abs(total)), total.shape)
    terms: tuple[Any, Any] = numbered(x.shape[1:])[None], np.full(x.shape, total[middle])
    for axis, n in enumerate(sides):
        require_memory(
            32.0 * n * (total.size + math.prod(sides)), "Resampling", "Use fewer pixels."
        )
        lines = np.expand_dims(np.eye(n), tuple(k + 1 for k in range(len(sides)) if k != axis))
        responses = resample(np.broadcast_to(lines, (1, n, *sides)).copy())[0]
        matrix = responses[:, *middle[:axis], :, *middle[axis + 1 :]] / total[middle]
        rows = np.argsort(matrix == 0, axis=0, kind="stable")[: np.count_nonzero(matrix, 0).max()]
        terms = along(axis + 1, rows, np.take_along_axis(matrix, rows, 0), terms)
    if len(terms[0]) == 1:
        return x.view(lambda a: a.ravel()[terms[0]]).affine(terms[1])
    return _through(x, layers.Gather(*terms))


def checked_axes(x: Any, axes: Any) -> list[int]:
    return sorted(np.lib.array_utils.normalize_axis_tuple(np.ravel(axes).tolist(), len(x.shape)))


def summed(x: Tensor, axes: list[int], factor: float) -> Tensor:
    """That multiple of the sum, with the axes kept."""
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    is_image = x.ndim in (3, 4) and (x.shape[0] == 1 or x.repeats)
    if is_image and axes == list(range(2, x.ndim)) and max(x.shape[2:]) <= 4096:
        mean = average_pooled(x, Window.of(x, x.shape[2:], 1, 1, 0, 0))
        return mean.affine(factor * math.prod(x.shape[2:]))
    last = x.view(lambda a: np.moveaxis(a, axes, range(-len(axes), 0)))
    last = last.reshaped((math.prod(shape), -1))
    if last.shape[0] > shape[0] > 1:
        last = last.reshaped((shape[0], -1, last.shape[1]))
    return last.dense(np.full((1, last.shape[-1]), factor)).reshaped(shape)


@once
def normalised(x: Tensor, axes: list[int], kind: str, epsilon: float = 0) -> Tensor:
    """`kind` is the layer's name."""
    if 0 in axes and x.shape[0] == 1 and len(axes) == 1:
        raise UnsupportedError(f"a {kind} over the rows")
    if kind == "Softmax":
        return x.across(axes, layers.Softmax())
    norm = layers.LayerNorm if kind == "LayerNorm" else layers.RMSNorm
    size = math.prod(x.shape[axis] for axis in axes)
    return x.across(axes, filled(norm(size, epsilon=max(epsilon, 1e-30)), 1, 0))


def scaled_by_channel(x: Tensor, weight: Any, bias: Any) -> Tensor:
    factors = (1.0 if weight is None else weight, 0.0 if bias is None else bias)
    return x.affine(*(np.reshape(a, (-1, *[1] * (x.ndim - 2))) for a in factors))


def batch_normalised(
    x: Tensor, weight: Any, bias: Any, mean: Array, var: Array, epsilon: float
) -> Tensor:
    scale = (1 if weight is None else weight) / np.sqrt(var + epsilon)
    return scaled_by_channel(x, scale, (0 if bias is None else bias) - mean * scale)


def group_normalised(x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float) -> Tensor:
    y = normalised(x.reshaped((x.shape[0], groups, -1)), [2], "LayerNorm", epsilon)
    return scaled_by_channel(y.reshaped(x.shape), weight, bias)


@once
def rectified(x: Tensor, slopes: Array) -> Tensor:
    """By a PReLU, whose slopes broadcast to the tensor."""
    slopes = np.reshape(slopes, (1,) * (x.ndim - slopes.ndim) + slopes.shape)
    if np.broadcast_shapes(slopes.shape, x.shape) != x.shape:
        raise UnsupportedError("a PReLU whose slope varies over the rows")
    layer = layers.PReLU(slopes.size)
    layer.slope_mean = slopes.ravel()
    axes = [axis for axis, n in enumerate(slopes.shape) if n > 1]
    return x.across(axes, layer) if axes else x.activated(layer)


def contracted(equation: str, *operands: Any) -> Tensor:
    """An einsum of a tensor and a constant, which share no axis of the result."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = {
        isinstance(x, Tensor): (axes, x) for axes, x in zip(given.split(","), operands, strict=True)
    }
    if not arrow:  # then the result has the axes that occur once, in alphabetical order
        result = "..." * ("..." in given) + "".join(
            sorted(k for k in given if k.isalpha() and given.count(k) == 1)
        )
    if len(operands) != 2 or len(terms) != 2:
        raise UnsupportedError(f"the einsum {equation!r} of anything but a tensor and a constant")
    (own, x), (other, constant) = terms[True], terms[False]
    spread = "".join(map(chr, range(0x3B1, 0x3B1 + x.ndim - len(own.replace("...", "")))))
    own, result = own.replace("...", spread), result.replace("...", spread)
    summed, kept = ([k for k in own if (k in result) == stays] for stays in (False, True))
    new = [k for k in result if k not in own]
    if len(set(own)) < len(own) or set(other) != {*summed, *new}:
        raise UnsupportedError(f"the einsum {equation!r}")
    weights = np.einsum(f"{other}->{''.join(new + summed)}", constant)
    sides, y = (
        weights.shape[: len(new)],
        x.view(lambda a: a.transpose([*map(own.index, kept + summed)])),
    )
    lead = y.shape[: len(kept)]
    y = (
        y.reshaped((*lead, -1))
        .dense(weights.reshape(math.prod(sides), -1))
        .reshaped((*lead, *sides))
    )
    return y.view(lambda a: a.transpose([*map((kept + new).index, result)]))  # type: ignore[no-any-return]
