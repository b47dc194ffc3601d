"""The sampled networks' gradients against finite differences, and Adam against its definition."""

import copy

import numpy as np
import pytest
from scipy.special import log_softmax
from support import IMAGE_NETWORKS, assert_close, small_sampled, toy_data

import tagi_cy as tg

pytestmark = pytest.mark.usefixtures("every_instruction_set")
STILL = {"learning_rate": 0, "prior_weight": 0}


def first_step(net, x, y, noise_std=None):
    return copy.deepcopy(net).fit(x, y, noise_std, epochs=1, batch_size=len(x))


def gradient(net, x, y, noise_std=None):
    """Of the mean loss, in the copies' layout: Adam's first moment is −0.1 of it after a step."""
    moments = first_step(net, x, y, noise_std)._parameters.moments
    return -10 * moments.reshape(net._method.members, 2, -1)[:, 0].reshape(
        net._parameters.copies.shape
    )


def check(net, actual, loss):
    """Along random directions in each copy."""
    rng, copies = np.random.default_rng(0), net._parameters.copies
    trained = net._parameters.precision() > 0
    assert not actual[:, ~trained].any()
    for vector, slopes in zip(copies, actual, strict=True):
        for _ in range(2):
            direction, start, values = rng.normal(size=len(vector)) * trained, vector.copy(), []
            for sign in 1, -1, 0:
                vector[:] = start + sign * 1e-7 * direction
                values.append(loss())
            assert slopes @ direction == pytest.approx((values[0] - values[1]) / 2e-7, 2e-5, 1e-8)


def check_squared(net, x, y):
    """A copy's first step makes the same draws, and its history is their loss."""
    members = net._method.members
    check(
        net, gradient(net, x, y), lambda: members * np.sum(first_step(net, x, y).history ** 2) / 2
    )


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("kind", [tg.BayesByBackprop, tg.MCDropout, tg.Ensemble, tg.Hypermodel])
def test_the_comparators(kind, passes):
    options = {"perturbation": 0} if kind in (tg.Ensemble, tg.Hypermodel) else {}
    net = small_sampled(kind, loss="squared", passes=passes, **STILL, **options)
    check_squared(net, *toy_data(300 if passes == 1 else 7))


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"std": 0.3, "output_activation": tg.Tanh()},
        {
            "mean_activation": tg.ReLU(),
            "std_activation": tg.Softplus(),
            "output_activation": tg.SiLU(),
        },
    ],
    ids=["plain", "constant", "activated"],
)
def test_variational_layers(options, passes):
    layers = [
        tg.VariationalConv2d(2, 3, 2, padding=1, **options),
        tg.Residual([tg.VariationalConv2d(3, 3, 1, **options)]),
        tg.Flatten(),
        tg.VariationalLinear(36, 21, **options),
        tg.VariationalLinear(21, 2),
    ]
    net = tg.VariationalNetwork(
        layers, input_shape=(2, 2, 3), loss="squared", passes=passes, **STILL
    )
    check_squared(net, *toy_data(110, 12))


@pytest.mark.parametrize("name", IMAGE_NETWORKS)
def test_image_layers(name):
    shape, layers = IMAGE_NETWORKS[name]
    net = tg.MCDropout(layers, input_shape=shape, loss="squared", **STILL)
    check_squared(net, *toy_data(9, net.n_inputs, net.n_outputs))


def first_draws(net, x, count):
    """The outputs of the first step's passes over one row."""

    def subkey(key, index=0):
        z = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    twin = copy.deepcopy(net)
    twin._seed = subkey(subkey(subkey(~net.seed)))
    return twin.sample(x, count)[:, 0]


def test_the_gaussian_loss_counts_the_spread_of_the_passes():
    net, (x, y) = small_sampled(tg.VariationalNetwork, passes=5, **STILL), toy_data(1)

    weights = 1 + first_draws(net, x, 5).var(axis=0, ddof=1) / 0.03**2

    def loss():
        draws = first_draws(net, x, 5)
        var = 0.03**2 + draws.var(axis=0, ddof=1)
        return np.sum(weights * ((y - draws.mean(axis=0)) ** 2 / var + np.log(var))) / 2

    check(net, gradient(net, x, y, 0.03), loss)


def test_the_cross_entropy_of_the_mean_output():
    net = small_sampled(tg.VariationalNetwork, 3, 4, loss="cross_entropy", passes=3, **STILL)
    x, y = toy_data(1)[0], np.array([[0, 0.25, 0.75, 0]])
    check(
        net, gradient(net, x, y), lambda: -y[0] @ log_softmax(first_draws(net, x, 3).mean(axis=0))
    )


def test_the_prior_of_bayes_by_backprop_is_the_kl_divergence():
    net, (x, y) = small_sampled(tg.BayesByBackprop, learning_rate=0, prior_weight=1), toy_data(8)
    precision = net._parameters.precision()

    def divergence():
        mean, log_std = net._parameters.copies[:, precision > 0]
        return np.sum(precision[precision > 0] * (mean**2 + np.exp(2 * log_std)) / 2 - log_std) / 8

    check(net, gradient(net, x, y, 1e9), divergence)


def test_adam_follows_its_definition(dtype):
    layers = [tg.Linear(3, 2), tg.LeakyReLU(1)]
    net = tg.MCDropout(
        layers, rate=0, loss="squared", learning_rate=0.05, prior_weight=0, dtype=dtype
    )
    (x, y), layer = toy_data(20), net.layers[0]
    w, design = np.vstack([layer.weight_mean.T, layer.bias_mean]), np.column_stack([x, np.ones(20)])
    first = second = 0
    for step in range(1, 31):
        g = design.T @ (design @ w - y) / 20
        first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
        w = w - 0.05 * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
    net.fit(x, y, epochs=30, batch_size=20)
    assert_close(layer.weight_mean, w[:3].T, 1e-5 if dtype == "float32" else 1e-12)
