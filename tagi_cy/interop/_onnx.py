"""An ONNX file's graph, followed on a tensor, and checked by ONNX's reference evaluator."""

import math
import os
import warnings
from typing import Any

import numpy as np

from tagi_cy._network import Network
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy._utils.validation import whole_number
from tagi_cy.interop._agreement import verified
from tagi_cy.interop._elementwise import Unfinished, finished, varies
from tagi_cy.interop._onnx_operators import ELEMENTWISE, LAYERS, Node
from tagi_cy.interop._path import UnsupportedError
from tagi_cy.interop._tensor import Tensor, moved
from tagi_cy.layers._base import MAX_WIDTH

FLOAT_TYPES: dict[int, type[np.floating]] = {1: np.float32, 10: np.float16, 11: np.float64}
# Operators that copy entries, and which of their inputs they copy from.
MOVES = dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"), slice(1))
MOVES |= dict.fromkeys(("Slice", "Split", "Gather", "Tile", "Expand", "Identity"), slice(1))
MOVES |= dict.fromkeys(("DepthToSpace", "SpaceToDepth", "GatherElements", "GatherND"), slice(1))
MOVES |= {"Concat": slice(None), "Pad": slice(0, 3, 2), "ScatterND": slice(0, 3, 2)}
MOVES |= {"Where": slice(1, 3)}
# Evaluated where all their inputs are constants. None of them draws or loops.
FOLDED = {*MOVES, *ELEMENTWISE, "Constant", "ConstantOfShape", "Shape", "Size", "Range", "Equal"}
FOLDED |= {
    "Einsum",
    "MatMul",
    "Gemm",
    "ReduceProd",
    "ReduceL2",
    "Floor",
    "Ceil",
    "Mod",
    "Not",
    "And",
    "Or",
}
# The reference evaluator does not follow what these meant before operator set 14.
MISREAD = {"BatchNormalization", "Softmax"}
MOST_CONSTANTS = 2**28  # numbers that all evaluations together may produce


class _Graph:
    """`values` has a constant, a tensor or what is unfinished, by name."""

    def __init__(self, onnx: Any, model: Any, name: str, shape: tuple[int, ...]) -> None:
        self.onnx, self.model, self.room = onnx, model, MOST_CONSTANTS
        self.opsets = {
            entry.domain.removesuffix("ai.onnx"): entry.version for entry in model.opset_import
        }
        constants = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
        self.values: dict[str, Any] = {key: _widened(array) for key, array in constants.items()}
        self.values |= {name: Tensor.input(shape), "": None}

    def evaluate(self, proto: Any, given: list[Any]) -> list[Any]:
        """One node, by the reference evaluator, once its results are known to fit."""
        helper, alone = self.onnx.helper, type(proto)()
        alone.CopyFrom(proto)
        alone.input[:] = ["" if value is None else f"input {k}" for k, value in enumerate(given)]
        inputs = {name: value for name, value in zip(alone.input, given, strict=True) if name}
        self._make_room(alone, inputs)
        ends = (map(helper.make_empty_tensor_value_info, names) for names in (inputs, alone.output))
        graph = helper.make_graph([alone], "node", *map(list, ends))
        evaluator = import_extra("onnx.reference", "onnx").ReferenceEvaluator(graph, self.opsets)
        return [_widened(result) for result in evaluator.run(None, inputs)]

    def _make_room(self, proto: Any, inputs: dict[str, Array]) -> None:
        helper, schema = self.onnx.helper, self.onnx.defs.get_schema(proto.op_type, self.opsets[""])
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in inputs.items()
        }
        if proto.op_type in ("Resize", "Upsample", "AveragePool", "Cast", "CastLike"):
            return  # their callers bound them, or they keep the size
        small = {name: a for name, a in inputs.items() if a.size <= 64}
        data = {name: self.onnx.numpy_helper.from_array(a) for name, a in small.items()}
        for found in self.onnx.shape_inference.infer_node_outputs(
            schema, proto, types, data
        ).values():
            self.room -= math.prod(side.dim_value for side in found.tensor_type.shape.dim)
        if self.room < 0:
            raise MemoryError(f"The file computes constants of over {MOST_CONSTANTS:,} numbers.")

    def _moved(self, proto: Any, given: list[Any], settings: dict[str, Any]) -> list[Any]:
        places = [k for k in range(len(given))[MOVES[proto.op_type]] if given[k] is not None]
        is_copy = settings.get("reduction", b"none") == b"none" and not settings.get("value")
        if not is_copy or any(varies(x) for k, x in enumerate(given) if k not in places):
            raise UnsupportedError(f"this use of the operator {proto.op_type}")

        def move(numbers: list[Array]) -> list[Any]:
            inputs = dict(enumerate(given)) | dict(zip(places, numbers, strict=True))
            return self.evaluate(proto, list(inputs.values()))

        return moved(move, [given[k] for k in places])

    def _results(self, proto: Any) -> list[Any]:
        kind, given = proto.op_type, [self.values[name] for name in proto.input]
        settings = {a.name: self.onnx.helper.get_attribute_value(a) for a in proto.attribute}
        node = Node(kind, self.opsets[""], settings, lambda *x: self.evaluate(proto, list(x))[0])
        if proto.domain not in ("", "ai.onnx", "ai.onnx.ml"):
            raise UnsupportedError(f"the operator {proto.domain}.{kind}")
        if kind in ("Shape", "Size") or (kind == "CastLike" and not varies(given[0])):
            finished(*(x for x in given if isinstance(x, Unfinished) and not x.shape))
            given = [np.broadcast_to(0.0, x.shape) if varies(x) else x for x in given]
        if not any(map(varies, given)):
            if kind not in FOLDED:
                raise UnsupportedError(f"the operator {kind}")
            return self.evaluate(proto, given)
        if kind in ELEMENTWISE and not (kind == "Where" and not varies(given[0])):
            return [ELEMENTWISE[kind](node, *given)]
        finished(*given)
        if kind in MOVES:
            return self._moved(proto, given, settings)
        if kind not in LAYERS:
            raise UnsupportedError(f"the operator {kind}")
        if kind not in ("MatMul", "Gemm", "Einsum") and any(map(varies, given[1:])):
            raise UnsupportedError(f"{kind} with weights that depend on the input")
        return [LAYERS[kind](node, *given)]

    def add(self, proto: Any) -> None:
        try:
            results = self._results(proto)
        except UnsupportedError as error:
            results = [Unfinished(error)] * len(proto.output)  # unless nothing uses it
        others = Unfinished(UnsupportedError(f"the second output of {proto.op_type}"))
        self.values |= dict.fromkeys(filter(None, proto.output), others)
        self.values |= {name: x for name, x in zip(proto.output, results, strict=False) if name}


