"""The outputs' distribution under uncertain inputs."""

import functools
import warnings
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.cubature import checked_tolerance, integrate
from tagi_cy._core.model import Model, ReliabilityWarning
from tagi_cy._results import BY_LAYERS, BY_POINTS, CLOSED_FORM
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine, square_root
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, table
from tagi_cy.studies._fixed_network import fixed_network
from tagi_cy.studies._inputs import Inputs

LEVELS = 0.025, 0.5, 0.975


class Propagation:
    """The outputs' `mean`, `var`, `std` and `cov`, where `var` is the sum of three parts:
    `input_var`, from the inputs; `epistemic_var`, from the model; and `noise_var`.

    `method` says how they were found. `error` bounds that of the mean and of the input part's
    std, at 95% and over that std; it is NaN for layer-wise moments, whose error is unknown.
    """

    def __init__(
        self,
        study: Study,
        inputs: Inputs,
        seed: int,
        mean: Array,
        cov: Array,
        method: str,
        error: float,
    ) -> None:
        self._study, self._inputs, self._seed = study, inputs, seed
        self.method, self.error, self.notes = method, error, study.notes
        _, *variances = study.moments(inputs.sample(2048, "sobol", seed=seed))
        parts = [np.diag(cov).clip(0), *(part.mean(axis=0) for part in variances)]
        self.mean, self.var = study.shaped(mean), study.shaped(np.sum(parts, axis=0))
        self.input_var, self.epistemic_var, self.noise_var = map(study.shaped, parts)
        self.std = np.sqrt(self.var)
        self.cov = cov + np.diag(parts[1] + parts[2])

    @functools.cached_property
    def _outcomes(self) -> Array:
        n_outputs = len(self.cov)
        n = 2**16 if n_outputs <= 256 else 2**12
        u = normal_points(sobol_engine(len(self._inputs) + 1, self._seed), n)
        return self._study.at_score(self._inputs.from_normal(u[:, :-1]), u[:, -1], noise=True)

    def quantile(self, levels: ArrayLike) -> Any:
        """Each output's quantiles, by sampling. For far tails use `exceedance`."""
        return self._study.shaped(np.quantile(self._outcomes, np.asarray(levels, float), 0), -1)

    def quantile_table(self) -> str:
        columns = {f"{level:.1%}": self.quantile(level) for level in LEVELS}
        return table("quantiles", self._study.output_names, columns)

    @functools.cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        """Shifting an input moves the mean by E[f′], and the variance by 2 cov(f, f′)."""
        study, x = self._study, self._inputs.sample(2**14, "sobol", seed=self._seed)
        values = study.mean(x)
        values = values - values.mean(axis=0)
        sums = np.zeros((2, len(self.cov), x.shape[1]))
        for rows in check.slabs(len(x), sums.size):
            slopes = study.model.jacobian(x[rows])
            sums += slopes.sum(axis=0), np.einsum("ny,nyx->yx", values[rows], slopes)
        return sums[0] / len(x), sums[1] / len(x) / np.maximum(
            np.reshape(self.std, (-1, 1)), 1e-300
        )

    @property
    def mean_gradient(self) -> Any:
        """(Y, X): the derivative of `mean` by a shift of each input's distribution."""
        return self._study.shaped(self._derivatives[0])

    @property
    def std_gradient(self) -> Any:
        """(Y, X): the same for `std`, with its epistemic and noise parts held fixed."""
        return self._study.shaped(self._derivatives[1])

    def __repr__(self) -> str:
        columns = {"mean": self.mean, "std": self.std, "input var": self.input_var}
        columns |= {"epistemic var": self.epistemic_var, "noise var": self.noise_var}
        error = "unknown" if np.isnan(self.error) else f"{self.error:.1e} of the std"
        footer = f"Method: {self.method}; error {error}.", *self.notes
        return table("output", self._study.output_names, columns, *footer)


def _within(
    study: Study, inputs: Inputs, tolerance: float, seed: int, by_network: bool
) -> tuple[Array, Array, str, float]:
    """The mean, the covariance, the method and the error. A linear control would only harm the
    points' evenness where the inputs are bounded."""
    gaussian = inputs.gaussian_moments()
    if by_network and gaussian and (fixed := fixed_network(study, inputs, tolerance)):
        (network, gap), (mean, cov) = fixed, gaussian
        # A network that is nearly the tolerance away serves only if its moments are exact.
        left = tolerance - gap if 2 * gap < tolerance else None
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            result = network.propagate(mean[None], cov, tolerance=left)
        if result.method != BY_LAYERS:
            return result.mean[0], result.cov[0], result.method, gap + float(result.error[0])
    found = integrate(
        lambda u: study.mean(inputs.from_normal(u)),
        len(inputs),
        tolerance,
        linear_control=gaussian is not None,
        seed=seed,
    )
    return found.mean, found.cov, BY_POINTS, found.error


def _matched(x: Array) -> tuple[Array, Array]:
    return x.mean(axis=0), np.atleast_2d(np.cov(x.T))


def _layerwise(study: Study, inputs: Inputs, seed: int) -> tuple[Array, Array]:
    """Whatever stands before or after the network has its moments matched by sampling."""
    if (form := study.model.layerwise()) is None:
        raise ValueError("This model has no layers for moments to pass through.")
    moments = None if form.before else inputs.gaussian_moments()
    if moments is None:
        x = inputs.sample(2**13, "sobol", seed=seed)
        moments = _matched(form.before(x) if form.before else x)
    result = form.network.propagate(moments[0][None], moments[1], tolerance=None)
    mean, cov = result.mean[0], result.cov[0]
    if form.after is None:
        return mean, cov
    u = normal_points(sobol_engine(len(mean), seed), 2**13)
    return _matched(form.after(mean + u @ square_root(cov)))


def propagate(
    model: Model,
    inputs: Inputs,
    *,
    method: Literal["auto", "sampling", "layerwise"] = "auto",
    tolerance: float = 1e-3,
    seed: int = 0,
) -> Propagation:
    """The distribution of the model's outputs.

    "auto" is the closed form where that is exact, and otherwise scrambled Sobol' points until the
    error is within `tolerance` of the output's std. "layerwise" matches moments at each layer.
    """
    check.one_of(method, "method", ("auto", "sampling", "layerwise"))
    checked_tolerance(tolerance)
    study = Study.of(model)
    inputs = study.match(inputs)
    size = model.n_outputs
    require_memory(32.0 * size**2, f"The covariance of {size:,} outputs", "Fit fewer outputs.")
    if method == "layerwise":
        exact = fixed_network(study, inputs, tolerance, most_hidden=1)
        name, error = (CLOSED_FORM, exact[1]) if exact else (BY_LAYERS, np.nan)
        return Propagation(study, inputs, seed, *_layerwise(study, inputs, seed), name, error)
    found = _within(study, inputs, tolerance, seed, by_network=method == "auto")
    if found[-1] > tolerance:
        study.note(f"The most points reached an error of {found[-1]:.1e}, not {tolerance:g}.")
    return Propagation(study, inputs, seed, *found)
