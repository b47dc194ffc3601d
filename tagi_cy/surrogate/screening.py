"""Members that see some of the columns: their output's own, and of more than they could afford,
those that seem to matter most."""

from dataclasses import dataclass, replace
from typing import Self, final

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Generators, Indices, State
from tagi_cy.surrogate.data import Data, Job, Rows
from tagi_cy.surrogate.member import Description, Function, Layered, Member, restore_member
from tagi_cy.surrogate.settings import Settings


@dataclass(frozen=True)
class Screen:
    """The chosen inputs, and then perhaps one linear combination of the others. With none chosen,
    it lets everything through."""

    chosen: Indices | None = None
    rest: Array | None = None  # (X,)
    width: int = 0  # X

    @classmethod
    def choose(cls, rows: Rows, most: int) -> Screen:
        """By each input's ridge coefficient, and its square's correlation with the residual."""
        width = rows.x.shape[1]
        seen = np.arange(width) if rows.seen is None else rows.seen
        if len(seen) <= most:
            return cls(seen, None, width) if len(seen) < width else cls()
        x, y = rows.x[:, seen] - rows.x.mean(axis=0)[seen], rows.y - rows.y.mean()
        ridge = 0.01 * max(x.shape) * np.eye(min(x.shape))
        if len(x) < x.shape[1]:
            slopes = x.T @ np.linalg.solve(x @ x.T + ridge, y)
        else:
            slopes = np.linalg.solve(x.T @ x + ridge, x.T @ y)
        squares = x**2 - np.mean(x**2, axis=0)
        left = y - (len(x) > 2 * x.shape[1]) * (x @ slopes)
        curved = (left @ squares) ** 2 / (len(x) * np.sum(squares**2, axis=0) + 1e-300)
        if rows.slopes is not None:  # they show the inputs' effects far better
            along = rows.slopes.direction[:, seen]
            counts = np.sum(along**2, axis=0)
            slopes = np.where(counts > 0, rows.slopes.value @ along / (counts + 1e-300), slopes)
            curved = np.where(
                counts > 0, rows.slopes.value**2 @ along**2 / (counts + 1e-300), curved
            )
        chosen = np.sort(np.argsort(-(slopes**2 + curved), kind="stable")[: most - 1])
        rest = np.zeros(width)
        slopes[chosen] = 0
        rest[seen] = slopes / (np.std(x @ slopes) + 1e-150)
        return cls(seen[chosen], rest, width)

    def __call__(self, x: Array) -> Array:
        if self.chosen is None:
            return x
        more = () if self.rest is None else (x @ self.rest,)
        return np.ascontiguousarray(np.column_stack([x[:, self.chosen], *more]))

    def rows(self, rows: Rows) -> Rows:
        slopes = rows.slopes and rows.slopes._replace(direction=self(rows.slopes.direction))
        return replace(
            rows, x=self(rows.x), slopes=slopes, seen=None, guided=rows.guided and self.rest is None
        )

    def around(self, member: Member) -> Member:
        return member if self.chosen is None else Screened(self, member)


@final
@dataclass(frozen=True)
class Screened(Member):
    name = "screened"

    screen: Screen
    inner: Member

    @property
    def widths(self) -> tuple[int, int]:
        return self.screen.width, self.inner.widths[1]

    def mean(self, x: Array) -> Array:
        return self.inner.mean(self.screen(x))

    def moments(self, x: Array) -> tuple[Array, Array]:
        return self.inner.moments(self.screen(x))

    def jacobian(self, x: Array) -> Array:
        chosen, rest, width = vars(self.screen).values()
        inner = self.inner.jacobian(self.screen(x))
        slopes: Array = inner[:, :, -1:] * (np.zeros(width) if rest is None else rest)
        slopes[:, :, chosen] += inner[:, :, : len(chosen)]
        return slopes

    def difference_var(self, a: Array, b: Array) -> Array:
        return self.inner.difference_var(self.screen(a), self.screen(b))

    def deviations(self, rngs: Generators) -> Function:
        deviations = self.inner.deviations(rngs)
        return lambda x: deviations(self.screen(x))

    @property
    def variance_work(self) -> int:
        return self.inner.variance_work

    def without_variance(self) -> Self:
        return replace(self, inner=self.inner.without_variance())

    def compact(self) -> Self:
        return replace(self, inner=self.inner.compact())

    def updated(self, every: Data | None, new: Data, job: Job) -> Self:
        every = every and replace(every, x=self.screen(every.x), view=None)
        return replace(self, inner=self.inner.updated(every, new, job))

    def layered(self) -> Layered:
        stacks, before, after = self.inner.layered()
        return Layered(stacks, lambda x: (before or np.asarray)(self.screen(x)), after)

    def description(self) -> Description:
        inner = self.inner.description()
        fields = {key: value for key, value in vars(self.screen).items() if value is not None}
        fields |= {"n_all": fields.pop("width"), "n_in": self.inner.widths[0]}
        return inner._replace(fields=inner.fields | fields)

    def label(self) -> str:
        return self.inner.label()

    def state(self) -> State:
        return vars(self.screen) | {"inner": [self.inner.name, self.inner.state()]}

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Member:
        inner, rest = restore_member(state["inner"], settings), state["rest"]
        width = check.whole_number(state["width"], "width", most=2**24)
        rest = None if rest is None else check.shaped(rest, "rest", (width,))
        chosen = check.shaped(state["chosen"], "chosen", (inner.widths[0] - (rest is not None),))
        return cls(Screen(np.arange(width)[chosen.astype(np.int64)], rest, width), inner)
