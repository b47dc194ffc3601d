from tagi_cy._kernels.core.arrays cimport Table
from tagi_cy._kernels.core.state cimport Pass, Slot
from tagi_cy._kernels.ops.noise cimport Level

cdef struct Job:
    void* plan
    Pass* lanes
    Py_ssize_t n, block
    Table x, mean, var, noise
    Level* levels
    double* calibration  # the table of a LackOfFit, or NULL
    bint failed


cdef void calibrate(const double* table, const Pass* p, const Slot* slot) noexcept nogil
cdef void predict_task(void* job_, Py_ssize_t index, int thread) noexcept nogil
