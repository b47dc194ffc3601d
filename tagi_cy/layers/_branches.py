"""Layers whose input takes several ways."""

from collections.abc import Callable, Iterable, Sequence
from typing import final

import numpy as np

from tagi_cy._kernels.ops.routing import Sum
from tagi_cy._utils.types import State
from tagi_cy.layers._base import Builder, Layer, Shape, checked_layers, shape_after
from tagi_cy.layers._routing import numbered, route


class Branched(Layer):
    def __init__(self, branches: Iterable[Iterable[Layer]]) -> None:
        super().__init__()
        self.branches = tuple(
            tuple(layer.copy() for layer in checked_layers(branch)) for branch in branches
        )

    def children(self) -> tuple[Layer, ...]:
        return sum(self.branches, ())

    def input_shape(self) -> Shape | None:
        return next((layer.input_shape() for layer in self.branches[0] if layer.shapes()), None)


def rewritten(layers: Sequence[Layer], change: Callable[[Layer], Sequence[Layer]]) -> list[Layer]:
    """With what `change` gives in the place of each layer that has no branches."""
    result: list[Layer] = []
    for layer in layers:
        if isinstance(layer, Branched):
            branches = [rewritten(branch, change) for branch in layer.branches]
            result.append(
                Residual(*branches) if isinstance(layer, Residual) else Concatenate(branches)
            )
        else:
            result += change(layer)
    return result


@final
class Residual(Branched):
    """layers(x) + x, or layers(x) + shortcut(x).

    Parameters
    ----------
    layers : iterable of Layer
        The branch.
    shortcut : iterable of Layer, optional
        The other way, if the branch changes the shape.

    Examples
    --------
    >>> tg.Network([tg.Residual([tg.ReLU()])], input_shape=(2,)).predict_mean([[-1, 2]])
    array([[-1.,  4.]])
    """

    def __init__(self, layers: Iterable[Layer], shortcut: Iterable[Layer] = ()) -> None:
        super().__init__([layers, shortcut])
        self.layers, self.shortcut = self.branches
        if not self.layers:
            raise ValueError("A Residual needs at least one layer.")

    def settings(self) -> State:
        return {"layers": list(self.layers), "shortcut": list(self.shortcut)}

    def output_shape(self, shape: Shape) -> Shape:
        result = shape_after(self.layers, shape, "has a mistake: its layer")
        skipped = shape_after(self.shortcut, shape, "has a mistake: its shortcut's layer")
        if result != skipped:
            raise ValueError(f"cannot add {result} to {skipped}; give it a shortcut that fits")
        return result

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        earlier, later = sorted(builder.chain(part, source, shape) for part in self.branches)
        if earlier == later:
            raise ValueError(f"{self} has no layer that does anything.")
        return builder.add(Sum(later, earlier, source))


@final
class Concatenate(Branched):
    """The results of several branches side by side, as units or as an image's channels.

    Parameters
    ----------
    branches : iterable of iterables of Layer
        Each takes the same input. An empty one passes it on, which makes a skip connection.

    Examples
    --------
    >>> skip = tg.Concatenate([[tg.ReLU()], []])
    >>> tg.Network([skip], input_shape=(2,)).predict_mean([[-1, 2]])
    array([[ 0.,  2., -1.,  2.]])
    """

    def __init__(self, branches: Iterable[Iterable[Layer]]) -> None:
        given = list(branches)
        if len(given) < 2 or any(isinstance(branch, Layer) for branch in given):
            raise ValueError("Concatenate takes a list of two or more lists of layers.")
        super().__init__(given)

    def settings(self) -> State:
        return {"branches": [list(branch) for branch in self.branches]}

    def _shapes(self, shape: Shape) -> list[Shape]:
        return [
            shape_after(branch, shape, f"has a mistake in branch {k}: its layer")
            for k, branch in enumerate(self.branches)
        ]

    def output_shape(self, shape: Shape) -> Shape:
        shapes = self._shapes(shape)
        if len({each[1:] for each in shapes}) > 1:
            raise ValueError(f"cannot join {' and '.join(map(str, shapes))} by their first axis")
        return (sum(each[0] for each in shapes), *shapes[0][1:])

    def emit(self, builder: Builder, source: int, shape: Shape) -> int:
        """As a sum of the branches, each padded with zeros where the others go."""
        shapes, first, total = self._shapes(shape), 0, 0
        whole = 1, sum(each[0] for each in shapes), *shapes[0][1:]
        for branch, own in zip(self.branches, shapes, strict=True):
            indices, weights = np.zeros(whole, np.int64), np.zeros(whole)
            indices[0, first : first + own[0]] = numbered(own)
            weights[0, first : first + own[0]] = 1
            slot = route(builder, builder.chain(branch, source, shape), own, indices, weights)
            first, total = first + own[0], builder.add(Sum(slot, total, source)) if total else slot
        return total
