"""Layers describe a network: their shapes, their parameters and how they are saved."""

from tagi_cy.layers._activations import (
    ELU,
    GELU,
    SELU,
    Activation,
    Exp,
    LeakyReLU,
    Mish,
    PReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Sine,
    Softplus,
    Tanh,
    TanhGELU,
)
from tagi_cy.layers._base import Layer
from tagi_cy.layers._branches import Concatenate, Residual
from tagi_cy.layers._linear import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Linear
from tagi_cy.layers._normalisation import BatchNorm, LayerNorm, Rescale, RMSNorm, Softmax
from tagi_cy.layers._pooling import AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from tagi_cy.layers._routing import Flatten, Gather, Reshape, Slice, Upsample
from tagi_cy.layers._variational import Variational, VariationalConv2d, VariationalLinear

__all__ = [
    "ELU",
    "GELU",
    "KINDS",
    "SELU",
    "Activation",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "Concatenate",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Exp",
    "Flatten",
    "Gather",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "Mish",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "Rescale",
    "Reshape",
    "Residual",
    "SiLU",
    "Sigmoid",
    "Sine",
    "Slice",
    "Softmax",
    "Softplus",
    "Tanh",
    "TanhGELU",
    "Upsample",
    "Variational",
    "VariationalConv2d",
    "VariationalLinear",
]

# Those that can be saved.
KINDS: dict[str, type[Layer]] = {
    name: kind for name, kind in globals().copy().items() if getattr(kind, "__final__", False)
}
