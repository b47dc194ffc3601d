"""How well predictions match runs that they had not seen."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from tagi_cy._types import Array, Names


@dataclass(frozen=True, repr=False)
class Validation:
    """A number for a one-dimensional y, and otherwise one for each output."""

    q2: Any  # 1 − mean squared error/variance of y
    rmse: Any
    coverage: Any  # of the 95% interval
    log_likelihood: Any  # the mean over rows
    n_rows: int
    names: Names = None

    @classmethod
    def of(cls, y: Array, mean: Array, var: Array, flat: bool, names: Names) -> "Validation":
        squares, spread = (y - mean) ** 2, np.var(y - y[0], axis=0)
        mse, var = squares.mean(axis=0), np.maximum(var, np.finfo(float).tiny)
        with np.errstate(divide="ignore", over="ignore"):
            # A constant y is either met exactly or not explained at all.
            q2 = np.where(spread > 0, 1 - mse / np.where(spread > 0, spread, 1), mse == 0)
            scores = squares / var
        figures = (
            q2,
            np.sqrt(mse),
            np.mean(scores <= NormalDist().inv_cdf(0.975) ** 2, axis=0),
            -0.5 * np.mean(scores + np.log(2 * np.pi * var), axis=0),
        )
        q2, rmse, coverage, likelihood = (float(f[0]) if flat else f for f in figures)
        return cls(q2, rmse, coverage, likelihood, len(y), names)

    def __repr__(self) -> str:
        rows = np.column_stack([self.q2, self.rmse, self.coverage, self.log_likelihood])
        names = (self.names or [f"y{index}" for index in range(len(rows))])[:20]
        width = max(6, *map(len, names))
        lines = [f"{'output':<{width}}          Q2       RMSE  95% covers  log-likelihood"]
        lines += [
            f"{name:<{width}}{q2:12.6f}{rmse:11.3g}{coverage:12.1%}{likelihood:16.4g}"
            for name, (q2, rmse, coverage, likelihood) in zip(names, rows, strict=False)
        ]
        more = f", {len(rows) - 20:,} more outputs" if len(rows) > 20 else ""
        return "\n".join([*lines, f"({self.n_rows:,} rows{more})"])
