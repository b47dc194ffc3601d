"""From a list of layers to a plan, whose memory the layers' arrays then view."""

import math
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np

from tagi_cy._kernels.core.plan import Plan
from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.simd import kernel_table
from tagi_cy._utils.types import RULES, Array
from tagi_cy._utils.validation import one_of
from tagi_cy.layers import Activation, Flatten, Layer, Linear, Rescale
from tagi_cy.layers._base import Builder, Shape, assign, checked_shape, shape_after, walk
from tagi_cy.layers._priors import starting_values
from tagi_cy.layers._routing import transpose

MAX_LAYERS = 1000


def dense_layers(widths: Sequence[int], activation: Layer) -> list[Layer]:
    """Linear layers of these widths, with the activation between them."""
    return [layer for pair in pairwise(widths) for layer in (Linear(*pair), activation)][:-1]


def is_dense(layers: Sequence[Layer]) -> bool:
    return all(isinstance(layer, Linear | Rescale | Activation) for layer in layers)


def checked_input_shape(layers: Sequence[Layer], given: Sequence[int] | None) -> Shape:
    """Check that the layers fit together, and return the shape of their input."""
    if not 0 < len(list(islice(walk(layers), MAX_LAYERS + 1))) <= MAX_LAYERS:
        raise ValueError(f"A network takes 1 to {MAX_LAYERS} layers, not {len(layers)}.")
    if given is None:
        first = (layer for layer in layers if not isinstance(layer, Activation | Flatten))
        given = next((layer.input_shape() for layer in first), None)
        if given is None:
            raise ValueError("A network that does not start with a Linear layer needs input_shape.")
    shape = checked_shape(given, "input_shape")
    try:
        shape_after(layers, shape)
    except ValueError as error:
        raise ValueError(f"{error}.") from None
    return shape


def rule_code(rule: str, layers: Sequence[Layer]) -> int:
    one_of(rule, "rule", RULES)
    for index, outer in enumerate(layers):
        for layer in walk([outer]):
            if rule not in layer.rules:
                raise ValueError(
                    f"Layer {index}, {layer}, has no rule {rule!r}, which is defined for ReLU "
                    f"only. Use {' or '.join(map(repr, layer.rules))}."
                )
    return RULES[rule]


def noise_head(layers: Sequence[Layer]) -> Linear:
    """A twin of the last layer for the logarithm of the noise, starting flat."""
    last = layers[-1]
    if not isinstance(last, Linear):
        raise ValueError(f"A heteroscedastic network must end in a Linear layer, not {last}.")
    head = Linear(last.n_inputs, last.n_outputs)
    head.weight_mean = head.bias_mean = 0.0
    head.weight_var = head.bias_var = 1 / last.n_inputs
    return head


def compile_plan(
    layers: Sequence[Layer],
    shape: Shape,
    dtype: np.dtype[Any],
    seed: int = 0,
    *,
    head: Layer | None = None,
    builder: Builder | None = None,
    n_copies: int = 1,
) -> Plan:
    """Move the layers' arrays into a new plan, drawing those that they lack from the prior."""
    everything = list(walk([*layers, head] if head else layers))
    count = sum(math.prod(size) for layer in everything for size in layer.shapes().values())
    vectors = 2 if n_copies == 1 else 4 * n_copies
    require_memory(count * (vectors * dtype.itemsize + 8), f"{count:,} parameters", "Use fewer.")
    builder = builder or Builder()
    slot = transpose(builder, 0, shape[0], math.prod(shape[1:]))
    output = builder.chain([*layers, Flatten()], slot, shape)
    if head:
        head.emit(builder, builder.operations[-1].source, ())
    if not builder.operations:
        raise ValueError("The network has no layer that does anything.")
    plan = Plan(
        kernel_table(dtype), math.prod(shape), builder.operations, output, n_copies, require_memory
    )
    values = starting_values(layers, head, shape, seed, builder.sampled)
    for layer, group, operation, name, first in builder.bindings:
        offset, strides = operation.layout()[name]
        for key, vector in (f"{group}_mean", plan.mean), (f"{group}_var", plan.var):
            size, start = layer.shapes()[group], offset + first * strides[0]
            layer.arrays[key] = np.ndarray(size, dtype, vector.data, start, strides)
            assign(layer, key, values[id(layer)][key])
    return plan


def views_of(layers: Sequence[Layer], plan: Plan, vectors: Array) -> dict[tuple[int, str], Array]:
    """Each layer's groups of parameters, by its position and their name, in vectors (k, size)
    that have the layout of the plan's."""
    views = {}
    for index, layer in enumerate(walk(layers)):
        for group in layer.shapes():
            own = layer.arrays[f"{group}_mean"]
            views[index, group] = np.ndarray(
                (len(vectors), *own.shape),
                own.dtype,
                vectors.data,
                own.ctypes.data - plan.mean.ctypes.data,
                (plan.size, *own.strides),
            )
    return views
