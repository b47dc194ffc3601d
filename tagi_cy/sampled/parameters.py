"""A sampled network's trained numbers, as copies of its plan's parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._core.compile import views_of
from tagi_cy._kernels.core.plan import Plan, aligned_zeros
from tagi_cy._kernels.ops.weights import Weights
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, State
from tagi_cy.layers import Layer
from tagi_cy.layers._base import walk


@dataclass(frozen=True)
class Method:
    """What sets the five kinds of network apart."""

    kind: str = "fixed"  # how the copies and an index give weights: fixed, gaussian or linear
    members: int = 1  # trained apart, each with copies of its own
    copies: int = 1  # of one member
    prior_scale: float = 0  # of the output of an untrained twin, which is added
    perturbation: float = 0  # of the targets, in noise stds
    dropout: float = 0
    averages_passes: bool = False  # whether one loss takes the passes' mean output


class Parameters:
    """The layers' arrays view copy 0, and their variances are the prior's."""

    def __init__(
        self, layers: Sequence[Layer], plan: Plan, dtype: np.dtype[Any], method: Method
    ) -> None:
        self.layers, self.plan, self.dtype, self.method = layers, plan, dtype, method
        self.copies = plan.copies.view(dtype)
        self.prior = self._zeros(len(self.copies)) if method.prior_scale else None
        self.moments = self._zeros(2 * len(self.copies))
        self.steps = np.zeros(method.members, np.int64)
        self.members = [
            Weights(
                plan,
                method.kind,
                self.of_member(self.copies, k),
                None if self.prior is None else self.of_member(self.prior, k),
                method.prior_scale,
            )
            for k in range(method.members)
        ]

    def _zeros(self, count: int) -> Array:
        return aligned_zeros(count * self.plan.size).view(self.dtype).reshape(count, -1)

    def of_member(self, copies: Array, member: int) -> Array:
        count = len(copies) // self.method.members
        return copies[member * count : (member + 1) * count]

    def precision(self) -> Array:
        """Of the prior; zero for what is not trained."""
        var = self.plan.var.view(self.dtype)
        return np.asarray(np.divide(1, var, out=np.zeros_like(var), where=var > 0))

    def draw(self, copies: Array, seed: Sequence[int], factor: float | None = None) -> None:
        """Fill each copy as the layers would start, or with `factor` times its random part."""
        views, rng = views_of(self.layers, self.plan, copies), np.random.default_rng(seed)
        for copy in range(len(copies)):
            for index, layer in enumerate(walk(self.layers)):
                values = layer.prior(rng, True)
                for group in layer.shapes():
                    value, own = values[f"{group}_mean"], layer.arrays[f"{group}_mean"]
                    trained = layer.arrays[f"{group}_var"] > 0
                    if factor is None:
                        views[index, group][copy] = np.where(trained, value, own)
                    elif np.ndim(value):
                        views[index, group][copy] = factor * value * trained

    def _arrays(self) -> dict[str, Array]:
        arrays = {"copies": self.copies[1:], "moments": self.moments, "prior": self.prior}
        return {name: a for name, a in arrays.items() if a is not None and len(a)}

    def state(self) -> State:
        """Layer by layer, since the plan's layout is free to change."""
        return {"steps": self.steps} | {
            name: list(views_of(self.layers, self.plan, array).values())
            for name, array in self._arrays().items()
        }

    def restore(self, state: State) -> None:
        self.steps[:] = check.shaped(state["steps"], "steps", self.steps.shape)
        for name, array in self._arrays().items():
            views = views_of(self.layers, self.plan, array).values()
            for view, stored in zip(views, state[name], strict=True):
                view[...] = check.shaped(stored, name, view.shape)
