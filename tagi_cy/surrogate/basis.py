"""Chooses the few coordinates from which a field's outputs follow linearly.

There are two sorts. Principal components average out noise. Anchors are outputs themselves, each
picked to explain the most of the rest. They keep the simple form that a physical quantity has,
where a late component oscillates with the inputs. Each sort is tried with the outputs' logarithms
and without, and a Gaussian process's held-out error decides.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.data import TINY, Job, Rows, some_of
from tagi_cy.surrogate.folds import Folds, all_but, deal_folds
from tagi_cy.surrogate.hyperparameters import Covariance, learn
from tagi_cy.surrogate.outliers import LEAST_ROWS
from tagi_cy.surrogate.process import Process
from tagi_cy.surrogate.process_training import MOST_INPUTS
from tagi_cy.surrogate.recipe import MOST_OUTPUTS
from tagi_cy.surrogate.scaling import rounded, spans_decades
from tagi_cy.surrogate.screening import Screen
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.white_noise import WhiteNoise, signal_projector

SAMPLED = 2048  # outputs that the choice goes by
PILOT_ROWS = 256
LEAST_RANK, LEAST_FULL = 40, 10  # the most coordinates of the largest fields, and with networks
SLACK = 1.12  # times the least error: what a shorter basis may have
GAIN = 1.2  # that components must have over anchors, and logarithms over the plain scale
ALL_ANCHORS = (
    64  # outputs, up to which every one is an anchor; the least number then falls smoothly
)
MOST_STRAYS = 8


def budget(n_outputs: int, least: int) -> int:
    """Up to MOST_OUTPUTS, every output may be a coordinate. Beyond, their number falls smoothly."""
    return min(max(MOST_OUTPUTS**2 // n_outputs, least), n_outputs)


@dataclass(frozen=True)
class Projection:
    """The coordinates are the components of the `sampled` latent outputs, and then the anchors."""

    sampled: Indices
    components: Array  # (sampled, components)
    anchors: Indices

    @property
    def rank(self) -> int:
        return len(self.components.T) + len(self.anchors)

    @property
    def used(self) -> Indices:
        return np.append(self.sampled, self.anchors)

    def __call__(self, used: Array, power: int = 1) -> Array:
        """From the `used` outputs, along the last axis. Variances take the second power."""
        n = len(self.sampled)
        return np.concatenate([used[..., :n] @ self.components**power, used[..., n:]], axis=-1)

    def covariance(self, variances: Array) -> Array:
        """(R, R), of independent noise in the `used` outputs."""
        own, anchors = np.split(variances, [len(self.sampled)])
        weighted = self.components * own[:, None]
        across = (self.anchors[:, None] == self.sampled) @ weighted
        return np.block([[self.components.T @ weighted, across.T], [across, np.diag(anchors)]])

    def table(self, table: Table, transform: Transform) -> Table:
        """The runs, with the coordinates for their outputs."""
        transform, parts = transform.outputs(self.used), []
        size = len(self.used) * (1 if table.gradients is None else table.x.shape[1])
        for rows in check.slabs(max(len(table.x), 1), size):
            own = table.rows(rows).outputs(self.used)
            std, slopes = own.noise_std, own.gradients
            if std is not None:
                std = np.sqrt(self(transform.noise(own.y, std), 2))
            if slopes is not None:
                by_y = transform.scaling.inverse / transform.steepness(own.y)
                slopes = self(slopes.swapaxes(1, 2) * by_y[..., None, :]).swapaxes(1, 2)
            parts.append(
                replace(own, y=self(rounded(transform(own.y))), noise_std=std, gradients=slopes)
            )
        return Table.stacked(parts)

    def joined(self, other: Projection) -> Projection:
        sampled = max(self.sampled, other.sampled, key=len)
        tables = [each.components for each in (self, other) if each.components.size]
        anchors = np.append(self.anchors, other.anchors[~np.isin(other.anchors, self.anchors)])
        return Projection(sampled, np.hstack([np.zeros((len(sampled), 0)), *tables]), anchors)

    def state(self) -> State:
        return vars(self).copy()

    @classmethod
    def from_state(cls, state: State, n_outputs: int) -> Projection:
        sampled, anchors = (np.arange(n_outputs)[state[key]] for key in ("sampled", "anchors"))
        shape = len(sampled), state["components"].shape[1]
        return cls(sampled, check.shaped(state["components"], "components", shape), anchors)


def smoother(own: Array, others: Array, error: Array, weights: Array | None = None) -> Array:
    """(R + 1, rows): times the rows' outputs, the loadings of the coordinates and then of one.

    It is the regression on coordinates that will be predicted with the mean squared `error`, which
    makes it a ridge regression. `others` are further rows, centred and weighed, that share only
    the slopes. `weights` are the own rows' precisions.
    """
    weights = np.ones(len(own)) if weights is None else weights / weights.mean()
    centre, roots = weights @ own / len(own), np.sqrt(np.append(weights, np.ones(len(others))))
    design = np.vstack([own - centre, others]) * roots[:, None]
    gram = design.T @ design
    count = (
        len(own) * np.trace(gram) / (np.sum(design[: len(own)] ** 2) + 1e-300)
        if len(others)
        else len(own)
    )
    ridge = min(count, len(design)) * error + TINY * np.diag(gram) + 1e-300
    slopes = np.linalg.solve(gram + np.diag(ridge), design.T * roots)
    return np.vstack([slopes, np.pad(weights, (0, len(others))) / len(own) - centre @ slopes])


def blind_smoother(
    own: Array,
    others: Array,
    error: Array,
    folds: Folds,
    *inputs: Array,
    weights: Array | None = None,
) -> Array:
    """(inputs, own, rows): times the rows' outputs, those that follow from each set of coordinates,
    by loadings from the other folds."""
    n, result = len(own) + len(others), np.zeros((len(inputs), len(own), len(own) + len(others)))
    for fold in folds:
        rest = all_but(fold, len(own))
        matrix = smoother(own[rest], others, error, None if weights is None else weights[rest])
        for each, given in zip(result, inputs, strict=True):
            each[np.ix_(fold, all_but(fold, n))] = given[fold] @ matrix[:-1] + matrix[-1]
    return result


def predicts_itself(own: Array, regressed: Array, true: Array) -> np.ndarray:
    """Which anchors are far better left to their own predictions than to the regression on all of
    them, which keeps a field smooth. Each array is (n, anchors)."""
    return np.asarray(
        np.sum((own - true) ** 2, axis=0) < np.sum((regressed - true) ** 2, axis=0) / 2
    )


def _anchors(z: Array, count: int) -> Indices:
    """Each in turn explains the most of what the earlier ones leave. Once nothing is left, as when
    they outnumber the runs, the rest are spread evenly. If most are taken, the best explained
    ones are those that are not."""
    left, chosen = z - z.mean(axis=0), list[int]()
    while len(chosen) < min(count, len(z) // 2) and (sizes := np.sum(left**2, axis=0)).max() > TINY:
        gains = np.sum(left * (left @ left.T @ left), axis=0) / (sizes + TINY)
        gains[chosen] = -1
        chosen.append(pick := int(np.argmax(gains >= (1 - 1e-9) * gains.max())))
        left -= np.outer(unit := left[:, pick] / np.sqrt(sizes[pick] + 1e-300), unit @ left)
    rest = np.setdiff1d(np.flatnonzero(np.ptp(z, axis=0)), chosen)
    if 0 < (surplus := len(chosen) + len(rest) - count) < count:
        rest = rest[np.argsort(np.sum(left[:, rest] ** 2, axis=0), kind="stable")[surplus:]]
    return np.append(chosen, np.random.default_rng(0).permutation(rest))[:count].astype(np.int64)


def _components(z: Array, count: int) -> Array:
    _, sizes, axes = np.linalg.svd(z - z.mean(axis=0), full_matrices=False)
    count = min(count, len(z) // 2, int(np.sum(sizes > 1e-7 * sizes[0])))
    return np.asarray(axes[:count].T * np.sign(axes[:count] @ z[0] + 1e-300) / z.shape[1] ** 0.5)


def _left_out(x: Array, values: Array) -> Array:
    """A process's residual at each run, had it been left out."""
    scale = values.std() + 1e-300
    rows = Rows(x, rounded((values - values.mean()) / scale), np.ones(len(x)))
    found = learn(
        Covariance(3, 1), rows := Screen.choose(rows, MOST_INPUTS).rows(rows), most_rows=200
    )
    return np.asarray(scale * Process.conditioned(found, rows, 0).left_out(found, rows, 1)[0])


