"""Moments by scrambled Sobol' points, to a tolerance: what all callers of that kernel share."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import log_ndtr, ndtri
lazy from scipy.stats import qmc

from tagi_cy._core.model import ReliabilityWarning
from tagi_cy._kernels.inference import cubature as kernel
from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.simd import kernel_table
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine
from tagi_cy._utils.types import Array

TOLERANCE = 0.01
MOST_POINTS = 2**23
LEAST_POINTS, LEAST_VARIANCES = 1024, 64  # of a Python function, whose calls cost more than points
TAIL, TAIL_POINTS = 64, 2**16  # a tail is fitted to that many values, the greatest of at most those


class Integral(NamedTuple):
    mean: Array  # (Y,)
    cov: Array  # (Y, Y)
    cross: Array  # (Y, X), with the standard normal points
    error: float


def checked_tolerance(tolerance: Any) -> float:
    if not 0 < check.real_number(tolerance, "tolerance", least=-math.inf) < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance}.")
    return float(tolerance)


@functools.lru_cache(16)
def _direction_numbers(width: int, bits: int) -> NDArray[np.uint32]:
    """SciPy goes in Gray's order, so its point 2ᵏ⁺¹ − 1 is direction number k alone. Past its
    most coordinates they repeat, which their own scramblings leave unbiased."""
    engine = qmc.Sobol(min(width, qmc.Sobol.MAXDIM), scramble=False)
    numbers = np.zeros((bits, width), np.uint32)
    for k in range(bits):
        point = engine.fast_forward(2 ** (k + 1) - 1 - engine.num_generated).random(1)[0]
        digits = (point[:, None] * 2.0 ** np.arange(1, bits + 1)).astype(np.int64) & 1
        numbers[k] = np.resize(digits @ (1 << np.arange(bits)), width)
    return numbers


def direction_numbers(width: int, tolerance: float) -> NDArray[np.uint32]:
    """(bits, coordinates), with each number's first digit in its lowest bit. They reach four times
    as far as plain sampling of a Gaussian output would need."""
    most = min(max(4 / tolerance, 256), math.sqrt(MOST_POINTS / 1.01)) ** 2
    coordinates = -(-(width + kernel.principal) // 8) * 8
    return _direction_numbers(coordinates, math.ceil(math.log2(most / kernel.replicates)))


def covariance_root(cov: Array) -> Array:
    """(rank, X): R with Rᵀ R = cov."""
    return kernel.covariance_root(kernel_table(check.FLOATS[0]), cov)


def warn_if_missed(error: Array, tolerance: float | None) -> None:
    if tolerance and (missed := np.count_nonzero(error > tolerance)):
        warnings.warn(
            f"At {missed:,} of {len(error):,} points, some output's error is up to "
            f"{error.max():.2g} of its std, since {tolerance:g} is out of reach of the most "
            "samples. The result's `error` says at which points.",
            ReliabilityWarning,
            stacklevel=3,
        )


def unseen_variance(draw: Callable[[int], Array], n: int, var: Array, width: int) -> Array:
    """(Y,): the variance that lies beyond the reach of n points, over the `var` that they found.
    `draw` gives the outputs at that many new points, each of `width` inputs.

    In a heavy tail every replicate falls short, so their scatter does not show it. The greatest
    squares q = (y − ȳ)² are fitted by log q = a + s z in their normal scores z, which is a
    lognormal tail. If n points reach the score t, what lies beyond is
    E (q − q(t))₊ = exp(a + s²/2) Φ(s − t) − q(t) Φ(−t). It is nothing for a bounded output.
    """
    most = TAIL_POINTS // min(len(var), 16)  # many outputs are dear
    count = 1 << min(max(n, 16 * TAIL), most).bit_length() - 1
    size = min(count, 1 << (2**21 // (width + len(var)) + TAIL).bit_length())
    centre = (y := draw(size)).mean(axis=0)
    squares = (y - centre) ** 2
    for _ in range(count // size - 1):
        greatest = np.partition(squares, -TAIL, axis=0)[-TAIL:]
        squares = np.vstack([greatest, (draw(size) - centre) ** 2])
    squares = np.sort(squares, axis=0)[: -TAIL - 1 : -1]
    logs = np.log(squares + 1e-300) - np.log(var.clip(0) + (1e-9 * centre) ** 2 + 1e-300)
    counted = logs > 0  # the rest are not of the tail: most of a rare event's are one constant
    scores, reach = -ndtri((np.arange(TAIL)[:, None] + 0.5) / count), -ndtri(1 / n)
    score, level = (
        np.sum(counted * a, axis=0) / counted.sum(axis=0).clip(1) for a in (scores, logs)
    )
    moves = counted * (scores - score)
    slope = np.sum(moves * logs, axis=0) / (np.sum(moves**2, axis=0) + 1e-300)
    beyond = level - slope * score + slope**2 / 2 + log_ndtr(slope - reach)
    reached = level + slope * (reach - score) + log_ndtr(-reach)
    return np.asarray(np.exp(beyond.clip(max=50)) * -np.expm1(reached - beyond).clip(max=0))


def with_unseen(error: Array | float, unseen: Array | float) -> Array:
    """An error over the std, if the variance may be greater by that share."""
    return np.asarray(error + (1 + error) * np.expm1(np.log1p(unseen) / 2))


def integrate(
    mean: Callable[[Array], Array],
    width: int,
    tolerance: float,
    *,
    variance: Callable[[Array], Array] | None = None,
    seed: int = 0,
) -> Integral:
    """The moments of `mean`, a function from standard normal points (n, width) to (n, Y), with the
    average of `variance` added to the diagonal. The control is its secant over one std each way."""
    centre = np.asarray(mean(np.zeros((1, width))), float)
    size = centre.shape[1]
    require_memory(
        64.0 * size * (size + width), f"The covariance of {size:,} outputs", "Use fewer."
    )
    slopes = np.empty((size, width))
    slopes[...] = (mean(np.eye(width)) - mean(-np.eye(width))).T / 2
    taken = 0

    def values_and_controls(u: Array) -> tuple[Array, Array]:
        nonlocal taken
        taken += len(u)
        return np.subtract(mean(u), centre, dtype=float), u @ slopes.T

    found = Integral(
        *kernel.integrate(
            kernel_table(check.FLOATS[0]),
            values_and_controls,
            variance,
            centre,
            slopes,
            direction_numbers(width, tolerance),
            tolerance,
            seed,
            min(8192, 2**21 // (size + width) + 1),
            LEAST_POINTS,
            LEAST_VARIANCES * (variance is not None),
        )
    )
    if not math.isfinite(found.error):
        raise FloatingPointError("The outputs' moments are not finite.")
    if found.error <= tolerance:
        return found
    engine, var = sobol_engine(width, seed), np.diag(found.cov)
    unseen = unseen_variance(lambda n: mean(normal_points(engine, n)), taken, var, width)
    return found._replace(error=float(with_unseen(found.error, float(unseen.max()))))
