"""A field's fit: its basis, a committee for the coordinates, and then each fidelity's loadings."""

from dataclasses import replace

import numpy as np

from tagi_cy._core.runs import Columns
from tagi_cy._runtime.ranks import ALONE
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.basis import (
    LEAST_FULL,
    PILOT_ROWS,
    Projection,
    budget,
    choose_basis,
)
from tagi_cy.surrogate.data import Data, Job, sample_rows
from tagi_cy.surrogate.encoder import Encoder
from tagi_cy.surrogate.field import Field
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.fitting import design_of, fit_levels, keeps_runs, with_scores
from tagi_cy.surrogate.folds import all_but, first_of_each
from tagi_cy.surrogate.loadings import LEAST_RUNS, Loadings
from tagi_cy.surrogate.outliers import find_outliers
from tagi_cy.surrogate.recipe import MOST_OUTPUTS
from tagi_cy.surrogate.scaling import for_training
from tagi_cy.surrogate.settings import OPEN
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.validation import Validation

FEW_OUTPUTS = 8  # up to which each has members of its own
MOST_ROWS = 2000  # that the loadings and the calibration go by


def inner_job(job: Job) -> Job:
    return replace(job, settings=replace(job.settings, output_bounds=None))


def _encoded(table: Table, columns: Columns, job: Job) -> Array:
    encoder = Encoder.choose(table.x, columns.categories, job.settings, job.shards)
    return for_training(encoder, table.x, encoder.width)


def _bad_runs(table: Table, columns: Columns, job: Job) -> Indices:
    """Their row numbers on this rank."""
    found = []
    for level in table.levels(job.ranks):
        own = table.at_level(level)
        data = Data(_encoded(own, columns, job), own.y, None, known=False)
        found.append(own.numbers[find_outliers(data, FEW_OUTPUTS, job)])
    return np.concatenate(found)


def _transforms(table: Table, bounds: Array, job: Job) -> list[Transform]:
    """With no link. And if most outputs allow one, with a link to each bound that no run touches,
    or else to zero."""
    ranks, y = job.ranks, table.y
    low, high = ranks.ends(y)
    plain = np.repeat(np.array(OPEN)[:, None], len(low), axis=1)
    ends = np.where([low > bounds[0], high < bounds[1]], bounds, plain)
    free = np.isinf(bounds).all(axis=0)
    ends[0, free & (low > 0)], ends[1, free & (high < 0)] = 0, 0
    ends[:, low == high] = plain[:, low == high]
    most = 2 * np.isfinite(ends).any(axis=0).sum() > np.sum(low < high)
    links = bool(most) and job.settings.warp is not False
    return [Transform.fit(y, each, bounds, None, ranks) for each in [plain, ends][: 1 + links]]


def _basis(table: Table, columns: Columns, job: Job) -> tuple[Transform, Projection]:
    """From the highest fidelity, and if that has fewer runs, also from the one with the most."""
    bounds = job.settings.bounds(table.y.shape[1], columns.output_names)
    transforms, samples = _transforms(table, bounds, job), list[tuple[Array, Array]]()
    for level in table.levels(job.ranks):
        own = table.at_level(level)
        rows = sample_rows(len(own.x), PILOT_ROWS, job.ranks)
        x = job.ranks.stack(_encoded(own, columns, job)[rows])
        y = job.ranks.stack(own.y if len(rows) == len(own.y) else own.y[rows])
        distinct = first_of_each(x)
        samples.append((x, y) if len(distinct) == len(x) else (x[distinct], y[distinct]))
    top, most = samples[-1], max(samples[::-1], key=lambda sample: len(sample[0]))
    first, second = (top, most) if len(top[0]) >= LEAST_RUNS else (most, top)
    _, transform, projection = choose_basis(*first, transforms, job)
    if second is not first:
        projection = projection.joined(choose_basis(*second, [transform], job).projection)
    return job.ranks.first((transform, projection))


