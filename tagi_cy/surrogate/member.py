"""What a committee asks of its members, and what the cross-fitting asks of their trainers.

Everything here is in standardised units. W is the number of outputs that a member predicts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tagi_cy._network import Network
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Generators, State
from tagi_cy.surrogate.data import TINY, Data, HeldOut, Job
from tagi_cy.surrogate.folds import Folds
from tagi_cy.surrogate.schedule import Rounds
from tagi_cy.surrogate.settings import Settings

Function = Callable[[Array], Array]
# Each matrix is a dense layer's weights (in, out), with its biases as the last row.
Stack = list[Array]


class Layered(NamedTuple):
    """A member's mean as after(Σ stack(before(x))); None stands for no change."""

    stacks: list[Stack]
    before: Function | None = None
    after: Function | None = None


class Description(NamedTuple):
    """A member for the exported C, in the names of the template's `Member`."""

    kind: str
    network: Network | None
    fields: dict[str, Array | float]


class Member(ABC):
    """Immutable, so that a failed or interrupted update leaves the old one as it was."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def widths(self) -> tuple[int, int]:
        """The numbers of inputs and outputs."""

    @abstractmethod
    def mean(self, x: Array) -> Array:
        """(n, W), on the calling thread."""

    @abstractmethod
    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean and the uncalibrated epistemic variance."""

    @abstractmethod
    def jacobian(self, x: Array) -> Array:
        """(n, W, X), of the mean."""

    @abstractmethod
    def difference_var(self, a: Array, b: Array) -> Array:
        """The variance of f(a) − f(b)."""

    @abstractmethod
    def deviations(self, rngs: Generators) -> Function:
        """(draws, n, W): a draw from the posterior for each generator, less the mean."""

    @property
    def variance_work(self) -> int:
        """The products that a variance costs, if the member can be kept without it."""
        return 0

    def without_variance(self) -> Self:
        return self

    def compact(self) -> Self:
        """With its covariance's factor rounded to float32, which adds a std of about 1e-6."""
        return self

    @abstractmethod
    def updated(self, every: Data | None, new: Data, job: Job) -> Self:
        """After new runs. `every` has the old ones and then those, if the old ones were kept."""

    def layered(self) -> Layered:
        """A member with no layers is evaluated before them, and passed through."""
        return Layered([[np.eye(self.widths[1] + 1, self.widths[1])]], self.mean)

    @abstractmethod
    def description(self) -> Description: ...

    @abstractmethod
    def label(self) -> str:
        """For the printout."""

    @abstractmethod
    def state(self) -> State: ...

    @classmethod
    @abstractmethod
    def from_state(cls, state: State, settings: Settings) -> Member:
        """The kernels trust the shapes, so every one is checked."""


class Finished(NamedTuple):
    member: Member
    candidate: int
    claimed: float | None = None  # as in `HeldOut`; None if it is like the blind members'
    noise: float | None = None  # likewise


class Trainer(ABC):
    """Offers one or more candidates of one kind, for some of the outputs. Each method is given
    the data of those outputs alone."""

    n_candidates = 1
    is_ensemble = False  # whether its one candidate ends as several members

    @abstractmethod
    def hold_out(self, data: Data, folds: Folds, job: Job) -> Rounds[HeldOut]:
        """(candidates, m, W): each fold's rows, as predicted by members trained without them."""

    @abstractmethod
    def finish(self, data: Data, weights: Array, job: Job) -> Rounds[list[Finished]]:
        """Members that have seen all rows, for the candidates' weights (candidates, W)."""


def claimed_error(member: Member, noise: float, probes: Array) -> float:
    """Of one output. A member that runs away somewhere also has a huge variance there."""
    return float(member.moments(probes)[1].mean()) + noise + TINY


def scaled_difference_var(
    scales: tuple[Array, Array], variances: tuple[Array, Array], difference: Array
) -> Array:
    """var(s f(a) − t f(b)) from var f(a), var f(b) and var(f(a) − f(b)), with nothing to cancel."""
    s, t = scales
    return s * t * difference + (s - t) * (s * variances[0] - t * variances[1])


def packed(lower: Array | None) -> Array | None:
    """A lower triangle, row by row, in float32 if that loses nothing."""
    if lower is None:
        return None
    entries = lower[np.tri(len(lower), dtype=bool)]
    return single if np.array_equal(single := entries.astype(np.float32), entries) else entries


def in_single_precision(factor: Array | None) -> Array | None:
    return None if factor is None else factor.astype(np.float32).astype(float)


def unpacked(entries: Any, name: str, size: int) -> Array:
    """From a saved state."""
    entries, lower = check.shaped(entries, name, (size * (size + 1) // 2,)), np.zeros((size, size))
    lower[np.tri(size, dtype=bool)] = entries
    return lower


def restore_member(stored: Sequence[Any], settings: Settings) -> Member:
    """From its kind's name and its state."""
    kinds = {kind.name: kind for kind in Member.__subclasses__()}
    return kinds[stored[0]].from_state(stored[1], settings)
