"""What a plan asks of each operation, and the loops that several share."""

from libc.string cimport memcpy

from tagi_cy._kernels.core.arrays cimport Table, read, write
from tagi_cy._kernels.core.parallel cimport run
from tagi_cy._kernels.core.state cimport advance
from tagi_cy._kernels.simd.table cimport ROW_BYTES, Kernels, count_blocks, matrix, round_up

cdef float ONE_FLOAT = 1
cdef double ONE_DOUBLE = 1


cdef Py_ssize_t padded_row(Py_ssize_t width, Py_ssize_t itemsize) noexcept nogil:
    """Bytes from row to row. Steps of a large power of two would share few cache sets."""
    cdef Py_ssize_t step = round_up(width * itemsize, ROW_BYTES)
    return step + ROW_BYTES if step % 1024 == 0 else step


cdef class Operation:
    """Reads the slot `source` and writes the slot `target`."""

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        """Take the source's width, put the parameters at `offset`, and return where they end."""
        self.width = width
        return offset

    def layout(self):
        """The byte offset and strides of each group of parameters in the flat vectors."""
        return {}

    cdef list panels(self):
        return []

    cdef void forward(self, Pass* p) noexcept nogil:
        """Carry means and variances to the target."""

    cdef void backward(self, Pass* p) noexcept nogil:
        """Equation 4: carry innovations, and precisions if the pass has them, to the source."""

    cdef void tangent(self, Pass* p) noexcept nogil:
        """Carry innovations forward by the same gains: the transpose of `backward`."""

    cdef void accumulate(self, Pass* p, const Panel* panel, int thread) noexcept nogil:
        """Sum the rows' statistics for equation 5."""

    cdef void nudge(
        self, Pass* p, Py_ssize_t point, Py_ssize_t row, Py_ssize_t unit, double change
    ) noexcept nogil:
        """For a dense layer: what `forward` would give a row that is the `point`, but for the mean
        of one unit."""

    cdef void differentiate(self, Pass* p, Py_ssize_t points) noexcept nogil:
        """For an activation: fill the target's `moment_derivatives`, for that many rows."""

    cdef void propagate(self, Pass* p) noexcept nogil:
        """Carry one row's mean to the target, and its full covariance too if the operation
        `is_plain` or `activates`. For the others, `branches` does that by their `tangent`."""
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef Slot* other = &p.slots[self.other]
        cdef char* source_var = source.var
        cdef char* target_var = target.var
        cdef char* other_var = other.var
        source.var = target.var = other.var = NULL
        self.forward(p)
        source.var, target.var, other.var = source_var, target_var, other_var

    cdef void add_shared(self, Pass* p, Matrix moments, Matrix cov) noexcept nogil:
        """Add what uncertain parameters give to cov's lower triangle, from E[a aᵀ]."""


cdef void sum_channels(
    const Pass* p, const Slot* slot, Py_ssize_t channels, char* values, char* factors, int power,
    Matrix out,
) noexcept nogil:
    """Each channel's sum over the rows and pixels of two of the slot's arrays: the values, times
    that power of any factors. It is added up in doubles, in the slot's notes."""
    cdef Table sums = Table(out, p.kernels.itemsize)
    cdef double* total = <double*>slot.notes
    cdef Py_ssize_t row, at, c
    for c in range(channels):
        total[c] = read(sums, 0, c) if p.continues else 0
    for row in range(p.rows):
        at = row * slot.row_step
        p.kernels.channel_sums(
            slot.width // channels, channels, values + at, advance(factors, at), power, total
        )
    for c in range(channels):
        write(sums, 0, c, total[c])


cdef Matrix ones(const Pass* p) noexcept nogil:
    return matrix(<char*>&ONE_FLOAT if p.kernels.itemsize == 4 else <char*>&ONE_DOUBLE, 0, 0)


cdef void pass_on(const Pass* p, Py_ssize_t n, char* x, char* out, bint add) noexcept nogil:
    """out = x, or out += x, where both arrays exist."""
    if x == NULL or out == NULL:
        return
    if add:
        p.kernels.add_product(n, out, x, NULL, out)
    else:
        memcpy(out, x, n * p.kernels.itemsize)


cdef void repeat_gains(
    const Slot* slot, Py_ssize_t first, Py_ssize_t rows, Py_ssize_t to
) noexcept nogil:
    """Copy what the forward pass kept of those rows, if anything, to the rows from `to` on."""
    cdef Py_ssize_t step = slot.row_step
    if slot.gain != NULL:
        memcpy(slot.gain + to * step, slot.gain + first * step, rows * step)
    if slot.extra != NULL:
        memcpy(slot.extra + to * step, slot.extra + first * step, rows * step)


cdef inline Job job_of(Operation operation, Pass* p) noexcept nogil:
    cdef Job job
    job.operation = <void*>operation
    job.p = p
    job.source = &p.slots[operation.source]
    job.other = &p.slots[operation.other]
    job.target = &p.slots[operation.target]
    return job


cdef void run_spans(Operation operation, Pass* p, Task task, double work_per_byte) noexcept nogil:
    cdef Job job = job_of(operation, p)
    cdef Py_ssize_t size = p.rows * job.source.row_step
    run(&p.team, task, &job, count_blocks(size, SPAN), work_per_byte * size)


cdef void run_tasks(Operation operation, Pass* p, Task task, Py_ssize_t n) noexcept nogil:
    cdef Job job = job_of(operation, p)
    run(&p.team, task, &job, n, operation.work * p.rows)


cdef void run_rows(Operation operation, Pass* p, Task task) noexcept nogil:
    run_tasks(operation, p, task, count_blocks(p.rows, task_rows(&p.slots[operation.target])))


cdef void squares_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Slot* slot = job.source
    cdef Py_ssize_t at = index * SPAN
    job.p.kernels.squares(span_length(job, at), slot.mean + at, advance(slot.var, at),
                          slot.square + at, advance(slot.second, at))


cdef void backward_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef const Kernels* kernels = job.p.kernels
    cdef Slot* source = job.source
    cdef Slot* target = job.target
    cdef Py_ssize_t at = index * SPAN, n = span_length(job, at)
    kernels.scale(n, target.gain + at, 1, target.innovation + at, source.innovation + at,
                  source.reached)
    if source.precision != NULL:
        kernels.scale(n, target.gain + at, 2, target.precision + at, source.precision + at,
                      source.reached)


cdef void tangent_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Py_ssize_t at = index * SPAN
    job.p.kernels.scale(span_length(job, at), job.target.gain + at, 1, job.source.innovation + at,
                        job.target.innovation + at, False)


cdef void fill_squares(Pass* p, int slot) noexcept nogil:
    cdef Job job
    cdef Py_ssize_t size = p.rows * p.slots[slot].row_step
    job.p = p
    job.source = &p.slots[slot]
    run(&p.team, squares_task, &job, count_blocks(size, SPAN), 6.0 * size)


cdef class Gated(Operation):
    """Each unit depends on one source unit, through the gain that the forward pass keeps."""

    def __cinit__(self):
        self.keeps_gain = self.is_plain = True

    cdef void backward(self, Pass* p) noexcept nogil:
        run_spans(self, p, backward_task, 10)

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_spans(self, p, tangent_task, 5)