def _some(table: Table, rows: Indices, job: Job) -> Table:
    """A sample of those rows, from all ranks."""
    most = int(np.clip(2**26 // table.y.shape[1], PILOT_ROWS, MOST_ROWS))
    rows, table = rows[sample_rows(len(rows), most, job.ranks)], replace(table, gradients=None)
    return (table if len(rows) == len(table.x) else table[rows]).joined(job.ranks)


def _level(
    table: Table,
    inner: Fitted,
    lower: Field | None,
    basis: tuple[Transform, Projection],
    columns: Columns,
    job: Job,
) -> tuple[Field, Validation]:
    held, (transform, projection) = inner.cross_validation.predicted, basis
    assert held is not None
    own = table.at_level(inner.fidelity)
    own = _some(own, np.flatnonzero(np.isin(own.numbers, held.rows)), job)
    below = (table.at_level(each.fidelity) for each in inner.levels[:-1])
    borrowed = [_some(each, np.arange(len(each.x)), job) for each in below]
    order = np.argsort(held.rows)
    places = order[np.searchsorted(held.rows, own.numbers, sorter=order)]
    noise = inner.moments(own.x)[2] * (not inner.noise_known)
    level = Loadings(own, borrowed, *basis, held.mean[places], held.std[places] ** 2, noise)
    x, alone = for_training(inner.encoder, own.x, inner.encoder.width), replace(job, sharded=False)
    folds = design_of(x, columns, alone).folds(x, 10, job.seed, ALONE)
    shape = level.fit(for_training(inner.encode, own.x, inner.committee.widths[0]), folds, alone)
    slabs = list(check.slabs(own.y.shape[1], 4 * level.final.shape[1]))
    parts = parallel_map(lambda part: level.calibrate(part, columns), slabs, job.n_threads)
    arrays = {key: np.hstack([own.pop(key) for own, _ in parts]) for key in list(parts[0][0])}
    scores = Validation.side_by_side([each for _, each in parts])
    assert scores.predicted is not None
    scores = scores.at_rows(own.numbers[scores.predicted.rows], inner.n_given)
    field = Field(
        **arrays,
        transform=transform,
        cross_validation=scores,
        noise_known=inner.noise_known,
        n_rows=inner.n_rows,
        n_given=inner.n_given,
        runs=None,
        fidelity=inner.fidelity,
        lower=lower,
        inner=inner,
        shape=shape,
        projection=projection,
    )
    return field, replace(scores, notes=inner.cross_validation.notes)


def fit_field(table: Table, n_given: int, columns: Columns, job: Job) -> Field | None:
    """None if the outputs are better each with members of its own, or if the settings say so."""
    n_outputs, spread = table.y.shape[1], replace(job, sharded=True)
    if n_outputs <= FEW_OUTPUTS or job.settings.fixes_outputs:
        return None
    bad = np.flatnonzero(np.isin(table.numbers, _bad_runs(table, columns, spread)))
    good = table[all_but(bad, len(table.x))] if len(bad) else table
    transform, projection = basis = _basis(good, columns, spread)
    n_varying = int(np.count_nonzero(transform.scaling.scale))
    if n_outputs <= MOST_OUTPUTS and projection.rank >= max(n_varying, 1):
        return None
    if projection.rank == 0:  # all the outputs are constant
        basis = transform, (projection := replace(projection, anchors=np.arange(1)))
    coordinates = replace(columns, output_names=None)
    n_full, field = budget(n_outputs, LEAST_FULL), None
    inner = fit_levels(
        projection.table(good, transform), n_given, coordinates, inner_job(job), n_full
    )
    keeps = keeps_runs(int(job.ranks.total(len(table.x))), table, job)
    for each in inner.levels:
        field, scores = _level(good, each, field, basis, columns, job)
        if keeps:
            own = table.at_level(each.fidelity)
            field = replace(field, runs=own[np.arange(len(own.x))].joined(job.ranks))
        field = with_scores(field, scores, table[bad].at_level(each.fidelity).joined(job.ranks))
    return field


def fit_any(table: Table, n_given: int, columns: Columns, job: Job) -> Field | Fitted:
    return fit_field(table, n_given, columns, job) or fit_levels(table, n_given, columns, job)
