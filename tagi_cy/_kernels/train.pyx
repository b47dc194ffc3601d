"""The epoch driver: forward, observe, backward and accumulate for each batch, then apply."""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

import numpy as np

from tagi_cy._kernels.arrays cimport Table, load_inputs, read, slot_table, table_of
from tagi_cy._kernels.noise cimport (
    Evidence, Fit, Level, Observations, learn_level, observe, start_levels,
)
from tagi_cy._kernels.operations cimport Operation, Panel
from tagi_cy._kernels.plan cimport Plan
from tagi_cy._kernels.state cimport Pass, Slot
from tagi_cy._kernels.table cimport Rule, StepSize, count_blocks, round_up
from tagi_cy._kernels.team cimport Pace, Team, Watch, begin_step, finish, member, run
from tagi_cy._kernels.workspace cimport (
    TRAINING, VARIANCES, Workspace, borrow, give_back, training_block,
)

cnp.import_array()

cdef enum:
    CHUNK = 256  # a larger batch is summed in pieces, so the workspace does not grow with it

cdef struct Driver:
    void* plan
    Pass* p          # the rows in hand, followed by views of their blocks
    Py_ssize_t first, block, n_blocks
    bint completes   # whether these rows are the last of their batch
    Table x
    Observations data
    cnp.int64_t* order
    char* sums       # for each block, a Fit and each output's Evidence
    Py_ssize_t sums_step
    Panel* panels
    StepSize* sizes  # one for each panel
    double* errors   # this epoch's sum of squared residuals, for each output
    double damping, trust
    Pace* pace
    int n_threads


cdef inline Fit* fit_of(const Driver* driver, Py_ssize_t block) noexcept nogil:
    return <Fit*>(driver.sums + block * driver.sums_step)


cdef inline Evidence* evidence_of(const Driver* driver, Py_ssize_t block) noexcept nogil:
    return <Evidence*>(fit_of(driver, block) + 1)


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


