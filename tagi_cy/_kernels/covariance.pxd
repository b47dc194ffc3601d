from tagi_cy._kernels.state cimport Affine, Pass, Slot
from tagi_cy._kernels.table cimport Function

cdef void through_dense(
    Pass* p, Affine layer, Slot* source, Slot* target, bint marginal
) noexcept nogil
cdef void through_activation(
    Pass* p, Function f, Slot* source, Slot* target, bint marginal
) noexcept nogil


cdef inline double* row_in(const Pass* p, const Slot* slot, char* array) noexcept nogil:
    return <double*>(array + p.covariance.row * slot.row_step)
