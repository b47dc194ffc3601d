"""Evenly spread Gaussian points. scipy.stats is slow to import, so that waits until it is used."""

from typing import Any

import numpy as np
lazy from scipy.special import ndtri
lazy from scipy.stats import qmc

from tagi_cy._utils.types import Array


def square_root(cov: Array) -> Array:
    """The symmetric root, which exists for singular matrices too."""
    values, vectors = np.linalg.eigh(cov)
    return np.asarray(vectors * np.sqrt(values.clip(0)) @ vectors.T)


def unit_points(engine: Any, n: int) -> Array:
    return np.asarray(engine.random(n).clip(1e-12, 1 - 1e-12))


def normal_points(engine: Any, n: int) -> Array:
    return np.asarray(ndtri(unit_points(engine, n)))


def sobol_engine(width: int, seed: Any) -> Any:
    if width > qmc.Sobol.MAXDIM:
        raise ValueError(
            f"There are too many inputs: this needs Sobol' points of {width:,} coordinates, and "
            f"they have at most {qmc.Sobol.MAXDIM:,}."
        )
    return qmc.Sobol(width, seed=np.random.default_rng(seed))


def white_points(width: int, pairs: int, seed: int) -> Array:
    """At least that many points, followed by their opposites. Their mean is exactly zero and
    their covariance exactly the identity."""
    half = normal_points(sobol_engine(width, seed), max(pairs, 1 << (2 * width).bit_length()))
    points = np.vstack([half, -half])
    return np.asarray(points @ np.linalg.inv(square_root(points.T @ points / len(points))))
