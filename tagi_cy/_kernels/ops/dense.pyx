"""The fully connected layer: its geometry, and TAGI's products on it.

One side of the weights is cut into an even number of stripes, and those into parts. Tasks take the
stripes in turn, so that on few threads each updates the weights that it multiplies by.
"""

cimport cython

from tagi_cy._kernels.core.operation cimport Operation, Panel, fill_squares, ones, padded_row
from tagi_cy._kernels.core.parallel cimport Task, run
from tagi_cy._kernels.core.product cimport multiply
from tagi_cy._kernels.core.state cimport Affine, Pass, Slot, biases_in, nothing, rows_of, weights_in
from tagi_cy._kernels.ops.covariance cimport through_dense
from tagi_cy._kernels.simd.table cimport (
    Matrix, address, corner, count_blocks, matrix, round_up, transposed,
)

cdef enum:
    # A tile of a product: the register kernel's width, and at most this many rows. Half of them
    # still repay packing for it.
    TILE_COLUMNS = 64
    TILE_ROWS = 192
    NARROW_ROWS = 16   # of a tile that has all of a few columns
    PANEL_ROWS = 16    # of the stored weights, at least
    PANEL_SIZE = 2048  # weights, at least
    BLAS_SIDE = 2048   # past which a stripe is left whole, and wide enough for BLAS

cdef struct Job:
    Pass* p
    Affine layer
    Slot* source
    Slot* target
    Py_ssize_t n_stripes, n_parts  # of the result's columns
    Py_ssize_t tile_rows


cdef inline Py_ssize_t count_stripes(Py_ssize_t n, Py_ssize_t other_side) noexcept nogil:
    """A saved network's random draws follow these, so they must stay as they are."""
    if n < 32 or n * other_side < 4096:
        return 1
    return 2 * count_blocks(n, 2 * (256 if max(n, other_side) > BLAS_SIDE else 128))


