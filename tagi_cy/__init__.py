"""Bayesian neural networks that carry uncertainty analytically from inputs to outputs."""

import importlib
from typing import Any

from tagi_cy._classifier import Classifier
from tagi_cy._comparison import RuleComparison, compare_rules
from tagi_cy._core.model import Model, ReliabilityWarning
from tagi_cy._network import Network
from tagi_cy._results import Moments, Prediction
from tagi_cy._runtime.config import show_config
from tagi_cy._storage import load
from tagi_cy._version import __version__
from tagi_cy.campaign import Campaign, Command, run
from tagi_cy.export import export_c
from tagi_cy.interop import from_onnx, from_pytagi, from_sklearn, from_torch
from tagi_cy.layers import (
    GELU,
    AvgPool2d,
    BatchNorm,
    Conv2d,
    Flatten,
    Layer,
    LeakyReLU,
    Linear,
    MaxPool2d,
    ReLU,
    Residual,
    Sigmoid,
    SiLU,
    Sine,
    Softplus,
    Tanh,
    VariationalConv2d,
    VariationalLinear,
)
from tagi_cy.sampled import BayesByBackprop, Ensemble, Hypermodel, MCDropout, VariationalNetwork
from tagi_cy.studies import (
    Categorical,
    Effects,
    Empirical,
    Exceedance,
    Front,
    Gradient,
    Indices,
    Inference,
    Inputs,
    Minimum,
    Propagation,
    exceedance,
    gradient,
    infer_inputs,
    minimize,
    pareto,
    propagate,
    shapley,
    sobol,
    suggest,
)
from tagi_cy.surrogate import Surrogate, Validation

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm",
    "BayesByBackprop",
    "Campaign",
    "Categorical",
    "Classifier",
    "Command",
    "Conv2d",
    "Effects",
    "Empirical",
    "Ensemble",
    "Exceedance",
    "Flatten",
    "Front",
    "Gradient",
    "Hypermodel",
    "Indices",
    "Inference",
    "Inputs",
    "Layer",
    "LeakyReLU",
    "Linear",
    "MCDropout",
    "MaxPool2d",
    "Minimum",
    "Model",
    "Moments",
    "Network",
    "Prediction",
    "Propagation",
    "ReLU",
    "ReliabilityWarning",
    "Residual",
    "RuleComparison",
    "SiLU",
    "Sigmoid",
    "Sine",
    "Softplus",
    "Surrogate",
    "Tanh",
    "Validation",
    "VariationalConv2d",
    "VariationalLinear",
    "VariationalNetwork",
    "__version__",
    "compare_rules",
    "exceedance",
    "export_c",
    "from_onnx",
    "from_pytagi",
    "from_sklearn",
    "from_torch",
    "gradient",
    "infer_inputs",
    "load",
    "minimize",
    "pareto",
    "propagate",
    "run",
    "shapley",
    "show_config",
    "sobol",
    "suggest",
]


def __getattr__(name: str) -> Any:
    """These modules load on first use."""
    if name in ("architectures", "embed", "plot", "sklearn", "testbed"):
        return importlib.import_module(f"tagi_cy.{name}")
    raise AttributeError(f"module 'tagi_cy' has no attribute {name!r}")
