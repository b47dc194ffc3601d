"""A Gaussian process's lengths, directions, warps and noise: their prior, and their mode.

`_kernels/laplace/evidence.pyx` has the model. There every column is scaled to [0, 1].
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tagi_cy._kernels.laplace.evidence import LEAST_NUGGET, LEAST_SLOPE_NUGGET, NO_GUIDE, Evidence
from tagi_cy._runtime.simd import kernel_table
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.data import Rows, Slopes

STEPS = 60
MOST_ROWS = 600
TOLERANCE = 0.02  # in log evidence
STEP = 0.01  # of a central difference of kernels, which loses twice the digits that features do
GUIDED_WARPS = 0.4  # of the usual size, since a guide has the output's shape already
WARP, NUGGET = -6, -5  # among the hyperparameters


class Covariance(NamedTuple):
    order: int  # 2 or 3 for Matérn's 5/2 or 7/2, and 0 for the Gaussian kernel
    rank: int  # the learned directions, beside a length for each input
    warps: bool = True
    warps_output: bool = True  # too
    length: float = 0  # if positive, every input's, in units of its range
    guided: bool = False  # whether the last input is a cheaper model's prediction of the output


@functools.lru_cache(maxsize=8)
def _prior(covariance: Covariance, n_inputs: int, known: bool) -> tuple[Array, Array]:
    """The hyperparameters' centre, and a root of their covariance. The lengths share
    a part of theirs, and so do the inputs' warps, which lean towards the logarithm's side."""
    d, warps = n_inputs, covariance.warps * (GUIDED_WARPS if covariance.guided else 1)
    both, fixed = warps * covariance.warps_output, covariance.length
    blocks = [  # how many, their centre, each one's own std, and the shared std
        (d, np.log(fixed), 0, 0) if fixed else (d, np.log(d) / 2, 1, 0.8),  # log length
        (d, 0.3 * warps, warps, 0.5 * warps),  # an input's warp
        (d * covariance.rank, 0, 1.5 / d**0.5, 0),  # directions
        (1, 0.5 * both, 2.5 * both, 0),  # the output's warp
        (1, -9, 5, 0),  # log nugget
        (1, 1, 2.5, 0),  # log trend
        (1, 1, 3 * known, 0),  # log c, which only a known noise has
        (1, -9, 5, 0),  # the slopes' log nugget
        (1, 6, 3, 0) if covariance.guided else (1, NO_GUIDE, 0, 0),  # log guide
    ]
    centre = np.concatenate([np.full(count, float(middle)) for count, middle, *_ in blocks])
    root, first = np.zeros((len(centre), len(centre))), 0
    for count, _, own, shared in blocks:
        part = slice(first, first := first + count)
        extra = (np.sqrt(own**2 + count * shared**2) - own) / max(count, 1)
        root[part, part] = own * np.eye(count) + extra
    if covariance.guided:  # it is warped nearly as the output is, and matters mostly linearly
        centre[2 * d - 1], root[2 * d - 1] = centre[WARP], root[WARP] + 0.3 * root[2 * d - 1]
        centre[d - 1] += 1
    return centre, root


@dataclass(frozen=True)
class Hyperparameters:
    """In the rows' own units, as an `Expansion` takes them. Each warp is measured from the end of
    its column where it is steepest."""

    covariance: Covariance
    mode: Array
    origin: Array  # (X + 1,), the output's last
    kappas: Array  # likewise
    ceiling: float
    metric: Array  # (1 + rank, X)
    signal: float
    nugget: float  # these four are relative to the signal
    slope_nugget: float
    trend: float
    guide: float
    guide_length: float  # its logarithm
    scatter: float  # the known noise variance of a row of weight one, in the output's units
    known: bool
    cost: float  # −log posterior, comparable between transforms of the same rows

    def _warped(self, table: Array, columns: slice) -> Array:
        kappas = self.kappas[columns]
        return np.asarray(np.log1p((table - self.origin[columns]) * kappas) / kappas)

    def coordinates(self, x: Array) -> Array:
        t = self._warped(x, slice(-1))
        return np.hstack([t * self.metric[0], t @ self.metric[1:].T])

    def _slopes(self, y: Array) -> Array:
        """Of the output by its warped value."""
        return np.asarray(1 + self.kappas[-1] * (y - self.origin[-1]))

    def latent(self, rows: Rows) -> tuple[Array, Array]:
        """The warped outputs, followed by their slopes, and the noise variances of both."""
        steepness = self._slopes(rows.y)
        values = self._warped(rows.y, slice(-1, None))
        if rows.slopes is not None:
            values = np.append(values, rows.slopes.value / steepness[rows.slopes.run])
        noise = self.signal * self.nugget + self.scatter / (rows.weight * steepness) ** 2
        return values, np.append(noise, np.full(rows.n_slopes, self.signal * self.slope_nugget))

    def slope_noise(self, rows: Rows) -> float:
        """The mean noise variance of a slope."""
        return self.signal * self.slope_nugget * float(np.mean(self._slopes(rows.y) ** 2))

    def noise(self, rows: Rows) -> float:
        """The mean noise variance of a row of weight one."""
        even = self.signal * self.nugget * np.mean(self._slopes(rows.y) ** 2)
        return self.scatter + (0 if self.known else float(even))

    @property
    def misfit(self) -> float:
        """Beside a known noise, the nugget is the process's own error."""
        return self.known * self.signal * self.nugget

    def prior_std(self, n_centres: int) -> Array:
        """Of the weights of the kernels, the trend and a constant that is all but free."""
        shares = np.array([1] * n_centres + [self.trend] * self.metric.shape[1] + [1e4], float)
        shares[-2:] += self.guide * np.exp([2 * self.guide_length, 0])
        return np.asarray(np.sqrt(self.signal * shares))


