"""Diagonal mode against the plain reference and against the paper's equations."""

import numpy as np
import pytest
import reference
from support import (
    ACTIVATIONS_AND_RULES,
    TOLERANCE,
    all_parameters,
    assert_close,
    dense,
    linear_layers,
    randomise_variances,
    toy_data,
)

import tagi_cy as tg

pytestmark = pytest.mark.usefixtures("every_instruction_set")


def check_prediction_and_step(net, rows):
    x, y = toy_data(rows, net.n_inputs, net.n_outputs)
    noise_std = np.random.default_rng(1).uniform(0.05, 0.5, y.shape)
    tolerance = TOLERANCE[net.dtype.name]
    mean, var, _ = reference.forward(net, x)[-1]
    prediction = net.predict(x)
    assert prediction.mean.dtype == net.dtype
    assert_close(prediction.mean, mean, tolerance)
    assert_close(prediction.epistemic_var, var, tolerance)
    expected = reference.step(net, x, y, noise_std**2)
    net.partial_fit(x, y, noise_std, batch_size=rows)
    for actual, wanted in zip(all_parameters(net), expected, strict=True):
        assert_close(actual, wanted, tolerance)


@pytest.mark.parametrize(("activation", "rule"), ACTIVATIONS_AND_RULES, ids=str)
def test_each_activation_and_rule(activation, rule, dtype):
    net = randomise_variances(dense([3, 19, 7, 2], activation, rule=rule, dtype=dtype))
    check_prediction_and_step(net, 9)


@pytest.mark.parametrize(
    ("widths", "rows"),
    [
        ([1, 50, 1], 2),
        ([5, 3], 7),
        ([37, 301, 17], 3),
        ([300, 100, 101, 10], 17),
        ([3, 65, 64, 1], 600),
        ([530, 256, 513, 130], 260),
    ],
    ids=str,
)
def test_each_form_of_product(widths, rows, dtype):
    net = randomise_variances(dense(widths, tg.GELU(), rule="linear", dtype=dtype))
    check_prediction_and_step(net, rows)


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed, dtype):
    rng = np.random.default_rng(seed)
    widths = np.exp(rng.uniform(0, 5.5, rng.integers(2, 6))).astype(int).tolist()
    net = dense(widths, rule="lambda", dtype=dtype, seed=seed)
    check_prediction_and_step(randomise_variances(net), int(rng.integers(2, 70)))


def test_layers_in_any_order():
    layers = [tg.GELU(), tg.Linear(3, 6), tg.Linear(6, 5), tg.ReLU(), tg.GELU()]
    check_prediction_and_step(tg.Network(layers), 5)


def test_a_pass_is_its_batches_in_turn(dtype):
    x, y = toy_data(37)
    whole, pieces = dense([3, 20, 20, 2], dtype=dtype), dense([3, 20, 20, 2], dtype=dtype)
    whole.partial_fit(x, y, batch_size=8)
    for first in range(0, 37, 8):
        pieces.partial_fit(x[first : first + 8], y[first : first + 8], batch_size=8)
    np.testing.assert_array_equal(whole.predict(x).std, pieces.predict(x).std)


@pytest.mark.parametrize(("activation", "rule"), ACTIVATIONS_AND_RULES, ids=str)
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_one_row_is_equations_4_and_5(activation, rule, n_outputs):
    net = randomise_variances(dense([4, 12, 9, n_outputs], activation, rule=rule))
    x, y = toy_data(1, 4, n_outputs)
    states = [[a if a is None else a[0] for a in state] for state in reference.forward(net, x)]
    mean, var, _ = states[-1]
    mean_change = var / (var + 0.7**2) * (y[0] - mean)
    var_change = -(var**2) / (var + 0.7**2)
    expected = []
    for index in 4, 2, 0:
        w, v, b, c = reference.parameters(net.layers[index])
        activations, _, gain = states[index]
        inverse = np.diag(1 / states[index + 1][1])
        # Weight (i, k) covaries with unit i of the next layer alone.
        cross = np.einsum("ik,ij->ikj", v * activations, np.eye(len(b))).reshape(v.size, -1)
        for prior_mean, prior_var, cross_cov in (b, c, np.diag(c)), (w, v, cross):
            smoother = cross_cov @ inverse
            change = np.diag(smoother @ np.diag(var_change) @ smoother.T).reshape(prior_var.shape)
            assert np.all(-change <= prior_var / 2)
            shift = (smoother @ mean_change).reshape(prior_mean.shape)
            expected[:0] = [prior_mean + shift, prior_var + change]
        if index:
            smoother = (gain * states[index - 1][1])[:, None] * w.T @ inverse
            mean_change = smoother @ mean_change
            var_change = np.diag(smoother @ np.diag(var_change) @ smoother.T)
    net.partial_fit(x, y, noise_std=0.7, batch_size=1)
    for actual, wanted in zip(all_parameters(net), expected, strict=True):
        assert_close(actual, wanted, 1e-11)


@pytest.mark.parametrize(("activation", "rule"), ACTIVATIONS_AND_RULES, ids=str)
def test_unit_moments_over_the_whole_range(activation, rule, dtype):
    std = np.repeat([1e-6, 1e-3, 0.1, 0.6, 1.5, 1.6, 4, 1e3], 16)
    mean = std * np.tile(np.linspace(-8, 8, 16), 8)
    net = tg.Network([tg.Linear(1, 128), activation], rule=rule, dtype=dtype)
    net.layers[0].bias_mean, net.layers[0].bias_var = mean, std**2
    wanted_mean, wanted_var, _ = reference.activate(activation, rule, mean, std**2)
    prediction = net.predict([[0.0]])
    tolerance = {"float32": 1e-5, "float64": 1e-10}[dtype]
    assert np.max(np.abs(prediction.mean[0] - wanted_mean) / std) < tolerance
    assert np.max(np.abs(prediction.var[0] - wanted_var) / std**2) < tolerance


def test_a_parameter_without_variance_never_moves(dtype):
    net = dense([3, 10, 2], dtype=dtype)
    first, last = linear_layers(net)
    first.weight_var = 0
    before = first.weight_mean.copy(), last.weight_mean.copy()
    net.fit(*toy_data(50), epochs=2)
    np.testing.assert_array_equal(first.weight_mean, before[0])
    assert not first.weight_var.any()
    assert np.all(last.weight_mean != before[1])
