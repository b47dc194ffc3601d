cimport numpy as cnp

from tagi_cy._kernels.core.arrays cimport Table
from tagi_cy._kernels.core.parallel cimport ThreadTrial
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass

cdef struct Batch:
    Py_ssize_t first, rows  # this process's part, as positions in the epoch's order
    Py_ssize_t before       # the rows of lower ranks
    Py_ssize_t total        # of all ranks

cdef struct Driver:
    void* plan
    void* learner
    void* exchange   # what sums arrays over the ranks; NULL for a lone process
    Pass* p          # the rows in hand, followed by views of their blocks
    char* vectors    # the workspace's, in the layout of the parameters
    Py_ssize_t held, block, n_blocks
    bint completes   # whether the rows in hand are the last of their batch
    Table x, y
    Table known_std  # no data where the noise is learned
    Batch batch
    const cnp.int64_t* order  # of the epoch; NULL if the rows come as they are
    Py_ssize_t n_rows         # in it
    cnp.int64_t* chosen       # the row of x for each row in hand
    double* sums              # for each block, a flag that halts all ranks and the learner's sums
    Py_ssize_t sums_step      # in numbers
    double* scratch           # the learner's
    double* errors            # this epoch's sum of squared residuals, for each output
    double panel_work
    ThreadTrial* trial
    int n_threads
    bint failed


cdef class Learner:
    cdef Plan plan
    cdef int uses, n_passes
    cdef Py_ssize_t replicas  # of each row in a pass
    cdef Py_ssize_t n_vectors, n_summed  # the first n_summed are summed over ranks
    cdef Py_ssize_t n_sums

    cdef Py_ssize_t scratch_size(self, Py_ssize_t held) noexcept
    cdef void begin_call(self, Driver* driver) noexcept nogil
    cdef void begin_step(self, Driver* driver) noexcept nogil
    cdef void begin_pass(self, Driver* driver, int index) noexcept nogil
    cdef void observe(self, Driver* driver, Pass* p, Py_ssize_t first, double* sums) noexcept nogil
    cdef void inspect(self, Driver* driver, Py_ssize_t panel) noexcept nogil
    cdef bint apply(self, Driver* driver, const double* sums) noexcept nogil


cdef void choose_rows(Driver* driver, Py_ssize_t first, Py_ssize_t rows) noexcept nogil
cdef void add_over_ranks(Driver* driver, void* data, Py_ssize_t n, Py_ssize_t size) noexcept nogil