class _Signal(NamedTuple):
    """Of the sampled outputs: their values without white noise, and their weights in a basis."""

    y: Array
    weights: Array
    is_noisy: bool

    @classmethod
    def of(cls, x: Array, y: Array, transform: Transform, job: Job) -> _Signal:
        """White noise would be the same part of every basis's error, and hide their differences.
        But unrelated outputs look like it too, unless a process shows that they can be predicted.

        The noise counts if it is independent, and is much of a process's error on some output.
        Coordinates that took it in would spoil the quiet outputs, so each is then weighed by its
        precision. Noise within the SLACK of the mean counts as that much, or an exact output would
        leave no coordinate to the others.
        """
        z = rounded(transform(y))
        clean = signal_projector(z[:, :0], z)[0] @ z
        some, noise = some_of(np.flatnonzero(np.ptp(z, axis=0)), 5), WhiteNoise.of(z, clean)
        residuals = parallel_map(functools.partial(_left_out, x), list(z.T[some]), job.n_threads)
        errors, white = np.array([np.mean(each**2) for each in residuals]), noise.variances(z)
        if np.any((errors / 2 < white[some]) & (white[some] < 2 * errors)) and noise.is_real(z):
            least = (SLACK - 1) * np.sqrt(white).mean()
            weights = rounded(least / np.sqrt(least**2 + white))
            return cls(transform.restore(noise.signal @ z), weights, is_noisy=True)
        if 2 * np.sum(errors < np.mean((z - clean)[:, some] ** 2, axis=0) / 2) < len(some):
            y = transform.restore(clean)
        return cls(y, np.ones(y.shape[1]), is_noisy=False)


