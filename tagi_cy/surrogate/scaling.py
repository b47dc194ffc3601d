"""Between the user's units and standardised ones."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tagi_cy._runtime.limits import empty_table
from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State

# Training data are rounded to this grid, far below any fit's error. Fitting amplifies the last
# bits, and this way a change of units, which alters only those, gives the very same model.
GRID = 2.0**-23


def rounded(table: Array) -> Array:
    return np.asarray(np.rint(table / GRID) * GRID)


def for_training(convert: Callable[[Array], Array], table: Array, width: int = 0) -> Array:
    result = empty_table(len(table), width or table.shape[1])
    for rows in check.slabs(*result.shape):
        result[rows] = rounded(convert(table[rows]))
    return result


def spans_decades(sample: Array) -> np.ndarray:
    """The decades that each column's central 80% span, or zero below a factor of 30."""
    low, high = np.quantile(sample, [0.1, 0.9], axis=0, method="nearest")
    spans = (low > 0) & (high / 30 >= low)
    return np.asarray(np.log10(np.where(spans, high, 1)) - np.log10(np.where(spans, low, 1)))


@dataclass(frozen=True)
class Scaling:
    """A column with a scale of zero is constant: it standardises to zero."""

    centre: Array
    scale: Array

    @classmethod
    def of(cls, table: Array, ranks: Ranks) -> Scaling:
        low, high = ranks.ends(table)
        # A range of numbers that have nearly underflowed would have no inverse.
        varies = high - low > 4 * np.finfo(float).eps * np.maximum(abs(low), abs(high)) + 1e-290
        # Moments of the data on the unit range neither overflow nor cancel.
        unit = cls(low, np.where(varies, high - low, 0))
        sums = np.zeros((2, table.shape[1]))
        for rows in check.slabs(*table.shape):
            block = unit.standardise(table[rows])
            sums += block.sum(axis=0), np.einsum("ij,ij->j", block, block)
        mean, second = ranks.total(sums) / ranks.total(len(table))
        return cls(low + mean * unit.scale, np.sqrt(np.maximum(second - mean**2, 0)) * unit.scale)

    @classmethod
    def choose(
        cls, table: Array, given: tuple[Array, Array] | None, name: str, ranks: Ranks
    ) -> Scaling:
        if given is None:
            return cls.of(table, ranks)
        width = table.shape[1]
        if any(part.shape not in ((1,), (width,)) for part in given):
            raise ValueError(f"{name} must have 1 or {width} centres and scales.")
        return cls(np.resize(given[0], width), np.resize(given[1], width))

    def state(self) -> State:
        return {"centre": self.centre, "scale": self.scale}

    @classmethod
    def from_state(cls, state: State) -> Scaling:
        centre = np.array(state["centre"]).ravel()
        return cls(centre, np.array(check.shaped(state["scale"], "scale", centre.shape)))

    @functools.cached_property
    def inverse(self) -> Array:
        return np.divide(1, self.scale, out=np.zeros(len(self.scale)), where=self.scale > 0)

    def standardise(self, table: Array) -> Array:
        result: Array = np.subtract(table, self.centre, order="C")
        result *= self.inverse
        return result

    def noise_for_training(self, std: Array) -> Array:
        """Variances, rounded for the same reason."""
        mantissa, exponent = np.frexp((std * self.inverse) ** 2)
        return np.asarray(np.ldexp(rounded(mantissa), exponent))

    def moved_constants(self, table: Array) -> Indices:
        """The columns that were constant, and are not in this table."""
        constant = np.flatnonzero(self.scale == 0)
        same = np.isclose(table[:, constant], self.centre[constant], rtol=1e-14, atol=0)
        return np.asarray(constant[~same.all(axis=0)])

    def with_columns(self, columns: Indices, other: Scaling) -> Scaling:
        centre, scale = self.centre.copy(), self.scale.copy()
        centre[columns], scale[columns] = other.centre, other.scale
        return Scaling(centre, scale)

    def restore(self, table: Array) -> Array:
        return table * self.scale + self.centre
