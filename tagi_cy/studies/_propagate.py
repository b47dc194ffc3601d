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
from tagi_cy._utils.types import Array, Indices
from tagi_cy.studies._checks import MOST_OUTPUTS, Study, table
from tagi_cy.studies._fixed_network import fixed_network
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._sampling import error_of, refine

LEVELS = 0.025, 0.5, 0.975


class Propagation:
    """The outputs' `mean`, `var`, `std` and `cov`, where `var` is the sum of three parts:
    `input_var`, from the inputs; `epistemic_var`, from the model; and `noise_var`.

    `method` says how they were found. `error` bounds that of the mean and of the input part's
    std, at 95% and over that std; it is NaN for layer-wise moments, whose error is unknown. Of
    a field, it holds for nine outputs in ten.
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
        """`cov` is the inputs' part, or just its diagonal."""
        self._study, self._inputs, self._seed, self._cov = study, inputs, seed, cov
        self.method, self.error, self.notes = method, error, study.notes
        x = inputs.sample(512 if study.is_field else 2048, "sobol", seed=seed)
        sums = (
            np.sum(study.moments(x[rows])[1:], axis=1) for rows in check.slabs(len(x), len(cov))
        )
        parts = [(cov if cov.ndim == 1 else np.diag(cov)).clip(0), *np.divide(sum(sums), len(x))]
        self.mean, self.var = study.shaped(mean), study.shaped(np.sum(parts, axis=0))
        self.input_var, self.epistemic_var, self.noise_var = map(study.shaped, parts)
        self.std = np.sqrt(self.var)

    @functools.cached_property
    def cov(self) -> Array:
        """(Y, Y). A field's correlations come from 4,096 points."""
        cov, size = self._cov, len(self._cov)
        if cov.ndim == 1:
            require_memory(
                32.0 * size * (size + 4096), f"The covariance of {size:,} outputs", "Use var."
            )
            y = self._study.mean(self._inputs.sample(4096, "sobol", seed=self._seed))
            y = (y - y.mean(axis=0)) * np.sqrt(cov.clip(0) / (len(y) * y.var(axis=0) + 1e-300))
            cov = y.T @ y
        return np.asarray(cov + np.diag(np.ravel(self.epistemic_var + self.noise_var)))

    def _sampled(self, study: Study) -> Array:
        n = 2**12 if self._study.is_field or len(self._cov) > 256 else 2**16
        u = normal_points(sobol_engine(len(self._inputs) + 1, self._seed), n)
        return study.at_score(self._inputs.from_normal(u[:, :-1]), u[:, -1], noise=True)

    @functools.cached_property
    def _every_outcome(self) -> Array:
        return self._sampled(self._study)

    def _outcomes(self, outputs: Indices) -> Array:
        study, places = self._study.focused(outputs)
        whole = study is self._study or len(self._cov) <= MOST_OUTPUTS
        return self._every_outcome[:, outputs] if whole else self._sampled(study)[:, places]

    def _quantile(self, levels: ArrayLike, count: int) -> Any:
        """Of that many outputs, from the first."""
        outputs = np.arange(min(count, len(self._cov)))
        parts = map(self._outcomes, np.array_split(outputs, 1 + len(outputs) // MOST_OUTPUTS))
        values = [np.quantile(part, np.asarray(levels, float), 0) for part in parts]
        return self._study.shaped(np.concatenate(values, axis=-1), -1)

    def quantile(self, levels: ArrayLike) -> Any:
        """Each output's quantiles, by sampling. For far tails use `exceedance`."""
        return self._quantile(levels, len(self._cov))

    def quantile_table(self) -> str:
        columns = dict(zip((f"{a:.1%}" for a in LEVELS), self._quantile(LEVELS, 50), strict=True))
        return table("quantiles", self._study.output_names, columns)

    @functools.cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        """Shifting an input moves the mean by E[f′], and the variance by 2 cov(f, f′)."""
        study, x = self._study, self._inputs.sample(2**14, "sobol", seed=self._seed)
        sums, centre = np.zeros((3, len(self._cov), x.shape[1])), np.ravel(self.mean)
        for rows in check.slabs(len(x), sums.size):
            slopes, values = study.model.jacobian(x[rows]), study.mean(x[rows]) - centre
            sums[:2] += slopes.sum(axis=0), np.einsum("ny,nyx->yx", values, slopes)
            sums[2] += values.sum(axis=0)[:, None]
        sums[1] -= sums[0] * sums[2] / len(x)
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


def _of_field(
    study: Study, inputs: Inputs, tolerance: float, seed: int
) -> tuple[Array, Array, str, float]:
    """Likewise, with the variances alone, so that the time is linear in the outputs."""
    centre = study.mean(inputs.sample(16, "sobol", seed=seed)).mean(axis=0)

    def sums(u: Array) -> Array:
        y = study.mean(inputs.from_unit(u)) - centre
        return np.array([y.sum(axis=0), np.einsum("ny,ny->y", y, y)])

    def error(averages: Array) -> float:
        first, second = averages.transpose(1, 0, 2)
        stds = np.sqrt(np.maximum(second - first**2, 0))
        unit = stds.mean(axis=0) + 1e-9 * abs(centre) + 1e-150
        return study.worst(np.array([error_of(first), error_of(stds)]) / unit)

    block = min(8192, 2**23 // len(centre) + 1)
    averages = refine(sums, len(inputs), seed, lambda a: error(a) / tolerance, 2**18, block)[0]
    first, second = averages.mean(axis=0)
    return centre + first, second - first**2, BY_POINTS, error(averages)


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
    if method == "layerwise":
        size = model.n_outputs
        require_memory(32.0 * size**2, f"The covariance of {size:,} outputs", "Fit fewer outputs.")
        exact = fixed_network(study, inputs, tolerance, most_hidden=1)
        name, error = (CLOSED_FORM, exact[1]) if exact else (BY_LAYERS, np.nan)
        return Propagation(study, inputs, seed, *_layerwise(study, inputs, seed), name, error)
    if study.is_field:
        found = _of_field(study, inputs, tolerance, seed)
    else:
        found = _within(study, inputs, tolerance, seed, by_network=method == "auto")
    if found[-1] > tolerance:
        study.note(f"The most points reached an error of {found[-1]:.1e}, not {tolerance:g}.")
    return Propagation(study, inputs, seed, *found)
