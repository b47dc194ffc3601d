"""Layers describe a network: their shapes, their parameters and how they are saved."""

from tagi_cy.layers._activations import GELU, LeakyReLU, ReLU
from tagi_cy.layers._base import Layer
from tagi_cy.layers._linear import Linear

KINDS: dict[str, type[Layer]] = {kind.__name__: kind for kind in (Linear, ReLU, LeakyReLU, GELU)}

__all__ = ["GELU", "KINDS", "Layer", "LeakyReLU", "Linear", "ReLU"]
