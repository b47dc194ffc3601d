from tagi_cy._kernels.core.parallel cimport Task
from tagi_cy._kernels.core.state cimport Pass, Slot
from tagi_cy._kernels.simd.table cimport Matrix

cdef struct Panel:
    # A contiguous run of one operation's parameters: one task of the update.
    void* operation
    Py_ssize_t first, count  # in stored rows of the weights
    Py_ssize_t offset, size  # in bytes of the flat vectors
    Py_ssize_t stripe        # the offset of the run that shares its stream of random draws
    bint needs_squares       # whether the inputs can be uncertain, so that W² is used

cdef enum:
    SPAN = 4096  # bytes of each array in one elementwise task

cdef struct Job:
    void* operation
    Pass* p
    Slot* source
    Slot* other
    Slot* target


cdef class Operation:
    cdef readonly int source
    cdef readonly int other  # a second source, or 0 with `joins` unset
    cdef readonly int target
    cdef public bint marginal  # whether only the target's variances are wanted, even in full mode
    cdef Py_ssize_t width  # of the target
    cdef double work       # of one row's forward pass
    cdef double full_work  # of one point's full covariance, without the pairs of `exact`
    cdef Py_ssize_t notes  # bytes of the target's `notes`
    cdef int series_terms  # the most that its pair covariances need
    cdef int fork          # the slot from which both sources descend, if their covariance counts
    cdef bint has_parameters, activates, keeps_gain, joins, is_random, mixes_rows, needs_tiles
    cdef bint keeps_extra
    cdef bint linearised   # whether it is taken as linear at the means, though it is not
    cdef bint is_plain     # whether its `propagate` needs no more than the one covariance

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept
    cdef list panels(self)
    cdef void forward(self, Pass* p) noexcept nogil
    cdef void backward(self, Pass* p) noexcept nogil
    cdef void tangent(self, Pass* p) noexcept nogil
    cdef void accumulate(self, Pass* p, const Panel* panel, int thread) noexcept nogil
    cdef void nudge(
        self, Pass* p, Py_ssize_t point, Py_ssize_t row, Py_ssize_t unit, double change
    ) noexcept nogil
    cdef void differentiate(self, Pass* p, Py_ssize_t points) noexcept nogil
    cdef void propagate(self, Pass* p) noexcept nogil
    cdef void add_shared(self, Pass* p, Matrix moments, Matrix cov) noexcept nogil


cdef class Gated(Operation):
    pass


cdef Py_ssize_t padded_row(Py_ssize_t width, Py_ssize_t itemsize) noexcept nogil
cdef void fill_squares(Pass* p, int slot) noexcept nogil
cdef void run_spans(Operation operation, Pass* p, Task task, double work_per_byte) noexcept nogil
cdef void run_tasks(Operation operation, Pass* p, Task task, Py_ssize_t n) noexcept nogil
cdef void run_rows(Operation operation, Pass* p, Task task) noexcept nogil
cdef void pass_on(const Pass* p, Py_ssize_t n, char* x, char* out, bint add) noexcept nogil
cdef void repeat_gains(
    const Slot* slot, Py_ssize_t first, Py_ssize_t rows, Py_ssize_t to
) noexcept nogil
cdef void sum_channels(
    const Pass* p, const Slot* slot, Py_ssize_t channels, char* values, char* factors, int power,
    Matrix out,
) noexcept nogil
cdef Matrix ones(const Pass* p) noexcept nogil


cdef inline Py_ssize_t span_length(const Job* job, Py_ssize_t at) noexcept nogil:
    cdef Py_ssize_t size = min(<Py_ssize_t>SPAN, job.p.rows * job.source.row_step - at)
    return size >> (2 if job.p.kernels.itemsize == 4 else 3)


cdef inline Py_ssize_t task_rows(const Slot* slot) noexcept nogil:
    """Of a task that goes row by row."""
    return (SPAN + slot.row_step - 1) // slot.row_step
