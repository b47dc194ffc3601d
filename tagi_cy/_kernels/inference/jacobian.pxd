from tagi_cy._kernels.core.arrays cimport Stack
from tagi_cy._kernels.core.plan cimport Plan, StepBack
from tagi_cy._kernels.core.state cimport Pass

cdef Py_ssize_t sweep_rows(Plan plan, Py_ssize_t points) noexcept
cdef void copy_gains(Plan plan, Pass* p, Py_ssize_t replicas) noexcept nogil
cdef void sweep(
    Plan plan, Pass* p, Py_ssize_t points, Py_ssize_t unit, bint backwards, StepBack step
) noexcept nogil
cdef bint chain_gains(
    Plan plan, Pass* p, Py_ssize_t room, Stack gain, Py_ssize_t first, StepBack step
) noexcept nogil
