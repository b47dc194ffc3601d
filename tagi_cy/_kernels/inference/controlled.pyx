"""Gaussian inputs through a float64 plan, to a tolerance.

At the mean parameters, the units z of the slot that `approach` chooses, the head, have exact
moments. With G the gains from there to the outputs, G z is the control of a cubature. The points
are turned to lie most evenly along the network's gradients. They pass the plan's float32 `twin`, if
pilot points show that its rounding does not matter.
"""

from libc.math cimport isfinite, sqrt
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

from tagi_cy._kernels.core.arrays cimport (
    Table, copy_rows, from_row, of_point, read, slot_table, stack_of, table_of, write,
)
from tagi_cy._kernels.core.operation cimport Operation, Panel
from tagi_cy._kernels.core.plan cimport aligned_zeros
from tagi_cy._kernels.core.product cimport multiply
from tagi_cy._kernels.core.state cimport Draws, nothing, rows_of
from tagi_cy._kernels.core.workspace cimport (
    BOTH_MODES, COVARIANCE, INPUT_COVARIANCE, JACOBIAN, UNCERTAIN_INPUTS, VARIANCES, Arena, Needs,
    borrow, cached_rows, lanes_for, run_lanes, size_of, take,
)
from tagi_cy._kernels.inference.approach cimport approach_for, covariance_work, forward_sweeps
from tagi_cy._kernels.inference.branches cimport BAND, make_whole
from tagi_cy._kernels.inference.cubature cimport (
    INPUTS, PILOT, PRINCIPAL, REPLICATES, Batch, aim, lay_out, next_points, refine, row,
    square_root, take_matrix,
)
from tagi_cy._kernels.inference.exactness cimport uncertain_operations
from tagi_cy._kernels.inference.jacobian cimport copy_gains, store, sweep
from tagi_cy._kernels.inference.predict cimport calibrate
from tagi_cy._kernels.inference.twin cimport (
    attach_twin, forward_twin, rounding_is_harmless, twin_bytes, wipe,
)
from tagi_cy._kernels.simd.table cimport EXACT, corner, subkey, transposed

cnp.import_array()

cdef enum:
    PILOT_POINTS = BAND
    # The least points of each term.
    INPUT_POINTS = 16 * REPLICATES
    PARAMETER_POINTS = 2 * REPLICATES
    # Keys of the random draws.
    POINTS_KEY = 1
    LAYERS_KEY = 2
    PARAMETERS_KEY = 3


cdef inline Matrix means_in(const Pass* p, int slot) noexcept nogil:
    return rows_of(p, &p.slots[slot], p.slots[slot].mean)


cdef inline Matrix innovations_in(const Pass* p, int slot) noexcept nogil:
    return rows_of(p, &p.slots[slot], p.slots[slot].innovation)


