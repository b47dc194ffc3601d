"""The `tagi-cy` command."""

from tagi_cy.cli.arguments import main

__all__ = ["main"]
