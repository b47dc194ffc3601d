"""Marginals and a Gaussian copula that follow a table of samples."""

from typing import Any

import numpy as np
lazy from scipy import stats
lazy from scipy.special import ndtri

from tagi_cy._core.categories import codes_of, encode, find_categories
from tagi_cy._core.constraints import find_equations
from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.ranks import ALONE
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Names
from tagi_cy.studies._categorical import Categorical
from tagi_cy.studies._empirical import Empirical


def require_matrices(width: int, count: int) -> None:
    """That many at once, each with an entry for every pair of inputs."""
    require_memory(8.0 * count * width**2, f"The covariance of {width:,} inputs", "Use fewer.")


def _scores(column: Array) -> Array:
    """Each sample's expected normal score, given the levels between which its value lies."""
    _, places, counts = np.unique(column, return_inverse=True, return_counts=True)
    densities = np.exp(-(ndtri(np.append(0, np.cumsum(counts)) / len(column)) ** 2) / 2)
    return np.asarray((-np.diff(densities) / (2 * np.pi) ** 0.5 * len(column) / counts)[places])


def _correlation(scores: Array) -> Array:
    """A column of few values shows only part of its latent score's variance, and to first order
    its covariances shrink by that share. The nearest valid matrix is returned."""
    cov = scores.T @ scores / len(scores)
    shown = np.diag(cov) + 1e-300
    plain = cov / np.sqrt(shown) / np.sqrt(shown)[:, None]
    matrix = np.where(abs(plain) > 1 - 1e-12, plain, cov / shown / shown[:, None]).clip(-1, 1)
    np.fill_diagonal(matrix, 1)
    values, vectors = np.linalg.eigh(matrix)
    matrix = vectors * values.clip(0) @ vectors.T
    return np.asarray(matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix))))


def fit_joint(table: Any) -> tuple[Names, list[Any], Array, Array | None]:
    """The names, the marginals, the copula's correlation, and the equations that all rows meet."""
    names = check.column_names(table)
    categories, integers = find_categories(table, names, ALONE)
    x = check.as_rows(encode(table, categories, None, names), "table", None)
    integers = tuple(range(x.shape[1])) if x.dtype.kind in "iu" else integers
    x = x.astype(float)
    if len(x) < 2:
        raise ValueError(f"table must have at least two rows, not {len(x)}.")
    check.require_finite(x, "table", names)
    require_matrices(x.shape[1], 8)
    scores = np.column_stack([_scores(column) for column in x.T])
    marginals: list[Any] = [
        Empirical(column.astype(np.int64) if k in integers else column) if np.ptp(column) else a
        for k, (column, a) in enumerate(zip(x.T, x[0].tolist(), strict=True))
    ]
    numeric = np.delete(scores, list(categories), axis=1)
    for k, labels in categories.items():
        # Labels have no order, so they take the one in which the numbers differ most among them.
        member = x[:, k, None] == codes_of(labels)
        shares, order = member.mean(axis=0), np.arange(len(labels))
        if numeric.size:
            means = member.T @ numeric / member.sum(axis=0)[:, None]
            order = np.argsort(means @ np.linalg.svd(means * np.sqrt(shares)[:, None])[2][0])
        marginals[k] = Categorical([labels[j] for j in order], shares[order])
        scores[:, k] = _scores(np.argsort(order)[member.argmax(axis=1)])
    equations = find_equations(x, categories)
    rows = np.empty((0, 0)) if equations is None else equations[:, :-1] * x.std(axis=0)
    for row in rows:
        # The equation gives one input its distribution, which must then not count a second time.
        k = int(np.argmax(abs(row) * np.where(np.isin(range(len(row)), integers), 1e-6, 1)))
        rows -= np.outer(rows[:, k] / row[k], row)
        low, high, scores[:, k] = x[:, k].min(), x[:, k].max(), 0
        whole = k in integers
        marginals[k] = stats.randint(low, high + 1) if whole else stats.uniform(low, high - low)
    return names, marginals, _correlation(scores), equations
