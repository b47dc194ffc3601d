cimport numpy as cnp

from tagi_cy._kernels.core.arrays cimport Table
from tagi_cy._kernels.core.state cimport Pass

cdef struct Level:
    # The Gaussian belief about one output's noise variance. A mean of zero: nothing seen yet.
    double mean, var

cdef struct Observations:
    Table y
    Table known_std  # no data where the noise is learned
    Level* levels
    int output, noise_output


cdef void add_first_errors(
    const Observations* data, Pass* p, const cnp.int64_t* order, double* totals
) noexcept nogil
cdef void start_level(Level* level, double error) noexcept nogil
cdef void observe_outputs(
    const Observations* data, Pass* p, const cnp.int64_t* order, double* evidence
) noexcept nogil
cdef void learn_level(
    Level* level, double square, double square_var, Py_ssize_t rows
) noexcept nogil
cdef double relative_noise(double mean, double var) noexcept nogil
