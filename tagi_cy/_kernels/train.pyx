"""The epoch driver: forward, observe, backward and accumulate for each batch, then apply."""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

import numpy as np

from tagi_cy._kernels.arrays cimport Table, copy_rows, read, slot_table, table_of
from tagi_cy._kernels.noise cimport Evidence, Fit, Level, Observations, learn_levels, observe
from tagi_cy._kernels.operations cimport Operation, Panel
from tagi_cy._kernels.plan cimport Plan
from tagi_cy._kernels.state cimport Pass, Slot
from tagi_cy._kernels.table cimport Rule, StepSize
from tagi_cy._kernels.team cimport Watch, finish, run
from tagi_cy._kernels.workspace cimport TRAINING, VARIANCES, Workspace, borrow, give_back

cnp.import_array()

cdef enum:
    CHUNK = 256  # a larger batch is summed in pieces, so the workspace does not grow with it

import os
cdef double CAUTION = float(os.environ.get("CAUTION", 1))

cdef struct Driver:
    Pass* p
    Table x
    Observations data
    cnp.int64_t* order
    Panel* panels
    StepSize* sizes  # one for each panel
    double* errors   # this epoch's sum of squared residuals, for each output
    bint completes   # whether this piece is the last of its batch
    double damping


cdef inline uint64_t mix(uint64_t z) noexcept nogil:
    """SplitMix64's output function."""
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef void shuffle(
    const cnp.int64_t* rows, cnp.int64_t* order, Py_ssize_t n, uint64_t key
) noexcept nogil:
    """A permutation of `rows`, or of range(n), that depends on the key alone."""
    cdef Py_ssize_t i, j
    for i in range(n):
        j = mix(key + <uint64_t>i * 0x9E3779B97F4A7C15ULL) % <uint64_t>(i + 1)
        order[i] = order[j]
        order[j] = i if rows == NULL else rows[i]


cdef void accumulate_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Driver* driver = <Driver*>job
    cdef Pass* p = driver.p
    cdef Panel* panel = &driver.panels[index]
    (<Operation>panel.operation).accumulate(p, panel)
    if driver.completes:
        p.kernels.measure(
            panel.size // p.kernels.itemsize, p.var + panel.offset, p.gradient + panel.offset,
            p.curvature + panel.offset, &driver.sizes[index],
        )


cdef void apply_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Driver* driver = <Driver*>job
    cdef Pass* p = driver.p
    cdef Panel* panel = &driver.panels[index]
    cdef Py_ssize_t at = panel.offset, n = panel.size // p.kernels.itemsize
    p.kernels.update(n, p.mean + at, p.var + at, p.gradient + at, p.curvature + at, driver.damping)
    if panel.needs_squares:
        p.kernels.squares(n, p.mean + at, NULL, p.mean_square + at, NULL)


cdef bint hidden_units_are_mild(Plan plan, Pass* p) noexcept nogil:
    """Whether the one row of this pass shrinks no hidden variance by more than half."""
    cdef Slot* slot
    cdef int i
    cdef Py_ssize_t j
    for i in range(1, plan.output):
        slot = &p.slots[i]
        for j in range(slot.width):
            if (read(slot_table(p, i, slot.var), 0, j)
                    * read(slot_table(p, i, slot.precision), 0, j)) > 0.5:
                return False
    return True


cdef bint choose_damping(Plan plan, Driver* driver, Fit fit, Py_ssize_t rows) noexcept nogil:
    """Scale the summed step so that it does not overshoot; return False after an overflow.

    Conditioning on a whole batch solves (K + noise) α = residuals, where K is the outputs'
    covariance, and moves the parameters by V Jᵀ α. The published update takes α = residuals/D,
    as if K were diagonal. The multiple of that α which is nearest the solution is

        α·residuals / (α·K α + α·noise α),        with α·K α = Σ V gradient².
    """
    cdef double length = 0, shrink = 0, total = fit.explained
    cdef Py_ssize_t i
    for i in range(plan.n_panels):
        length += driver.sizes[i].length
        total += driver.sizes[i].shrink
        shrink = max(shrink, driver.sizes[i].shrink)
    length = CAUTION * length + fit.resisted
    driver.damping = 1
    if length > fit.explained and not (
        rows == 1 and shrink <= 0.5 and hidden_units_are_mild(plan, driver.p)
    ):
        driver.damping = fit.explained / length
    return isfinite(total + length)


