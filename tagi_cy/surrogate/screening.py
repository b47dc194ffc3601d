"""Members for more inputs than they could afford: they see the ones that seem to matter most."""

from dataclasses import dataclass, replace
from typing import Self, final

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.data import Data, Job, Rows
from tagi_cy.surrogate.member import Description, Function, Layered, Member, restore_member
from tagi_cy.surrogate.settings import Settings


@dataclass(frozen=True)
class Screen:
    """The chosen inputs, and then one linear combination of all the others. With no `rest`, it
    lets everything through."""

    chosen: Indices | None = None
    rest: Array | None = None  # (X,)

    @classmethod
    def choose(cls, rows: Rows, most: int) -> Screen:
        """By each input's ridge coefficient, and its square's correlation with the residual."""
        x, y = rows.x - rows.x.mean(axis=0), rows.y - rows.y.mean()
        if x.shape[1] <= most:
            return cls()
        ridge = 0.01 * max(x.shape) * np.eye(min(x.shape))
        if len(x) < x.shape[1]:
            slopes = x.T @ np.linalg.solve(x @ x.T + ridge, y)
        else:
            slopes = np.linalg.solve(x.T @ x + ridge, x.T @ y)
        squares = x**2 - np.mean(x**2, axis=0)
        left = y - (len(x) > 2 * x.shape[1]) * (x @ slopes)
        curved = (left @ squares) ** 2 / (len(x) * np.sum(squares**2, axis=0) + 1e-300)
        chosen = np.sort(np.argsort(-(slopes**2 + curved), kind="stable")[: most - 1])
        slopes[chosen] = 0
        return cls(chosen, slopes / (np.std(x @ slopes) + 1e-150))

    def __call__(self, x: Array) -> Array:
        if self.rest is None:
            return x
        return np.ascontiguousarray(np.column_stack([x[:, self.chosen], x @ self.rest]))

    def rows(self, rows: Rows) -> Rows:
        slopes = rows.slopes and rows.slopes._replace(direction=self(rows.slopes.direction))
        return replace(rows, x=self(rows.x), slopes=slopes)

    def around(self, member: Member) -> Member:
        return member if self.rest is None else Screened(self, member)


@final
@dataclass(frozen=True)
class Screened(Member):
    name = "screened"

    screen: Screen
    inner: Member

    @property
    def widths(self) -> tuple[int, int]:
        assert self.screen.rest is not None
        return len(self.screen.rest), self.inner.widths[1]

    def mean(self, x: Array) -> Array:
        return self.inner.mean(self.screen(x))

    def moments(self, x: Array) -> tuple[Array, Array]:
        return self.inner.moments(self.screen(x))

    def jacobian(self, x: Array) -> Array:
        assert self.screen.rest is not None
        inner = self.inner.jacobian(self.screen(x))
        slopes: Array = inner[:, :, -1:] * self.screen.rest
        slopes[:, :, self.screen.chosen] += inner[:, :, :-1]
        return slopes

    def difference_var(self, a: Array, b: Array) -> Array:
        return self.inner.difference_var(self.screen(a), self.screen(b))

    def deviation(self, rng: np.random.Generator) -> Function:
        deviation = self.inner.deviation(rng)
        return lambda x: deviation(self.screen(x))

    @property
    def variance_work(self) -> int:
        return self.inner.variance_work

    def without_variance(self) -> Self:
        return replace(self, inner=self.inner.without_variance())

    def updated(self, every: Data | None, new: Data, job: Job) -> Self:
        every = every and replace(every, x=self.screen(every.x))
        return replace(self, inner=self.inner.updated(every, new, job))

    def layered(self) -> Layered:
        stacks, before, after = self.inner.layered()
        return Layered(stacks, lambda x: (before or np.asarray)(self.screen(x)), after)

    def description(self) -> Description:
        inner = self.inner.description()
        return inner._replace(
            fields=inner.fields | vars(self.screen) | {"n_in": self.inner.widths[0]}
        )

    def label(self) -> str:
        return self.inner.label()

    def state(self) -> State:
        return vars(self.screen) | {"inner": [self.inner.name, self.inner.state()]}

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Member:
        inner, rest = restore_member(state["inner"], settings), np.ravel(state["rest"])
        chosen = check.shaped(state["chosen"], "chosen", (inner.widths[0] - 1,))
        return cls(Screen(np.arange(len(rest))[chosen.astype(np.int64)], rest), inner)
