"""One input's distribution, behind one interface whichever library it came from."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.special import ndtr, ndtri

from tagi_cy._utils.types import Array
from tagi_cy.studies._categorical import Categorical
from tagi_cy.studies._empirical import Empirical

type Curve = Callable[[Any], Any]


class Marginal:
    """`affine` is (mean, std) if it is Gaussian or fixed. A discrete one has either its `values`,
    or is `integer` and takes every whole step between its ends."""

    def __init__(self, given: Any, name: str = "A marginal") -> None:
        self.given = given = Categorical([given]) if isinstance(given, str | bool) else given
        family = getattr(given, "dist", given)
        # By class, since a distribution's name is whatever its user chose.
        kinds = {kind.__name__ for kind in type(family).__mro__ if "scipy" in kind.__module__}
        self.affine: tuple[float, float] | None = None
        self.lower: Curve
        self.upper: Curve
        self.cdf: Curve
        if isinstance(given, numbers.Real):
            self.affine = float(given), 0.0
        elif lower := getattr(given, "icdf", None) or getattr(given, "ppf", None):
            upper = getattr(given, "iccdf", None) or getattr(given, "isf", None)
            self.lower, self.upper, self.cdf = lower, upper or (lambda q: lower(1 - q)), given.cdf
        else:
            advice = " Pass samples as Empirical(samples)." * hasattr(given, "__len__")
            raise TypeError(
                f"{name} must be a scipy.stats distribution, a Categorical, an Empirical or a "
                f"fixed value, not {type(given).__name__}.{advice}"
            )
        try:
            with np.errstate(invalid="ignore"):
                centre = self.affine or self.lower(0.5)
        except TypeError:  # a family without its parameters
            centre = np.nan
        if np.size(centre) != 1 + bool(self.affine) or not np.isfinite(centre).all():
            raise ValueError(
                f"{name} must be one distribution with valid parameters, or for an input that "
                "does not vary, a finite number."
            )
        if kinds & {"norm_gen", "Normal"}:
            std = given.std() if hasattr(given, "std") else given.standard_deviation()
            self.affine = float(given.mean()), float(std)
        if kinds & {"uniform_gen", "Uniform"}:  # SciPy's own checks take ten times as long as these
            low, high = given.support()
            self.lower = lambda q: low + (high - low) * q
            self.upper = lambda q: high - (high - low) * q
            self.cdf = lambda x: np.clip((x - low) / (high - low), 0, 1)
        self.values: Array | None = None
        if isinstance(given, Categorical):
            self.values = given.codes
        elif isinstance(given, Empirical) and given.discrete:
            self.values = np.unique(given.samples)
        elif "rv_sample" in kinds:
            self.values = (family.xk + (given.support()[0] - family.xk[0]))[family.pk > 0] * 1.0
        self.integer = self.values is None and bool(kinds & {"rv_discrete", "DiscreteDistribution"})

    @classmethod
    def gaussian(cls, mean: float, std: float) -> Marginal:
        marginal = cls(mean)
        marginal.affine = mean, std
        return marginal

    def __reduce__(self) -> tuple[Any, ...]:
        """Its curves may be closures, so a copy makes them anew."""
        return Marginal, (self.given,), {"affine": self.affine}

    def fixed_at(self, value: float) -> Marginal:
        """A category keeps its label."""
        return Marginal(self.given.only(value) if isinstance(self.given, Categorical) else value)

    @property
    def discrete(self) -> bool:
        return self.integer or self.values is not None

    def value(self, score: Array) -> Array:
        """At those normal scores."""
        if self.affine:
            return self.affine[0] + self.affine[1] * score
        value = np.array(self.lower(ndtr(score.clip(-30, 4))), float)
        if (far := score > 4).any():  # where probabilities near one would lose their digits
            most = 30 if hasattr(self.given, "isf") and not self.discrete else 8
            value[far] = self.upper(ndtr(-score[far].clip(max=most)))
        return value

    def quantile(self, level: Array) -> Array:
        return self.value(ndtri(level)) if self.affine else np.asarray(self.lower(level), float)

    def level(self, value: Array) -> Array:
        if self.affine:
            return np.asarray(ndtr((value - self.affine[0]) / (self.affine[1] + 1e-300)))
        return np.asarray(self.cdf(value), float)

    def score(self, value: float) -> float:
        """For a discrete one, in the middle of that value's share."""
        if self.affine:
            return (value - self.affine[0]) / (self.affine[1] or np.inf)
        if isinstance(self.given, Categorical):
            return float(ndtri(self.given.middle(value)))
        below = value - 1e-9 * np.ptp(self.ends) * self.discrete
        return float(np.clip(ndtri((self.cdf(value) + self.cdf(below)) / 2), -8, 8))

    @functools.cached_property
    def support(self) -> Array:
        """Its ends, cut at eight normal scores where it has none."""
        return self._support_or(8)

    @functools.cached_property
    def ends(self) -> Array:
        """Its support, or its 0.1% and 99.9% points where that is endless."""
        return self._support_or(3.09)

    @property
    def bounded(self) -> bool:
        return bool(np.all(self.ends == self.support))

    def _support_or(self, score: float) -> Array:
        if self.values is not None:
            return np.array([self.values.min(), self.values.max()])
        if not self.affine and hasattr(self.given, "support"):
            ends = np.array(self.given.support(), float)
            if np.isfinite(ends).all():
                return ends
        return self.value(np.array([-score, score]))

    @functools.cached_property
    def count(self) -> float:
        """How many values a discrete one has within its `ends`; zero for another."""
        if self.values is not None:
            return len(self.values)
        return float(np.ptp(self.ends) + 1) * self.integer

    def across(self, unit: Array) -> Array:
        """Evenly between its `ends`, with an equal part for each discrete value."""
        low, high = self.ends
        if not self.discrete:
            return np.asarray(np.where(unit == 1, high, low + unit * (high - low)))
        places = np.floor(unit * self.count).clip(0, self.count - 1)
        return np.asarray(low + places) if self.values is None else self.values[places.astype(int)]

    def place(self, value: Array) -> Array:
        """The inverse of `across`, in the middle of a discrete value's part."""
        low, high = self.ends
        if self.values is not None:
            order = np.argsort(self.values)
            edges = (self.values[order][1:] + self.values[order][:-1]) / 2
            return np.asarray((order[np.searchsorted(edges, value)] + 0.5) / self.count)
        return np.asarray((value - low + self.integer / 2) / (high - low + self.integer or np.inf))
