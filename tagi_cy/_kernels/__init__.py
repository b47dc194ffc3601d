"""Cython kernels: arrays in, arrays out, no policy."""
