"""Standardised runs, predictions of them, and how a fit is to be run."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tagi_cy._io.checkpoint import Journal
from tagi_cy._runtime.limits import empty_table
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils.types import Array, Indices
from tagi_cy._utils.validation import slabs
from tagi_cy.surrogate.folds import first_of_each
from tagi_cy.surrogate.schedule import Rounds, Task
from tagi_cy.surrogate.settings import Settings

T = TypeVar("T")
LEAST_NOISE = 1e-11  # variance
TINY = 1e-14  # a variance below the rounding of the training data
MOST_RESIDUALS = 2_000_000  # more add time to the calibration, and nothing else


def take(table: Array, rows: Indices) -> Array:
    result = empty_table(len(rows), table.shape[1])
    for part in slabs(*result.shape):
        result[part] = table[rows[part]]
    return result


def some_of(rows: Indices, most: int, seed: int = 0) -> Indices:
    """All of them, or that many at random, in their order."""
    if len(rows) <= most:
        return rows
    return np.sort(np.random.default_rng(seed).choice(rows, most, replace=False))


def sample_rows(n: int, most: int, ranks: Ranks, seed: int = 0) -> Indices:
    """This rank's part of a sample of about `most` rows, out of n here and those of the others."""
    return some_of(np.arange(n), math.ceil(most * n / ranks.total(n)), seed)


@dataclass(frozen=True)
class Rows:
    """One output's runs."""

    x: Array
    y: Array
    weight: Array  # the inverse of each row's relative noise std
    level: float = 0  # the noise variance of a row of weight one, if it is known

    def __getitem__(self, chosen: np.ndarray | slice) -> "Rows":
        return Rows(self.x[chosen], self.y[chosen], self.weight[chosen], self.level)


@dataclass(frozen=True)
class Data:
    x: Array  # (n, X)
    y: Array  # (n, Y)
    noise: Array | None  # (n, Y): the noise variances, or just their ratios
    known: bool  # whether they are the variances themselves

    def __getitem__(self, rows: Indices) -> "Data":
        noise = None if self.noise is None else take(self.noise, rows)
        return Data(take(self.x, rows), take(self.y, rows), noise, self.known)

    def joined(self, ranks: Ranks) -> "Data":
        """The rows of all ranks."""
        noise = None if self.noise is None else ranks.stack(self.noise)
        return Data(ranks.stack(self.x), ranks.stack(self.y), noise, self.known)

    def columns(self, outputs: slice) -> "Data":
        noise = None if self.noise is None else self.noise[:, outputs]
        return Data(self.x, self.y[:, outputs], noise, self.known)

    def sample(self, rows: Indices, most: int, seed: int, ranks: Ranks = ALONE) -> Rows:
        """Of a single output: up to about `most` of these rows, from all ranks. An exact copy of a
        run tells nothing new, and would pass for proof of no noise, so it is left out."""
        part = self[rows[sample_rows(len(rows), most, ranks, seed)]].joined(ranks)
        part = part[first_of_each(np.hstack([part.x, part.y]))]
        level = part.noise_levels()
        weight = np.sqrt(part.precisions(level)[:, 0])
        return Rows(part.x, part.y[:, 0], weight, float(part.known * level[0]))

    def probes(self, ranks: Ranks) -> Array:
        """Points that are spread like the runs: each input takes one of its own values, by a
        Gaussian copula with their correlations."""
        from scipy.special import ndtr

        x = ranks.stack(self.x[sample_rows(len(self.x), 1000, ranks)])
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
        return np.maximum(np.where(median > 0, median, noise.mean(axis=0)), LEAST_NOISE)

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
    ) -> "HeldOut":
        """Unless it is given, the claim is the variance at these very rows."""
        own = var.sum(axis=0) / max(len(var), 1) + noise + TINY if claimed is None else claimed
        return cls(mean, var, *(np.broadcast_to(a, mean.shape) for a in (noise, own)))

    def map(self, function: Callable[[Array], Array]) -> "HeldOut":
        return HeldOut(*map(function, vars(self).values()))

    @classmethod
    def merge(cls, parts: Sequence["HeldOut"], join: Callable[[list[Array]], Array]) -> "HeldOut":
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

    def run(self, rounds: Rounds[T]) -> T:
        results: Any = None
        while True:
            try:
                tasks = rounds.send(results)
            except StopIteration as end:
                result: T = end.value
                return result
            results = self._perform(tasks)

    def parts(self, count: int) -> list["Job"]:
        """For that many trainers that run together."""
        done = [0.0] * count

        def report(index: int, fraction: float) -> None:
            done[index] = fraction
            self.report(sum(done) / count)

        return [replace(self, report=functools.partial(report, k)) for k in range(count)]

    def stage(self, index: int, count: float) -> "Job":
        return replace(self, report=lambda done: self.report((index + done) / count))
