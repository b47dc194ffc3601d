"""A surrogate's mean as one dense network, for moments to pass through."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from tagi_cy._compile import dense_layers
from tagi_cy._network import Network
from tagi_cy._runtime import kernel_table
from tagi_cy._types import Array
from tagi_cy.layers import Activation
from tagi_cy.surrogate.member import Stack

Affine = tuple[Array, Array]  # (A, b), for x ↦ x A + b


def stack_of(network: Network) -> Stack:
    return [np.vstack([layer.weight_mean.T, layer.bias_mean]) for layer in network.layers[::2]]


def fixed_network(stack: Stack, activation: Activation) -> Network:
    widths = [len(stack[0]) - 1, *(matrix.shape[1] for matrix in stack)]
    network = Network(dense_layers(widths, activation), n_threads=1)
    for layer, matrix in zip(network.layers[::2], stack, strict=True):
        layer.weight_mean, layer.bias_mean = matrix[:-1].T, matrix[-1]
        layer.weight_var = layer.bias_var = 0
    return network


def _deepened(stack: Stack, depth: int, activation: Activation) -> Stack:
    """Its outputs are passed on through the straight part of the activation."""
    point, size = activation.straight_part
    table = kernel_table(np.dtype(np.float64))
    (value,), (slope,) = activation.operation(0).evaluate(table, np.array([point]))
    *layers, last = stack
    while len(layers) + 1 < depth:
        layers.append(np.vstack([size * last[:-1], size * last[-1] + point]))
        last = np.vstack([np.eye(last.shape[1]), np.full(last.shape[1], -value)]) / (size * slope)
    return [*layers, last]


def side_by_side(stacks: Sequence[Stack], activation: Activation) -> Stack:
    """Networks with separate inputs and outputs, as one."""
    depth = max(map(len, stacks))
    return [
        np.vstack([block_diag(*(m[:-1] for m in level)), np.concatenate([m[-1] for m in level])])
        for level in zip(*(_deepened(stack, depth, activation) for stack in stacks), strict=True)
    ]


def with_plane(stack: Stack, plane: Array, activation: Activation) -> Stack:
    """The sum of a network and of one dense layer on the same inputs, which takes as many more
    units as it has inputs or outputs, whichever are fewer."""
    n_inputs, n_outputs = len(plane) - 1, plane.shape[1]
    basis, onward = np.linalg.qr(plane[:-1])
    both = side_by_side([stack, [np.vstack([basis, np.zeros(len(onward))])]], activation)
    first, *middle, last = both
    last = last[:, :n_outputs] + last[:, n_outputs:] @ onward
    last[-1] += plane[-1]
    return [np.vstack([first[:n_inputs] + first[n_inputs:-1], first[-1]]), *middle, last]


def between(before: Affine | None, stack: Stack, after: Affine) -> Stack:
    """The stack with an affine map folded into each end."""
    if before is not None:
        first, *others = stack
        stack = [np.vstack([before[0] @ first[:-1], before[1] @ first[:-1] + first[-1]]), *others]
    last = stack[-1] @ after[0]
    last[-1] += after[1]
    return [*stack[:-1], last]
