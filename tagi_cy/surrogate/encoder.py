"""From the user's inputs to standardised ones."""

import functools
from dataclasses import dataclass

import numpy as np

from tagi_cy._core.categories import Categories, codes_of
from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.data import sample_rows
from tagi_cy.surrogate.scaling import Scaling, spans_decades
from tagi_cy.surrogate.settings import Settings


@dataclass(frozen=True)
class Encoder:
    """A column with a positive `floor` is its logarithm, which goes on straight below the floor.

    A categorical column is zero, and indicators of its categories follow the last input. From
    those a network's first layer, or a process's directions, learn which categories are alike.
    """

    scaling: Scaling
    floor: Array  # (X,)
    indicators: Array  # rows of an input, the code that it is compared with, and their mean

    @classmethod
    def choose(cls, x: Array, categories: Categories, settings: Settings, ranks: Ranks) -> Encoder:
        """The logarithm is for a positive column that spans decades, and that is a thousand times
        likelier to be spread evenly in it than without."""
        scaling, floor = (
            Scaling.choose(x, settings.x_scaling, "x_scaling", ranks),
            np.zeros(x.shape[1]),
        )
        labelled, zeros = np.array(list(categories), np.int64), np.zeros(len(categories))
        scaling = scaling.with_columns(labelled, Scaling(zeros, zeros))
        rows = [
            (k, code, 1 / len(labels))
            for k, labels in categories.items()
            for code in codes_of(labels)[len(labels) == 2 :]  # one tells two apart
        ]
        indicators = np.reshape(rows, (-1, 3))
        if settings.warp is False or settings.x_scaling is not None:
            return cls(scaling, floor, indicators)
        sample = ranks.stack(x[sample_rows(len(x), 1000, ranks)]).astype(float)
        for k in np.setdiff1d(np.flatnonzero(spans_decades(sample)), labelled):
            least = min(ranks.gather(float(x[:, k].min(initial=np.inf))))
            logs = np.log(sample[:, k]) if least > 0 else None
            if logs is not None:
                gain = np.log(np.ptp(sample[:, k]) / np.ptp(logs)) - logs.mean()
                floor[k] = least / 100 * (len(logs) * gain > np.log(1000))
        logged = np.flatnonzero(floor)
        if len(logged):
            own = Scaling.of(np.log(x[:, logged], dtype=float), ranks)
            scaling = scaling.with_columns(logged, own)
        return cls(scaling, floor, indicators)

    @functools.cached_property
    def logged(self) -> Indices:
        return np.flatnonzero(self.floor)

    @functools.cached_property
    def labelled(self) -> Indices:
        """Each indicator's input."""
        return self.indicators[:, 0].astype(np.int64)

    @property
    def width(self) -> int:
        return len(self.floor) + len(self.indicators)

    @property
    def used(self) -> Indices:
        return np.delete(np.arange(self.width), self.labelled)

    @property
    def middle(self) -> Array:
        """A point among the runs."""
        middle = self.scaling.centre.copy()
        middle[self.logged] = np.exp(middle[self.logged])
        return middle

    def __call__(self, x: Array) -> Array:
        if len(self.logged):
            x = np.array(x, float)
            above = np.maximum(x[:, self.logged], self.floor[self.logged])
            x[:, self.logged] = np.log(above) + (x[:, self.logged] - above) / above
        rows = self.scaling.standardise(x)
        if len(self.indicators) == 0:
            return rows
        _, codes, means = self.indicators.T
        return np.ascontiguousarray(np.hstack([rows, 2 * ((x[:, self.labelled] == codes) - means)]))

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
        fields = {"x_centre": scaling.centre, "x_inverse": scaling.inverse, "x_floor": self.floor}
        return fields | {"n_indicators": len(self.indicators), "indicators": self.indicators}

    def state(self) -> State:
        return self.scaling.state() | {"floor": self.floor, "indicators": self.indicators}

    @classmethod
    def from_state(cls, state: State) -> Encoder:
        scaling = Scaling.from_state(state)
        indicators = check.shaped(state["indicators"], "indicators", (len(state["indicators"]), 3))
        return cls(scaling, check.shaped(state["floor"], "floor", scaling.centre.shape), indicators)