cdef inline void copy(Matrix source, Matrix target, Py_ssize_t rows, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(rows):
        memcpy(row(target, i), row(source, i), 8 * n)


cdef void times_root(
    const Lane* lane, Matrix rows, Py_ssize_t n, bint back, Matrix start, Matrix out
) noexcept nogil:
    """out = start + rows root, which turns points into inputs, or `back` with rootᵀ, which turns
    gradients by the inputs into those by the points. `start` is one row, or nothing."""
    cdef Py_ssize_t width = lane.cubature.n_inputs, i
    if lane.is_dense:
        multiply(lane.p.kernels, n, width, width, rows,
                 transposed(lane.root) if back else lane.root, out, start)
        return
    for i in range(n):
        if start.data == NULL:
            lane.p.kernels.scale(width, lane.root.data, 1, row(rows, i), row(out, i), False)
        else:
            lane.p.kernels.add_product(width, start.data, row(rows, i), lane.root.data, row(out, i))


cdef void forward_points(Plan plan, Lane* lane, const Batch* batch, bint rounded) noexcept nogil:
    """At the mean parameters. A variational layer draws anew for each point. If they are `rounded`
    to float32, only the head's slot and the output's are filled."""
    cdef Pass* p = lane.p
    cdef uint64_t key = subkey(LAYERS_KEY, batch.term)
    p.slots, p.rows = lane.bare, batch.rows
    p.draws = Draws(key, key, batch.first, batch.rows, False)
    times_root(lane, batch.points, p.rows, False, lane.centre, means_in(p, 0))
    if rounded:
        forward_twin(<Plan>(<Refinement*>lane.job).single, lane.single, p, lane.head)
    else:
        plan.forward(p, plan.output)


cdef void draw_units(Operation operation, Lane* lane, uint64_t key, double sign) noexcept nogil:
    """Given its inputs, a dense layer's outputs are independent Gaussians. Without a sign they are
    left at their means, with the variances in the whole slot."""
    cdef Pass* p = lane.p
    cdef Slot* target = &p.slots[operation.target]
    cdef Py_ssize_t n = p.rows * target.row_step // 8
    target.var = lane.whole[operation.target].var
    operation.forward(p)
    if sign:
        p.kernels.normals(0, n, key, sign, target.innovation)
        p.kernels.add_noise(n, <double*>target.mean, <double*>target.var,
                            <double*>target.innovation, <double*>target.mean)
    target.var = NULL


cdef void draw_weights(
    Plan plan, Operation operation, Pass* p, uint64_t key, double sign
) noexcept nogil:
    """Where units share their weights, each row takes a draw of those."""
    cdef Slot* source = &p.slots[operation.source]
    cdef Slot* target = &p.slots[operation.target]
    cdef Slot given = source[0], result = target[0]
    cdef Py_ssize_t rows = p.rows, i, k
    cdef char* mean = p.mean
    cdef double* drawn
    cdef Panel* panel
    p.mean, p.rows = p.gradient, 1
    for i in range(rows):
        for k in range(plan.n_panels):
            panel = &plan.panels[k]
            if panel.operation == <void*>operation:
                drawn = <double*>(p.gradient + panel.offset)
                p.kernels.normals(0, panel.size // 8, subkey(subkey(key, i), k), sign, drawn)
                p.kernels.add_noise(panel.size // 8, <double*>(mean + panel.offset),
                                    <double*>(p.var + panel.offset), drawn, drawn)
        source.mean = given.mean + i * given.row_step
        target.mean = result.mean + i * result.row_step
        operation.forward(p)
    p.mean, p.rows, source.mean, target.mean = mean, rows, given.mean, result.mean


cdef void forward_drawn(Plan plan, Lane* lane, const Batch* batch, double sign) noexcept nogil:
    """At one draw of the parameters for each row, or at its opposite. A last dense layer is not
    drawn: half its variance is added to the batch's own."""
    cdef Refinement* job = <Refinement*>lane.job
    cdef Pass* p = lane.p
    cdef Matrix var = rows_of(p, &lane.whole[plan.output], lane.whole[plan.output].var)
    cdef uint64_t key
    cdef Py_ssize_t i, j
    cdef int k
    for k in range(plan.output):
        key = subkey(subkey(PARAMETERS_KEY, batch.first), k)
        if not job.uncertain[k + 1]:
            (<Operation>plan.steps[k]).forward(p)
        elif not (<Operation>plan.steps[k]).is_plain:
            draw_weights(plan, <Operation>plan.steps[k], p, key, sign)
        elif k + 1 < plan.output:
            draw_units(<Operation>plan.steps[k], lane, key, sign)
        else:
            draw_units(<Operation>plan.steps[k], lane, key, 0)
            for i in range(p.rows):
                for j in range(plan.n_outputs):
                    row(batch.own, i)[j] += row(var, i)[j] / 2


cdef void lack_of_fit(Plan plan, Lane* lane, Matrix added) noexcept nogil:
    """What the calibration adds to the predicted variance, at the inputs in slot 0."""
    cdef const double* table = (<Refinement*>lane.job).calibration
    cdef Pass* p = lane.p
    cdef Table var = slot_table(p, plan.output, lane.whole[plan.output].var)
    cdef Py_ssize_t size = plan.n_outputs, i, j
    memset(added.data, 0, p.rows * added.row_step)
    if table == NULL:
        return
    p.slots = lane.whole
    memset(p.slots[0].var, 0, p.rows * p.slots[0].row_step)
    plan.forward(p, plan.output)
    for i in range(p.rows):
        for j in range(size):
            row(added, i)[j] = -read(var, i, j)
    calibrate(table, p, &p.slots[plan.output])
    for i in range(p.rows):
        for j in range(size):
            row(added, i)[j] += read(var, i, j)
    p.slots = lane.bare


cdef inline void take_outputs(Plan plan, const Lane* lane, Matrix out) noexcept nogil:
    cdef Matrix values = means_in(lane.p, plan.output)
    cdef Py_ssize_t i, j
    for i in range(lane.p.rows):
        for j in range(plan.n_outputs):
            row(out, i)[j] = row(values, i)[j] - row(lane.cubature.mean, 0)[j]


cdef void take_both(Plan plan, const Lane* lane, Matrix values, Matrix controls) noexcept nogil:
    cdef Pass* p = lane.p
    take_outputs(plan, lane, values)
    multiply(p.kernels, p.rows, plan.n_outputs, p.slots[lane.head].width, means_in(p, lane.head),
             transposed(lane.gains), controls, lane.offset)


cdef bint twin_serves(Plan plan, Plan single, Lane* lane) noexcept nogil:
    """At the pilot points, which have just passed the plan."""
    cdef Batch* batch = &lane.cubature.batch
    take_both(plan, lane, batch.values, batch.controls)
    forward_points(plan, lane, batch, True)
    take_both(plan, lane, batch.spread, batch.own)
    cdef bint harmless = rounding_is_harmless(&lane.cubature)
    memset(batch.spread.data, 0, batch.rows * batch.spread.row_step)
    if not harmless:
        wipe(lane.single, single.n_steps, batch.rows)
    return harmless


cdef void evaluate_plan(Plan plan, Lane* lane, const Batch* batch) noexcept nogil:
    cdef Pass* p = lane.p
    cdef Py_ssize_t i, j
    forward_points(plan, lane, batch, batch.term == INPUTS and lane.is_single)
    if batch.term == INPUTS:
        take_both(plan, lane, batch.values, batch.controls)
        return
    take_outputs(plan, lane, batch.controls)
    lack_of_fit(plan, lane, batch.own)
    forward_drawn(plan, lane, batch, 1)
    take_outputs(plan, lane, batch.values)
    forward_drawn(plan, lane, batch, -1)
    take_outputs(plan, lane, batch.spread)
    for i in range(p.rows):
        for j in range(plan.n_outputs):
            row(batch.spread, i)[j] = (row(batch.values, i)[j] - row(batch.spread, i)[j]) / 2
            row(batch.values, i)[j] -= row(batch.spread, i)[j]


cdef bint evaluate(void* lane, const Batch* batch) noexcept nogil:
    evaluate_plan(<Plan>(<Refinement*>(<Lane*>lane).job).tables.plan, <Lane*>lane, batch)
    return not (<Lane*>lane).p.team.cancellation.stop


cdef void orthonormalise(Matrix given, Py_ssize_t width, Matrix out) noexcept nogil:
    """By Gram and Schmidt. A row that the earlier ones nearly span becomes zero."""
    cdef Py_ssize_t k, earlier, i
    cdef double overlap, before, after
    cdef double* own
    for k in range(PRINCIPAL):
        own, before, after = row(given, k), 0, 0
        for i in range(width):
            before += own[i] * own[i]
        for earlier in range(k):
            overlap = 0
            for i in range(width):
                overlap += own[i] * row(out, earlier)[i]
            for i in range(width):
                own[i] -= overlap * row(out, earlier)[i]
        for i in range(width):
            after += own[i] * own[i]
        after = 1 / sqrt(after) if after > 1e-8 * before and isfinite(after) else 0
        for i in range(width):
            row(out, k)[i] = own[i] * after if after else 0


cdef inline Py_ssize_t pilot_output(Py_ssize_t point, Py_ssize_t size) noexcept nogil:
    return point % size if size < PILOT_POINTS else point * size // PILOT_POINTS


cdef void find_principal(Plan plan, Lane* lane) noexcept nogil:
    """The leading eigenvectors of Σ g gᵀ, by two steps of subspace iteration. Each g is one
    output's gradient at one pilot point, over that output's std. The control's is added to it, for
    an output that moves only in a tail."""
    cdef Pass* p = lane.p
    cdef Cubature* c = &lane.cubature
    cdef Matrix seeds = innovations_in(p, plan.output)
    cdef double* var = <double*>lane.whole[plan.output].var
    cdef Py_ssize_t width = plan.n_inputs, i, j, k
    next_points(c, PILOT, 0, PILOT_POINTS)
    forward_points(plan, lane, &c.batch, False)
    memset(seeds.data, 0, PILOT_POINTS * seeds.row_step)
    for i in range(PILOT_POINTS):
        j = pilot_output(i, plan.n_outputs)
        row(seeds, i)[j] = 1 / sqrt(max(var[j], 1e-200))
    plan.backward(p, plan.output)
    times_root(lane, innovations_in(p, 0), PILOT_POINTS, True, nothing(), lane.gradients)
    for i in range(PILOT_POINTS):
        j = pilot_output(i, plan.n_outputs)
        for k in range(width):
            row(lane.gradients, i)[k] += row(seeds, i)[j] * row(c.cross, j)[k]
    copy(lane.gradients, c.principal, PRINCIPAL, width)
    for _ in range(2):
        multiply(p.kernels, PRINCIPAL, PILOT_POINTS, width, c.principal, transposed(lane.gradients),
                 lane.overlaps, nothing())
        multiply(p.kernels, PRINCIPAL, width, PILOT_POINTS, lane.overlaps, lane.gradients,
                 lane.turned, nothing())
        orthonormalise(lane.turned, width, c.principal)
    for i in range(PRINCIPAL):
        for j in range(width):
            row(c.opposite, j)[i] = -row(c.principal, i)[j]


cdef void read_point(Plan plan, Refinement* job, Lane* lane, Py_ssize_t point) noexcept nogil:
    cdef Pass* p = lane.p
    cdef Py_ssize_t width = plan.n_inputs, i
    p.slots, p.rows, p.covariance.row = lane.whole, 1, 0
    copy_rows(job.tables.mean_in, point, NULL, Table(lane.centre, 8), 1, width)
    copy(lane.centre, means_in(p, 0), 1, width)
    copy_rows(job.tables.var_in, point, NULL, slot_table(p, 0, p.slots[0].var), 1, width)
    for i in range(0 if lane.is_dense else width):
        row(lane.root, 0)[i] = sqrt((<double*>p.slots[0].var)[i])
    if lane.is_dense and not lane.has_root:
        square_root(p.kernels, of_point(job.tables.cov_in, point), width, lane.root,
                    lane.cubature.spare)
        lane.has_root = job.tables.cov_in.step == 0


cdef void sweep_forwards(Plan plan, Lane* lane, int start, Matrix gains) noexcept nogil:
    """gains (Y, width) from the slot `start`, by a sweep for each of its units."""
    cdef Pass* p = lane.p
    cdef Py_ssize_t width = p.slots[start].width, done = 0
    while done < width:
        p.rows = min(width - done, lane.cubature.block)
        sweep(plan, p, 1, start, done, NULL)
        store(Table(innovations_in(p, plan.output), 8),
              Table(transposed(corner(gains, 0, done)), 8), p.rows, plan.n_outputs)
        done += p.rows


cdef void find_gains(Plan plan, Lane* lane) noexcept nogil:
    """From the points to the outputs, and from the head unless it is the outputs."""
    cdef Pass* p = lane.p
    cdef Cubature* c = &lane.cubature
    cdef Py_ssize_t size = plan.n_outputs, width = p.slots[lane.head].width, done = 0
    cdef Py_ssize_t forwards = forward_sweeps(plan, lane.head, width)
    copy_gains(plan, p, min(size, forwards, c.block))
    memset(lane.gains.data, 0, size * lane.gains.row_step)
    if forwards < size:
        sweep_forwards(plan, lane, 0, lane.gains)
        times_root(lane, lane.gains, size, True, nothing(), c.cross)
        if 0 < lane.head < plan.output:
            memset(lane.gains.data, 0, size * lane.gains.row_step)
            sweep_forwards(plan, lane, lane.head, lane.gains)
        return
    while done < size:
        p.rows = min(size - done, c.block)
        sweep(plan, p, 1, plan.output, done, NULL)
        times_root(lane, innovations_in(p, 0), p.rows, True, nothing(), corner(c.cross, done, 0))
        if lane.head < plan.output:
            copy(innovations_in(p, lane.head), corner(lane.gains, done, 0), p.rows, width)
        done += p.rows


cdef void control_moments(Plan plan, Refinement* job, Lane* lane, Py_ssize_t point) noexcept nogil:
    """The gains after the head, and the guess at the mean, are those of diagonal mode."""
    cdef Pass* p = lane.p
    cdef Cubature* c = &lane.cubature
    cdef Py_ssize_t size = plan.n_outputs, width = p.slots[lane.head].width, k
    for k in range(plan.first_random, plan.output):
        if (<Operation>plan.steps[k]).is_random:  # its gain still has draws
            memset(p.slots[k + 1].gain, 0, c.block * p.slots[k + 1].row_step)
    propagate.carry_covariance(plan, &job.tables, p, point, lane.head)
    make_whole(p, &p.slots[lane.head])
    plan.forward(p, plan.output, lane.head)
    copy(means_in(p, plan.output), c.mean, 1, size)
    find_gains(plan, lane)
    if lane.head == plan.output:
        copy(p.covariance.matrix, c.cov, size, size)
        return
    multiply(p.kernels, size, width, width, lane.gains, p.covariance.matrix, lane.half, nothing())
    multiply(p.kernels, size, size, width, lane.half, transposed(lane.gains), c.cov, nothing())
    multiply(p.kernels, 1, size, width, means_in(p, lane.head), transposed(lane.gains), lane.offset,
             nothing())
    for k in range(size):
        row(lane.offset, 0)[k] *= -1


cdef bint run_point(
    Plan plan, Refinement* job, Lane* lane, Py_ssize_t point, bint may_round
) noexcept nogil:
    cdef Pass* p = lane.p
    cdef Cubature* c = &lane.cubature
    cdef Py_ssize_t size = plan.n_outputs, i
    cdef int varies = 0
    cdef double error = 0
    read_point(plan, job, lane, point)
    for i in range(plan.n_inputs):
        varies |= (<double*>p.slots[0].var)[i] > 0
    cdef Approach approach = job.approaches[varies]
    lane.head, lane.is_single = approach.head, False
    p.var = job.parameter_var if approach.closed else job.zeros
    control_moments(plan, job, lane, point)
    p.var, p.rows = job.parameter_var, 1
    if approach.closed:
        lack_of_fit(plan, lane, c.batch.own)
        for i in range(size):
            row(c.cov, i)[i] += row(c.batch.own, 0)[i]
    else:
        if approach.takes_points:
            find_principal(plan, lane)
            lane.is_single = may_round and twin_serves(plan, <Plan>job.single, lane)
        else:
            memset(c.principal.data, 0, PRINCIPAL * c.principal.row_step)
            memset(c.opposite.data, 0, plan.n_inputs * c.opposite.row_step)
        if approach.takes_points or job.any_uncertain:
            error = refine(c, evaluate, lane, INPUT_POINTS * approach.takes_points,
                           PARAMETER_POINTS * job.any_uncertain)
    if lane.is_single and not isfinite(error):  # a point may have overflowed in float32 alone
        wipe(lane.single, (<Plan>job.single).n_steps, c.block)
        wipe(p, plan.n_steps, c.block)
        return run_point(plan, job, lane, point, False)
    p.slots, job.error[point] = lane.whole, error
    times_root(lane, c.cross, size, False, nothing(), lane.half)
    for i in range(size):
        write(job.tables.var, point, i, row(c.cov, i)[i])
    return (
        error >= 0 and isfinite(error)
        and copy_rows(Table(c.mean, 8), 0, NULL, from_row(job.tables.mean, point), 1, size)
        and copy_rows(Table(c.cov, 8), 0, NULL, of_point(job.tables.cov, point), size, size)
        and copy_rows(Table(transposed(lane.half), 8), 0, NULL,
                      of_point(job.tables.cross_cov, point), plan.n_inputs, size)
    )


cdef void point_task(void* job_, Py_ssize_t point, int thread) noexcept nogil:
    cdef Refinement* job = <Refinement*>job_
    if not job.tables.failed and not run_point(
        <Plan>job.tables.plan, job, &job.lanes[thread], point, job.single != NULL
    ):
        job.tables.failed = True


cdef Needs needs_of(
    Refinement* job, Plan plan, set uncertain, bint calibrated, bint refined, bint whole_input,
    int n_threads,
):
    """Chooses the job's approaches. It has its number of points."""
    job.approaches[0] = approach_for(plan, False, uncertain, calibrated, refined)
    job.approaches[1] = approach_for(plan, True, uncertain, calibrated, refined)
    cdef int covered = max(job.approaches[0].head, job.approaches[1].head)
    cdef Py_ssize_t block = max(cached_rows(plan, 256) // BAND, 2 if plan.is_plain else 1) * BAND
    cdef int uses = VARIANCES | UNCERTAIN_INPUTS | JACOBIAN | COVARIANCE | BOTH_MODES
    cdef int n_lanes = lanes_for(
        plan, n_threads, job.tables.n, covariance_work(plan, covered) + block * plan.work
    )
    return Needs(block, uses | INPUT_COVARIANCE * whole_input, n_lanes, n_threads,
                 not plan.is_plain, 0, covered)


cdef void lay_out_lanes(Arena* arena, Refinement* job, Plan plan, Needs needs):
    cdef Py_ssize_t width = plan.n_inputs, size = plan.n_outputs, i
    cdef Py_ssize_t widest = max(plan.widths[:needs.covered + 1])
    cdef Slot* slots = <Slot*>take(arena, needs.n_lanes * (plan.n_steps + 1) * sizeof(Slot))
    cdef Lane lane
    job.lanes = <Lane*>take(arena, needs.n_lanes * sizeof(Lane))
    job.uncertain, job.zeros = take(arena, plan.n_steps + 1), take(arena, plan.size)
    memset(&lane, 0, sizeof(lane))
    lane.job, lane.is_dense = job, (needs.uses & INPUT_COVARIANCE) != 0
    lane.cubature.kernels, lane.cubature.block = plan.kernels, needs.rows
    lane.cubature.n_inputs, lane.cubature.n_outputs, lane.cubature.lead = width, size, PRINCIPAL
    for i in range(needs.n_lanes):
        lay_out(arena, &lane.cubature)
        lane.centre, lane.offset = take_matrix(arena, 1, width), take_matrix(arena, 1, size)
        lane.centre.row_step = lane.offset.row_step = 0
        lane.root = take_matrix(arena, width if lane.is_dense else 1, width)
        lane.gains, lane.half = take_matrix(arena, size, widest), take_matrix(arena, size, widest)
        lane.gradients = take_matrix(arena, PILOT_POINTS, width)
        lane.overlaps = take_matrix(arena, PRINCIPAL, PILOT_POINTS)
        lane.turned = take_matrix(arena, PRINCIPAL, width)
        if arena.base != NULL:
            lane.bare = slots + i * (plan.n_steps + 1)
            job.lanes[i] = lane


cdef Py_ssize_t lanes_bytes(Plan plan, Needs needs):
    cdef Arena arena = Arena(NULL, 0)
    cdef Refinement job
    lay_out_lanes(&arena, &job, plan, needs)
    return arena.used


def scratch_bytes(
    Plan plan, cnp.ndarray parameter_var, bint calibrated, Py_ssize_t n, bint whole_input,
    int n_threads,
):
    cdef Refinement job
    cdef set uncertain = uncertain_operations(plan, parameter_var)
    job.tables.n = n
    cdef Needs needs = needs_of(&job, plan, uncertain, calibrated, True, whole_input, n_threads)
    return size_of(plan, needs) + twin_bytes(plan, needs) + lanes_bytes(plan, needs)


cdef Workspace prepare(
    Refinement* job, Plan plan, Plan single, bint whole_input, cnp.ndarray parameter_var,
    cnp.ndarray calibration, directions, double tolerance, int n_threads,
):
    """All of the job but its tables, of which it needs `n`. Without `directions` every point takes
    the closed form, exact or not. `single` is the float32 twin, or None."""
    cdef set uncertain = uncertain_operations(plan, parameter_var)
    cdef bint calibrated = bool(uncertain) and calibration is not None
    cdef Needs needs = needs_of(
        job, plan, uncertain, calibrated, directions is not None, whole_input, n_threads
    )
    cdef Workspace workspace = borrow(plan, needs)
    cdef Lane* lane
    cdef int i, k
    if workspace.extra is None:
        workspace.extra = aligned_zeros(lanes_bytes(plan, needs))
    cdef Arena arena = Arena(cnp.PyArray_BYTES(workspace.extra), 0)
    job.single = NULL if single is None else <void*>single
    if single is not None:
        attach_twin(workspace, single, needs)
    lay_out_lanes(&arena, job, plan, needs)
    job.tables.plan, job.parameter_var = <void*>plan, cnp.PyArray_BYTES(parameter_var)
    job.any_uncertain, job.calibration = bool(uncertain), NULL
    if calibrated:
        job.calibration = <double*>cnp.PyArray_DATA(calibration)
    for k in range(plan.n_steps + 1):
        job.uncertain[k] = k in uncertain
    for i in range(needs.n_lanes):
        lane = &job.lanes[i]
        lane.p, lane.whole = &workspace.lanes[i], workspace.lanes[i].slots
        if single is not None:
            lane.single = &workspace.twin.lanes[i]
        for k in range(plan.n_steps + 1):
            lane.bare[k] = lane.whole[k]
            lane.bare[k].var = lane.bare[k].second = NULL
        if directions is not None:
            aim(&lane.cubature, directions, tolerance, POINTS_KEY)
    return workspace


def propagate_within(
    Plan plan, Plan single, cnp.ndarray parameter_var, cnp.ndarray calibration, directions,
    double tolerance, cnp.ndarray mean_in, cnp.ndarray var_in, cnp.ndarray cov_in, cnp.ndarray mean,
    cnp.ndarray var, cnp.ndarray cov, cnp.ndarray cross_cov, cnp.ndarray error, int n_threads,
):
    """As `propagate` under the exact rule and full covariance, and with each point's `error`."""
    cdef Refinement job
    job.tables.n, job.error = len(mean_in), <double*>cnp.PyArray_DATA(error)
    job.tables.mean_in, job.tables.var_in = table_of(mean_in), table_of(var_in)
    job.tables.mean, job.tables.var = table_of(mean), table_of(var)
    job.tables.cov_in, job.tables.cov = stack_of(cov_in), stack_of(cov)
    job.tables.cross_cov = stack_of(cross_cov)
    cdef Workspace workspace = prepare(
        &job, plan, single, cov_in is not None, parameter_var, calibration, directions, tolerance,
        n_threads,
    )
    cdef double work = job.tables.n * (
        covariance_work(plan, workspace.needs.covered) + INPUT_POINTS * plan.work
    )
    return run_lanes(plan, workspace, EXACT, n_threads, point_task, &job, job.tables.n, work,
                     &job.tables.failed)
