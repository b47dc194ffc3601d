"""What a calibrated network adds to the published variance, among its rows and beyond them.

Among them it is a factor and a constant, from held-out rows. Beyond the box that they span, no row
can test anything: the network goes on straight or levels off, and the function need not. So there
the function's slope is taken as unknown, which adds a variance that grows with the squared
distance. The kernels and the exported C add the same, point by point.
"""

from collections.abc import Sequence

import numpy as np
lazy from scipy.special import ndtr

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, State
from tagi_cy.layers import Layer
from tagi_cy.layers._normalisation import Scaled

# The std of that slope, in stds of the output for each range of an input. A straight line has √12.
# On numerical simulators half of this one covers too little far out, and twice it only widens.
STEEPNESS = 2


def box_of(bounds: Array, layers: Sequence[Layer], shape: Sequence[int]) -> Array:
    """(3, X): the rows' ends, and the inverse of each input's range. A network's inputs are of
    order one, so no range counts as less: a pixel that was nearly constant is no sensitive input.
    Only a first layer that scales a table's columns lets them have units of their own."""
    ranges = bounds[1] - bounds[0]
    own_units = len(shape) == 1 and isinstance(layers[0], Scaled)
    return np.vstack([bounds, 1 / np.where(own_units & (ranges > 0), ranges, ranges.clip(1))])


class LackOfFit:
    """`scales` (3, Y) has the factor, the constant, and the growth with the squared distance.
    `table` is those and then the box, as the kernels read them."""

    def __init__(self, scales: Array, box: Array) -> None:
        self.scales, self.box = scales, box
        self.factor, self.constant, self.growth = scales
        self.table: Array = np.concatenate([scales, box], axis=None, dtype=float)

    def _beyond(self, x: Array) -> Array:
        low, high, rates = self.box
        return np.asarray((x - x.clip(low, high)) * rates)

    def _with(self, squares: Array) -> Array:
        return np.asarray(self.constant + np.outer(squares, self.growth))

    def at(self, x: Array) -> Array:
        """(n, Y): the variance that does not follow the network's own."""
        beyond = self._beyond(x)
        return self._with(np.vecdot(beyond, beyond))

    def averaged(self, mean: Array, var: Array) -> Array:
        """The same over Gaussian inputs. Past each end, E[(m + s z)₊²] = (m² + s²) Φ + m s φ."""
        low, high, rates = self.box
        m, s = np.array([low - mean, mean - high]) * rates, np.sqrt(var) * rates
        z = m.clip(-40 * s - 1e-300, 40 * s + 1e-300) / (s + 1e-302)
        squares = (m * m + s * s) * ndtr(z) + m * s * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
        return self._with(squares.sum(axis=(0, 2)).clip(0))

    def slopes(self, x: Array) -> Array:
        """(n, Y, X): the derivatives of the root of `at`, which a draw multiplies by one number."""
        beyond = self._beyond(x)
        by_squares = self.growth / (np.sqrt(self._with(np.vecdot(beyond, beyond))) + 1e-150)
        return np.asarray(by_squares[..., None] * (beyond * self.box[2])[:, None])

    def state(self) -> State:
        return {"scales": self.scales, "box": self.box}

    @classmethod
    def from_state(cls, state: State, n_inputs: int, n_outputs: int) -> LackOfFit:
        scales = check.shaped(state["scales"], "calibration", (3, n_outputs))
        check.require_non_negative(scales, "calibration")
        return cls(scales, check.shaped(state["box"], "box", (3, n_inputs)))
