"""From the user's inputs to standardised ones."""

import functools
from dataclasses import dataclass

import numpy as np

from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.data import sample_rows
from tagi_cy.surrogate.scaling import Scaling, spans_decades
from tagi_cy.surrogate.settings import Settings


@dataclass(frozen=True)
class Encoder:
    """A column with a positive `floor` is its logarithm, which goes on straight below the floor."""

    scaling: Scaling
    floor: Array  # (X,)

    @classmethod
    def choose(cls, x: Array, settings: Settings, ranks: Ranks) -> Encoder:
        """The logarithm is for a positive column that spans decades, and that is a thousand times
        likelier to be spread evenly in it than without."""
        scaling, floor = (
            Scaling.choose(x, settings.x_scaling, "x_scaling", ranks),
            np.zeros(x.shape[1]),
        )
        if settings.warp is False or settings.x_scaling is not None:
            return cls(scaling, floor)
        sample = ranks.stack(x[sample_rows(len(x), 1000, ranks)]).astype(float)
        for k in np.flatnonzero(spans_decades(sample)):
            least = min(ranks.gather(float(x[:, k].min(initial=np.inf))))
            logs = np.log(sample[:, k]) if least > 0 else None
            if logs is not None:
                gain = np.log(np.ptp(sample[:, k]) / np.ptp(logs)) - logs.mean()
                floor[k] = least / 100 * (len(logs) * gain > np.log(1000))
        logged = np.flatnonzero(floor)
        if len(logged):
            own = Scaling.of(np.log(x[:, logged], dtype=float), ranks)
            scaling = scaling.with_columns(logged, own)
        return cls(scaling, floor)

    @functools.cached_property
    def logged(self) -> Indices:
        return np.flatnonzero(self.floor)

    def __call__(self, x: Array) -> Array:
        if len(self.logged):
            x = np.array(x, float)
            above = np.maximum(x[:, self.logged], self.floor[self.logged])
            x[:, self.logged] = np.log(above) + (x[:, self.logged] - above) / above
        return self.scaling.standardise(x)

    def slopes(self, x: Array) -> Array:
        """(n, 1, X), or what broadcasts to it."""
        if len(self.logged) == 0:
            return self.scaling.inverse
        return np.asarray(
            self.scaling.inverse / np.where(self.floor > 0, np.maximum(x, self.floor), 1)[:, None]
        )

    def description(self) -> State:
        """For the exported C."""
        scaling = self.scaling
        return {"x_centre": scaling.centre, "x_inverse": scaling.inverse, "x_floor": self.floor}

    def state(self) -> State:
        return self.scaling.state() | {"floor": self.floor}

    @classmethod
    def from_state(cls, state: State) -> Encoder:
        scaling = Scaling.from_state(state)
        return cls(scaling, check.shaped(state["floor"], "floor", scaling.centre.shape))
