"""What predictions and propagations return."""

import functools
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.types import Array

CLOSED_FORM, BY_POINTS, BY_LAYERS = "closed form", "quasi-Monte Carlo", "layer-wise moments"


def _diagonal_matrices(var: Array) -> Array:
    n, width = var.shape
    require_memory(var.nbytes * width, f"{n:,} covariances of {width:,} outputs", "Use var.")
    cov = np.zeros((n, width, width), var.dtype)
    cov[:, np.arange(width), np.arange(width)] = var
    return cov


def _describe(result: object, *names: str) -> str:
    lines = [
        f"  {name}="
        + np.array2string(getattr(result, name), precision=4, threshold=24, prefix=f"  {name}=")
        for name in names
    ]
    return "\n".join([f"{type(result).__name__}(", *lines, ")"])


class Prediction:
    """A Gaussian for each row and output. Arrays are (n, Y), or (n,) if y was.

    `epistemic_var` is the model's uncertainty about the function, which more data reduce.
    `noise_var` is the scatter of observations about it, which they do not.

    An output that a surrogate fits in logarithms, or within bounds, is Gaussian on that scale. Then
    `mean` is the median, the variances are measured from it, and `interval` is not symmetric.
    """

    __slots__ = ("_cov", "_outcomes", "epistemic_var", "mean", "noise_var")

    def __init__(
        self,
        mean: Array,
        epistemic_var: Array,
        noise_var: Array,
        *,
        cov: Callable[[], Array] | None = None,
        outcomes: Callable[[Any, bool], Array] | None = None,
    ) -> None:
        """`cov` computes the covariances, unless the outputs are independent, and `outcomes`
        serves `at_score`, unless they are Gaussian."""
        self._cov, self._outcomes = cov, outcomes
        self.mean = mean
        self.epistemic_var = epistemic_var
        self.noise_var = noise_var

    @property
    def var(self) -> Array:
        return self.epistemic_var + self.noise_var

    @property
    def std(self) -> Array:
        return np.sqrt(self.var)

    @property
    def cov(self) -> Array:
        """(n, Y, Y). Sampled networks correlate their outputs; for the others it is diagonal."""
        if self._cov is not None:
            return self._cov()
        return _diagonal_matrices(self.var if self.mean.ndim == 2 else self.var[:, None])

    def at_score(self, score: Any, noise: bool = True) -> Array:
        """The values at a standard normal score.

        Parameters
        ----------
        score : float or ndarray
            It broadcasts against `mean`. At 1.96, the result is the 97.5% quantile.
        noise : bool
            Whether of a new observation, or of the noise-free function.
        """
        if self._outcomes is not None:
            return self._outcomes(score, noise)
        return np.asarray(self.mean + score * np.sqrt(self.var if noise else self.epistemic_var))

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """The central interval that holds a new observation with the probability `level`."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
        score = NormalDist().inv_cdf((1 - level) / 2)
        return self.at_score(score), self.at_score(-score)

    def __repr__(self) -> str:
        return _describe(self, "mean", "std")


class Moments:
    """The noise-free output under Gaussian inputs.

    `mean`, `var` and `std` are (n, Y), `cov` is (n, Y, Y), and `cross_cov`, between inputs and
    outputs, is (n, X, Y). If they were asked for, `layers` has the same for each layer's units.

    `method` is "closed form", "quasi-Monte Carlo" or "layer-wise moments". `error` (n,) bounds that
    of each output's mean and std, at 95% and over the std. It is NaN for layer-wise moments, whose
    error is unknown.
    """

    layers: tuple[Moments, ...] = ()

    def __init__(
        self,
        mean: Array,
        var: Array,
        cov: Array | None,
        cross_cov: Array,
        method: str = BY_LAYERS,
        error: Array | None = None,
    ) -> None:
        self.method = method
        if error is not None:
            self.error = error
        self.mean = mean
        self.var = var
        self.cross_cov = cross_cov
        if cov is not None:
            self.cov = cov

    @property
    def std(self) -> Array:
        return np.sqrt(self.var)

    def _add_variance(self, added: Array) -> None:
        """That is independent of all else."""
        self.var = self.var + added
        if "cov" in vars(self):
            np.einsum("ijj->ij", self.cov)[...] += added

    @functools.cached_property
    def error(self) -> Array:
        return np.full(len(self.mean), 0.0 if self.method == CLOSED_FORM else np.nan)

    @functools.cached_property
    def cov(self) -> Array:
        return _diagonal_matrices(self.var)

    def __repr__(self) -> str:
        return _describe(self, "mean", "std")
