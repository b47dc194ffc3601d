"""A graph of PyTorch's core operators, followed on a tensor."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import torch
lazy from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from tagi_cy import layers
from tagi_cy.interop import _operators as operators
from tagi_cy.interop._elementwise import (
    UNARY,
    Unfinished,
    activated,
    clipped,
    elementwise,
    exponential_linear,
    finished,
    reduced,
    scaled,
    varies,
)
from tagi_cy.interop._operators import Window
from tagi_cy.interop._path import UnsupportedError, require
from tagi_cy.interop._tensor import Tensor, moved
from tagi_cy.layers._base import Shape

MOVES = {"view", "_unsafe_view", "permute", "expand", "squeeze", "unsqueeze", "clone", "alias"}
MOVES |= {"slice", "select", "split_with_sizes", "cat", "flip", "repeat", "copy", "diagonal"}
MOVES |= {"index", "index_select", "gather", "slice_scatter", "select_scatter", "index_put"}
MOVES |= {"constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad2d"}
RESAMPLES = {"avg_pool2d", "avg_pool1d", "_adaptive_avg_pool2d", "adaptive_avg_pool1d"}
RESAMPLES |= {f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "bicubic2d", "nearest2d")}
FILLS = {"full_like", "empty_like", "new_zeros", "new_empty", "new_full"}
SAME = {"gt": "greater", "ge": "greater_equal", "lt": "less", "le": "less_equal", "pow": "power"}
SAME |= {"mul": "multiply", "maximum": "maximum", "minimum": "minimum", "where": "where"}


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    require("Softplus", threshold=(min(threshold, 20), 20))
    return scaled(activated(scaled(x, beta), layers.Softplus()), 1 / beta)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    require("div", rounding_mode=(rounding_mode, None))
    return elementwise("divide", a, b)


def _cast(x: Any, dtype: Any = None, **_: Any) -> Any:
    if dtype not in (None, torch.float32, torch.float64):
        raise UnsupportedError(f"a cast to {dtype}")
    return x


def _reduction(mean: bool) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False, dtype=None: reduced(
        _cast(x, dtype), dim or range(len(x.shape)), keepdim, mean
    )


# These take what is unfinished too.
ELEMENTWISE: dict[str, Any] = {
    **UNARY,
    **{key: functools.partial(elementwise, name) for key, name in SAME.items()},
    "add": lambda a, b, alpha=1: elementwise("add", a, scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: elementwise("subtract", a, scaled(b, alpha)),
    "div": _divide,
    "clamp": lambda x, min=None, max=None: clipped(x, min, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: clipped(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: activated(x, layers.LeakyReLU(negative_slope)),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: exponential_linear(
        x, alpha, scale, input_scale
    ),
    "gelu": lambda x, approximate="none": activated(
        x, layers.GELU() if approximate == "none" else layers.TanhGELU()
    ),
    "softplus": _softplus,
    "mean": _reduction(True),
    "sum": _reduction(False),
    "_to_copy": _cast,
    "_assert_tensor_metadata": lambda *_, **__: None,
}


def _convolution(x: Tensor, weights: Any, biases: Any, *settings: Any) -> Tensor:
    stride, padding, dilation, is_transposed, extra, groups = settings
    after = np.subtract(padding, extra if is_transposed else 0)
    window = Window.of(x, weights.shape[2:], stride, dilation, padding, after)
    function = operators.transposed if is_transposed else operators.convolved
    return function(x, weights, biases, window, groups)


def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, epsilon: float) -> Any:
    y = operators.normalised(x, list(range(x.ndim - len(shape), x.ndim)), "LayerNorm", epsilon)
    return scaled(y, 1 if weight is None else weight, 0 if bias is None else bias)


# These take one tensor, first, and give its result first.
LAYERS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "native_layer_norm": _layer_norm,
    "native_group_norm": lambda x, weight, bias, n, channels, pixels, groups, epsilon: (
        operators.group_normalised(x, groups, weight, bias, epsilon)
    ),
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, var, momentum, epsilon: (
        operators.batch_normalised(x, weight, bias, mean, var, epsilon)
    ),
    "_softmax": lambda x, dim, to_float: operators.normalised(
        x, operators.checked_axes(x, dim), "Softmax"
    ),
    "_prelu_kernel": operators.rectified,
}
PRODUCTS: dict[str, Any] = {
    "mm": operators.product,
    "bmm": operators.product,
    "mv": operators.product,
    "dot": operators.product,
    "addmm": lambda c, a, b, beta=1, alpha=1: elementwise(
        "add", scaled(operators.product(a, b), alpha), scaled(c, beta)
    ),
}
# Operators that are better translated whole than as what PyTorch makes of them.
KEPT = {
    "silu",
    "mish",
    "softplus",
    "elu",
    "_prelu_kernel",
    "mv",
    "dot",
    "instance_norm",
    *RESAMPLES,
}


def _numbers(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.double() if value.is_floating_point() else value).detach().numpy()


def _moved(node: Any, name: str, arguments: Any, options: Any) -> Any:
    if name == "index_put":
        require(name, accumulate=(any(arguments[3:]), False))
    if name == "constant_pad_nd":
        arguments = *arguments[:2], torch.tensor(float(sum(arguments[2:])), dtype=torch.float64)
    leaves, structure = tree_flatten((arguments, options))
    places = [
        k
        for k, leaf in enumerate(leaves)
        if varies(leaf) or (isinstance(leaf, torch.Tensor) and leaf.is_floating_point())
    ]

    def move(numbers: list[Any]) -> Any:
        given = dict(enumerate(leaves)) | dict(
            zip(places, map(torch.from_numpy, numbers), strict=True)
        )
        positional, named = tree_unflatten(given.values(), structure)
        if name == "constant_pad_nd":
            positional = *positional[:2], positional[2].item()
        return tree_flatten(node.target(*positional, **named))[0]

    results = moved(move, [_numbers(leaves[k]) for k in places])
    dtype = tree_flatten(node.meta["val"])[0][0].dtype
    results = [each if varies(each) else torch.as_tensor(each, dtype=dtype) for each in results]
    return results if name == "split_with_sizes" else results[0]


def _pooled(node: Any, name: str, x: Tensor, settings: dict[str, Any]) -> Tensor:
    if name in ("max_pool2d_with_indices", "avg_pool2d", "avg_pool1d"):
        size, padding = settings["kernel_size"], settings["padding"]
        window = Window.of(
            x, size, settings["stride"] or size, settings.get("dilation", 1), padding, padding
        )
        if name.startswith("max"):
            sides = node.meta["val"][0].shape[2:]
            extra = window.stride * settings["ceil_mode"]
            return operators.maximum_pooled(x, window._replace(after=window.after + extra), sides)
        is_plain = settings["count_include_pad"] or not any(padding)
        if is_plain and not settings["ceil_mode"] and not settings.get("divisor_override"):
            return operators.average_pooled(x, window)
    if "adaptive" in name and np.prod(settings["output_size"]) == 1:
        return reduced(x, range(2, x.ndim), True, True)  # type: ignore[no-any-return]
    return operators.resampled(
        x, lambda a: node.target(torch.from_numpy(a), *node.args[1:], **node.kwargs).numpy()
    )


def _result(node: Any, name: str, arguments: Any, options: Any) -> Any:
    leaves = tree_flatten((arguments, options))[0]
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        raise UnsupportedError(f"{name}, which draws random numbers even in eval mode")
    if name == "getitem" or not any(map(varies, leaves)):
        return node.target(*arguments, **options)
    if name in FILLS:
        like = torch.zeros(arguments[0].shape, dtype=node.args[0].meta["val"].dtype)
        return node.target(like, *arguments[1:], **options)
    if name in ELEMENTWISE and not (name == "where" and not varies(arguments[0])):
        return ELEMENTWISE[name](*tree_map(_numbers, arguments), **tree_map(_numbers, options))
    finished(*leaves)
    if name in MOVES or name == "where":
        return _moved(node, name, arguments, options)
    x, *others = tree_map(_numbers, arguments)
    if name in PRODUCTS:
        return PRODUCTS[name](x, *others, **options)
    if sum(map(varies, leaves)) > varies(x):
        raise UnsupportedError(f"{name} with weights that depend on the input")
    if name in LAYERS:
        return LAYERS[name](x, *others, **options)
    names = (argument.name for argument in node.target._schema.arguments[1:])
    settings = {argument.name: argument.default_value for argument in node.target._schema.arguments}
    settings |= dict(zip(names, others, strict=False)) | options
    if name == "instance_norm":
        affine, epsilon = (settings["weight"], settings["bias"]), settings["eps"]
        if settings["use_input_stats"]:
            return operators.group_normalised(x, x.shape[1], *affine, epsilon)
        running = settings["running_mean"], settings["running_var"]
        return operators.batch_normalised(x, *affine, *running, epsilon)
    if name in RESAMPLES or name == "max_pool2d_with_indices":
        return _pooled(node, name, x, settings)
    raise UnsupportedError(f"the operator {name}")


def _placed(error: UnsupportedError, node: Any) -> UnsupportedError:
    """With the module that the operator is in, unless it already names one."""
    if not (stack := list(node.meta.get("nn_module_stack", {}).values())) or error.__cause__:
        return error
    path, kind = stack[-1]
    where = f"{kind.rpartition('.')[2]} {path.removeprefix('0').removeprefix('.')}".strip()
    placed = UnsupportedError(f"{error.what}, in {where}")
    placed.__cause__ = error
    return placed


def follow(program: Any, shape: Shape) -> Tensor:
    """The output of an exported program, for an input of that shape."""
    signature, values = program.graph_signature, {}
    constants = program.state_dict | program.constants
    for spec, node in zip(signature.input_specs, program.graph.nodes, strict=False):
        values[node] = Tensor.input(shape) if spec.target is None else constants[spec.target]
    for node in program.graph.nodes:
        if node.op == "get_attr":
            raise UnsupportedError("a branch or a loop that depends on a tensor")
        if node.op != "call_function":
            continue
        name = node.target.__name__.partition(".")[0]
        given = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        try:
            value = _result(node, name, *given)
        except UnsupportedError as error:
            value = Unfinished(error, tuple(getattr(node.meta.get("val"), "shape", ())))
        if isinstance(value, Unfinished):
            value.error = _placed(value.error, node)
        if isinstance(results := node.meta.get("val"), tuple | list) and varies(value):
            others = Unfinished(_placed(UnsupportedError(f"the other results of {name}"), node))
            rest = value if isinstance(value, Unfinished) else others
            value = [value] + [rest] * (len(results) - 1)
        values[node] = value
    outputs = [value for node, value in values.items() if node.name in signature.user_outputs]
    finished(*outputs)
    if len(signature.user_outputs) != 1 or not any(isinstance(x, Tensor) for x in outputs):
        raise UnsupportedError("a module that returns anything but one tensor of its input")
    return outputs[0]
