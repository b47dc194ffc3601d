"""The inputs' joint distribution."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import ndtr, ndtri
lazy from scipy.stats import qmc

from tagi_cy._core.categories import Categories
from tagi_cy._core.propagation import read_covariance
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import sobol_engine, square_root, unit_points
from tagi_cy._utils.types import Array, Names
from tagi_cy.studies._categorical import Categorical


class _Marginal:
    """One input as a function of its normal score. `affine` is (mean, std) if it is Gaussian."""

    def __init__(self, given: Any) -> None:
        self.given = given = Categorical([given]) if isinstance(given, str | bool) else given
        kinds = type(getattr(given, "dist", given)).__mro__
        self.integer = any(k.__name__ in ("rv_discrete", "DiscreteDistribution") for k in kinds)
        self.affine: tuple[float, float] | None = None
        family = getattr(getattr(given, "dist", None), "name", type(given).__name__)
        if isinstance(given, numbers.Real):
            self.affine = float(given), 0.0
        elif hasattr(given, "icdf"):  # SciPy's newer interface
            self.lower, self.upper, self.cdf = given.icdf, given.iccdf, given.cdf
            if family in ("Normal", "StandardNormal"):
                self.affine = float(given.mean()), float(given.standard_deviation())
        elif hasattr(given, "ppf"):
            self.lower, self.upper, self.cdf = given.ppf, given.isf, given.cdf
            if family == "norm":
                self.affine = float(given.mean()), float(given.std())
        else:
            raise TypeError(
                f"A marginal must be a scipy.stats distribution, Categorical or value: {given!r}."
            )
        if family in ("uniform", "Uniform"):  # SciPy's own checks take ten times as long as these
            low, high = given.support()
            self.lower = lambda q: low + (high - low) * q
            self.upper = lambda q: high - (high - low) * q
        centre = self.affine or self.lower(0.5)
        if np.size(centre) != 1 + bool(self.affine) or not np.isfinite(centre).all():
            raise ValueError("A marginal must be one distribution with valid parameters.")

    def value(self, score: Array) -> Array:
        if self.affine:
            return self.affine[0] + self.affine[1] * score
        value = np.array(self.lower(ndtr(score.clip(-30, 4))), float)
        if (far := score > 4).any():  # where probabilities near one would lose their digits
            value[far] = self.upper(ndtr(-score[far].clip(max=30)))
        return value

    def quantile(self, level: Array) -> Array:
        return self.value(ndtri(level)) if self.affine else np.asarray(self.lower(level), float)

    def score(self, value: float) -> float:
        if self.affine:
            return (value - self.affine[0]) / (self.affine[1] or np.inf)
        return float(np.clip(ndtri(self.cdf(value)), -8, 8))


@final
class Inputs:
    """Marginals joined by a Gaussian copula.

    `marginals` is a list, or a dict by name, of scipy.stats distributions, `Categorical` ones and
    fixed values. `correlation` is that of their normal scores; without it they are independent.
    """

    def __init__(
        self, marginals: Sequence[Any] | Mapping[str, Any], correlation: ArrayLike | None = None
    ) -> None:
        self.names: Names = None
        self._coded = False  # whether samples have a model's numbers in place of labels
        if isinstance(marginals, Mapping):
            self.names, marginals = tuple(marginals), list(marginals.values())
        self._marginals = [_Marginal(marginal) for marginal in marginals]
        width = check.whole_number(len(self._marginals), "The number of marginals")
        # The normal scores are shift + u · factor, for independent standard normal u.
        self._shift: Array = np.zeros(width)
        self._factor: Array | None = None
        if correlation is not None:
            matrix = read_covariance(correlation, 1, width, self.names)[0]
            if not np.allclose(np.diag(matrix), 1, atol=1e-6):
                raise ValueError("correlation must have ones on its diagonal.")
            if np.abs(matrix - np.diag(np.diag(matrix))).max() > 0:
                self._factor = square_root(matrix)

    @classmethod
    def gaussian(
        cls, mean: ArrayLike, cov: ArrayLike, names: Sequence[str] | None = None
    ) -> Inputs:
        """A multivariate Gaussian, which may be singular. A series for `mean` gives the names."""
        labels = tuple(getattr(mean, "keys", tuple)() if names is None else names)
        given = labels if labels and all(isinstance(label, str) for label in labels) else None
        centre = check.as_doubles(mean, "mean").ravel()
        if given and len(set(given)) != len(centre):
            raise ValueError(f"names must be {len(centre)} different names.")
        matrix = read_covariance(cov, 1, len(centre), given)[0]
        std = np.sqrt(np.diag(matrix))
        correlation = matrix / np.outer(*[np.where(std > 0, std, 1)] * 2)
        np.fill_diagonal(correlation, 1)
        inputs = cls(centre.tolist(), correlation)
        for marginal, pair in zip(inputs._marginals, zip(centre, std, strict=True), strict=True):
            marginal.affine = float(pair[0]), float(pair[1])
        inputs.names = given
        return inputs

    def __len__(self) -> int:
        return len(self._marginals)

    @property
    def independent(self) -> bool:
        return self._factor is None

    def gaussian_moments(self) -> tuple[Array, Array] | None:
        """The mean and covariance, if the inputs are Gaussian."""
        if not all(marginal.affine for marginal in self._marginals):
            return None
        mean, std = np.array([marginal.affine for marginal in self._marginals]).T
        root = np.diag(std) if self._factor is None else self._factor * std
        return mean + std * self._shift, root.T @ root

    def from_normal(self, u: Array) -> Array:
        """The inputs (n, X) at independent standard normal coordinates (n, X)."""
        scores = u if self._factor is None else self._shift + u @ self._factor
        columns = zip(self._marginals, scores.T, strict=True)
        return np.column_stack([marginal.value(score) for marginal, score in columns])

    def from_unit(self, levels: Array) -> Array:
        """The inputs (n, X) at independent uniform coordinates, between 0 and 1."""
        if self._factor is not None:
            return self.from_normal(ndtri(levels))
        columns = zip(self._marginals, levels.T, strict=True)
        return np.column_stack([marginal.quantile(level) for marginal, level in columns])

    def box(self) -> Array:
        """(2, X): each input's support, or its 0.1% and 99.9% points where that is endless."""
        ends = []
        for marginal in self._marginals:
            quantiles = marginal.value(np.array([-3.09, 3.09]))
            support = quantiles if marginal.affine else np.array(marginal.given.support(), float)
            ends.append(support if np.isfinite(support).all() else quantiles)
        return np.transpose(ends)

    @property
    def categorical(self) -> dict[int, Categorical]:
        """Those marginals, by position."""
        return {
            k: m.given for k, m in enumerate(self._marginals) if isinstance(m.given, Categorical)
        }

    def level_counts(self) -> Array:
        """(X,): how many values a categorical or integer input has in `box`, and otherwise zero."""
        spans, counts = np.ptp(self.box(), axis=0), np.zeros(len(self))
        for k, marginal in enumerate(self._marginals):
            counts[k] = (
                len(self.categorical[k].codes)
                if k in self.categorical
                else marginal.integer * (spans[k] + 1)
            )
        return counts

    def from_box(self, unit: Array) -> Array:
        """The inputs (n, X) at points of the unit cube that is stretched over `box`. Categories and
        integers each get an equal part of their side."""
        (low, high), counts = self.box(), self.level_counts()
        places = np.minimum(np.floor(unit * counts), counts - 1).clip(0)
        x = low + np.where(counts > 0, places, unit * (high - low))
        for k, marginal in self.categorical.items():
            x[:, k] = marginal.codes[places[:, k].astype(int)]
        return np.asarray(x)

    def labelled(self, x: Array) -> Any:
        """Rows with labels in place of their codes: an array of objects, unless all are numbers."""
        if all(type(a) in (int, float) for m in self.categorical.values() for a in m.labels):
            return x
        result = x.astype(object)
        for k, marginal in self.categorical.items():
            labels = np.array(marginal.labels, object)[marginal.probabilities > 0]
            result[:, k] = labels[(x[:, k, None] == marginal.codes).argmax(axis=1)]
        return result

    def coded_for(self, categories: Categories, names: Sequence[str]) -> Inputs:
        """With the numbers that stand for the labels in a model of those categories."""
        result = copy.copy(self)
        result._marginals, result._coded = list(self._marginals), True
        for k, (marginal, name) in enumerate(zip(self._marginals, names, strict=True)):
            given = marginal.given
            if k in categories:
                if marginal.affine and not marginal.affine[1]:
                    given = Categorical([given])
                if not isinstance(given, Categorical):
                    raise ValueError(
                        f"{name} is categorical, so its marginal must be a Categorical."
                    )
                result._marginals[k] = _Marginal(given.coded_as(categories[k], name))
            elif isinstance(given, Categorical) and any(isinstance(a, str) for a in given.labels):
                raise ValueError(f"The model takes numbers for {name}, not {given}.")
        return result

    def sample(
        self, n: int, method: Literal["lhs", "sobol", "random"] = "lhs", *, seed: int = 0
    ) -> Any:
        """A design (n, X): a Latin hypercube, scrambled Sobol' points, or plain random ones. With
        categories of text or booleans, it is an array of objects that has their labels."""
        x = self._design(n, method, seed)
        return x if self._coded else self.labelled(x)

    def _design(self, n: int, method: str, seed: int) -> Array:
        check.one_of(method, "method", ("lhs", "sobol", "random"))
        n, rng = check.whole_number(n, "n"), np.random.default_rng(seed)
        if method == "random":
            return self.from_normal(rng.normal(size=(n, len(self))))
        if method == "lhs":
            return self.from_unit(unit_points(qmc.LatinHypercube(len(self), seed=rng), n))
        points = unit_points(sobol_engine(len(self), rng), 1 << (n - 1).bit_length())
        return self.from_unit(points[:n])

    def in_order(self, names: Sequence[str]) -> Inputs:
        if missing := [name for name in names if name not in (self.names or ())]:
            raise ValueError(f"inputs lacks the column {', '.join(map(repr, missing))}.")
        order = [(self.names or ()).index(name) for name in names]
        result = copy.copy(self)
        result.names, result._marginals = tuple(names), [self._marginals[k] for k in order]
        result._shift = self._shift[order]
        if self._factor is not None:
            result._factor = square_root(self._factor[:, order].T @ self._factor[:, order])
        return result

    def given(self, values: Mapping[int, float]) -> Inputs:
        """The distribution once the inputs at these positions are known."""
        result, known = copy.copy(self), list(values)
        result._marginals = [
            _Marginal(float(values[k])) if k in values else marginal
            for k, marginal in enumerate(self._marginals)
        ]
        if self._factor is not None and known:
            scores = np.array([self._marginals[k].score(values[k]) for k in known])
            cov = self._factor.T @ self._factor
            gain = cov[:, known] @ np.linalg.pinv(cov[np.ix_(known, known)])
            result._shift = self._shift + gain @ (scores - self._shift[known])
            result._factor = square_root(cov - gain @ cov[known])
        return result

    def __repr__(self) -> str:
        kind = "independent" if self.independent else "correlated"
        return f"Inputs({len(self)} {kind}{': ' + ', '.join(self.names) if self.names else ''})"
