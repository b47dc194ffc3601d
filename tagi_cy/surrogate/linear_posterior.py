"""The posterior of weights with a standard normal prior, given rows of unit noise."""

from collections.abc import Callable

import numpy as np

from tagi_cy._kernels.laplace.gauss_newton import absorb_rows, inverse_factor
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils.types import Array

BLOCK = 1024  # rows
SHARE = 5  # blocks in a task


def condition_weights(
    rows: Callable[[slice], tuple[Array, Array]],
    precision_root: Array,
    size: int,
    n_threads: int | None = 1,
) -> tuple[Array, Array]:
    """The mean, and the lower triangular U for which UᵀU is the covariance (I + FᵀF)⁻¹.

    `rows` gives a range's features and targets, which `precision_root` scales to F. A QR
    factorisation of [I; F], with the targets beside it, avoids FᵀF, whose rounding would swamp I
    on noise-free data.
    """

    def factorise(start: int) -> Array:
        upper = np.eye(size + 1, order="F") * (start == 0)
        for first in range(start, min(start + SHARE * BLOCK, len(precision_root)), BLOCK):
            part = slice(first, first + BLOCK)
            block = np.empty((len(precision_root[part]), size + 1), order="F")
            block[:, :size], block[:, size] = rows(part)
            block *= precision_root[part, None]
            absorb_rows(upper.T, block.T)
        return upper

    starts = range(0, max(len(precision_root), 1), SHARE * BLOCK)
    upper, *others = parallel_map(factorise, starts, n_threads)
    for other in others:
        absorb_rows(upper.T, other.T, is_triangle=True)
    factor = inverse_factor(upper.T)[:size, :size].copy()
    return upper[:size, size] @ factor, factor
