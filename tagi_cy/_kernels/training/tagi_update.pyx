"""TAGI's learner: condition the parameters on each batch, by equations 4 and 5."""

cimport cython
cimport numpy as cnp
from libc.math cimport isfinite
from libc.string cimport memset

from tagi_cy._kernels.core.arrays cimport load_inputs, read, slot_table
from tagi_cy._kernels.core.operation cimport Panel
from tagi_cy._kernels.core.parallel cimport finish
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass, Slot
from tagi_cy._kernels.core.workspace cimport VARIANCES
from tagi_cy._kernels.ops.noise cimport (
    Level, Observations, add_first_errors, learn_level, observe_outputs, start_level,
)
from tagi_cy._kernels.simd.table cimport (
    EVIDENCE, EXPLAINED, RESISTED, SQUARE, SQUARED_ERROR, SQUARE_VAR, StepSize,
)
from tagi_cy._kernels.training.train cimport Driver, Learner, add_over_ranks, choose_rows

cnp.import_array()

cdef enum:
    FIRST_ROWS = 256  # at most this many give the noise its first guess


cdef void apply_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Driver* driver = <Driver*>job
    cdef Pass* p = driver.p
    cdef Panel* panel = &(<Plan>driver.plan).panels[index]
    cdef Py_ssize_t at = panel.offset, n = panel.size // p.kernels.itemsize
    p.kernels.update_parameters(
        n, p.mean + at, p.var + at, p.gradient + at, p.curvature + at,
        (<TagiUpdate>driver.learner).damping, (<TagiUpdate>driver.learner).trust,
    )
    if panel.needs_squares:
        p.kernels.squares(n, p.mean + at, NULL, p.mean_square + at, NULL)


cdef bint hidden_units_are_mild(Plan plan, Driver* driver) noexcept nogil:
    """Whether the one row of this batch shrinks no hidden variance by more than half."""
    cdef Pass* p = driver.p
    cdef Slot* slot
    cdef int i
    cdef Py_ssize_t j
    cdef double harsh = 0
    for i in range(1, plan.output if driver.batch.rows else 0):
        slot = &p.slots[i]
        for j in range(slot.width if slot.precision != NULL else 0):
            harsh += (read(slot_table(p, i, slot.var), 0, j)
                      * read(slot_table(p, i, slot.precision), 0, j)) > 0.5
    add_over_ranks(driver, &harsh, 1, 8)
    return harsh == 0


@cython.final
cdef class TagiUpdate(Learner):
    """Its sums are the outputs' `Evidence`, and its scratch each panel's StepSize."""

    cdef cnp.ndarray levels
    cdef Observations data
    cdef double damping, trust

    def __init__(self, Plan plan, cnp.ndarray levels):
        self.plan, self.levels = plan, levels
        self.uses, self.n_passes, self.replicas = VARIANCES, 1, 1
        self.n_vectors = self.n_summed = 2
        self.n_sums = EVIDENCE * plan.n_outputs
        self.data.levels = <Level*>cnp.PyArray_DATA(levels)
        self.data.output, self.data.noise_output = plan.output, plan.noise_output

    cdef Py_ssize_t scratch_size(self, Py_ssize_t held) noexcept:
        return max(self.plan.n_panels * <int>sizeof(StepSize) // 8, self.plan.n_outputs + 1)

    cdef void begin_call(self, Driver* driver) noexcept nogil:
        self.data.y, self.data.known_std = driver.y, driver.known_std
        driver.p.gradient, driver.p.curvature = driver.vectors, driver.vectors + self.plan.size
        self.plan.square_weights(&driver.p.team, driver.p, False)

    cdef void begin_step(self, Driver* driver) noexcept nogil:
        cdef Py_ssize_t j
        if driver.batch.first == 0 and self.data.known_std.cells.data == NULL:
            for j in range(self.plan.n_outputs):
                if self.data.levels[j].mean == 0:
                    self.guess_noise(driver)
                    return

    cdef void guess_noise(self, Driver* driver) noexcept nogil:
        cdef Py_ssize_t width = self.plan.n_outputs, j
        cdef Py_ssize_t rows = min(driver.batch.rows, driver.held, FIRST_ROWS - driver.batch.before)
        cdef double* totals = driver.scratch
        memset(totals, 0, 8 * (width + 1))
        if rows > 0:
            choose_rows(driver, 0, rows)
            load_inputs(driver.p, driver.x, 0, driver.chosen)
            self.plan.forward(driver.p, self.plan.output)
            if not driver.p.team.cancellation.stop:
                add_first_errors(&self.data, driver.p, driver.chosen, totals)
                totals[width] = rows
        add_over_ranks(driver, totals, width + 1, 8)
        for j in range(width if totals[width] else 0):
            start_level(&self.data.levels[j], totals[j] / totals[width])

    cdef void observe(self, Driver* driver, Pass* p, Py_ssize_t first, double* sums) noexcept nogil:
        self.plan.forward(p, self.plan.n_steps)
        observe_outputs(&self.data, p, driver.chosen + first, sums)

    cdef void inspect(self, Driver* driver, Py_ssize_t index) noexcept nogil:
        cdef Pass* p = driver.p
        cdef Panel* panel = &self.plan.panels[index]
        p.kernels.measure(
            panel.size // p.kernels.itemsize, p.var + panel.offset, p.gradient + panel.offset,
            p.curvature + panel.offset, driver.batch.total == 1, <StepSize*>driver.scratch + index,
        )

    cdef bint choose_damping(self, Driver* driver, const double* evidence) noexcept nogil:
        """Scale the summed step so that it does not overshoot; return False after an overflow.

        Conditioning on a whole batch solves (K + noise) α = residuals, where K is the outputs'
        covariance, and moves the parameters by V Jᵀ α. The published update takes
        α = residuals/D, as if K were diagonal. The multiple of that α nearest the solution is

            α·residuals / (α·K α + α·noise α),        with α·K α = Σ V gradient².

        Noisy residuals hide part of an overshoot, so the denominator's excess is counted twice.

        Variances must not collapse on evidence that the means were kept from using, so below a
        damping of ¼ they shrink less too.

        One row that halves no variance gets the published update unchanged.
        """
        cdef StepSize* sizes = <StepSize*>driver.scratch
        cdef double length = 0, shrink = 0, explained = 0
        cdef Py_ssize_t width = self.plan.n_outputs, i
        for i in range(width):
            explained += evidence[EXPLAINED * width + i]
            length += evidence[RESISTED * width + i]
        for i in range(self.plan.n_panels):
            length += sizes[i].length
            shrink = max(shrink, sizes[i].shrink)
        self.damping = 1
        if length > explained:
            self.damping = explained / (2 * length - explained)
        self.trust = min(1.0, 4 * self.damping)
        if driver.batch.total == 1 and self.damping < 1 and (
            shrink <= 0.5 and hidden_units_are_mild(self.plan, driver)
        ):
            self.damping = self.trust = 1
        return isfinite(length + explained)

    cdef bint apply(self, Driver* driver, const double* sums) noexcept nogil:
        cdef Py_ssize_t width = self.plan.n_outputs, j
        if not self.choose_damping(driver, sums):
            return False
        finish(&driver.p.team, apply_task, driver, self.plan.n_panels, driver.panel_work)
        for j in range(width):
            driver.errors[j] += sums[SQUARED_ERROR * width + j]
        for j in range(width if self.data.known_std.cells.data == NULL else 0):
            learn_level(&self.data.levels[j], sums[SQUARE * width + j],
                        sums[SQUARE_VAR * width + j], driver.batch.total)
        return True
