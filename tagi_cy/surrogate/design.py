"""The structure in a design, which decides what must be held out together.

A run on a grid has neighbours at each of its own levels, so predicting it says nothing about the
gaps between them. Whole levels must be held out for that.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.data import sample_rows
from tagi_cy.surrogate.folds import (
    Folds,
    deal_folds,
    first_of_each,
    group_equal_rows,
    number_groups,
    row_keys,
)

MOST_LEVELS = 32  # beyond which an input is as good as continuous


class Factor(NamedTuple):
    """Inputs of few levels that change together. If there are several, each level is a case."""

    columns: list[int]
    levels: list[Array]  # of each column, in order
    whole: bool = False  # whether they are consecutive integers, with no points between

    def tested(self) -> Array:
        """The first column's levels that can be held out. Without its lowest or highest level, a
        lone input would have to be extrapolated."""
        first = self.levels[0][: 0 if self.whole else None]
        return first if len(self.columns) > 1 and len(first) > 2 else first[1:-1]


@dataclass(frozen=True)
class Design:
    factors: list[Factor]  # those of fewest levels first
    case_columns: list[int]  # which tell apart many cases, each swept along the other inputs
    usual: Array  # (X,): each input's commonest value
    apart: Indices  # (pairs, 2): inputs that never leave that value together
    coarse: bool  # whether it is a full grid of at most three levels an input
    n_points: int  # the distinct rows, among those that were looked at

    @classmethod
    def of(cls, x: Array, counts_if_whole: dict[int, int], ranks: Ranks) -> Design:
        """`counts_if_whole` has, for each integer input, the integers within its range."""
        x = ranks.stack(x[sample_rows(len(x), max(2048, 2**19 // x.shape[1]), ranks)])
        x = x[first_of_each(x)]
        factors: dict[bytes, Factor] = {}
        repeated, usual, shared = [], np.empty(x.shape[1]), []
        sizes = []
        for k, column in enumerate(x.T):
            levels, counts = np.unique(column, return_counts=True)
            usual[k] = levels[counts.argmax()]
            sizes.append(len(levels))
            if len(levels) > 1 and counts.max() > 1:
                shared.append(k)
            if len(levels) > 1 and np.median(counts) >= 2:
                if len(levels) > MOST_LEVELS:
                    repeated.append(k)
                    continue
                factor = factors.setdefault(number_groups(column).tobytes(), Factor([], []))
                factor.columns.append(k)
                factor.levels.append(levels)
        swept = len(repeated) > 1 and len(x) >= 3 * (group_equal_rows(x[:, repeated]).max() + 1)
        moved = 1.0 * (x[:, shared] != usual[shared])
        apart = np.array(shared, np.int64)[np.argwhere(np.triu(moved.T @ moved == 0, 1))]
        ordered = [
            factor._replace(whole=all(counts_if_whole.get(k) == sizes[k] for k in factor.columns))
            for factor in sorted(factors.values(), key=lambda factor: len(factor.levels[0]))
        ]
        coarse = max(sizes) <= 3 and len(x) == math.prod(sizes) > 1
        return cls(ordered, repeated if swept else [], usual, apart, coarse, len(x))

    def folds(self, x: Array, n_folds: int, seed: int, ranks: Ranks) -> Folds:
        """Copies of a run, and the runs of a case, share a fold. So do runs that differ only in
        their categories, if that leaves enough to deal. A lone fold is a tenth of the rows, or
        about 20,000; it goes by their values, so that all ranks deal alike."""
        if self.n_points >= 2 * max(n_folds, 10):
            x = x[:, : len(self.usual)]
        x, rng = x[:, self.case_columns] if self.case_columns else x, np.random.default_rng(seed)
        if n_folds > 1:
            return deal_folds(group_equal_rows(x), n_folds, rng)
        keys = np.sin(1e4 * row_keys(x, seed))
        sample = ranks.stack(keys[sample_rows(len(keys), 100_000, ranks)])
        last = np.quantile(sample, min(0.1, 20_000 / int(ranks.total(len(x)))), method="lower")
        if np.mean(sample <= last) > 0.5:
            return [np.arange(len(x))[::10]]
        return [np.flatnonzero(keys <= last)]

    def level_folds(self, x: Array, budget: int) -> list[tuple[int, Indices]]:
        """Up to that many folds, each with its factor. No fold has two neighbouring levels, or
        over a quarter of many."""
        testable = [k for k, factor in enumerate(self.factors) if len(factor.tested())]
        folds = []
        for k in testable[:budget]:
            levels, share = self.factors[k].tested(), max(budget // len(testable), 1)
            stride = min(len(levels), int(np.clip(share, 4, 8)))
            for first in np.argsort(abs(np.arange(stride) - (stride - 1) / 2), kind="stable")[
                :share
            ]:
                held = np.isin(x[:, self.factors[k].columns[0]], levels[first::stride])
                folds.append((k, np.flatnonzero(held)))
        return folds
