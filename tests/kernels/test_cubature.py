"""The scrambled Sobol' points and their error, on functions whose moments are known."""

import numpy as np
import pytest
from scipy.special import ndtr
from support import assert_close, random_covariance

from tagi_cy._core.cubature import covariance_root, integrate


def test_each_replicates_points_are_a_net_of_normal_quantiles(every_instruction_set):
    seen = []
    integrate(lambda u: seen.append(u) or u, 30, 0.5)
    for replicate in ndtr(np.vstack(seen[3:])).reshape(64, 16, 30).swapaxes(0, 1):
        assert np.all(np.arange(64) == np.sort(np.floor(64 * replicate), axis=0).T)
        assert len(np.unique(np.floor(replicate[:, :2] * [8, 8]), axis=0)) == 64


@pytest.mark.parametrize("width", [1, 4, 30])
def test_the_error_holds_for_a_lognormal_output_over_many_seeds(width):
    weights, mean = np.full((width, 1), 0.5 / np.sqrt(width)), np.exp(1 / 8)
    std, misses = mean * np.sqrt(np.expm1(1 / 4)), []
    for seed in range(40):
        found = integrate(lambda u: np.exp(u @ weights), width, 0.01, seed=seed)
        assert found.error <= 0.01
        assert_close(found.cross, mean * weights.T, 0.15)
        misses.append(max(abs(found.mean[0] - mean), abs(np.sqrt(found.cov[0, 0]) - std)) / std)
    assert np.mean(np.array(misses) <= 0.01) >= 0.9
    assert max(misses) < 0.02


def test_a_linear_function_is_exact_and_a_variance_is_averaged():
    slopes = np.random.default_rng(0).normal(size=(3, 7))
    found = integrate(lambda u: 5 + u @ slopes, 3, 0.01)
    assert_close(found.mean, np.full(7, 5.0), 1e-12)
    assert_close(found.cov, slopes.T @ slopes, 1e-12)
    assert_close(found.cross, slopes.T, 1e-12)
    found = integrate(lambda u: u, 2, 0.002, variance=lambda u: 3 * u**2)
    assert_close(found.cov, 4 * np.eye(2), 0.006)


def test_an_error_in_the_function_comes_out_and_so_does_an_overflow():
    def failing(u):
        return u if len(u) < 10 else 1 // 0

    with pytest.raises(ZeroDivisionError):
        integrate(failing, 2, 0.01)
    with pytest.raises(FloatingPointError, match="not finite"):
        integrate(lambda u: np.where(u > 2, np.inf, u), 2, 0.01)


@pytest.mark.parametrize(("width", "rank"), [(1, 1), (6, 2), (40, 40), (40, 17)])
def test_a_root_has_the_covariances_rank_whatever_its_units(width, rank):
    rng = np.random.default_rng(0)
    cov, units = random_covariance(rng, width, rank), 10 ** rng.uniform(-20, 20, width)
    root = covariance_root(cov * np.outer(units, units)) / units
    assert len(root) == rank
    assert_close(root.T @ root, cov, 1e-12)


def counted(function, width, tolerance, seed=0):
    sizes = []
    found = integrate(lambda u: sizes.append(len(u)) or function(u), width, tolerance, seed=seed)
    return found, sum(sizes)


def test_a_heavy_tail_is_given_up_early_with_an_error_that_holds():
    true_std, held = np.sqrt(np.exp(4) * np.expm1(4)), []
    for seed in range(60):
        found, n = counted(lambda u: np.exp(u.sum(axis=1, keepdims=True)), 4, 0.01, seed)
        assert n < 2**17  # of 2¹⁸
        std = np.sqrt(found.cov[0, 0])
        held.append(abs(std - true_std) <= found.error * std)
    assert np.mean(held) >= 0.9


def test_an_output_out_of_reach_leaves_the_others_their_points():
    def ordinary(u):
        return np.prod(np.sin(2 * u), axis=1, keepdims=True)

    def both(u):
        return np.hstack([ordinary(u), u.sum(axis=1, keepdims=True) > 7])

    (alone, needed), (found, _) = counted(ordinary, 4, 0.01), counted(both, 4, 0.01)
    assert needed > 2**14 + 9  # so it goes on after the rare event is given up
    assert alone.error <= 0.01 < found.error
    assert_close(found.cov[0, 0], alone.cov[0, 0], 1e-12)
