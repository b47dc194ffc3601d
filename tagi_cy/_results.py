"""What predictions and propagations return."""

import functools
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils.types import Array
from tagi_cy._utils.validation import whole_number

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
    """A Gaussian for each row and output.

    An output that a surrogate fits in logarithms, or within bounds, is Gaussian on that scale. Then
    `mean` is the median, the variances are measured from it, and `interval` is not symmetric.

    Parameters
    ----------
    mean : ndarray of shape (n, Y) or (n,)
        The expected outputs.
    epistemic_var : ndarray
        The model's uncertainty about the function, which more data reduce.
    noise_var : ndarray
        The scatter of observations about it, which they do not.
    cov, outcomes, shared : callable, optional
        How the library's own models supply a covariance, quantiles and shared errors on demand.

    Examples
    --------
    >>> p = tg.Prediction(np.array([10.0]), np.array([9.0]), np.array([16.0]))
    >>> p.std, np.round(p.interval(0.95), 1).ravel()
    (array([5.]), array([ 0.2, 19.8]))
    """

    __slots__ = ("_cov", "_outcomes", "_shared", "epistemic_var", "mean", "noise_var")

    def __init__(
        self,
        mean: Array,
        epistemic_var: Array,
        noise_var: Array,
        *,
        cov: Callable[[], Array] | None = None,
        outcomes: Callable[[Any, bool], Array] | None = None,
        shared: tuple[Array, Array] | None = None,
    ) -> None:
        """Unless the outputs are independent, `cov` computes the covariances, or `shared` has the
        modes (K, Y) of their correlation and the share (n, Y) of each variance that follows it.
        `outcomes` serves `at_score`, unless they are Gaussian."""
        self._cov, self._outcomes, self._shared = cov, outcomes, shared
        self.mean = mean
        self.epistemic_var = epistemic_var
        self.noise_var = noise_var

    @property
    def var(self) -> Array:
        """The variance of a new observation: the epistemic one and the noise together."""
        return self.epistemic_var + self.noise_var

    @property
    def std(self) -> Array:
        """The square root of `var`."""
        return np.sqrt(self.var)

    @property
    def _table(self) -> Array:
        return self.var if self.mean.ndim == 2 else self.var[:, None]

    @property
    def cov(self) -> Array:
        """(n, Y, Y). Surrogates and sampled networks correlate their outputs."""
        if self._cov is not None:
            return self._cov()
        cov = _diagonal_matrices(self.cov_diag)
        if self._shared is not None:
            cov += (factor := self.cov_factor) @ factor.transpose(0, 2, 1)
        return cov

    @property
    def cov_factor(self) -> Array:
        """(n, Y, K): `cov` is this times its transpose, plus the diagonal `cov_diag`."""
        if self._cov is not None:
            values, vectors = np.linalg.eigh(self._cov())
            return np.asarray(vectors * np.sqrt(values.clip(0))[:, None])
        if self._shared is None:
            return np.zeros((*self._table.shape, 0))
        modes, share = self._shared
        require_memory(8.0 * len(share) * modes.size, "The covariances' factors", "Use fewer rows.")
        return np.asarray(np.sqrt(share * self._table)[..., None] * modes.T)

    @property
    def cov_diag(self) -> Array:
        """(n, Y): the variance that an output shares with no other."""
        share = self._shared[1] if self._shared else self._cov is not None
        return np.asarray((1 - share) * self._table)

    def sample(self, n: int = 1000, *, seed: int = 0) -> Array:
        """New observations, whose outputs are correlated as in `cov`. Rows are independent.

        Parameters
        ----------
        n : int
            The number of samples of each row.
        seed : int

        Returns
        -------
        ndarray
            (n, rows, Y), or (n, rows). The quantiles of their sums or maxima over the last axis
            give an interval for the sum or the maximum of a field.
        """
        n, rng, var = whole_number(n, "n"), np.random.default_rng(seed), self._table
        require_memory(32.0 * n * var.size, f"{n:,} samples", "Use fewer samples or rows.")
        std, factor = np.sqrt(var) + 1e-300, self.cov_factor
        shared = rng.normal(size=(len(var), n, factor.shape[2])) @ factor.transpose(0, 2, 1)
        moves = shared.transpose(1, 0, 2) + np.sqrt(self.cov_diag) * rng.normal(
            size=(n, *var.shape)
        )
        return self.at_score((moves / std).reshape(n, *self.mean.shape))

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
        """The central interval for a new observation.

        Parameters
        ----------
        level : float, default 0.95
            The probability that it holds the observation.

        Returns
        -------
        low, high : ndarray
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
        score = NormalDist().inv_cdf((1 - level) / 2)
        return self.at_score(score), self.at_score(-score)

    def __repr__(self) -> str:
        return _describe(self, "mean", "std")


class Moments:
    """The moments of the noise-free output under Gaussian inputs.

    Attributes
    ----------
    mean, var : ndarray of shape (n, Y)
        Of each output at each point.
    cross_cov : ndarray of shape (n, X, Y)
        The covariance between inputs and outputs.
    method : str
        "closed form", "quasi-Monte Carlo" or "layer-wise moments".
    layers : tuple of Moments
        The same for each layer's units, if they were asked for.

    Examples
    --------
    >>> net = tg.Network([tg.Gather([0, 0])], input_shape=(1,))
    >>> net.propagate([1], std=2).cov[0].tolist()
    [[4.0, 4.0], [4.0, 4.0]]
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
        """(n, Y): the square root of ``var``."""
        return np.sqrt(self.var)

    def _add_variance(self, added: Array) -> None:
        """That is independent of all else."""
        self.var = self.var + added
        if "cov" in vars(self):
            np.einsum("ijj->ij", self.cov)[...] += added

    @functools.cached_property
    def error(self) -> Array:
        """(n,): a 95% bound on the error of each point's worst mean or std, over that std.

        It is NaN for layer-wise moments, whose error is unknown.
        """
        return np.full(len(self.mean), 0.0 if self.method == CLOSED_FORM else np.nan)

    @functools.cached_property
    def cov(self) -> Array:
        """(n, Y, Y): the outputs' covariance."""
        return _diagonal_matrices(self.var)

    def __repr__(self) -> str:
        return _describe(self, "mean", "std")
