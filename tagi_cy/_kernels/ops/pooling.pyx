"""Average and max pooling. The maximum is that of the means, and passes its own unit on."""

cimport cython
from libc.string cimport memset

from tagi_cy._kernels.core.operation cimport Job, Operation, run_tasks
from tagi_cy._kernels.core.state cimport Pass, advance
from tagi_cy._kernels.simd.table cimport Window


cdef void carry(
    Job* job, Py_ssize_t row, char* image, char* out, int power, bint back
) noexcept nogil:
    cdef Window* w = &(<Pooling>job.operation).window
    cdef double weight = 1.0 / (w.size_y * w.size_x)
    if image == NULL:
        return
    image += row * job.source.row_step
    if back and not job.source.reached:
        memset(image, 0, job.source.row_step)
    job.p.kernels.pool(
        w, image, out + row * job.target.row_step,
        advance(job.target.gain, row * job.target.row_step),
        weight if power == 1 else weight * weight, back,
    )


cdef void forward_task(void* job_, Py_ssize_t row, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Py_ssize_t at = row * job.target.row_step
    if job.target.gain == NULL:
        carry(job, row, job.source.mean, job.target.mean, 1, False)
    else:
        job.p.kernels.choose_maxima(
            &(<Pooling>job.operation).window, job.source.mean + row * job.source.row_step,
            job.target.mean + at, job.target.gain + at,
        )
    carry(job, row, job.source.var, job.target.var, 2, False)


cdef void backward_task(void* job_, Py_ssize_t row, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    carry(job, row, job.source.innovation, job.target.innovation, 1, True)
    carry(job, row, job.source.precision, job.target.precision, 2, True)


cdef void tangent_task(void* job_, Py_ssize_t row, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    carry(job, row, job.source.innovation, job.target.innovation, 1, False)


@cython.final
cdef class Pooling(Operation):
    """A maximum keeps its choice in the target's `gain`."""

    cdef Window window

    def __init__(self, int source, Window window, bint maximum):
        self.source, self.window = source, window
        self.keeps_gain = self.linearised = maximum
        self.width = window.out_height * window.out_width * window.channels

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.work = 15.0 * itemsize * self.width * self.window.size_y * self.window.size_x
        self.full_work = self.work * (width + self.width)
        return offset

    cdef void forward(self, Pass* p) noexcept nogil:
        run_tasks(self, p, forward_task, p.rows)

    cdef void backward(self, Pass* p) noexcept nogil:
        run_tasks(self, p, backward_task, p.rows)

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_tasks(self, p, tangent_task, p.rows)
