"""Checks of arguments, type names and other small parts that know nothing of models."""
