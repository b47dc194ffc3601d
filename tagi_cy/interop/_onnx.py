import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.special import erf

from tagi_cy import layers
from tagi_cy._network import Network
from tagi_cy._runtime.simd import kernel_table
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy._utils.validation import whole_number
from tagi_cy.interop._path import ARITHMETIC, Path, UnsupportedError, require
from tagi_cy.layers._base import MAX_WIDTH

ACTIVATIONS: dict[str, type[layers.Activation]] = {
    "Relu": layers.ReLU,
    "Tanh": layers.Tanh,
    "Sigmoid": layers.Sigmoid,
    "Softplus": layers.Softplus,
    "Sin": layers.Sine,
    "Gelu": layers.GELU,
    "Swish": layers.SiLU,
}
# Exporters write some activations as several nodes, in ways that change between versions. So runs
# of elementwise nodes are evaluated on these numbers, and recognised by their values.
PROBE = np.concatenate([np.linspace(-30, 30, 601), [-1e4, 1e4]])
COMPOSED = layers.GELU(), layers.SiLU(), layers.Softplus()
FLOAT_TYPES = 1, 11
# Evaluated where all their inputs are constants. None of them draws or loops.
FOLDED = {"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Pow", "Reciprocal", "Cast", "CastLike"}
FOLDED |= {"Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat"}
FOLDED |= {"Gather", "Slice", "Shape", "Size", "ReduceProd", "Equal", "Where"}
FILLS = {"Expand": 1, "ConstantOfShape": 0}  # and which input has the shape
MOST_CONSTANTS = 2**28  # numbers that all evaluations together may produce


def _probed(layer: layers.Activation, z: Array) -> Array:
    return layer.operation(0).evaluate(kernel_table(np.dtype(np.float64)), z)[0]


def _elementwise(kind: str) -> Callable[..., Array] | None:
    if kind in ("Sigmoid", "Softplus"):
        return lambda z: _probed(ACTIVATIONS[kind](), z)
    functions: dict[str, Any] = {"Add": np.add, "Mul": np.multiply, "Div": np.divide, "Erf": erf}
    functions |= {"Greater": np.greater, "Where": np.where}
    return functions.get(kind)


