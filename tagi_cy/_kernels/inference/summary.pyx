"""The mean and variance of samples, in one pass over them."""

cimport numpy as cnp

import numpy as np

from tagi_cy._kernels.core.parallel cimport KernelCall, Team, run
from tagi_cy._kernels.simd.table cimport count_blocks

cnp.import_array()

cdef enum:
    STRIP = 256

cdef struct Job:
    Py_ssize_t count, n
    double* values  # (count, n)
    double* mean
    double* var


cdef void strip_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Py_ssize_t first = index * STRIP, n = min(<Py_ssize_t>STRIP, job.n - first), k, j
    cdef double sums[STRIP]
    cdef double squares[STRIP]
    cdef double* origin = job.values + first  # sums about the first sample do not cancel
    cdef double* other
    cdef double a, b
    for j in range(n):
        sums[j] = squares[j] = 0
    for k in range(1, job.count, 2):
        other = origin + (k + 1) * job.n if k + 1 < job.count else origin
        for j in range(n):
            a, b = origin[k * job.n + j] - origin[j], other[j] - origin[j]
            sums[j] += a + b
            squares[j] += a * a + b * b
    for j in range(n):
        a = sums[j] / job.count
        job.mean[first + j], job.var[first + j] = origin[j] + a, squares[j] / job.count - a * a


def summarise(cnp.ndarray values, int n_threads):
    """Of contiguous float64 samples (count, ...)."""
    cdef cnp.ndarray mean = np.empty_like(values[0]), var = np.empty_like(mean)
    cdef Job job = Job(
        len(values), mean.size, <double*>values.data, <double*>mean.data, <double*>var.data
    )
    cdef KernelCall call = KernelCall()
    cdef Team team = call.begin(n_threads, None)
    with nogil:
        run(&team, strip_task, &job, count_blocks(job.n, STRIP), 20.0 * job.count * job.n)
    call.end()
    return mean, var
