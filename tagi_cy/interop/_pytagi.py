from typing import Any

import numpy as np

from tagi_cy import layers
from tagi_cy._network import Network
from tagi_cy._utils.types import Array, Rule
from tagi_cy.interop._agreement import verified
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
    """The network that a dense pytagi `Sequential` is, so that training can go on.

    Parameters
    ----------
    model : pytagi.nn.Sequential
        Of `Linear` layers, with `MixtureReLU` or else with `ReLU`, `Tanh` and `Sigmoid`. It must
        have been called at least once.

    Returns
    -------
    Network
        With the model's variances. `MixtureReLU` gives the rule "exact", and the others "linear".

    Raises
    ------
    ValueError
        If a layer has none here, or the two differ on seeded points.
    """
    if model.output_z_buffer is None:
        raise ValueError(
            "Call the model on one batch first. pytagi sizes its buffers by its first call, so "
            "checking it here would leave it unable to take a larger batch."
        )
    model.params_to_host()
    names = {type(layer).__name__ for layer in model.layers} - {"Linear"}
    twins = [_layer(layer) for layer in model.layers]
    if "MixtureReLU" in names and len(names) > 1:
        raise UnsupportedError(
            "a MixtureReLU beside linearised activations: a network has one rule"
        )
    rule: Rule = "linear" if names - {"MixtureReLU"} else "exact"

    def source(x: Array) -> Array:
        """A row at a time, since a batch larger than its buffers can crash pytagi."""
        return np.array([np.ravel(model(row)) for row in x])

    return verified(Network(twins, rule=rule), source, np.float32, with_variance=True)
