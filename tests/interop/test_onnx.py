"""Graphs written node by node, against ONNX's own evaluator."""

import itertools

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
        ([node("Einsum", ["w", "x"], ["y"], equation="ik,...i->...k")], 18),
        ([PRODUCT, node("Sum", ["z", "x", "b"], ["y"])], 13),
        (
            [
                *(PRODUCT, node("Reshape", ["z", "column"], ["c"]), node("Tanh", ["c"], ["t"])),
                *(node("Mul", ["t", "b"], ["m"]), node("Reshape", ["m", "nine"], ["y"])),
            ],
            18,
        ),
    ],
    ids=[
        "Gemm",
        "an older operator set",
        "Dropout",
        "a computed constant",
        "Einsum",
        "Sum",
        "a column",
    ],
)
def test_it_follows_the_specification(nodes, opset, tmp_path):
    path = written(tmp_path, nodes, opset, w=W, b=B, off=False, column=[-1, 1], nine=[-1, 9])
    (expected,) = reference.ReferenceEvaluator(str(path)).run(None, {"x": X})
    assert_close(tg.from_onnx(path).predict(X).mean, expected, 1e-12)


@pytest.mark.parametrize(
    ("kind", "padding"),
    [
        *itertools.product(["Conv", "ConvTranspose", "AveragePool"], ["SAME_UPPER", "SAME_LOWER"]),
        ("MaxPool", "SAME_UPPER"),  # the evaluator pads the wrong end for the other
    ],
)
def test_padding_to_the_same_size(kind, padding, tmp_path):
    inputs, x = ["x", "w"][: 1 + ("Conv" in kind)], RNG.normal(size=(2, 2, 6, 5))
    nodes = [node(kind, inputs, ["y"], auto_pad=padding, kernel_shape=[3, 2], strides=[2, 1])]
    path = written(tmp_path, nodes, shape=x.shape[1:], w=RNG.normal(size=(2, 2, 3, 2)))
    (expected,) = reference.ReferenceEvaluator(str(path)).run(None, {"x": x})
    assert_close(tg.from_onnx(path).predict_mean(x), expected.reshape(2, -1), 1e-12)


@pytest.mark.parametrize(("kind", "dtype"), [("Div", np.int32), ("Sub", np.uint8)])
def test_an_input_of_whole_numbers_is_refused(kind, dtype, tmp_path):
    model = onnx.load(written(tmp_path, [node(kind, ["x", "two"], ["y"])], two=dtype(2)))
    model.graph.input[0].type.tensor_type.elem_type = model.graph.initializer[0].data_type
    onnx.save(model, tmp_path / "net.onnx")
    with pytest.raises(ValueError, match=f"an input of the type {dtype.__name__.upper()}"):
        tg.from_onnx(tmp_path / "net.onnx")


REFUSED = {
    "fails on 7 rows": [node("Gemm", ["x", "w", "column"], ["y"])],
    "it fails on 7": [PRODUCT, node("Mul", ["z", "column"], ["y"])],
    "training_mode": [PRODUCT, node("Dropout", ["z", "", "on"], ["y"])],
    "RandomNormal": [node("RandomNormal", [], ["r"], shape=[3]), node("Add", ["x", "r"], ["y"])],
    "differs from the model": [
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


def test_an_absurd_input_is_refused(tmp_path):
    path = written(tmp_path, [node("Mul", ["x", "two"], ["y"])], shape=(2**31,), two=2.0)
    with pytest.raises(ValueError, match="at most"):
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
