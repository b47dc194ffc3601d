"""Elementwise operators on tensors.

Users and exporters write activations and normalisations as several operators, some of which have no
layer. So such a result is carried on as `Unfinished`, with its values on a probe, by each earlier
tensor that it is a function of. A later result whose values are an activation's becomes that.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
lazy from scipy.special import erf

from tagi_cy import layers
from tagi_cy._runtime.simd import kernel_table
from tagi_cy._utils.types import Array
from tagi_cy.interop._operators import checked_axes, normalised, summed
from tagi_cy.interop._path import UnsupportedError
from tagi_cy.interop._tensor import Tensor

NEAR = np.linspace(-30, 30, 601)
PROBE = np.concatenate([NEAR, *np.outer([-1, 1], np.geomspace(1e-6, 1e30, 109))])
COMPOSED = (
    *(layers.ReLU(), layers.ELU(), layers.SELU(), layers.GELU(), layers.TanhGELU(), layers.Mish()),
    *(layers.SiLU(), layers.Softplus(), layers.Sigmoid(), layers.Tanh()),
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "power")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "where", "log", "log1p")},
    **{name: getattr(np, name) for name in ("greater", "greater_equal", "less", "less_equal")},
    "erf": lambda z: erf(z),
}


@dataclass(eq=False)
class Unfinished:
    """A result that has no layer. With a `base`, it is factor · (mean(base²) + epsilon)^power."""

    error: UnsupportedError
    shape: tuple[int, ...] = ()
    traces: dict[Tensor, Array] = field(default_factory=dict)
    base: Tensor | None = None
    axes: list[int] = field(default_factory=list)
    factor: float = 1
    epsilon: float = 0
    power: float = 1


def varies(value: Any) -> bool:
    return isinstance(value, Tensor | Unfinished)


def finished(*values: Any) -> None:
    for value in values:
        if isinstance(value, Unfinished):
            raise value.error


def _values(layer: layers.Activation, z: Array) -> Array:
    return layer.operation(0).evaluate(kernel_table(np.dtype(np.float64)), z)[0]


def _traced(function: Callable[..., Array], operands: tuple[Any, ...]) -> dict[Tensor, Array]:
    known = [
        (x.traces | {x: PROBE} if isinstance(x, Tensor) else x.traces) if varies(x) else None
        for x in operands
    ]
    varying = [traces for traces in known if traces is not None]
    if any(np.size(x) != 1 for x in operands if not varies(x)):
        return {}
    return {
        base: function(
            *(np.ravel(x) if t is None else t[base] for x, t in zip(operands, known, strict=True))
        )
        for base in varying[0]
        if all(base in traces for traces in varying)
    }


def _remembered(result: Any, traces: dict[Tensor, Array]) -> Any:
    if result not in traces:
        result.traces = traces
        for base, values in traces.items() if isinstance(result, Tensor) else ():
            base.relatives.append((result, values))
    return result


def _recognised(traces: dict[Tensor, Array]) -> Tensor | None:
    """As a multiple of an activation, of a base or of a tensor that is a function of it."""
    for base, values in traces.items():
        usable = np.isfinite(values)
        for tensor, z in [(base, PROBE), *base.relatives] if usable[: len(NEAR)].all() else ():
            for layer in COMPOSED:
                own = _values(layer, z)
                peak = np.argmax(abs(own[: len(NEAR)]))
                factor = values[peak] / own[peak]
                close = np.isclose(values, factor * own, 1e-6, 1e-6 * min(abs(factor), 1))
                if factor and close[usable].all():
                    return tensor.activated(layer).affine(factor)
    return None


def _mean_square(name: str, a: Any, b: Any = None, *_: Any) -> Any:
    """The next step towards an RMS normalisation, if this is one."""
    first = isinstance(a, Unfinished) and a.base is not None
    s, other = (a, b) if first else (b, a)
    if not isinstance(s, Unfinished) or (base := s.base) is None:
        return None
    if name == "divide" and not first:
        name, s = "multiply", replace(s, factor=1 / s.factor, power=-s.power)
    if name == "multiply" and other is base and s.power == -0.5:
        return normalised(base, s.axes, "RMSNorm", s.epsilon).affine(s.factor)
    if varies(other) or np.size(other) != 1 or other is None:
        return None
    number = np.float64(np.ravel(other)[0])
    if name in ("multiply", "divide"):
        return replace(s, factor=s.factor * number ** (1 if name == "multiply" else -1))
    if name == "add" and s.power == 1:
        return replace(s, epsilon=s.epsilon + number / s.factor)
    if name == "power" and first:
        return replace(s, factor=s.factor**number, power=s.power * number)
    return None


def _translated(name: str, a: Any, b: Any = None, *more: Any) -> Tensor:
    finished(a, b, *more)
    if name == "subtract":
        name, b = "add", b.affine(-1) if isinstance(b, Tensor) else -np.asarray(b, float)
    x, other = (a, b) if isinstance(a, Tensor) else (b, a)
    if isinstance(other, Tensor):
        if name == "add":
            return other.plus(x)
        raise UnsupportedError(f"{name} of two tensors")
    if name == "add":
        return Tensor.affine(x, 1, other)
    if name == "multiply" or (name == "divide" and x is a):
        return Tensor.affine(x, other if name == "multiply" else 1 / np.asarray(other, float))
    if name in ("maximum", "minimum"):
        sign = 1 if name == "maximum" else -1
        return Tensor.affine(x, sign, -sign * other).activated(layers.ReLU()).affine(sign, other)
    raise UnsupportedError(f"the function {name} of a tensor")


def elementwise(name: str, *operands: Any) -> Any:
    """By its name in `FUNCTIONS`."""
    with np.errstate(all="ignore"):
        if not any(map(varies, operands)):
            return FUNCTIONS[name](*operands)
        shape = np.broadcast_shapes(*(x.shape if varies(x) else np.shape(x) for x in operands))
        traces = _traced(FUNCTIONS[name], operands)
        try:
            return _remembered(_translated(name, *operands), traces)
        except UnsupportedError as error:
            if found := _recognised(traces):
                return _remembered(found.broadcast(shape), traces)
            return _mean_square(name, *operands) or Unfinished(error, shape, traces)


def activated(x: Any, layer: layers.Activation) -> Any:
    traces = _traced(lambda z: _values(layer, z), (x,))
    if isinstance(x, Tensor):
        return _remembered(x.activated(layer), traces)
    return Unfinished(x.error, x.shape, traces)


def scaled(x: Any, scale: Any = 1, shift: Any = 0) -> Any:
    x = (
        x
        if np.all(np.equal(scale, 1)) and not np.ndim(scale)
        else elementwise("multiply", x, scale)
    )
    return elementwise("add", x, shift) if np.any(shift) or np.ndim(shift) else x


def clipped(x: Any, low: Any, high: Any) -> Any:
    for name, bound in ("maximum", low), ("minimum", high):
        if bound is not None and (varies(bound) or np.any(abs(np.asarray(bound)) < 1e38)):
            x = elementwise(name, x, bound)
    return x


def reduced(x: Any, axes: Any, keep: bool, mean: bool) -> Any:
    """A sum or a mean."""
    if isinstance(x, Unfinished) and not x.traces:
        raise x.error
    axes = checked_axes(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    shape = tuple(1 if k in axes else n for k, n in enumerate(x.shape) if keep or k not in axes)
    if isinstance(x, Tensor):
        return summed(x, axes, 1 / count if mean else 1).reshaped(shape)
    for base, values in x.traces.items() if keep else ():
        if np.array_equal(values, PROBE**2):
            return Unfinished(x.error, shape, {}, base, axes, 1 if mean else count)
    raise x.error


def _activated_by(name: str, x: Any) -> Any:
    return activated(x, getattr(layers, name)())


# Functions of one tensor, by the names that PyTorch and ONNX share.
UNARY: dict[str, Any] = {
    **{
        name.lower(): functools.partial(_activated_by, name)
        for name in ("ReLU", "Tanh", "Sigmoid", "Exp", "Mish", "SiLU")
    },
    **{name: functools.partial(elementwise, name) for name in ("log", "log1p", "erf")},
    "sin": lambda x: activated(x, layers.Sine()),
    "cos": lambda x: activated(scaled(x, 1, math.pi / 2), layers.Sine()),
    "abs": lambda x: activated(x, layers.LeakyReLU(-1)),
    "expm1": lambda x: scaled(activated(x, layers.Exp()), 1, -1),
    "neg": lambda x: scaled(x, -1),
    "sqrt": lambda x: elementwise("power", x, 0.5),
    "rsqrt": lambda x: elementwise("power", x, -0.5),
    "reciprocal": lambda x: elementwise("power", x, -1.0),
}


def exponential_linear(x: Any, alpha: float, scale: float = 1, input_scale: float = 1) -> Any:
    """scale · x above zero, and scale · alpha · (exp(input_scale · x) − 1) below."""
    if input_scale <= 0:
        raise UnsupportedError("a CELU whose alpha is negative")
    if np.allclose([alpha, scale, input_scale], [1.6732632, 1.050701, 1], 1e-7, 0):
        return activated(x, layers.SELU())
    unit = activated(scaled(x, input_scale), layers.ELU(alpha * input_scale))
    return scaled(unit, scale / input_scale)
