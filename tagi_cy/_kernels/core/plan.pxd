cimport numpy as cnp

from tagi_cy._kernels.core.operation cimport Operation, Panel
from tagi_cy._kernels.core.parallel cimport Team
from tagi_cy._kernels.core.state cimport Pass
from tagi_cy._kernels.simd.table cimport Kernels

# In place of an operation's own `backward`, for rows that are replicas of the first `points`.
ctypedef void (*StepBack)(Operation operation, Pass* p, Py_ssize_t points) noexcept nogil


cdef class Plan:
    cdef const Kernels* kernels
    cdef readonly tuple operations
    cdef void** steps  # the operations, reachable without the GIL
    cdef int n_steps
    cdef int n_weighted  # of those, the ones that have parameters
    cdef readonly int output
    cdef readonly int noise_output
    cdef readonly tuple widths
    cdef tuple learned  # for each slot, whether it depends on parameters
    cdef set revisited  # the slots whose covariance is needed again after it has moved on
    cdef int first_random  # the first operation that draws, or the number of them
    cdef bint is_plain, mixes_rows, needs_tiles
    cdef Py_ssize_t n_inputs, n_outputs
    cdef Py_ssize_t row_bytes  # of one row in every slot
    cdef Panel* panels
    cdef Py_ssize_t n_panels
    cdef readonly Py_ssize_t size
    cdef readonly cnp.ndarray copies
    cdef readonly cnp.ndarray mean
    cdef readonly cnp.ndarray var
    cdef readonly double work
    cdef readonly double full_work
    cdef object spare, require_memory

    cdef void square_weights(self, const Team* team, Pass* p, bint uncertain_inputs) noexcept nogil
    cdef void forward(self, Pass* p, int last, int first=*) noexcept nogil
    cdef void backward(self, Pass* p, int last, StepBack step=*, Py_ssize_t points=*) noexcept nogil
    cdef void tangent(self, Pass* p, int last, int first=*) noexcept nogil


cpdef cnp.ndarray aligned_zeros(Py_ssize_t size)
