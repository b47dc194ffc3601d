"""What every layer provides, and the assignable arrays of those that have parameters."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tagi_cy._kernels.core.operation import Operation
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import RULES, Array, State

# (units,), a sequence's (channels, length), or an image's (channels, height, width). The kernels
# store the channels last.
Shape = tuple[int, ...]
MAX_WIDTH = 2**26  # keeps every size that BLAS is given within its 32-bit integers


class Binding(NamedTuple):
    """A layer's group of parameters is an operation's, from its output `first` on."""

    layer: Layer
    group: str
    operation: Operation
    name: str
    first: int


@dataclass
class Builder:
    """Collects the operations that layers compile to."""

    sampled: bool = False  # whether Adam trains the network
    dropout: float = 0  # the rate after each activation layer
    moments: bool = False  # whether variational layers are to carry moments and draw nothing
    noisy: bool = True  # whether constant stds count
    operations: list[Operation] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)

    def add(self, operation: Operation, owner: Layer | None = None) -> int:
        """Returns the slot that the operation writes. The owner's groups have its names."""
        self.operations.append(operation)
        for name in operation.layout() if owner else ():
            assert owner is not None
            self.bindings.append(Binding(owner, name, operation, name, 0))
        return len(self.operations)

    def chain(self, layers: Sequence[Layer], slot: int, shape: Shape) -> int:
        for layer in layers:
            slot, shape = layer.emit(self, slot, shape), layer.output_shape(shape)
        return slot


def shape_after(layers: Sequence[Layer], shape: Shape, word: str = "Layer") -> Shape:
    """Raises an error that names the first layer that does not fit."""
    for index, layer in enumerate(layers):
        try:
            shape = layer.output_shape(shape)
            if np.prod(shape, dtype=float) > MAX_WIDTH:
                raise ValueError(f"gives {shape}, which is more than {MAX_WIDTH:,} units")
        except ValueError as error:
            raise ValueError(f"{word} {index}, {layer}, {error}") from None
    return shape


def checked_shape(given: Any, name: str) -> Shape:
    if np.ndim(given) != 1 or not 1 <= len(given) <= 3:
        raise ValueError(
            f"{name} must be (units,), (channels, length) or (channels, height, width), "
            f"not {given}."
        )
    shape = tuple(check.whole_number(side, name) for side in given)
    check.whole_number(math.prod(shape), f"The number of units of {shape}", most=MAX_WIDTH)
    return shape


def checked_layers(layers: Any) -> tuple[Layer, ...]:
    given = tuple(layers)
    for index, layer in enumerate(given):
        if not isinstance(layer, Layer):
            raise TypeError(f"Layer {index} must be a layer such as ReLU(), not {layer!r}.")
    return given


def walk(layers: Sequence[Layer]) -> Iterator[Layer]:
    """The layers, each followed by those inside it."""
    for layer in layers:
        yield layer
        yield from walk(layer.children())


class Layer(ABC):
    """The base of every layer.

    A network works on its own copies of those that it is given.

    Examples
    --------
    >>> isinstance(tg.ReLU(), tg.Layer)
    True
    """

    rules: ClassVar[tuple[str, ...]] = tuple(RULES)

    def __init__(self) -> None:
        # Before a network adopts the layer: whatever was assigned. After: views of its plan.
        self.arrays: dict[str, Array] = {}

    @abstractmethod
    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        """Add the operations that read the slot `source`, and return the slot of the result."""

    def settings(self) -> State:
        """The constructor's arguments."""
        return {}

    def children(self) -> tuple[Layer, ...]:
        return ()

    def input_shape(self) -> Shape | None:
        """If it takes only one."""
        return None

    def output_shape(self, shape: Shape) -> Shape:
        """Raises ValueError if the layer cannot take that shape."""
        return shape

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each group of parameters; a group has a mean and a variance."""
        return {}

    def prior(self, rng: np.random.Generator, sampled: bool) -> dict[str, Array | float]:
        """Starting values for the arrays that were not assigned, under TAGI or if `sampled`."""
        return {}

    def copy(self) -> Self:
        """A layer like this one, with the same arrays until a network gives it its own."""
        twin = type(self)(**self.settings())
        twin.arrays = dict(self.arrays)
        return twin

    def __repr__(self) -> str:
        defaults = type(self).__init__.__kwdefaults__ or {}
        words = (
            f"{name}={value!r}" if name in defaults else repr(value)
            for name, value in self.settings().items()
            if name not in defaults or value != defaults[name]
        )
        return f"{type(self).__name__}({', '.join(words)})"


class Parameter:
    """An array of a layer, under its own name or another's. Assigning to it checks the values
    and copies them in."""

    def __init__(self, key: str | None = None) -> None:
        self.key = key or ""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.key = name, self.key or name

    def __get__(self, layer: Layer | None, owner: type) -> Array:
        if layer is None or self.key not in layer.arrays:
            raise AttributeError(
                f"{self.name} is not set yet. A network initialises its own copies of the "
                "layers that it is given: read them from network.layers."
            )
        return layer.arrays[self.key]

    def __set__(self, layer: Layer, values: Any) -> None:
        assign(layer, self.key, values, self.name)


def assign(layer: Layer, key: str, values: Any, name: str | None = None) -> None:
    group, _, moment = key.rpartition("_")
    shape, name = layer.shapes()[group], name or key
    array = check.as_doubles(values, name)
    if array.shape not in ((), shape):
        raise ValueError(f"{name} of {layer} has the shape {shape}, not {array.shape}.")
    target = layer.arrays.get(key)
    dtype = array.dtype if target is None else target.dtype
    rows = array.reshape(len(array) if array.ndim > 1 else 1, -1)
    check.require_finite(rows, name, dtype=dtype)
    if moment == "var" or group == "spread":
        check.require_non_negative(array, name)
    if target is None:
        target = layer.arrays[key] = np.empty(shape)
    target[...] = array