cdef inline Py_ssize_t tile_edge(Py_ssize_t index, Py_ssize_t n_tiles, Py_ssize_t n) noexcept nogil:
    """Edges fall on whole cache lines, which also keeps one tile's padding out of the next."""
    if index == 0 or index == n_tiles:
        return n if index else 0
    return (index * n // n_tiles + 8) // 16 * 16


cdef inline void project(
    const Job* job, Py_ssize_t index, Slot* source, char* rows, Matrix weights, Slot* target,
    char* out, Matrix start,
) noexcept nogil:
    """One tile of out = start + rows · weights."""
    cdef Py_ssize_t n_tiles = job.n_stripes * job.n_parts, row = 0, tile = index
    if index >= n_tiles:
        row, tile = index // n_tiles * job.tile_rows, index % n_tiles
    if job.n_parts > 1:
        tile = tile % job.n_stripes * job.n_parts + tile // job.n_stripes
    cdef Py_ssize_t first = tile_edge(tile, n_tiles, target.width)
    multiply(
        job.p.kernels, min(job.tile_rows, job.p.rows - row),
        tile_edge(tile + 1, n_tiles, target.width) - first, source.width,
        corner(rows_of(job.p, source, rows), row, 0), corner(weights, 0, first),
        corner(rows_of(job.p, target, out), row, first),
        corner(start, row, first) if start.data != NULL else start,
    )


cdef void affine_moments(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    """Equation 1: mean = W m + b and var = V (m² + s) + c + W² s."""
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Slot* source = job.source
    cdef Slot* target = job.target
    project(job, index, source, source.mean, weights_in(job.layer, p.mean), target, target.mean,
            biases_in(p, job.layer, p.mean))
    if target.var == NULL:
        return
    project(job, index, source, source.square if source.var == NULL else source.second,
            weights_in(job.layer, p.var), target, target.var, biases_in(p, job.layer, p.var))
    if source.var != NULL:
        project(job, index, source, source.var, weights_in(job.layer, p.mean_square), target,
                target.var, rows_of(p, target, target.var))


cdef inline void pull(
    const Job* job, Py_ssize_t index, char* rows, char* vector, char* out
) noexcept nogil:
    project(job, index, job.target, rows, transposed(weights_in(job.layer, vector)),
            job.source, out, rows_of(job.p, job.source, out) if job.source.reached else nothing())


cdef void update_hidden_units(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    """Equation 4, on innovations and precisions: Wᵀ dm and (W²)ᵀ dv."""
    cdef Job* job = <Job*>job_
    pull(job, index, job.target.innovation, job.p.mean, job.source.innovation)
    if job.source.precision != NULL:
        pull(job, index, job.target.precision, job.p.mean_square, job.source.precision)


cdef void tangent_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    project(job, index, job.source, job.source.innovation,
            weights_in(job.layer, job.p.mean), job.target, job.target.innovation, nothing())


cdef inline void add_row(
    Py_ssize_t n, char* array, Py_ssize_t old, Py_ssize_t new, Py_ssize_t step, double factor,
    Matrix weights,
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n):
        (<double*>(array + new * step))[j] = (
            (<double*>(array + old * step))[j] + factor * (<double*>address(weights, 0, j))[0]
        )


@cython.final
cdef class Dense(Operation):
    """The weights are stored with their longer side contiguous, so that vectors are full, and in a
    wide layer output by output, so that a thread updates the weights that it multiplies by."""

    cdef Affine layer
    cdef Py_ssize_t n_in, itemsize
    cdef bint by_output  # whether a stored row is one output's weights, or one input's

    def __init__(self, int source, Py_ssize_t n_out):
        self.source = source
        self.width = n_out
        self.has_parameters = self.is_plain = True

    def layout(self):
        return {
            "weight": (self.layer.weights, (self.layer.out_step, self.layer.in_step)),
            "bias": (self.layer.biases, (self.itemsize,)),
        }

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        cdef Py_ssize_t n_out = self.width
        self.n_in = width
        self.itemsize = itemsize
        self.work = 1.5 * itemsize * width * n_out
        self.full_work = 2.0 * width * n_out * (width + 2 * n_out)
        self.by_output = width > 2 * n_out or width >= 192
        self.layer.weights = offset
        if self.by_output:
            self.layer.in_step, self.layer.out_step = itemsize, padded_row(width, itemsize)
            self.layer.biases = offset + n_out * self.layer.out_step
        else:
            self.layer.in_step, self.layer.out_step = padded_row(n_out, itemsize), itemsize
            self.layer.biases = offset + width * self.layer.in_step
        return self.layer.biases + padded_row(n_out, itemsize)

    cdef list panels(self):
        cdef Py_ssize_t n = self.width if self.by_output else self.n_in
        cdef Py_ssize_t step = max(self.layer.in_step, self.layer.out_step)
        cdef Py_ssize_t other = self.width + self.n_in - n, n_stripes = count_stripes(n, other)
        cdef Py_ssize_t n_parts = max(1, n // n_stripes // max(PANEL_ROWS, PANEL_SIZE // other))
        if max(n, other) > BLAS_SIDE:
            n_parts = 1
        panels = []
        for part in range(n_parts):
            for stripe in range(n_stripes):
                first = tile_edge(stripe * n_parts + part, n_stripes * n_parts, n)
                end = tile_edge(stripe * n_parts + part + 1, n_stripes * n_parts, n)
                # The biases follow the weights, so the last panel simply runs on.
                size = (end - first) * step + (end == n) * padded_row(self.width, self.itemsize)
                panels.append((first, end - first, self.layer.weights + first * step, size,
                               self.layer.weights + tile_edge(stripe, n_stripes, n) * step))
        return panels

    cdef inline void sweep(self, Pass* p, Task task, Py_ssize_t n_columns) noexcept nogil:
        cdef Job job
        job.p = p
        job.layer = self.layer
        job.source = &p.slots[self.source]
        job.target = &p.slots[self.target]
        cdef Py_ssize_t other = self.width + self.n_in - n_columns, n_tasks
        job.n_stripes, job.n_parts, job.tile_rows = count_stripes(n_columns, other), 1, p.rows
        if max(n_columns, other) <= BLAS_SIDE:
            if job.n_stripes == 1 and other >= 256:
                job.tile_rows = NARROW_ROWS
            elif p.rows > TILE_ROWS:
                job.tile_rows = round_up(count_blocks(p.rows, count_blocks(p.rows, TILE_ROWS)), 4)
            if p.rows > 4 and job.n_stripes > 1:
                job.n_parts = count_blocks(n_columns, job.n_stripes * TILE_COLUMNS)
        elif p.rows <= 4 and n_columns > 4096:  # the weights are read once, best in long runs
            job.n_stripes = 2 * count_blocks(n_columns, 4096)
        n_tasks = job.n_stripes * job.n_parts
        if p.rows > job.tile_rows:
            n_tasks *= count_blocks(p.rows, job.tile_rows)
        # One row costs as much as several: it still reads every weight.
        run(&p.team, task, &job, n_tasks, self.work * (p.rows + 4))

    cdef void forward(self, Pass* p) noexcept nogil:
        if p.slots[self.target].var != NULL:
            fill_squares(p, self.source)
        self.sweep(p, affine_moments, self.width)

    cdef void backward(self, Pass* p) noexcept nogil:
        self.sweep(p, update_hidden_units, self.n_in)

    cdef void tangent(self, Pass* p) noexcept nogil:
        self.sweep(p, tangent_task, self.width)

    cdef inline void correlate(
        self, Pass* p, const Panel* panel, char* inputs, char* outputs, char* vector
    ) noexcept nogil:
        """The panel's part of Σ_rows input ⊗ output, with a constant input for the biases."""
        cdef Matrix into = rows_of(p, &p.slots[self.source], inputs)
        cdef Matrix out_of = rows_of(p, &p.slots[self.target], outputs)
        cdef Matrix sums = matrix(
            vector + panel.offset, max(self.layer.in_step, self.layer.out_step), self.itemsize
        )
        multiply(
            p.kernels, panel.count, self.n_in if self.by_output else self.width, p.rows,
            transposed(corner(out_of if self.by_output else into, 0, panel.first)),
            into if self.by_output else out_of, sums, sums if p.continues else nothing(),
        )
        if panel.offset + panel.size > self.layer.biases:
            sums = biases_in(p, self.layer, vector)
            multiply(p.kernels, 1, self.width, p.rows, ones(p), out_of, sums,
                     sums if p.continues else nothing())

    cdef void accumulate(self, Pass* p, const Panel* panel, int _thread) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        self.correlate(p, panel, source.mean, target.innovation, p.gradient)
        if target.precision != NULL:
            self.correlate(p, panel, source.square, target.precision, p.curvature)

    cdef void nudge(
        self, Pass* p, Py_ssize_t point, Py_ssize_t row, Py_ssize_t unit, double change
    ) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef double x = (<double*>(source.mean + point * source.row_step))[unit]
        add_row(self.width, target.mean, point, row, target.row_step, change,
                corner(weights_in(self.layer, p.mean), unit, 0))
        add_row(self.width, target.var, point, row, target.row_step, change * (2 * x + change),
                corner(weights_in(self.layer, p.var), unit, 0))

    cdef void propagate(self, Pass* p) noexcept nogil:
        through_dense(p, self.layer, &p.slots[self.source], &p.slots[self.target], self.marginal)
