"""The box that the runs span, and how the variance grows beyond it.

Held-out runs calibrate the variance among the runs, and say nothing of points far from them. There
the members can agree on a wrong trend, the more so the better they fit. But even the continuation
of an analytic function keeps only a share of its correct digits, and that share falls
exponentially with the distance (by Hadamard's three-circles theorem). So does ours: with α that
share, and M the variance of knowing nothing, a variance v becomes v^α (v + M)^(1 − α).
"""

from dataclasses import dataclass

import numpy as np

from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, State
from tagi_cy.surrogate.data import TINY

# The distance, in ranges of the runs, that leaves 1/e of the digits. On numerical simulators a
# longer one covers too little in the worst designs, and a shorter one only widens the intervals.
DECAY = 1.5


@dataclass(frozen=True)
class Extent:
    low: Array  # (X,), of the encoded inputs, as is the next
    high: Array

    @classmethod
    def of(cls, x: Array, ranks: Ranks) -> Extent:
        """n runs stop short of each end of their domain by about 1/(n − 1) of their range.
        Held-out runs lie that far out too, so the calibration already speaks for it."""
        ends = np.array(ranks.gather([x.min(0, initial=np.inf), x.max(0, initial=-np.inf)]))
        low, high = ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)
        margin = (high - low) / max(ranks.total(len(x)) - 1, 1)
        return cls(low - margin, high + margin)

    def including(self, rows: Array) -> Extent:
        x = rows[:, : len(self.low)]
        return Extent(np.minimum(self.low, x.min(axis=0)), np.maximum(self.high, x.max(axis=0)))

    @property
    def _rates(self) -> Array:
        widths = DECAY * (self.high - self.low)
        return np.divide(1, widths, out=np.zeros(len(widths)), where=widths > 0)

    def lost(self, rows: Array) -> Array:
        """(n, 1): the share of the digits that is lost, 1 − α."""
        x = rows[:, : len(self.low)]
        beyond = (x - x.clip(self.low, self.high)) * self._rates
        return np.asarray(-np.expm1(-np.sqrt(np.einsum("ij,ij->i", beyond, beyond)))[:, None])

    def widening(self, rows: Array, mean: Array, var: Array) -> Array:
        """The factor on the latent variance. To know nothing is to be unsure of the runs' spread,
        which is one, and of the whole predicted distance from their mean."""
        if not (lost := self.lost(rows)).any():
            return np.ones((1, 1))
        return np.asarray((1 + (1 + mean**2) / (var + TINY)) ** lost)

    def description(self) -> State:
        """For the exported C."""
        return {"extent": np.column_stack([self.low, self.high, self._rates]), "least_var": TINY}

    def state(self) -> State:
        return vars(self).copy()

    @classmethod
    def from_state(cls, state: State, n_inputs: int) -> Extent:
        return cls(*(check.shaped(state[key], key, (n_inputs,)) for key in ("low", "high")))
