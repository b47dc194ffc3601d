"""The distribution of measured samples."""

from typing import final

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array


@final
class Empirical:
    """A marginal of `Inputs` that follows measured samples.

    Its quantiles are interpolated between the sorted samples, so it has their mean, and never
    leaves their range. Samples of an integer type give just their own values.

    Parameters
    ----------
    samples : array_like
        (n,) finite numbers.

    Examples
    --------
    >>> tg.Inputs({"load": tg.Empirical([4.1, 5.3, 4.8, 6.0])}).box().tolist()
    [[4.1], [6.0]]
    """

    def __init__(self, samples: ArrayLike) -> None:
        given = check.as_numbers(samples, "samples")
        if given.size == 0 or given.size != len(np.atleast_1d(given)):
            raise ValueError(f"samples must have the shape (n,), not {given.shape}.")
        self.discrete = given.dtype.kind != "f"
        self.samples: Array = given.astype(float).ravel()
        check.require_finite(self.samples[:, None], "samples")
        self.samples.sort()
        self._levels = (np.arange(given.size) + 0.5) / given.size

    def ppf(self, level: Array) -> Array:
        if not self.discrete:
            return np.asarray(np.interp(level, self._levels, self.samples))
        n = len(self.samples)
        return self.samples[np.minimum(np.multiply(level, n).astype(int), n - 1)]

    def cdf(self, value: Array) -> Array:
        if self.discrete:
            return np.asarray(np.searchsorted(self.samples, value, "right") / len(self.samples))
        return np.asarray(np.interp(value, self.samples, self._levels, 0, 1))

    def support(self) -> tuple[float, float]:
        return float(self.samples[0]), float(self.samples[-1])

    def __repr__(self) -> str:
        low, high = self.support()
        return f"Empirical({len(self.samples):,} samples from {low:g} to {high:g})"
