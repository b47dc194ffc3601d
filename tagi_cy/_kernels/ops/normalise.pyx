"""Layer normalisation, RMS normalisation and the softmax, each of runs of a row's units.

They are linearised at the means. Except under the linear rule, a normalisation divides by the root
of the expected mean square, which a wide layer's own is close to. The target's `gain` keeps the
result, and its `extra` each group's factor.
"""

cimport cython
from libc.string cimport memcpy

from tagi_cy._kernels.core.operation cimport run_rows, task_rows
from tagi_cy._kernels.core.state cimport Pass, Slot, advance
from tagi_cy._kernels.simd.table cimport LINEAR, address


cdef void forward_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Slot* target = job.target
    cdef char* var = NULL if job.p.rule == LINEAR else job.source.var
    cdef Py_ssize_t first = index * task_rows(target), row, at
    for row in range(first, min(first + task_rows(target), job.p.rows)):
        at = row * target.row_step
        job.p.kernels.normalise(&(<Normalisation>job.operation).groups, job.source.mean + at,
                                advance(var, at), target.gain + at, target.extra + at)
        memcpy(target.mean + at, target.gain + at, target.row_step)
    (<Normalisation>job.operation).couple(job, index, 2, job.source.var, target.var, False)


cdef void backward_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Slot* source = job.source
    (<Normalisation>job.operation).couple(
        job, index, 1, job.target.innovation, source.innovation, source.reached
    )
    (<Normalisation>job.operation).couple(
        job, index, 2, job.target.precision, source.precision, source.reached
    )


cdef void tangent_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    (<Normalisation>job.operation).couple(
        job, index, 1, job.source.innovation, job.target.innovation, False
    )


@cython.final
cdef class Normalisation(Operation):
    def __init__(self, int source, Py_ssize_t length, str kind, double epsilon=0):
        self.source = source
        self.groups = Groups(0, length, kind == "softmax", kind == "layer", epsilon)
        self.linearised = self.keeps_gain = self.keeps_extra = True

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.groups.count = width // self.groups.length
        self.work, self.full_work = 40.0 * itemsize * width, 200.0 * width * width
        return Operation.place(self, width, itemsize, offset)

    cdef void couple(
        self, Job* job, Py_ssize_t index, int power, char* x, char* out, bint add
    ) noexcept nogil:
        cdef Slot* target = job.target
        cdef Py_ssize_t first = index * task_rows(target), row, at
        if x == NULL or out == NULL:
            return
        for row in range(first, min(first + task_rows(target), job.p.rows)):
            at = row * target.row_step
            job.p.kernels.couple(
                &self.groups, target.gain + at, target.extra + at, power, x + at, out + at, add
            )

    cdef void forward(self, Pass* p) noexcept nogil:
        run_rows(self, p, forward_task)

    cdef void backward(self, Pass* p) noexcept nogil:
        run_rows(self, p, backward_task)

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_rows(self, p, tangent_task)

    cdef void propagate(self, Pass* p) noexcept nogil:
        """What a group's units have in common leaves with their mean. The target's variances are
        scratch for what that leaves, in the form that independent units would have it."""
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef double* var = <double*>target.var
        cdef Py_ssize_t n = self.groups.length, first, i, j
        cdef double shared
        for i in range(self.width):
            first, shared = i // n * n, 0
            for j in range(first, first + n * self.groups.centred):
                shared += (<double*>address(p.covariance.matrix, i, j))[0] * (i != j)
            var[i] = (<double*>source.var)[i] - shared / max(n - 1, 1)
        p.kernels.normalise(
            &self.groups, source.mean, NULL if p.rule == LINEAR else var, target.gain, target.extra
        )
        memcpy(target.mean, target.gain, target.row_step)
