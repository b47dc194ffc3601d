"""The outputs' distribution under uncertain inputs."""

import functools
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.model import Model
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine, square_root
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, table
from tagi_cy.studies._closed_form import exact_network
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._sampling import check_tolerance, error_of, refine

MOST_POINTS = 2**23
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


def _sampled(
    study: Study, inputs: Inputs, tolerance: float, seed: int
) -> tuple[Array, Array, float]:
    centre = study.mean(inputs.sample(64, "random")).mean(axis=0)
    products = np.zeros((len(centre), len(centre)))

    def sums(u: Array) -> Array:
        y = study.mean(inputs.from_unit(u)) - centre
        products[...] += y.T @ y
        return np.array([y.sum(axis=0), np.einsum("ij,ij->j", y, y)])

    def error(averages: Array) -> float:
        mean = averages[:, 0]
        std = np.sqrt(np.maximum(averages[:, 1] - mean**2, 0))
        size = std.mean(axis=0) + 1e-9 * abs(centre) + 1e-300
        return float(np.max(np.maximum(error_of(mean), error_of(std)) / size))

    block = min(8192, 2**22 // (len(centre) + len(inputs)))
    averages, n = refine(
        sums, len(inputs), seed, lambda a: error(a) / tolerance, MOST_POINTS, block
    )
    if error(averages) > tolerance:
        study.note(f"{n:,} points reached an error of {error(averages):.1e}, not {tolerance:g}.")
    mean = averages[:, 0].mean(axis=0)
    return centre + mean, products / n - np.outer(mean, mean), error(averages)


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
    result = form.network.propagate(moments[0][None], moments[1])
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
    check_tolerance(tolerance)
    study = Study.of(model)
    inputs = study.match(inputs)
    size = model.n_outputs
    require_memory(32.0 * size**2, f"The covariance of {size:,} outputs", "Fit fewer outputs.")
    exact = exact_network(study, inputs, tolerance) if method != "sampling" else None
    if exact or method == "layerwise":
        name, error = ("closed form", exact[1]) if exact else ("layer-wise moments", np.nan)
        return Propagation(study, inputs, seed, *_layerwise(study, inputs, seed), name, error)
    mean, cov, error = _sampled(study, inputs, tolerance, seed)
    return Propagation(study, inputs, seed, mean, cov, "quasi-Monte Carlo", error)
