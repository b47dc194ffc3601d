"""Takes new runs into a fitted surrogate, or fits again if they call for it."""

import warnings
from dataclasses import replace

import numpy as np

from tagi_cy._core.categories import codes_of
from tagi_cy._core.model import ReliabilityWarning
from tagi_cy._core.runs import Columns
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.data import TINY, Data, Job
from tagi_cy.surrogate.field import Field
from tagi_cy.surrogate.field_fitting import fit_any, inner_job
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.fitting import fit, score
from tagi_cy.surrogate.predictor import Predictor
from tagi_cy.surrogate.preparation import standardised
from tagi_cy.surrogate.scaling import for_training
from tagi_cy.surrogate.table import Table, require_runs

GROWTH = 1.15  # in runs since the latest fit, by which its choices are stale
MARGIN = 0.05  # of an input's range
SURPRISE = 0.5  # by which the new runs may raise the sum of squared held-out errors


def latent_predictions(fitted: Predictor, table: Table, job: Job) -> tuple[Array, Array]:
    """The mean, and the variance with the runs' own noise if they have one."""
    mean, var, noise = fitted.over_rows(fitted.latent, table.x, Columns(), job.n_threads)
    if table.noise_std is not None:
        with np.errstate(divide="ignore", invalid="ignore"):
            noise = np.nan_to_num(fitted.transform.noise(table.y, table.noise_std), posinf=0)
    return mean, var + noise


def _committee(result: Field | Fitted) -> Fitted:
    return result.inner if isinstance(result, Field) else result


def _misfit(result: Field | Fitted, new: Table, columns: Columns) -> str | None:
    """Why the model cannot absorb the new runs, if it cannot."""
    transform, encoder = result.transform, _committee(result).encoder
    if new.gradients is not None or (result.runs and result.runs.gradients is not None):
        return "Gradients must be checked and weighed against all the runs."
    for k, labels in columns.categories.items():
        last = codes_of(labels)[-1]
        if last not in encoder.indicators[encoder.labelled == k, 1]:
            return f"Column {k} of x has the new category {labels[-1]!r}."
    linked = transform.linked(new.y)
    if not np.isfinite(linked).all():
        column = np.argmin(np.isfinite(linked).all(axis=0))
        return f"Column {column} of y was fitted in logarithms, which a new run does not have."
    moved = np.setdiff1d(encoder.scaling.moved_constants(new.x), encoder.labelled)
    for name, constants in ("x", moved), ("y", transform.scaling.moved_constants(linked)):
        for column in constants:
            return (
                f"Column {column} of {name} was constant when the model was fitted, and now is not."
            )
    return None


def _weighed(fitted: Fitted, table: Table) -> Data:
    x = for_training(fitted.encode, table.x, fitted.committee.widths[0])
    data, shape = standardised(x, table, fitted.transform), fitted.calibration.shape
    return shape.weigh(data) if shape else data


def _explores(fitted: Fitted, old: Array, new: Array) -> bool:
    """Whether a new run lies well outside the old ones' range, or in a gap of their design."""
    ends, rows = fitted.encoder(np.array([old.min(axis=0), old.max(axis=0)])), fitted.encoder(new)
    (low, high), numeric = ends[:, : old.shape[1]], rows[:, : old.shape[1]]
    margin = MARGIN * (high - low) + 1e-5
    outside = np.any((numeric < low - margin) | (numeric > high + margin))
    return bool(outside or (fitted.gaps is not None and abs(fitted.gaps(rows)).max() > 1e-5))


def _taken_in(fitted: Fitted, new: Table, job: Job) -> Fitted:
    every, good = fitted.runs and Table.stacked([fitted.runs, new]), None
    if every is not None:
        bad = fitted.cross_validation.outliers
        good = _weighed(fitted, every[np.flatnonzero(~np.isin(every.numbers, bad))])
    committee = fitted.committee.updated(good, added := _weighed(fitted, new), job)
    extent = fitted.extent and fitted.extent.including(new.x, added.x)
    return replace(fitted, committee=committee, extent=extent, runs=every)


def _absorbed[P: (Field, Fitted)](
    result: P, new: Table, n_given: int, columns: Columns, job: Job
) -> P | None:
    """None if the new runs call for a fit. The model predicts them before it sees them. That
    extends its cross-validation, and shows whether they lie where its choices do not hold."""
    old, transform = result.runs, result.transform
    if problem := _misfit(result, new, columns):
        if old is None:
            raise ValueError(f"{problem} Call fit with all the runs.")
        return None
    mean, var = latent_predictions(result, new, job)
    added = np.sum((mean - transform(new.y)) ** 2 - result.error, axis=0)
    excess = added - SURPRISE * result.n_rows * (result.error + TINY)
    surprised = (excess.mean() if isinstance(result, Field) else excess.max()) > 0
    if old is not None:
        grown = len(old.x) + len(new.x) > GROWTH * result.n_rows
        if surprised or grown or _explores(_committee(result), old.x, new.x):
            return None
    elif surprised:
        warnings.warn(
            "The new runs are far from what the model expected, and it keeps no runs to fit again "
            "from. Call fit with all the runs.",
            ReliabilityWarning,
            stacklevel=4,
        )
    later = score(new.y, mean, var, transform, columns).at_rows(new.numbers, n_given)
    scores = result.cross_validation.followed_by(later)
    if isinstance(result, Field):
        inner = _taken_in(result.inner, result.projection.table(new, transform), inner_job(job))
        result = replace(result, inner=inner, runs=old and Table.stacked([old, new]))
    else:
        result = _taken_in(result, new, job)
    return replace(result, cross_validation=scores, n_given=n_given)


def update(
    result: Field | Fitted, new: Table, n_given: int, columns: Columns, job: Job
) -> Field | Fitted:
    """Only the highest fidelity absorbs runs. One below it guides those above, so they are fitted
    again."""
    highest = new.levels() == [result.fidelity]
    if highest and (absorbed := _absorbed(result, new, n_given, columns, job)):  # type: ignore[type-var]
        return absorbed
    tables = [level.runs for level in result.levels if level.runs]
    if len(tables) < len(result.levels):
        raise ValueError("The model keeps no runs to fit again from. Call fit with all the runs.")
    if (
        highest
        and isinstance(result, Fitted)
        and result.lower
        and not _misfit(result, new, columns)
    ):
        return fit(Table.stacked([tables[-1], new]), n_given, columns, job, result.lower, None)
    every = Table.stacked([*tables, new])
    require_runs(every, job.ranks)
    return fit_any(every, n_given, columns, job)
