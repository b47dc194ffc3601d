"""Where the simulator was tried, and whether it gave a result there."""

from dataclasses import dataclass

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, State

MOST_ROWS = 2048  # that are kept of the runs that failed, and of those that did not


@dataclass(frozen=True, eq=False)
class Attempts:
    """The inputs of a model's runs, which it keeps once one of them has failed.

    Attributes
    ----------
    x : ndarray
        (m, X).
    failed : ndarray
        (m,) booleans.
    weight : ndarray
        (m,): how many runs each row stands for, since a long table is thinned.
    """

    x: Array
    failed: np.ndarray
    weight: Array

    @classmethod
    def of(cls, x: Array, rows: np.ndarray, failed: bool) -> Attempts:
        kept = np.asarray(x[rows[:: 1 + len(rows) // MOST_ROWS]], float)
        weight = len(rows) / max(len(kept), 1)
        return cls(kept, np.full(len(kept), failed), np.full(len(kept), weight))

    @classmethod
    def joined(cls, parts: list[Attempts]) -> Attempts:
        """A run that is passed again counts once."""
        x, failed, weight = (
            np.concatenate([getattr(part, name) for part in parts]) for name in cls.__annotations__
        )
        distinct, kept = np.unique(np.column_stack([x, failed]), True, axis=0)[1], []
        for rows in distinct[failed[distinct]], distinct[~failed[distinct]]:
            kept.append(some := rows[:: 1 + (len(rows) - 1) // MOST_ROWS or 1])
            weight[some] *= weight[rows].sum() / max(weight[some].sum(), 1)
        rows = np.concatenate(kept)
        return cls(x[rows], failed[rows], weight[rows])

    def state(self) -> State:
        return vars(self) | {"failed": self.failed.astype(np.int64)}

    @classmethod
    def from_state(cls, state: State, n_inputs: int) -> Attempts:
        n = len(state["weight"])
        x, failed, weight = (
            check.shaped(state[name], name, shape)
            for name, shape in zip(cls.__annotations__, [(n, n_inputs), (n,), (n,)], strict=True)
        )
        return cls(x, failed > 0, weight)