def _first_directions(unit: Array, rank: int) -> Array:
    """(X, rank). At zero their gradient vanishes, so one starts along the output's trend and the
    others at random."""
    d = unit.shape[1] - 1
    directions = 0.3 / d**0.5 * np.random.default_rng(0).normal(size=(d, rank))
    ranks = np.argsort(np.argsort(unit[:, -1], kind="stable"), kind="stable")
    x = unit[:, :-1] - unit[:, :-1].mean(axis=0)
    slopes = np.linalg.solve(x.T @ x + 0.01 * np.eye(d), x.T @ ranks)
    directions[:, :1] = (0.7 * slopes / (np.linalg.norm(slopes) + 1e-300))[:, None]
    return np.asarray(directions)


class _Search:
    """The evidence of a sample of the observations, whose cost is cubic in their number."""

    def __init__(self, covariance: Covariance, rows: Rows, most: int) -> None:
        """The rows are scaled to the unit range."""
        rows, table, known = rows.at_most(most), kernel_table(check.FLOATS[0]), rows.level > 0
        run, _, slopes, _ = rows.slopes or Slopes(np.arange(0), rows.x[:0], rows.y[:0])
        points = np.column_stack([rows.points(STEP), np.append(rows.y, rows.y[run].repeat(2))])
        self.unit, self.prior = points[: len(rows.y)], _prior(covariance, rows.x.shape[1], known)
        self.size, (order, rank) = len(rows.y) + len(slopes), covariance[:2]
        noise = rows.level / rows.weight**2
        self.evidence = Evidence(
            table, order, rank, points, noise, known, *self.prior, slopes, 0.5 / STEP
        )
        self.cost = np.inf
        self.mode: Array = np.zeros(len(self.prior[0]))

    def descend(self, start: Array, steps: int) -> None:
        """Keeps the result if it is the best so far."""
        cost = self.evidence.minimise(mode := start.copy(), steps, TOLERANCE)
        if cost < self.cost:
            self.cost, self.mode, self.variance = cost, mode, self.evidence.variance

    @property
    def values(self) -> Array:
        return np.asarray(self.prior[0] + self.prior[1] @ self.mode)

    @property
    def seems_noisy(self) -> bool:
        return bool(self.variance * np.exp(self.values[NUGGET]) > 0.005 * self.unit[:, -1].var())


def _search(covariance: Covariance, rows: Rows, most_rows: int) -> _Search:
    d, size = rows.x.shape[1], len(rows.y) + rows.n_slopes
    search = _Search(covariance, rows, int(np.clip(16 * d, 200, most_rows)))
    start, root = search.mode.copy(), search.prior[1]
    directions = _first_directions(search.unit, covariance.rank)
    start[2 * d : WARP] = directions.ravel() / root.diagonal()[2 * d : WARP]
    search.descend(start, STEPS)
    # From long lengths, whatever wiggles can be taken for noise. So short ones are tried too, if
    # there seems to be noise, or so few rows that it costs little.
    if not covariance.length and (size <= 100 or search.seems_noisy):
        start[:d] = -1.5 / root[:d, :d].sum(axis=1)
        search.descend(start, STEPS)
    # Real noise takes more rows to see through.
    if (rows.level > 0 or search.seems_noisy) and search.size < min(size, most_rows):
        first, search = search, _Search(covariance, rows, most_rows)
        search.descend(first.mode, STEPS // 2)
        search = search if np.isfinite(search.cost) else first
    return search


def learn(
    covariance: Covariance, rows: Rows, start: Array | None = None, most_rows: int = MOST_ROWS
) -> Hyperparameters:
    """The posterior's mode, by a search from the prior's centre, or a few steps from an earlier
    `mode`. Rows are weighed only by a known noise: the output's warp stands for a learned shape."""
    points, (d, rank) = rows.points(STEP), (rows.x.shape[1], covariance.rank)
    low = np.append(points.min(axis=0), rows.y.min())
    span = np.append(np.ptp(points, axis=0), np.ptp(rows.y))
    span[span == 0] = 1
    level, slopes = rows.level / span[-1] ** 2, rows.slopes
    if slopes is not None:
        slopes = slopes._replace(
            direction=slopes.direction / span[:-1], value=slopes.value / span[-1]
        )
    x, y = (rows.x - low[:-1]) / span[:-1], (rows.y - low[-1]) / span[-1]
    problem, search = (
        (covariance, replace(rows, x=x, y=y, level=level, slopes=slopes), most_rows),
        None,
    )
    if start is not None:
        (search := _Search(*problem)).descend(start, STEPS // 8)
    if search is None or not np.isfinite(search.cost):
        search = _search(*problem)
    q = search.values
    p = np.append(q[d : 2 * d], q[WARP])
    p[abs(p) < 1e-6] = 1e-6
    kappas = np.sign(p) * np.expm1(abs(p)) / span
    units = p / kappas  # of a warp log(1 + κ x)/κ, in which the unit range is one
    metric = np.vstack([np.exp(-q[:d]), q[2 * d : WARP].reshape(d, rank).T]) / units[:-1]
    nugget, trend, c, slope_nugget, guide = np.exp(q[NUGGET:]).tolist()
    return Hyperparameters(
        *(covariance, search.mode, low + span * (p < 0), kappas),
        *(float(abs(p[-1]) + np.log(2)), np.ascontiguousarray(metric)),
        float(search.variance * units[-1] ** 2),
        *(nugget + LEAST_NUGGET, slope_nugget + LEAST_SLOPE_NUGGET, trend, guide, float(q[d - 1])),
        *(float(search.variance * c * level * span[-1] ** 2), rows.level > 0),
        search.cost + search.size * float(np.log(span[-1])),
    )
