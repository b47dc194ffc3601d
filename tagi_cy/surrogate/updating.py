"""Takes new runs into a fitted surrogate, or fits again if they call for it."""

import warnings
from dataclasses import replace

import numpy as np

from tagi_cy._core.model import ReliabilityWarning
from tagi_cy._core.runs import Columns
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.data import TINY, Data, Job
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.fitting import fit, score, standardised
from tagi_cy.surrogate.scaling import for_training
from tagi_cy.surrogate.table import Table

GROWTH = 1.15  # in runs since the latest fit, by which its choices are stale
MARGIN = 0.05  # of an input's range
SURPRISE = 0.5  # by which the new runs may raise the sum of squared held-out errors


def latent_predictions(fitted: Fitted, table: Table, job: Job) -> tuple[Array, Array]:
    """The mean, and the variance with the runs' own noise if they have one."""
    mean, var, noise = fitted.over_rows(fitted.latent, table.x, Columns(), job.n_threads)
    if table.noise_std is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            noise = np.nan_to_num(fitted.transform.noise(table.y, table.noise_std), posinf=0)
    return mean, var + noise


def _misfit(fitted: Fitted, new: Table) -> str | None:
    """Why the model's units cannot hold the new runs, if they cannot."""
    transform = fitted.transform
    linked = transform.linked(new.y)
    if not np.isfinite(linked).all():
        column = np.argmin(np.isfinite(linked).all(axis=0))
        return f"Column {column} of y was fitted in logarithms, which a new run does not have."
    for name, table, scaling in (
        ("x", new.x, fitted.encoder.scaling),
        ("y", linked, transform.scaling),
    ):
        for column in scaling.moved_constants(table):
            return (
                f"Column {column} of {name} was constant when the model was fitted, and now is not."
            )
    return None


def _weighed(fitted: Fitted, table: Table) -> Data:
    data = standardised(for_training(fitted.encoder, table.x), table, fitted.transform)
    shape = fitted.calibration.shape
    return shape.weigh(data) if shape else data


def _explores(fitted: Fitted, data: Data) -> bool:
    """Whether a new run lies well outside the old ones' range, or in a gap of their design."""
    assert fitted.runs is not None
    low, high = fitted.encoder(np.array([fitted.runs.x.min(axis=0), fitted.runs.x.max(axis=0)]))
    margin = MARGIN * (high - low) + 1e-5
    outside = np.any((data.x < low - margin) | (data.x > high + margin))
    return bool(outside or (fitted.gaps is not None and abs(fitted.gaps(data.x)).max() > 1e-5))


def update(fitted: Fitted, new: Table, n_given: int, columns: Columns, job: Job) -> Fitted:
    """The model predicts the new runs before it sees them. That extends its cross-validation, and
    shows whether they lie where its choices do not hold."""
    every = fitted.runs and fitted.runs.followed_by(new)
    if problem := _misfit(fitted, new):
        if every is None:
            raise ValueError(f"{problem} Call fit with all the runs.")
        return fit(every, n_given, columns, job)
    (mean, var), data = latent_predictions(fitted, new, job), _weighed(fitted, new)
    added = np.sum((mean - data.y) ** 2 - fitted.error, axis=0)
    surprised = np.any(added > SURPRISE * fitted.n_rows * (fitted.error + TINY))
    if every is not None:
        if surprised or _explores(fitted, data) or len(every.x) > GROWTH * fitted.n_rows:
            return fit(every, n_given, columns, job)
    elif surprised:
        warnings.warn(
            "The new runs are far from what the model expected, and it keeps no runs to fit again "
            "from. Call fit with all the runs.",
            ReliabilityWarning,
            stacklevel=3,
        )
    scores, good = fitted.cross_validation, None
    if every is not None:
        good = _weighed(fitted, every[np.flatnonzero(~np.isin(every.numbers, scores.outliers))])
    later = score(new.y, mean, var, fitted.transform, columns).at_rows(new.numbers, n_given)
    return replace(
        fitted,
        committee=fitted.committee.updated(good, data, job),
        cross_validation=scores.followed_by(later),
        n_given=n_given,
        runs=every,
    )
