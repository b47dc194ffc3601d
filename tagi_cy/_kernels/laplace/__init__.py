"""The posteriors of a surrogate's members: Gauss-Newton, and the Gaussian process."""
