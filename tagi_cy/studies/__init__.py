"""The questions that an engineer asks of any model."""

from tagi_cy.studies._categorical import Categorical
from tagi_cy.studies._empirical import Empirical
from tagi_cy.studies._exceedance import Exceedance, exceedance
from tagi_cy.studies._gradient import Gradient, gradient
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._inverse import infer_inputs
from tagi_cy.studies._minimize import Minimum, minimize
from tagi_cy.studies._pareto import Front, pareto
from tagi_cy.studies._posterior import Inference
from tagi_cy.studies._propagate import Propagation, propagate
from tagi_cy.studies._shapley import Effects, shapley
from tagi_cy.studies._sobol import Indices, sobol
from tagi_cy.studies._suggest import suggest

__all__ = [
    "Categorical",
    "Effects",
    "Empirical",
    "Exceedance",
    "Front",
    "Gradient",
    "Indices",
    "Inference",
    "Inputs",
    "Minimum",
    "Propagation",
    "exceedance",
    "gradient",
    "infer_inputs",
    "minimize",
    "pareto",
    "propagate",
    "shapley",
    "sobol",
    "suggest",
]
