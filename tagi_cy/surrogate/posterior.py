"""What the three posteriors share. Everything here is in standardised units."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tagi_cy._checkpoint import Journal
from tagi_cy._limits import empty_table
from tagi_cy._network import Network
from tagi_cy._ranks import ALONE, Ranks
from tagi_cy._types import Array, Indices, State
from tagi_cy._validation import slabs
from tagi_cy.surrogate.settings import Settings

LEAST_NOISE = 1e-11  # variance
TINY = 1e-14  # a variance below the rounding of the training data
MOST_RESIDUALS = 2_000_000  # more add time to the calibration, and nothing else


def _take(table: Array, rows: Indices) -> Array:
    result = empty_table(len(rows), table.shape[1])
    for part in slabs(*result.shape):
        result[part] = table[rows[part]]
    return result


@dataclass(frozen=True)
class Data:
    x: Array  # (n, X)
    y: Array  # (n, Y)
    noise: Array | None  # (n, Y): the noise variances, or just their ratios
    known: bool  # whether they are the variances themselves

    def __getitem__(self, rows: Indices) -> "Data":
        noise = None if self.noise is None else _take(self.noise, rows)
        return Data(_take(self.x, rows), _take(self.y, rows), noise, self.known)

    def joined(self, ranks: Ranks) -> "Data":
        """The rows of all ranks."""
        noise = None if self.noise is None else ranks.stack(self.noise)
        return Data(ranks.stack(self.x), ranks.stack(self.y), noise, self.known)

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
    """Predictions of rows by models that had not seen them."""

    rows: Indices  # (m,)
    mean: Array  # (m, Y)
    var: Array  # (m, Y), epistemic and uncalibrated
    noise: Array  # (Y,): the noise variance that the fit itself arrived at
    # (Y,): where positive, the calibration is itself uncertain and is pulled towards this factor.
    usual_scale: Array | None = None

    def thinned(self, data: Data, ranks: Ranks) -> tuple[Data, "HeldOut"]:
        """No more rows than are of use, from all ranks, and their predictions."""
        most = max(MOST_RESIDUALS // len(self.noise), 200)
        kept = slice(None, None, -(-int(ranks.total(len(self.rows))) // most))
        mean, var = ranks.stack(self.mean[kept]), ranks.stack(self.var[kept])
        held = replace(self, rows=np.arange(len(mean)), mean=mean, var=var)
        return data[self.rows[kept]].joined(ranks), held


@dataclass(frozen=True)
class Job:
    """How to run a fit; `report` is told the fraction that is done."""

    settings: Settings
    seed: int
    n_threads: int | None
    report: Callable[[float], None]
    shards: Ranks = ALONE  # that each hold their own rows
    helpers: Ranks = ALONE  # that all hold the same rows, and share the members
    journal: Journal | None = None

    def step(self, work: Callable[[], Any]) -> Any:
        return work() if self.journal is None else self.journal.step(work)

    def stage(self, index: int, count: int) -> "Job":
        return replace(self, report=lambda done: self.report((index + done) / count))


# Gives the data again, with the noise's shape if the held-out residuals show one.
Reweigh = Callable[[HeldOut], Data]
# Of x: the posterior mean and one random deviation from it, each (n, Y).
Draw = Callable[[Array], tuple[Array, Array]]


class Layered(NamedTuple):
    """The mean as dense layers that read copies of the inputs, each warped by its own bends, and
    whose warped outputs are mixed."""

    stack: list[Array]
    mixing: Array  # (the stack's outputs, Y)
    bends: tuple[Array, Array] | None = None  # of the stack's inputs and outputs


class Posterior(ABC):
    """Immutable: a failed or interrupted update leaves the old one as it was."""

    name: ClassVar[str]
    least_block: ClassVar[int] = 1024  # rows that repay a thread

    @classmethod
    @abstractmethod
    def fit(cls, data: Data, job: Job, reweigh: Reweigh) -> tuple[Self, HeldOut]:
        """Train with rows held out, call `reweigh` once, and then take in all the rows.
        Also returns the predictions of those same rows that calibration should go by."""

    @abstractmethod
    def updated(self, data: Data, job: Job) -> Self: ...

    def with_old_rows(self, data: Data) -> Data | None:
        """All the rows so far and then these, if the posterior keeps its rows."""
        return None

    @abstractmethod
    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean and the uncalibrated epistemic variance, on the calling thread."""

    @abstractmethod
    def mean(self, x: Array) -> Array: ...

    @abstractmethod
    def jacobian(self, x: Array) -> Array:
        """(n, Y, X), of the mean."""

    @abstractmethod
    def difference_var(self, a: Array, b: Array) -> Array:
        """The uncalibrated variance of f(a) − f(b)."""

    @abstractmethod
    def layerwise(self) -> Layered: ...

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> Draw: ...

    @property
    @abstractmethod
    def widths(self) -> tuple[int, int]:
        """The numbers of inputs and outputs."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def state(self) -> State: ...

    @classmethod
    @abstractmethod
    def from_state(cls, state: State, settings: Settings) -> Self: ...


def group_equal_rows(x: Array) -> Indices:
    """Numbers from 0, by first appearance. Rows are told apart by a random projection."""
    keys = np.einsum("ij,j->i", x, np.random.default_rng(0).normal(size=x.shape[1]))
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[group]


def deal_folds(x: Array, n_folds: int, rng: np.random.Generator) -> list[Indices]:
    """Up to n_folds random sets of rows. Rows with equal inputs share a fold, or each would
    give away the other's output. That is waived if there are hardly any distinct inputs."""
    if len(x) == 0:
        return [np.arange(0)]
    group = group_equal_rows(x)
    if group.max() + 1 < min(n_folds, 4):
        group = np.arange(len(x))
    n_groups = group.max() + 1
    fold = rng.permutation(n_groups)[group] % n_folds
    return [np.flatnonzero(fold == k) for k in range(min(n_folds, n_groups))]


def all_but(fold: Indices, n: int) -> Indices:
    return np.delete(np.arange(n), fold)


def serial(network: Network) -> Network:
    """A float64 copy on one thread: a surrogate spreads blocks of rows over the threads itself."""
    return Network(network.layers, n_threads=1)
