"""Finds bad runs: those that the others contradict, and that leave no trace in their neighbours.

A narrow peak or a jump also surprises a model that has not seen it. But the runs around it share
some of the surprise, or were already heading that way.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import linprog

from tagi_cy._runtime.ranks import ALONE
from tagi_cy._runtime.threads import check_cancelled, parallel_map
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.data import TINY, Data, Job, Rows, sample_rows
from tagi_cy.surrogate.folds import group_equal_rows
from tagi_cy.surrogate.hyperparameters import Covariance, learn
from tagi_cy.surrogate.process import MOST_ROWS, Process, squared_distances
from tagi_cy.surrogate.process_training import MOST_INPUTS
from tagi_cy.surrogate.scaling import Scaling, rounded
from tagi_cy.surrogate.screening import Screen

LEAST_ROWS = 10  # below which the others can contradict nothing
MOST_ROUNDS = 5
SUSPECT = 0.15  # the share of all squared scores at which one run is looked into
NEAR = 8  # runs that count as neighbours
SLIGHT = 0.1  # of the output's std: an error that spoils nothing
APART = 4  # how many times the worst error of the others a bad run's must be


class _Fit(NamedTuple):
    """A process without some runs. Each array has an entry for every run, in units of the kept
    runs' std: a kept run's residual is that of leaving it out too."""

    y: Array
    residuals: Array
    scores: Array
    places: Array


def _without(rows: Rows, out: np.ndarray, warps_output: bool, n_threads: int | None) -> _Fit:
    check_cancelled()
    scaling = Scaling.of(rows.y[~out, None], ALONE)
    inverse = 1 / (scaling.scale[0] or abs(scaling.centre[0]) * TINY or 1)
    y = rounded(((rows.y - scaling.centre[0]) * inverse).clip(-1e100, 1e100))
    level = min(rows.level**0.5 * inverse, 1e15) ** 2  # the inverse's own square may overflow
    rows = Rows(rows.x, y, rows.weight, float(np.float32(level)))
    rows = Screen.choose(rows[~out], MOST_INPUTS).rows(rows)
    # A direction sharpens the verdict, but lets few runs be fitted too well to judge by.
    rank = int(warps_output and len(y) >= 12 * rows.x.shape[1] + 20)
    found = learn(Covariance(2, rank, True, warps_output), rows[~out], most_rows=200)
    process = Process.conditioned(found, rows[~out], 0, n_threads)
    residuals, var = np.empty((2, len(y)))
    residuals[~out], var[~out] = process.left_out(found, rows[~out], n_threads)
    if out.any():
        mean, epistemic = process.moments(rows.x[out])
        residuals[out] = y[out] - mean[:, 0]
        var[out] = epistemic[:, 0] + found.noise(rows[~out]) / rows.weight[out] ** 2
    return _Fit(y, residuals, residuals / np.sqrt(var + TINY), rows.x * np.sqrt(found.metric[0]))


def _separable(x: Array, group: np.ndarray) -> bool:
    """Whether a hyperplane parts the group from the other runs."""
    signed = np.column_stack([x, np.ones(len(x))]) * np.where(group, -1, 1)[:, None]
    free = np.zeros(signed.shape[1])
    return bool(linprog(free, signed, -np.ones(len(x)), bounds=(None, None)).success)


def _is_feature(fit: _Fit, run: int, out: np.ndarray) -> bool:
    others, error, side = fit.y[~out], abs(fit.residuals[run]), np.sign(fit.residuals[run])
    # Beside a long tail, one more step of that size is no surprise.
    span, middle = np.ptp(others), np.ptp(np.quantile(others, [0.25, 0.75]))
    if span > 20 * middle and error * middle <= span**2:
        return True
    order = np.argsort(squared_distances(fit.places[[run]], fit.places)[0], kind="stable")
    order = order[fit.y[order] != fit.y[run]]
    near, around = order[: int(np.clip(len(order) // 6, 3, NEAR))], order[~out[order]]
    # Runs that are as surprising, on the same side, lie near or have a region to themselves.
    alike = out & (np.sign(fit.residuals) == side) & (fit.y != fit.y[run])
    group = alike | (np.arange(len(out)) == run)
    shared = alike[near].any() or (alike.any() and _separable(fit.places, group))
    if shared or error > 10 * span:  # alone, a value of another order is a mistake
        return bool(shared)
    # Of all the others, a neighbour is predicted worst.
    surprise = (fit.residuals * abs(fit.scores))[around]
    felt = np.max(side * surprise[: len(near)]) > 1.5 * abs(surprise[len(near) :]).max()
    # The others were heading for their extreme there.
    heading = np.sum(side * others > side * (fit.y[run] - fit.residuals[run])) <= 1
    # A run nearby has that value too, as across a jump.
    matched = np.min(abs(fit.y[around[:NEAR]] - fit.y[run])) < error / 30
    # It is the last run along some input, as in a boundary layer, and the fit is not that sure.
    beyond = (fit.places[run] < fit.places[~out].min(0)) | (
        fit.places[run] > fit.places[~out].max(0)
    )
    at_edge = beyond.any() and error < APART**2 * abs(fit.residuals[~out]).max()
    return bool(felt or heading or matched or at_edge or error < SLIGHT)


def _apart(rows: Rows, out: np.ndarray, n_threads: int | None) -> tuple[_Fit, np.ndarray]:
    """Those of the suspects that lie far beyond the errors of all other runs, under a process that
    has seen all the others."""
    while True:
        fit = _without(rows, out, warps_output=True, n_threads=n_threads)
        errors, scores = abs(fit.residuals) * rows.weight, abs(fit.scores)
        # The fewer the runs, the more often all but one are fitted well by luck.
        caution = max(60 / len(out), 1) ** 2
        far = errors > caution * APART * errors[~out].max()
        far &= scores > APART * max(scores[~out].max(), 2)
        if far.sum() in (0, out.sum()):
            return fit, far
        out = far


def _bad_runs(rows: Rows, n_threads: int | None) -> np.ndarray:
    """Sets aside the most surprising run, round after round, since one can mask another."""
    out, bad = np.zeros((2, len(rows.y)), bool)
    for _ in range(min(MOST_ROUNDS, len(rows.y) // LEAST_ROWS)):
        # A warp of the output would draw a wild value in, and hide it.
        fit = _without(rows, out, warps_output=False, n_threads=n_threads)
        worst = np.argmax(np.where(out, 0, abs(fit.residuals * fit.scores) * rows.weight))
        same = rows.y == rows.y[worst]  # as the marks of failed runs are
        same = same if same.mean() <= 0.2 else np.arange(len(same)) == worst
        squares = [(each[~out] ** 2).sum() for each in (fit.scores, fit.residuals)]
        own = [(each[same] ** 2).sum() for each in (fit.scores, fit.residuals)]
        if not np.any(own > SUSPECT * np.array(squares)) or np.mean(out | same) > 0.25:
            break
        out = out | same
        fit, apart = _apart(rows, out, n_threads)
        if apart.any() and np.ptp(fit.y[~apart]) > 0:
            for run in np.flatnonzero(apart).tolist():
                bad[run] = not _is_feature(fit, run, apart)
    return np.asarray(bad)


def find_outliers(data: Data, most_tested: int, job: Job) -> Indices:
    """This rank's bad runs. The inputs are standardised, and the outputs only linked. Of many rows
    a sample is searched with the extremes, and of many outputs those with the wildest values."""
    ranks, n = job.shards, len(data.x)
    scaling = Scaling.of(data.y, ranks)
    extremes = [data.y.min(axis=0), data.y.max(axis=0)] if n else [scaling.centre]
    wildest = np.max(ranks.gather(abs(scaling.standardise(np.array(extremes))).max(axis=0)), axis=0)
    outputs = np.argsort(-rounded(wildest), kind="stable")[:most_tested]
    outputs = outputs[wildest[outputs] > 0]
    own = sample_rows(n, min(MOST_ROWS, 2**19 // data.x.shape[1] + 200), ranks)
    for k in outputs if len(own) < n else ():
        order = np.argsort(data.y[:, k])
        own = np.union1d(own, [order[:MOST_ROUNDS], order[-MOST_ROUNDS:]])
    noise = None if data.noise is None else data.noise[np.ix_(own, outputs)]
    sample = Data(data.x[own], data.y[np.ix_(own, outputs)].astype(float), noise, data.known)
    sample = sample.joined(ranks)

    def search(k: int) -> np.ndarray:
        column = sample.columns(slice(k, k + 1))
        y = rounded(
            column.y * scaling.inverse[outputs[k]] - (scaling.centre * scaling.inverse)[outputs[k]]
        )
        copies = group_equal_rows(np.hstack([column.x, y]))
        distinct = np.unique(copies, return_index=True)[1]
        levels = column.noise_levels()
        weight = np.sqrt(column.precisions(levels)[:, 0])
        level = column.known * levels[0] * scaling.scale[outputs[k]] ** 2
        rows = Rows(column.x, column.y[:, 0], weight, level)[distinct]
        return np.asarray(_bad_runs(rows, job.n_threads)[copies])

    found = job.ranks.first(parallel_map(search, range(len(outputs)), job.n_threads))
    bad = np.any([np.zeros(len(sample.x), bool), *found], axis=0)
    return np.asarray(own[bad[ranks.own_part(len(own))]])
