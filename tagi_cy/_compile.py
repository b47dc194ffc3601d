"""From a list of layers to a plan, whose memory the layers' arrays then view."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tagi_cy._kernels.plan import Plan
from tagi_cy._limits import require_memory
from tagi_cy._runtime import kernel_table
from tagi_cy._types import RULES
from tagi_cy._validation import one_of, whole_number
from tagi_cy.layers import Layer, Linear
from tagi_cy.layers._linear import MAX_WIDTH

MAX_LAYERS = 1000


def dense_layers(widths: Sequence[int], activation: Layer) -> list[Layer]:
    """Linear layers of these widths, with the activation between them."""
    return [layer for pair in pairwise(widths) for layer in (Linear(*pair), activation)][:-1]


def input_width(layers: Sequence[Layer], input_shape: Sequence[int] | None) -> int:
    """Check that the layers fit together, and return the number of inputs."""
    if not 0 < len(layers) <= MAX_LAYERS:
        raise ValueError(f"A network takes 1 to {MAX_LAYERS} layers, not {len(layers)}.")
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise TypeError(f"Layer {index} must be a layer such as ReLU(), not {layer!r}.")
    if input_shape is None:
        input_shape = [layer.n_inputs for layer in layers if isinstance(layer, Linear)][:1]
        if not input_shape:
            raise ValueError("A network without a Linear layer needs input_shape.")
    if np.ndim(input_shape) != 1 or len(input_shape) != 1:
        raise ValueError(f"input_shape must be (number of inputs,), not {input_shape}.")
    width = n_inputs = whole_number(input_shape[0], "input_shape", most=MAX_WIDTH)
    for index, layer in enumerate(layers):
        try:
            width = layer.output_width(width)
        except ValueError as error:
            raise ValueError(f"Layer {index}, {layer}, {error}.") from None
    return n_inputs


def rule_code(rule: str, layers: Sequence[Layer]) -> int:
    one_of(rule, "rule", RULES)
    for index, layer in enumerate(layers):
        if rule not in layer.rules:
            raise ValueError(
                f"Layer {index}, {layer}, has no rule {rule!r}, which is defined for ReLU only. "
                f"Use {' or '.join(map(repr, layer.rules))}."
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
    layers: Sequence[Layer], head: Layer | None, n_inputs: int, dtype: np.dtype[Any], seed: int
) -> Plan:
    """Move the layers' arrays into a new plan, drawing those that they lack from the prior."""
    everything = [*layers, head] if head else layers
    count = sum(math.prod(shape) for layer in everything for shape in layer.shapes().values())
    require_memory(count * (2 * dtype.itemsize + 8), f"{count:,} parameters", "Use fewer units.")
    operations = [
        layer.operation(min(index, len(layers) - 1)) for index, layer in enumerate(everything)
    ]
    plan = Plan(kernel_table(dtype), n_inputs, operations, len(layers))
    for index, (layer, operation) in enumerate(zip(everything, operations, strict=True)):
        values: dict[str, Any] = dict(layer.arrays)
        if len(values) < 2 * len(layer.shapes()):
            values = layer.prior(np.random.default_rng([seed, index])) | values
        for group, (offset, strides) in operation.layout().items():
            for name, vector in (f"{group}_mean", plan.mean), (f"{group}_var", plan.var):
                shape = layer.shapes()[group]
                layer.arrays[name] = np.ndarray(shape, dtype, vector.data, offset, strides)
                setattr(layer, name, values[name])
    return plan
