"""What every layer provides, and the assignable arrays of those that have parameters."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np

from tagi_cy import _validation as check
from tagi_cy._kernels.operations import Operation
from tagi_cy._types import RULES, Array, State


class Layer(ABC):
    rules: ClassVar[tuple[str, ...]] = tuple(RULES)

    def __init__(self) -> None:
        # Before a network adopts the layer: whatever was assigned. After: views of its plan.
        self.arrays: dict[str, Array] = {}

    @abstractmethod
    def operation(self, source: int) -> Operation:
        """The compiled operation, reading the slot `source`."""

    def settings(self) -> State:
        """The constructor's arguments."""
        return {}

    def output_width(self, width: int) -> int:
        """Raises ValueError if the layer cannot take `width` units."""
        return width

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each group of parameters; a group has a mean and a variance."""
        return {}

    def prior(self, rng: np.random.Generator) -> dict[str, Array | float]:
        """Starting values for the arrays that were not assigned."""
        return {}

    def copy(self) -> Self:
        """A layer like this one, with the same arrays until a network gives it its own."""
        twin = type(self)(**self.settings())
        twin.arrays = dict(self.arrays)
        return twin

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.settings().values()))})"


class Parameter:
    """An array of a layer. Assigning to it checks the values and copies them in."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.group, _, self.moment = name.rpartition("_")

    def __get__(self, layer: Layer | None, owner: type) -> Array:
        if layer is None or self.name not in layer.arrays:
            raise AttributeError(
                f"{self.name} is not set yet. A Network initialises its own copies of the "
                "layers that it is given: read them from network.layers."
            )
        return layer.arrays[self.name]

    def __set__(self, layer: Layer, values: Any) -> None:
        shape = layer.shapes()[self.group]
        array = check.as_doubles(values, self.name)
        if array.shape not in ((), shape):
            raise ValueError(f"{self.name} of {layer} has the shape {shape}, not {array.shape}.")
        target = layer.arrays.get(self.name)
        dtype = array.dtype if target is None else target.dtype
        check.require_finite(np.atleast_2d(array), self.name, dtype=dtype)
        if self.moment == "var":
            check.require_non_negative(array, self.name)
        if target is None:
            target = layer.arrays[self.name] = np.empty(shape)
        target[...] = array
