"""A predictor as a model, and some of its outputs as a cheaper one for the studies."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import final, override

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.model import Model
from tagi_cy._results import Prediction
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.predictor import Predictor, RowFunction


class PredictorModel(Model):
    @property
    @abstractmethod
    def _fitted(self) -> Predictor: ...

    def _over_rows(self, function: RowFunction, x: ArrayLike) -> Array:
        return self._fitted.over_rows(function, x, self._columns, self.n_threads)[0]

    @property
    @override
    def n_inputs(self) -> int:
        return self._fitted.widths[0]

    @property
    @override
    def n_outputs(self) -> int:
        return self._fitted.widths[1]

    @override
    def variance_by_fidelity(self, x: ArrayLike) -> Array:
        return self._over_rows(self._fitted.variance_by_fidelity, x)

    @override
    def jacobian(self, x: ArrayLike) -> Array:
        return self._over_rows(self._fitted.jacobian, x)

    @override
    def jacobian_var(self, x: ArrayLike) -> Array:
        return self._over_rows(self._fitted.jacobian_var, x)

    @override
    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        """One function from the posterior.

        Draws scatter about the mean of `predict` by its ``epistemic_var``.

        Parameters
        ----------
        seed : int
            Which one. The same seed gives the same function.

        Returns
        -------
        callable
            From x (n, X) to the noise-free outputs. It can be called again at new points.
        """
        values = self.draws([seed])
        return lambda x: values(x)[0]

    @override
    def draws(self, seeds: Sequence[int]) -> Callable[[ArrayLike], Array]:
        return self._fitted.draws_over_rows(seeds, self._columns, self.n_threads)

    @override
    def narrowed(self, outputs: Indices) -> Model | None:
        return Narrowed(self, np.asarray(outputs)) if len(outputs) < self.n_outputs else None


@final
class Narrowed(PredictorModel):
    def __init__(self, whole: PredictorModel, outputs: Indices) -> None:
        super().__init__(whole.seed, whole.n_threads)
        names, self._part = whole.output_names, whole._fitted.narrowed(outputs)
        self._columns = replace(
            whole._columns, output_names=names and tuple(names[k] for k in outputs)
        )

    @property
    @override
    def _fitted(self) -> Predictor:
        return self._part

    @override
    def predict(self, x: ArrayLike) -> Prediction:
        return self._part.predict(x, self._columns, self.n_threads)

    @override
    def predict_mean(self, x: ArrayLike) -> Array:
        return self._over_rows(self._part.mean, x)
