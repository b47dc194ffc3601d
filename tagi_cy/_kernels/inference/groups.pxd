from tagi_cy._kernels.core.state cimport Pass
from tagi_cy._kernels.ops.normalise cimport Normalisation


cdef void back_through_groups(Normalisation operation, Pass* p, Py_ssize_t points) noexcept nogil
cdef void fan_through_groups(
    Normalisation operation, Pass* p, Py_ssize_t points, Py_ssize_t directions
) noexcept nogil
