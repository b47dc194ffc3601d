"""The convolution: a dense layer's products, on tiles of patches gathered from the images.

The weights are a matrix with a row for each column of `Patches`, and a column for each output
channel. A tile's scratch has a fixed size, whatever the images and the batch. A transposed
convolution takes the same products the other way: its patches are the target's.
"""

cimport cython
from libc.string cimport memset

from tagi_cy._kernels.core.operation cimport (
    Job, Operation, Panel, fill_squares, ones, padded_row, run_tasks, sum_channels,
)
from tagi_cy._kernels.core.parallel cimport run
from tagi_cy._kernels.core.product cimport multiply
from tagi_cy._kernels.core.state cimport (
    TILE_BREADTH, TILE_DEPTH, TILE_PIXELS, TILE_SCRATCH, Affine, Pass, Slot, biases_in, nothing,
    weights_in,
)
from tagi_cy._kernels.simd.table cimport (
    ROW_BYTES, Matrix, Patches, Window, address, corner, count_blocks, matrix, round_up, tap_at,
    transposed,
)

cdef struct Tile:
    Patches patches
    Py_ssize_t first_channel, n_channels
    Matrix outputs

cdef struct Shared:
    void* conv
    Pass* p
    Matrix moments, cov


cdef void forward_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    """mean = W m + b and var = V (m² + s) + c + W² s."""
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Slot* source = job.source
    cdef Tile tile = (<Conv>job.operation).numbered_tile(p, index, thread)
    (<Conv>job.operation).project(p, &tile, source.mean, p.mean, True, False)
    (<Conv>job.operation).move_outputs(p, &tile, job.target.mean, True)
    if job.target.var != NULL:
        (<Conv>job.operation).project(
            p, &tile, source.square if source.var == NULL else source.second, p.var, True, False
        )
        if source.var != NULL:
            (<Conv>job.operation).project(p, &tile, source.var, p.mean_square, False, True)
        (<Conv>job.operation).move_outputs(p, &tile, job.target.var, True)


cdef void tangent_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Tile tile = (<Conv>job.operation).numbered_tile(job.p, index, thread)
    (<Conv>job.operation).project(job.p, &tile, job.source.innovation, job.p.mean, False, False)
    (<Conv>job.operation).move_outputs(job.p, &tile, job.target.innovation, True)


cdef void backward_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    (<Conv>job.operation).pull(
        p, index, thread, job.target.innovation, p.mean, job.source.innovation, job.source.reached
    )
    if job.source.precision != NULL:
        (<Conv>job.operation).pull(
            p, index, thread, job.target.precision, p.mean_square, job.source.precision,
            job.source.reached,
        )


cdef void shared_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Shared* job = <Shared*>job_
    (<Conv>job.conv).add_pixel(job, index, thread)


