"""A polynomial close to the model, as a control variate for its Sobol' indices.

The polynomial's partial variances are sums of squared coefficients. Sampling is then left to find
only the difference between the model's and those, whose error shrinks with the misfit.
"""

import heapq
from itertools import pairwise

import numpy as np

from tagi_cy._utils.types import Array

TERMS = 256
POINTS = 2048
MOST_MISFIT = 0.05  # of the variance; beyond it the polynomial costs more than it saves

Term = tuple[tuple[int, int], ...]  # (input, degree), by ascending input


def _cheapest_terms(costs: Array) -> list[Term]:
    """The products of least Σ degree · cost. Each comes after itself less its last factor."""
    heap: list[tuple[float, Term]] = [(0.0, ())]
    terms: list[Term] = []
    useful = np.sort(np.argsort(costs)[:TERMS]).tolist()
    while heap and len(terms) < TERMS:
        cost, term = heapq.heappop(heap)
        terms.append(term)
        last, degree = term[-1] if term else (-1, 0)
        if 0 < degree < 16:
            heapq.heappush(heap, (cost + costs[last], (*term[:-1], (last, degree + 1))))
        for k in useful:
            if k > last:
                heapq.heappush(heap, (cost + costs[k] + 0.5 * bool(term), (*term, (k, 1))))
    return terms


def _orthonormal(u: Array, degree: int) -> list[Array]:
    """Legendre's polynomials of the probability u. Being bounded, they cannot be wild where the
    fit had no points, as Hermite's of a normal score are."""
    k = np.arange(1, degree + 1)
    x, steps = 2 * u - 1, k / np.sqrt(4 * k * k - 1)
    values = [np.ones_like(x), x / steps[0]]
    for below, step in pairwise(steps):
        values.append((x * values[-1] - below * values[-2]) / step)
    return values


class Chaos:
    """Fitted to y (n, Y) at the probabilities u (n, X), with more terms for the inputs of greater
    `importance`. An output that it fits badly gets no polynomial."""

    def __init__(self, u: Array, y: Array, importance: Array) -> None:
        costs = 1 - 0.25 * np.log(importance / (importance.max() + 1e-300) + 1e-12)
        self.terms = _cheapest_terms(costs)
        basis, held = self._basis(u), len(u) // 8
        train = basis[:, held:]
        gram = train @ train.T + 1e-6 * len(u) * np.eye(len(basis))
        self.weights = np.linalg.solve(gram, train @ y[held:])
        misfit = np.mean((basis[:, :held].T @ self.weights - y[:held]) ** 2, axis=0)
        self.weights *= misfit < MOST_MISFIT * y.var(axis=0)
        self.fits = bool(self.weights.any())

    def points(self, u: Array) -> Array:
        """What it takes, at probabilities (..., X)."""
        return u

    def _basis(self, u: Array) -> Array:
        degrees = dict(sorted(term[-1] for term in self.terms[1:]))
        factors = {k: _orthonormal(u[:, k], d) for k, d in degrees.items()}
        rows = dict(zip(self.terms, basis := np.ones((len(self.terms), len(u))), strict=True))
        for term in self.terms[1:]:
            k, degree = term[-1]
            np.multiply(rows[term[:-1]], factors[k][degree], out=rows[term])
        return basis

    def __call__(self, u: Array) -> Array:
        parts = np.array_split(u, 1 + len(u) // POINTS)
        return np.vstack([self._basis(part).T @ self.weights for part in parts])

    def _involved(self, owners: np.ndarray) -> Array:
        """(G, terms): whether each term has an input of each group."""
        involved = np.zeros((owners.max() + 1, len(self.terms)))
        for index, term in enumerate(self.terms):
            involved[owners[[k for k, _ in term]], index] = 1
        return involved

    def variances(self, owners: np.ndarray) -> Array:
        """(G, 3, Y): each group's first-order and total variance, and the whole."""
        involved = self._involved(owners)
        counts = involved.sum(axis=0)
        parts = involved * (counts == 1), involved, np.broadcast_to(counts > 0, involved.shape)
        return np.asarray(np.stack(parts, axis=1) @ self.weights**2)

    def pairs(self, owners: np.ndarray) -> Array:
        """(G, G, Y): the variance of each pair's interaction."""
        involved = self._involved(owners)
        involved *= involved.sum(axis=0) == 2
        return np.asarray((involved[:, None] * involved) @ self.weights**2)

    def effects(self, owners: np.ndarray) -> Array:
        """(G, Y): the Shapley effects, in which a term's groups share its variance evenly."""
        involved = self._involved(owners)
        return np.asarray(involved / involved.sum(axis=0).clip(1) @ self.weights**2)
