"""The usable runs in the user's units, with their row numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._core.runs import Runs
from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.data import take


@dataclass(frozen=True)
class Table:
    x: Array
    y: Array
    noise_std: Array | None  # (n, Y)
    numbers: Indices  # counted through the ranks in order, and on through the updates

    @classmethod
    def of(cls, runs: Runs, first: int = 0) -> Table:
        """Views of the caller's arrays, unless rows were skipped."""
        y, first = runs.used(runs.y), first + runs.ranks.own_part(len(runs.x)).start
        std = (
            None if runs.noise_std is None else np.broadcast_to(runs.used(runs.noise_std), y.shape)
        )
        numbers = np.arange(len(y)) if runs.rows is None else runs.rows
        return cls(runs.used(runs.x), y, std, first + numbers)

    def __getitem__(self, rows: Indices) -> Table:
        """A float64 copy."""
        std = None if self.noise_std is None else take(self.noise_std, rows)
        return Table(take(self.x, rows), take(self.y, rows), std, self.numbers[rows])

    def joined(self, ranks: Ranks) -> Table:
        """The rows of all ranks."""
        std = None if self.noise_std is None else ranks.stack(self.noise_std)
        return Table(ranks.stack(self.x), ranks.stack(self.y), std, ranks.stack(self.numbers))

    def followed_by(self, later: Table) -> Table:
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        parts: list[Any] = [None if a is None else np.concatenate([a, b]) for a, b in pairs]
        return Table(*parts)

    def state(self) -> State:
        return vars(self).copy()

    @classmethod
    def from_state(cls, state: State, widths: tuple[int, int]) -> Table:
        numbers, std = np.asarray(state["numbers"], np.int64).ravel(), state["noise_std"]
        x, y = (
            check.shaped(state[key], key, (len(numbers), n))
            for key, n in zip("xy", widths, strict=True)
        )
        return cls(x, y, None if std is None else check.shaped(std, "noise_std", y.shape), numbers)
