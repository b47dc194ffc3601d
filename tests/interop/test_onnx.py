"""Graphs written node by node, against ONNX's own evaluator."""

import numpy as np
import pytest
from support import assert_close

import tagi_cy as tg

onnx = pytest.importorskip("onnx")
reference = pytest.importorskip("onnx.reference")
node = onnx.helper.make_node
RNG = np.random.default_rng(0)
X, W, B = RNG.normal(size=(3, 3)), RNG.normal(size=(3, 3)), RNG.normal(size=3)
PRODUCT = node("MatMul", ["x", "w"], ["z"])


def written(folder, nodes, opset=18, shape=(3,), **constants):
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, sides)
        for name, sides in (("x", ["rows", *shape]), ("y", None))
    )
    tensors = [onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()]
    graph = onnx.helper.make_graph(nodes, "test", [x], [y], tensors)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    return folder / "net.onnx"


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ([node("Gemm", ["x", "w", "b"], ["y"], alpha=0.5, beta=-2.0, transB=1)], 18),
        ([PRODUCT, node("Unsqueeze", ["b"], ["c"], axes=[0]), node("Sub", ["c", "z"], ["y"])], 11),
        ([PRODUCT, node("Dropout", ["z", "", "off"], ["y"])], 18),
        ([node("Transpose", ["w"], ["t"]), node("MatMul", ["x", "t"], ["y"])], 13),
    ],
    ids=["Gemm", "an older operator set", "Dropout", "a computed constant"],
)
def test_it_follows_the_specification(nodes, opset, tmp_path):
    path = written(tmp_path, nodes, opset, w=W, b=B, off=False)
    (expected,) = reference.ReferenceEvaluator(str(path)).run(None, {"x": X})
    assert_close(tg.from_onnx(path).predict(X).mean, expected, 1e-12)


REFUSED = {
    "varies over the rows": [node("Gemm", ["x", "w", "column"], ["y"])],
    "varies over the rows or": [PRODUCT, node("Mul", ["z", "column"], ["y"])],
    "training_mode": [PRODUCT, node("Dropout", ["z", "", "on"], ["y"])],
    "RandomNormal": [node("RandomNormal", [], ["r"], shape=[3]), node("Add", ["x", "r"], ["y"])],
    "a tensor's size": [
        node("Shape", ["x"], ["rows"], end=1),
        node("Cast", ["rows"], ["n"], to=11),
        node("Mul", ["x", "n"], ["y"]),
    ],
    "computes constants": [
        node("ConstantOfShape", ["huge"], ["c"]),
        node("Add", ["x", "c"], ["y"]),
    ],
    "damaged": [node("Relu", ["absent"], ["y"])],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_would_be_misread_is_refused(reason, tmp_path):
    path = written(tmp_path, REFUSED[reason], w=W, column=B[:, None], on=True, huge=[2**16] * 2)
    with pytest.raises((ValueError, MemoryError), match=reason):
        tg.from_onnx(path)


@pytest.mark.parametrize(("width", "error"), [(2**31, ValueError), (2**22, MemoryError)])
def test_an_absurd_input_is_refused(width, error, tmp_path):
    path = written(tmp_path, [node("Mul", ["x", "two"], ["y"])], shape=(width,), two=2.0)
    with pytest.raises(error, match=r"at most|would need"):
        tg.from_onnx(path)


def test_a_damaged_file_is_refused_or_works(tmp_path):
    nodes = [PRODUCT, node("Tanh", ["z"], ["a"]), node("Gemm", ["a", "w", "b"], ["y"])]
    path, rng, refused = written(tmp_path, nodes, w=W, b=B), np.random.default_rng(0), 0
    content = path.read_bytes()
    for _ in range(400):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            net = tg.from_onnx(path)
            assert np.isfinite(net.predict(np.ones((1, net.n_inputs))).mean).all()
        except ValueError, FloatingPointError:
            refused += 1
    assert 50 < refused < 400
