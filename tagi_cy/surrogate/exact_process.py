"""A Gaussian process with a kernel at every run, so that noise-free runs leave no variance."""

from collections.abc import Callable

import numpy as np

from tagi_cy._kernels.laplace.expansion import Expansion
from tagi_cy._runtime.simd import kernel_table
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.data import Rows
from tagi_cy.surrogate.hyperparameters import Covariance, learn
from tagi_cy.surrogate.process import FLOOR

CONSTANT = 10  # its prior variance over the signal's, as in the evidence


class ExactProcess:
    """For a covariance that does not warp the output. `cost` is its −log evidence."""

    def __init__(self, covariance: Covariance, rows: Rows) -> None:
        found = self.found = learn(covariance, rows)
        self.cost, self.signal, self.middle = found.cost, found.signal + 1e-300, rows.y.mean()
        self.centres = found.coordinates(rows.x)
        self.kernel = self._around(self.centres)
        self.centre = self.centres[:, : rows.x.shape[1]].mean(axis=0)
        self.linear = self._features(rows.x)[1]
        noise = found.latent(rows)[1] / self.signal + 1e-13 * np.sum(self.linear**2, axis=1) * len(
            rows.y
        )
        matrix = self._features(rows.x)[0] + self.linear @ self.linear.T + np.diag(noise)
        self.whitening = np.linalg.inv(np.linalg.cholesky(matrix))
        self.weights = self.whitening @ (rows.y - self.middle)

    def _around(self, centres: Array) -> Expansion:
        found, table = self.found, kernel_table(check.FLOATS[0])
        warps = found.origin, found.kappas, FLOOR, found.ceiling, found.metric
        weights = np.zeros(len(centres) + len(found.kappas))
        return Expansion(table, found.covariance.order, *warps, centres, weights)

    def _features(self, x: Array, kernel: Expansion | None = None) -> tuple[Array, Array]:
        """The kernels, and the trend's terms and a constant, which have unit prior variances."""
        count = 1 if kernel else len(self.centres)
        (kernel or self.kernel).run(x, features := np.empty((len(x), count + x.shape[1] + 1)))
        features[:, count:-1] = (features[:, count:-1] - self.centre) * self.found.trend**0.5
        features[:, -1] = CONSTANT**0.5
        return features[:, :count], features[:, count:]

    def _explained(self, x: Array) -> tuple[Array, Array, Array]:
        """The whitened covariances with the runs, the linear terms, and the share of the signal
        that is left."""
        kernels, linear = self._features(x)
        seen = (kernels + linear @ self.linear.T) @ self.whitening.T
        left = 1 + np.einsum("nk,nk->n", linear, linear) - np.einsum("nk,nk->n", seen, seen)
        return seen, linear, np.maximum(left, 1e-14)

    def moments(self, x: Array) -> Array:
        """(2, n): the mean and the epistemic variance."""
        seen, _, left = self._explained(x)
        return np.array([self.middle + seen @ self.weights, self.signal * left])

    def correlations(self, x: Array) -> Callable[[int], Array]:
        """From a row of x to its posterior correlation with every row."""
        seen, linear, left = self._explained(x)
        scaled = linear[:, :-1] / self.found.trend**0.5 + self.centre
        centres = np.hstack([scaled, scaled @ (self.found.metric[1:] / self.found.metric[0]).T])

        def with_row(row: int) -> Array:
            prior = self._features(x, self._around(centres[[row]]))[0][:, 0] + linear @ linear[row]
            return np.asarray(((prior - seen @ seen[row]) / np.sqrt(left * left[row])).clip(-1, 1))

        return with_row
