"""Propagation to a tolerance, against sampling of the inputs and the parameters."""

import numpy as np
import pytest
from scipy.stats import qmc
from support import (
    IMAGE_NETWORKS,
    assert_close,
    dense,
    linear_layers,
    random_covariance,
    toy_data,
)

import tagi_cy as tg
from tagi_cy.layers._base import walk

CLOSED, POINTS, LAYERS = "closed form", "quasi-Monte Carlo", "layer-wise moments"


def gaussian(mean, cov, n):
    return qmc.MultivariateNormalQMC(mean, cov, seed=0).random(n)


def outputs(net, x, uncertain):
    """Of a ReLU network in NumPy. With `uncertain`, each row has parameters of its own."""
    rng = np.random.default_rng(0)
    for layer in linear_layers(net):
        w, b = layer.weight_mean, layer.bias_mean
        z = x @ w.T + b
        if uncertain:
            z += np.einsum(
                "noi,oi,ni->no",
                rng.standard_normal((len(x), *w.shape), "f"),
                np.sqrt(layer.weight_var),
                x,
            )
            z += np.sqrt(layer.bias_var) * rng.standard_normal(z.shape)
        x = np.maximum(z, 0)
    return z


def misses(found, x, y):
    """The worst errors of the first point's means and stds, and of its correlations."""
    std, width = y.std(axis=0), x.shape[1]
    joint = np.cov(np.hstack([x, y]).T)
    pairs = np.vstack([found.cross_cov[0], found.cov[0]]) - joint[:, width:]
    moments = np.array([found.mean[0] - y.mean(axis=0), found.std[0] - std]) / std
    return abs(moments).max(), abs(pairs / np.outer(np.sqrt(np.diag(joint)), std)).max()


