"""The box that the runs span, and how the variance grows beyond it.

Held-out runs calibrate the variance among the runs, and say nothing of points far from them. There
the members can agree on a wrong trend, the more so the better they fit. But even the continuation
of an analytic function keeps only a share of its correct digits, and that share falls
exponentially with the distance (by Hadamard's three-circles theorem). So does ours: with α that
share, and M the variance of knowing nothing, a variance v becomes v^α (v + M)^(1 − α).
"""

import functools
from dataclasses import dataclass

import numpy as np

from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.data import TINY
from tagi_cy.surrogate.encoder import Encoder

# The distance, in ranges of the runs, that leaves 1/e of the digits. On numerical simulators a
# longer one covers too little in the worst designs, and a shorter one only widens the intervals.
DECAY = 1.5
ROUNDING = 1e-6  # of a constant that has passed through float32, or been printed


@dataclass(frozen=True)
class Extent:
    """Its coordinates are the encoded inputs. One that no run varied has no encoding, so it stays
    in the user's units, where its range is its rounding: the runs say nothing of other values."""

    low: Array  # (X,), as is the next
    high: Array
    constants: Indices

    @classmethod
    def of(cls, rows: Array, encoder: Encoder, ranks: Ranks) -> Extent:
        """n runs stop short of each end of their domain by about 1/(n − 1) of their range.
        Held-out runs lie that far out too, so the calibration already speaks for it."""
        low, high = ranks.ends(rows[:, : len(encoder.floor)])
        margin = (high - low) / max(int(ranks.total(len(rows))) - 1, 1)
        constants = np.setdiff1d(np.flatnonzero(encoder.scaling.scale == 0), encoder.labelled)
        low[constants] = high[constants] = values = encoder.scaling.centre[constants]
        margin[constants] = ROUNDING * abs(values) + 1e-100
        return cls(low - margin, high + margin, constants)

    def _points(self, x: Array, rows: Array) -> Array:
        points = rows[:, : len(self.low)].copy()
        points[:, self.constants] = x[:, self.constants]
        return points

    def including(self, x: Array, rows: Array) -> Extent:
        points = np.vstack([self._points(x, rows), self.low, self.high])
        return Extent(points.min(axis=0), points.max(axis=0), self.constants)

    @functools.cached_property
    def _rates(self) -> Array:
        widths = DECAY * (self.high - self.low)
        return np.divide(1, widths, out=np.zeros(len(widths)), where=widths > 0)

    def lost(self, x: Array, rows: Array) -> Array:
        """(n, 1): the share of the digits that is lost, 1 − α, at inputs with these encodings."""
        beyond = self._points(x, rows)
        beyond -= beyond.clip(self.low, self.high)
        beyond *= self._rates
        return np.asarray(-np.expm1(-np.sqrt(np.einsum("ij,ij->i", beyond, beyond)))[:, None])

    def description(self) -> State:
        """For the exported C."""
        constant = np.isin(np.arange(len(self.low)), self.constants)
        table = np.column_stack([self.low, self.high, self._rates, constant])
        return {"extent": table, "least_var": TINY}

    def state(self) -> State:
        return {"low": self.low, "high": self.high, "constants": self.constants}

    @classmethod
    def from_state(cls, state: State, n_inputs: int) -> Extent:
        low, high = (check.shaped(state[key], key, (n_inputs,)) for key in ("low", "high"))
        return cls(low, high, np.arange(n_inputs)[state["constants"]].reshape(-1))


def widening(lost: Array, mean: Array, var: Array) -> Array:
    """The factor on a latent variance. To know nothing is to be unsure of the runs' spread, which
    is one, and of the whole predicted distance from their mean."""
    return np.asarray((1 + (1 + mean**2) / (var + TINY)) ** lost)
