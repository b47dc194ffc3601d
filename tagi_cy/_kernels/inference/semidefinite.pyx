"""Checks a stack of covariance matrices, at a small part of the cost of propagating them."""

cimport numpy as cnp
from libc.math cimport fabs, isfinite, sqrt
from scipy.linalg.cython_lapack cimport dpotrf

import numpy as np

from tagi_cy._kernels.core.arrays cimport Stack, Table, of_point, read, stack_of
from tagi_cy._kernels.core.parallel cimport KernelCall, Team, run

cnp.import_array()

PROBLEMS = (
    "has a NaN or an infinity",
    "has a negative variance",
    "is not symmetric",
    "is not positive semi-definite",
)

cdef struct Defect:
    Py_ssize_t point, problem, row, column  # the problem is counted from 1

cdef struct Job:
    Stack stack
    Py_ssize_t n
    double tolerance
    char* scratch  # for each thread, the first `Defect` that it has found, and n + 1 rows
    Py_ssize_t scratch_step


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


cdef Defect find_defect(const Job* job, Py_ssize_t point, double* lower) noexcept nogil:
    cdef Table cov = of_point(job.stack, point)
    cdef Py_ssize_t n = job.n, i, j
    cdef double* inverse_std = lower + n * n
    cdef double below, above
    for i in range(n):
        below = read(cov, i, i)
        if not (isfinite(below) and below >= 0):
            return Defect(point, 2 if isfinite(below) else 1, i, i)
        inverse_std[i] = 1 / sqrt(max(below, 1e-300))
        lower[i * n + i] = 1 + job.tolerance
        for j in range(i):
            below, above = read(cov, i, j), read(cov, j, i)
            if not isfinite(below):
                return Defect(point, 1, i, j)
            if not isfinite(above):
                return Defect(point, 1, j, i)
            if fabs(below - above) * inverse_std[i] * inverse_std[j] > job.tolerance:
                return Defect(point, 3, i, j)
            lower[i * n + j] = below * inverse_std[i] * inverse_std[j]
    i = failed_pivot(lower, <int>n)
    return Defect(point, 4 if i else 0, i - 1, i - 1)


cdef void check_task(void* job_, Py_ssize_t point, int thread) noexcept nogil:
    """A thread's points come in order."""
    cdef Job* job = <Job*>job_
    cdef Defect* found = <Defect*>(job.scratch + thread * job.scratch_step)
    if not found.problem:
        found[0] = find_defect(job, point, <double*>(found + 1))


def first_defect(cnp.ndarray stack, double tolerance, int n_threads):
    """None, or (matrix, problem, row, column). The tolerance is on the correlations."""
    cdef Py_ssize_t count = len(stack), n = stack.shape[1], thread
    cdef cnp.ndarray scratch = np.zeros((min(n_threads, count), (n + 1) * n + 20))
    cdef Job job = Job(stack_of(stack), n, tolerance, scratch.data, 8 * scratch.shape[1])
    cdef KernelCall call = KernelCall()
    cdef Team team = call.begin(n_threads, None)
    with nogil:
        run(&team, check_task, &job, count, (n + 200.0) * count * n * n)
    call.end()
    cdef Defect* found
    defects = []
    for thread in range(len(scratch)):
        found = <Defect*>(job.scratch + thread * job.scratch_step)
        if found.problem:
            defects.append((found.point, PROBLEMS[found.problem - 1], found.row, found.column))
    return min(defects) if defects else None
