"""Transposed convolutions, normalisations within a row, and the layers that move units about."""

import numpy as np
import pytest
import reference
from support import TOLERANCE, assert_close, random_covariance, toy_data

import tagi_cy as tg
from tagi_cy.layers._activations import Smooth
from tagi_cy.layers._formula import exp, sin


def test_random_transposed_convolutions_match_the_reference():
    rng = np.random.default_rng(1)
    for sides in [1, 2] * 25:
        size, stride = rng.integers(1, 5, (2, sides))
        pad, extra = rng.integers(0, (size + 1) // 2), rng.integers(0, stride)
        n_in, n_out = rng.choice([1, 2, 3, 7, 16, 37], 2).tolist()
        kind = tg.ConvTranspose2d if sides == 2 else tg.ConvTranspose1d
        layer = kind(n_in, n_out, *(a.tolist() for a in (size, stride, pad, extra)))
        shape = (n_in, *rng.integers(1, 7, sides).tolist())
        net = tg.Network([layer], input_shape=shape)
        x, std = rng.normal(size=(3, *shape)), rng.uniform(size=(3, *shape))
        actual = net.propagate(x, std=std, covariance="diagonal")
        expected = reference.image_moments(net.layers, x, std**2)
        assert_close(np.array([actual.mean, actual.var]), np.reshape(expected, (2, 3, -1)), 1e-12)


@pytest.mark.usefixtures("every_instruction_set")
def test_a_transposed_convolution_of_one_pixel_trains_like_a_dense_layer(dtype):
    """But for its biases, which its pixels share, and so are fixed here."""
    first = tg.Linear(4, 21), tg.ReLU()
    layers = [*first, tg.Reshape((21, 1, 1)), tg.ConvTranspose2d(21, 3, (2, 5))]
    conv, flat = (tg.Network(each, dtype=dtype) for each in (layers, [*first, tg.Linear(21, 30)]))
    image, dense = conv.layers[-1], flat.layers[-1]
    image.bias_mean = image.bias_var = dense.bias_mean = dense.bias_var = 0
    dense.weight_mean, dense.weight_var = image.weight_mean.reshape(21, 30).T, 0.01
    image.weight_var = 0.01
    for net in conv, flat:
        net.partial_fit(*toy_data(600, 4, 30), 0.5, batch_size=300)
    assert_close(image.weight_var.reshape(21, 30).T, dense.weight_var, TOLERANCE[dtype])
    for key, array in flat.layers[0].arrays.items():
        assert_close(conv.layers[0].arrays[key], array, TOLERANCE[dtype])


@pytest.mark.parametrize(
    "layer",
    [tg.ConvTranspose2d(2, 3, (3, 2), 2, (1, 0), (1, 0)), tg.Rescale((2, 2, 3)), tg.Rescale(2)],
    ids=str,
)
def test_shared_parameters_correlate_units_by_their_variances(layer):
    """A layer is linear in its parameters, so each adds its variance times a second moment."""
    net, rng = tg.Network([layer], input_shape=(2, 2, 3)), np.random.default_rng(2)
    (layer,), mean, cov = net.layers, rng.normal(size=12), random_covariance(rng, 12)
    layer.weight_var, basis = (
        rng.uniform(size=layer.weight_var.shape),
        np.eye(12).reshape(12, 2, 2, 3),
    )

    def sandwich(weights, middle):
        matrix = reference.weigh(layer, basis, weights).reshape(12, -1)
        return matrix.T @ middle @ matrix

    expected = sandwich(layer.weight_mean, cov)
    for std in np.diag(np.sqrt(layer.weight_var.ravel())):
        expected += sandwich(std.reshape(layer.weight_var.shape), cov + np.outer(mean, mean))
    for std in np.diag(np.sqrt(layer.bias_var.ravel())):
        shift = reference.weigh(
            layer, 0 * basis[:1], layer.weight_mean, std.reshape(layer.bias_var.shape)
        )
        expected += np.outer(shift, shift)
    assert_close(net.propagate(mean, cov).cov[0], expected, 1e-12)


def test_moving_units_about_is_exact():
    branches = [[tg.Upsample(2, "linear"), tg.Slice(None, None, -2, axis=1)], [], [tg.ReLU()]]
    layers = [tg.Reshape((2, 3)), tg.Concatenate(branches), tg.Gather([[17, 0], [8, 13], [4, 4]])]
    net, rng = tg.Network(layers, input_shape=(6,)), np.random.default_rng(3)
    mean, cov = rng.normal(size=6), random_covariance(rng, 6)
    x = tg.Inputs.gaussian(mean, cov).sample(2**15, "sobol")
    moments = net.propagate(mean, cov)
    assert moments.method == "closed form"
    assert_close(moments.cov[0], np.cov(net.predict_mean(x).T), 2e-3)


@pytest.mark.parametrize("mode", ["full", "diagonal"])
@pytest.mark.parametrize("kind", [tg.LayerNorm, tg.RMSNorm])
def test_a_wide_normalisation_has_the_moments_of_samples(kind, mode):
    """Even where the units' variances are as large as the spread of their means."""
    net, rng = tg.Network([kind(200)], input_shape=(200,)), np.random.default_rng(4)
    mean, cov = rng.normal(1, 1, 200), np.diag(rng.uniform(0.5, 1.5, 200))
    cov += 5 * (mode == "full" and kind is tg.LayerNorm)
    y = net.predict_mean(rng.multivariate_normal(mean, cov, 20_000))
    moments = net.propagate(mean, cov, covariance=mode, parameter_uncertainty=False, tolerance=None)
    assert_close(moments.mean[0], y.mean(axis=0), 0.015)
    assert_close(moments.std[0], y.std(axis=0), 0.03)


@pytest.mark.parametrize(
    "layer", [tg.LayerNorm(5), tg.RMSNorm(5), tg.Softmax(), tg.PReLU(5)], ids=str
)
def test_the_variance_of_a_slope_is_that_of_slightly_uncertain_weights(layer):
    net, x = tg.Network([tg.Linear(2, 5), layer]), np.array([[0.7, -1.2]])
    arrays = [(own.arrays, key) for own in net.layers for key in own.arrays if key.endswith("var")]
    for own, key in arrays:
        own[key] *= 1e-5
    fixed, expected = net.layerwise().network, 0
    for own, twin in zip(net.layers, fixed.layers, strict=True):
        for group in own.shapes():
            values = twin.arrays[f"{group}_mean"]
            for place, var in np.ndenumerate(own.arrays[f"{group}_var"]):
                before = fixed.jacobian(x)
                values[place] += 1e-6
                expected += var * ((fixed.jacobian(x) - before) / 1e-6) ** 2
                values[place] -= 1e-6
    assert_close(net.jacobian_var(x), expected, 1e-3)


@pytest.mark.parametrize(
    "kind", [tg.Network, tg.MCDropout, tg.Ensemble, tg.Hypermodel, tg.BayesByBackprop]
)
@pytest.mark.slow
def test_a_decoder_learns_a_field(kind):
    (x, _), grid = toy_data(600, 2), np.linspace(-1, 1, 8)
    y = (np.sin(x[:, :1] + grid)[..., None] * np.cos(x[:, 1:] / 2 + grid)[:, None]).reshape(600, -1)
    layers = [
        *(tg.Linear(2, 32), tg.LayerNorm(32), tg.ELU(), tg.Linear(32, 128), tg.PReLU()),
        *(tg.Reshape((32, 2, 2)), tg.ConvTranspose2d(32, 8, 2, 2), tg.RMSNorm(8), tg.Mish()),
        *(
            tg.Concatenate([[tg.Upsample(2)], [tg.ConvTranspose2d(8, 4, 4, 2, 1)]]),
            tg.Conv2d(12, 1, 3, 1, 1),
        ),
    ]
    options = {
        tg.Ensemble: {"members": 2, "prior_scale": 0.1},
        tg.Hypermodel: {"index_size": 2, "passes": 2, "prior_scale": 0.1},
        tg.BayesByBackprop: {"initial_std": 0.05},
    }
    net = kind(layers, dtype="float32", **options.get(kind, {}))
    net.fit(x[:500], y[:500], 0.05, epochs=40)
    assert np.sqrt(np.mean((net.predict(x[500:]).mean - y[500:]) ** 2)) < 0.35 * y.std()


def test_a_new_activation_is_its_formula():
    class Odd(Smooth):
        @staticmethod
        def formula(z):
            return 2 - (z - sin(z) / 2) / (3 + exp(-z * z / 8)) + 1 / (9 + z * z)

    def plain(z):
        return 2 - (z - np.sin(z) / 2) / (3 + np.exp(-z * z / 8)) + 1 / (9 + z * z)

    u, w = reference.normal_rule([])
    values = plain(np.array([[0.3], [-2]]) + np.array([[0.8], [1.5]]) * u)
    moments = tg.Network([Odd()], input_shape=(2,)).propagate([0.3, -2], [[0.64, 1.2], [1.2, 2.25]])
    assert_close(moments.mean[0], values @ w, 1e-10)
    assert_close(moments.cov[0], np.cov(values, aweights=w, bias=True), 1e-8)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: tg.Reshape((2, 5)), "takes 10 units"),
        (lambda: tg.Reshape((2, 3, 5, 2)), r"must be \(units,\)"),
        (lambda: tg.Slice(3, 1), "leaves nothing"),
        (lambda: tg.Slice(0, 1, 0), "step must not be zero"),
        (lambda: tg.Gather([60]), "takes unit 60"),
        (lambda: tg.Gather([0.5]), "whole numbers"),
        (lambda: tg.Gather([[0]], [[np.nan]]), "must be finite"),
        (lambda: tg.Upsample(2, "cubic"), "mode must be one of"),
        (lambda: tg.Conv1d(2, 2, 1), "takes a sequence"),
        (lambda: tg.ConvTranspose2d(2, 2, 1, 1, 3), "nothing is left"),
        (lambda: tg.ConvTranspose2d(2, 2, 3, 2, 0, 2), "below the stride"),
        (lambda: tg.Concatenate([[], [tg.Flatten()]]), "cannot join"),
        (lambda: tg.Concatenate([tg.ReLU(), tg.ReLU()]), "lists of layers"),
        (lambda: tg.LayerNorm((2, 5, 6)), "takes the shape"),
        (lambda: tg.PReLU(3), "takes 3 channels"),
    ],
)
def test_a_mistake_is_named(layer, message):
    with pytest.raises(ValueError, match=message):
        tg.Network([layer()], input_shape=(2, 6, 5))
