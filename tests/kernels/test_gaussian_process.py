"""The Gaussian process's kernels against plain linear algebra and differences."""

import numpy as np
import pytest
from scipy import linalg, optimize, stats
from scipy.spatial.distance import cdist
from support import assert_close

from tagi_cy._kernels.laplace.evidence import Evidence
from tagi_cy._runtime.simd import kernel_table
from tagi_cy.surrogate.data import Rows
from tagi_cy.surrogate.hyperparameters import Covariance, learn
from tagi_cy.surrogate.process import Process

every_kernel = pytest.mark.parametrize(("order", "rank"), [(0, 0), (2, 1), (3, 2)])
RNG = np.random.default_rng(0)
UNIT, NOISE = RNG.random((45, 4)), RNG.uniform(0.001, 0.01, 45)
UNIT[:, 3] = 0.5 + 0.4 * np.sin(4 * UNIT[:, 0] + UNIT[:, 1])


def correlation(order, a, b):
    r = cdist(a, b) * np.sqrt(2 * order + 1)
    polynomial = {0: 1, 2: 1 + r + r**2 / 3, 3: 1 + r + 2 * r**2 / 5 + r**3 / 15}[order]
    return polynomial * np.exp(-r if order else -(r**2) / 2)


def plain_cost(q, order, rank, known, unit, slopes):
    """After the 45 runs, `unit` has a pair of points for each slope."""
    p, n = np.append(q[3:6], q[-6]), 45 + len(slopes)
    warped = np.log1p(np.expm1(p) * unit) / p
    steepness = np.expm1(p[3]) / p[3] / (1 + np.expm1(p[3]) * np.r_[unit[:45, 3], unit[45::2, 3]])
    t, y = (
        warped[:, :3] - 0.5,
        np.r_[warped[:45, 3] - warped[:45, 3].mean(), steepness[45:] * slopes],
    )
    scaled, (nugget, trend, c, slope_nugget, guide) = t / np.exp(q[:3]), np.exp(q[-5:])
    w = np.hstack([scaled, t @ q[6:-6].reshape(3, rank)])
    cov = correlation(order, w, w) + trend * scaled @ scaled.T + 10
    cov += guide * (np.outer(t[:, 2], t[:, 2]) + 1)
    observe = linalg.block_diag(np.eye(45), *[[10, -10]] * len(slopes))
    noise = nugget + 1e-11 + c * NOISE * steepness[:45] ** 2, np.full(n - 45, slope_nugget + 1e-9)
    cov = observe @ cov @ observe.T + np.diag(np.concatenate(noise))
    variance = 1 / c if known else y @ np.linalg.solve(cov, y) / n
    density = stats.multivariate_normal(cov=variance * cov).logpdf(y)
    return -density - n / 2 * np.log(2 * np.pi) - np.log(steepness).sum()


def evidence(order, rank, known, n_slopes=0, guide=-55):
    rng = np.random.default_rng(1)
    centre = np.r_[0, 0, 0, 0.5, -0.5, 1, np.full(3 * rank, 0.2), 0.7, -5, 0, 0, -3, guide]
    root = np.eye(len(centre)) + 0.1 * rng.random((len(centre),) * 2)
    moves = 0.05 * rng.random((n_slopes, 1, 4)) * [[1, 1, 1, 0], [-1, -1, -1, 0]]
    unit = np.vstack([UNIT, *(UNIT[:n_slopes, None] + moves)])
    slopes, table = rng.normal(0, 0.3, n_slopes), kernel_table(np.dtype(float))
    return (
        Evidence(table, order, rank, unit, NOISE, known, centre, root, slopes, 10),
        lambda z: plain_cost(centre + root @ z, order, rank, known, unit, slopes) + z @ z / 2,
        len(root),
    )


