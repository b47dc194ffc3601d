"""One output's weighted members, and the loop that improves them side by side."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tagi_cy._runtime import parallel_map
from tagi_cy._types import Array
from tagi_cy.surrogate.member import Member, Rows
from tagi_cy.surrogate.posterior import Job

# The members' variances differ little and cost parameters² a prediction, so only the heaviest
# members keep their covariance, up to this sum of parameters².
VARIANCE_WORK = 4.5e5


def advance(
    members: Sequence[Member], rows: Sequence[Rows], steps: int, job: Job, least_noise: float | None
) -> list[Member]:
    """Each member after more steps on its own rows, in rounds short enough to interrupt.
    Without `least_noise`, the noise and the prior stay as they are."""
    n, size = len(rows[0].y), len(members[0].theta)
    stride = 3 * max(1, int(4e9 / (n * size * min(size, n))))
    learns_prior = job.settings.prior_scale is None

    def improve(task: tuple[Member, Rows, int]) -> dict[str, Any]:
        member = task[0].improved(*task[1:], least_noise, learns_prior)
        return {name: value for name, value in vars(member).items() if name != "architecture"}

    def on_threads(tasks: Sequence[Any]) -> list[dict[str, Any]]:
        return parallel_map(improve, tasks, job.n_threads)

    for done in range(0, steps, stride):
        tasks = [(*pair, min(stride, steps - done)) for pair in zip(members, rows, strict=True)]
        results = job.step(functools.partial(job.helpers.spread, on_threads, tasks))
        members = [replace(m, **fields) for m, fields in zip(members, results, strict=True)]
    return list(members)


def count_settled(members: Sequence[Member]) -> int:
    return max(1, int(VARIANCE_WORK // max(len(member.theta) for member in members) ** 2))


@dataclass(frozen=True)
class Ensemble:
    """Members in order of weight. The first few have their posterior covariance."""

    members: tuple[Member, ...]
    weights: Array
    least_noise: float | None  # None if learning the noise any further would overfit

    def updated(self, rows: Rows, steps: int, job: Job) -> "Ensemble":
        members = [replace(member, factor=None) for member in self.members]
        steps = steps // 3 if self.least_noise is None else steps
        members = advance(members, [rows] * len(members), steps, job, self.least_noise)
        count = count_settled(members)
        settled = parallel_map(lambda m: m.settled(rows), members[:count], job.n_threads)
        return replace(self, members=(*settled, *members[count:]))

    @property
    def settled_weights(self) -> Array:
        kept = self.weights[: sum(member.factor is not None for member in self.members)]
        return np.asarray(kept / kept.sum())

    def mean(self, x: Array) -> Array:
        return np.asarray(self.weights @ [member.mean(x) for member in self.members])

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The variance is the members' average J Σ Jᵀ."""
        within = self.settled_weights
        means, variances = zip(*(m.moments(x) for m in self.members[: len(within)]), strict=True)
        values = np.array([*means, *(member.mean(x) for member in self.members[len(within) :])])
        return self.weights @ values, within @ np.array(variances)

    def jacobian(self, x: Array) -> Array:
        return np.tensordot(self.weights, [member.slopes(x) for member in self.members], 1)

    def difference_var(self, a: Array, b: Array) -> Array:
        total = np.zeros(len(a))
        for member, weight in zip(self.members, self.settled_weights, strict=False):
            assert member.factor is not None
            change = (member.jacobian(a)[1] - member.jacobian(b)[1]) @ member.factor.T
            total += weight * np.sum(change**2, axis=1)
        return total

    def draw(self, rng: np.random.Generator) -> Callable[[Array], Array]:
        """A deviation from the mean, J δ with δ ~ N(0, Σ). It is linearised because good fits lie
        in a narrow, curved valley, which parameters drawn from Σ would leave."""
        moves = [
            (member, weight**0.5 * rng.normal(size=len(member.theta)) @ member.factor)
            for member, weight in zip(self.members, self.settled_weights, strict=False)
        ]
        return lambda x: np.sum([member.jacobian(x)[1] @ move for member, move in moves], axis=0)
