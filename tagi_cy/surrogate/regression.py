"""Bayesian linear regression of many outputs on the same features.

With Φ the weighted features and ΦᵀΦ = Q diag(λ) Qᵀ, an output of noise σ² and prior precision α
has independent weights along Q, of precision λ/σ² + α. So one decomposition serves all outputs
that weigh the rows alike, and the rows enter only through sums.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.threads import check_cancelled, parallel_map
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.data import LEAST_NOISE, Data, Job


@dataclass(frozen=True)
class Sums:
    """Over rows, each divided by its relative noise std. G is 1 if the outputs share those."""

    gram: Array  # (G, H, H)
    cross: Array  # (Y, H)
    square: Array  # (Y,)
    n: int

    def __add__(self, other: Sums) -> Sums:
        return Sums(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @classmethod
    def of(
        cls, features: Callable[[Array], Array], size: int, data: Data, precision: Array, job: Job
    ) -> Sums:
        """Of the rows of all ranks, for `size` features."""

        def add(slabs: list[slice]) -> Sums:
            total = Sums(np.zeros(1), np.zeros(1), np.zeros(1), 0)
            for rows in slabs:
                check_cancelled()
                phi, y, weights = features(data.x[rows]), data.y[rows], precision[rows]
                scaled = (phi * np.sqrt(weight)[:, None] for weight in weights.T)
                gram = np.array([part.T @ part for part in scaled])
                total += Sums(gram, (weights * y).T @ phi, np.sum(weights * y * y, axis=0), len(y))
            return total

        def own() -> Sums:
            require_memory(
                32.0 * precision.shape[1] * size**2,
                "A posterior for each output's own pattern of noise",
                "Give one noise_std a row.",
            )
            # Few rows are a task, for up to 64 partial sums that together fit in 128 MiB.
            slabs = list(check.slabs(len(data.x), 4 * (size + data.y.shape[1] // 16)))
            total = size * (precision.shape[1] * size + data.y.shape[1])
            count = min(int(np.clip(2**24 // total, 8, 64)), max(len(slabs), 1))
            parts = parallel_map(add, [slabs[k::count] for k in range(count)], job.n_threads)
            return functools.reduce(Sums.__add__, parts)

        ranks, n_outputs = job.shards, data.y.shape[1]
        sums, patterns = ranks.together(own), max(ranks.gather(precision.shape[1]))
        return cls(
            ranks.total(np.broadcast_to(sums.gram, (patterns, size, size))),
            ranks.total(np.broadcast_to(sums.cross, (n_outputs, size))),
            ranks.total(np.broadcast_to(sums.square, n_outputs)),
            int(ranks.total(sums.n)),
        )


def pooled(precision: Array) -> Array:
    """One weight a row for all the outputs: their geometric mean."""
    return np.asarray(np.exp(np.log(precision).mean(axis=1, keepdims=True)))


def each_output(rows: Array, matrices: Array) -> Array:
    """Each output's row (Y, H) times its matrix, of which there are 1 or Y."""
    return np.asarray(
        rows @ matrices[0] if len(matrices) == 1 else (rows[:, None] @ matrices)[:, 0]
    )


class Regression(NamedTuple):
    bases: Array  # (G, H, H): Q
    variances: Array  # (Y, H): of the weights along Q
    weights: Array  # (Y, H)

    def variance(self, phi: Array) -> Array:
        if len(self.bases) == 1:
            return np.asarray((phi @ self.bases[0]) ** 2 @ self.variances.T)
        return np.transpose(
            [(phi @ q) ** 2 @ v for q, v in zip(self.bases, self.variances, strict=True)]
        )


def regress(sums: Sums, least_noise: Array, prior_scale: float | None) -> tuple[Regression, Array]:
    """The posterior and its noise. MacKay's updates find the σ² and α of most evidence."""
    eigenvalues, bases = np.linalg.eigh(sums.gram)
    eigenvalues = np.maximum(eigenvalues, 1e-14 * eigenvalues[:, -1:])
    projected = each_output(sums.cross, bases)
    noise = np.full((len(projected), 1), 0.01)
    floor = np.maximum(least_noise, LEAST_NOISE)[:, None]
    alpha = np.full_like(noise, bases.shape[1] / (prior_scale or 1) ** 2)
    for _ in range(30):
        variances = 1 / (eigenvalues / noise + alpha)
        weights = variances * projected / noise
        gamma = np.sum(1 - alpha * variances, axis=1, keepdims=True)
        misfit = sums.square - np.sum(weights * (2 * projected - eigenvalues * weights), axis=1)
        noise = np.maximum(misfit[:, None] / np.maximum(sums.n - gamma, 0.1), floor)
        if prior_scale is None:
            size = np.sum(weights**2, axis=1, keepdims=True)
            alpha = (gamma / (size + 1e-30)).clip(1e-6, 1e6)
    weights = each_output(weights, bases.transpose(0, 2, 1))
    return Regression(bases, variances, weights), noise[:, 0]
