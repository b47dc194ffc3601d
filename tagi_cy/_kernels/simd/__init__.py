"""The vectorised loops: one source, compiled once per instruction set."""
