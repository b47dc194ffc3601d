"""The sampled networks' learner: a loss, backpropagation through the draws, and Adam.

With gains for derivatives, TAGI's backward sweep is backpropagation, and its innovations are the
derivatives of minus the loss. The workspace's vectors are each pass's gradient, and then
each pass's weights and extra vector.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport exp, isfinite, pow, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from tagi_cy._kernels.core.arrays cimport Table, read, slot_table, write
from tagi_cy._kernels.core.operation cimport Panel
from tagi_cy._kernels.core.parallel cimport finish
from tagi_cy._kernels.core.product cimport multiply
from tagi_cy._kernels.core.state cimport Pass, Slot, nothing
from tagi_cy._kernels.ops.weights cimport FIXED, GAUSSIAN, MOST_COPIES, Weights
from tagi_cy._kernels.simd.table cimport (
    ROW_BYTES, AdamStep, Matrix, address, corner, matrix, round_up, subkey, transposed,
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

cdef struct Tally:
    # One output's sums over a batch; v is a row's predicted variance and w the noise's share of it.
    double error   # Σ residual²
    double excess  # Σ w (residual²/v − 1)
    double share   # Σ w


cdef void realise_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    (<Adam>(<Driver*>job).learner).realise(<Driver*>job, index)


cdef void adam_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    (<Adam>(<Driver*>job).learner).descend(<Driver*>job, index)


@cython.final
cdef class Adam(Learner):
    """`replicas` of a row have their outputs averaged before the loss; `passes` have a loss each.
    `moments` (2, copies, size) are Adam's, and `steps` counts its steps."""

    cdef Weights weights
    cdef tuple owners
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
        self, Weights weights, cnp.ndarray moments, cnp.ndarray steps, cnp.ndarray precision,
        cnp.ndarray levels, str loss, int passes, Py_ssize_t replicas, double rate, double decay,
        double perturbation, uint64_t seed, uint64_t member,
    ):
        self.weights, self.plan = weights, weights.plan
        self.owners = moments, steps, precision, levels
        self.moments, self.precision = cnp.PyArray_BYTES(moments), cnp.PyArray_BYTES(precision)
        self.steps = <cnp.int64_t*>cnp.PyArray_DATA(steps)
        self.levels = <double*>cnp.PyArray_DATA(levels)
        self.loss = <Loss><int>("squared", "gaussian", "cross_entropy").index(loss)
        self.rate, self.decay, self.perturbation = rate, decay, perturbation
        self.seed = subkey(~seed, member)
        self.n_passes, self.n_summed, self.replicas = passes, passes, replicas
        self.n_vectors = passes + (0 if weights.kind == FIXED else 2 * passes)
        self.drawn_together = min(self.plan.n_outputs, MOST_COPIES // weights.n_copies)
        self.n_sums = self.plan.n_outputs * sizeof(Tally) // 8

    cdef Py_ssize_t scratch_size(self, Py_ssize_t held) noexcept:
        """Each pass's index, and the prior network's outputs."""
        return self.n_passes * MOST_COPIES + held * self.plan.n_outputs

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

    cdef double target_noise(self, Driver* driver, double* drawn, Py_ssize_t j) noexcept nogil:
        """A hypermodel's is linear in the index."""
        cdef Py_ssize_t size = self.plan.kernels.itemsize, n = self.weights.n_copies, k
        cdef Table numbers = Table(matrix(<char*>drawn, n * size, size), size)
        cdef double total = 0
        if n == 1:
            return read(numbers, j, 0)
        for k in range(1, n):
            total += read(numbers, j, k) * read(Table(self.indices(driver), size), self.current, k)
        return total / sqrt(n - 1)

    cdef void regress(
        self, Driver* driver, Table outputs, Table innovations, Py_ssize_t row, const double* mean,
        Tally* tallies,
    ) noexcept nogil:
        """The Gaussian loss is (r²/v + log v)/2, with v the noise plus the replicas' variance.

        Its gradient is weighted by v/noise (the β-NLL of Seitzer and others, 2022, at β = 1).
        Otherwise a row that is fitted badly gains variance, and so loses its pull on the mean.
        """
        cdef Py_ssize_t j, k, replicas = self.replicas, used = self.drawn_together
        cdef double drawn[MOST_COPIES]
        cdef double noise, residual, v, inverse, centre, pull, spread_pull, part = 1.0 / replicas
        for j in range(self.plan.n_outputs):
            noise = self.levels[j]
            if driver.known_std.cells.data != NULL:
                noise = read(driver.known_std, row, j) ** 2
            v = noise = max(noise, 1e-12)
            centre = mean[j] if replicas > 1 else 0
            for k in range(replicas if replicas > 1 else 0):
                v += (read(outputs, k, j) - centre) ** 2 / (replicas - 1)
            residual = read(driver.y, row, j) - mean[j]
            tallies[j].error += residual * residual
            inverse = 1 / v
            tallies[j].excess += noise * inverse * (residual * residual * inverse - 1)
            tallies[j].share += noise * inverse
            if self.perturbation:
                if used == self.drawn_together:
                    self.draw_for_targets(driver, row, j, used, drawn)
                    used = 0
                residual += self.perturbation * sqrt(noise) * self.target_noise(driver, drawn, used)
                used += 1
            pull, spread_pull = residual * part, 0
            if self.loss == GAUSSIAN_LOSS:
                pull /= noise
                if replicas > 1:
                    spread_pull = (residual * residual * inverse - 1) / (noise * (replicas - 1))
            for k in range(replicas):
                write(innovations, k, j, pull + spread_pull * (read(outputs, k, j) - centre))

    cdef void classify(
        self, Driver* driver, Table innovations, Py_ssize_t row, double* logits, Tally* tallies
    ) noexcept nogil:
        cdef Py_ssize_t j, k, n = self.plan.n_outputs
        cdef double top = logits[0], total = 0, mass = 0, residual
        for j in range(n):
            top = max(top, logits[j])
        for j in range(n):
            logits[j] = exp(logits[j] - top)
            total += logits[j]
            mass += read(driver.y, row, j)
        for j in range(n):
            residual = read(driver.y, row, j) - mass * logits[j] / total
            tallies[j].error += residual * residual
            for k in range(self.replicas):
                write(innovations, k, j, residual / self.replicas)

    cdef void observe(self, Driver* driver, Pass* p, Py_ssize_t first, double* sums) noexcept nogil:
        cdef int output = self.plan.output
        cdef Slot* slot = &p.slots[output]
        cdef Table outputs = slot_table(p, output, slot.mean)
        cdef Table innovations = slot_table(p, output, slot.innovation)
        cdef Py_ssize_t n = self.plan.n_outputs, row, i, j, k
        cdef double* means = driver.scratch + self.n_passes * MOST_COPIES + first * n
        cdef double* mean
        cdef double part = 1.0 / self.replicas
        cdef bint has_prior = self.weights.prior != NULL
        if has_prior:
            self.weights.point_at_prior(p, self.realised(driver, 1, self.current))
            p.learning = False
            self.plan.forward(p, output)
            for i in range(p.rows):
                for j in range(n):
                    means[i * n + j] = self.weights.prior_scale * read(outputs, i, j)
            p.mean, p.statistics, p.learning = driver.p.mean, driver.p.statistics, True
        self.plan.forward(p, output)
        for i in range(p.rows // self.replicas):
            mean = means + i * self.replicas * n
            for j in range(n):
                mean[j] = mean[j] if has_prior else 0
                for k in range(self.replicas):
                    mean[j] += read(outputs, k, j) * part
            row = driver.chosen[first + i * self.replicas]
            if self.loss == CROSS_ENTROPY:
                self.classify(driver, innovations, row, mean, <Tally*>sums)
            else:
                self.regress(driver, outputs, innovations, row, mean, <Tally*>sums)
            outputs.cells = corner(outputs.cells, self.replicas, 0)
            innovations.cells = corner(innovations.cells, self.replicas, 0)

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
        cdef Tally* tallies = <Tally*>sums
        cdef double total = 0, count = self.steps[0] + 1
        cdef Py_ssize_t j
        for j in range(self.plan.n_outputs):
            total += tallies[j].error
        if not isfinite(<float>total if self.plan.kernels.itemsize == 4 else total):
            return False
        cdef double correction = sqrt(1 - pow(0.999, count))
        self.adam = AdamStep(self.rate * correction / (1 - pow(0.9, count)), 1e-8 * correction,
                             1.0 / (driver.batch.total * self.n_passes), self.decay, False)
        finish(&driver.p.team, adam_task, driver, self.plan.n_panels, self.work(driver))
        self.steps[0] += 1
        for j in range(self.plan.n_outputs):
            driver.errors[j] += tallies[j].error / self.n_passes
            # The likeliest noise, as a moving average over about fifty steps.
            if driver.known_std.cells.data == NULL and self.loss != CROSS_ENTROPY:
                self.levels[j] = max(1e-12, self.levels[j] * (
                    1 + max(1 / (count + 0.01), 0.02) * tallies[j].excess / tallies[j].share
                ))
        return True
