"""Bayesian neural networks that carry uncertainty analytically from inputs to outputs."""

from tagi_cy._network import Network
from tagi_cy._results import Moments, Prediction
from tagi_cy._runtime import show_config
from tagi_cy._storage import load
from tagi_cy._version import __version__
from tagi_cy.layers import GELU, LeakyReLU, Linear, ReLU
from tagi_cy.studies import (
    Inputs,
    ReliabilityWarning,
    exceedance,
    gradient,
    infer_inputs,
    minimize,
    propagate,
    sobol,
    suggest,
)
from tagi_cy.surrogate import Surrogate, Validation

__all__ = [
    "GELU",
    "Inputs",
    "LeakyReLU",
    "Linear",
    "Moments",
    "Network",
    "Prediction",
    "ReLU",
    "ReliabilityWarning",
    "Surrogate",
    "Validation",
    "__version__",
    "exceedance",
    "gradient",
    "infer_inputs",
    "load",
    "minimize",
    "propagate",
    "show_config",
    "sobol",
    "suggest",
]
