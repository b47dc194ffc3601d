"""ONNX's own cases, for every operator that is claimed. A case's first input stays the input, and
the others become constants. It is taken as rows along its first axis, and again as a single row."""

import copy
import warnings

import numpy as np
import pytest

import tagi_cy as tg
from tagi_cy.interop._onnx import MOVES
from tagi_cy.interop._onnx_operators import ELEMENTWISE, LAYERS

onnx = pytest.importorskip("onnx")
CLAIMED = {*MOVES, *ELEMENTWISE, *LAYERS}
# These are layers only as parts of an activation or a normalisation, and the last has no case.
WITHOUT_A_CASE = {"Greater", "GreaterOrEqual", "LessOrEqual", "Reciprocal", "Scaler"}


def cases():
    with warnings.catch_warnings(action="ignore"):
        every = pytest.importorskip("onnx.backend.test.case.node").collect_testcases()
    for case in every:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        kinds, arrays = {node.op_type for node in graph.node}, [*inputs, outputs[0]]
        if (
            kinds & CLAIMED
            and inputs
            and all(isinstance(a, np.ndarray | np.generic) for a in arrays)
        ):
            for given, array in zip(graph.input[1:], inputs[1:], strict=True):
                graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(array), given.name)
                )
            del graph.input[1:], graph.output[1:]
            if inputs[0].size and inputs[0].ndim and outputs[0].size:
                yield case, kinds, inputs[0], outputs[0]


def as_one_row(model, x):
    model = copy.deepcopy(model)
    graph, given = model.graph, model.graph.input[0]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(x.shape), "its shape"))
    graph.node.insert(0, onnx.helper.make_node("Reshape", ["row", "its shape"], [given.name]))
    element = given.type.tensor_type.elem_type
    given.CopyFrom(onnx.helper.make_tensor_value_info("row", element, [1, x.size]))
    return model


@pytest.mark.slow
def test_each_case_is_met_or_refused(tmp_path):
    met = set()
    for case, kinds, x, expected in cases():
        for model, rows in (case.model, len(x)), (as_one_row(case.model, x), 1):
            onnx.save(model, tmp_path / "case.onnx")
            try:
                net = tg.from_onnx(tmp_path / "case.onnx")
            except ValueError as error:
                assert "differs" not in str(error) or model is case.model, case.name
                continue
            if np.isfinite(x).all():
                actual, tolerance = (
                    net.predict_mean(x.reshape(rows, -1)),
                    np.finfo(x.dtype).resolution,
                )
                np.testing.assert_allclose(
                    actual.ravel(),
                    expected.ravel(),
                    max(case.rtol, tolerance),
                    10 * tolerance,
                    err_msg=case.name,
                )
                met |= kinds
    assert CLAIMED - met == WITHOUT_A_CASE
