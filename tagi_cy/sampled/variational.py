"""The variational neural network of Oleksiienko, Tran and Iosifidis."""

import functools
from collections.abc import Iterable, Sequence
from typing import Literal, Unpack, final

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.cubature import TOLERANCE, warn_if_missed
from tagi_cy._core.model import Layerwise
from tagi_cy._core.propagation import GaussianInputs, Propagator
from tagi_cy._network import at_means
from tagi_cy._results import Moments, Prediction
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import RULES, Array, State
from tagi_cy.layers import Layer, Residual, Variational
from tagi_cy.layers._base import Builder, walk
from tagi_cy.sampled.network import SAMPLES, WEAK_PRIOR, Options, SampledNetwork, stored_cov
from tagi_cy.sampled.parameters import Method


def _plain(layers: Sequence[Layer]) -> list[Layer]:
    result: list[Layer] = []
    for layer in layers:
        if isinstance(layer, Residual):
            layer = Residual(_plain(layer.layers), _plain(layer.shortcut))
        result += layer.at_mean() if isinstance(layer, Variational) else [layer]
    return result


@final
class VariationalNetwork(SampledNetwork):
    """Fixed weights, in layers that draw their outputs. Plain layers may stand between them.

    The loss takes the mean output of a step's `passes`. The Gaussian loss also counts their
    variance as part of the error's, which is what teaches the stds, so it defaults to 8 passes.
    Layers of learned std feed `epistemic_var`, and those of constant std `noise_var`.
    """

    _usual_passes = 8
    _usual_prior_weight = WEAK_PRIOR

    def __init__(self, layers: Iterable[Layer], **options: Unpack[Options]) -> None:
        super().__init__(layers, Method(averages_passes=True), **options)
        stds = [layer.std for layer in walk(self._layers) if isinstance(layer, Variational)]
        if not stds:
            raise ValueError("A VariationalNetwork needs a layer such as VariationalLinear.")
        self._has_epistemic, self._has_noise = None in stds, any(stds)

    def _settings(self) -> State:
        return {}

    def layerwise(self) -> Layerwise:
        return Layerwise(at_means(_plain(self._layers), self._shape, self._n_threads))

    def _layer_noise(self, rows: Array, values: Array, var: Array) -> Array:
        """With both kinds of layer, half the squared change when only the noise is drawn anew."""
        if not (self._has_epistemic and self._has_noise):
            return var * self._has_noise
        change = self._run(rows, len(values), twin=True) - values
        return np.asarray(np.minimum(np.mean(change**2, axis=0) / 2, var))

    def _moments(
        self, inputs: GaussianInputs, full: bool, noisy: bool = True, tolerance: float | None = None
    ) -> Moments:
        plan = self._twin_plan(f"noisy={noisy}", Builder(sampled=True, moments=True, noisy=noisy))
        return Propagator(plan, RULES["exact"], full, True, tolerance)(inputs, self._n_threads)

    def propagate(
        self,
        mean: ArrayLike,
        cov: ArrayLike | None = None,
        *,
        std: ArrayLike | None = None,
        covariance: Literal["full", "diagonal"] = "full",
        tolerance: float | None = TOLERANCE,
    ) -> Moments:
        """The output's moments over the index and Gaussian inputs. The arguments are those of
        `Network.propagate`."""
        check.one_of(covariance, "covariance", ("full", "diagonal"))
        inputs = self._gaussian(mean, cov, std)
        result = self._moments(inputs, covariance == "full", tolerance=tolerance)
        warn_if_missed(result.error, tolerance)
        return result

    def predict(
        self, x: ArrayLike, samples: int | None = SAMPLES, *, full_cov: bool = False
    ) -> Prediction:
        """The mean and covariance over that many indices, or with None layer by layer."""
        if samples is not None:
            return super().predict(x, samples, full_cov=full_cov)
        x, width = self._rows(x), self.n_outputs
        check.require_finite(x, "x", self.input_names)
        with_cov, known = self._wants_cov(len(x), full_cov), np.zeros((1, self._n_inputs))

        def moments(rows: Array) -> tuple[Array, ...]:
            inputs = GaussianInputs(check.as_floats(rows, "x"), known, None)
            whole = self._moments(inputs, True)
            noise = whole.var * self._has_noise
            if self._has_epistemic and self._has_noise:
                noise = (whole.var - self._moments(inputs, True, noisy=False).var).clip(0)
            return whole.mean, whole.var, noise, *[whole.cov] * with_cov

        mean, var, noise, *cov = self._over_slabs(x, width * (width + self._n_inputs), moments)
        return self._prediction(mean, var, noise, functools.partial(stored_cov, *cov))
