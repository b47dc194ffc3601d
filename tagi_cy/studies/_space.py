"""The set that a search may choose from: the inputs' box, their levels and their constraints."""

import numpy as np
lazy from scipy import stats

from tagi_cy._utils.points import sobol_engine
from tagi_cy._utils.types import Array
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._marginal import Marginal

PROJECTIONS = 30


class Space:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.linear, self.box = inputs, inputs.linear, inputs.box()
        self.ranges = self.box[1] - self.box[0]
        self.counts = np.array([marginal.count for marginal in inputs.marginals])
        self.smooth = (self.counts == 0) & (self.ranges > 0)

    def from_unit(self, unit: Array) -> Array:
        """The unit cube stretched over the box, with an equal part for each discrete value."""
        columns = zip(self.inputs.marginals, unit.T, strict=True)
        return np.column_stack([marginal.across(column) for marginal, column in columns])

    def to_unit(self, x: Array) -> Array:
        columns = zip(self.inputs.marginals, x.T, strict=True)
        return np.column_stack([marginal.place(column) for marginal, column in columns])

    def spread(self, n: int, seed: int | None) -> Array:
        """That many points, a power of two, over all of it. Without a seed they are random."""
        if self.linear is None:
            rng, width = np.random.default_rng(0), len(self.ranges)
            unit = rng.random((n, width)) if seed is None else sobol_engine(width, seed).random(n)
            return self.from_unit(unit)
        even = [
            Marginal(stats.uniform(m.ends[0], size)) if smooth else m
            for m, size, smooth in zip(self.inputs.marginals, self.ranges, self.smooth, strict=True)
        ]
        inputs = self.inputs._with(marginals=even, _factor=None, _region=None, _coded=True)
        return np.asarray(inputs.sample(n, "sobol", seed=seed or 0))

    def excess(self, x: Array) -> Array:
        """(n,): by how much the linear constraints are broken."""
        return np.zeros(len(x)) if self.linear is None else self.linear.excess(x, self.ranges)

    def repaired(self, x: Array) -> Array:
        """Each row's continuous inputs moved onto the constraints, by projections in turn. Those
        that have reached a side of the box stay there. `excess` tells whether it worked."""
        if self.linear is None:
            return x
        x, free = x.copy(), np.tile(self.smooth * self.ranges**2, (len(x), 1))
        for _ in range(PROJECTIONS):
            if len(rows := np.flatnonzero(self.excess(x))) == 0:
                break
            for row, low, high in zip(*self.linear, strict=True):
                sums, direction = x[rows] @ row, free[rows] * row
                length = (sums.clip(low, high) - sums) / (direction @ row + 1e-300)
                moved = x[rows] + direction * length.clip(-1e100, 1e100)[:, None]
                x[rows] = moved.clip(*self.box)
                free[rows] *= moved == x[rows]
        return x

    def neighbours(self, x: Array) -> Array:
        """The point x (X,) with one discrete input changed, by steps that double. Under
        constraints, pairs of them also take one step each."""
        unit, moves, steps = self.to_unit(x[None])[0], [], []
        for k in np.flatnonzero(self.counts > 1):
            axis, count = np.eye(1, len(x), k)[0] / self.counts[k], self.counts[k]
            every = k in self.inputs.categorical or count <= 16
            sizes = np.arange(1, count) if every else 2.0 ** np.arange(np.log2(count))
            moves += [sign * size * axis for size in sizes for sign in (1, -1)]
            steps += [axis, -axis] * bool(self.linear and self.linear.matrix[:, k].any())
        moves += [a + b for j, a in enumerate(steps) for b in steps[: j - j % 2]]
        points = unit + np.reshape(moves, (-1, len(x)))
        points = points[np.all((abs(points - 0.5) < 0.5) | (self.counts == 0), axis=1)]
        return self.repaired(np.where(self.counts > 0, self.from_unit(points), x))
