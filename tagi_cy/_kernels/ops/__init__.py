"""The operations that layers compile to."""
