from tagi_cy._kernels.state cimport Pass
from tagi_cy._kernels.table cimport Function

cdef struct Panel:
    # A contiguous run of one operation's parameters: one task of the update.
    void* operation
    Py_ssize_t first, count  # in stored rows of the weights
    Py_ssize_t offset, size  # in bytes of the flat vectors
    bint needs_squares       # whether the inputs can be uncertain, so that W² is used


cdef class Operation:
    cdef readonly int source
    cdef readonly int target
    cdef Py_ssize_t width  # of the target
    cdef double work       # of one row's forward pass
    cdef double full_work  # of one point's full covariance, without the pairs of `exact`
    cdef bint has_parameters

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept
    cdef list panels(self)
    cdef void forward(self, Pass* p) noexcept nogil
    cdef void backward(self, Pass* p) noexcept nogil
    cdef void tangent(self, Pass* p) noexcept nogil
    cdef void accumulate(self, Pass* p, const Panel* panel) noexcept nogil
    cdef void propagate(self, Pass* p) noexcept nogil


cdef class Activation(Operation):
    cdef Function function


cdef Py_ssize_t padded_row(Py_ssize_t width, Py_ssize_t itemsize) noexcept nogil
cdef void fill_squares(Pass* p, int slot) noexcept nogil
