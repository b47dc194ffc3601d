from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass

cdef enum:
    BAND = 32  # rows of a covariance that pass an operation together


cdef void walk(Plan plan, Pass* p) noexcept nogil
