"""The mean and variance of samples, a strip at a time so that they are read from memory once."""

cimport numpy as cnp

import numpy as np

from tagi_cy._kernels.table cimport count_blocks
from tagi_cy._kernels.team cimport Team, Watch, run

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
    cdef double mean[STRIP]
    cdef double squares[STRIP]
    cdef double* row
    for j in range(n):
        mean[j] = squares[j] = 0
    for k in range(job.count):
        row = job.values + k * job.n + first
        for j in range(n):
            mean[j] += row[j]
    for j in range(n):
        job.mean[first + j] = mean[j] = mean[j] / job.count
    for k in range(job.count):
        row = job.values + k * job.n + first
        for j in range(n):
            row[j] -= mean[j]
            squares[j] += row[j] * row[j]
    for j in range(n):
        job.var[first + j] = squares[j] / job.count


def centre(cnp.ndarray values, int n_threads):
    """Take their mean from contiguous float64 samples (count, ...); return it and their variance."""
    cdef cnp.ndarray mean = np.empty_like(values[0]), var = np.empty_like(mean)
    cdef Job job = Job(
        len(values), mean.size, <double*>values.data, <double*>mean.data, <double*>var.data
    )
    cdef Watch watch = Watch()
    cdef Team team = watch.begin(n_threads, None)
    with nogil:
        run(&team, strip_task, &job, count_blocks(job.n, STRIP), 40.0 * job.count * job.n)
    watch.end()
    return mean, var
