"""An uncertain network's derivatives, against differences of its predictions and of its draws."""

import numpy as np
import pytest
import reference
from support import (
    ACTIVATIONS,
    IMAGE_NETWORKS,
    assert_close,
    central_differences,
    dense,
    randomise_variances,
    toy_data,
)

import tagi_cy as tg

EVERY_ACTIVATION = [*ACTIVATIONS, *(kind() for kind in reference.SMOOTH), tg.SELU(), tg.ELU()]


def differences(net, x):
    return central_differences(net, x, [1e-5] * net.n_inputs)


@pytest.mark.usefixtures("every_instruction_set")
@pytest.mark.parametrize("widths", [[5, 70, 9, 3], [2, 9, 37]], ids=["backwards", "forwards"])
@pytest.mark.parametrize("activation", EVERY_ACTIVATION, ids=str)
def test_the_mean_is_the_slope_of_the_prediction(activation, widths):
    net = randomise_variances(dense(widths, activation))
    for n in 1, 75:
        x = toy_data(n, widths[0])[0]
        assert_close(net.jacobian(x), differences(net, x), 1e-6)


@pytest.mark.parametrize("extra", [0, 300], ids=["backwards", "forwards"])
@pytest.mark.parametrize("name", [name for name in IMAGE_NETWORKS if "tile" not in name])
def test_so_it_is_through_image_layers(name, extra):
    shape, layers = IMAGE_NETWORKS[name]
    net = tg.Network(layers, input_shape=shape)
    if extra:
        layers = [tg.Tanh(), *layers, tg.Flatten(), tg.GELU(), tg.Linear(net.n_outputs, extra)]
        net = tg.Network(layers, input_shape=shape)
    x = toy_data(3, net.n_inputs)[0]
    assert_close(net.jacobian(x), differences(net, x), 1e-6)


@pytest.mark.parametrize("size", [2, 20], ids=["backwards", "forwards"])
@pytest.mark.parametrize("first", [tg.PReLU(3), tg.LayerNorm(3), tg.Softmax(), tg.Exp()], ids=str)
def test_so_it_is_when_another_layer_comes_first(first, size):
    layers = [first, tg.Linear(3, 4), tg.Tanh(), tg.Linear(4, 4), tg.Exp(), tg.Linear(4, size)]
    net, x = tg.Network(layers, input_shape=(3,)), toy_data(5)[0]
    assert_close(net.jacobian(x), differences(net, x), 1e-6)


@pytest.mark.parametrize("n_inputs", [1, 70])
@pytest.mark.parametrize("activation", EVERY_ACTIVATION, ids=str)
def test_the_variance_is_that_of_sampled_weights(activation, n_inputs):
    """It is exact for one hidden layer."""
    net, rng = randomise_variances(dense([n_inputs, 3, 2], activation)), np.random.default_rng(0)
    x, (first, _, last) = 2 * rng.normal(size=(2, n_inputs)), net.layers
    w, b, top = (
        rng.normal(mean, np.sqrt(var), (30_000, *mean.shape))
        for mean, var in (
            (first.weight_mean, first.weight_var),
            (first.bias_mean, first.bias_var),
            (last.weight_mean, last.weight_var),
        )
    )
    plain = tg.Network([activation], input_shape=(3,))
    for point, actual in zip(x, net.jacobian_var(x), strict=True):
        slopes = top @ plain.jacobian(w @ point + b) @ w
        np.testing.assert_allclose(actual, slopes.var(axis=0), rtol=0.1)
        assert actual.mean() == pytest.approx(slopes.var(axis=0).mean(), rel=0.03)


def test_the_variance_through_a_convolution_and_a_maximum():
    layers = [tg.Conv2d(1, 1, 1), tg.MaxPool2d(2), tg.Flatten()]
    net = tg.Network(layers, input_shape=(1, 2, 2), dtype="float32")
    net.layers[0].weight_mean, net.layers[0].weight_var = 1, 0.25
    assert_close(net.jacobian_var([0.1, 0.3, 0.29, -5]), np.array([[[0, 0.25, 0, 0]]]), 1e-12)


@pytest.mark.parametrize("method", ["jacobian", "jacobian_var"])
def test_rows_threads_and_bad_numbers(method):
    x = toy_data(300, 40)[0]
    one, many = (getattr(dense([40, 90, 3], tg.GELU(), n_threads=n), method) for n in (1, 7))
    expected = one(x)
    np.testing.assert_array_equal(many(x), expected)
    assert_close(many(x[200:201]), expected[200:201], 1e-12)
    assert many(x[:0]).shape == (0, 3, 40)
    x[7, 1] = np.inf
    with pytest.raises(ValueError, match="inf at row 7, column 1"):
        many(x)
    assert_close(many(x[:7]), expected[:7], 1e-12)
