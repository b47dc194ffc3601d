"""The outputs' distribution under uncertain inputs."""

import functools
import math
import warnings
from typing import Any, Literal, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import ndtri

from tagi_cy._core.cubature import MOST_POINTS, checked_tolerance, with_unseen
from tagi_cy._core.model import MOST_OUTPUTS, Model, ReliabilityWarning
from tagi_cy._results import BY_LAYERS, BY_POINTS, CLOSED_FORM
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine, square_root, unit_points
from tagi_cy._utils.types import Array, Indices
from tagi_cy.studies._checks import FIELD_SHARE, Study
from tagi_cy.studies._fixed_network import fixed_network
from tagi_cy.studies._function import Function
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._result import MOST_SHOWN, Result, Table
from tagi_cy.studies._sampling import GAVE_UP, Goal, Rows, error_of, model_error, refine

LEVELS = 0.025, 0.5, 0.975
FIELD_POINTS = 2**18  # the most for a field


class Propagation(Result):
    """The outputs' distribution under uncertain inputs.

    Attributes
    ----------
    mean, var, std : float or ndarray of shape (Y,)
        Of each output, with the model's epistemic variance and the noise.
    input_var, epistemic_var, noise_var : float or ndarray of shape (Y,)
        The three parts of `var`.
    method : str
        How the mean and the input part were found.
    error : float
        A 95% bound on the error of the mean and of the input part's std, over that std. It counts
        the computation, and the uncertainty about where the simulator fails. Of a field, it holds
        for nine outputs in ten. It is NaN for layer-wise moments.
    notes : list of str
        Reasons not to take the result at face value.
    """

    _facts = "method", "error"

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
        self.method, self.error, self.notes, self.failing = (
            method,
            error,
            study.notes,
            study.failing,
        )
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
        u = unit_points(sobol_engine(len(self._inputs) + 1, self._seed), n)
        return study.at_score(self._inputs.from_unit(u[:, :-1]), ndtri(u[:, -1]), noise=True)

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
        """Each output's quantiles, by sampling. For far tails use `exceedance`.

        Parameters
        ----------
        levels : float or array_like
            Between 0 and 1.

        Returns
        -------
        ndarray
        """
        return self._quantile(levels, len(self._cov))

    def _quantile_columns(self, count: int) -> dict[str, Any]:
        return dict(zip((f"{a:.1%}" for a in LEVELS), self._quantile(LEVELS, count), strict=True))

    def quantile_table(self) -> str:
        """The usual quantiles of each output, as text."""
        columns = self._quantile_columns(MOST_SHOWN)
        return Table("quantiles", self._study.output_names, columns).text()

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

    def _moment_table(self) -> Table:
        columns = {"mean": self.mean, "std": self.std, "input var": self.input_var}
        columns |= {"epistemic var": self.epistemic_var, "noise var": self.noise_var}
        return Table("output", self._study.output_names, columns)

    @override
    def table(self) -> Table:
        table = self._moment_table()
        return table._replace(columns=table.columns | self._quantile_columns(len(self._cov)))

    @override
    def _summary(self) -> str:
        error = "unknown" if np.isnan(self.error) else f"{self.error:.1e} of the std"
        return f"Method: {self.method}; error {error}."

    def __repr__(self) -> str:
        return self._moment_table().text(self._summary(), *self.notes)


def _by_network(
    study: Study, inputs: Inputs, tolerance: float
) -> tuple[Array, Array, str, float] | None:
    """The mean, the covariance, the method and the error."""
    if not (
        (gaussian := inputs.gaussian_moments())
        and (fixed := fixed_network(study, inputs, tolerance))
    ):
        return None
    (network, gap), (mean, cov) = fixed, gaussian
    # A network that is nearly the tolerance away serves only if its moments are exact.
    left = tolerance - gap if 2 * gap < tolerance else None
    with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
        result = network.propagate(mean[None], cov, tolerance=left)
    if result.method == BY_LAYERS:
        return None
    if (error := gap + float(result.error[0])) > tolerance:
        study.note(
            f"Sampling reached an error of {error:.1e}, since {tolerance:g} is out of reach."
        )
    return result.mean[0], result.cov[0], result.method, error


