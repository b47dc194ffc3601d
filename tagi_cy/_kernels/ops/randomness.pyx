"""Operations that draw random numbers. Each keeps its draws in the target's `gain`."""

cimport cython
from libc.stdint cimport uint64_t

from tagi_cy._kernels.core.operation cimport (
    SPAN, Gated, Job, Operation, pass_on, run_rows, run_spans, span_length, task_rows,
)
from tagi_cy._kernels.core.state cimport WHOLE, Pass, Slot, advance
from tagi_cy._kernels.ops.covariance cimport row_in
from tagi_cy._kernels.simd.table cimport Draw, address, subkey


cdef inline Py_ssize_t draw_rows(
    Job* job, Py_ssize_t index, Draw draw, uint64_t key, double size, Py_ssize_t* at
) noexcept nogil:
    """Fill a task's rows of the gain. Returns how many numbers they have, and their byte `at`."""
    cdef Pass* p = job.p
    cdef Py_ssize_t first = index * task_rows(job.target), step = job.target.row_step, row
    cdef Py_ssize_t end = min(first + task_rows(job.target), p.rows)
    cdef Py_ssize_t length = step // p.kernels.itemsize
    key = subkey(key, (<Operation>job.operation).target)
    if not p.draws.kept:
        for row in range(first, end):
            draw(0, length, subkey(key, p.draws.first + row % p.draws.period), size,
                 job.target.gain + row * step)
    at[0] = first * step
    return (end - first) * length


cdef void draw_units(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    """The draw of a variational layer's equation 6, or with a constant std its equation 13."""
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Py_ssize_t at, n
    if (<Sample>job.operation).joins:
        n = draw_rows(job, index, p.kernels.normals, p.draws.key, 1, &at)
        p.kernels.add_product(
            n, job.source.mean + at, job.target.gain + at, job.other.mean + at, job.target.mean + at
        )
    else:
        n = draw_rows(
            job, index, p.kernels.normals, p.draws.noise_key, (<Sample>job.operation).std, &at
        )
        p.kernels.add_product(
            n, job.source.mean + at, job.target.gain + at, NULL, job.target.mean + at
        )


cdef void sample_backward_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Py_ssize_t at = index * SPAN, n = span_length(job, at)
    cdef char* innovation = job.target.innovation + at
    pass_on(job.p, n, innovation, advance(job.source.innovation, at), job.source.reached)
    if (<Sample>job.operation).joins:
        job.p.kernels.scale(n, job.target.gain + at, 1, innovation, job.other.innovation + at,
                            job.other.reached)


cdef void sample_tangent_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Py_ssize_t at = index * SPAN
    pass_on(job.p, span_length(job, at), job.source.innovation + at, job.target.innovation + at,
            False)


@cython.final
cdef class Sample(Operation):
    """source + other · ε, or source + std · ε, for standard normal ε.

    In a pass with variances nothing is drawn: ε is uncorrelated with all else, so it adds
    E[other²] to each variance and nothing to any covariance or gain.
    """

    cdef double std

    def __init__(self, int source, other, double std=0):
        self.source, self.std = source, std
        if other is not None:
            self.other, self.joins = other, True
        self.keeps_gain = self.is_random = self.is_plain = True

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.work = 100.0 * width
        return Operation.place(self, width, itemsize, offset)

    cdef void add_variances(self, Pass* p, Py_ssize_t row) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* other = &p.slots[self.other]
        cdef Slot* target = &p.slots[self.target]
        cdef Py_ssize_t j, at = row * source.row_step // 8
        cdef double added = self.std * self.std
        for j in range(at, at + self.width):
            if self.joins:
                added = (<double*>other.mean)[j] ** 2 + (<double*>other.var)[j]
            (<double*>target.mean)[j] = (<double*>source.mean)[j]
            (<double*>target.var)[j] = (<double*>source.var)[j] + added

    cdef void forward(self, Pass* p) noexcept nogil:
        cdef Py_ssize_t row
        if p.slots[self.target].var == NULL:
            run_rows(self, p, draw_units)
        else:
            for row in range(p.rows):
                self.add_variances(p, row)

    cdef void backward(self, Pass* p) noexcept nogil:
        run_spans(self, p, sample_backward_task, 10)

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_spans(self, p, sample_tangent_task, 5)

    cdef void propagate(self, Pass* p) noexcept nogil:
        cdef Slot* target = &p.slots[self.target]
        cdef Py_ssize_t j
        self.add_variances(p, p.covariance.row)
        for j in range(self.width if p.covariance.form == WHOLE else 0):
            (<double*>address(p.covariance.matrix, j, j))[0] = row_in(p, target, target.var)[j]


cdef void dropout_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Py_ssize_t at, n = draw_rows(
        job, index, p.kernels.masks, p.draws.key, (<Dropout>job.operation).rate, &at
    )
    p.kernels.scale(n, job.target.gain + at, 1, job.source.mean + at, job.target.mean + at, False)


@cython.final
cdef class Dropout(Gated):
    cdef double rate

    def __init__(self, int source, double rate):
        self.source, self.rate, self.is_random = source, rate, True

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.work = 50.0 * width
        return Operation.place(self, width, itemsize, offset)

    cdef void forward(self, Pass* p) noexcept nogil:
        run_rows(self, p, dropout_task)
