"""Convolutions, pooling, batch normalisation and residual blocks under TAGI."""

import copy
import tracemalloc

import numpy as np
import pytest
import reference
from support import IMAGE_NETWORKS, TOLERANCE, assert_close, random_covariance

import tagi_cy as tg
from tagi_cy.layers._base import walk

every_network = pytest.mark.parametrize("name", IMAGE_NETWORKS)


def build(name, **options):
    shape, layers = IMAGE_NETWORKS[name]
    net, rng = tg.Network(layers, input_shape=shape, **options), np.random.default_rng(0)
    for layer in walk(net.layers):
        if isinstance(layer, tg.BatchNorm):
            for key in "running_mean", "running_var", "weight_mean", "bias_mean":
                setattr(layer, key, rng.uniform(0.5, 1.5, layer.weight_mean.shape))
        if isinstance(layer, tg.Rescale | tg.LayerNorm | tg.RMSNorm):
            layer.weight_mean, layer.bias_mean = rng.normal(size=(2, *layer.weight_mean.shape))
        if isinstance(layer, tg.PReLU):
            layer.slope_mean = rng.uniform(-0.5, 1.5, layer.slope_mean.shape)
        elif layer.shapes():
            layer.weight_var *= rng.uniform(0.1, 1, layer.weight_var.shape)
    return net, rng.normal(size=(5, *shape))


@every_network
@pytest.mark.usefixtures("every_instruction_set")
def test_predictions_match_the_reference(name, dtype):
    net, x = build(name, rule="linear", dtype=dtype)
    mean, var = reference.image_moments(net.layers, x, 0 * x)
    p = net.predict(x)
    assert_close(p.mean, mean.reshape(5, -1), TOLERANCE[dtype])
    assert_close(p.epistemic_var, var.reshape(5, -1), TOLERANCE[dtype])
    np.testing.assert_array_equal(net.predict(x.reshape(5, -1)).mean, p.mean)
    assert_close(net.predict(x[3]).mean, p.mean[3:4], TOLERANCE[dtype])


def test_random_convolutions_match_the_reference():
    rng = np.random.default_rng(1)
    for _ in range(60):
        size, stride, pad = (tuple(rng.integers(low, 5, 2).tolist()) for low in (1, 1, 0))
        n_in, n_out = rng.choice([1, 2, 3, 7, 16, 37], 2).tolist()
        shape = (n_in, *(size + rng.integers(0, 9, 2)).tolist())
        net = tg.Network([tg.Conv2d(n_in, n_out, size, stride, pad)], input_shape=shape)
        x, std = rng.normal(size=(3, *shape)), rng.uniform(size=(3, *shape))
        actual = net.propagate(x, std=std, covariance="diagonal")
        expected = reference.image_moments(net.layers, x, std**2)
        assert_close(np.array([actual.mean, actual.var]), np.reshape(expected, (2, 3, -1)), 1e-12)


@pytest.mark.usefixtures("every_instruction_set")
def test_convolutions_that_cover_their_input_train_like_dense_layers(dtype):
    rng = np.random.default_rng(2)
    layers = [tg.Conv2d(3, 21, (4, 5)), tg.ReLU(), tg.Conv2d(21, 2, 1), tg.Flatten()]
    conv = tg.Network(layers, input_shape=(3, 4, 5), dtype=dtype)
    flat = tg.Network([tg.Linear(60, 21), tg.ReLU(), tg.Linear(21, 2)], dtype=dtype)
    pairs = [(flat.layers[k].arrays, conv.layers[k].arrays) for k in (0, 2)]
    for dense, image in pairs:
        for key in dense:
            dense[key][...] = image[key].reshape(dense[key].shape)
    x, y = rng.normal(size=(600, 60)), rng.normal(size=(600, 2))
    for net in conv, flat:
        net.partial_fit(x, y, 0.5, batch_size=300)
    for dense, image in pairs:
        for key in dense:
            assert_close(image[key].reshape(dense[key].shape), dense[key], TOLERANCE[dtype])


