"""Layers as trees of plain values and arrays."""

from typing import Any

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.layers import KINDS
from tagi_cy.layers._base import Layer, assign


def describe(value: Any) -> Any:
    """Of a layer, a list of layers, or a setting."""
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if not isinstance(value, Layer):
        return value
    if KINDS.get(type(value).__name__) is not type(value):
        raise TypeError(
            f"{type(value).__name__} is your own kind of layer, so its network cannot be saved, "
            "pickled or copied. Use tagi_cy's layers, and assign their parameters."
        )
    settings = {name: describe(setting) for name, setting in value.settings().items()}
    return {"kind": type(value).__name__, "settings": settings, "arrays": value.arrays}


def restore_arrays(layer: Layer, arrays: dict[str, Array]) -> Layer:
    for group, shape in layer.shapes().items():
        for name in f"{group}_mean", f"{group}_var":
            assign(layer, name, check.shaped(arrays[name], name, shape))
    return layer


def rebuild(description: Any) -> Any:
    if isinstance(description, list):
        return [rebuild(item) for item in description]
    if not isinstance(description, dict):
        return description
    settings = {name: rebuild(setting) for name, setting in description["settings"].items()}
    return restore_arrays(KINDS[description["kind"]](**settings), description["arrays"])
