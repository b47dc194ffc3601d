"""Some of a field's outputs, as a model for the studies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import final, override

from numpy.typing import ArrayLike

from tagi_cy._core.model import Model
from tagi_cy._results import Prediction
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.field import Field
from tagi_cy.surrogate.predictor import RowFunction


@final
class Narrowed(Model):
    def __init__(self, whole: Model, field: Field, outputs: Indices) -> None:
        super().__init__(whole.seed, whole.n_threads)
        names, self._field = whole.output_names, field.narrowed(outputs)
        self._columns = replace(
            whole._columns, output_names=names and tuple(names[k] for k in outputs)
        )

    def _over_rows(self, function: RowFunction, x: ArrayLike) -> Array:
        return self._field.over_rows(function, x, self._columns, self.n_threads)[0]

    @property
    @override
    def n_inputs(self) -> int:
        return self._field.widths[0]

    @property
    @override
    def n_outputs(self) -> int:
        return self._field.widths[1]

    @override
    def predict(self, x: ArrayLike) -> Prediction:
        return self._field.predict(x, self._columns, self.n_threads)

    @override
    def predict_mean(self, x: ArrayLike) -> Array:
        return self._over_rows(self._field.mean, x)

    @override
    def variance_by_fidelity(self, x: ArrayLike) -> Array:
        return self._over_rows(self._field.variance_by_fidelity, x)

    @override
    def jacobian(self, x: ArrayLike) -> Array:
        return self._over_rows(self._field.jacobian, x)

    @override
    def jacobian_var(self, x: ArrayLike) -> Array:
        return self._over_rows(self._field.jacobian_var, x)

    @override
    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        values = self.draws([seed])
        return lambda x: values(x)[0]

    @override
    def draws(self, seeds: Sequence[int]) -> Callable[[ArrayLike], Array]:
        return self._field.draws_over_rows(seeds, self._columns, self.n_threads)