def _ranks(least: int, most: int) -> Iterator[int]:
    rank = max(least, 1)
    while rank < most:
        yield rank
        rank += max(rank // 4, 1)
    yield most


class Choice(NamedTuple):
    error: float  # the outputs' mean held-out RMSE, each over its std
    transform: Transform
    projection: Projection


def _pilot(
    x: Array, y: Array, signal: _Signal, transform: Transform, by_anchors: bool, job: Job
) -> Choice:
    """Adds coordinates until the rest is negligible or cannot be predicted. The final members do
    better than the process here, and the more so the smaller its error. So the rank goes by
    residuals that are scaled down."""
    most, sampled = budget(y.shape[1], LEAST_RANK), some_of(np.arange(y.shape[1]), SAMPLED)
    least = by_anchors * ALL_ANCHORS**3 // y.shape[1] ** 2
    if len(x) < LEAST_ROWS:  # too few to show that unrelated outputs can be predicted
        most = min(most, max(len(x), least))
    own, y = transform.outputs(sampled), y[:, sampled].astype(float)
    z, spread, (clean, weights, _) = rounded(own(y)), y.std(axis=0), signal
    columns = _anchors(z * weights, most) if by_anchors else np.arange(0)
    components = (
        np.zeros((0, 0)) if by_anchors else weights[:, None] * _components(z * weights, most)
    )
    coordinates = z[:, columns] if by_anchors else z @ components
    folds = deal_folds(np.arange(len(x)), 10, np.random.default_rng(job.seed))
    errors, hopes, residuals = {}, {}, np.zeros((len(x), 0))

    def relative_error(matrix: Array, given: Array) -> float:
        latent = matrix @ z
        anchors = columns[: given.shape[1]]
        better = predicts_itself(given[:, : len(anchors)], latent[:, anchors], z[:, anchors])
        latent[:, anchors[better]] = given[:, np.flatnonzero(better)]
        with np.errstate(over="ignore"):
            rmse = np.sqrt(np.mean((own.restore(latent) - clean) ** 2, axis=0))
        varies = spread > 0
        return float(np.average(np.minimum(rmse[varies] / spread[varies], 10), 0, weights[varies]))

    for rank in _ranks(least, coordinates.shape[1]) if coordinates.size else ():
        true, new = coordinates[:, :rank], coordinates[:, residuals.shape[1] : rank]
        more = np.transpose(
            parallel_map(functools.partial(_left_out, x), list(new.T), job.n_threads)
        )
        residuals = np.hstack([residuals, more])
        mse = np.mean(residuals**2, axis=0)
        shares = np.minimum(mse / (true.var(axis=0) + 1e-300), 1)
        given = true - residuals, true - residuals * shares**0.1, true
        matrices = [
            *blind_smoother(true, true[:0], mse * shares**0.2, folds, *given[:2]),
            *blind_smoother(true, true[:0], 0 * mse, folds, true),
        ]
        errors[rank], hopes[rank], truncation = map(relative_error, matrices, given, strict=True)
        if by_anchors:  # past the runs' span, further ones only predict themselves
            stalled = 2 * rank >= len(x) and errors[rank] < 1.5 * np.mean(np.sqrt(shares))
        else:
            stalled = rank >= 8 and shares[-len(new.T) :].min() > 0.7
        if stalled or (truncation < 0.3 * hopes[rank] and rank < 0.8 * len(sampled)):
            break
    rank = min((r for r in hopes if hopes[r] <= SLACK * min(hopes.values())), default=0)
    used = sampled[: 0 if by_anchors else None]
    projection = Projection(used, components[:, :rank].copy(), sampled[columns[:rank]])
    return Choice(errors.get(rank, np.inf), transform, projection)


def _with_strays(x: Array, y: Array, choice: Choice, job: Job) -> Projection:
    """An output that has little to do with the others weighs little in the mean error. It becomes
    an anchor if the coordinates leave much of it, and a process does far better."""
    error, transform, projection = choice
    coordinates = projection(transform.outputs(projection.used)(y[:, projection.used]))
    span = np.linalg.qr(np.column_stack([np.ones(len(y)), coordinates]))[0]
    left = np.empty(y.shape[1])
    for part in check.slabs(*y.shape[::-1]):
        z = transform.outputs(part)(y[:, part])
        left[part] = np.sum((z - span @ (span.T @ z)) ** 2, axis=0) / max(len(y) - len(span.T), 1)
    worst = np.argsort(-rounded(left), kind="stable")[:MOST_STRAYS]
    worst = worst[left[worst] > min(10 * error, 0.3) ** 2]
    z = transform.outputs(worst)(y[:, worst])
    residuals = parallel_map(functools.partial(_left_out, x), list(z.T), job.n_threads)
    better = [k for k, each in zip(worst, residuals, strict=True) if np.mean(each**2) < left[k] / 4]
    return replace(projection, anchors=np.append(projection.anchors, better).astype(np.int64))


def choose_basis(x: Array, y: Array, transforms: list[Transform], job: Job) -> Choice:
    """For distinct standardised inputs. The first transform has no link, unless it is alone. A link
    keeps an output from ever changing its sign, so it must show a GAIN. But if a tenth of the
    outputs span decades, it is the plain scale that must. Networks gain more on anchors than the
    process here shows, so components must too, unless there is noise, which no network takes out
    of an anchor."""
    sampled = some_of(np.arange(y.shape[1]), SAMPLED)
    signal = _Signal.of(x, y[:, sampled].astype(float), transforms[0].outputs(sampled), job)
    choices = [
        _pilot(x, y, signal, each, sort, job) for each in transforms for sort in (True, False)
    ]
    decades = spans_decades(abs(y[:, sampled]))
    link = GAIN ** (-1 if np.mean(decades > 0) > 0.1 else 1)
    handicaps = np.outer([1, link], [1, 1 if signal.is_noisy else GAIN]).ravel()[: len(choices)]
    best = choices[np.argmin(handicaps * [choice.error for choice in choices])]
    return best._replace(projection=_with_strays(x, y, best, job))
