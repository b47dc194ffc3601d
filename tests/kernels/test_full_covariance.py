"""Full mode against integration, sampling and the plain reference."""

import itertools

import numpy as np
import pytest
import reference
from support import (
    ACTIVATIONS,
    ACTIVATIONS_AND_RULES,
    assert_close,
    dense,
    random_covariance,
    randomise_variances,
)

import tagi_cy as tg

pytestmark = pytest.mark.usefixtures("every_instruction_set")

CORRELATIONS = [0, 1e-9, 0.05, 0.4, 0.6999, 0.7001, 0.85, 0.99, 1 - 1e-5, 1 - 1e-12, 1]


def pair_moments(activation, mean, std, r):
    correlation = np.array([[np.ones_like(r), r], [r, np.ones_like(r)]]).transpose(2, 0, 1)
    cov = correlation * std[:, :, None] * std[:, None, :]
    return tg.Network([activation], input_shape=(2,)).propagate(mean, cov)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_pair_covariances_match_integration(activation):
    rng = np.random.default_rng(0)
    r = np.repeat(np.concatenate([CORRELATIONS, np.negative(CORRELATIONS)]), 90)
    stds = [1e-6, 1e-3, 0.3, 1, 2, 5, 40, 1e3]
    std = rng.choice(stds, (len(r), 2))
    score = rng.uniform(-8, 8, std.shape) * rng.choice([0, 0.1, 0.3, 1], (len(r), 1))
    score[::7, 1] = score[::7, 0] * np.sign(r[::7])  # two units with one kink
    score[::31] = rng.choice([-8, 8], score[::31].shape)
    mean = score * std
    expected = [
        reference.pair_covariance(activation, *m, *s, c)
        for m, s, c in zip(mean, std, r, strict=True)
    ]
    actual = pair_moments(activation, mean, std, r).cov[:, 0, 1]
    assert np.max(np.abs(actual - expected) / std.prod(axis=1)) < 1e-10


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_far_from_the_kink_an_activation_is_linear(activation):
    far = [-1e150, -1e9, -60, 60, 1e9, 1e150]
    cases = np.array(list(itertools.product(far, far, [-1, -0.9, 0.3, 1])))
    mean, r = cases[:, :2], cases[:, 2]
    moments = pair_moments(activation, mean, np.full(mean.shape, 2.0), r)
    slope = np.where(mean > 0, 1, getattr(activation, "slope", 0))
    np.testing.assert_allclose(moments.mean, slope * mean, rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose(moments.var, 4 * slope**2, atol=1e-12)
    np.testing.assert_allclose(moments.cov[:, 0, 1], 4 * r * slope.prod(axis=1), atol=1e-11)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("std", [1e-100, 1e-20, 1e12, 1e100])
def test_extreme_variances_take_their_limits(activation, std):
    r = np.array([-1, -0.8, 0.2, 0.9, 1])
    mean, stds = np.tile([0.3, -0.6], (5, 1)), np.ones((5, 2))
    actual = pair_moments(activation, mean * std, stds * std, r).cov[:, 0, 1] / std**2
    # From afar GELU is ReLU, and from close by it is z/2. The others have no scale.
    limit = activation
    if isinstance(activation, tg.GELU):
        limit = tg.ReLU() if std > 1 else tg.LeakyReLU(1)
    expected = np.array([reference.pair_covariance(limit, 0.3, -0.6, 1, 1, c) for c in r])
    assert_close(actual, expected / (4 if limit is not activation and std < 1 else 1), 1e-10)


@pytest.mark.parametrize(("activation", "rule"), ACTIVATIONS_AND_RULES, ids=str)
def test_zero_variance_gives_the_function(activation, rule):
    mean = np.array([[-2.0, 0.0, 1e-200, 0.5, 0.3]])
    net = tg.Network([activation], input_shape=(5,), rule=rule)
    moments = net.propagate(mean, np.diag([0, 0, 0, 0, 1.0]))
    assert_close(moments.mean[0, :4], reference.function(activation, mean)[0][0, :4], 1e-14)
    assert not moments.cov[0, :4].any()
    assert moments.cov[0, 4, 4] > 0


@pytest.mark.parametrize(("activation", "rule"), ACTIVATIONS_AND_RULES, ids=str)
@pytest.mark.parametrize("uncertain", [True, False])
def test_deep_networks_match_the_reference(activation, rule, uncertain):
    rng = np.random.default_rng(1)
    net = randomise_variances(dense([3, 37, 9, 4], activation))
    mean, cov = rng.normal(size=(2, 3)), np.array([random_covariance(rng, 3, k) for k in (3, 2)])
    moments = net.propagate(
        mean, 4 * cov, rule=rule, parameter_uncertainty=uncertain, tolerance=None
    )
    for i in range(2):
        expected = reference.propagate(net, rule, mean[i], 4 * cov[i], uncertain)
        for actual, wanted in zip(
            (moments.mean, moments.cov, moments.cross_cov), expected, strict=True
        ):
            assert_close(actual[i], wanted, 1e-10)


@pytest.mark.parametrize(
    "widths", [[1, 1], [2, 70, 200], [130, 33, 64, 1], [20, 300, 257, 5], [9, 520, 530, 3]], ids=str
)
@pytest.mark.parametrize("independent", [True, False])
def test_each_shape_matches_the_reference(widths, independent):
    rng = np.random.default_rng(2)
    net = randomise_variances(dense(widths, rule="lambda"))
    mean, cov = rng.normal(size=(3, widths[0])), random_covariance(rng, widths[0])
    if independent:
        cov = np.diag(np.diag(cov))
    given = {"std": np.sqrt(np.diag(cov))} if independent else {"cov": cov}
    moments = net.propagate(mean, **given)
    expected = reference.propagate(net, "lambda", mean[2], cov)
    for actual, wanted in zip(
        (moments.mean, moments.cov, moments.cross_cov), expected, strict=True
    ):
        assert_close(actual[2], wanted, 1e-11)


@pytest.mark.parametrize(("activation", "rule"), ACTIVATIONS_AND_RULES, ids=str)
@pytest.mark.parametrize("n_outputs", [2, 5])
def test_diagonal_mode_matches_the_reference(activation, rule, n_outputs):
    rng = np.random.default_rng(3)
    net = randomise_variances(dense([3, 11, 8, n_outputs], activation, rule=rule))
    mean, std = rng.normal(size=(4, 3)), rng.uniform(0.1, 1, (4, 3))
    moments = net.propagate(mean, std=std, covariance="diagonal")
    states = reference.forward(net, mean, std**2)
    cross = std[:, :, None] ** 2 * np.eye(3)
    for layer, (_, _, gain) in zip(net.layers, states[1:], strict=True):
        cross = cross @ layer.weight_mean.T if gain is None else cross * gain[:, None]
    assert_close(moments.mean, states[-1][0], 1e-10)
    assert_close(moments.cov, states[-1][1][:, :, None] * np.eye(n_outputs), 1e-10)
    assert_close(moments.cross_cov, cross, 1e-10)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("tolerance", [None, 0.1])
def test_covariances_are_symmetric_and_positive_semi_definite(seed, tolerance):
    rng = np.random.default_rng(seed)
    activation, rule = ACTIVATIONS_AND_RULES[seed % len(ACTIVATIONS_AND_RULES)]
    widths = [int(rng.integers(1, 5)), *rng.integers(2, 80, rng.integers(2, 4)).tolist()]
    net = dense(widths, activation, rule=rule, seed=seed)
    cov = random_covariance(rng, widths[0], rng.integers(1, 4)) * 10 ** rng.uniform(-8, 5)
    mean = rng.normal(size=(8, widths[0])) * 10 ** rng.uniform(-1, 2)
    moments = net.propagate(mean, cov, parameter_uncertainty=seed % 3 == 0, tolerance=tolerance)
    np.testing.assert_array_equal(moments.cov, moments.cov.transpose(0, 2, 1))
    eigenvalues = np.linalg.eigvalsh(moments.cov)
    assert np.all(eigenvalues[:, 0] >= -1e-12 * eigenvalues[:, -1])


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("std", [0.05, 0.5, 3])
def test_one_hidden_layer_with_fixed_weights_is_exact(activation, std):
    net = dense([1, 50, 1], activation, seed=4)
    (w, _, b, _), (out, _, offset, _) = map(reference.parameters, net.layers[::2])
    centres = np.linspace(-2, 2, 7)
    moments = net.propagate(centres, std=std, parameter_uncertainty=False)
    for i, centre in enumerate(centres):
        u, weights = reference.normal_rule((-b / w[:, 0] - centre) / std)
        y = reference.function(activation, np.outer(centre + std * u, w) + b)[0] @ out[0] + offset
        mean = weights @ y
        spread = np.sqrt(weights @ (y - mean) ** 2)
        assert abs(moments.mean[i, 0] - mean) < 1e-8 * spread
        assert abs(moments.std[i, 0] - spread) < 1e-8 * spread
        assert abs(moments.cross_cov[i, 0, 0] - weights @ (std * u * y)) < 1e-8 * spread * std


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_fixed_inputs_agree_with_sampled_weights(activation):
    rng, n = np.random.default_rng(5), 200_000
    net = randomise_variances(dense([2, 6, 2], activation))
    units = np.tile([0.7, -1.2], (n, 1))
    moments = net.propagate(units[:1], std=0)
    for layer in net.layers:
        if isinstance(layer, tg.Linear):
            w, v, b, c = reference.parameters(layer)
            weights = rng.normal(w, np.sqrt(v), (n, *w.shape))
            units = np.einsum("nij,nj->ni", weights, units) + rng.normal(b, np.sqrt(c), (n, len(b)))
        else:
            units = reference.function(layer, units)[0]
    assert np.all(np.abs(moments.mean[0] - units.mean(axis=0)) < 4 * moments.std[0] / np.sqrt(n))
    assert_close(moments.cov[0], np.cov(units.T), 0.02)


def test_a_linear_network_gives_a_s_a_transposed():
    rng = np.random.default_rng(6)
    net = tg.Network([tg.Linear(5, 40), tg.Linear(40, 7)])
    a = net.layers[1].weight_mean @ net.layers[0].weight_mean
    cov = random_covariance(rng, 5, rank=2)
    moments = net.propagate(rng.normal(size=(1, 5)), cov, parameter_uncertainty=False)
    assert_close(moments.cov[0], a @ cov @ a.T, 1e-12)
    assert_close(moments.cross_cov[0], cov @ a.T, 1e-12)


@pytest.mark.parametrize(("widths", "mode"), [([3, 9, 9, 2], "diagonal"), ([3, 40, 2], "full")])
@pytest.mark.parametrize(("activation", "rule"), ACTIVATIONS_AND_RULES, ids=str)
def test_zero_input_variance_gives_the_prediction(widths, mode, activation, rule):
    net, x = dense(widths, activation, rule=rule), np.random.default_rng(7).normal(size=(5, 3))
    moments, prediction = net.propagate(x, np.zeros((3, 3)), covariance=mode), net.predict(x)
    assert_close(moments.mean, prediction.mean, 1e-12)
    assert_close(moments.var, prediction.epistemic_var, 1e-12)
    assert not moments.cross_cov.any()


def test_a_float32_network_propagates_in_float64():
    narrow = dense([3, 20, 2], dtype="float32")
    narrow.layers[0].weight_mean[0, 0] = 2.5
    mean = np.random.default_rng(8).normal(size=(4, 3))
    actual, expected = (n.propagate(mean, std=0.3) for n in (narrow, tg.Network(narrow.layers)))
    np.testing.assert_array_equal(actual.cov, expected.cov)
