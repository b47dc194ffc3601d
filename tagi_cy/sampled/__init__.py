"""Networks whose uncertainty is the spread of their outputs over a random index."""

from tagi_cy.sampled.comparators import BayesByBackprop, Ensemble, Hypermodel, MCDropout
from tagi_cy.sampled.variational import VariationalNetwork

__all__ = ["BayesByBackprop", "Ensemble", "Hypermodel", "MCDropout", "VariationalNetwork"]
