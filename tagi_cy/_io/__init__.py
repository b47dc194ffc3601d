"""Saved files, their migrations, and checkpoints."""
