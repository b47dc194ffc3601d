"""Linear equations that every training run satisfies, such as fractions that sum to one.

Off such a plane the runs say nothing about the outputs, however near it lies.
"""

from collections.abc import Container, Sequence

import numpy as np

from tagi_cy._utils.types import Array

MOST_INPUTS, MOST_ROWS = 200, 1024
THICKNESS = 0.01  # of the inputs' spread, which allows for a table's rounding
SPARE_ROWS = 4  # beyond the number of inputs; with fewer, runs are that flat by chance


def some(rows: np.ndarray) -> np.ndarray:
    """Evenly spaced ones, and the last."""
    return rows[:: -1 - len(rows) // MOST_ROWS]


def _spreads(x: Array) -> Array:
    """Medians of the deviations that are not zero, so that no single run sets a column's scale."""
    moves = np.sort(abs(x - np.median(x, axis=0)), axis=0)
    middle = (len(x) - 1 + np.sum(moves == 0, axis=0)) // 2
    return np.asarray(moves[middle, np.arange(x.shape[1])])


def _rounded(row: Array, x: Array, spreads: Array) -> Array:
    """With the fewest digits that fit the runs about as well, and with its right-hand side."""
    allowed = 2 * np.std(x @ row) + 1e-12 * np.max(abs(x) @ abs(row))
    for digits in range(1, 18):
        sizes = abs(row) * spreads
        short = np.array([float(f"{a:.{digits}g}") for a in row])
        short *= sizes > 10.0**-digits * sizes.max()
        if np.std(x @ short) <= allowed:
            break
    mean = np.mean(x @ short)
    values = (0.0, *(float(f"{mean:.{digits}g}") for digits in range(1, 18)))
    return np.append(short, next(a for a in values if abs(a - mean) <= allowed))


def find_equations(x: Array, categorical: Container[int]) -> Array | None:
    """(C, X + 1): the coefficients of each, and then their sum's value."""
    if not (2 <= x.shape[1] <= MOST_INPUTS and len(x) > SPARE_ROWS):
        return None
    x = np.unique(some(x), axis=0)
    spreads = _spreads(x)
    used = [k for k in np.flatnonzero(spreads) if k not in categorical]
    if len(used) < 2 or len(x) < len(used) + SPARE_ROWS:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        z = (x[:, used] - x[:, used].mean(axis=0)) / spreads[used]
    if not abs(z).max() < 1e12:
        return None
    _, sizes, axes = np.linalg.svd(z, full_matrices=False)
    normals = axes[sizes < THICKNESS * (len(x) - len(used)) ** 0.5]
    # Gauss-Jordan elimination parts equations that have no input in common.
    for k, row in enumerate(normals):
        row /= row[pivot := np.argmax(abs(row) > 0.5 * abs(row).max())]
        normals -= np.outer(normals[:, pivot] * (np.arange(len(normals)) != k), row)
    rows = np.zeros((len(normals), x.shape[1]))
    rows[:, used] = normals / spreads[used]
    scaled = [row / row[np.argmax(abs(row) * spreads > 0.5)] for row in rows]
    return np.array([_rounded(row, x, spreads) for row in scaled]) if scaled else None


def hold(equations: Array, x: Array, bounds: Array) -> np.ndarray:
    """(C,): whether the rows x lie on each, for inputs of those ranges."""
    matrix = equations[:, :-1]
    squares = np.mean((x @ matrix.T - equations[:, -1]) ** 2, axis=0)
    return np.asarray(squares <= np.sum((THICKNESS * matrix * np.ptp(bounds, axis=0)) ** 2, axis=1))


def in_words(equation: Array, names: Sequence[str]) -> str:
    terms = (
        ("- " if a < 0 else "+ ") + f"{abs(a):.6g} " * (abs(a) != 1) + name
        for a, name in zip(equation.tolist(), names, strict=False)
        if a
    )
    return f"{' '.join(terms).removeprefix('+ ')} = {equation[-1]:.6g}"
