"""Chooses each output's link, by the evidence of a Gaussian process with it and without."""

import numpy as np

from tagi_cy._runtime.ranks import ALONE
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.data import Job, Rows, sample_rows
from tagi_cy.surrogate.hyperparameters import Covariance, learn
from tagi_cy.surrogate.process_training import MOST_INPUTS
from tagi_cy.surrogate.scaling import Scaling, rounded, spans_decades
from tagi_cy.surrogate.screening import Screen
from tagi_cy.surrogate.settings import OPEN
from tagi_cy.surrogate.transform import Link

ROWS = 200


def _cost(x: Array, y: Array, ends: tuple[float, float]) -> float:
    """−log evidence, in the units of y."""
    link = Link(np.array(ends)[:, None])
    scaling = Scaling.of(t := link(y[:, None]), ALONE)
    rows = Rows(x, rounded(scaling.standardise(t))[:, 0], np.ones(len(y)))
    found = learn(Covariance(2, 0), Screen.choose(rows, MOST_INPUTS).rows(rows), most_rows=ROWS)
    return found.cost + float(np.log(scaling.scale * link.steepness(y[:, None])).sum())


def choose_ends(x: Array, y: Array, bounds: Array, most_tested: int, job: Job) -> Array:
    """(2, Y): the ends of the links, for standardised x.

    The candidates are the bounds that no run touches, and zero for an output that spans decades.
    The process without a link has a warp of its own, which follows a skewed output as well. So a
    link wins only if the output really dies away towards its end, and a safety margin, which would
    cross zero, stays as it is. Of many outputs some are tested, and the rest follow the nearest.
    """
    ranks, ends = job.shards, np.repeat(np.array(OPEN)[:, None], y.shape[1], axis=1)
    if job.settings.warp is False or job.settings.y_scaling is not None:
        return ends
    some = sample_rows(len(x), ROWS, ranks)
    x, sample = ranks.stack(x[some]), ranks.stack(y[some]).astype(float)
    low, high = ranks.ends(y)
    decades = spans_decades(sample) * (low > 0) + spans_decades(-sample) * (high < 0)
    floor = np.where(low > bounds[0], bounds[0], -np.inf)
    ceiling = np.where(high < bounds[1], bounds[1], np.inf)
    floor = np.where((decades > 0) & (low > 0), np.maximum(floor, 0), floor)
    ceiling = np.where((decades > 0) & (high < 0), np.minimum(ceiling, 0), ceiling)
    # No link, one from below, one from above, and one from both sides.
    options = np.array([ends, [floor, ends[1]], [ends[0], ceiling], [floor, ceiling]])
    open_ = np.flatnonzero(Link(options[3]).curved & (np.ptp(sample, axis=0) > 0))
    if len(open_) == 0:
        return ends

    def best(k: int) -> int:
        pairs = [tuple(option[:, k].tolist()) for option in options]
        costs = {pair: _cost(x, sample[:, k], pair) for pair in set(pairs)}
        costs[OPEN] += decades[k]  # each decade is a reason to expect a link
        return pairs.index(min(pairs, key=costs.__getitem__))

    places = np.linspace(0, len(open_) - 1, min(len(open_), most_tested)).round().astype(int)
    verdicts = np.array(job.ranks.first(parallel_map(best, open_[places].tolist(), job.n_threads)))
    nearest = abs(np.arange(len(open_))[:, None] - places).argmin(axis=1)
    ends[:, open_] = options[verdicts[nearest], :, open_].T
    return ends
