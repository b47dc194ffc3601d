from tagi_cy._kernels.arrays cimport Stack
from tagi_cy._kernels.plan cimport Plan
from tagi_cy._kernels.state cimport Pass

# Carries the innovations of `points` rows, and of the copies that follow them, to the inputs.
ctypedef void (*Sweep)(Plan plan, Pass* p, Py_ssize_t points) noexcept nogil

cdef Py_ssize_t sweep_rows(Plan plan, Py_ssize_t points) noexcept
cdef bint chain_gains(
    Plan plan, Pass* p, Py_ssize_t room, Stack gain, Py_ssize_t first, Sweep sweep
) noexcept nogil
