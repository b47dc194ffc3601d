"""Scales the predicted variances to the residuals of rows that were held out."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from tagi_cy._types import Array, State
from tagi_cy.surrogate.noise_shape import NoiseShape
from tagi_cy.surrogate.posterior import TINY, Data, HeldOut, group_equal_rows

LEVELS = np.array([0.91, 0.93, 0.95, 0.97])
NORMAL_QUANTILES = np.array([[NormalDist().inv_cdf((1 + level) / 2)] for level in LEVELS])


@dataclass(frozen=True)
class Calibration:
    epistemic: Array  # (Y,): the factor on the posterior's variance
    noise: Array  # (Y,): the mean noise variance
    shape: NoiseShape | None
    flat: Array  # (Y,): an epistemic variance that is the same everywhere

    def noise_at(self, x: Array) -> Array:
        if self.shape is None:
            return np.broadcast_to(self.noise, (len(x), len(self.noise)))
        return self.noise * self.shape(x)

    def state(self) -> State:
        return vars(self) | {"shape": self.shape and self.shape.state()}

    @classmethod
    def from_state(cls, state: State) -> "Calibration":
        shape = state["shape"] and NoiseShape.from_state(state["shape"])
        flat = state.get("flat", np.zeros_like(state["noise"]))
        return cls(state["epistemic"], state["noise"], shape, flat)


def _scale_total(squares: Array, var: Array) -> Array:
    """Each output's factor on `var`. A fit's errors are not Gaussian, so the quantiles around 95%
    set it. Student's correction allows for few residuals."""
    from scipy.special import stdtrit

    quantiles = np.quantile(np.sqrt(squares / var), LEVELS, axis=0, method="weibull")
    student = stdtrit(len(var) - 1, 0.975) / NormalDist().inv_cdf(0.975)
    return np.asarray((student * np.mean(quantiles / NORMAL_QUANTILES, axis=0)) ** 2)


def _scale_epistemic(squares: Array, var: Array, noise: Array) -> tuple[Array, float]:
    """Each output's likeliest a, for residuals of variance a·var + noise, and −2 log likelihood.
    It is pulled towards one, for when the noise hides it."""
    scales, costs = np.exp(np.linspace(-3, 21, 97)), []
    for scale in scales:
        total = scale * var + noise + TINY
        costs.append(np.sum(squares / total + np.log(total), axis=0) + np.log(scale) ** 2 / 2)
    return np.asarray(scales[np.argmin(costs, axis=0)]), np.min(costs, axis=0).sum()


def _flat_share(squares: Array, var: Array, noise: Array) -> float:
    """Learned noise takes up the error that the posterior's variance does not foresee. Known noise
    cannot, so a share of the variance is spread evenly: whichever some rows find likeliest."""
    some = slice(None, None, 1 + len(var) // 2000), slice(None, None, 1 + var.shape[1] // 8)
    squares, var, noise = squares[some], var[some], noise[some]

    def cost(share: float) -> float:
        return _scale_epistemic(squares, var + share * (var.mean(axis=0) - var), noise)[1]

    return min((0.0, 0.1, 0.3, 0.6, 0.9), key=cost)


def _least_scale(rows: Data, var: Array) -> Array:
    """Under known noise a fit may explain nothing, and then has no doubt. But n residuals cannot
    tell a variance of noise · √(2/n), their standard error, from none, and even a plane would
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
    return np.where(enough, np.sum(squares / shape, axis=0) / np.maximum(repeats, 1), np.nan)


def calibrate(
    rows: Data, held: HeldOut, found: tuple[NoiseShape, Array] | None
) -> tuple[Calibration, Array]:
    """The calibration, and the variances that it gives the held-out `rows`."""
    squares, var = (rows.y - held.mean) ** 2, held.var + TINY
    if rows.noise is not None:
        share = _flat_share(squares, var, rows.noise)
        flat = share * var.mean(axis=0)
        var = (1 - share) * var + flat
        scale = np.maximum(_scale_epistemic(squares, var, rows.noise)[0], _least_scale(rows, var))
        calibration = Calibration(scale * (1 - share), rows.noise.mean(axis=0), None, scale * flat)
        return calibration, scale * var + rows.noise
    shape, values = found or (None, np.ones(1))
    scale = _scale_total(squares, var + (held.noise + TINY) * values)
    noise, measured = scale * (held.noise + TINY), _replicate_noise(rows, values)
    if held.usual_scale is not None:
        pull = 0.3 * min(1, 1000 / len(var))
        pulled = scale ** (1 - pull) * held.usual_scale**pull
        scale = np.where(held.usual_scale > 0, pulled, scale)
    if (repeated := ~np.isnan(measured)).any():
        noise = np.where(repeated, measured, noise)
        scale = np.where(repeated, _scale_epistemic(squares, var, noise * values)[0], scale)
    return Calibration(scale, noise, shape, np.zeros_like(noise)), scale * var + noise * values
