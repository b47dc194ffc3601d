"""max(z, 0) + w min(z, 0), with a Gaussian slope w for each channel. Its moments follow from a
ReLU's, and it keeps E[min(z, 0)], the slope's input, in the target's `extra`."""

cimport cython
from libc.string cimport memcpy

from tagi_cy._kernels.core.operation cimport (
    Gated, Job, Panel, padded_row, run_rows, sum_channels, task_rows,
)
from tagi_cy._kernels.core.state cimport Pass, Slot, advance, row_of
from tagi_cy._kernels.ops.covariance cimport through_activation
from tagi_cy._kernels.simd.table cimport (
    COV_BY_COV, COV_BY_SLOPE, GAIN, GAIN_BY_COV, MAX_TERMS, RECTIFIER, VAR_BY_BOTH, VAR_BY_COVS,
    VAR_BY_SLOPES, VAR_BY_VAR, Function, Leaky, Matrix, address, matrix,
)

cdef Function RELU = Function(RECTIFIER, 0, 0, 0, NULL)


cdef void forward_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Slot* target = job.target
    cdef Py_ssize_t first = index * task_rows(target), at = first * target.row_step, row
    cdef Py_ssize_t rows = min(task_rows(target), p.rows - first)
    p.kernels.activate(
        RELU, p.rule, rows * target.row_step // p.kernels.itemsize, job.source.mean + at,
        advance(job.source.var, at), target.mean + at, advance(target.var, at), target.gain + at,
    )
    for row in range(first, first + rows):
        (<ParametricRectifier>job.operation).leak(p, row)


@cython.final
cdef class ParametricRectifier(Gated):
    cdef Py_ssize_t channels, offset, itemsize

    def __init__(self, int source, Py_ssize_t channels):
        self.source, self.channels, self.notes = source, channels, 8 * channels
        self.activates = self.has_parameters = self.keeps_extra = True
        self.is_plain, self.series_terms = False, MAX_TERMS

    def layout(self):
        return {"slope": (self.offset, (self.itemsize,))}

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.width, self.itemsize, self.offset = width, itemsize, offset
        self.work, self.full_work = 50.0 * itemsize * width, 100.0 * width * width
        return offset + padded_row(self.channels, itemsize)

    cdef list panels(self):
        size = padded_row(self.channels, self.itemsize)
        return [(0, self.channels, self.offset, size, self.offset)]

    cdef void leak(self, Pass* p, Py_ssize_t row) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef Py_ssize_t at = row * target.row_step
        cdef Leaky units = Leaky(
            source.mean + at, advance(source.var, at), target.mean + at, advance(target.var, at),
            target.gain + at, target.extra + at,
        )
        p.kernels.leak(self.width // self.channels, self.channels, &units, p.mean + self.offset,
                       p.var + self.offset)

    cdef void forward(self, Pass* p) noexcept nogil:
        run_rows(self, p, forward_task)

    cdef void correlate(self, Pass* p, char* outputs, int power, char* vector) noexcept nogil:
        cdef Slot* target = &p.slots[self.target]
        sum_channels(p, target, self.channels, outputs, target.extra, power,
                     matrix(vector + self.offset, 0, self.itemsize))

    cdef void accumulate(self, Pass* p, const Panel* _panel, int _thread) noexcept nogil:
        cdef Slot* target = &p.slots[self.target]
        self.correlate(p, target.innovation, 1, p.gradient)
        if target.precision != NULL:
            self.correlate(p, target.precision, 2, p.curvature)

    cdef void differentiate(self, Pass* p, Py_ssize_t points) noexcept nogil:
        """From the ReLU's, for f = w z + (1 − w) max(z, 0). The slope's variance adds second
        moments of min(z, 0)."""
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef Py_ssize_t n = points * source.row_step // 8, i, j
        cdef double w, w_var, jump, above, kink, below, curve
        cdef double* d
        for i in range(points):
            d = row_of(target, target.moment_derivatives, i)
            p.kernels.moment_derivatives(
                RELU, source.row_step // 8, row_of(source, source.mean, i),
                row_of(source, source.var, i), d, n,
            )
            for j in range(self.width):
                w = (<double*>(p.mean + self.offset))[j % self.channels]
                w_var = (<double*>(p.var + self.offset))[j % self.channels]
                jump, above, kink = 1 - w, d[GAIN * n + j], d[GAIN_BY_COV * n + j]
                below, curve = 1 - above, d[VAR_BY_COVS * n + j] + kink * kink
                d[GAIN * n + j], d[GAIN_BY_COV * n + j] = w + jump * above, jump * kink
                d[VAR_BY_VAR * n + j] = above + (w * w + w_var) * below
                d[COV_BY_SLOPE * n + j] = (
                    jump * (jump * d[COV_BY_SLOPE * n + j]
                            + w * row_of(source, source.var, i)[j] * kink)
                    + w_var * row_of(target, target.extra, i)[j]
                )
                d[COV_BY_COV * n + j] = (
                    d[VAR_BY_VAR * n + j] - jump * kink * row_of(target, target.mean, i)[j]
                )
                d[VAR_BY_SLOPES * n + j] = (jump * jump * above + w_var) * below
                d[VAR_BY_BOTH * n + j] = kink * (jump * (w + jump * below) - w_var)
                d[VAR_BY_COVS * n + j] = (1 - w * w - w_var) * curve - (jump * kink) ** 2

    cdef void propagate(self, Pass* p) noexcept nogil:
        """With c the source's covariance, R the ReLU's and P its gain, cov(z₁, max(z₂, 0)) = c P₂.
        Units of one channel also share their slope."""
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef Matrix cov = p.covariance.matrix, given = matrix(p.covariance.spare, cov.row_step, 8)
        cdef double* slope = <double*>(p.mean + self.offset)
        cdef double* above = <double*>target.gain
        cdef double* mean = <double*>source.mean
        cdef double* rectified = <double*>target.mean
        cdef double* out
        cdef double w, u, c, shared
        cdef Py_ssize_t n = self.channels, i, j
        for i in range(self.width):
            memcpy(address(given, i, 0), address(cov, i, 0), 8 * i)
        through_activation(p, RELU, source, target, False)
        for i in range(self.width):
            out, w = <double*>address(cov, i, 0), slope[i % n]
            for j in range(i):
                c, u = (<double*>address(given, i, 0))[j], slope[j % n]
                shared = 0 if j % n != i % n else (<double*>(p.var + self.offset))[i % n] * (
                    c * (1 - above[i] - above[j]) + out[j]
                    + (mean[i] - rectified[i]) * (mean[j] - rectified[j])
                )
                out[j] = shared + (1 - w) * (1 - u) * out[j] + c * (
                    w * u + w * (1 - u) * above[j] + u * (1 - w) * above[i]
                )
        self.leak(p, 0)
