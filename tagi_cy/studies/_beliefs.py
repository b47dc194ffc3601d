"""What is believed of the goals and the limits at points that have not been run.

A surrogate's variance is calibrated for its intervals over the whole design, and has a floor even
at a run. A search for an optimum must instead know that its runs, which crowd together, leave
nothing to learn where they are. So it conditions exact Gaussian processes on them, if it can.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, override

import numpy as np

from tagi_cy._core.model import KeptRuns
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils.types import Array
from tagi_cy.studies._responses import Responses
from tagi_cy.studies._space import Space
from tagi_cy.surrogate.data import Rows
from tagi_cy.surrogate.exact_process import ExactProcess
from tagi_cy.surrogate.hyperparameters import Covariance

DRAWS = 32
MOST_RUNS, MOST_INPUTS, MOST_COLUMNS = 500, 100, 64  # of the exact processes
COVARIANCES = Covariance(2, 0, warps=False), Covariance(0, 0, warps=False)
KNEES = 1e3, 1, 0.1  # where the compression of values sets in, over their median size


class Belief(NamedTuple):
    """About the columns of `Responses`, each (n, columns), on scales that keep their order and
    their zero."""

    mean: Array
    std: Array


class Beliefs(ABC):
    @abstractmethod
    def __call__(self, x: Array) -> Belief: ...

    @abstractmethod
    def correlations(self, x: Array) -> Callable[[int], Array]:
        """From a row of x to the goals' correlation between it and every row."""


class OfModel(Beliefs):
    def __init__(self, responses: Responses, space: Space, seed: int) -> None:
        self.responses, self.space, self.seed = responses, space, seed

    @override
    def __call__(self, x: Array) -> Belief:
        """An output in logarithms has another std on each side, and that of the side that matters
        is taken: towards less for a goal, and towards zero for a limit."""
        responses, p = self.responses, self.responses.study.model.predict(x)
        mean = responses.scaled(p.mean)
        down, up = (abs(responses.at_score(p, score) - mean) for score in (-1, 1))
        rises = (np.arange(mean.shape[1]) >= responses.n_goals) & (mean < 0)
        return Belief(mean, np.where(rises, up, down).clip(1e-12, 1e100))

    @override
    def correlations(self, x: Array) -> Callable[[int], Array]:
        """They come from a few draws, so they fade with distance, which gives them full rank."""
        responses = self.responses
        draws = np.array([*map(responses.scaled, responses.study.drawn(x, self.seed, DRAWS))])
        moves = (
            (draws - responses.mean(x))[..., : responses.n_goals].sum(axis=2).clip(-1e100, 1e100)
        )
        moves /= np.linalg.norm(moves, axis=0) + 1e-300
        z = self.space.to_unit(x)
        # One scale for all the inputs: points that crowd along an edge are near across it.
        z = z / (np.sqrt(z.var(axis=0).mean()) + 1e-9)

        def with_row(row: int) -> Array:
            nearness = np.exp(-np.mean((z - z[row]) ** 2, axis=1) / 2)
            own = moves[:, row] @ moves if moves[:, row].any() else nearness**8
            return np.asarray((0.9 * own + 0.1 * nearness**8) * nearness)

        return with_row


class _Column(NamedTuple):
    processes: list[ExactProcess]
    shares: Array

    @classmethod
    def fit(cls, z: Array, y: Array, std: Array | None, anchor: float | None) -> _Column:
        """Far from the `anchor`, the values may be compressed by an inverse hyperbolic sine, so
        that poor runs do not set the variance near good ones. The evidence chooses how much."""

        def conditioned(knee: float, covariance: Covariance) -> tuple[float, ExactProcess]:
            gaps = (y - (anchor or 0)) / knee
            values, slopes = knee * np.arcsinh(gaps), 1 / np.hypot(1, gaps)
            rows = Rows(z, values, np.ones(len(y)))
            if std is not None:
                noise = np.maximum(std * slopes, 1e-8 * np.ptp(values) + 1e-100)
                rows = Rows(z, values, noise.mean() / noise, noise.mean() ** 2)
            process = ExactProcess(covariance, rows)
            return process.cost - float(np.log(slopes).sum()), process

        size = float(np.median(abs(y - (anchor or 0)))) + 1e-9
        knees = [1e9 * size] if anchor is None else [size * knee for knee in KNEES]
        options = [(*conditioned(knee, COVARIANCES[0]), knee) for knee in knees]
        cost, process, knee = min(options, key=lambda option: option[0])
        costs, processes = zip(
            (cost, process), *(conditioned(knee, c) for c in COVARIANCES[1:]), strict=True
        )
        shares = np.exp(min(costs) - np.array(costs))
        kept = shares > 0.01
        return cls(
            [p for p, k in zip(processes, kept, strict=True) if k],
            shares[kept] / shares[kept].sum(),
        )

    def moments(self, z: Array) -> tuple[Array, Array]:
        means, variances = np.stack([process.moments(z) for process in self.processes], axis=1)
        mean = self.shares @ means
        return mean, np.sqrt(self.shares @ (variances + (means - mean) ** 2))


class OfRuns(Beliefs):
    def __init__(
        self, responses: Responses, space: Space, runs: KeptRuns, good: np.ndarray
    ) -> None:
        """Of the runs at the places `good`."""
        model, count = responses.study.model, responses.n_goals
        values = (runs.y[good][:, responses.wanted] - responses.origins) / responses.scales
        self.labels = [(k, code) for k in model.categories for code in np.unique(runs.x[:, k])]
        self.numeric = np.setdiff1d(np.arange(runs.x.shape[1]), list(model.categories))
        self.ends = np.quantile(np.vstack([runs.x, space.box]), [0, 1], axis=0)[:, self.numeric]
        z, self.n_goals = self._encoded(runs.x[good]), count
        stds = (
            None
            if runs.noise_std is None
            else runs.noise_std[good][:, responses.wanted] / abs(responses.scales)
        )

        def fit(k: int) -> _Column:
            anchor = 0.0 if k >= count else values[:, 0].min() if count == 1 else None
            return _Column.fit(z, values[:, k], None if stds is None else stds[:, k], anchor)

        self.columns = parallel_map(fit, range(values.shape[1]), model.n_threads)

    @staticmethod
    def suits(responses: Responses, runs: KeptRuns) -> bool:
        """Whether the model knows nothing but these runs, and they are few enough."""
        labels = sum(map(len, responses.study.model.categories.values()))
        sizes = len(runs.x), runs.x.shape[1] + labels, len(responses.outputs)
        return runs.are_all and bool(
            np.all(np.less_equal(sizes, (MOST_RUNS, MOST_INPUTS, MOST_COLUMNS)))
        )

    def _encoded(self, x: Array) -> Array:
        unit = (x[:, self.numeric] - self.ends[0]) / (np.ptp(self.ends, axis=0) + 1e-300)
        return np.ascontiguousarray(
            np.column_stack([unit, *(x[:, k] == code for k, code in self.labels)])
        )

    @override
    def __call__(self, x: Array) -> Belief:
        z = self._encoded(x)
        return Belief(*np.stack([column.moments(z) for column in self.columns], axis=2))

    @override
    def correlations(self, x: Array) -> Callable[[int], Array]:
        z, likeliest = (
            self._encoded(x),
            (c.processes[c.shares.argmax()] for c in self.columns[: self.n_goals]),
        )
        each = [process.correlations(z) for process in likeliest]
        return lambda row: np.mean([with_row(row) for with_row in each], axis=0)
