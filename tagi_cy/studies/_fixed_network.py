"""Decides whether a model's mean is one network of fixed parameters, under given inputs."""

import math

import numpy as np

from tagi_cy._core.compile import is_dense
from tagi_cy._core.model import FixedNetwork
from tagi_cy.layers import Activation, Residual
from tagi_cy.layers._base import walk
from tagi_cy.studies._checks import Study
from tagi_cy.studies._inputs import Inputs


def fixed_network(
    study: Study, inputs: Inputs, tolerance: float, most_hidden: float = math.inf
) -> tuple[FixedNetwork, float] | None:
    """A dense network that is the model's mean, and how far from it that is, over the output's std.
    Uncertain parameters round off the kinks a little, so the distance is measured, and must be
    within the tolerance."""
    if inputs.gaussian_moments() is None or (form := study.model.layerwise()) is None:
        return None
    layers = [layer for layer in walk(form.network.layers) if not isinstance(layer, Residual)]
    hidden = sum(isinstance(layer, Activation) for layer in layers)
    dense = is_dense(layers) and len(form.network.input_shape) == 1
    if form.before or form.after or not dense or hidden > most_hidden:
        return None
    x = inputs.sample(512, "random")
    mean = study.mean(x)
    gap = np.sqrt(np.mean((form.network.draw(0)(x) - mean) ** 2, axis=0))
    rounding = 1e-13 * abs(mean).max(axis=0)
    error = float(np.max((gap - rounding).clip(0) / (mean.std(axis=0) + 1e-300)))
    return (form.network, error) if error <= tolerance else None
