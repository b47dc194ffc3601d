"""The result of `infer_inputs`."""

from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import chdtrc

from tagi_cy._utils.design import Design
from tagi_cy._utils.types import Array
from tagi_cy.studies._likelihood import Likelihood
from tagi_cy.studies._result import Result, Table, plain

LEAST_P_VALUE = 1e-4
LEAST_MODE = 0.005  # of the probability
LEVELS = 0.025, 0.5, 0.975


class Mode(NamedTuple):
    weight: float
    mean: Array
    std: Array


class Inference(Result):
    """The posterior of the inputs, from `infer_inputs`.

    Attributes
    ----------
    names : tuple of str
    mean, std, cov : ndarray
        (X,) and (X, X). They are NaN for categories of text, which have `probabilities`. An input
        that was fixed at several settings stands at the first.
    samples : ndarray
        (n, X), of equal weight, and with labels for categorical inputs.
    noise_std : ndarray
        (n, U): the samples of the noise levels that were unknown.
    probabilities : dict
        For each categorical input by name, those of its labels.
    modes : list of Mode
        The `weight`, `mean` and `std` of each separate part of the posterior, heaviest first.
    effective_size : float
        The number of independent samples that would give the moments as well.
    p_value : float
        The check of the fit: the chance of a misfit as large, if the model, the prior and the
        noise were right.
    method : str
        "Gaussian conditioning" or "sequential Monte Carlo".
    converged, reachable, unique : bool
        Whether the samples are enough, `p_value` is above 1e-4, and there is one mode.
    """

    _facts = (
        *("method", "effective_size", "p_value", "converged", "reachable", "unique"),
        *("cov", "probabilities"),
    )

    def __init__(
        self,
        likelihood: Likelihood,
        states: Array,
        modes: np.ndarray,
        method: str,
        effective_size: float,
        converged: bool,
    ) -> None:
        study, prior, u = likelihood.study, likelihood.prior, states[:, :-3]
        self.method, self.effective_size, self.converged = method, effective_size, converged
        self.names, self.notes, self.failing = tuple(study.input_names), study.notes, study.failing
        x, self.noise_std = likelihood.inputs(u)[0], likelihood.noise_stds(u)
        self.samples = Design.of(prior.labelled(x), prior.names)
        self._noise_names, self.probabilities = likelihood.noise.names, {}
        self._x = x.copy()
        for k, marginal in prior.categorical.items():
            labels = np.array(marginal.labels, object)[marginal.probabilities > 0]
            shares = np.mean(x[:, k, None] == marginal.codes, axis=0).tolist()
            if len(labels) > 1:
                self.probabilities[self.names[k]] = dict(zip(labels, shares, strict=True))
            self._x[:, k] *= np.nan if any(isinstance(a, str) for a in labels) else 1
        moves = self._x - self._x[0]
        self.mean, self.cov = (
            self._x[0] + moves.mean(axis=0),
            np.atleast_2d(np.cov(moves.T, bias=True)),
        )
        self.std = np.sqrt(np.diag(self.cov))
        shares = np.bincount(modes) / len(modes)
        self.modes = [
            Mode(float(shares[k]), self._x[modes == k].mean(axis=0), moves[modes == k].std(axis=0))
            for k in np.argsort(-shares)[: np.sum(shares >= LEAST_MODE)]
        ]
        # With a linear model, this is χ² of as many degrees of freedom as there are measurements.
        # Far in an endless prior's tail is a misfit too, but near the end of a range is none.
        endless = [not prior.marginals[k].bounded for k in likelihood.free]
        misfit = states[:, -1].mean() + np.sum(
            np.mean(u**2, axis=0)[: len(endless)] - 1, where=endless
        )
        self.p_value = float(chdtrc(len(likelihood.target), max(float(misfit), 0.0)))
        self.reachable, self.unique = self.p_value > LEAST_P_VALUE, len(self.modes) == 1
        if not self.reachable:
            study.note(
                "The target is out of reach: no likely inputs give it within the noise. If that "
                'may be larger, pass noise_std="unknown".'
            )
        if not self.unique:
            weights = ", ".join(f"{mode.weight:.2f}" for mode in self.modes)
            study.note(
                f"The posterior has {len(self.modes)} modes, of weights {weights}, so its mean may "
                "be an unlikely point. See its modes and samples."
            )
        study.check_range(x, "the posterior's samples")

    def quantile(self, levels: ArrayLike) -> Array:
        """Each input's posterior quantiles.

        Parameters
        ----------
        levels : float or array_like
            Between 0 and 1.

        Returns
        -------
        ndarray of shape (X,) or (levels, X)
        """
        return np.asarray(np.quantile(self._x, np.asarray(levels, float), axis=0))

    @override
    def table(self) -> Table:
        noise = self.noise_std
        columns = {
            "mean": np.append(self.mean, noise.mean(0)),
            "std": np.append(self.std, noise.std(0)),
        }
        quantiles = np.quantile(np.hstack([self._x, noise]), LEVELS, axis=0)
        columns |= {f"{level:.1%}": row for level, row in zip(LEVELS, quantiles, strict=True)}
        return Table("input", [*self.names, *self._noise_names], columns)

    @override
    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"modes": plain([mode._asdict() for mode in self.modes])}

    @override
    def _summary(self) -> str:
        lines = [
            f"{name}: " + ", ".join(f"{label} {share:.3f}" for label, share in shares.items())
            for name, shares in self.probabilities.items()
        ]
        size = f"{self.effective_size:,.0f} effective samples"
        return "\n".join(
            [*lines, f"Method: {self.method}; {size}. The fit's p-value is {self.p_value:.2g}."]
        )
