"""The uncertainty testbed: how close a model comes to the exact posterior of a Gaussian process.

The process is the limit of a wide ReLU network with two hidden layers (an NNGP), with weights of
std 1 over the root of their number, and biases of std 1/√X in the first layer alone.
"""

from typing import Any, Literal, final

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array

STD_FLOOR = 1e-3  # added to both stds in the score


def _prior_var(x: Array) -> Array:
    """Of the first layer's units. Each ReLU halves it."""
    return np.asarray((np.einsum("ij,ij->i", x, x) + 1) / x.shape[1])


def nngp_kernel(a: Array, b: Array) -> Array:
    """The covariance of the Gaussian process of a wide ReLU network.

    Parameters
    ----------
    a, b : ndarray of shape (n, X) and (m, X)
        Two sets of points.

    Returns
    -------
    ndarray of shape (n, m)

    Examples
    --------
    >>> tg.testbed.nngp_kernel(np.eye(3), np.eye(3)[:2]).shape
    (3, 2)
    """
    result, std_a, std_b = a @ b.T, np.sqrt(_prior_var(a)), np.sqrt(_prior_var(b))
    for rows in check.slabs(len(a), 16 * len(b)):
        scale = np.outer(std_a[rows], std_b)
        r = (result[rows] + 1) / a.shape[1] / scale
        for _ in range(2):
            r = r.clip(-1, 1)
            r = (np.sqrt(1 - r * r) + (np.pi - np.arccos(r)) * r) / np.pi
        result[rows] = r * scale / 4
    return np.asarray(result)


@final
class Problem:
    """Noisy rows from one draw of a Gaussian process, and its exact posterior.

    Parameters
    ----------
    n_inputs : int
        The number of inputs.
    ratio : int
        The number of rows for each input.
    noise_std : float
        The std of their noise.
    seed : int, default 0
        Of the draw and the points.
    n_test : int, default 1000
        The number of points at which the posterior is known.
    reference : {"exact", "authors"}, default "exact"
        "authors" gives the reference of the variational network's authors, which takes the noise
        variance to be the kernel's mean diagonal times the true one.

    Attributes
    ----------
    x, y : ndarray
        The rows to train on.
    test_x, mean, std : ndarray
        The test points, and the noise-free posterior there.

    Examples
    --------
    >>> tg.testbed.Problem(3, 10, 0.1).x.shape
    (30, 3)
    """

    def __init__(
        self,
        n_inputs: int,
        ratio: int,
        noise_std: float,
        *,
        seed: int = 0,
        n_test: int = 1000,
        reference: Literal["exact", "authors"] = "exact",
    ) -> None:
        check.one_of(reference, "reference", ("exact", "authors"))
        n = check.whole_number(n_inputs, "n_inputs") * check.whole_number(ratio, "ratio")
        self.noise_std = check.real_number(noise_std, "noise_std", least=1e-6)
        n_test, rng = check.whole_number(n_test, "n_test"), np.random.default_rng(seed)
        require_memory(8.0 * n * (n + 3 * n_test), f"The posterior of {n:,} rows", "Use fewer.")
        self.x, self.test_x = rng.normal(size=(n, n_inputs)), rng.normal(size=(n_test, n_inputs))
        root, white = self._root(1), rng.normal(size=n)
        self.y = root @ white
        if reference == "authors":
            del root
            root = self._root(float(_prior_var(self.x).mean()) / 4)
            white = solve_triangular(root, self.y, lower=True, check_finite=False)
        cross = solve_triangular(
            root, nngp_kernel(self.test_x, self.x).T, lower=True, check_finite=False
        )
        self.mean = white @ cross
        self.std = np.sqrt((_prior_var(self.test_x) / 4 - np.sum(cross**2, axis=0)).clip(0))

    def _root(self, noise_factor: float) -> Array:
        """The Cholesky factor of the rows' covariance."""
        cov = nngp_kernel(self.x, self.x)
        cov[np.diag_indices(len(cov))] += noise_factor * self.noise_std**2
        return cholesky(cov.T, True, True, check_finite=False)

    def score(self, model: Any) -> float:
        """The mean KL(reference ‖ model) over the test points, on the noise-free variance.

        Parameters
        ----------
        model : Model
            Or anything whose ``predict(x)`` has a ``mean`` and an ``epistemic_var``.

        Returns
        -------
        float
        """
        p = model.predict(self.test_x)
        mean, var = (np.reshape(a, len(self.mean)).astype(float) for a in (p.mean, p.epistemic_var))
        true, claimed = self.std + STD_FLOOR, np.sqrt(var) + STD_FLOOR
        squares = (true**2 + (self.mean - mean) ** 2) / claimed**2
        return float(np.mean(np.log(claimed / true) + (squares - 1) / 2))