cdef class Conv(Operation):
    """Without `lines`, its images have one line, and its weights no axis for that."""

    cdef Window window
    cdef Affine layer
    cdef int image, grid  # the slots that the window moves over, and that has a pixel for each stop
    cdef bint lines
    cdef Py_ssize_t channels, pixels, depth, itemsize  # the first two are the grid's
    cdef Py_ssize_t tile_depth, tile_breadth, breadths  # in numbers, and tiles across the channels
    cdef Py_ssize_t n_biases

    def __init__(self, int source, Window window, Py_ssize_t channels, bint lines):
        self.source, self.window, self.lines = source, window, lines
        self.channels = self.n_biases = channels
        self.pixels = window.out_height * window.out_width
        self.depth = window.size_y * window.size_x * window.channels
        self.width = self.pixels * channels
        self.has_parameters = self.needs_tiles = True

    def layout(self):
        cdef Py_ssize_t step = self.layer.in_step, pixel = step * self.window.channels
        strides = (self.itemsize, step) + (pixel * self.window.size_x,) * self.lines + (pixel,)
        return {"weight": (self.layer.weights, strides), "bias": (self.layer.biases, strides[:1])}

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        cdef Py_ssize_t step = padded_row(self.channels, itemsize)
        self.itemsize, self.image, self.grid = itemsize, self.source, self.target
        self.work = 1.5 * self.pixels * self.depth * step
        self.full_work = self.work / 3 * (width + self.width + self.pixels)
        self.layer = Affine(offset, step, itemsize, offset + self.depth * step)
        self.tile_depth = round_up(
            count_blocks(self.depth, count_blocks(self.depth * itemsize, TILE_DEPTH)), 16
        )
        self.tile_breadth = min(TILE_BREADTH // itemsize, self.channels)
        self.breadths = count_blocks(self.channels, self.tile_breadth)
        return self.layer.biases + padded_row(self.n_biases, itemsize)

    cdef list panels(self):
        """An even number of nearly equal ones, unless they would be too thin for a product."""
        cdef Py_ssize_t n = round_up(count_blocks(self.depth, self.tile_depth), 2)
        cdef Py_ssize_t step = self.layer.in_step, biases = padded_row(self.n_biases, self.itemsize)
        cdef Py_ssize_t count = self.depth if self.depth < 24 else round_up(
            count_blocks(self.depth, n), 8
        )
        panels = []
        for first in range(0, self.depth, count):
            end = min(first + count, self.depth)
            # The biases follow the weights, so the last panel simply runs on.
            size = (end - first) * step + (end == self.depth) * biases
            offset = self.layer.weights + first * step
            panels.append((first, end - first, offset, size, offset))
        return panels

    cdef inline Tile tile_at(
        self, Pass* p, Py_ssize_t pixel, Py_ssize_t end, Py_ssize_t breadth, int thread
    ) noexcept nogil:
        cdef char* scratch = p.tiles + (p.team.first + thread) * TILE_SCRATCH
        cdef Tile tile
        tile.patches.first_pixel = pixel
        tile.patches.first_column = tile.patches.n_columns = 0
        tile.patches.n_pixels = min(<Py_ssize_t>TILE_PIXELS, end - pixel)
        tile.patches.cells = matrix(
            scratch, padded_row(self.tile_depth, self.itemsize), self.itemsize
        )
        tile.first_channel = breadth * self.tile_breadth
        tile.n_channels = min(self.tile_breadth, self.channels - tile.first_channel)
        tile.outputs = matrix(scratch + TILE_PIXELS * (TILE_DEPTH + ROW_BYTES),
                              padded_row(self.tile_breadth, self.itemsize), self.itemsize)
        return tile

    cdef inline Py_ssize_t count_tiles(self, Pass* p) noexcept nogil:
        return count_blocks(p.rows * self.pixels, TILE_PIXELS) * self.breadths

    cdef inline Tile numbered_tile(self, Pass* p, Py_ssize_t index, int thread) noexcept nogil:
        return self.tile_at(p, index // self.breadths * TILE_PIXELS, p.rows * self.pixels,
                            index % self.breadths, thread)

    cdef void move_patches(self, Pass* p, Tile* tile, char* images, bint back) noexcept nogil:
        p.kernels.move_patches(
            &self.window, images, p.slots[self.image].row_step, &tile.patches, back
        )

    cdef inline bint take_columns(self, Tile* tile, Py_ssize_t first) noexcept nogil:
        tile.patches.first_column = first
        tile.patches.n_columns = min(self.tile_depth, self.depth - first)
        return first < self.depth

    cdef inline Matrix weights(self, Tile* tile, char* vector) noexcept nogil:
        return corner(weights_in(self.layer, vector), tile.patches.first_column, tile.first_channel)

    cdef void move_outputs(self, Pass* p, Tile* tile, char* array, bint store) noexcept nogil:
        """Between the tile and an array of the grid, one image at a time."""
        cdef Py_ssize_t done = 0, pixel, count, step = self.channels * self.itemsize
        cdef char* there
        cdef char* here
        while done < tile.patches.n_pixels:
            pixel = tile.patches.first_pixel + done
            count = min(self.pixels - pixel % self.pixels, tile.patches.n_pixels - done)
            there = (array + pixel // self.pixels * p.slots[self.grid].row_step
                     + pixel % self.pixels * step + tile.first_channel * self.itemsize)
            here = address(tile.outputs, done, 0)
            if store:
                p.kernels.move_runs(
                    count, tile.n_channels, here, tile.outputs.row_step, there, step, False
                )
            else:
                p.kernels.move_runs(
                    count, tile.n_channels, there, step, here, tile.outputs.row_step, False
                )
            done += count

    cdef void project(
        self, Pass* p, Tile* tile, char* images, char* vector, bint biased, bint add
    ) noexcept nogil:
        """The tile's outputs become patches · weights, plus the biases or what they were."""
        cdef Matrix start = tile.outputs if add else nothing()
        cdef Py_ssize_t column = 0
        if biased:
            start = corner(biases_in(p, self.layer, vector), 0, tile.first_channel)
        while self.take_columns(tile, column):
            self.move_patches(p, tile, images, False)
            multiply(p.kernels, tile.patches.n_pixels, tile.n_channels, tile.patches.n_columns,
                     tile.patches.cells, self.weights(tile, vector), tile.outputs, start)
            start, column = tile.outputs, column + self.tile_depth

    cdef inline Py_ssize_t group_rows(self) noexcept nogil:
        return max(1, TILE_PIXELS // self.pixels)

    cdef void pull(
        self, Pass* p, Py_ssize_t group, int thread, char* rows, char* vector, char* out, bint add
    ) noexcept nogil:
        """From the grid to the images. Patches overlap, so a task takes whole ones."""
        cdef Py_ssize_t step = p.slots[self.image].row_step
        cdef Py_ssize_t first = group * self.group_rows(), breadth, column
        cdef Py_ssize_t end = min(first + self.group_rows(), p.rows), pixel = first * self.pixels
        cdef Tile tile
        if not add:
            memset(out + first * step, 0, (end - first) * step)
        while pixel < end * self.pixels:
            for breadth in range(self.breadths):
                tile = self.tile_at(p, pixel, end * self.pixels, breadth, thread)
                self.move_outputs(p, &tile, rows, False)
                column = 0
                while self.take_columns(&tile, column):
                    multiply(p.kernels, tile.patches.n_pixels, tile.patches.n_columns,
                             tile.n_channels, tile.outputs, transposed(self.weights(&tile, vector)),
                             tile.patches.cells, nothing())
                    self.move_patches(p, &tile, out, True)
                    column += self.tile_depth
            pixel += TILE_PIXELS

    cdef void correlate(
        self, Pass* p, const Panel* panel, int thread, char* inputs, char* outputs, char* vector
    ) noexcept nogil:
        """The panel's part of Σ_pixels patch ⊗ output, with a constant input for the biases."""
        cdef Py_ssize_t index
        cdef Tile tile
        cdef Matrix sums
        cdef bint adds
        for index in range(self.count_tiles(p)):
            tile = self.numbered_tile(p, index, thread)
            tile.patches.first_column, tile.patches.n_columns = panel.first, panel.count
            adds = p.continues or tile.patches.first_pixel > 0
            if tile.first_channel == 0:
                self.move_patches(p, &tile, inputs, False)
            self.move_outputs(p, &tile, outputs, False)
            sums = self.weights(&tile, vector)
            multiply(p.kernels, panel.count, tile.n_channels, tile.patches.n_pixels,
                     transposed(tile.patches.cells), tile.outputs, sums,
                     sums if adds else nothing())
            if panel.first + panel.count == self.depth and self.grid == self.target:
                sums = corner(biases_in(p, self.layer, vector), 0, tile.first_channel)
                multiply(p.kernels, 1, tile.n_channels, tile.patches.n_pixels, ones(p),
                         tile.outputs, sums, sums if adds else nothing())

    cdef void forward(self, Pass* p) noexcept nogil:
        if p.slots[self.target].var != NULL:
            fill_squares(p, self.source)
        run_tasks(self, p, forward_task, self.count_tiles(p))

    cdef void backward(self, Pass* p) noexcept nogil:
        run_tasks(self, p, backward_task, count_blocks(p.rows, self.group_rows()))

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_tasks(self, p, tangent_task, self.count_tiles(p))

    cdef void accumulate(self, Pass* p, const Panel* panel, int thread) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        self.correlate(p, panel, thread, source.mean, target.innovation, p.gradient)
        if target.precision != NULL:
            self.correlate(p, panel, thread, source.square, target.precision, p.curvature)

    cdef inline Py_ssize_t unit_under(self, Py_ssize_t pixel, Py_ssize_t tap) noexcept nogil:
        cdef Window* w = &self.window
        return tap_at(w, pixel // w.out_width, pixel % w.out_width, tap // w.size_x, tap % w.size_x)

    cdef void add_pixel(self, Shared* job, Py_ssize_t pixel, int thread) noexcept nogil:
        """Positions share the kernel, so within a channel cov(z_p, z_q) gains
        Σ_k V_k E[a_{p+k} a_{q+k}] + c. This is for one p, and the q up to it."""
        cdef Pass* p = job.p
        cdef Matrix variances = weights_in(self.layer, p.var)
        cdef Py_ssize_t depth = self.window.channels, n = self.channels, other, tap, a, b, k, c
        cdef Py_ssize_t first = 0, count
        cdef double* total = <double*>(p.tiles + (p.team.first + thread) * TILE_SCRATCH)
        cdef double* row
        cdef double moment
        while first < n:
            count = min(n - first, TILE_SCRATCH // 8)
            for other in range(pixel + 1):
                for c in range(count):
                    total[c] = (<double*>(p.var + self.layer.biases))[first + c]
                for tap in range(self.window.size_y * self.window.size_x):
                    a, b = self.unit_under(pixel, tap), self.unit_under(other, tap)
                    for k in range(depth if a >= 0 and b >= 0 else 0):
                        moment = (<double*>address(job.moments, a + k, b + k))[0]
                        row = <double*>address(variances, tap * depth + k, first)
                        for c in range(count):
                            total[c] += moment * row[c]
                for c in range(count):
                    a, b = pixel * n + first + c, other * n + first + c
                    (<double*>address(job.cov, a, b))[0] += total[c]
            first += count

    cdef void add_shared(self, Pass* p, Matrix moments, Matrix cov) noexcept nogil:
        cdef Shared job = Shared(<void*>self, p, moments, cov)
        run(&p.team, shared_task, &job, self.width // self.n_biases, self.work * self.pixels)


cdef void spread_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Slot* source = job.source
    cdef char* var = job.target.var
    (<ConvTranspose>job.operation).spread(p, index, thread, source.mean, p.mean, job.target.mean)
    if var != NULL:
        (<ConvTranspose>job.operation).spread(
            p, index, thread, source.square if source.var == NULL else source.second, p.var, var
        )
        if source.var != NULL:
            (<Conv>job.operation).pull(p, index, thread, source.var, p.mean_square, var, True)


cdef void spread_tangent_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    (<Conv>job.operation).pull(
        job.p, index, thread, job.source.innovation, job.p.mean, job.target.innovation, False
    )


cdef void collect_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Tile tile = (<Conv>job.operation).numbered_tile(p, index, thread)
    (<ConvTranspose>job.operation).collect(
        p, &tile, job.target.innovation, p.mean, job.source.innovation
    )
    if job.source.precision != NULL:
        (<ConvTranspose>job.operation).collect(
            p, &tile, job.target.precision, p.mean_square, job.source.precision
        )


@cython.final
cdef class ConvTranspose(Conv):
    """The window moves over the target, and `channels` are the source's."""

    def __init__(self, int source, Window window, Py_ssize_t channels, bint lines):
        super().__init__(source, window, channels, lines)
        self.n_biases, self.notes = window.channels, 8 * window.channels
        self.width = window.height * window.width * window.channels

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        offset = Conv.place(self, width, itemsize, offset)
        self.image, self.grid = self.target, self.source
        return offset

    cdef void spread(
        self, Pass* p, Py_ssize_t group, int thread, char* rows, char* vector, char* out
    ) noexcept nogil:
        cdef Py_ssize_t first = group * self.group_rows(), n = self.n_biases, row
        for row in range(first, min(first + self.group_rows(), p.rows)):
            p.kernels.move_runs(self.width // n, n, vector + self.layer.biases, 0,
                                out + row * p.slots[self.target].row_step, n * self.itemsize, False)
        self.pull(p, group, thread, rows, vector, out, True)

    cdef void collect(
        self, Pass* p, Tile* tile, char* images, char* vector, char* out
    ) noexcept nogil:
        if p.slots[self.source].reached:
            self.move_outputs(p, tile, out, False)
        self.project(p, tile, images, vector, False, p.slots[self.source].reached)
        self.move_outputs(p, tile, out, True)

    cdef void forward(self, Pass* p) noexcept nogil:
        if p.slots[self.target].var != NULL:
            fill_squares(p, self.source)
        run_tasks(self, p, spread_task, count_blocks(p.rows, self.group_rows()))

    cdef void backward(self, Pass* p) noexcept nogil:
        run_tasks(self, p, collect_task, self.count_tiles(p))

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_tasks(self, p, spread_tangent_task, count_blocks(p.rows, self.group_rows()))

    cdef void sum_biases(self, Pass* p, char* images, char* vector) noexcept nogil:
        sum_channels(p, &p.slots[self.target], self.n_biases, images, NULL, 1,
                     biases_in(p, self.layer, vector))

    cdef void accumulate(self, Pass* p, const Panel* panel, int thread) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef bint last = panel.first + panel.count == self.depth
        self.correlate(p, panel, thread, target.innovation, source.mean, p.gradient)
        if last:
            self.sum_biases(p, target.innovation, p.gradient)
        if target.precision != NULL:
            self.correlate(p, panel, thread, target.precision, source.square, p.curvature)
            if last:
                self.sum_biases(p, target.precision, p.curvature)

    cdef void add_pixel(self, Shared* job, Py_ssize_t pixel, int _thread) noexcept nogil:
        """As for a convolution. Two of the target's pixels share a weight where two of the source's
        reach them through the same tap."""
        cdef Window* w = &self.window
        cdef Matrix variances = weights_in(self.layer, job.p.var)
        cdef Py_ssize_t n = self.channels, a = pixel * w.channels, tap, y, x, i, j, b, c, k
        cdef double total
        for b in range(a + w.channels):
            (<double*>address(job.cov, a + b % w.channels, b))[0] += (
                <double*>(job.p.var + self.layer.biases)
            )[b % w.channels]
        for tap in range(w.size_y * w.size_x):
            y = pixel // w.width + w.pad_y - tap // w.size_x
            x = pixel % w.width + w.pad_x - tap % w.size_x
            i = y // w.stride_y * w.out_width + x // w.stride_x
            if not (0 <= i < self.pixels and self.unit_under(i, tap) == a):
                continue
            for j in range(i + 1):
                b = self.unit_under(j, tap)
                for c in range(w.channels if b >= 0 else 0):
                    total = 0
                    for k in range(n):
                        total += (<double*>address(variances, tap * w.channels + c, k))[0] * (
                            <double*>address(job.moments, i * n + k, j * n + k)
                        )[0]
                    (<double*>address(job.cov, a + c, b + c))[0] += total
