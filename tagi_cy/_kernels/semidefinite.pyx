"""Checks a stack of covariance matrices, at a small part of the cost of propagating them."""

cimport numpy as cnp
from libc.math cimport fabs, isfinite, sqrt
from scipy.linalg.cython_lapack cimport dpotrf

import numpy as np

cnp.import_array()

PROBLEMS = (
    "has a NaN or an infinity",
    "has a negative variance",
    "is not symmetric",
    "is not positive semi-definite",
)


cdef int failed_pivot(double* a, int n) noexcept nogil:
    """Cholesky's factorisation of the lower triangle: 0, or the first bad pivot counted from 1."""
    cdef int info = 0, i, j, k
    cdef double inverse, factor
    if n > 24:
        dpotrf("U", &n, a, &n, &info)
        return info
    # LAPACK's call alone takes longer than eliminating a small matrix.
    for k in range(n):
        if not a[k * n + k] > 0:
            return k + 1
        inverse = 1 / a[k * n + k]
        for i in range(k + 1, n):
            factor = a[i * n + k] * inverse
            for j in range(k + 1, i + 1):
                a[i * n + j] -= factor * a[j * n + k]
    return 0


def first_defect(cnp.ndarray stack, double tolerance, int _n_threads):
    """None, or (matrix, problem, row, column). The tolerance is on the correlations."""
    cdef Py_ssize_t n = stack.shape[1], point, i, j
    cdef cnp.npy_intp* steps = cnp.PyArray_STRIDES(stack)
    cdef cnp.ndarray scratch = np.empty((n + 1, n))
    cdef double* lower = <double*>cnp.PyArray_DATA(scratch)
    cdef double* inverse_std = lower + n * n
    cdef double below, above
    cdef char* cov
    for point in range(stack.shape[0]):
        cov = cnp.PyArray_BYTES(stack) + point * steps[0]
        for i in range(n):
            below = (<double*>(cov + i * (steps[1] + steps[2])))[0]
            if not (isfinite(below) and below >= 0):
                return point, PROBLEMS[isfinite(below) != 0], i, i
            inverse_std[i] = 1 / sqrt(max(below, 1e-300))
            lower[i * n + i] = 1 + tolerance
            for j in range(i):
                below = (<double*>(cov + i * steps[1] + j * steps[2]))[0]
                above = (<double*>(cov + j * steps[1] + i * steps[2]))[0]
                if not (isfinite(below) and isfinite(above)):
                    return (point, PROBLEMS[0]) + ((j, i) if isfinite(below) else (i, j))
                if fabs(below - above) * inverse_std[i] * inverse_std[j] > tolerance:
                    return point, PROBLEMS[2], i, j
                lower[i * n + j] = below * inverse_std[i] * inverse_std[j]
        i = failed_pivot(lower, <int>n)
        if i:
            return point, PROBLEMS[3], i - 1, i - 1
    return None
