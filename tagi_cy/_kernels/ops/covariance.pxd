from tagi_cy._kernels.core.state cimport Affine, Pass, Slot, row_of
from tagi_cy._kernels.simd.table cimport Function

cdef void through_dense(
    Pass* p, Affine layer, Slot* source, Slot* target, bint marginal
) noexcept nogil
cdef void through_activation(
    Pass* p, Function f, Slot* source, Slot* target, bint marginal
) noexcept nogil


cdef inline double* row_in(const Pass* p, const Slot* slot, char* array) noexcept nogil:
    return row_of(slot, array, p.covariance.row)
