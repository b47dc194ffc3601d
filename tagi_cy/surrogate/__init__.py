"""Surrogates of simulators: scaling, a posterior chosen by size, and calibration."""

from tagi_cy.surrogate.model import Surrogate
from tagi_cy.surrogate.validation import Validation

__all__ = ["Surrogate", "Validation"]
