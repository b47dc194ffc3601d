"""Each layer's moments, and the comparison of rules with sampling."""

import doctest

import numpy as np
import pytest
from support import IMAGE_NETWORKS, assert_close, dense, random_covariance, randomise_variances

import tagi_cy as tg

RNG = np.random.default_rng(0)
MEANS, COV = RNG.normal(size=(2, 3)), random_covariance(RNG, 3, rank=2)
NETWORKS = {name: IMAGE_NETWORKS[name] for name in ("normalised", "pooled", "residual")}
NETWORKS["dense"] = (3,), dense([3, 9, 70, 2]).layers
NETWORKS["flattened first"] = (1, 2, 2), [tg.Flatten(), tg.Tanh(), tg.Linear(4, 2)]


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_layers_moments_are_those_of_the_network_that_ends_there(name, covariance, dtype):
    shape, layers = NETWORKS[name]
    net = tg.Network(layers, input_shape=shape, dtype=dtype)
    rng = np.random.default_rng(1)
    mean, cov = rng.normal(size=(2, net.n_inputs)), random_covariance(rng, net.n_inputs)
    found = net.propagate(mean, cov, covariance=covariance, layers=True).layers
    assert len(found) == len(layers)
    for end in range(1 + isinstance(layers[0], tg.Flatten), len(layers) + 1):
        head = tg.Network(net.layers[:end], input_shape=shape)
        expected = head.propagate(mean, cov, covariance=covariance, tolerance=None)
        for field in "mean", "var", "cov", "cross_cov":
            assert_close(getattr(found[end - 1], field), getattr(expected, field), 1e-9)


def test_the_first_layer_is_the_textbook_one():
    net = dense([3, 9, 2])
    first = net.propagate(MEANS, COV, parameter_uncertainty=False, layers=True).layers[0]
    weights = net.layers[0].weight_mean
    assert_close(first.cov[1], weights @ COV @ weights.T, 1e-12)
    assert_close(first.cross_cov[1], COV @ weights.T, 1e-12)
    assert net.propagate(MEANS, COV).layers == ()


def test_the_errors_are_those_from_the_exact_moments():
    net, options = dense([3, 12, 2]), {"parameter_uncertainty": False}
    found = tg.compare_rules(net, MEANS[0], COV, **options)
    rough, true = (
        net.propagate(MEANS[0], COV, rule=rule, layers=True, **options).layers[1]
        for rule in ("linear", "exact")
    )
    row = found.methods.index("linear, full")
    for name in "mean", "std":
        error = np.linalg.norm(getattr(rough, name) - getattr(true, name)) / true.var.sum() ** 0.5
        assert getattr(found, name)[row, 1] == pytest.approx(error, rel=0.01)
    row = found.methods.index("exact, diagonal")
    products = np.outer(true.var, true.var)
    off = ~np.eye(12, dtype=bool)
    error = np.sqrt(np.sum(true.cov[0][off] ** 2) / products[off].sum())
    assert found.correlation[row, 1] == pytest.approx(error, rel=0.01)
    assert np.all(found.seconds > 0)


@pytest.mark.parametrize("uncertain", ["inputs", "parameters"])
def test_what_is_exact_shows_the_samples_own_error(uncertain):
    net, inputs = randomise_variances(dense([3, 30, 4])), uncertain == "inputs"
    found = tg.compare_rules(net, MEANS, COV * inputs, parameter_uncertainty=not inputs)
    exact, linear = (found.methods.index(f"{rule}, full") for rule in ("exact", "linear"))
    for errors in found.mean, found.std, found.correlation:
        assert 0.3 < errors[exact, 1] / errors[-1, 1] < 3
        assert errors[exact].max() < 0.01
    assert found.std[linear, 1] > 0.05


def test_a_convolutions_parameters_are_drawn_for_whole_images():
    net = tg.Network([tg.Conv2d(1, 2, 2), tg.Flatten()], input_shape=(1, 3, 3))
    found = tg.compare_rules(net, np.ones(9), std=0.1, samples=2**14)
    full, diagonal = (found.methods.index(f"exact, {mode}") for mode in ("full", "diagonal"))
    assert found.correlation[full, 1] < 0.1 < 0.5 < found.correlation[diagonal, 1]


def test_it_prints_only_the_rules_that_the_layers_have():
    found = tg.compare_rules(dense([3, 5, 1], tg.Tanh()), MEANS, std=0.3, samples=100)
    assert [method.split(",")[0] for method in found.methods] == [
        *("linear", "linear", "exact", "exact", "sampling")
    ]
    assert np.isnan(found.correlation[:, -1]).all()
    assert "nan" not in str(found)
    assert f"{100 * found.std[0, 2]:.2f}" in str(found).splitlines()[9]


def test_nothing_uncertain_has_no_error():
    found = tg.compare_rules(
        dense([3, 5, 2]), MEANS, std=0, parameter_uncertainty=False, samples=64
    )
    assert not found.mean.any()


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not on a Surrogate"):
        tg.compare_rules(tg.Surrogate(), MEANS, COV)
    with pytest.raises(ValueError, match="no rows"):
        tg.compare_rules(dense([3, 2]), MEANS[:0], COV)
    with pytest.raises(MemoryError, match="every layer"):
        net = dense([1, 3000, 1])
        net.propagate(np.zeros(50_000), std=1, layers=True)


def test_the_example_in_its_help_runs():
    assert doctest.testmod(tg._comparison) == (0, 4)
