"""Batch normalisation, as two operations on each channel: standardise it, then rescale it."""

cimport cython
from libc.math cimport isfinite, sqrt
from libc.string cimport memset

from tagi_cy._kernels.core.arrays cimport Table, read, write
from tagi_cy._kernels.core.operation cimport Operation, Panel, fill_squares, padded_row
from tagi_cy._kernels.core.state cimport Pass, Slot, advance
from tagi_cy._kernels.simd.table cimport Matrix, address, matrix

cdef double MOMENTUM = 0.1


cdef class ByChannel(Operation):
    """Has two vectors among the parameters, and its notes are four more."""

    cdef Py_ssize_t channels, pixels, offset, step, itemsize

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.width, self.pixels = width, width // self.channels
        self.offset, self.itemsize = offset, itemsize
        self.step = padded_row(self.channels, itemsize)
        self.notes = 4 * padded_row(self.channels, 8)
        self.work, self.full_work = 20.0 * itemsize * width, 100.0 * width * width
        return offset + 2 * self.step

    cdef inline char* note(self, Pass* p, int index) noexcept nogil:
        return p.slots[self.target].notes + index * (self.notes // 4)

    cdef inline Table pair(self, char* first, Py_ssize_t step) noexcept nogil:
        return Table(matrix(first, step, self.itemsize), self.itemsize)

    cdef double* sums(self, Pass* p, int note, char* a, char* b) noexcept nogil:
        """Each channel's Σ a b, or Σ a, in that note."""
        cdef double* total = <double*>self.note(p, note)
        cdef Py_ssize_t row, step = p.slots[self.target].row_step
        memset(total, 0, 8 * self.channels)
        for row in range(p.rows):
            p.kernels.channel_sums(
                self.pixels, self.channels, a + row * step, advance(b, row * step), 1, total
            )
        return total

    cdef void affine(
        self, Pass* p, char* x, char* slope, char* shift, char* out, bint add
    ) noexcept nogil:
        cdef Py_ssize_t row, step = p.slots[self.target].row_step
        for row in range(p.rows if x != NULL and out != NULL else 0):
            p.kernels.channel_affine(
                self.pixels, self.channels, x + row * step, slope, shift, out + row * step, add
            )


@cython.final
cdef class Standardise(ByChannel):
    """By the batch's moments while learning, and otherwise by their running averages. A batch's
    variance is that of its means plus their own variances. Note 0 keeps the inverse stds."""

    cdef double epsilon

    def __init__(self, int source, Py_ssize_t channels, double epsilon):
        self.source, self.channels, self.epsilon, self.mixes_rows = source, channels, epsilon, True

    def layout(self):
        return {
            "centre": (self.offset, (self.itemsize,)),
            "spread": (self.offset + self.step, (self.itemsize,)),
        }

    cdef inline bint by_batch(self, Pass* p) noexcept nogil:
        return p.learning and p.rows * self.pixels > 1

    cdef char* squared_slopes(self, Pass* p) noexcept nogil:
        p.kernels.squares(self.channels, self.note(p, 0), NULL, self.note(p, 1), NULL)
        return self.note(p, 1)

    cdef void forward(self, Pass* p) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef Table running = self.pair(p.statistics + self.offset, self.step)
        cdef Table notes = self.pair(self.note(p, 0), self.notes // 4)
        cdef double* firsts = NULL
        cdef double* seconds = NULL
        cdef double n = p.rows * self.pixels, centre, spread
        cdef Py_ssize_t c
        if self.by_batch(p):
            seconds = self.sums(p, 2, source.mean, source.mean)
            if source.var != NULL:
                firsts = self.sums(p, 3, source.var, NULL)
                for c in range(self.channels):
                    seconds[c] += firsts[c]
            firsts = self.sums(p, 3, source.mean, NULL)
        for c in range(self.channels):
            centre, spread = read(running, 0, c), read(running, 1, c)
            if firsts != NULL:
                centre = firsts[c] / n
                spread = max(seconds[c] / n - centre * centre, 0.0)
                if isfinite(<float>seconds[c]) and not p.team.cancellation.stop:
                    write(running, 0, c, (1 - MOMENTUM) * read(running, 0, c) + MOMENTUM * centre)
                    write(running, 1, c,
                          (1 - MOMENTUM) * read(running, 1, c) + MOMENTUM * spread * n / (n - 1))
            write(notes, 0, c, 1 / sqrt(spread + self.epsilon))
            write(notes, 1, c, -centre * read(notes, 0, c))
        self.affine(p, source.mean, self.note(p, 0), self.note(p, 1), target.mean, False)
        self.affine(p, source.var, self.squared_slopes(p), NULL, target.var, False)

    cdef void backward(self, Pass* p) noexcept nogil:
        """The batch's moments follow its units, which takes mean(δ) + z mean(δ z) out of δ."""
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef Table notes = self.pair(self.note(p, 0), self.notes // 4)
        cdef double n = p.rows * self.pixels
        cdef double* total
        cdef Py_ssize_t c, k
        self.affine(p, target.innovation, self.note(p, 0), NULL, source.innovation, source.reached)
        self.affine(p, target.precision, self.squared_slopes(p), NULL, source.precision,
                    source.reached)
        if self.by_batch(p):
            for k in range(1, 3):
                total = self.sums(p, 3, target.innovation, target.mean if k == 1 else <char*>NULL)
                for c in range(self.channels):
                    write(notes, k, c, -read(notes, 0, c) * total[c] / n)
            self.affine(p, target.mean, self.note(p, 1), self.note(p, 2), source.innovation, True)

    cdef void tangent(self, Pass* p) noexcept nogil:
        self.affine(p, p.slots[self.source].innovation, self.note(p, 0), NULL,
                    p.slots[self.target].innovation, False)


@cython.final
cdef class Rescale(ByChannel):
    """A dense layer of one input and one output for each channel."""

    cdef tuple strides  # of the parameters' axes, in channels

    def __init__(self, int source, Py_ssize_t channels, tuple strides=(1,)):
        self.source, self.channels, self.strides = source, channels, strides
        self.has_parameters = True

    def layout(self):
        strides = tuple([stride * self.itemsize for stride in self.strides])
        return {"weight": (self.offset, strides), "bias": (self.offset + self.step, strides)}

    cdef list panels(self):
        return [(0, self.channels, self.offset, 2 * self.step, self.offset)]

    cdef void forward(self, Pass* p) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef Py_ssize_t at = self.offset
        self.affine(p, source.mean, p.mean + at, p.mean + at + self.step, target.mean, False)
        if target.var != NULL:
            fill_squares(p, self.source)
            self.affine(p, source.square if source.var == NULL else source.second, p.var + at,
                        p.var + at + self.step, target.var, False)
            self.affine(p, source.var, p.mean_square + at, NULL, target.var, True)

    cdef void backward(self, Pass* p) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        self.affine(p, target.innovation, p.mean + self.offset, NULL, source.innovation,
                    source.reached)
        if source.precision != NULL:
            self.affine(p, target.precision, p.mean_square + self.offset, NULL, source.precision,
                        source.reached)

    cdef void tangent(self, Pass* p) noexcept nogil:
        self.affine(p, p.slots[self.source].innovation, p.mean + self.offset, NULL,
                    p.slots[self.target].innovation, False)

    cdef void correlate(self, Pass* p, char* inputs, char* outputs, char* vector) noexcept nogil:
        cdef Table sums = self.pair(vector + self.offset, self.step)
        cdef double* total
        cdef Py_ssize_t c, k
        for k in range(2):
            total = self.sums(p, 0, outputs, inputs if k == 0 else <char*>NULL)
            for c in range(self.channels):
                write(sums, k, c, total[c] + (read(sums, k, c) if p.continues else 0))

    cdef void accumulate(self, Pass* p, const Panel* _panel, int _thread) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        self.correlate(p, source.mean, target.innovation, p.gradient)
        if target.precision != NULL:
            self.correlate(p, source.square, target.precision, p.curvature)

    cdef void add_shared(self, Pass* p, Matrix moments, Matrix cov) noexcept nogil:
        cdef Table var = self.pair(p.var + self.offset, self.step)
        cdef Py_ssize_t i, j, c
        for i in range(self.width):
            j = c = i % self.channels
            while j <= i:
                (<double*>address(cov, i, j))[0] += (
                    read(var, 0, c) * (<double*>address(moments, i, j))[0] + read(var, 1, c)
                )
                j += self.channels
