from tagi_cy._kernels.core.operation cimport Job, Operation
from tagi_cy._kernels.simd.table cimport Groups


cdef class Normalisation(Operation):
    cdef Groups groups

    cdef void couple(
        self, Job* job, Py_ssize_t index, int power, char* x, char* out, bint add
    ) noexcept nogil
