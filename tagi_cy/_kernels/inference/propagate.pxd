from tagi_cy._kernels.core.arrays cimport Stack, Table
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass

cdef struct Job:
    void* plan
    Pass* lanes
    Py_ssize_t n, block, room
    Table mean_in, var_in, mean, var
    Stack cov_in, cov, gain, cross_cov  # the last two may be one, for independent inputs
    bint failed


cdef void carry_covariance(
    Plan plan, const Job* job, Pass* p, Py_ssize_t point, int last
) noexcept nogil
