"""The values that a network's parameters start from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tagi_cy.layers._base import Layer, Shape, walk
from tagi_cy.layers._linear import Linear
from tagi_cy.layers._pooling import Pool
from tagi_cy.layers._routing import Flatten


def _heads_on_averages(layers: Sequence[Layer], shape: Shape) -> set[int]:
    """The ids of the dense layers that take the average of whole images."""
    heads, averaged = set(), False
    for layer in layers:
        if averaged and isinstance(layer, Linear):
            heads.add(id(layer))
        shape = layer.output_shape(shape)
        if not isinstance(layer, Flatten):
            averaged = isinstance(layer, Pool) and not layer.maximum and max(shape[1:]) == 1
    return heads


def starting_values(
    layers: Sequence[Layer], noise_head: Layer | None, shape: Shape, seed: int, sampled: bool
) -> dict[int, dict[str, Any]]:
    """By each layer's id: the arrays that it was assigned, and its prior's for the others."""
    heads, values = set() if sampled else _heads_on_averages(layers, shape), {}
    for index, layer in enumerate(walk([*layers, noise_head] if noise_head else layers)):
        prior: dict[str, Any] = {}
        if len(layer.arrays) < 2 * len(layer.shapes()):
            prior = layer.prior(np.random.default_rng([seed, index]), sampled)
            # Such averages hardly differ between images. Under the usual variances that one
            # direction would dominate each batch, and TAGI's damping would hold all others back.
            for key in ("weight_var", "bias_var") if id(layer) in heads else ():
                prior[key] /= layer.shapes()["weight"][1]
        values[id(layer)] = prior | layer.arrays
    return values
