"""What ONNX's operators mean for a tensor. Each takes its node, and then its inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tagi_cy import layers
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.types import Array
from tagi_cy.interop import _operators as operators
from tagi_cy.interop._elementwise import (
    UNARY,
    activated,
    clipped,
    elementwise,
    exponential_linear,
    reduced,
    scaled,
    varies,
)
from tagi_cy.interop._operators import Window, checked_axes
from tagi_cy.interop._path import UnsupportedError, require
from tagi_cy.interop._tensor import Tensor


class Node(NamedTuple):
    kind: str
    opset: int
    settings: dict[str, Any]
    evaluate: Callable[..., Array]  # by the reference evaluator, on other inputs

    def get(self, name: str, default: Any = None) -> Any:
        return self.settings.get(name, default)

    def require(self, **plain: Any) -> None:
        require(self.kind, **{key: (self.get(key, value), value) for key, value in plain.items()})


def _folding(name: str) -> Callable[..., Any]:
    def fold(node: Node, *operands: Any) -> Any:
        node.require(axis=None)
        return functools.reduce(functools.partial(elementwise, name), operands)

    return fold


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda node, x: function(x)


def _reduce(node: Node, x: Any, axes: Any = None) -> Any:
    axes = node.get("axes", [] if axes is None else axes)
    if not len(axes) and node.get("noop_with_empty_axes"):
        return x
    axes = axes if len(axes) else range(len(x.shape))
    return reduced(x, axes, node.get("keepdims", 1), node.kind == "ReduceMean")


def _cast(node: Node, x: Any, like: Any = None) -> Any:
    is_real = node.get("to") in (1, 11) if like is None else varies(like) or like.dtype.kind == "f"
    require(node.kind, to_real_numbers=(is_real, True))
    return x


def _dropout(node: Node, x: Any, ratio: Any = None, training: Any = None) -> Any:
    require(node.kind, training_mode=(bool(training), False))
    return x


def _swish(node: Node, x: Any) -> Any:
    alpha = node.get("alpha", 1)
    return scaled(activated(scaled(x, alpha), layers.SiLU()), 1 / alpha)


ARITHMETIC = {"Add": "add", "Sum": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"}
ARITHMETIC |= {"Pow": "power", "Max": "maximum", "Min": "minimum", "Greater": "greater"}
ARITHMETIC |= {"Less": "less", "GreaterOrEqual": "greater_equal", "LessOrEqual": "less_equal"}
SHARED = "Relu Tanh Sigmoid Exp Mish Log Log1p Erf Sin Cos Abs Neg Sqrt Reciprocal"
# These take what is unfinished too.
ELEMENTWISE: dict[str, Any] = {
    **{kind: _folding(name) for kind, name in ARITHMETIC.items()},
    **{kind: _unary(UNARY[kind.lower()]) for kind in SHARED.split()},
    "ReduceMean": _reduce,
    "ReduceSum": _reduce,
    "Cast": _cast,
    "CastLike": _cast,
    "Where": lambda node, *operands: elementwise("where", *operands),
    "Dropout": _dropout,
    "Swish": _swish,
    "Softplus": lambda node, x: activated(x, layers.Softplus()),
    "LeakyRelu": lambda node, x: activated(x, layers.LeakyReLU(node.get("alpha", 0.01))),
    "Gelu": lambda node, x: activated(
        x, layers.TanhGELU() if node.get("approximate") == b"tanh" else layers.GELU()
    ),
    "Elu": lambda node, x: exponential_linear(x, node.get("alpha", 1)),
    "Celu": lambda node, x: exponential_linear(
        x, node.get("alpha", 1), 1, 1 / node.get("alpha", 1)
    ),
    "Selu": lambda node, x: exponential_linear(
        x, node.get("alpha", 1.6732631921768188), node.get("gamma", 1.0507010221481323)
    ),
    "Clip": lambda node, x, low=None, high=None: clipped(
        x, node.get("min", low), node.get("max", high)
    ),
}


def _gemm(node: Node, a: Any, b: Any, c: Any = None) -> Any:
    a, b = (
        (x.view(np.transpose) if varies(x) else x.T) if node.get(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    y = scaled(operators.product(a, b), node.get("alpha", 1))
    return y if c is None else elementwise("add", y, scaled(c, node.get("beta", 1)))


def _window(node: Node, x: Tensor, size: Any) -> Window:
    """SAME pads until a side is its input's over the stride, or transposed, times the stride."""
    pads = np.reshape(node.get("pads", [0, 0]), (2, -1))
    window = Window.of(x, size, node.get("strides", 1), node.get("dilations", 1), *pads)
    auto, sides = node.get("auto_pad", b"NOTSET"), np.array(x.shape[2:])
    span, stride = (window.size - 1) * window.dilation + 1, window.stride
    total = np.maximum((-(-sides // stride) - 1) * stride + span - sides, 0)
    if node.kind == "ConvTranspose":
        total = (sides - 1) * stride + span + node.get("output_padding", 0)
        total -= node.get("output_shape", sides * stride)[-len(sides) :]
    if auto.startswith(b"SAME") or node.get("output_shape"):
        before = total // 2 if auto == b"SAME_UPPER" else total - total // 2
        before = np.where(total < 0, 0, before)
        window = window._replace(before=before, after=total - before)
    return window._replace(after=window.after - node.get("output_padding", 0))


def _convolution(node: Node, x: Tensor, weights: Array, biases: Any = None) -> Tensor:
    function = operators.convolved if node.kind == "Conv" else operators.transposed
    return function(x, weights, biases, _window(node, x, weights.shape[2:]), node.get("group", 1))


def _pool(node: Node, x: Tensor) -> Tensor:
    window = _window(node, x, node.get("kernel_shape"))
    require_memory(
        1e3 * np.prod(window.before + window.after + x.shape[2:], dtype=float),
        "A pool",
        "Pad less.",
    )
    if node.kind == "MaxPool":
        room = x.shape[2:] + window.before + window.after - window.size
        counts = room // window.stride + 1
        if node.get("ceil_mode"):  # one more window, if it starts before the padding at the end
            counts += (room % window.stride > 0) & (
                counts * window.stride < x.shape[2:] + window.before
            )
        return operators.maximum_pooled(x, window, counts)
    is_plain = window.is_even and (window.dilation == 1).all() and not node.get("ceil_mode")
    pads_count = node.get("count_include_pad") and (2 * window.before <= window.size).all()
    if is_plain and (pads_count or not window.before.any()):
        return operators.average_pooled(x, window)
    return operators.resampled(x, node.evaluate)


def _resize(node: Node, x: Tensor, *more: Any) -> Tensor:
    node.require(extrapolation_value=0, keep_aspect_ratio_policy=b"stretch")
    given = [np.array(a) if a is not None and a.size else None for a in more]
    has_sizes, last = (
        len(given) == 3 and given[2] is not None,
        [a for a in given if a is not None][-1],
    )
    axes = np.mod(node.get("axes", range(x.ndim)), x.ndim)
    factors, others = last / (np.take(x.shape, axes) if has_sizes else 1), axes < 2
    if (factors[others] != 1).any():
        raise UnsupportedError(f"{node.kind} of the rows or the channels")
    require_memory(1e3 * x.size * np.prod(factors), "A resized tensor", "Use fewer pixels.")

    def resample(images: Array) -> Array:
        if has_sizes:
            last[others] = np.take(images.shape, axes[others])
        return node.evaluate(images, *given)

    return operators.resampled(x, resample)


def _softmax(node: Node, x: Tensor) -> Tensor:
    (axis,) = checked_axes(x, node.get("axis", -1 if node.opset >= 13 else 1))
    axes = [axis] if node.opset >= 13 else list(range(axis, x.ndim))
    return operators.normalised(x, axes, "Softmax")


def _row_norm(node: Node, x: Tensor, weight: Array, bias: Any = None) -> Any:
    axes = list(range(checked_axes(x, node.get("axis", -1))[0], x.ndim))
    kind = node.kind.removesuffix("alization")
    y = operators.normalised(x, axes, kind, node.get("epsilon", 1e-5))
    return scaled(y, weight, 0 if bias is None else bias)


def _group_norm(node: Node, x: Tensor, *affine: Array) -> Tensor:
    weight, bias = (np.repeat(a, x.shape[1] // len(a)) for a in affine)
    groups = node.get("num_groups", x.shape[1])
    return operators.group_normalised(x, groups, weight, bias, node.get("epsilon", 1e-5))


def _batch_norm(node: Node, x: Tensor, *arrays: Array) -> Tensor:
    node.require(training_mode=0, spatial=1)
    weight, bias, mean, var = arrays
    return operators.batch_normalised(x, weight, bias, mean, var, node.get("epsilon", 1e-5))


LAYERS: dict[str, Any] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Resize": _resize,
    "Upsample": _resize,
    "LayerNormalization": _row_norm,
    "RMSNormalization": _row_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "BatchNormalization": _batch_norm,
    "Gemm": _gemm,
    "MatMul": lambda node, a, b: operators.product(a, b),
    "Einsum": lambda node, *operands: operators.contracted(
        node.get("equation").decode(), *operands
    ),
    "Softmax": _softmax,
    "PRelu": lambda node, x, slopes: operators.rectified(x, slopes),
    "GlobalAveragePool": lambda node, x: reduced(x, range(2, x.ndim), True, True),
    "Scaler": lambda node, x: scaled(
        scaled(x, 1, np.negative(node.get("offset", 0))), np.array(node.get("scale", 1))
    ),
}
