"""Drives a simulator: a first design, and then the runs that a goal needs."""

from tagi_cy.campaign._command import Command
from tagi_cy.campaign._loop import Campaign, run

__all__ = ["Campaign", "Command", "run"]
