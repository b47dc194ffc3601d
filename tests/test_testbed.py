import numpy as np
import pytest
from support import assert_close

import tagi_cy as tg
from tagi_cy.testbed import Problem, nngp_kernel


class Claim:
    def __init__(self, mean, std):
        self.predict = lambda x: tg.Prediction(mean, std**2, np.full(len(x), 7.0))


@pytest.mark.slow
def test_the_kernel_is_that_of_wide_relu_networks():
    rng, width, total = np.random.default_rng(0), 1500, 0
    x = rng.normal(size=(4, 5))
    for _ in range(40):
        h = np.maximum((x @ rng.normal(size=(5, width)) + rng.normal(size=width)) / 5**0.5, 0)
        h = np.maximum(h @ rng.standard_normal((width, width), np.float32) / width**0.5, 0)
        total = total + h @ h.T / width / 40
    assert_close(nngp_kernel(x, x), total, 0.04)


@pytest.mark.parametrize("reference", ["exact", "authors"])
def test_the_reference_is_the_posterior_of_the_process(reference):
    problem = Problem(4, 20, 0.1, n_test=30, reference=reference)
    kernel = nngp_kernel(problem.x, problem.x)
    cov = kernel + 0.01 * np.eye(80) * (np.trace(kernel) / 80 if reference == "authors" else 1)
    cross = nngp_kernel(problem.test_x, problem.x)
    assert_close(problem.mean, cross @ np.linalg.solve(cov, problem.y), 1e-8)
    left = nngp_kernel(problem.test_x, problem.test_x) - cross @ np.linalg.solve(cov, cross.T)
    assert_close(problem.std, np.diag(left) ** 0.5, 1e-6)
    assert problem.y @ np.linalg.solve(kernel + 0.01 * np.eye(80), problem.y) == pytest.approx(
        80, abs=40
    )


def test_the_score_is_the_kl_divergence_of_the_noise_free_variance():
    problem = Problem(3, 5, 0.3, n_test=20)
    assert problem.score(Claim(problem.mean, problem.std)) == pytest.approx(0, abs=1e-12)
    true = problem.std + 1e-3
    wrong = Claim(problem.mean + true, 2 * true - 1e-3)
    assert problem.score(wrong) == pytest.approx(np.log(2) + 2 / 8 - 0.5)