@every_network
def test_tagi_learns_through_every_layer_with_the_same_bits_on_any_threads(name):
    net, x = build(name, dtype="float32", n_threads=1)
    x = np.random.default_rng(3).normal(size=(48, *x.shape[1:]))
    y, twin = net.draw(1)(x), copy.deepcopy(net)
    twin.n_threads = 7
    for each in net, twin:
        each.fit(x, y, 0.1 * y.std(), epochs=12)
    np.testing.assert_array_equal(net.predict(x).std, twin.predict(x).std)
    assert np.all(net.predict(x).epistemic_var > 0)
    assert net.history[-1].mean() < 0.8 * net.history[0].mean()


def as_dense(layers, shape):
    """The same function, with a dense layer for each run of linear ones."""
    size = int(np.prod(shape))
    basis = np.vstack([np.zeros(size), np.eye(size)]).reshape(-1, *shape)
    result = []
    for layer in layers:
        if isinstance(layer, tg.ReLU | tg.GELU):
            result.append(layer)
            continue
        values = reference.image_moments([layer], basis, 0 * basis)[0]
        table, size = values.reshape(len(values), -1), values[0].size
        result.append(tg.Linear(len(table) - 1, size))
        result[-1].weight_mean, result[-1].bias_mean = (table[1:] - table[0]).T, table[0]
        basis = np.vstack([np.zeros(size), np.eye(size)]).reshape(-1, *values.shape[1:])
    return result


@pytest.mark.parametrize("name", ["strided", "normalised"])
@pytest.mark.parametrize("independent", [False, True])
def test_full_covariance_equals_the_dense_networks(name, independent):
    net, x = build(name)
    cov = 0.3 * random_covariance(np.random.default_rng(4), net.n_inputs)
    given = {"std": np.diag(cov) ** 0.5} if independent else {"cov": cov}
    twin = tg.Network(as_dense(net.layers, net.input_shape))
    actual, expected = (
        each.propagate(x.reshape(5, -1), **given, parameter_uncertainty=False)
        for each in (net, twin)
    )
    for moment in "mean", "cov", "cross_cov":
        assert_close(getattr(actual, moment), getattr(expected, moment), 1e-10)


@pytest.mark.slow
def test_uncertain_kernels_correlate_positions_as_samples_do():
    layers = [
        tg.Conv2d(2, 2, 2, padding=(1, 0)),
        tg.BatchNorm(2),
        tg.Conv2d(2, 1, 2, stride=(2, 1)),
    ]
    net, rng, n = tg.Network(layers, input_shape=(2, 3, 4)), np.random.default_rng(5), 200_000
    mean, cov = rng.normal(size=24), 0.5 * random_covariance(rng, 24)
    net.layers[1].weight_var = net.layers[1].bias_var = 0.3
    x = rng.multivariate_normal(mean, cov, n).reshape(n, 2, 3, 4)
    for layer in net.layers:
        w, v, b, c = reference.parameters(layer)
        w, b = rng.normal(w, v**0.5, (n, *w.shape)), rng.normal(b, c**0.5, (n, *b.shape))
        if isinstance(layer, tg.BatchNorm):
            x = x * w[:, :, None, None]
        else:
            kernels = w.reshape(*w.shape[:3], -1)
            x = np.einsum("nchwk,nock->nohw", reference.windows(x, layer, 0), kernels)
        x = x + b[:, :, None, None]
    assert_close(net.propagate(mean, cov).cov[0], np.cov(x.reshape(n, -1).T), 0.02)


@pytest.mark.parametrize("shortcut", [[], [tg.Conv2d(2, 2, 1)]], ids=["identity", "convolution"])
def test_a_residual_block_carries_the_covariance_of_skip_and_branch(shortcut):
    block = tg.Residual([tg.Conv2d(2, 3, 3, padding=1), tg.ReLU(), tg.Conv2d(3, 2, 1)], shortcut)
    net, rng = tg.Network([block], input_shape=(2, 2, 3)), np.random.default_rng(6)
    mean, cov = rng.normal(size=12), random_covariance(rng, 12)
    x = tg.Inputs.gaussian(mean, cov).sample(2**16, "sobol")
    joint = np.cov(np.hstack([x, net.layerwise().network.predict(x).mean]).T)
    moments = net.propagate(mean, cov, parameter_uncertainty=False)
    assert_close(moments.cov[0], joint[12:, 12:], 2e-3)
    assert_close(moments.cross_cov[0], joint[:12, 12:], 2e-3)


