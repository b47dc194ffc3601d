"""A PyTorch module, run once by torch.export and left as it was."""

import contextlib
import copy
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
lazy import torch

from tagi_cy._network import Network
from tagi_cy.interop._agreement import verified
from tagi_cy.interop._aten import KEPT, follow
from tagi_cy.layers._base import Shape, checked_shape


def _copied(value: Any) -> Any:
    """What a forward pass could change, on the CPU and in at least single precision."""
    if isinstance(value, torch.Tensor):
        twin = value.detach().cpu().clone()
        if twin.is_floating_point() and twin.itemsize < 4:
            twin = twin.float()
        return torch.nn.Parameter(twin, False) if isinstance(value, torch.nn.Parameter) else twin
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = _copied(item)
        return twin
    return [_copied(item) for item in value] if type(value) is list else value


@contextlib.contextmanager
def _borrowed(module: Any) -> Iterator[None]:
    """In eval mode and with copies of its attributes. A deep copy would not do: a replaced
    `forward` or a hook may refer to the module itself."""
    attributes = {part: dict(vars(part)) for part in module.modules()}
    states: Any = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        for part, own in attributes.items():
            vars(part).update(_copied(own))
        module.eval()
        with torch.random.fork_rng([]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
        for part, own in attributes.items():
            vars(part).clear()
            vars(part).update(own)


def _tensors(module: Any) -> list[Any]:
    plain = (value for part in module.modules() for value in vars(part).values())
    every = (*module.parameters(), *module.buffers(), *plain)
    return [each for each in every if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _input_shape(module: Any, dtype: Any) -> Shape:
    """The one side of a matrix in it that it runs on. One input may just have been broadcast."""
    widths = set()
    for width in {side for each in _tensors(module) if each.ndim == 2 for side in each.shape}:
        with contextlib.suppress(Exception):
            module(torch.zeros(2, width, dtype=dtype))
            widths.add(width)
    if len(widths := widths - {1} or widths) != 1:
        raise ValueError("Pass input_shape: the module does not show how many inputs it takes.")
    return (widths.pop(),)


def _exported(module: Any, row: Any) -> Any:
    """As PyTorch's core operators, none of which changes a tensor in place."""
    table = torch.export.default_decompositions()
    for operator in [key for key in table.keys() if str(key).split(".")[1] in KEPT]:  # noqa: SIM118
        del table[operator]
    try:
        module(row.clone())
    except Exception as error:
        raise ValueError(
            f"The module fails on an input of the shape {(*row.shape,)}: {error}"
        ) from error
    try:
        program = torch.export.export(torch.nn.Sequential(module), (row,))
        return program.run_decompositions(table)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"torch.export cannot follow the module, as when it branches on its input: {reason}"
        ) from error


def from_torch(module: Any, input_shape: Sequence[int] | None = None) -> Network:
    """The network that a PyTorch module is in eval mode.

    The module and the random generators are left as they were.

    Parameters
    ----------
    module : torch.nn.Module
        It takes one tensor and returns one, and treats each row by itself.
    input_shape : tuple of int, optional
        Of one row. It is needed unless the inputs go straight into a dense layer.

    Returns
    -------
    Network
        In float64, with no variances. Its outputs are each row of the module's, flattened.

    Raises
    ------
    ValueError
        If a part has no layer here, or the two differ on seeded points.

    Examples
    --------
    >>> from torch import nn
    >>> tg.from_torch(nn.Sequential(nn.Linear(3, 8), nn.Mish(), nn.Linear(8, 1))).layers
    (Linear(3, 8), Mish(), Linear(8, 1))
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")
    with _borrowed(module):
        dtype = next((each.dtype for each in _tensors(module)), torch.float32)
        given = _input_shape(module, dtype) if input_shape is None else input_shape
        row = torch.zeros(1, *checked_shape(given, "input_shape"), dtype=dtype)
        network = follow(_exported(module, row), tuple(row.shape)).network(1)
        return verified(
            network, lambda x: module(torch.from_numpy(x)).numpy(), row.numpy().dtype.type
        )
