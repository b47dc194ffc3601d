"""Which runs are held out together."""

import numpy as np

from tagi_cy._utils.types import Array, Indices

Folds = list[Indices]


def number_groups(keys: np.ndarray) -> Indices:
    """Equal keys get equal numbers, from 0 by first appearance."""
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[group]


def row_keys(x: Array, seed: int = 0) -> Array:
    """A random projection, which tells rows apart."""
    return np.asarray(np.einsum("ij,j->i", x, np.random.default_rng(seed).normal(size=x.shape[1])))


def group_equal_rows(x: Array) -> Indices:
    return number_groups(row_keys(x))


def first_of_each(x: Array) -> Indices:
    """The rows that repeat no earlier one, in order."""
    return np.sort(np.unique(row_keys(x), return_index=True)[1])


def deal_folds(group: Indices, n_folds: int, rng: np.random.Generator) -> Folds:
    """Up to n_folds random sets of rows. A group's rows share a fold, or each would give away the
    others' outputs. That is waived if there is only one group."""
    if len(group) == 0:
        return [np.arange(0)]
    if group.max() == 0:
        group = np.arange(len(group))
    n_groups = int(group.max()) + 1
    fold = rng.permutation(n_groups)[group] % n_folds
    return [np.flatnonzero(fold == k) for k in range(min(n_folds, n_groups))]


def all_but(fold: Indices, n: int) -> Indices:
    return np.delete(np.arange(n), fold)


def fold_numbers(folds: Folds) -> Indices:
    """The fold of each held-out row. Whatever is chosen from held-out errors is chosen for each
    fold from the others', so a lone fold counts as two halves."""
    if len(folds) == 1:
        return np.arange(len(folds[0])) % 2
    return np.repeat(np.arange(len(folds)), [len(fold) for fold in folds])