def _window(kind: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    """The stride and the padding."""
    pads = settings.get("pads", [0] * 4)
    require(
        kind,
        auto_pad=(settings.get("auto_pad", b"NOTSET").replace(b"VALID", b"NOTSET"), b"NOTSET"),
        dilations=(settings.get("dilations", 1), 1),
        group=(settings.get("group", 1), 1),
        ceil_mode=(settings.get("ceil_mode", 0), 0),
        pads=(pads, pads[:2] * 2),
    )
    return settings.get("strides", 1), pads[:2]


def _translate(kind: str, settings: dict[str, Any], x: Any, *more: Any) -> Any:
    if kind.lower() in ARITHMETIC:
        require(kind, axis=(settings.get("axis"), None))
        return ARITHMETIC[kind.lower()](x, *more)
    if not isinstance(x, Path) or any(isinstance(other, Path) for other in more):
        raise UnsupportedError(f"this use of the operator {kind}")
    operands: list[Any] = [*more, None, None]
    weights, bias = operands[:2]
    if kind in ACTIVATIONS:
        require(
            kind,
            approximate=(settings.get("approximate", b"none"), b"none"),
            alpha=(settings.get("alpha", 1), 1),
        )
        return x.then(ACTIVATIONS[kind]())
    if kind == "LeakyRelu":
        return x.then(layers.LeakyReLU(settings.get("alpha", 0.01)))
    if kind in ("Gemm", "MatMul"):
        require(kind, transA=(settings.get("transA", 0), 0), dimensions=(weights.ndim, 2))
        path = x.dense(
            settings.get("alpha", 1) * (weights if settings.get("transB") else weights.T), None
        )
        return path if bias is None else ARITHMETIC["add"](path, settings.get("beta", 1) * bias)
    if kind == "Conv":
        require(kind, dimensions=(weights.ndim, 4))
        return x.conv(weights, bias, *_window(kind, settings))
    if kind in ("MaxPool", "AveragePool"):
        stride, padding = _window(kind, settings)
        if kind == "AveragePool" and any(padding):
            require(kind, count_include_pad=(settings.get("count_include_pad", 0), 1))
        pool = layers.MaxPool2d if kind == "MaxPool" else layers.AvgPool2d
        return x.then(pool(settings["kernel_shape"], stride, padding))
    if kind == "GlobalAveragePool":
        return x.averaged()
    if kind == "ReduceMean":
        if sorted(np.mod(settings.get("axes", []) if weights is None else weights, 4)) != [2, 3]:
            raise UnsupportedError("a ReduceMean over anything but an image's pixels")
        return x.averaged() if settings.get("keepdims", 1) else x.averaged().reshaped((-1,))
    if kind == "BatchNormalization":
        require(
            kind,
            training_mode=(settings.get("training_mode", 0), 0),
            spatial=(settings.get("spatial", 1), 1),
        )
        return x.normalised(weights, bias, more[2], more[3], settings.get("epsilon", 1e-5))
    if kind == "Scaler":
        return x.affine(1, np.negative(settings.get("offset", 0))).affine(settings.get("scale", 1))
    if kind == "Flatten":
        require(kind, axis=(settings.get("axis", 1), 1))
        return x.reshaped((-1,))
    if kind == "Cast":
        require(kind, to_float=(settings["to"] in FLOAT_TYPES, True))
    elif kind == "Squeeze":
        require(kind, shape=(x.shape, 1))
    elif kind == "Dropout":
        require(kind, training_mode=(bool(operands[1]), False))
    elif kind != "Identity":
        raise UnsupportedError(f"the operator {kind}")
    return x


class _Graph:
    """`values` has a constant, a Path or the reason why there is none, for each tensor. `traces`
    has its values on the probe, by each earlier tensor that it is an elementwise function of."""

    def __init__(self, onnx: Any, model: Any, name: str, shape: tuple[int, ...]) -> None:
        self.onnx, graph, self.room = onnx, model.graph, MOST_CONSTANTS
        self.opsets = {
            "": next(e.version for e in model.opset_import if e.domain in ("", "ai.onnx"))
        }
        self.sizes: set[str] = set()  # tensors that may hold the number of rows, which is unknown
        self.values: dict[str, Any] = {t.name: self._array(t) for t in graph.initializer}
        self.values |= {name: Path(shape), "": None}
        self.traces: dict[str, dict[str, Array]] = {name: {name: PROBE}}

    def _array(self, tensor: Any) -> Any:
        array = self.onnx.numpy_helper.to_array(tensor)
        return array.astype(float) if array.dtype.kind == "f" else array

    def _fold(self, node: Any, given: list[Any]) -> Any:
        kind, shapes = node.op_type, [np.shape(value) for value in given]
        if kind not in FOLDED and kind not in FILLS:
            raise UnsupportedError(f"the operator {kind}")
        sizes = [math.prod(shape) for shape in shapes]
        size = math.prod(sizes) if kind == "Gather" else sum(sizes)
        if kind in FILLS:
            size = sizes[0] * math.prod(given[FILLS[kind]].tolist())
        elif kind in ("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Where"):
            size = math.prod(np.broadcast_shapes(*shapes))
        self.room -= abs(size)
        if self.room < 0:
            raise MemoryError(f"The file computes constants of over {MOST_CONSTANTS:,} numbers.")
        helper = self.onnx.helper
        inputs = {name: value for name, value in zip(node.input, given, strict=True) if name}
        ends = (map(helper.make_empty_tensor_value_info, names) for names in (inputs, node.output))
        graph = helper.make_graph([node], "constant", *map(list, ends))
        evaluator = import_extra("onnx.reference", "onnx").ReferenceEvaluator(graph, self.opsets)
        return evaluator.run(None, inputs)[0]

    def _trace(self, node: Any) -> dict[str, Array]:
        function, varying = _elementwise(node.op_type), [n for n in node.input if n in self.traces]
        if function is None or not varying or any(np.size(self.values[n]) != 1 for n in node.input):
            return {}
        return {
            base: function(
                *(
                    self.traces[n][base] if n in varying else np.ravel(self.values[n])
                    for n in node.input
                )
            )
            for base in self.traces[varying[0]]
            if all(base in self.traces[name] for name in varying)
        }

    def _value(self, node: Any, trace: dict[str, Array]) -> Any:
        kind, given = node.op_type, [self.values[name] for name in node.input]
        settings = {a.name: self.onnx.helper.get_attribute_value(a) for a in node.attribute}
        for base, probed in trace.items():
            for layer in COMPOSED if isinstance(self.values[base], Path) else ():
                if np.allclose(probed, _probed(layer, PROBE), 1e-6, 1e-6):
                    return self.values[base].then(layer.copy())
        if node.domain not in ("", "ai.onnx", "ai.onnx.ml"):
            raise UnsupportedError(f"the operator {node.domain}.{kind}")
        for value in given:
            if isinstance(value, UnsupportedError):
                raise value
        if kind == "Constant":
            (value,) = settings.values()
            return self._array(value) if "value" in settings else np.array(value)
        if kind == "Shape" and isinstance(given[0], Path):
            # Zero is how Reshape is told to keep a side, here the rows.
            return np.array((0, *given[0].shape))[settings.get("start") : settings.get("end")]
        if not any(isinstance(value, Path) for value in given):
            return self._fold(node, given)
        if kind == "Reshape":
            # skl2onnx ends with one column, whatever the number of outputs.
            last_column = given[1].tolist() == [-1, 1] and len(given[0].shape) == 1
            return given[0] if last_column else given[0].reshaped(given[1][1:].tolist())
        if self.sizes.intersection(node.input):
            raise UnsupportedError(f"{kind} with a tensor's size")
        return _translate(kind, settings, *given)

    def add(self, node: Any) -> None:
        with np.errstate(all="ignore"):
            trace = self._trace(node)
        try:
            value = self._value(node, trace)
        except UnsupportedError as error:
            value = error  # unless a later node completes an activation
        first, *others = node.output
        self.values |= dict.fromkeys(others, UnsupportedError(f"{node.op_type}'s second output"))
        self.values[first] = value
        if isinstance(value, Path | UnsupportedError):
            self.traces[first] = trace | {first: PROBE}
        elif node.op_type == "Shape":
            self.sizes |= {first} if isinstance(self.values[node.input[0]], Path) else set()
        elif self.sizes.intersection(node.input):
            self.sizes.add(first)


def from_onnx(path: str | os.PathLike[str]) -> Network:
    """From an ONNX file with one input and one output, whose first axis is the rows."""
    onnx = import_extra("onnx", "onnx")
    try:
        return _network(onnx, onnx.load(os.fspath(path), "protobuf"), path)
    except OSError, MemoryError, ValueError:
        raise
    except Exception as error:  # damage can surface as any error of protobuf or of an operator
        raise ValueError(f"{path} is not an ONNX file, or is damaged ({error!r}).") from error


def _network(onnx: Any, model: Any, path: object) -> Network:
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [given for given in graph.input if given.name not in constants]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise ValueError(
            f"{path} has {len(inputs)} inputs and {len(graph.output)} outputs, not one of each."
        )
    shape = tuple(side.dim_value for side in inputs[0].type.tensor_type.shape.dim[1:])
    if len(shape) not in (1, 3) or min(shape) < 1:
        raise ValueError(
            f"{path} must take (rows, inputs) or (rows, channels, height, width), of fixed sizes."
        )
    whole_number(math.prod(shape), "The number of inputs", most=MAX_WIDTH)
    tensors = _Graph(onnx, model, inputs[0].name, shape)
    for node in graph.node:
        tensors.add(node)
    result = tensors.values[graph.output[0].name]
    if not isinstance(result, Path):
        raise (
            result
            if isinstance(result, UnsupportedError)
            else UnsupportedError("a constant output")
        )
    return result.network()
