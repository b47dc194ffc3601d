from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tagi_cy import layers
from tagi_cy._network import Network
from tagi_cy.interop._path import ARITHMETIC, Path, UnsupportedError, require

ROWS = object()  # stands for the number of rows, where a forward method asks for it


def _numbers(tensor: Any) -> Any:
    return tensor.detach().cpu().double().numpy() if hasattr(tensor, "detach") else tensor


def _gelu(x: Path, approximate: str = "none") -> Path:
    require("GELU", approximate=(approximate, "none"))
    return x.then(layers.GELU())


def _softplus(x: Path, beta: float = 1, threshold: float = 20) -> Path:
    require("Softplus", threshold=(min(threshold, 20), 20))
    if beta == 1:
        return x.then(layers.Softplus())
    return x.affine(beta).then(layers.Softplus()).affine(1 / beta)


def _pool(kind: Callable[..., layers.Layer]) -> Callable[..., Path]:
    plain: dict[str, Any] = {"dilation": 1, "ceil_mode": False, "return_indices": False}
    plain |= {"count_include_pad": True, "divisor_override": None}

    def pool(x: Path, kernel_size: Any, stride: Any = None, padding: Any = 0, **more: Any) -> Path:
        require(kind.__name__, **{name: (value, plain[name]) for name, value in more.items()})
        return x.then(kind(kernel_size, stride or None, padding))

    return pool


def _adaptive(x: Path, output_size: Any) -> Path:
    require("AdaptiveAvgPool2d", output_size=(output_size, 1))
    return x.averaged()


def _flatten(x: Path, start_dim: int = 0, end_dim: int = -1) -> Path:
    require("flatten", start_dim=(start_dim, 1), end_dim=(end_dim, -1))
    return x.reshaped((-1,))


def _reshape(x: Path, *shape: Any) -> Path:
    rows, *sides = shape[0] if len(shape) == 1 else shape
    if rows is not ROWS and rows != -1:
        raise UnsupportedError(f"reshaping to {shape}")
    return x.reshaped(sides)


def _squeeze(x: Path, dim: int = -1) -> Path:
    require("squeeze", shape=(x.shape, 1))
    return x


def _activation(kind: type[layers.Layer]) -> Callable[..., Path]:
    return lambda x, inplace=False: x.then(kind())


# By the name of the function or method, or of the module, in small letters and without _.
FUNCTIONS: dict[str, Callable[..., Any]] = ARITHMETIC | {
    **{
        kind.lower(): _activation(layers.KINDS[kind])
        for kind in ("ReLU", "Tanh", "Sigmoid", "SiLU")
    },
    "sin": _activation(layers.Sine),
    "leakyrelu": lambda x, negative_slope=0.01, inplace=False: x.then(
        layers.LeakyReLU(negative_slope)
    ),
    "gelu": _gelu,
    "softplus": _softplus,
    "truediv": ARITHMETIC["div"],
    "maxpool2d": _pool(layers.MaxPool2d),
    "avgpool2d": _pool(layers.AvgPool2d),
    "adaptiveavgpool2d": _adaptive,
    "flatten": _flatten,
    "view": _reshape,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "size": lambda x, dim=None: (ROWS, *x.shape)[slice(None) if dim is None else dim],
    "getattr": lambda x, name: (ROWS, *x.shape) if name == "shape" else None,
    "getitem": lambda sizes, index: sizes[index],
    **dict.fromkeys(("identity", "dropout", "dropout2d", "contiguous"), lambda x, *_, **__: x),
}


def _module(module: Any, x: Path) -> Any:
    name = type(module).__name__
    weight, bias = (_numbers(getattr(module, key, None)) for key in ("weight", "bias"))
    if name == "Linear":
        return x.dense(weight, bias)
    if name == "Conv2d":
        plain = {"dilation": 1, "groups": 1, "padding_mode": "zeros"}
        require(name, **{key: (getattr(module, key), value) for key, value in plain.items()})
        padding = 0 if module.padding == "valid" else module.padding
        if padding == "same":
            require("padding='same'", odd_kernel=(np.mod(module.kernel_size, 2), 1))
            padding = tuple(size // 2 for size in module.kernel_size)
        return x.conv(weight, bias, module.stride, padding)
    if name in ("BatchNorm1d", "BatchNorm2d"):
        require(name, track_running_stats=(module.track_running_stats, True))
        mean, var = _numbers(module.running_mean), _numbers(module.running_var)
        return x.normalised(weight, bias, mean, var, module.eps)
    if name.lower() not in FUNCTIONS:
        raise UnsupportedError(module)
    keys = getattr(module, "__constants__", ["output_size"] * hasattr(module, "output_size"))
    return FUNCTIONS[name.lower()](x, **{key: getattr(module, key) for key in keys})


def _apply(node: Any, root: Any, values: dict[Any, Any]) -> Any:
    import torch

    arguments, keywords = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "get_attr":
        owner, _, attribute = node.target.rpartition(".")
        return _numbers(getattr(root.get_submodule(owner), attribute))
    name = getattr(node.target, "__name__", node.target)
    module = root.get_submodule(name) if node.op == "call_module" else None
    in_place = getattr(module, "inplace", keywords.get("inplace")) or name.endswith("_")
    if module is None and name.replace("_", "") not in FUNCTIONS:
        raise UnsupportedError(f"the function {name}")
    try:
        result = (
            FUNCTIONS[name.replace("_", "")](*arguments, **keywords)
            if module is None
            else _module(module, *arguments)
        )
    except (TypeError, AttributeError) as error:
        raise UnsupportedError(f"this use of {module or name}") from error
    if in_place:
        values.update({key: result for key, value in values.items() if value is arguments[0]})
    return result


def from_torch(module: Any, input_shape: Sequence[int] | None = None) -> Network:
    """From a module that torch.fx can trace, as it predicts in eval mode.

    `input_shape` is needed if its first layer is not a Linear one.
    """
    import torch

    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")
    modes = {part: part.training for part in module.modules()}
    for part in modes:
        if part._forward_hooks or part._forward_pre_hooks:
            raise UnsupportedError(f"the forward hooks of {type(part).__name__}")
    try:
        root = torch.fx.symbolic_trace(torch.nn.Sequential(module).eval())
    finally:
        for part, training in modes.items():
            part.training = training
    first, *nodes, last = root.graph.nodes
    if input_shape is None:
        called = (root.get_submodule(node.target) for node in nodes if node.op == "call_module")
        layer = next(
            (
                part
                for part in called
                if hasattr(part, "in_features") or hasattr(part, "kernel_size")
            ),
            None,
        )
        if not isinstance(layer, torch.nn.Linear):
            raise ValueError("Pass input_shape: the module does not start with a Linear layer.")
        input_shape = (layer.in_features,)
    values: dict[Any, Any] = {first: Path(tuple(input_shape))}
    for node in nodes:
        values[node] = _apply(node, root, values)
    if not isinstance(result := values.get(last.args[0]), Path):
        raise UnsupportedError("a module that returns anything but one tensor")
    return result.network()
