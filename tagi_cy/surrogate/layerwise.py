"""A surrogate's mean as one network, for moments to pass through."""

import functools
from collections.abc import Sequence

import numpy as np

from tagi_cy._network import Network
from tagi_cy._utils.types import Array
from tagi_cy.layers import Activation, Layer, Linear, Residual
from tagi_cy.surrogate.member import Layered, Stack

Affine = tuple[Array, Array]  # (A, b), for x ↦ x A + b


def stack_of(network: Network) -> Stack:
    return [np.vstack([layer.weight_mean.T, layer.bias_mean]) for layer in network.layers[::2]]


def _dense(matrix: Array) -> Linear:
    layer = Linear(len(matrix) - 1, matrix.shape[1])
    layer.weight_mean, layer.bias_mean = matrix[:-1].T, matrix[-1]
    layer.weight_var = layer.bias_var = 0
    return layer


def _summed_layers(stacks: Sequence[Stack], activation: Activation) -> list[Layer]:
    """The hidden units stand side by side, and the stacks that end here skip the rest."""
    ends, others = [s[0] for s in stacks if len(s) == 1], [s for s in stacks if len(s) > 1]
    shortcut: list[Layer] = [_dense(functools.reduce(np.add, ends))] if ends else []
    if not others:
        return shortcut
    hidden, first, rest = np.hstack([stack[0] for stack in others]), 0, []
    for _, following, *later in others:
        widened = np.zeros((hidden.shape[1] + 1, following.shape[1]))
        widened[first : first + len(following) - 1], widened[-1] = following[:-1], following[-1]
        rest.append([widened, *later])
        first += len(following) - 1
    layers = [_dense(hidden), activation, *_summed_layers(rest, activation)]
    return [Residual(layers, shortcut)] if shortcut else layers


def fixed_network(stacks: Sequence[Stack], activation: Activation) -> Network:
    """The sum of networks of any depths, which have the same inputs and outputs."""
    shape = (len(stacks[0][0]) - 1,)
    return Network(_summed_layers(stacks, activation), input_shape=shape, n_threads=1)


def between(before: Affine | None, stack: Stack, after: Affine) -> Stack:
    """The stack with an affine map folded into each end."""
    if before is not None:
        first, *others = stack
        stack = [np.vstack([before[0] @ first[:-1], before[1] @ first[:-1] + first[-1]]), *others]
    last = stack[-1] @ after[0]
    last[-1] += after[1]
    return [*stack[:-1], last]


def side_by_side(parts: Sequence[Layered]) -> list[Stack]:
    """Their stacks, on the inputs of all the parts and giving the outputs of all."""
    sizes = np.array([(len(part.stacks[0][0]) - 1, part.stacks[0][-1].shape[1]) for part in parts])
    starts, (n_in, n_out) = np.cumsum(sizes, axis=0) - sizes, sizes.sum(axis=0)
    return [
        between(
            (np.eye(n_in, size[0], -start[0]), np.zeros(size[0])),
            stack,
            (np.eye(size[1], n_out, start[1]), np.zeros(n_out)),
        )
        for part, size, start in zip(parts, sizes, starts, strict=True)
        for stack in part.stacks
    ]
