from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass
from tagi_cy._kernels.core.workspace cimport Needs, Workspace
from tagi_cy._kernels.inference.cubature cimport Cubature


cdef Py_ssize_t twin_bytes(Plan plan, Needs needs) except -1
cdef int attach_twin(Workspace workspace, Plan single, Needs needs) except -1
cdef void forward_twin(Plan single, Pass* twin, Pass* p, int head) noexcept nogil
cdef bint rounding_is_harmless(const Cubature* c) noexcept nogil
cdef void wipe(Pass* p, int last, Py_ssize_t rows) noexcept nogil
