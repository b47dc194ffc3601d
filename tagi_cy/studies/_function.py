"""A plain function in a model's place, so that a study can be checked on the simulator itself."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, final, override

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.model import Model
from tagi_cy._core.runs import Columns
from tagi_cy._results import Prediction
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array

type Function = Callable[[Any], Any]
STEP = 1e-5  # of an input's range, for central differences


@final
class Exact(Model):
    """A function with no uncertainty. It is first called at the `probes`. If it gives NaN at some
    of those, NaN stands for a failed run; otherwise that is an error."""

    def __init__(
        self,
        function: Function,
        probes: Array,
        steps: Array,
        support: Array,
        labelled: Callable[[Array], Any],
        columns: Columns,
    ) -> None:
        """`steps` are zero for an input with no derivative, and differences keep to `support`."""
        super().__init__()
        self._function, self._labelled, self._steps = function, labelled, steps
        self._support = support
        y, names = self._called(probes)
        self._columns = replace(columns, output_names=names, flat=y.ndim == 1)
        y = y.reshape(len(y), -1)
        self._widths, worked = (probes.shape[1], y.shape[1]), np.isfinite(y).all(axis=1)
        if not worked.any():
            raise ValueError(f"The function gave NaN or infinity at all of {len(y):,} points.")
        self.fails, self._filler = not worked.all(), np.median(y[worked], axis=0)
        self._latest: tuple[Array, Array] = probes, y

    def _called(self, x: Array) -> tuple[Array, tuple[str, ...] | None]:
        y = self._function(self._labelled(x.copy()))
        names = check.column_names(y) if hasattr(y, "columns") else None
        if isinstance(y, Mapping):
            names, y = tuple(map(str, y)), np.column_stack(list(y.values()))
        y = check.as_doubles(y, "The function's result")
        if y.ndim not in (1, 2) or len(y) != len(x) or y.size == 0:
            raise ValueError(
                f"The function must return a row for each row of x, but gave the shape {y.shape} "
                f"for x of {x.shape}."
            )
        return y, names

    def _values(self, x: Array) -> Array:
        """A study asks where it fails and then for its values, which is one call."""
        if not np.array_equal(x, self._latest[0]):
            self._latest = x.copy(), self._called(x)[0].reshape(len(x), self.n_outputs).copy()
        return self._latest[1]

    def failure_chance(self, x: Array, cautious: bool) -> Array:
        return np.asarray(1.0 - np.isfinite(self._values(x)).all(axis=1))

    @property
    @override
    def n_inputs(self) -> int:
        return int(self._widths[0])

    @property
    @override
    def n_outputs(self) -> int:
        return self._widths[1]

    @override
    def predict_mean(self, x: ArrayLike) -> Array:
        y = self._values(x := np.asarray(x, float))
        finite = np.isfinite(y)
        if not (self.fails or finite.all()):
            point = self._labelled(x)[finite.all(axis=1).argmin()].tolist()
            raise ValueError(f"The function gave NaN or infinity at {point}.")
        y = np.where(finite, y, self._filler)
        return y[:, 0] if self.flat else y

    @override
    def predict(self, x: ArrayLike) -> Prediction:
        mean = self.predict_mean(x)
        return Prediction(mean, np.zeros(mean.shape), np.zeros(mean.shape))

    @override
    def jacobian(self, x: ArrayLike) -> Array:
        x, free = np.asarray(x, float), np.flatnonzero(self._steps)
        result, places = np.zeros((len(x), self.n_outputs, self.n_inputs)), np.arange(len(free))
        for rows in check.slabs(len(x) * bool(len(free)), 2 * len(free) * sum(self._widths)):
            moves = np.multiply.outer([1, -1], self._steps[free])[:, None]
            (low, high), at = self._support[:, free], x[rows, free]
            ends = (at + moves).clip(np.minimum(low, at), np.maximum(high, at))
            points = np.tile(x[rows, None], (2, 1, len(free), 1))
            points[..., places, free] = ends
            up, down = self.predict_mean(points.reshape(-1, x.shape[1])).reshape(*ends.shape, -1)
            result[rows, :, free] = ((up - down) / (ends[0] - ends[1])[..., None]).swapaxes(1, 2)
        return result

    @override
    def jacobian_var(self, x: ArrayLike) -> Array:
        return np.zeros((len(np.asarray(x)), self.n_outputs, self.n_inputs))

    @override
    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        return self.predict_mean
