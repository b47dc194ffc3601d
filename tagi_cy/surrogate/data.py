"""Standardised runs, predictions of them, and how a fit is to be run."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import ndtr

from tagi_cy._io.checkpoint import Journal
from tagi_cy._runtime.limits import empty_table
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils.types import Array, Indices
from tagi_cy._utils.validation import slabs
from tagi_cy.surrogate.folds import first_of_each
from tagi_cy.surrogate.schedule import Rounds, Task
from tagi_cy.surrogate.settings import Settings

LEAST_NOISE = 1e-11  # variance
TINY = 1e-14  # a variance below the rounding of the training data
STEP = 1e-3  # of a central difference, at which its error and its rounding are both near 1e-7
MOST_RESIDUALS = 2_000_000  # more add time to the calibration, and nothing else


def take(table: Array, rows: Indices) -> Array:
    result = empty_table(len(rows), size := math.prod(table.shape[1:]))
    for part in slabs(*result.shape):
        result[part] = table[rows[part]].reshape(-1, size)
    return result.reshape(len(rows), *table.shape[1:])


def some_of(rows: Indices, most: int, seed: int = 0) -> Indices:
    """All of them, or that many at random, in their order."""
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(seed).choice(rows, most, replace=False))


def sample_rows(n: int, most: int, ranks: Ranks, seed: int = 0) -> Indices:
    """This rank's part of a sample of about `most` rows, out of n here and those of the others."""
    return some_of(np.arange(n), math.ceil(most * n / ranks.total(n)), seed)


class Slopes(NamedTuple):
    """One output's derivatives, each at a run and along a direction."""

    run: Indices
    direction: Array  # (slopes, X)
    value: Array
    weight: float = 1  # as a row's

    def at(self, kept: np.ndarray) -> Slopes:
        return Slopes(self.run[kept], self.direction[kept], self.value[kept], self.weight)