cdef void block_task(void* job, Py_ssize_t index, int thread) noexcept nogil:
    """Forward, observe and backward, for one block of rows."""
    cdef Driver* driver = <Driver*>job
    cdef Pass* p = driver.p + 1 + index
    cdef Py_ssize_t first = driver.first + index * driver.block
    cdef int last = (<Plan>driver.plan).n_steps
    p.rows = min(driver.block, driver.p.rows - index * driver.block)
    p.team = driver.p.team if driver.n_blocks == 1 else member(&driver.p.team, thread)
    load_inputs(p, driver.x, first, driver.order)
    (<Plan>driver.plan).forward(p, last)
    observe(&driver.data, p, first, driver.order, fit_of(driver, index), evidence_of(driver, index))
    (<Plan>driver.plan).backward(p, last)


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
    p.kernels.update(n, p.mean + at, p.var + at, p.gradient + at, p.curvature + at, driver.damping,
                     driver.trust)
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

    Noisy residuals hide part of an overshoot, so the denominator's excess is counted twice.

    Variances must not collapse on evidence that the means were kept from using, so below a
    damping of ¼ they shrink less too.

    One row that halves no variance gets the published update unchanged.
    """
    cdef double length = 0, shrink = 0, total = fit.explained
    cdef Py_ssize_t i
    for i in range(plan.n_panels):
        length += driver.sizes[i].length
        total += driver.sizes[i].shrink
        shrink = max(shrink, driver.sizes[i].shrink)
    length += fit.resisted
    driver.damping = driver.trust = 1
    if length > fit.explained:
        driver.damping = fit.explained / (2 * length - fit.explained)
    driver.trust = min(1.0, 4 * driver.damping)
    if rows == 1 and driver.damping < 1 and (
        shrink <= 0.5 and hidden_units_are_mild(plan, driver.p)
    ):
        driver.damping = driver.trust = 1
    return isfinite(total + length)


cdef void add_blocks(Driver* driver) noexcept nogil:
    """Sum all blocks' sums into the first's. They are doubles throughout."""
    cdef double* total = <double*>driver.sums
    cdef Py_ssize_t block, i
    for block in range(1, driver.n_blocks):
        for i in range(driver.sums_step // 8):
            total[i] += (<double*>fit_of(driver, block))[i]


cdef bint step(Plan plan, Driver* driver, Py_ssize_t first, Py_ssize_t rows) noexcept nogil:
    """Condition on one batch. An interrupt or an overflow leaves the parameters as they were."""
    cdef Pass* p = driver.p
    cdef Py_ssize_t j, done = 0
    # One figure for both loops over the panels, so that each panel stays with its thread.
    cdef double panel_work = plan.size * (min(<Py_ssize_t>CHUNK, rows) + 8.0)
    p.team.n_threads = begin_step(driver.pace, driver.n_threads, 2 * plan.work * rows + panel_work)
    memset(driver.sums, 0, driver.n_blocks * driver.sums_step)
    while done < rows:
        p.rows = min(<Py_ssize_t>CHUNK, rows - done)
        p.continues = done > 0
        driver.first = first + done
        driver.completes = done + p.rows == rows
        run(&p.team, block_task, driver,
            1 if driver.n_blocks == 1 else count_blocks(p.rows, driver.block),
            2 * plan.work * p.rows)
        run(&p.team, accumulate_task, driver, plan.n_panels, panel_work)
        done += p.rows
    add_blocks(driver)
    if p.team.vigil.stop or not choose_damping(plan, driver, fit_of(driver, 0)[0], rows):
        return False
    finish(&p.team, apply_task, driver, plan.n_panels, panel_work)
    for j in range(plan.n_outputs):
        driver.errors[j] += evidence_of(driver, 0)[j].error
        if driver.data.known_std.cells.data == NULL:
            learn_level(&driver.data.levels[j], evidence_of(driver, 0)[j], rows)
    return True


cdef void guess_noise(Plan plan, Driver* driver, Py_ssize_t rows) noexcept nogil:
    """Give the noise levels that have seen no data a start, from the first rows."""
    cdef Py_ssize_t j
    for j in range(plan.n_outputs):
        if driver.data.levels[j].mean == 0:
            driver.p.rows = rows
            load_inputs(driver.p, driver.x, 0, driver.order)
            plan.forward(driver.p, plan.output)
            if not driver.p.team.vigil.stop:
                start_levels(&driver.data, driver.p, driver.order)
            return


cdef bint run_epoch(Plan plan, Driver* driver, Py_ssize_t n, Py_ssize_t batch_size) noexcept nogil:
    cdef Py_ssize_t first = 0, rows
    if driver.data.known_std.cells.data == NULL:
        guess_noise(plan, driver, min(batch_size, n, CHUNK))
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
    cdef Py_ssize_t held = min(batch_size, n, CHUNK)
    cdef Driver driver
    memset(&driver, 0, sizeof(driver))
    driver.plan = <void*>plan
    driver.block = training_block(plan, held)
    driver.n_blocks = count_blocks(held, driver.block)
    # Whole cache lines apart, as different threads write them.
    driver.sums_step = round_up(sizeof(Fit) + plan.n_outputs * sizeof(Evidence), 128)
    cdef Workspace workspace = borrow(plan, held, VARIANCES | TRAINING, 1 + driver.n_blocks)
    cdef bint shuffles = seed is not None
    cdef uint64_t key = mix(seed) if shuffles else 0
    cdef cnp.ndarray order = np.zeros(n, np.int64) if shuffles else rows
    cdef cnp.int64_t* chosen = NULL if rows is None else <cnp.int64_t*>cnp.PyArray_DATA(rows)
    cdef cnp.ndarray sizes = np.empty(plan.n_panels * sizeof(StepSize), np.uint8)
    cdef cnp.ndarray sums = np.empty(driver.n_blocks * driver.sums_step, np.uint8)
    cdef cnp.ndarray epoch_errors = np.empty(plan.n_outputs)
    cdef double* history = <double*>cnp.PyArray_DATA(errors)
    driver.p = workspace.lanes
    driver.pace, driver.n_threads = &workspace.pace, n_threads
    driver.x = table_of(x)
    driver.order = NULL if order is None else <cnp.int64_t*>cnp.PyArray_DATA(order)
    driver.panels = plan.panels
    driver.sizes = <StepSize*>cnp.PyArray_DATA(sizes)
    driver.errors = <double*>cnp.PyArray_DATA(epoch_errors)
    driver.sums = cnp.PyArray_BYTES(sums)
    driver.data.y = table_of(y)
    if known_std is not None:
        driver.data.known_std = table_of(known_std)
    driver.data.levels = <Level*>cnp.PyArray_DATA(levels)
    driver.data.output, driver.data.noise_output = plan.output, plan.noise_output

    cdef Watch watch = Watch()
    cdef Team team = watch.begin(n_threads, progress)
    workspace.begin(team, rule)
    driver.p.team = team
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