@pytest.mark.usefixtures("every_instruction_set")
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(("n_slopes", "guide"), [(0, -55), (0, 2), (17, -55), (17, 2)])
@every_kernel
def test_the_evidence_and_its_gradient_are_a_gaussians(order, rank, known, n_slopes, guide):
    kernel, cost, size = evidence(order, rank, known, n_slopes, guide)
    z, gradient = np.random.default_rng(2).normal(0, 0.3, size), np.empty(size)
    assert kernel.cost(z, gradient) == pytest.approx(cost(z), abs=1e-8)
    near, far = (
        np.array([cost(z + h) - cost(z - h) for h in s * np.eye(size)]) for s in (1e-3, 2e-3)
    )
    assert_close(gradient, (8 * near - far) / 12e-3, 1e-6)


def test_the_descent_ends_where_scipys_does():
    kernel, _, size = evidence(2, 1, False)
    gradient = np.empty(size)
    peer = optimize.minimize(
        lambda z: (kernel.cost(z, gradient), gradient.copy()), np.zeros(size), jac=True
    )
    assert kernel.minimise(np.zeros(size), 500, 1e-9) == pytest.approx(peer.fun, abs=1e-4)


def conditioned(order, rank):
    rng = np.random.default_rng(3)
    x = rng.uniform(-1, 1, (60, 2))
    y = np.exp(np.sin(2 * x[:, 0] + x[:, 1]) + 0.03 * rng.normal(size=60))
    rows = Rows(x, y, np.ones(60))
    found = learn(Covariance(order, rank), rows)
    return found, Process.conditioned(found, rows, 0), rows


def exact(found, rows, x):
    """The process on the runs themselves, with the output's warp linearised."""
    order, (latent, noise) = found.covariance.order, found.latent(rows)

    def cov(a, b):
        a, b = found.coordinates(a), found.coordinates(b)
        return found.signal * (correlation(order, a, b) + found.trend * a[:, :2] @ b[:, :2].T + 1e4)

    gain = np.linalg.solve(cov(rows.x, rows.x) + np.diag(noise), cov(rows.x, x)).T
    kappa, mean = found.kappas[-1], latent.mean() + gain @ (latent - latent.mean())
    var = np.diag(cov(x, x) - gain @ cov(rows.x, x))
    return found.origin[-1] + np.expm1(kappa * mean) / kappa, np.exp(2 * kappa * mean) * var


@pytest.mark.usefixtures("every_instruction_set")
@every_kernel
def test_centres_between_the_runs_give_the_exact_process(order, rank):
    found, process, rows = conditioned(order, rank)
    x = np.random.default_rng(4).uniform(-0.85, 0.85, (1000, 2))
    (mean, var), (expected, expected_var) = process.moments(x), exact(found, rows, x)
    assert np.max(abs(mean[:, 0] - expected) / np.sqrt(expected_var)) < 0.1
    # The centres miss a little of the prior at the edge of the runs, where the std is too large.
    ratios = np.sqrt(var[:, 0] / expected_var)
    assert 0.95 < ratios.min() < np.quantile(ratios, 0.99) < 1.1
    assert ratios.max() < 1.2
    slopes = [(process.mean(x + h) - process.mean(x - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    assert_close(process.jacobian(x), np.stack(slopes, axis=2), 1e-6)


def test_leaving_a_row_out_is_conditioning_without_it():
    found, process, rows = conditioned(0, 0)
    expected = [
        rows.y[k] - exact(found, rows[np.arange(60) != k], rows.x[[k]])[0][0] for k in range(60)
    ]
    assert_close(process.left_out(found, rows, 1)[0], expected, 0.1)


def test_draws_have_the_variance_of_values_and_differences_far_from_the_centres_too():
    process, rng = conditioned(2, 1)[1], np.random.default_rng(4)
    a = np.array([[0.1, 0.2], [1.2, -1.1], [3, 2]])
    draws = process.deviations([rng] * 3000)(np.vstack([a, a + 0.01]))
    np.testing.assert_allclose(draws[:, :3].var(axis=0), process.moments(a)[1], rtol=0.1)
    change = (draws[:, :3] - draws[:, 3:]).var(axis=0)
    np.testing.assert_allclose(change, process.difference_var(a, a + 0.01), rtol=0.1)
