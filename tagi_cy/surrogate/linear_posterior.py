"""The posterior of weights with a standard normal prior, given rows of unit noise."""

from collections.abc import Callable

import numpy as np

from tagi_cy._kernels.laplace.gauss_newton import absorb_rows, inverse_factor
from tagi_cy._utils.types import Array


def condition_weights(
    rows: Callable[[slice], tuple[Array, Array]], precision_root: Array, size: int
) -> tuple[Array, Array]:
    """The mean, and the lower triangular U for which UᵀU is the covariance (I + FᵀF)⁻¹.

    `rows` gives a range's features and targets, which `precision_root` scales to F. A QR
    factorisation of [I; F], with the targets beside it, avoids FᵀF, whose rounding would swamp I
    on noise-free data.
    """
    upper = np.eye(size + 1, order="F")
    for first in range(0, len(precision_root), 1024):
        part = slice(first, first + 1024)
        block = np.empty((len(precision_root[part]), size + 1), order="F")
        block[:, :size], block[:, size] = rows(part)
        block *= precision_root[part, None]
        absorb_rows(upper.T, block.T)
    factor = inverse_factor(upper.T)[:size, :size].copy()
    return upper[:size, size] @ factor, factor
