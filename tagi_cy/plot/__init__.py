"""Pictures of models and studies. Each draws on `ax`, or on a new figure, and returns the axes."""

from tagi_cy.plot._models import calibration, curve, history, parity, prediction
from tagi_cy.plot._rules import correlation, error_by_depth, error_by_input_std, gains
from tagi_cy.plot._studies import corner, distribution, pareto, shapley, sobol, sobol_along

__all__ = [
    "calibration",
    "corner",
    "correlation",
    "curve",
    "distribution",
    "error_by_depth",
    "error_by_input_std",
    "gains",
    "history",
    "pareto",
    "parity",
    "prediction",
    "shapley",
    "sobol",
    "sobol_along",
]
