"""Moments by scrambled Sobol' points, to a tolerance: what all callers of that kernel share."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.stats import qmc

from tagi_cy._core.model import ReliabilityWarning
from tagi_cy._kernels.inference import cubature as kernel
from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.simd import kernel_table
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array

TOLERANCE = 0.01
MOST_POINTS = 2**23
LEAST_POINTS, LEAST_VARIANCES = 1024, 64  # of a Python function, whose calls cost more than points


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
            f"At {missed:,} of {len(error):,} points, the most samples left an error of up to "
            f"{error.max():.2g} of the std, not {tolerance:g}. The result's `error` says which.",
            ReliabilityWarning,
            stacklevel=3,
        )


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
    found = Integral(
        *kernel.integrate(
            kernel_table(check.FLOATS[0]),
            lambda u: (np.subtract(mean(u), centre, dtype=float), u @ slopes.T),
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
    return found