def _by_points(
    study: Study, inputs: Inputs, tolerance: float, seed: int
) -> tuple[Array, Array, str, float]:
    """Likewise. Of a field it has the variances alone, so its time is linear in the outputs."""
    centre = study.mean(inputs.sample(16, "sobol", seed=seed)).mean(axis=0)
    floor = 1e-9 * abs(centre) + 1e-150

    def sums(u: Array, _: object) -> Array:
        """Of the weights, of y, and of its squares or products."""
        x, weights = inputs.weighted_unit(u)
        y = study.mean(x) - centre if len(x) else np.zeros((0, len(centre)))
        weighted = y if weights is None else weights[:, None] * y
        second = np.einsum("ny,ny->y", weighted, y) if study.is_field else weighted.T @ y
        total = len(y) if weights is None else weights.sum()
        return np.vstack([np.full(len(centre), total), weighted.sum(axis=0), second])[None]

    def errors(averages: Array) -> Array:
        """(1, 2, Y): of each output's mean and std, over that std."""
        moments = averages[:, 0, 1:] / (averages[:, 0, :1] + 1e-300)
        second = moments[:, 1] if study.is_field else np.diagonal(moments[:, 1:], 0, 1, 2)
        stds = np.sqrt(np.maximum(second - moments[:, 0] ** 2, 0))
        unit = stds.mean(axis=0) + floor
        return np.asarray([[error_of(moments[:, 0]), error_of(stds)]] / unit)

    def model_errors() -> Array | float:
        x = inputs.sample(256, "sobol", seed=seed)
        unit = study.mean(x).std(axis=0) + floor

        def estimate(function: Rows) -> Array:
            y = np.reshape(function(x), (len(x), -1))
            return np.array([y.mean(axis=0) / unit, y.std(axis=0) / unit])

        return model_error(study, seed, estimate)

    # A surrogate's cost grows with its outputs, and a curve's dead end hardly varies. So many
    # outputs are treated as a field's once they are slow.
    haste = 1 if study.is_field else min(len(centre), MOST_POINTS // FIELD_POINTS)
    goal = Goal(study, tolerance, errors, model_errors, haste, FIELD_SHARE)
    block, most = (
        min(8192, 2**23 // len(centre) + 1),
        FIELD_POINTS if study.is_field else MOST_POINTS,
    )
    averages, n = refine(sums, len(inputs), seed, goal, most, block=block, least=128)
    total, first, *second = averages.mean(axis=0)[0]
    first, second = first / total, np.array(second) / total
    cov = second[0] - first**2 if study.is_field else second - np.outer(first, first)
    each, var = errors(averages).max(axis=(0, 1)), cov if study.is_field else np.diag(cov)
    each = with_unseen(each, goal.unseen(study.mean, inputs, each, var, n))
    if (error := study.worst(each)) > tolerance:
        study.note(
            f"The error is above {tolerance:g} of the std for {np.sum(each > tolerance):,} of the "
            f"outputs, and {each.max():.1e} for {study.output_names[int(each.argmax())]}. "
            + GAVE_UP
        )
    return centre + first, cov, BY_POINTS, error


def _border_error(study: Study, inputs: Inputs, seed: int) -> float:
    """Of a mean or a std, over that std: how far it moves among the regions in which the simulator
    may work. A field's comes from evenly spaced outputs."""
    if not study.has_border:
        return 0
    x = inputs.within(None).sample(4096, "sobol", seed=seed)
    outputs = slice(None, None, 1 + (study.model.n_outputs - 1) // MOST_OUTPUTS)
    regions = study.regions(x)
    x, regions = x[regions.any(axis=1)], regions[regions.any(axis=1)]
    y = np.vstack(
        [
            study.mean(x[rows])[:, outputs].copy()
            for rows in check.slabs(len(x), study.model.n_outputs)
        ]
    )
    weights = regions.T / regions.sum(axis=0).clip(1)[:, None]
    centre = weights[0] @ y
    means = weights @ (y - centre)
    stds = np.sqrt(np.maximum(weights @ (y - centre) ** 2 - means**2, 0))
    moves = np.maximum(abs(means), abs(stds - stds[0]))[1:] / (
        stds[0] + 1e-9 * abs(centre) + 1e-150
    )
    return study.worst(np.quantile(moves, 0.95, axis=0))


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
    model: Model | Function,
    inputs: Inputs,
    *,
    method: Literal["auto", "sampling", "layerwise"] = "auto",
    tolerance: float = 1e-3,
    seed: int = 0,
    progress: bool = True,
) -> Propagation:
    """The distribution of the model's outputs.

    Parameters
    ----------
    model : Model or function
    inputs : Inputs
    method : {"auto", "sampling", "layerwise"}
        "auto" is the closed form where that is exact, and otherwise scrambled Sobol' points.
        "layerwise" matches moments at each layer.
    tolerance : float
        Of each output's mean and std, over that std.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    Propagation

    Examples
    --------
    >>> inputs = tg.Inputs([stats.norm()] * 2)
    >>> result = tg.propagate(lambda x: 10 + 3 * x[:, 0] + 4 * x[:, 1], inputs)
    >>> print(f"{result.mean:.1f} ± {result.std:.1f}")
    10.0 ± 5.0
    """
    check.one_of(method, "method", ("auto", "sampling", "layerwise"))
    checked_tolerance(tolerance)
    with Study.running("Propagation", model, inputs, progress) as (study, inputs):
        if method == "layerwise":
            size = study.model.n_outputs
            require_memory(
                32.0 * size**2, f"The covariance of {size:,} outputs", "Fit fewer outputs."
            )
            exact = fixed_network(study, inputs, tolerance, most_hidden=1)
            name, error = (CLOSED_FORM, exact[1]) if exact else (BY_LAYERS, np.nan)
            return Propagation(study, inputs, seed, *_layerwise(study, inputs, seed), name, error)
        by_network = method == "auto" and not study.is_field
        found = _by_network(study, inputs, tolerance) if by_network else None
        mean, cov, name, error = found or _by_points(study, inputs, tolerance, seed)
        error = math.hypot(error, _border_error(study, inputs, seed))
        return Propagation(study, inputs, seed, mean, cov, name, error)
