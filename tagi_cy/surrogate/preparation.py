"""From one fidelity's runs to what its members are trained on."""

from dataclasses import dataclass, replace

import numpy as np

from tagi_cy._core.runs import Columns
from tagi_cy._runtime.threads import map_rows, parallel_map
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.data import Data, Gradients, Job, Rows, View
from tagi_cy.surrogate.encoder import Encoder
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.hyperparameters import Covariance, learn
from tagi_cy.surrogate.links import choose_ends
from tagi_cy.surrogate.outliers import LEAST_ROWS
from tagi_cy.surrogate.process_training import MOST_INPUTS
from tagi_cy.surrogate.scaling import for_training, rounded
from tagi_cy.surrogate.screening import Screen
from tagi_cy.surrogate.settings import OPEN
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Link, Transform

ROWS = 200  # that decide whether a guide helps
DECISIVE = 4  # the gain in log evidence that it must bring
NONE = np.arange(0)


def standardised(x: Array, table: Table, transform: Transform) -> Data:
    """With the inputs `x`, which already are."""
    noise = None if table.noise_std is None else transform.noise(table.y, table.noise_std)
    return Data(x, for_training(transform, table.y), noise, known=noise is not None)


@dataclass(frozen=True)
class Prepared:
    encoder: Encoder
    transform: Transform
    guided: Indices
    data: Data


def _prepared(
    table: Table,
    encoder: Encoder,
    ends: Array,
    bounds: Array,
    lower: Fitted | None,
    guided: Indices,
    job: Job,
) -> Prepared:
    transform = Transform.fit(table.y, ends, bounds, job.settings.y_scaling, job.shards)

    def encode(x: Array) -> Array:
        rows = for_training(encoder, x, encoder.width)
        if lower is None or len(guided) == 0:
            return rows
        below = map_rows(lambda part: (lower.latent_mean(part),), x, 1024, job.n_threads)[0]
        return np.ascontiguousarray(np.hstack([rows, rounded(below[:, guided])]))

    data = standardised(encode(table.x), table, transform)
    if data.x.shape[1] > table.x.shape[1]:
        guides = np.full(table.y.shape[1], -1)
        guides[guided] = encoder.width + np.arange(len(guided))
        probes = encode(replace(data, x=table.x).probes(job.shards))
        data = replace(data, view=View(encoder.used, guides, probes))
    if table.gradients is not None:
        # A constant column has no scale for its derivatives to be measured in.
        by_x = np.where((slopes := encoder.slopes(table.x)) > 0, slopes, np.nan)
        by_y = transform.scaling.inverse / transform.steepness(table.y)
        values, leanings = rounded(table.gradients * by_y[..., None] / by_x), None
        if lower is not None and len(guided):
            leanings = rounded(lower.latent_jacobian(np.array(table.x, float))[1] / by_x)
        data = replace(data, gradients=Gradients(values, np.ones(table.y.shape[1]), leanings))
    return Prepared(encoder, transform, guided, data)


def _cost(rows: Rows) -> float:
    """−log evidence of the values."""
    rows = Screen.choose(rows := replace(rows, slopes=None), MOST_INPUTS).rows(rows)
    options = (Covariance(2, 0, warps, guided=rows.guided) for warps in (False, True))
    return min(learn(covariance, rows, most_rows=ROWS).cost for covariance in options)


def _helped(data: Data, job: Job) -> Indices:
    """The outputs that a Gaussian process finds likelier with their guide than without."""
    assert data.view is not None
    every, alone = np.arange(len(data.x)), data.view._replace(guides=0 * data.view.guides - 1)
    samples = [
        each.columns(slice(k, k + 1)).sample(every, ROWS, job.seed, job.shards)
        for k in range(data.y.shape[1])
        for each in (data, replace(data, view=alone))
    ]
    costs = np.reshape(job.ranks.first(parallel_map(_cost, samples, job.n_threads)), (-1, 2))
    varies = np.array(
        [np.ptp(r.x[:, k]) > 0 for r, k in zip(samples[::2], data.view.guides, strict=True)]
    )
    needed = np.clip(len(samples[0].y) / 3 - 1, 0, DECISIVE)  # since few runs cannot gain much
    return np.flatnonzero((costs[:, 0] + needed < costs[:, 1]) & varies)


def prepare(
    table: Table, columns: Columns, bounds: Array, most_tested: int, lower: Fitted | None, job: Job
) -> Prepared:
    """If no guide helps, all is as it would be with no lower fidelity."""
    encoder = Encoder.choose(table.x, columns.categories, job.settings, job.shards)
    x = for_training(encoder, table.x, encoder.width)
    ends = choose_ends(x, table.y, bounds, most_tested, job)
    if lower is not None:
        if job.shards.total(len(x)) < LEAST_ROWS:  # too few to show that an output needs a link
            ends = np.where(Link(lower.transform.ends).curved, ends, np.array(OPEN)[:, None])
        # The cheaper runs know the inputs' ranges better, and whether an output needs its link.
        moved = np.setdiff1d(
            lower.encoder.scaling.moved_constants(table.x), list(columns.categories)
        )
        shared = encoder if any(job.shards.gather(len(moved))) else lower.encoder
        theirs = lower.transform.ends
        fits = np.all(job.shards.gather(np.isfinite(Link(theirs)(table.y)).all(axis=0)), axis=0)
        linked = np.where(fits & Link(theirs).curved, theirs, ends)
        trial = _prepared(table, shared, linked, bounds, lower, np.arange(len(fits)), job)
        if len(guided := _helped(trial.data, job)):
            ends[:, guided] = linked[:, guided]
            return _prepared(table, shared, ends, bounds, lower, guided, job)
    return _prepared(table, encoder, ends, bounds, None, NONE, job)
