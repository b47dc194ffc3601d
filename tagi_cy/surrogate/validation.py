"""How well predictions match runs that they had not seen."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from tagi_cy._utils.types import Array, Indices, Names, State

Z95 = NormalDist().inv_cdf(0.975)


def gaussian_scores(residuals: Array, var: Array) -> tuple[np.ndarray, Array]:
    """Whether each lies inside the 95% interval, and its log density."""
    var = np.maximum(var, np.finfo(float).tiny)
    with np.errstate(over="ignore"):
        squares = residuals**2 / var
    return squares <= Z95**2, -(squares + np.log(2 * np.pi * var)) / 2


def _q2(mse: Array, spread: Array) -> Array:
    """A constant y is either met exactly or not explained at all."""
    with np.errstate(over="ignore"):
        return np.where(spread > 0, 1 - mse / np.where(spread > 0, spread, 1), 1.0 * (mse == 0))


@dataclass(frozen=True)
class Predicted:
    """The runs that were predicted, among `n_given`, and the moments of their true outputs."""

    n_given: int
    rows: Indices
    mean: Array  # (rows, Y), as is the next
    std: Array
    centre: Array  # (Y,), as is the next
    spread: Array

    def with_rows(self, rows: Indices, mean: Array, std: Array) -> Predicted:
        mean, std = np.vstack([self.mean, mean]), np.vstack([self.std, std])
        return replace(self, rows=np.append(self.rows, rows), mean=mean, std=std)


@dataclass(frozen=True, repr=False)
class Validation:
    """How well a model predicts runs that it has not seen.

    Each score is a number for a one-dimensional y, and otherwise has one for each output.

    Attributes
    ----------
    q2 : float or ndarray
        1 − mean squared error/variance of y.
    rmse : float or ndarray
        The root mean squared error.
    coverage : float or ndarray
        The share of runs inside their 95% interval.
    log_likelihood : float or ndarray
        The mean log density of the runs.
    n_rows : int
        The number of runs that were scored.
    mean, std : ndarray or None
        Each run's prediction, shaped like y. They are NaN for a run that was not predicted, and
        None for a model from a file that does not have them.
    outliers : list of int
        The row numbers, from 0, of bad runs that were left out of the fit and of the scores.
    notes : tuple of str
        What the scores speak for, where the design needs that said.

    Examples
    --------
    >>> x = np.linspace(0, 3, 12)
    >>> model = tg.Surrogate().fit(x, 100 * np.sin(x))
    >>> print(f"{model.cross_validation.q2:.1f}")
    1.0
    """

    q2: Any
    rmse: Any
    coverage: Any
    log_likelihood: Any
    n_rows: int
    names: Names = None
    outliers: Sequence[int] = ()
    notes: tuple[str, ...] = ()
    predicted: Predicted | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        y: Array,
        moments: tuple[Array, Array],
        scores: tuple[np.ndarray, Array],
        flat: bool,
        names: Names,
    ) -> Validation:
        """From the predictions' means and stds, and what `gaussian_scores` gives."""
        mse, spread = np.mean((y - moments[0]) ** 2, axis=0), np.var(y - y[0], axis=0)
        figures = _q2(mse, spread), np.sqrt(mse), *(np.mean(each, axis=0) for each in scores)
        q2, rmse, coverage, likelihood = (float(f[0]) if flat else f for f in figures)
        centre = y[0] + np.mean(y - y[0], axis=0)
        predicted = Predicted(len(y), np.arange(len(y)), *moments, centre, spread)
        return cls(q2, rmse, coverage, likelihood, len(y), names, predicted=predicted)

    def at_rows(self, rows: Indices, n_given: int) -> Validation:
        """With its runs at those places in a longer table."""
        assert self.predicted is not None
        return replace(self, predicted=replace(self.predicted, rows=rows, n_given=n_given))

    def showing(self, rows: Indices) -> Validation:
        """With the predictions of just those of its runs."""
        old = self.predicted
        assert old is not None
        kept = replace(old, rows=old.rows[rows], mean=old.mean[rows], std=old.std[rows])
        return replace(self, predicted=kept)

    @staticmethod
    def side_by_side(parts: Sequence[Validation]) -> Validation:
        """Of the same runs, and consecutive outputs."""

        def joined(items: Sequence[Any], *names: str) -> Any:
            arrays = {name: np.hstack([getattr(each, name) for each in items]) for name in names}
            return replace(items[0], **arrays)

        predicted = joined([part.predicted for part in parts], "mean", "std", "centre", "spread")
        whole: Validation = joined(parts, "q2", "rmse", "coverage", "log_likelihood")
        return replace(whole, predicted=predicted)

    def followed_by(self, later: Validation) -> Validation:
        """The scores of both together. The later runs' row numbers already follow these."""
        old, new, n = self.predicted, later.predicted, self.n_rows + later.n_rows
        assert new is not None
        share = later.n_rows / n

        def pooled(a: Any, b: Any) -> Any:
            return (1 - share) * a + share * b

        mse, predicted = pooled(self.rmse**2, later.rmse**2), None
        if old is None:  # the spread is then taken to be as it was
            q2 = 1 - (1 - self.q2) * mse / np.maximum(self.rmse**2, 1e-300)
        else:
            shift = new.centre - old.centre
            spread = pooled(old.spread, new.spread) + share * (1 - share) * shift**2
            predicted = replace(
                old, n_given=new.n_given, centre=old.centre + share * shift, spread=spread
            )
            predicted = predicted.with_rows(new.rows, new.mean, new.std)
            q2 = _q2(mse, spread)
        return replace(
            self,
            q2=float(np.ravel(q2)[0]) if np.ndim(self.q2) == 0 else q2,
            rmse=mse**0.5,
            coverage=pooled(self.coverage, later.coverage),
            log_likelihood=pooled(self.log_likelihood, later.log_likelihood),
            n_rows=n,
            predicted=predicted,
        )

    def _by_run(self, name: str) -> Array | None:
        if self.predicted is None:
            return None
        table = np.full((self.predicted.n_given, np.size(self.q2)), np.nan)
        table[self.predicted.rows] = getattr(self.predicted, name)
        return table[:, 0] if np.ndim(self.q2) == 0 else table

    @functools.cached_property
    def mean(self) -> Array | None:
        return self._by_run("mean")

    @functools.cached_property
    def std(self) -> Array | None:
        return self._by_run("std")

    def remarks(self) -> Sequence[str]:
        """The notes, after a sentence that names the outliers."""
        if len(self.outliers) == 0:
            return self.notes
        shown = ", ".join(map(str, self.outliers[:20])) + ", ..." * (len(self.outliers) > 20)
        rows = "row" if len(self.outliers) == 1 else "rows"
        return (
            f"Left out as bad runs, which the others contradict: {rows} {shown} (from 0).",
            *self.notes,
        )

    def state(self) -> State:
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        return state | {"predicted": self.predicted and vars(self.predicted)}

    @classmethod
    def from_state(cls, state: State) -> Validation:
        rebuilt: State = {
            "names": state["names"] and tuple(state["names"]),
            "notes": tuple(map(str, state["notes"])),
            "predicted": state["predicted"] and Predicted(**state["predicted"]),
        }
        return cls(**state | rebuilt)

    def __repr__(self) -> str:
        rows = np.column_stack([self.q2, self.rmse, self.coverage, self.log_likelihood])
        names, count = list(self.names or [f"y{k}" for k in range(len(rows[:21]))]), len(rows)
        if count > 20:
            worst = int(rows[:, 0].argmin())
            names = ["median", f"worst: {self.names[worst] if self.names else f'y{worst}'}"]
            rows = np.array([np.median(rows, axis=0), rows[worst]])
        width = max(6, *map(len, names))
        lines = [f"{'output':<{width}}          Q2       RMSE  95% covers  log-likelihood"]
        lines += [
            f"{name:<{width}}{q2:12.6f}{rmse:11.3g}{coverage:12.1%}{likelihood:16.4g}"
            for name, (q2, rmse, coverage, likelihood) in zip(names, rows, strict=False)
        ]
        more = f", {count:,} outputs" if count > 20 else ""
        return "\n".join([*lines, f"({self.n_rows:,} rows{more})", *self.remarks()])
