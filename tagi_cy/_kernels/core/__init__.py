"""The plan, its memory, matrix products and the parallel loop."""
