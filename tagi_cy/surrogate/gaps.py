"""Uncertainty about what a design cannot show: functions that vanish at every one of its runs.

There are two sorts. One is a bulge in each gap between an input's levels. The other is the product
of two inputs that were never varied together, as in a one-at-a-time study. Each has a Gaussian
coefficient, which no run can narrow, so predictions at the levels themselves stay as sharp.
"""

from dataclasses import dataclass

import numpy as np

from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.data import Data, sample_rows
from tagi_cy.surrogate.design import Design

# Holding out a level doubles a gap, and even a rough function's variance grows with that.
HALVED = 0.5
# Where no run can tell, these multiples of the output's variance are shared out.
TWO_LEVELS, INTERACTIONS = 2.0, 0.5
MOST_PAIRS = 1000


def _bulge(x: Array, levels: Array) -> Array:
    """Parabolas of alternating sign, whose slopes meet at the levels. One in a usual gap peaks at
    1. Beyond the ends they go on straight."""
    gaps, inside = np.diff(levels), x.clip(levels[0], levels[-1])
    k = (np.searchsorted(levels, inside) - 1).clip(0)
    height = (inside - levels[k]) * (levels[k + 1] - inside) / gaps[k] - abs(x - inside)
    return np.asarray((1 - 2 * (k % 2)) * height * (4 * gaps.sum() / (gaps @ gaps)))


def _pair_variances(design: Design, data: Data, ranks: Ranks) -> tuple[Indices, Array]:
    """Strong inputs interact most, so each pair's share goes by the product of their effects."""
    if len(design.apart) == 0:
        return design.apart, np.zeros((0, data.y.shape[1]))
    rows = data[sample_rows(len(data.x), 4096, ranks)].joined(ranks)
    moves = rows.x - design.usual
    moved = (moves != 0) / np.maximum(np.sum(moves != 0, axis=0), 1)
    effects = moved.T @ (rows.y - np.median(rows.y, axis=0)) ** 2
    shares = effects[design.apart].prod(axis=1)
    kept = np.sort(np.argsort(-shares.max(axis=1), kind="stable")[:MOST_PAIRS])
    every_pair = (effects.sum(axis=0) ** 2 - np.sum(effects**2, axis=0)) / 2
    variances = INTERACTIONS * effects.sum(axis=0) * shares[kept] / (every_pair + 1e-300)
    widths = np.sum(moved * moves**2, axis=0)[design.apart[kept]].prod(axis=1)
    return design.apart[kept], variances / (widths[:, None] + 1e-300)


@dataclass(frozen=True)
class Gaps:
    columns: Indices
    levels: list[Array]  # of each of those
    pairs: Indices  # (pairs, 2)
    usual: Array  # (X,): what the pairs' inputs are measured from
    variances: Array  # (columns + pairs, Y)

    @classmethod
    def of(cls, design: Design, excess: dict[int, Array], data: Data, ranks: Ranks) -> Gaps | None:
        """`excess` has, by factor, how far holding out its levels raised the mean squared error.
        Factors that the budget left out are taken to be like the others."""
        columns, levels, variances = [], [], []
        untested = sum(len(factor.tested()) == 0 for factor in design.factors)
        for k, factor in enumerate(design.factors):
            if len(factor.tested()) == 0:
                var = np.full(data.y.shape[1], TWO_LEVELS / untested)
            else:
                var = excess[k] if k in excess else np.mean(list(excess.values()), axis=0)
                var = var * (HALVED if len(factor.columns) == 1 else 1)
            columns += factor.columns
            levels += factor.levels
            variances += [var / len(factor.columns)] * len(factor.columns)
        pairs, pair_variances = _pair_variances(design, data, ranks)
        if not columns and len(pairs) == 0:
            return None
        table = np.vstack([*variances, pair_variances])
        return cls(np.array(columns, np.int64), levels, pairs, design.usual, table)

    def __call__(self, x: Array) -> Array:
        """(n, columns + pairs): the functions."""
        bulges = [_bulge(x[:, k], own) for k, own in zip(self.columns, self.levels, strict=True)]
        first, second = (x[:, side] - self.usual[side] for side in self.pairs.T)
        return np.column_stack([*bulges, first * second])

    def description(self) -> State:
        """For the exported C."""
        bulges = [[k, len(own), *own] for k, own in zip(self.columns, self.levels, strict=True)]
        return {
            "n_bulges": len(bulges),
            "n_products": len(self.pairs),
            "bulges": np.concatenate([[], *bulges]),
            "products": np.hstack([self.pairs, self.usual[self.pairs]]),
            "gap_variances": self.variances,
        }

    def state(self) -> State:
        return vars(self).copy()

    @classmethod
    def from_state(cls, state: State) -> Gaps:
        inputs = np.arange(len(state["usual"]))
        checked: State = {key: inputs[state[key]] for key in ("columns", "pairs")}
        gaps = cls(**state | checked)
        for levels in gaps.levels:
            check.whole_number(len(levels), "the number of levels", least=2)
        return gaps
