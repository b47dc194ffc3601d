from tagi_cy._kernels.state cimport Affine, Pass, Slot
from tagi_cy._kernels.table cimport Function

cdef void through_dense(Pass* p, Affine layer, Slot* source, Slot* target) noexcept nogil
cdef void through_activation(Pass* p, Function f, Slot* source, Slot* target) noexcept nogil
