from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass, Slot

cdef enum:
    BAND = 32  # rows of a covariance that pass an operation together


cdef void make_whole(Pass* p, const Slot* slot) noexcept nogil
cdef void walk(Plan plan, Pass* p, int last) noexcept nogil
