"""Checks an adjoint's derivatives against the values, and finds how much they weigh.

An input's derivatives have the wrong sign or unit if the runs are far likelier once all of them
are multiplied by one factor. With a Gaussian process's covariance K held, the N observations are
r₀ + Σ c r, where each r has the n derivatives that share a factor. The likeliest factors c then
minimise N/2 log Q − Σ n log |c|, with Q the square of that sum under K⁻¹. That proposes factors,
and the evidence of a process that is fitted anew decides.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import solve_triangular

from tagi_cy._runtime.threads import check_cancelled, parallel_map
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.data import Data, Job, Rows
from tagi_cy.surrogate.hyperparameters import Covariance, Hyperparameters, learn
from tagi_cy.surrogate.process import Process
from tagi_cy.surrogate.process_training import MOST_INPUTS
from tagi_cy.surrogate.screening import Screen

OBSERVATIONS = 200
ROUNDS, SWEEPS = 4, 30  # of proposals, and through the factors for each
DECISIVE = 10  # the gain in log evidence that a factor must bring
WEIGHT, MOST_WEIGHT = 0.5, 30  # of a slope: where neither it nor the values are noisy, and at most
MISFIT = 1e-6  # a variance below which noise is no more than a network's own error


class _Verdict(NamedTuple):
    cost: float  # −log evidence of the derivatives as they were given, and DECISIVE a factor
    factors: Array
    found: Hyperparameters


def _likeliest(gram: Array, counts: Array, size: int, free: np.ndarray) -> tuple[Array, Array]:
    """By coordinate descent from either sign; those that are not `free` stay one. And by how many
    stds the other observations set each factor's sign. `gram` is Q's matrix, with r₀ last."""
    own, results = gram.diagonal()[:-1] + 1e-300, []
    free = free & (counts >= 3) & (own > 1e-12)
    for sign in 1, -1:
        c = np.append(np.where(free, sign * np.sqrt(100 * counts / own).clip(max=1), 1), 1)
        for _ in range(SWEEPS):
            var = c @ gram @ c / size
            for k in np.flatnonzero(free):
                pull = own[k] * c[k] - gram[k] @ c
                root = np.hypot(pull, 2 * np.sqrt(own[k] * counts[k] * var))
                c[k] = (pull + np.copysign(root, pull)) / (2 * own[k])
        results.append((size / 2 * np.log(c @ gram @ c) - counts @ np.log(abs(c[:-1])), c))
    c = min(results, key=lambda result: result[0])[1]
    scores = abs(own * c[:-1] - gram[:-1] @ c) / np.sqrt(own * (c @ gram @ c) / size)
    # Derivatives that hardly count can be scaled up to the noise, and gain by that alone.
    far = (c[:-1] < 0) | (abs(np.log(abs(c[:-1]))) > np.log(1.5))
    c = np.where(far & ((scores > 2) | (abs(c[:-1]) < 0.1)), c[:-1], 1)
    return np.where(abs(c + 1) < 0.3, -1, c), scores


class _Check:
    """Of one output. `column` has each slope's input."""

    def __init__(self, rows: Rows, n_inputs: int) -> None:
        rows = rows.at_most(OBSERVATIONS)
        assert rows.slopes is not None
        self.column = rows.slopes.direction[:, :n_inputs].argmax(axis=1)
        self.counts = 1.0 * np.bincount(self.column, minlength=n_inputs)
        self.rows = Screen.choose(rows, MOST_INPUTS).rows(rows)
        self.covariance, self.tried = Covariance(2, 0, guided=rows.guided), list[_Verdict]()

    def weigh(self, factors: Array) -> None:
        if any(np.allclose(factors, other.factors, 0.02, 0) for other in self.tried):
            return
        check_cancelled()
        assert self.rows.slopes is not None
        slopes = self.rows.slopes._replace(value=self.rows.slopes.value * factors[self.column])
        found = learn(self.covariance, replace(self.rows, slopes=slopes), most_rows=OBSERVATIONS)
        cost = found.cost - self.counts @ np.log(abs(factors))
        count = len(np.setdiff1d(factors, [1]))
        self.tried.append(_Verdict(float(cost + DECISIVE * count), factors, found))

    def _gram(self, found: Hyperparameters) -> Array:
        """Wrong derivatives pass for noise, so that is bounded."""
        rows, n, width = self.rows, len(self.rows.y), len(self.counts)
        features = Process.conditioned(found, rows, 0).prior_features(found, rows, slice(None))
        latent, noise = found.latent(rows)
        latent[:n] -= latent[:n].mean()
        noise[n:] = noise[n:].clip(1e-4 * latent[:n].var(), 1e-2 * latent[:n].var()) + 1e-30
        parts = np.append(np.full(n, width), self.column)[:, None] == np.arange(width + 1)
        root = np.linalg.qr(np.vstack([features.T, np.diag(np.sqrt(noise))]), mode="r")
        whitened = solve_triangular(root, parts * latent[:, None], trans="T")
        return np.asarray(whitened.T @ whitened)

    def propose(self, found: Hyperparameters, suspects: np.ndarray) -> None:
        """One factor for all the inputs, one for each, and those of the suspects with one more."""
        gram, counts = self._gram(found), self.counts
        size, every = len(self.rows.y) + len(self.column), counts > 0
        if gram[-1, -1] == 0:
            return
        pooling = np.column_stack([np.append(every, 0), np.arange(len(gram)) == len(counts)])
        common = _likeliest(
            pooling.T @ gram @ pooling, counts.sum(keepdims=True), size, np.ones(1, bool)
        )[0]
        self.weigh(np.where(every, common, 1))
        factors, scores = _likeliest(gram, counts, size, every)
        self.weigh(factors)
        faults = abs(1 - np.minimum(abs(factors), 1 / abs(factors)) * np.sign(factors)) * (
            scores + 2
        )
        more = np.arange(len(counts)) == np.argmax(faults * ~suspects)
        for free in suspects, suspects | more:
            self.weigh(_likeliest(gram, counts, size, free)[0])

    def run(self) -> _Verdict:
        """Wrong derivatives bend the lengths too, so the values alone also propose."""
        self.weigh(np.ones(len(self.counts)))
        self.propose(learn(self.covariance, replace(self.rows, slopes=None)), self.counts < 0)
        assert self.rows.slopes is not None
        squares = np.bincount(self.column, self.rows.slopes.value**2, len(self.counts))
        sizes = np.sqrt(squares / np.maximum(self.counts, 1))
        self.weigh(1 / np.where(sizes > 10, sizes, 1))  # of standardised values
        best = min(self.tried, key=lambda verdict: verdict.cost)
        for _ in range(ROUNDS):
            self.propose(best.found, best.factors != 1)
            if (latest := min(self.tried, key=lambda verdict: verdict.cost)) is best:
                break
            best = latest
        return best


