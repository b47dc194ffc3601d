"""Scales the predicted variances to the residuals of rows that were held out."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from tagi_cy._utils.types import Array, State
from tagi_cy.surrogate.data import TINY, Data, HeldOut
from tagi_cy.surrogate.folds import group_equal_rows
from tagi_cy.surrogate.noise_shape import NoiseShape

LEVELS = np.array([0.85, 0.89, 0.92, 0.95])
NORMAL_QUANTILES = np.array([[NormalDist().inv_cdf((1 + level) / 2)] for level in LEVELS])

PRIOR_RESIDUALS = 20
FLAT = 0.03  # of the error beyond the noise is the same everywhere, so no point is taken as certain


class Final(NamedTuple):
    """Of the members that have seen every row, for each output."""

    noise: Array  # the variance that they arrived at
    gain: Array  # the error to expect of them, over that of the blind ones
    distinct: Array  # the share of their variance that counts nothing twice


@dataclass(frozen=True)
class Calibration:
    epistemic: Array  # (Y,): the factor on the posterior's variance
    noise: Array  # (Y,): the mean noise variance
    shape: NoiseShape | None
    flat: Array  # (Y,): an epistemic variance that is the same everywhere

    def epistemic_var(self, var: Array) -> Array:
        return self.epistemic * var + self.flat

    def noise_at(self, x: Array) -> Array:
        if self.shape is None:
            return np.broadcast_to(self.noise, (len(x), len(self.noise)))
        return self.noise * self.shape(x)

    def description(self) -> State:
        """For the exported C."""
        fields: State = {"epistemic": self.epistemic, "flat": self.flat, "noise": self.noise}
        return fields | (self.shape.description() if self.shape else {})

    def state(self) -> State:
        return vars(self) | {"shape": self.shape and self.shape.state()}

    @classmethod
    def from_state(cls, state: State) -> Calibration:
        shape = state["shape"] and NoiseShape.from_state(state["shape"])
        return cls(state["epistemic"], state["noise"], shape, state["flat"])


def student_factor(n: int) -> float:
    """On a variance that was estimated from that many residuals, for its 95% interval to hold."""
    return float(stdtrit(max(n - 1, 2), 0.975) / NormalDist().inv_cdf(0.975)) ** 2


def scale_total(squares: Array, var: Array, expected: float | None) -> Array:
    """Each output's factor on `var`. A fit's errors are not Gaussian, so their upper quantiles set
    it. Few residuals often miss the tail, so they raise it towards the `expected` factor as far as
    PRIOR_RESIDUALS more would, and never lower it. If none is expected, Student's factor does."""
    n, quantiles = len(var), np.quantile(np.sqrt(squares / var), LEVELS, axis=0, method="weibull")
    scale = np.mean(quantiles / NORMAL_QUANTILES, axis=0) ** 2
    if expected is None:
        return np.asarray(scale * student_factor(n))
    pull = PRIOR_RESIDUALS / (n + PRIOR_RESIDUALS)
    return np.asarray(np.maximum(scale, scale ** (1 - pull) * expected**pull))


def _scale_epistemic(squares: Array, var: Array, noise: Array) -> tuple[Array, float]:
    """Each output's likeliest a, for residuals of variance a·var + noise, and −2 log likelihood.
    It is pulled towards one, for when the noise hides it. Grids of log a close in on it."""
    best, outputs = np.full(var.shape[1], 9.0), np.arange(var.shape[1])
    for step, count in (3, 4), (1, 2), (0.25, 2):
        logs, costs = best + step * np.arange(-count, count + 1)[:, None], []
        for log in logs:
            total = np.exp(log) * var + noise + TINY
            costs.append(np.sum(squares / total + np.log(total), axis=0) + log**2 / 2)
        best = logs[np.argmin(costs, axis=0), outputs]
    return np.exp(best), np.min(costs, axis=0).sum()


def _flat_share(squares: Array, var: Array, noise: Array) -> float:
    """Learned noise takes up the error that the posterior's variance does not foresee. Known noise
    cannot, so a share of the variance is spread evenly: whichever some rows find likeliest."""
    some = slice(None, None, 1 + len(var) // 2000), slice(None, None, 1 + var.shape[1] // 8)
    squares, var, noise = squares[some], var[some], noise[some]

    def cost(share: float) -> float:
        return _scale_epistemic(squares, var + share * (var.mean(axis=0) - var), noise)[1]

    return min((0.0, 0.1, 0.3, 0.6, 0.9), key=cost)


def _least_scale(rows: Data, var: Array) -> Array:
    """Under known noise a fit may explain nothing, and then has no variance. But n residuals cannot
    tell a variance of noise · √(2/n), their standard error, from none, and even a linear fit would
    leave noise · inputs/n."""
    assert rows.noise is not None
    n, n_inputs = rows.x.shape
    noise = 1 / np.mean(1 / (rows.noise + TINY), axis=0)
    return np.asarray(noise * min((2 / n) ** 0.5, (n_inputs + 1) / n) / var.mean(axis=0))


def _replicate_noise(rows: Data, shape: Array) -> Array:
    """The noise level that repeated inputs show, whatever the model; NaN if there are too few
    to speak for all rows. A row that repeats its output too is a copy, and does not count."""
    group = group_equal_rows(rows.x)
    counts, sums = np.bincount(group), np.zeros((group.max() + 1, rows.y.shape[1]))
    np.add.at(sums, group, rows.y)
    squares = (rows.y - (sums / counts[:, None])[group]) ** 2
    repeats = (1 - 1 / counts[group]) @ (squares > TINY)
    enough = repeats >= max(10, len(group) / 5)
    return np.asarray(
        np.where(enough, np.sum(squares / shape, axis=0) / np.maximum(repeats, 1), np.nan)
    )


def calibrate(
    rows: Data, held: HeldOut, shape: Array, expected: float | None, final: Final | None = None
) -> Calibration:
    """From held-out `rows`, at which the noise has that shape. The result is yet to be given it,
    and is for the `final` members, or else for the blind ones."""
    own_noise, gain, distinct = final or (np.zeros(1), np.ones(1), np.ones(1))
    # A member's noise also stands for its misfit, which is no smaller for a lucky estimate.
    own_noise = np.maximum(own_noise, gain * held.noise.mean(axis=0))
    squares, var = (rows.y - held.mean) ** 2, held.var + TINY
    if rows.noise is not None:
        share = _flat_share(squares, var, rows.noise)
        flat = share * var.mean(axis=0)
        var = (1 - share) * var + flat
        scale = np.maximum(_scale_epistemic(squares, var, rows.noise)[0], _least_scale(rows, var))
        # With no learned noise to take up the shared error, half of that correction is safe.
        epistemic = distinct**0.5 * scale * (1 - share)
        return Calibration(epistemic, rows.noise.mean(axis=0), None, gain * scale * flat)
    flat = FLAT * np.maximum(squares.mean(axis=0) - held.noise.mean(axis=0), 0)
    scale = scale_total(squares, var + flat + (held.noise + TINY) * shape, expected)
    noise, measured = scale * (own_noise + TINY), _replicate_noise(rows, shape)
    if (repeated := ~np.isnan(measured)).any():
        noise = np.where(repeated, measured, noise)
        scale = np.where(repeated, _scale_epistemic(squares, var + flat, noise * shape)[0], scale)
    return Calibration(distinct * scale, noise, None, gain * scale * flat)
