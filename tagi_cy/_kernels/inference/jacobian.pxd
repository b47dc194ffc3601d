from tagi_cy._kernels.core.arrays cimport Stack, Table
from tagi_cy._kernels.core.plan cimport Plan, StepBack
from tagi_cy._kernels.core.state cimport Pass

cdef Py_ssize_t sweep_rows(Plan plan, Py_ssize_t points) noexcept
cdef void copy_gains(Plan plan, Pass* p, Py_ssize_t replicas) noexcept nogil
cdef bint store(Table result, Table into, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil
cdef void sweep(
    Plan plan, Pass* p, Py_ssize_t points, int start, Py_ssize_t unit, StepBack step
) noexcept nogil
cdef bint chain_gains(
    Plan plan, Pass* p, Py_ssize_t room, Stack gain, Py_ssize_t first, StepBack step
) noexcept nogil