def check_gradients(data: Data, most_tested: int, alike: bool, job: Job) -> tuple[Data, Array]:
    """The data without the wrong derivatives and with the others' weights, and (Y, X) the factor
    by which each is off. Outputs that are `alike`, or past the tested ones, follow the first."""
    assert data.gradients is not None
    _, n_outputs, n_inputs = data.gradients.values.shape
    every = np.arange(len(data.x))
    samples = [
        data.columns(slice(k, k + 1)).sample(every, 4 * OBSERVATIONS, job.seed, job.shards)
        for k in range(min(n_outputs, most_tested))
    ]

    def examine(rows: Rows) -> tuple[Array, float]:
        if rows.slopes is None:
            return np.ones(n_inputs), WEIGHT
        _, factors, found = (check := _Check(rows, n_inputs)).run()
        ratio = (found.noise(check.rows) + MISFIT) / (
            found.slope_noise(check.rows) + MISFIT / WEIGHT**2
        )
        return 1 / factors, min(ratio**0.5, MOST_WEIGHT)

    results = job.ranks.first(parallel_map(examine, samples, job.n_threads))
    off, weights = map(np.array, zip(*results, strict=True))
    common = off[(off != 1).argmax(axis=0), np.arange(n_inputs)]
    off = np.vstack([off[: len(off) * (not alike)], np.tile(common, (n_outputs, 1))])[:n_outputs]
    weights = np.append(weights, np.full(n_outputs - len(weights), np.median(weights)))
    values = np.where(off == 1, data.gradients.values, np.nan)
    return replace(data, gradients=replace(data.gradients, values=values, weights=weights)), off