@dataclass(frozen=True)
class Rows:
    """One output's runs. A member sees each slope as the difference between a pair of points."""

    x: Array
    y: Array
    weight: Array  # the inverse of each row's relative noise std
    level: float = 0  # the noise variance of a row of weight one, if it is known
    slopes: Slopes | None = None
    seen: Indices | None = None  # the columns that its members may use, if not all
    guided: bool = False  # whether the last of those is its guide

    def __getitem__(self, chosen: np.ndarray) -> Rows:
        slopes = self.slopes
        if slopes is not None:
            places = np.full(len(self.y), -1)
            places[chosen] = np.arange(len(self.y[chosen]))
            run = places[slopes.run]
            slopes = slopes._replace(run=run).at(run >= 0)
        return replace(
            self, x=self.x[chosen], y=self.y[chosen], weight=self.weight[chosen], slopes=slopes
        )

    @property
    def n_slopes(self) -> int:
        return 0 if self.slopes is None else len(self.slopes.run)

    def at_most(self, most: int, seed: int = 0) -> Rows:
        """That many observations at random. If both are plenty, half are slopes."""
        n_values = most - min(self.n_slopes, most // 2)
        rows = self[some_of(np.arange(len(self.y)), n_values, seed)]
        kept = some_of(np.arange(rows.n_slopes), most - len(rows.y), seed)
        return replace(rows, slopes=rows.slopes and rows.slopes.at(kept))

    def points(self, step: float = STEP) -> Array:
        """The runs, and then for each slope the points that far ahead of its run and behind."""
        if self.slopes is None:
            return self.x
        moves = step * self.slopes.direction[:, None] * [[1], [-1]]
        pairs = self.x[self.slopes.run, None] + moves
        return np.vstack([self.x, pairs.reshape(-1, self.x.shape[1])])

    def features(self, of: Callable[[Array], Array], part: slice) -> Array:
        """Those observations of each feature, where the slopes follow the values."""
        n, (first, end, _) = len(self.y), part.indices(len(self.y) + self.n_slopes)
        if self.slopes is None or end <= n:
            return of(self.x[part])
        own = slice(max(first - n, 0), end - n)
        x, move = self.x[self.slopes.run[own]], STEP * self.slopes.direction[own]
        slopes = (of(x + move) - of(x - move)) / (2 * STEP)
        return np.vstack([of(self.x[first:]), slopes]) if first < n else slopes


@dataclass(frozen=True)
class Gradients:
    """Each array is (n, Y, inputs): the first columns of x, which the user's inputs are."""

    values: Array  # NaN where unknown
    weights: Array  # (Y,): of a slope, beside a row of weight one
    guide: Array | None = None  # how each output's guide follows the inputs

    def map(self, function: Callable[[Array], Array]) -> Gradients:
        guide = None if self.guide is None else function(self.guide)
        return Gradients(function(self.values), self.weights, guide)

    def slopes(self, width: int, guide: int, most: int, seed: int) -> Slopes | None:
        """Of a single output, for x of that width, with its guide in that column."""
        known = np.argwhere(~np.isnan(self.values[:, 0]))
        run, column = known[some_of(np.arange(len(known)), most, seed)].T
        direction = np.zeros((len(run), width))
        direction[np.arange(len(run)), column] = 1
        if self.guide is not None and guide >= 0:
            direction[:, guide] = self.guide[run, 0, column]
        values, weight = self.values[run, 0, column], float(self.weights[0])
        return Slopes(run, direction, values, weight) if len(run) else None


class View(NamedTuple):
    """For an x that has indicators or guides after the inputs."""

    common: Indices  # the columns that every output sees
    guides: Indices  # (Y,): each output's own one, or −1
    probes: Array  # in which the columns agree with each other


@dataclass(frozen=True)
class Data:
    x: Array  # (n, X)
    y: Array  # (n, Y)
    noise: Array | None  # (n, Y): the noise variances, or just their ratios
    known: bool  # whether they are the variances themselves
    gradients: Gradients | None = None
    view: View | None = None

    def _map(self, function: Callable[[Array], Array]) -> Data:
        noise = None if self.noise is None else function(self.noise)
        gradients = self.gradients and self.gradients.map(function)
        return Data(function(self.x), function(self.y), noise, self.known, gradients, self.view)

    def __getitem__(self, rows: Indices) -> Data:
        return self._map(lambda table: take(table, rows))

    def joined(self, ranks: Ranks) -> Data:
        """The rows of all ranks."""
        return self._map(ranks.stack)

    def columns(self, outputs: slice | Indices) -> Data:
        noise, gradients = None if self.noise is None else self.noise[:, outputs], self.gradients
        if gradients is not None:
            gradients = gradients.map(lambda table: table[:, outputs])
            gradients = replace(gradients, weights=gradients.weights[outputs])
        view = self.view and self.view._replace(guides=self.view.guides[outputs])
        return Data(self.x, self.y[:, outputs], noise, self.known, gradients, view)

    def sample(self, rows: Indices, most: int, seed: int, ranks: Ranks = ALONE) -> Rows:
        """Of a single output: up to about `most` observations at these rows, from all ranks. An
        exact copy of a run tells nothing new, and would pass for proof of no noise, so it is left
        out."""
        part = self[rows[sample_rows(len(rows), most, ranks, seed)]].joined(ranks)
        part = part[first_of_each(np.hstack([part.x, part.y]))]
        level, (n, width) = part.noise_levels(), part.x.shape
        weight = np.sqrt(part.precisions(level)[:, 0])
        room = min(max(most - n, most // 2), MOST_RESIDUALS // width)
        guide, seen = int(self.view.guides[0]) if self.view else -1, None
        if self.view is not None:
            seen = np.append(self.view.common, guide)[: len(self.view.common) + (guide >= 0)]
        slopes = part.gradients.slopes(width, guide, room, seed) if part.gradients else None
        y, known = part.y[:, 0], float(part.known * level[0])
        return Rows(part.x, y, weight, known, slopes, seen, guided=guide >= 0)

    def probes(self, ranks: Ranks) -> Array:
        """Points that are spread like the runs: each input takes one of its own values, by a
        Gaussian copula with their correlations."""
        if self.view is not None:
            return self.view.probes
        x = ranks.stack(self.x[sample_rows(len(self.x), 1000, ranks)]).astype(float)
        order = np.argsort(x, axis=0, kind="stable")
        scores = x - x.mean(axis=0)
        scores /= np.linalg.norm(scores, axis=0) + 1e-300
        shares = ndtr(np.random.default_rng(0).normal(size=(128, len(x))) @ scores)
        places = np.minimum(shares * len(x), len(x) - 1).astype(int)
        return np.take_along_axis(x, np.take_along_axis(order, places, 0), 0)

    def noise_levels(self, ranks: Ranks = ALONE) -> Array:
        """What each output's noise is measured against: if known, its median, which a few very
        noisy rows do not move."""
        if not self.known or self.noise is None:
            return np.ones(self.y.shape[1])
        noise = ranks.stack(self.noise[:: 1 + int(ranks.total(self.noise.size)) // MOST_RESIDUALS])
        median = np.median(noise, axis=0)
        return np.asarray(np.maximum(np.where(median > 0, median, noise.mean(axis=0)), LEAST_NOISE))

    def precisions(self, levels: Array) -> Array:
        """The inverse relative noise variances, (n, Y), or (n, 1) if all outputs share them."""
        if self.noise is None:
            return np.ones((len(self.x), 1))
        precisions = 1 / np.maximum(np.maximum(self.noise, LEAST_NOISE) / levels, 1e-4)
        shared = np.allclose(precisions, precisions[:, :1], rtol=1e-6)
        return precisions[:, :1] if shared else precisions


@dataclass(frozen=True)
class HeldOut:
    """Uncalibrated predictions of rows, fold after fold, by models that had not seen them. Each
    array is (m, Y), perhaps behind an axis of candidates."""

    mean: Array
    var: Array  # epistemic
    noise: Array  # the variance that the model itself arrived at
    claimed: Array  # the mean squared error that it expects of itself, over all inputs

    @classmethod
    def of(
        cls, mean: Array, var: Array, noise: Array | float, claimed: float | None = None
    ) -> HeldOut:
        """Unless it is given, the claim is the variance at these very rows."""
        own = var.sum(axis=0) / max(len(var), 1) + noise + TINY if claimed is None else claimed
        return cls(mean, var, *(np.broadcast_to(a, mean.shape) for a in (noise, own)))

    def map(self, function: Callable[[Array], Array]) -> HeldOut:
        return HeldOut(*map(function, vars(self).values()))

    @classmethod
    def merge(cls, parts: Sequence[HeldOut], join: Callable[[list[Array]], Array]) -> HeldOut:
        arrays = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(join(list(each)) for each in arrays))


@dataclass(frozen=True)
class Job:
    """How to run a fit; `report` is told the fraction that is done."""

    settings: Settings
    seed: int
    n_threads: int | None
    report: Callable[[float], None] = lambda done: None
    ranks: Ranks = ALONE  # that share the work
    sharded: bool = False  # whether each holds its own rows, or all hold the same
    journal: Journal | None = None

    @property
    def shards(self) -> Ranks:
        return self.ranks if self.sharded else ALONE

    def step(self, work: Callable[[], Any]) -> Any:
        return work() if self.journal is None else self.journal.step(work)

    def _perform(self, tasks: list[Task]) -> list[Any]:
        """The shared ones are one step of the journal, and are dealt to the ranks in turn."""

        def on_threads(own: Sequence[int]) -> list[Any]:
            return parallel_map(lambda k: tasks[k].work(), own, self.n_threads)

        alone = self.journal is None and self.ranks.size == 1
        shared = [k for k, task in enumerate(tasks) if task.shared and not alone]
        dealt = [k for rank in range(self.ranks.size) for k in shared[rank :: self.ranks.size]]
        own = sorted(set(range(len(tasks))).difference(shared))
        results = self.step(lambda: self.ranks.spread(on_threads, dealt)) if shared else []
        by_place = dict(zip(dealt + own, results + on_threads(own), strict=True))
        return [by_place[k] for k in range(len(tasks))]

    def run[T](self, rounds: Rounds[T]) -> T:
        results: Any = None
        while True:
            try:
                tasks = rounds.send(results)
            except StopIteration as end:
                result: T = end.value
                return result
            results = self._perform(tasks)

    def parts(self, count: int) -> list[Job]:
        """For that many trainers that run together."""
        done = [0.0] * count

        def report(index: int, fraction: float) -> None:
            done[index] = fraction
            self.report(sum(done) / count)

        return [replace(self, report=functools.partial(report, k)) for k in range(count)]

    def stage(self, index: int, count: float) -> Job:
        return replace(self, report=lambda done: self.report((index + done) / count))