@pytest.mark.parametrize("name", ["pooled", "residual", "decoder", "sequences", "skips", "units"])
def test_for_a_small_variance_full_mode_is_the_linearisation(name):
    net, x = build(name)
    fixed, cov = net.layerwise().network, random_covariance(np.random.default_rng(7), net.n_inputs)
    slopes = fixed.jacobian(x)
    moments = fixed.propagate(x, 1e-16 * cov)
    assert_close(moments.cov * 1e16, slopes @ cov @ slopes.swapaxes(1, 2), 1e-6)
    assert_close(moments.cross_cov * 1e16, cov @ slopes.swapaxes(1, 2), 1e-6)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            [tg.Conv2d(3, 4, 3)],
            r"Layer 0, Conv2d\(3, 4, 3, 1, 0\), takes 3 channels but is given 2",
        ),
        ([tg.Conv2d(2, 4, 3), tg.Conv2d(4, 4, 5)], "Layer 1, .* larger than its input of 4 by 3"),
        ([tg.ReLU(), tg.Linear(60, 1)], r"Layer 1, .* put Flatten\(\) before it"),
        ([tg.Flatten(), tg.MaxPool2d(2)], "Layer 1, .* takes an image"),
        ([tg.BatchNorm(3)], "Layer 0, .* takes 3 channels"),
        ([tg.Residual([tg.Conv2d(2, 2, 3)])], r"Layer 0, .* cannot add \(2, 4, 3\) to \(2, 6, 5\)"),
        ([tg.Residual([tg.ReLU(), tg.BatchNorm(5)])], r"its layer 1, BatchNorm\(5\), takes 5"),
    ],
)
def test_a_shape_mistake_names_its_layer(layers, message):
    with pytest.raises(ValueError, match=message):
        tg.Network(layers, input_shape=(2, 6, 5))


def test_a_layer_on_whole_images_averages_starts_with_less_variance():
    def head(pool):
        layers = [tg.Conv2d(1, 2 * pool**2, 1), tg.AvgPool2d(pool), tg.Flatten()]
        return tg.Network([*layers, tg.Linear(32, 3)], input_shape=(1, 4, 4)).layers[-1]

    assert_close(32 * head(4).weight_var, head(2).weight_var, 1e-12)


def test_images_of_another_shape_are_refused():
    net, x = build("strided")
    with pytest.raises(ValueError, match=r"must have the shape \(rows, 2, 7, 6\)"):
        net.predict(x.transpose(0, 2, 3, 1))


def test_a_covariance_too_large_is_refused_with_its_size():
    net = tg.Network([tg.Conv2d(1, 64, 1), tg.AvgPool2d(256)], input_shape=(1, 256, 256))
    with pytest.raises(MemoryError, match=r"would need [\d,.]+ GB"):
        net.propagate(np.zeros((1, 256, 256)), std=1)


def test_scratch_memory_does_not_grow_with_the_rows_or_the_batch():
    peaks = []
    for n in 300, 6000:
        net, x = build("strided")
        x, y = np.zeros((n, *x.shape[1:])), np.zeros((n, net.n_outputs))
        net.calibrate = False
        tracemalloc.start()
        net.fit(x, y, 1.0, epochs=1, batch_size=n)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 16 * 6000


@every_network
def test_a_saved_network_trains_on_identically(name, tmp_path):
    net, x = build(name)
    y = np.ones((5, net.n_outputs))
    net.fit(x, y, epochs=1).save(tmp_path / "net.tagi")
    results = [
        each.fit(x, y, epochs=1).predict(x).std for each in (tg.load(tmp_path / "net.tagi"), net)
    ]
    np.testing.assert_array_equal(*results)
