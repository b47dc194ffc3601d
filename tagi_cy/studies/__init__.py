"""The questions that an engineer asks of any model."""

from tagi_cy._model import ReliabilityWarning
from tagi_cy.studies._exceedance import exceedance
from tagi_cy.studies._gradient import gradient
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._inverse import infer_inputs
from tagi_cy.studies._minimize import minimize
from tagi_cy.studies._propagate import propagate
from tagi_cy.studies._sobol import sobol
from tagi_cy.studies._suggest import suggest

__all__ = [
    "Inputs",
    "ReliabilityWarning",
    "exceedance",
    "gradient",
    "infer_inputs",
    "minimize",
    "propagate",
    "sobol",
    "suggest",
]