@pytest.mark.slow
def test_fixed_networks_of_any_depth_and_inputs_are_within_one_percent(every_instruction_set):
    found, layerwise = [], []
    for seed in range(24):
        rng, width = np.random.default_rng(seed), [1, 3, 9, 40][seed % 4]
        net = dense([width, *rng.integers(10, 30, 2 + seed // 6), 1 + seed % 3], seed=seed)
        mean, std = rng.normal(size=width) / 2, rng.uniform(0.3, 1)
        cov = std**2 * (random_covariance(rng, width) if seed % 5 < 3 else np.eye(width))
        given = {"cov": cov} if seed % 5 < 3 else {"std": std}
        x = gaussian(mean, cov, 2**15)
        y = outputs(net, x, False)
        moments = net.propagate(mean, **given, parameter_uncertainty=False)
        assert (moments.method, moments.error.shape) == (POINTS, (1,))
        assert 0 < moments.error[0] <= 0.01
        found.append(misses(moments, x, y))
        pure = net.propagate(mean, **given, parameter_uncertainty=False, tolerance=None)
        layerwise.append(misses(pure, x, y)[0])
    assert np.sum(np.array(found)[:, 0] > 0.01) <= 1
    assert np.all(np.max(found, axis=0) < [0.02, 0.06])
    assert np.median(layerwise) > 0.03


@pytest.mark.parametrize("widths", [[2, 6, 2], [3, 5, 4, 5, 2]])
@pytest.mark.parametrize("share", [0.02, 1])
def test_uncertain_parameters_count_as_their_draws_do(widths, share):
    net, mean = dense(widths), np.full(widths[0], 0.3)
    for layer in linear_layers(net):
        layer.weight_var *= share
        layer.bias_var *= share
    cov = random_covariance(np.random.default_rng(1), widths[0])
    x = gaussian(mean, cov, 2**19)
    assert max(misses(net.propagate(mean, cov, tolerance=0.003), x, outputs(net, x, True))) < 0.012


@pytest.mark.parametrize("name", [name for name in IMAGE_NETWORKS if "tile" not in name])
def test_image_layers_and_branches(name):
    shape, layers = IMAGE_NETWORKS[name]
    net = tg.Network(layers, input_shape=shape)
    mean = np.random.default_rng(0).normal(size=net.n_inputs)
    x = gaussian(mean, 0.25 * np.eye(len(mean)), 2**15)
    fixed = net.propagate(mean, std=0.5, parameter_uncertainty=False)
    assert misses(fixed, x, net.layerwise().network.predict_mean(x))[0] < 0.015


@pytest.mark.parametrize("name", ["decoder", "sequences", "skips", "units"])
@pytest.mark.slow
def test_their_uncertain_parameters_count_as_draws_do(name):
    shape, layers = IMAGE_NETWORKS[name]
    net, rng = tg.Network(layers, input_shape=shape), np.random.default_rng(0)
    twin, mean = net.layerwise().network, rng.normal(size=net.n_inputs)
    pairs = [
        (fixed.arrays[f"{group}_mean"], own.arrays[f"{group}_mean"], own.arrays[f"{group}_var"])
        for own, fixed in zip(walk(net.layers), walk(twin.layers), strict=True)
        for group in own.shapes()
    ]
    x, y = rng.normal(mean, 0.5, (60_000, len(mean))), []
    for _, _, var in pairs:
        var *= 0.1
    for point in x:
        for drawn, centre, var in pairs:
            drawn[...] = centre + np.sqrt(var) * rng.standard_normal(var.shape)
        y.append(twin.predict_mean(point)[0])
    assert misses(net.propagate(mean, std=0.5), x, np.array(y))[0] < 0.025


def test_a_convolutions_pixels_share_the_draw_of_its_weights():
    """y is the sum over pixels of ReLU(w x + b)."""
    net = tg.Network([tg.Conv2d(1, 1, 1), tg.ReLU(), tg.AvgPool2d(3)], input_shape=(1, 3, 3))
    conv, rng = net.layers[0], np.random.default_rng(0)
    conv.weight_mean, conv.weight_var, conv.bias_mean, conv.bias_var = 0.5, 0.3, -0.2, 0.1
    x = rng.normal(0.4, 0.5, (2**19, 9))
    w, b = rng.normal([0.5, -0.2], np.sqrt([0.3, 0.1]), (len(x), 2)).T[..., None]
    y = np.maximum(w * x + b, 0).mean(axis=1, keepdims=True)
    assert max(misses(net.propagate(np.full(9, 0.4), std=0.5, tolerance=0.005), x, y)) < 0.015


def test_a_variational_networks_draws_are_among_the_points():
    layers = [tg.VariationalLinear(2, 8, output_activation=tg.ReLU(), initial_std=0.5)]
    layers += [tg.VariationalLinear(8, 8, output_activation=tg.ReLU(), std=0.2)]
    net = tg.VariationalNetwork([*layers, tg.VariationalLinear(8, 2, initial_std=0.3)])
    rng, mean = np.random.default_rng(0), np.array([0.2, -0.5])
    y = x = gaussian(mean, np.eye(2), 2**19)
    for k, layer in enumerate(net.layers):
        std = layer.std or y @ layer.std_weight.T + layer.std_bias
        y = y @ layer.weight.T + layer.bias + std * rng.normal(size=(len(x), len(layer.bias)))
        y = np.maximum(y, 0) if k < 2 else y
    both = net.propagate([mean, mean], std=1, tolerance=0.005)
    assert max(misses(both, x, y)) < 0.015
    np.testing.assert_array_equal(both.cross_cov[0], both.cross_cov[1])


def test_a_calibration_is_averaged_over_the_inputs():
    net = dense([3, 20, 2]).fit(*toy_data(40))
    x = gaussian(np.zeros(3), 4 * np.eye(3), 2**15)
    p, found = net.predict(x), net.propagate(np.zeros(3), std=2, tolerance=0.003)
    expected = np.sqrt(p.mean.var(axis=0) + p.epistemic_var.mean(axis=0))
    np.testing.assert_allclose(found.std[0], expected, 0.005)


def skipping(*inner):
    return tg.Residual([tg.Linear(3, 3), *inner, tg.Linear(3, 3)])


ONE, RELU = [tg.Linear(3, 3), tg.ReLU(), tg.Linear(3, 3)], tg.ReLU()


@pytest.mark.parametrize(
    ("layers", "exact"),
    [
        # With fixed parameters, with known inputs, and with neither.
        ([tg.Linear(3, 3), tg.Linear(3, 3)], (True, True, True)),
        ([RELU, tg.Linear(3, 3)], (True, True, True)),
        (ONE, (True, True, False)),
        ([*ONE, RELU], (False, False, False)),
        ([RELU, *ONE], (False, True, False)),
        ([tg.Linear(3, 3), skipping(RELU)], (True, False, False)),
        ([skipping(RELU), skipping(RELU)], (False, False, False)),
        ([tg.Residual(ONE, ONE)], (False, True, False)),
    ],
)
@pytest.mark.filterwarnings("ignore::tagi_cy.ReliabilityWarning")  # a last ReLU may be all but dead
def test_the_closed_form_is_taken_where_it_is_exact(layers, exact):
    net, mean = tg.Network(layers, input_shape=(3,)), [0.1, -0.3, 0.5]
    cases = {"std": 1, "parameter_uncertainty": False}, {"std": 0}, {"std": 1}
    for is_exact, given in zip(exact, cases, strict=True):
        found, pure = (net.propagate(mean, **given, tolerance=t) for t in (0.05, None))
        assert (found.method, pure.method) == ((CLOSED, CLOSED) if is_exact else (POINTS, LAYERS))
        np.testing.assert_array_equal(pure.error, [0 if is_exact else np.nan])
        assert np.array_equal(found.cov, pure.cov) == is_exact


def test_other_rules_and_modes_and_the_layers_stay_layer_by_layer():
    net, mean = dense([3, 9, 9, 2]), np.zeros(3)
    for options in {"rule": "lambda"}, {"rule": "linear"}, {"covariance": "diagonal"}:
        found, pure = (net.propagate(mean, std=1, tolerance=t, **options) for t in (0.01, None))
        assert found.method == LAYERS
        np.testing.assert_array_equal(found.cov, pure.cov)
    last = net.propagate(mean, std=1, layers=True).layers[-1]
    assert_close(last.cov, net.propagate(mean, std=1, tolerance=None).cov, 1e-12)


def test_a_point_does_not_depend_on_the_others_in_its_call():
    net, means = dense([3, 20, 2]).fit(*toy_data(40), epochs=5), toy_data(4)[0]
    stds = np.array([[0.5], [0], [1], [0.1]]) * [1, 0, 1]
    together = net.propagate(means, std=stds)
    assert together.error[1] == 0
    for k in range(4):
        assert_close(together.cov[k], net.propagate(means[k], std=stds[k]).cov[0], 1e-12)


def test_a_small_std_gives_the_linearisation_to_many_digits():
    net, mean = dense([3, 20, 20, 20, 40], tg.Tanh()).layerwise().network, np.array([0.1, 1, -1])
    cov = 1e-14 * random_covariance(np.random.default_rng(0), 3)
    slopes, found = net.jacobian(mean)[0], net.propagate(mean, cov)
    assert_close(found.cov[0], slopes @ cov @ slopes.T, 1e-6)
    assert_close(found.cross_cov[0], cov @ slopes.T, 1e-6)


@pytest.mark.parametrize("std", [0.01, 0.3, 2])
def test_many_outputs_of_few_inputs_have_a_semi_definite_covariance(std):
    net = dense([2, 20, 8, 40]).layerwise().network
    x = gaussian(np.ones(2), std**2 * np.eye(2), 2**15)
    found = net.propagate(np.ones(2), std=std)
    assert np.linalg.eigvalsh(found.cov[0]).min() > -1e-13 * found.var.sum()
    assert max(misses(found, x, net.predict_mean(x))) < 0.03


def rare_event(score):
    """ReLU(ReLU(x + 10) − 10 − score), which is zero until x passes the score."""
    net = tg.Network([tg.Linear(1, 1), RELU, tg.Linear(1, 1), RELU]).layerwise().network
    for layer, bias in zip(net.layers[::2], (10, -10 - score), strict=True):
        layer.weight_mean, layer.bias_mean = 1, bias
    return net


def test_an_output_that_moves_only_in_a_far_tail_is_not_taken_as_constant():
    exact = rare_event(4).propagate(0, std=1, tolerance=None)  # its first ReLU never acts
    assert_close(rare_event(4).propagate(0, std=1, tolerance=0.05).std, exact.std, 0.05)


def test_a_tolerance_that_is_out_of_reach_or_of_range_is_said_to_be():
    with pytest.warns(tg.ReliabilityWarning, match="At 1 of 1 points"):
        assert dense([2, 3, 3, 1]).propagate([0, 0], std=1, tolerance=1e-6).error[0] > 1e-6
    for tolerance in 0, 1, -0.1, np.nan:
        with pytest.raises(ValueError, match="tolerance must"):
            rare_event(0).propagate(0, std=1, tolerance=tolerance)
    with pytest.raises(TypeError, match="tolerance must be a number"):
        rare_event(0).propagate(0, std=1, tolerance="1%")
