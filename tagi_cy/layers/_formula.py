"""An activation's formula, as the steps that the kernels and the exported C both follow."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tagi_cy._kernels.ops.activation import ARITHMETIC, FAMILIES
from tagi_cy._utils.types import Array


@dataclass(frozen=True)
class Term:
    """scale · x + shift, where x is the result of the step numbered `source`, and step 0 is z."""

    steps: list[tuple[float, ...]]
    source: int = 0
    scale: float = 1
    shift: float = 0

    def _step(self, kind: int, other: Term) -> Term:
        operands = ((term.source, term.scale, term.shift) for term in (self, other))
        self.steps.append((kind, *(number for operand in operands for number in operand)))
        return Term(self.steps, len(self.steps))

    def _constant(self, value: float) -> Term:
        return Term(self.steps, 0, 0, value)

    def __add__(self, other: Term | float) -> Term:
        if isinstance(other, Term):
            return self._step(ARITHMETIC["add"], other)
        return replace(self, shift=self.shift + other)

    def __mul__(self, other: Term | float) -> Term:
        if isinstance(other, Term):
            return self._step(ARITHMETIC["multiply"], other)
        return replace(self, scale=self.scale * other, shift=self.shift * other)

    def __truediv__(self, other: Term | float) -> Term:
        if isinstance(other, Term):
            return self._step(ARITHMETIC["divide"], other)
        return self * (1 / other)

    def __rtruediv__(self, other: float) -> Term:
        return self._constant(other) / self

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term | float) -> Term:
        return self + -other

    def __rsub__(self, other: float) -> Term:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def _function(family: str) -> Callable[[Term], Term]:
    return lambda x: x._step(FAMILIES.index(family), x)


exp, sigmoid, sin = _function("exponential"), _function("sigmoid"), _function("sine")
softplus, tanh = _function("softplus"), _function("tanh")


def steps_of(formula: Callable[[Term], Term]) -> Array:
    """A row for each step, of which the last gives the result."""
    result = formula(Term([]))
    if not result.steps or result != Term(result.steps, len(result.steps)):
        result += result._constant(0)
    return np.array(result.steps, float)
