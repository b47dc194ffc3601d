"""The sampled networks' learner: a loss, backpropagation through the draws, and Adam.

With gains for derivatives, TAGI's backward sweep is backpropagation, and its innovations are the
derivatives of minus the loss. The workspace's vectors are each pass's gradient, and then
each pass's weights and extra vector.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite, pow, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from tagi_cy._kernels.core.arrays cimport Table, copy_rows, read, slot_table
from tagi_cy._kernels.core.operation cimport Panel
from tagi_cy._kernels.core.parallel cimport finish
from tagi_cy._kernels.core.product cimport multiply
from tagi_cy._kernels.core.state cimport Pass, Slot, nothing
from tagi_cy._kernels.ops.weights cimport FIXED, GAUSSIAN, MOST_COPIES, Weights
from tagi_cy._kernels.simd.table cimport (
    LOSS_ERROR, LOSS_EXCESS, LOSS_SHARE, ROW_BYTES, TALLIES, AdamStep, Losses, Matrix, address,
    corner, matrix, round_up, subkey, transposed,
)
from tagi_cy._kernels.training.train cimport Driver, Learner

cnp.import_array()

cdef enum Loss:
    SQUARED = 0
    GAUSSIAN_LOSS = 1
    CROSS_ENTROPY = 2

cdef enum:
    PIECE = 4096  # bytes of a vector that stay in the cache between a sum and Adam's use of it
    COPY_GROUP = 4  # whose sums share one reading of the passes' gradients


cdef inline Table doubles(double* rows, Py_ssize_t n) noexcept nogil:
    return Table(matrix(<char*>rows, 8 * n, 8), 8)


cdef void realise_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    (<Adam>(<Driver*>job).learner).realise(<Driver*>job, index)


cdef void adam_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    (<Adam>(<Driver*>job).learner).descend(<Driver*>job, index)


@cython.final
cdef class Adam(Learner):
    """`replicas` of a row have their outputs averaged before the loss; `passes` have a loss each.
    `moments` (2, copies, size) are Adam's, and `steps` counts its steps. If there are
    `prior_outputs` (rows, outputs), the prior network is not run."""

    cdef Weights weights
    cdef tuple owners
    cdef double* prior_outputs
    cdef char* moments
    cdef char* precision
    cdef double* levels
    cdef cnp.int64_t* steps
    cdef Loss loss
    cdef double rate, decay, perturbation
    cdef uint64_t seed, key
    cdef int current  # pass
    cdef Py_ssize_t drawn_together  # outputs whose perturbations are
    cdef AdamStep adam

    def __init__(
        self, Weights weights, cnp.ndarray prior_outputs, cnp.ndarray moments, cnp.ndarray steps,
        cnp.ndarray precision, cnp.ndarray levels, str loss, int passes, Py_ssize_t replicas,
        double rate, double decay, double perturbation, uint64_t seed, uint64_t member,
    ):
        self.weights, self.plan = weights, weights.plan
        self.owners = prior_outputs, moments, steps, precision, levels
        if prior_outputs is not None:
            self.prior_outputs = <double*>cnp.PyArray_DATA(prior_outputs)
        self.moments, self.precision = cnp.PyArray_BYTES(moments), cnp.PyArray_BYTES(precision)
        self.steps = <cnp.int64_t*>cnp.PyArray_DATA(steps)
        self.levels = <double*>cnp.PyArray_DATA(levels)
        self.loss = <Loss><int>("squared", "gaussian", "cross_entropy").index(loss)
        self.rate, self.decay, self.perturbation = rate, decay, perturbation
        self.seed = subkey(~seed, member)
        self.n_passes, self.n_summed, self.replicas = passes, passes, replicas
        self.n_vectors = passes + (0 if weights.kind == FIXED else 2 * passes)
        self.drawn_together = min(self.plan.n_outputs, MOST_COPIES // weights.n_copies)
        self.n_sums = self.plan.n_outputs * TALLIES

    cdef Py_ssize_t scratch_size(self, Py_ssize_t held) noexcept:
        """Each pass's index, and for each row the four arrays of `Losses`, of which a block of rows
        uses just one set of the last three."""
        return self.n_passes * MOST_COPIES + 4 * held * self.plan.n_outputs

    cdef inline Matrix indices(self, Driver* driver) noexcept nogil:
        return matrix(<char*>driver.scratch, 8 * MOST_COPIES, self.plan.kernels.itemsize)

    cdef inline char* realised(self, Driver* driver, int extra, int index) noexcept nogil:
        return driver.vectors + ((1 + extra) * self.n_passes + index) * self.plan.size

    cdef void realise(self, Driver* driver, Py_ssize_t panel) noexcept nogil:
        self.weights.realise(
            &self.plan.panels[panel], self.key, self.indices(driver), self.n_passes,
            self.realised(driver, 0, 0), self.realised(driver, 1, 0),
        )

    cdef void begin_step(self, Driver* driver) noexcept nogil:
        cdef int k
        self.key = subkey(self.seed, self.steps[0])
        for k in range(self.n_passes):
            self.weights.draw_index(subkey(self.key, k), address(self.indices(driver), k, 0))
        if self.weights.kind != FIXED:
            finish(&driver.p.team, realise_task, driver, self.plan.n_panels, self.work(driver))

    cdef inline double work(self, Driver* driver) noexcept nogil:
        return max(driver.panel_work, 20.0 * self.plan.size * self.weights.n_copies)

    cdef void begin_pass(self, Driver* driver, int index) noexcept nogil:
        self.current = index
        self.weights.point_at(driver.p, self.realised(driver, 0, index))
        driver.p.gradient = driver.vectors + index * self.plan.size
        driver.p.draws.key = driver.p.draws.noise_key = subkey(self.key, index)

    cdef void draw_for_targets(
        self, Driver* driver, Py_ssize_t row, Py_ssize_t j, Py_ssize_t count, double* drawn
    ) noexcept nogil:
        """Standard normal numbers that stay with the outputs of this row from j on, in whatever
        call or rank it comes: their key is its content."""
        cdef uint64_t key = subkey(self.seed, j), bits
        cdef double value
        cdef Py_ssize_t k
        for k in range(min(self.plan.n_inputs, 4) + 1):
            # Adding zero makes −0 into 0.
            value = (read(driver.x, row, k - 1) if k else read(driver.y, row, j)) + 0.0
            memcpy(&bits, &value, 8)
            key = subkey(key, bits)
        self.plan.kernels.normals(0, count * self.weights.n_copies, key, 1, drawn)

    cdef void perturb_targets(self, Driver* driver, Py_ssize_t row, double* shifts) noexcept nogil:
        """A hypermodel's noise is linear in the index."""
        cdef Py_ssize_t size = self.plan.kernels.itemsize, n = self.weights.n_copies
        cdef Py_ssize_t first = 0, count, j, k
        cdef double drawn[MOST_COPIES]
        cdef double factor = self.perturbation / sqrt(max(n - 1, 1))
        cdef Table numbers = Table(matrix(<char*>drawn, n * size, size), size)
        cdef Table index = Table(self.indices(driver), size)
        while first < self.plan.n_outputs:
            self.draw_for_targets(driver, row, first, self.drawn_together, drawn)
            count = min(self.drawn_together, self.plan.n_outputs - first)
            for j in range(count):
                shifts[first + j] = factor * read(numbers, j, 0) if n == 1 else 0
            for k in range(1, n):
                for j in range(count):
                    shifts[first + j] += factor * read(index, self.current, k) * read(numbers, j, k)
            first += count

    cdef void observe(self, Driver* driver, Pass* p, Py_ssize_t first, double* sums) noexcept nogil:
        cdef int output = self.plan.output
        cdef Slot* slot = &p.slots[output]
        cdef Py_ssize_t n = self.plan.n_outputs, rows = p.rows // self.replicas, row, i, j
        cdef double* means = driver.scratch + self.n_passes * MOST_COPIES + 4 * first * n
        cdef double* own = means + p.rows * n
        cdef Losses losses = Losses(
            n, self.replicas, slot.row_step, NULL, NULL, NULL, own, self.levels, NULL, sums,
            self.loss == GAUSSIAN_LOSS,
        )
        if self.weights.prior == NULL:
            memset(means, 0, 8 * rows * n)
        elif self.prior_outputs != NULL:
            for i in range(rows):
                row = driver.chosen[first + i * self.replicas]
                for j in range(n):
                    means[i * n + j] = self.weights.prior_scale * self.prior_outputs[row * n + j]
        else:
            self.weights.point_at_prior(p, self.realised(driver, 1, self.current))
            p.learning = False
            self.plan.forward(p, output)
            copy_rows(slot_table(p, output, slot.mean), 0, NULL, doubles(means, n), rows, n)
            for j in range(rows * n):
                means[j] *= self.weights.prior_scale
            p.mean, p.statistics, p.learning = driver.p.mean, driver.p.statistics, True
        self.plan.forward(p, output)
        for i in range(rows):
            row, losses.mean = driver.chosen[first + i * self.replicas], means + i * n
            losses.outputs = slot.mean + i * self.replicas * slot.row_step
            losses.innovations = slot.innovation + i * self.replicas * slot.row_step
            copy_rows(driver.y, row, NULL, doubles(losses.y, n), 1, n)
            if self.loss == CROSS_ENTROPY:
                p.kernels.classify(&losses, NULL)
                continue
            if driver.known_std.cells.data != NULL:
                losses.noise = own + n
                copy_rows(driver.known_std, row, NULL, doubles(losses.noise, n), 1, n)
                for j in range(n):
                    losses.noise[j] *= losses.noise[j]
            if self.perturbation:
                losses.shifts = own + 2 * n
                self.perturb_targets(driver, row, losses.shifts)
            p.kernels.regress(&losses, NULL)

    cdef char* copy_gradients(
        self, Driver* driver, Py_ssize_t first, Py_ssize_t count, Py_ssize_t at, Py_ssize_t n,
        char* out,
    ) noexcept nogil:
        """The chain rule from each pass's weights to those copies, summed over the passes. They
        lie a PIECE apart."""
        cdef Py_ssize_t size = self.plan.size, itemsize = self.plan.kernels.itemsize
        cdef bint has_stds = self.weights.kind == GAUSSIAN
        cdef int k
        if self.n_passes == self.weights.n_copies == 1:
            return driver.vectors + at
        multiply(self.plan.kernels, 1 if has_stds else count, n, self.n_passes,
                 transposed(corner(self.indices(driver), 0, first)),
                 matrix(driver.vectors + at, size, itemsize), matrix(out, PIECE, itemsize),
                 nothing())
        for k in range(self.n_passes if has_stds else 0):
            self.plan.kernels.scale(n, self.realised(driver, 1, k) + at, 1,
                                    driver.vectors + k * size + at, out + PIECE, k > 0)
        return out

    cdef void descend(self, Driver* driver, Py_ssize_t index) noexcept nogil:
        cdef Panel* panel = &self.plan.panels[index]
        cdef Py_ssize_t size = self.plan.size, n_copies = self.weights.n_copies, copy, n, here
        cdef Py_ssize_t at = panel.offset, end = at + panel.size
        cdef char room[COPY_GROUP * PIECE + ROW_BYTES]
        cdef char* gradients = NULL
        cdef AdamStep step = self.adam
        while at < end:
            n = min(<Py_ssize_t>PIECE, end - at) // self.plan.kernels.itemsize
            for copy in range(n_copies):
                if copy % COPY_GROUP == 0:
                    gradients = self.copy_gradients(
                        driver, copy, min(<Py_ssize_t>COPY_GROUP, n_copies - copy), at, n,
                        <char*>round_up(<Py_ssize_t>&room[0], ROW_BYTES),
                    )
                here = copy * size + at
                step.log_stds = copy == 1 and self.weights.kind == GAUSSIAN
                self.plan.kernels.adam(
                    n, self.weights.copies + here, self.moments + here,
                    self.moments + n_copies * size + here, gradients + copy % COPY_GROUP * PIECE,
                    self.precision + at, &step,
                )
            at += PIECE

    cdef bint apply(self, Driver* driver, const double* sums) noexcept nogil:
        cdef double total = 0, count = self.steps[0] + 1
        cdef Py_ssize_t n = self.plan.n_outputs, j
        for j in range(self.plan.n_outputs):
            total += sums[LOSS_ERROR * n + j]
        if not isfinite(<float>total if self.plan.kernels.itemsize == 4 else total):
            return False
        cdef double correction = sqrt(1 - pow(0.999, count))
        self.adam = AdamStep(self.rate * correction / (1 - pow(0.9, count)), 1e-8 * correction,
                             1.0 / (driver.batch.total * self.n_passes), self.decay, False)
        finish(&driver.p.team, adam_task, driver, self.plan.n_panels, self.work(driver))
        self.steps[0] += 1
        for j in range(self.plan.n_outputs):
            driver.errors[j] += sums[LOSS_ERROR * n + j] / self.n_passes
            # The likeliest noise, as a moving average over about fifty steps.
            if driver.known_std.cells.data == NULL and self.loss != CROSS_ENTROPY:
                self.levels[j] = max(1e-12, self.levels[j] * (
                    1 + max(1 / (count + 0.01), 0.02)
                    * sums[LOSS_EXCESS * n + j] / sums[LOSS_SHARE * n + j]
                ))
        return True
