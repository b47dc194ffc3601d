"""The variational neural network of Oleksiienko, Tran and Iosifidis."""

import functools
from collections.abc import Iterable
from typing import Literal, Unpack, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tagi_cy._core.calibrated import CalibratedModel
from tagi_cy._core.cubature import TOLERANCE, warn_if_missed
from tagi_cy._core.model import Layerwise
from tagi_cy._core.propagation import GaussianInputs, Propagator
from tagi_cy._network import at_means
from tagi_cy._results import Moments, Prediction
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import RULES, Array, State
from tagi_cy.layers import Layer, Variational
from tagi_cy.layers._base import Builder, walk
from tagi_cy.layers._branches import rewritten
from tagi_cy.sampled.network import SAMPLES, WEAK_PRIOR, Options, SampledNetwork, stored_cov
from tagi_cy.sampled.parameters import Method


def _plain(layer: Layer) -> list[Layer]:
    return layer.at_mean() if isinstance(layer, Variational) else [layer]


@functools.lru_cache(4)
def _offsets(seed: int, first: int, count: int, width: int) -> Array:
    """Standard normal numbers for those indices. Each hundred, which is what a prediction takes,
    has exactly their mean and variance."""
    blocks = range(first // SAMPLES, (first + count - 1) // SAMPLES + 1)
    drawn = np.array(
        [np.random.default_rng([seed, k]).normal(size=(SAMPLES, width)) for k in blocks]
    )
    drawn = (drawn - drawn.mean(axis=1, keepdims=True)) / drawn.std(axis=1, keepdims=True)
    return np.asarray(drawn.reshape(-1, width)[first % SAMPLES :][:count])


@final
class VariationalNetwork(CalibratedModel, SampledNetwork):
    """A network of fixed weights, in layers that draw their outputs.

    The method is that of Oleksiienko, Tran and Iosifidis. The loss takes the mean output of a
    step's passes. The Gaussian loss also counts their variance as part of the error's, which is
    what teaches the stds. Layers of learned std feed ``epistemic_var``, and those of constant std
    ``noise_var``.

    Parameters
    ----------
    layers : iterable of Layer
        At least one is a `VariationalLinear` or a `VariationalConv2d`.
    calibrate : bool, default True
        Whether a `fit` under the Gaussian loss measures the error on rows that it sets aside. What
        the layers' variance lacks of it is added to the outputs, and more beyond the rows.
    **options
        The keywords that all sampled networks take. ``loss`` is "gaussian" (the default), "squared"
        or "cross_entropy". ``learning_rate`` is Adam's, 0.001 by default. ``passes`` is the number
        of draws in a step, and ``prior_weight`` multiplies the prior's cost. ``dtype``, ``seed``,
        ``n_threads`` and ``input_shape`` are as for `Network`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)
    >>> first = tg.VariationalLinear(1, 30, mean_activation=tg.ReLU())
    >>> net = tg.VariationalNetwork([first, tg.VariationalLinear(30, 1)]).fit(x, x**2, epochs=5)
    >>> net.predict([0.1, 0.7], samples=None).std.shape
    (2,)
    """

    _shared_settings = "loss", "learning_rate", "passes", "prior_weight"
    _shaped_share = 0
    _usual_passes = 8
    _usual_prior_weight = WEAK_PRIOR

    def __init__(
        self, layers: Iterable[Layer], *, calibrate: bool = True, **options: Unpack[Options]
    ) -> None:
        super().__init__(layers, Method(averages_passes=True), **options)
        stds = [layer.std for layer in walk(self._layers) if isinstance(layer, Variational)]
        if not stds:
            raise ValueError("A VariationalNetwork needs a layer such as VariationalLinear.")
        self._has_epistemic, self._has_noise = None in stds, any(stds)
        self._start_calibration(calibrate)

    def _settings(self) -> State:
        return {}

    def _calibrates(self) -> bool:
        return self.calibrate and self.loss == "gaussian"

    def _row_work(self) -> float:
        return self._training()[1] * self._plan.work

    def _noise_level(self) -> Array:
        return np.asarray(self._levels[0])

    def _uncalibrated(self, x: Array) -> tuple[Array, ...]:
        bare = object.__new__(VariationalNetwork)
        vars(bare).update(vars(self), _calibration=None)
        p = bare.predict(x)
        return tuple(a.reshape(-1, self.n_outputs) for a in (p.mean, p.epistemic_var, p.noise_var))

    def _run(
        self,
        x: Array,
        count: int,
        first: int = 0,
        twin: bool = False,
        slopes: Array | None = None,
        dtype: DTypeLike = np.float64,
    ) -> Array:
        values = super()._run(x, count, first, twin, slopes, dtype)
        if (lack := self._calibration) is not None:
            scores = _offsets(self.seed, first, count, self.n_outputs)[:, None]
            values += scores * np.sqrt(lack.at(x))
            if slopes is not None:
                slopes += scores[..., None] * lack.slopes(x)
        return values

    def layerwise(self) -> Layerwise:
        return Layerwise(at_means(rewritten(self._layers, _plain), self._shape, self._n_threads))

    def _layer_noise(self, rows: Array, values: Array, var: Array) -> Array:
        """With both kinds of layer, half the squared change when only the noise is drawn anew."""
        if not self._has_noise or not (self._has_epistemic or self._calibration is not None):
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
        """The output's moments over the index and Gaussian inputs.

        Parameters
        ----------
        mean : array_like of shape (n, X)
            The inputs' mean at each point.
        cov : array_like of shape (X, X) or (n, X, X), optional
            Their covariance, which may be singular.
        std : float, or array_like of shape (X,) or (n, X), optional
            In place of `cov`, for independent inputs.
        covariance : {"full", "diagonal"}, default "full"
            "diagonal" drops every covariance between units, the inputs' too.
        tolerance : float or None, default 0.01
            Of each output's mean and std, over that std. With None, or in diagonal mode, moments
            are only matched layer by layer.

        Returns
        -------
        Moments
        """
        check.one_of(covariance, "covariance", ("full", "diagonal"))
        inputs = self._gaussian(mean, cov, std)
        result = self._moments(inputs, covariance == "full", tolerance=tolerance)
        warn_if_missed(result.error, tolerance)
        if self._calibration is not None:
            result._add_variance(self._calibration.averaged(inputs.mean, inputs.var))
        return result

    def predict(
        self, x: ArrayLike, samples: int | None = SAMPLES, *, full_cov: bool = False
    ) -> Prediction:
        """The mean and covariance of the outputs over the index.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.
        samples : int or None, default 100
            The number of indices, which are the same in every call. With None, moments are matched
            layer by layer.
        full_cov : bool, default False
            Whether to keep ``cov`` past 16 outputs and 4 million entries.

        Returns
        -------
        Prediction
        """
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
            if self._calibration is not None:
                whole._add_variance(self._calibration.at(inputs.mean))
            return whole.mean, whole.var, noise, *[whole.cov] * with_cov

        mean, var, noise, *cov = self._over_slabs(x, width * (width + self._n_inputs), moments)
        return self._prediction(mean, var, noise, functools.partial(stored_cov, *cov))