cdef bint step(Plan plan, Driver* driver, Py_ssize_t first, Py_ssize_t rows) noexcept nogil:
    """Condition on one batch. An interrupt or an overflow leaves the parameters as they were."""
    cdef Pass* p = driver.p
    cdef Fit fit = Fit(0, 0)
    cdef Py_ssize_t j, done = 0
    memset(driver.data.evidence, 0, plan.n_outputs * sizeof(Evidence))
    while done < rows:
        p.rows = min(<Py_ssize_t>CHUNK, rows - done)
        p.continues = done > 0
        driver.completes = done + p.rows == rows
        copy_rows(driver.x, first + done, driver.order, slot_table(p, 0, p.slots[0].mean), p.rows,
                  plan.n_inputs)
        plan.forward(p, plan.n_steps)
        if p.team.vigil.stop:
            return False
        observe(&driver.data, p, first + done, driver.order, &fit)
        plan.backward(p, plan.n_steps)
        run(&p.team, accumulate_task, driver, plan.n_panels, plan.size * (p.rows + 8.0))
        done += p.rows
    if p.team.vigil.stop or not choose_damping(plan, driver, fit, rows):
        return False
    finish(&p.team, apply_task, driver, plan.n_panels, 12.0 * plan.size)
    if driver.data.known_std.cells.data == NULL:
        learn_levels(&driver.data, plan.n_outputs, rows)
    for j in range(plan.n_outputs):
        driver.errors[j] += driver.data.evidence[j].error
    return True


cdef bint run_epoch(Plan plan, Driver* driver, Py_ssize_t n, Py_ssize_t batch_size) noexcept nogil:
    cdef Py_ssize_t first = 0, rows
    while first < n:
        rows = min(batch_size, n - first)
        if not step(plan, driver, first, rows):
            return False
        first += rows
        driver.p.team.vigil.done += rows
    return True


def train(
    Plan plan, Rule rule, cnp.ndarray x, cnp.ndarray y, cnp.ndarray rows, cnp.ndarray known_std,
    cnp.ndarray levels, Py_ssize_t batch_size, cnp.ndarray errors, seed, uint64_t first_epoch,
    progress, int n_threads,
):
    """Run an epoch for each row of `errors`, and return whether all were free of overflow.

    A finished epoch's row gets its sums of squared residuals; the others are left alone.
    `rows` selects the rows of x, y and known_std to use. With a seed they are shuffled.
    """
    cdef Py_ssize_t n = len(x if rows is None else rows), n_epochs = len(errors), epoch = 0
    cdef Workspace workspace = borrow(plan, min(batch_size, n, CHUNK), VARIANCES | TRAINING, 1)
    cdef bint shuffles = seed is not None
    cdef uint64_t key = mix(seed) if shuffles else 0
    cdef cnp.ndarray order = np.zeros(n, np.int64) if shuffles else rows
    cdef cnp.int64_t* chosen = NULL if rows is None else <cnp.int64_t*>cnp.PyArray_DATA(rows)
    cdef cnp.ndarray sizes = np.empty(plan.n_panels * sizeof(StepSize), np.uint8)
    cdef cnp.ndarray evidence = np.empty(plan.n_outputs * sizeof(Evidence), np.uint8)
    cdef cnp.ndarray sums = np.empty(plan.n_outputs)
    cdef double* history = <double*>cnp.PyArray_DATA(errors)
    cdef Driver driver
    memset(&driver, 0, sizeof(driver))
    driver.p = workspace.lanes
    driver.x = table_of(x)
    driver.order = NULL if order is None else <cnp.int64_t*>cnp.PyArray_DATA(order)
    driver.panels = plan.panels
    driver.sizes = <StepSize*>cnp.PyArray_DATA(sizes)
    driver.errors = <double*>cnp.PyArray_DATA(sums)
    driver.data.y = table_of(y)
    if known_std is not None:
        driver.data.known_std = table_of(known_std)
    driver.data.levels = <Level*>cnp.PyArray_DATA(levels)
    driver.data.evidence = <Evidence*>cnp.PyArray_DATA(evidence)
    driver.data.output, driver.data.noise_output = plan.output, plan.noise_output

    cdef Watch watch = Watch()
    workspace.begin(watch.begin(n_threads, progress), rule)
    with nogil:
        plan.square_weights(driver.p, False)
        while epoch < n_epochs:
            if shuffles:
                shuffle(chosen, driver.order, n, mix(key + first_epoch + epoch))
            memset(driver.errors, 0, 8 * plan.n_outputs)
            if not run_epoch(plan, &driver, n, batch_size):
                break
            memcpy(history + epoch * plan.n_outputs, driver.errors, 8 * plan.n_outputs)
            epoch += 1
    watch.end()
    if epoch == n_epochs:
        give_back(plan, workspace)
    return epoch == n_epochs
