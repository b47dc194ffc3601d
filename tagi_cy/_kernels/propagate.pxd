from tagi_cy._kernels.arrays cimport Stack, Table
from tagi_cy._kernels.plan cimport Plan
from tagi_cy._kernels.state cimport Pass
from tagi_cy._kernels.table cimport Rule
from tagi_cy._kernels.workspace cimport Needs

cdef struct Job:
    void* plan
    Pass* lanes
    Py_ssize_t n, block, room
    Table mean_in, var_in, mean, var
    Stack cov_in, cov, gain
    bint failed

cdef struct Shape:
    Py_ssize_t block
    Needs needs
    double work  # of one point


cdef void propagate_task(void* job_, Py_ssize_t index, int thread) noexcept nogil
cdef Shape shape_for(
    Plan plan, Rule rule, Py_ssize_t n, bint full, bint whole_input, int n_threads
) noexcept
