"""A small network of sines close to the model, as a control variate for its Sobol' indices.

It follows functions of a few directions among many inputs, which a polynomial cannot. It is a sum
of terms c exp(i w·x), and for independent inputs the mean of each is a product over them. So its
partial variances are known, for any marginals.
"""

from typing import Any

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.layers import Linear, Sine
from tagi_cy.sampled import Ensemble
from tagi_cy.studies._inputs import Inputs

UNITS, POINTS, EPOCHS = 32, 2**14, 12
CELLS = 256  # it sees each input at the middle of one of as many levels, so its sums are exact
MOST_INPUTS, MOST_OUTPUTS = 128, 64
MOST_MISFIT = 0.1  # of the variance; beyond it the network costs more than it saves


class Waves:
    """Fitted to y (n, Y) at the probabilities u (n, X). An output that it fits badly gets none."""

    def __init__(self, inputs: Inputs, u: Array, y: Array, n_threads: int | None) -> None:
        cells = inputs.from_unit(np.tile((np.arange(CELLS)[:, None] + 0.5) / CELLS, len(inputs)))
        cells -= cells.mean(axis=0)
        self.cells = (cells / (cells.std(axis=0) + 1e-300)).astype(np.float32)
        y, x, held = y - y[0], self.points(u), len(u) // 8  # which leaves a constant no rounding
        y -= y.mean(axis=0)
        scale = y.std(axis=0)
        y /= np.where(scale > 0, scale, 1)
        self.network = Ensemble(
            [Linear(len(inputs), UNITS), Sine(), Linear(UNITS, y.shape[1])],
            members=1,
            prior_scale=0,
            learning_rate=0.015,
            dtype="float32",
            n_threads=n_threads,
        ).fit(x[held:], y[held:], 0.1, EPOCHS, 128, progress=False)
        misfit = np.var(self.network.predict_mean(x[:held]) - y[:held], axis=0)
        self.scale = scale * (misfit < MOST_MISFIT)
        self.fits = bool(self.scale.any())

    def points(self, u: Array) -> Array:
        """What it takes, at probabilities (..., X)."""
        return self.cells[(u * CELLS).astype(np.intp), np.arange(u.shape[-1])]

    def __call__(self, x: Array) -> Array:
        return np.asarray(self.network.predict_mean(x) * self.scale)

    def _pairs_of_terms(self) -> tuple[Any, Any, Any]:
        """For each pair of terms at two points: each input's log factor (X, pairs) if the points
        share it, and if they do not; and the coefficients (pairs, Y)."""
        first, _, last = self.network.layers
        halves = last.weight_mean * np.exp(1j * first.bias_mean.astype(float)) / 2j
        sizes = np.hstack([halves, halves.conj()]) * self.scale[:, None]
        turns = self.cells.T[..., None] * first.weight_mean.T[:, None].astype(float)
        waves = np.exp(1j * np.concatenate([turns, -turns], axis=2))  # (X, cells, terms)
        means = waves.mean(axis=1)
        shared, apart = (
            np.log(each.reshape(len(each), -1) + 1e-300)
            for each in (
                waves.swapaxes(1, 2) @ waves.conj() / CELLS,
                means[..., None] * means[:, None].conj(),
            )
        )
        products = (sizes[..., None] * sizes[:, None].conj()).reshape(len(sizes), -1).T
        return shared, apart, products

    def _explained(self, subsets: np.ndarray) -> Array:
        """(subsets, Y): Var E[g | those inputs], from two points that share them."""
        shared, apart, products = self._pairs_of_terms()
        parts = (subsets[rows] for rows in check.slabs(len(subsets), len(products)))
        squares = [np.exp(part @ shared + ~part @ apart) @ products for part in parts]
        return np.asarray((np.vstack(squares) - np.exp(apart.sum(axis=0)) @ products).real)

    def variances(self, owners: np.ndarray) -> Array:
        """(G, 3, Y): each group's first-order and total variance, and the whole."""
        members = owners == np.arange(owners.max() + 1)[:, None]
        subsets = np.vstack([members, ~members, members | True])
        first, rest, whole = np.split(self._explained(subsets), 3)
        return np.stack([first, whole - rest, whole], axis=1)

    def pairs(self, owners: np.ndarray) -> Array:
        """(G, G, Y): the variance of each pair's interaction."""
        members = owners == np.arange(count := owners.max() + 1)[:, None]
        both = self._explained((members[:, None] | members).reshape(count**2, -1))
        first = both[:: count + 1]
        return np.asarray(both.reshape(count, count, -1) - first - first[:, None])

    def effects(self, owners: np.ndarray) -> Array:
        """(G, Y): the Shapley effects. Each is the group's gain when every other is shared with
        the probability t, integrated over t (Owen); that polynomial takes Gauss's rule."""
        *logs, products = self._pairs_of_terms()
        shared, apart = (np.exp((owners == np.arange(owners.max() + 1)[:, None]) @ a) for a in logs)
        nodes, weights = np.polynomial.legendre.leggauss(len(shared) // 2 + 1)
        total = np.zeros(shared.shape, complex)
        for node, weight in zip(nodes.tolist(), weights.tolist(), strict=True):
            factors = np.log(apart + (node + 1) / 2 * (shared - apart) + 1e-300)
            total += weight / 2 * np.exp(factors.sum(axis=0) - factors)
        return np.asarray(((total * (shared - apart)) @ products).real)
