"""No importer returns a network until it has predicted what its source does."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from tagi_cy._network import Network
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._utils.types import Array
from tagi_cy.layers import Linear, Rescale
from tagi_cy.layers._base import walk

ROWS = 7  # of each call; no usual width, so that rows cannot pass for units
ADVICE = (
    "It may treat rows together, draw random numbers, or compute outside its library's operators."
)


def _points(network: Network) -> Iterator[Array]:
    """Of order one, and then in the range that the first layer is scaled for, and beyond it."""
    rng, shape = np.random.default_rng(0), (ROWS, *network.input_shape)
    centre, spread = np.zeros(network.input_shape), np.ones(network.input_shape)
    first = next(layer for layer in walk(network.layers) if not layer.children())
    if isinstance(first, Linear):
        sizes = np.sqrt(np.mean(first.weight_mean**2, axis=0) * first.n_inputs)
        spread = 1 / np.where(sizes > 0, sizes, 1)
        with serial_blas:
            centre = spread * np.linalg.lstsq(first.weight_mean * spread, -first.bias_mean, 1e-3)[0]
    elif isinstance(first, Rescale):
        spread.T[...] = 1 / np.where(first.weight_mean != 0, first.weight_mean, 1).T
        centre.T[...] = -first.bias_mean.T * spread.T
    yield rng.uniform(size=shape)
    yield rng.normal(size=shape)
    for width in 1, 5:
        yield centre + width * spread * rng.normal(size=shape)


def _rows(network: Network, x: Array, with_variance: bool) -> Array:
    """NaN for a row that overflows."""
    rows = np.full((len(x), (1 + with_variance), network.n_outputs), np.nan)
    for row, point in zip(rows, x.reshape(len(x), 1, -1), strict=True):
        with contextlib.suppress(FloatingPointError, ValueError):
            p = network.predict(point)
            row[:] = np.reshape([p.mean, p.epistemic_var], (2, -1))[: len(row)]
    return rows.reshape(len(x), -1)


def verified(
    network: Network,
    source: Callable[[Array], Array],
    dtype: type[np.floating],
    with_variance: bool = False,
) -> Network:
    """`source` takes rows of that type, and gives each one's means, and then any variances.

    It may differ by a millionth of an output's range, and by its rounding, which is judged from how
    far the network moves in single precision.
    """
    options = {"rule": network.rule, "input_shape": network.input_shape}
    single = Network(network.layers, dtype="float32", **options)  # type: ignore[arg-type]
    coarseness, compared = float(np.finfo(dtype).eps) * 2**23, 0
    for points in _points(network):
        try:
            with np.errstate(all="ignore"):
                x = points.astype(dtype)
                theirs = np.asarray(source(x.copy()), float)
        except Exception as error:  # of whichever library it is
            raise ValueError(
                f"The model cannot be checked, for it fails on {ROWS} rows: {error!r}"
            ) from error
        ours, rough = (_rows(each, x, with_variance) for each in (network, single))
        if theirs.size != ours.size:
            raise ValueError(
                f"The model gives the shape {theirs.shape} for {ROWS} rows, but {ours.shape[1]} "
                "outputs for one. It must treat each row by itself."
            )
        theirs = theirs.reshape(ours.shape)
        if not (usable := np.isfinite(theirs).all(axis=1)).any():
            continue
        theirs, ours, compared = theirs[usable], ours[usable], compared + 1
        rounding = np.nan_to_num(abs(rough[usable] - ours)).max(axis=0)
        rounding += 2**-23 * np.maximum(abs(theirs).max(axis=0), np.median(abs(theirs)))
        allowed = 1e-6 * np.ptp(theirs, axis=0) + 50 * coarseness * rounding
        if not (gaps := abs(ours - theirs) - allowed).max() <= 0:
            row, column = np.unravel_index(np.argmax(gaps), gaps.shape)
            raise ValueError(
                f"The imported network differs from the model: at a test point its output {column} "
                f"is {ours[row, column]:.8g}, and the model's {theirs[row, column]:.8g}. {ADVICE}"
            )
    if not compared:
        raise ValueError("The model is not finite at any test point, so it cannot be checked.")
    return network
