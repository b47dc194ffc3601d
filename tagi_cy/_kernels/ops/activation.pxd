from tagi_cy._kernels.core.operation cimport Gated
from tagi_cy._kernels.simd.table cimport Function


cdef class Activation(Gated):
    cdef Function function
    cdef object steps
