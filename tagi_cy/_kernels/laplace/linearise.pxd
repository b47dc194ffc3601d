cimport numpy as cnp

from tagi_cy._kernels.core.parallel cimport KernelCall
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.workspace cimport Workspace

cdef struct Derivatives:
    # Where to write them; NULL for those that are not wanted.
    double* parameters           # (n, P), each entry times its two scales
    const double* row_scale      # (n,), or NULL for ones
    const double* column_scale   # (P,)
    double* inputs               # (n, X)


cdef class Linearisation:
    cdef Plan plan
    cdef Workspace workspace
    cdef KernelCall call
    cdef cnp.ndarray places, vector, scratch
    cdef Py_ssize_t n_parameters
    cdef bint warps
    cdef public double floor, ceiling  # where the inputs' and the output's warps turn straight

    cdef int begin(self) except -1
    cdef int end(self) except -1
    cdef void evaluate(
        self, const double* theta, const double* x, Py_ssize_t n, double* out, Derivatives wanted
    ) noexcept nogil
    cdef void evaluate_block(self, const double* x, double* out, Derivatives wanted) noexcept nogil


cdef inline double* data(cnp.ndarray array) noexcept:
    return NULL if array is None else <double*>cnp.PyArray_DATA(array)
