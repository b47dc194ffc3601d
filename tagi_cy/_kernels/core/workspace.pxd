from tagi_cy._kernels.core.parallel cimport Task, Team, ThreadTrial
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass
from tagi_cy._kernels.simd.table cimport Rule

# What a workspace has room for, beyond means and gains.
cdef enum:
    VARIANCES = 1
    UNCERTAIN_INPUTS = 2
    TRAINING = 4
    JACOBIAN = 8
    COVARIANCE = 16
    INPUT_COVARIANCE = 32
    KEEPS_MOMENT_DERIVATIVES = 64
    BOTH_MODES = 128  # diagonal passes beside the covariance

cdef struct Arena:
    char* base  # NULL while only measuring
    Py_ssize_t used

cdef struct Needs:
    Py_ssize_t rows, uses, n_lanes, n_threads
    Py_ssize_t n_vectors  # in the layout of the parameters
    Py_ssize_t block      # in training, the rows of each lane after the first
    Py_ssize_t covered    # the last slot that has a full covariance


cdef class Workspace:
    cdef object memory
    cdef object extra  # a driver's own scratch, which is kept with it
    cdef Workspace twin  # and its workspace for the plan in another precision
    cdef Needs needs
    cdef Pass* lanes
    cdef ThreadTrial trial

    cdef void begin(self, Team team, Rule rule) noexcept nogil


cdef char* take(Arena* arena, Py_ssize_t size, bint wanted=*) noexcept
cdef Py_ssize_t size_of(Plan plan, Needs needs) except -1
cdef Workspace borrow(Plan plan, Needs needs)
cdef void give_back(Plan plan, Workspace workspace) noexcept
cdef bint run_lanes(
    Plan plan, Workspace workspace, Rule rule, int n_threads, Task task, void* job, Py_ssize_t n,
    double work, bint* failed,
) except -1
cdef Py_ssize_t cached_rows(Plan plan, Py_ssize_t n) noexcept
cdef Py_ssize_t block_rows(Plan plan, Py_ssize_t n) noexcept
cdef Py_ssize_t training_block(Plan plan, Py_ssize_t rows) noexcept
cdef int lanes_for(Plan plan, int n_threads, Py_ssize_t n_blocks, double block_work) noexcept
