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
        self.terms, self.width = _cheapest_terms(costs), u.shape[1]
        basis, held = self._basis(u), len(u) // 8
        train = basis[:, held:]
        gram = train @ train.T + 1e-6 * len(u) * np.eye(len(basis))
        self.weights = np.linalg.solve(gram, train @ y[held:])
        misfit = np.mean((basis[:, :held].T @ self.weights - y[:held]) ** 2, axis=0)
        self.weights *= misfit < MOST_MISFIT * y.var(axis=0)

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

    def averages(self) -> Array:
        """Its mean, its second moment, and each input's first and total partial variances."""
        involves = np.zeros((self.width, len(self.terms)))
        for index, term in enumerate(self.terms):
            involves[[k for k, _ in term], index] = 1
        squares, alone = self.weights**2, involves * (involves.sum(axis=0) == 1)
        return np.vstack(
            [self.weights[0], squares.sum(axis=0), alone @ squares, involves @ squares]
        )

    def pairs(self) -> Array:
        """(X, X, Y): the variance of each pair's interaction."""
        result = np.zeros((self.width, self.width, self.weights.shape[1]))
        for term, weights in zip(self.terms, self.weights, strict=True):
            if len(term) == 2:
                result[term[0][0], term[1][0]] += weights**2
        return result + result.transpose(1, 0, 2)
