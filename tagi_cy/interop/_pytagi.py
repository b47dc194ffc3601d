from typing import Any

import numpy as np

from tagi_cy import layers
from tagi_cy._network import Network
from tagi_cy._utils.types import Rule
from tagi_cy.interop._path import UnsupportedError


def _layer(layer: Any) -> layers.Layer:
    name = type(layer).__name__
    if name == "Linear":
        twin, shape = layers.Linear(layer.input_size, layer.output_size), (layer.output_size, -1)
        twin.weight_mean, twin.weight_var = (
            np.reshape(layer.mu_w, shape),
            np.reshape(layer.var_w, shape),
        )
        twin.bias_mean, twin.bias_var = (layer.mu_b, layer.var_b) if layer.bias else (0, 0)
        return twin
    if name not in ("ReLU", "MixtureReLU", "Tanh", "Sigmoid"):
        raise UnsupportedError(f"pytagi's {name}")
    return layers.KINDS[name.removeprefix("Mixture")]()


def from_pytagi(model: Any) -> Network:
    """From a dense pytagi Sequential, with its variances, so that training can go on.

    Its MixtureReLU gives the rule "exact", and its other activations "linear".
    """
    model.params_to_host()
    names = {type(layer).__name__ for layer in model.layers} - {"Linear"}
    twins = [_layer(layer) for layer in model.layers]
    if "MixtureReLU" in names and len(names) > 1:
        raise UnsupportedError(
            "a MixtureReLU beside linearised activations: a network has one rule"
        )
    rule: Rule = "linear" if names - {"MixtureReLU"} else "exact"
    return Network(twins, rule=rule)