def _widened(array: Any) -> Any:
    array = np.asarray(array)
    return array.astype(float) if array.dtype.kind == "f" else array


def from_onnx(path: str | os.PathLike[str]) -> Network:
    """The network in an ONNX file.

    Parameters
    ----------
    path : str or path-like
        Its graph has one input and one output, whose first axis is the rows.

    Returns
    -------
    Network
        In float64, with no variances. Its outputs are each row of the graph's, flattened.

    Raises
    ------
    ValueError
        If an operator has no layer here, or the network differs from ONNX's reference evaluator on
        seeded points.

    Examples
    --------
    >>> import onnx
    >>> graph = "g (float[rows, 2] x) => (float[rows, 2] y) { y = Elu(x) }"
    >>> onnx.save(onnx.parser.parse_model(f'<opset_import: ["": 22]> {graph}'), "elu.onnx")
    >>> tg.from_onnx("elu.onnx").layers
    (ELU(1.0),)
    """
    onnx = import_extra("onnx", "onnx")
    try:
        with warnings.catch_warnings(action="ignore"):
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
    name, declared = inputs[0].name, inputs[0].type.tensor_type
    if declared.elem_type not in FLOAT_TYPES:
        kind = onnx.TensorProto.DataType.Name(declared.elem_type)
        raise UnsupportedError(f"an input of the type {kind}: a network's are real numbers")
    fixed, *shape = [side.dim_value for side in declared.shape.dim] or [0, 0]
    if min(shape, default=1) < 1:
        raise ValueError(f"{path} must take rows of a fixed shape, such as (rows, 3).")
    rows = max(fixed, 1)
    whole_number(rows * math.prod(shape), "The number of inputs", most=MAX_WIDTH)
    tensors = _Graph(onnx, model, name, (rows, *shape))
    for node in graph.node:
        tensors.add(node)
    finished(result := tensors.values[graph.output[0].name])
    if not isinstance(result, Tensor):
        raise UnsupportedError("a constant output")
    network = result.network(rows)
    if tensors.opsets[""] < 14 and MISREAD.intersection(node.op_type for node in graph.node):
        model = import_extra("onnx.version_converter", "onnx").convert_version(model, 14)
    evaluator = import_extra("onnx.reference", "onnx").ReferenceEvaluator(model)

    def source(x: Array) -> Array:
        """In batches of the graph's size, if it has one."""
        size = rows if fixed > 0 else len(x)
        batches = np.resize(x, (-(-len(x) // size), size, *shape))
        outputs = np.array([evaluator.run(None, {name: batch})[0] for batch in batches])
        return outputs.reshape(len(batches) * size, -1)[: len(x)] if fixed > 0 else outputs[0]

    return verified(network, source, FLOAT_TYPES[declared.elem_type])
