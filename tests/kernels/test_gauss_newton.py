"""The joint posterior's kernels against plain linear algebra and differences."""

from dataclasses import replace

import numpy as np
import pytest
import reference
from support import assert_close, dense, toy_data

import tagi_cy as tg
from tagi_cy._kernels.laplace.gauss_newton import GaussNewton
from tagi_cy._runtime.blas import serial_blas
from tagi_cy.surrogate.data import Data, Job, Rows
from tagi_cy.surrogate.last_layer import LastLayer
from tagi_cy.surrogate.network import CEILING, Architecture, SmallNetwork
from tagi_cy.surrogate.regression import Sums
from tagi_cy.surrogate.wide import Features

WIDTHS = (3, 7, 5, 1)


def make_member(kappa=0.3, noise=0.01):
    rng = np.random.default_rng(0)
    member = SmallNetwork.start(Architecture(WIDTHS, tg.GELU(), warps=True), make_rows(9), 1, rng)
    member = replace(member, noise=noise, shift=0, scale=1, least_noise=None)
    member.theta[:] = rng.normal(0, member.prior_std)
    member.theta[-4:] = kappa * np.array([1, -1, 0.5, 1])
    return member


def make_rows(n):
    x, y = toy_data(n, 3, 1)
    return Rows(x.clip(-2.5, 2.5), y.ravel(), np.random.default_rng(1).uniform(0.5, 2, n))


def differences(function, point, step=1e-6):
    moves = step * np.eye(point.shape[-1])
    return np.transpose([(function(point + m) - function(point - m)) / (2 * step) for m in moves])


@pytest.mark.usefixtures("every_instruction_set")
@pytest.mark.parametrize("kappa", [1e-5, 0.3])
def test_a_member_is_a_network_between_warps(kappa):
    member, x = make_member(kappa), make_rows(150).x
    theta, kappas = np.split(member.theta, [-4])
    units = np.log1p(kappas[:3] * x) / kappas[:3]
    for n_out in WIDTHS[1:]:
        block, theta = np.split(theta, [(units.shape[1] + 1) * n_out])
        units = np.column_stack([units, np.ones(len(x))]) @ block.reshape(-1, n_out)
        units = reference.function(tg.GELU(), units)[0] if n_out > 1 else units
    assert_close(member.mean(x)[:, 0], np.expm1(kappas[3] * units[:, 0]) / kappas[3], 1e-12)


@pytest.mark.parametrize("kappa", [0, 1e-4, 0.3, 4])
def test_derivatives_match_differences(kappa):
    member, x = make_member(kappa), make_rows(150).x
    kernel, by_inputs = member.architecture.kernel(CEILING), np.empty_like(x)
    kernel.run(member.theta, x, by_inputs=by_inputs)
    expected = differences(lambda theta: kernel.run(theta, x), member.theta) * member.prior_std
    assert_close(member.by_parameters(x), expected, 1e-7)
    assert_close(by_inputs, differences(member.mean, x)[0], 1e-7)


@pytest.mark.parametrize("n", [30, 2500], ids=["by rows", "by parameters"])
@pytest.mark.slow
def test_both_forms_reach_the_mode_and_its_covariance(n):
    member, rows = make_member(noise=0.2), make_rows(n)
    with serial_blas:
        member = member.improved(rows, 3000, False).with_covariance(rows)
    mean, jacobian = member.mean(rows.x)[:, 0], member.by_parameters(rows.x)
    scaled = jacobian * rows.weight[:, None] / member.noise**0.5
    pull = scaled.T @ ((rows.y - mean) * rows.weight) / member.noise**0.5
    assert_close(pull, member.theta / member.prior_std, 1e-4)

    cov = np.linalg.inv(np.eye(len(pull)) + scaled.T @ scaled)
    assert_close(member.moments(rows.x)[1][:, 0], np.sum(jacobian @ cov * jacobian, axis=1), 1e-9)
    solver = GaussNewton(member.architecture.kernel(CEILING), rows.x, rows.y, rows.weight)
    gamma = np.empty(len(pull))
    solver.step(member.theta.copy(), member.prior_std, member.noise, 1.0, gamma)
    assert_close(gamma, 1 - np.diag(cov), 1e-9)


@pytest.mark.parametrize("columns", [1, 2], ids=["shared noise", "noise of its own"])
def test_the_last_layer_is_bayesian_linear_regression(columns):
    x, y = toy_data(200, noise=0.1)
    noise = np.broadcast_to(np.random.default_rng(0).uniform(1, 4, (200, columns)), y.shape)
    data, features = Data(x, y, noise, known=True), Features(dense([3, 9, 2], tg.GELU()))
    levels, settings = data.noise_levels(), tg.Surrogate(prior_scale=2)._settings
    job = Job(settings, 0, 1, print)
    parts = (data[rows] for rows in np.split(np.arange(200), 2))
    halves = (
        Sums.of(features, features.size, part, part.precisions(levels), job) for part in parts
    )
    posterior = LastLayer.solve(features, next(halves) + next(halves), levels, None, True, job)
    phi, (mean, var) = features(x), posterior.moments(x)
    for k in range(2):
        cov = np.linalg.inv(np.eye(10) * 10 / 2**2 + phi.T @ (phi / noise[:, [k]]))
        assert_close(mean[:, k], phi @ cov @ phi.T @ (y[:, k] / noise[:, k]), 1e-9)
        assert_close(var[:, k], np.sum(phi @ cov * phi, axis=1), 1e-9)


def test_a_capped_warp_is_the_same_on_the_rows_and_straight_beyond():
    member, x = make_member(kappa=1.5), make_rows(150).x
    y = member.mean(x)[:, 0]
    capped = member.capped(Rows(x, y, np.ones(150)))
    assert_close(capped.mean(x)[:, 0], y, 1e-12)
    member.theta[-5] += 9  # the output's bias
    high = capped.mean(x)
    member.theta[-5] += 1
    assert_close(capped.mean(x) - high, np.full((150, 1), 2 * (1 + 1.5 * max(y.max(), 0))), 1e-9)
