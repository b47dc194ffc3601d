"""What the studies' results share: one table, as text, as rows, or as JSON's values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MOST_SHOWN = 50


class Table(NamedTuple):
    corner: str
    labels: Sequence[str]
    columns: dict[str, Any]

    def text(self, *footer: str) -> str:
        """Aligned, with the first rows."""
        labels, more = self.labels[:MOST_SHOWN], len(self.labels) - MOST_SHOWN
        rows = [[self.corner, *self.columns]]
        for label, row in zip(labels, self.rows(MOST_SHOWN), strict=True):
            rows.append([label, *(f"{v:.5g}" if type(v) in (int, float) else str(v) for v in row)])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            row[0].ljust(first)
            + "".join(cell.rjust(max(15, w + 2)) for cell, w in zip(row[1:], widths, strict=True))
            for row in rows
        ]
        return "\n".join(lines + [f"and {more:,} more"] * (more > 0) + list(footer))

    def rows(self, most: int | None = None) -> list[tuple[Any, ...]]:
        columns = (np.ravel(column)[:most].tolist() for column in self.columns.values())
        return list(zip(*columns, strict=True))


def plain(value: Any) -> Any:
    """As JSON's values, with None for a number that is not finite."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value


class Result(ABC):
    """`notes` has the study's warnings. `failing` is the share of the inputs' probability where
    the simulator fails."""

    notes: list[str]
    failing: float
    _facts: tuple[str, ...] = ()  # the attributes that go beside the table

    @abstractmethod
    def table(self) -> Table:
        """Its `labels`, and its `columns` by name."""

    @abstractmethod
    def _summary(self) -> str:
        """What is printed under the table."""

    def scalar_facts(self) -> dict[str, Any]:
        """The facts that are one number or word, with the ends of an interval apart."""
        facts: dict[str, Any] = {}
        for name in (*self._facts, "failing"):
            if isinstance(value := getattr(self, name), tuple):
                facts |= {f"{name} from": value[0], f"{name} to": value[1]}
            elif np.isscalar(value):
                facts[name] = plain(value)
        return facts

    def to_dict(self) -> dict[str, Any]:
        """The table as a list of `rows`, and the other facts, ready for `json.dump`."""
        table = self.table()
        rows = [
            {table.corner: label} | dict(zip(table.columns, row, strict=True))
            for label, row in zip(table.labels, table.rows(), strict=True)
        ]
        facts = {name: getattr(self, name) for name in (*self._facts, "failing", "notes")}
        return dict(plain({"rows": rows} | facts))

    def __repr__(self) -> str:
        return self.table().text(*self._summary().splitlines(), *self.notes)
