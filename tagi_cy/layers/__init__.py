"""Layers describe a network: their shapes, their parameters and how they are saved."""

from tagi_cy.layers._activations import (
    GELU,
    Activation,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Sine,
    Softplus,
    Tanh,
)
from tagi_cy.layers._base import Layer
from tagi_cy.layers._image import AvgPool2d, BatchNorm, Flatten, MaxPool2d, Residual
from tagi_cy.layers._linear import Conv2d, Linear
from tagi_cy.layers._variational import Variational, VariationalConv2d, VariationalLinear

KINDS: dict[str, type[Layer]] = {
    kind.__name__: kind
    for kind in (
        *(Linear, Conv2d, VariationalLinear, VariationalConv2d),
        *(ReLU, LeakyReLU, GELU, Softplus, SiLU, Sigmoid, Tanh, Sine),
        *(AvgPool2d, MaxPool2d, Flatten, BatchNorm, Residual),
    )
}

__all__ = [
    "GELU",
    "KINDS",
    "Activation",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "Flatten",
    "Layer",
    "LeakyReLU",
    "Linear",
    "MaxPool2d",
    "ReLU",
    "Residual",
    "SiLU",
    "Sigmoid",
    "Sine",
    "Softplus",
    "Tanh",
    "Variational",
    "VariationalConv2d",
    "VariationalLinear",
]
