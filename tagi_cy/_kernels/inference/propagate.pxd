from tagi_cy._kernels.core.arrays cimport Stack, Table
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass
from tagi_cy._kernels.core.workspace cimport Needs
from tagi_cy._kernels.simd.table cimport Rule

cdef struct Job:
    void* plan
    Pass* lanes
    Py_ssize_t n, block, room
    Table mean_in, var_in, mean, var
    Stack cov_in, cov, gain, cross_cov  # the last two may be one, for independent inputs
    bint failed

cdef struct Shape:
    Py_ssize_t block
    Needs needs
    double work  # of one point


cdef void propagate_task(void* job_, Py_ssize_t index, int thread) noexcept nogil
cdef Shape shape_for(
    Plan plan, Rule rule, Py_ssize_t n, bint full, bint whole_input, int n_threads
) noexcept
