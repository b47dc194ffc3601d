"""The mean and variance of dy/dx under uncertain parameters, through a float64 plan.

A unit z and its derivative ż by one input are taken as jointly Gaussian, and units as independent,
as in diagonal mode. That is exact for one hidden layer. Since cov(z, ż) is half the derivative of
var(z), the mean of ż is the derivative of the predicted mean at any depth.

Forwards, each point has a row for z, and for each input a pair of rows for z + h ż and z − h ż.
A linear operation's ordinary forward pass moves those rows on, and the three variances hold var(z),
cov(z, ż) and var(ż).

Backwards gives only the mean, but in one sweep for each output. Innovations are then derivatives
by the units' means, and precisions by their variances.
"""

cimport numpy as cnp
from libc.math cimport fabs, isfinite
from libc.string cimport memcpy, memset

from tagi_cy._kernels.core.arrays cimport (
    Stack, Table, copy_rows, of_point, slot_table, stack_of, table_of, write,
)
from tagi_cy._kernels.core.operation cimport Operation, pass_on, repeat_gains
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass, Slot, row_of
from tagi_cy._kernels.core.workspace cimport (
    JACOBIAN, KEEPS_MOMENT_DERIVATIVES, UNCERTAIN_INPUTS, VARIANCES, Needs, Workspace, block_rows,
    borrow, cached_rows, lanes_for, run_lanes,
)
from tagi_cy._kernels.inference.groups cimport back_through_groups, fan_through_groups
from tagi_cy._kernels.inference.jacobian cimport chain_gains, sweep_rows
from tagi_cy._kernels.ops.normalise cimport Normalisation
from tagi_cy._kernels.simd.table cimport (
    COV_BY_COV, COV_BY_SLOPE, EXACT, GAIN, GAIN_BY_COV, VAR_BY_BOTH, VAR_BY_COVS, VAR_BY_SLOPES,
    VAR_BY_VAR, count_blocks,
)

cnp.import_array()

cdef struct Job:
    void* plan
    Pass* lanes
    Py_ssize_t n, block, room
    Py_ssize_t directions, n_fans  # forwards: the inputs in one task, and the tasks of a block
    Table x
    Stack result
    bint variance, failed

cdef struct Fan:
    # The rows of one task: its points, and then for each of those a pair for each direction.
    Py_ssize_t points, first_input, directions


cdef inline double* factors_of(const Slot* slot, Py_ssize_t point) noexcept nogil:
    """Its moment derivatives, whose kinds are as far apart as all points' rows are long."""
    return row_of(slot, slot.moment_derivatives, point)


cdef void back_through_activation(
    Slot* source, Slot* target, Py_ssize_t rows, Py_ssize_t points
) noexcept nogil:
    cdef Py_ssize_t n = points * source.row_step // 8, j
    cdef double* factors = factors_of(target, 0)
    cdef double* by_mean = <double*>target.innovation
    cdef double* by_var = <double*>target.precision
    cdef double* to_mean = <double*>source.innovation
    cdef double* to_var = <double*>source.precision
    if not source.reached:
        memset(to_mean, 0, rows * source.row_step)
        memset(to_var, 0, rows * source.row_step)
    for _ in range(rows // points):
        for j in range(n):
            to_mean[j] += (factors[GAIN * n + j] * by_mean[j]
                           + 2 * factors[COV_BY_SLOPE * n + j] * by_var[j])
        for j in range(n):
            to_var[j] += (0.5 * factors[GAIN_BY_COV * n + j] * by_mean[j]
                          + factors[COV_BY_COV * n + j] * by_var[j])
        by_mean, by_var, to_mean, to_var = by_mean + n, by_var + n, to_mean + n, to_var + n


cdef void back_through_weights(Operation operation, Pass* p, Py_ssize_t points) noexcept nogil:
    """var = V (m² + s) + W² s, and `backward` leaves out V. With V in the place of W it gives
    u = Vᵀ precision, which adds 2 m u to the innovations and u to the precisions."""
    cdef Slot* source = &p.slots[operation.source]
    cdef Slot* target = &p.slots[operation.target]
    cdef Slot own_source = source[0], own_target = target[0]
    cdef char* means = p.mean
    cdef Py_ssize_t n = points * source.row_step // 8, copy, j
    operation.backward(p)
    source.innovation, source.precision, source.reached = source.square, NULL, False
    target.innovation, p.mean = target.precision, p.var
    operation.backward(p)
    source[0], target[0], p.mean = own_source, own_target, means
    pass_on(p, p.rows * source.row_step // 8, source.square, source.precision, True)
    for copy in range(p.rows // points):
        for j in range(n):
            (<double*>source.innovation)[copy * n + j] += (
                2 * (<double*>source.mean)[j] * (<double*>source.square)[copy * n + j]
            )


cdef inline bint normalises(Operation operation) noexcept nogil:
    return operation.linearised and operation.keeps_extra


cdef void step_back(Operation operation, Pass* p, Py_ssize_t points) noexcept nogil:
    cdef Slot* source = &p.slots[operation.source]
    if operation.activates and source.var != NULL:
        back_through_activation(source, &p.slots[operation.target], p.rows, points)
    elif operation.has_parameters:
        back_through_weights(operation, p, points)
    elif normalises(operation) and source.var != NULL:
        back_through_groups(<Normalisation>operation, p, points)
    else:
        operation.backward(p)


cdef void backward_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = &job.lanes[thread]
    cdef Slot* inputs = &p.slots[0]
    cdef Py_ssize_t first = index * job.block
    cdef void* step
    cdef int i
    p.rows = min(job.block, job.n - first)
    if not copy_rows(job.x, first, NULL, slot_table(p, 0, inputs.mean), p.rows, inputs.width):
        job.failed = True
    (<Plan>job.plan).forward(p, (<Plan>job.plan).output)
    for i in range((<Plan>job.plan).output):
        step = (<Plan>job.plan).steps[i]
        if (<Operation>step).activates and p.slots[(<Operation>step).source].var != NULL:
            (<Operation>step).differentiate(p, p.rows)
    if not chain_gains(<Plan>job.plan, p, job.room, job.result, first, step_back):
        job.failed = True


cdef inline Py_ssize_t pair_row(Fan fan, Py_ssize_t point, Py_ssize_t direction) noexcept nogil:
    return fan.points + 2 * (point * fan.directions + direction)


cdef double stride_at(const Pass* p, Py_ssize_t point) noexcept nogil:
    """h. Any would do, and one on the scale of the inputs loses the fewest digits."""
    cdef double* x = row_of(&p.slots[0], p.slots[0].mean, point)
    cdef double stride = 1
    cdef Py_ssize_t j
    for j in range(p.slots[0].width):
        stride = max(stride, fabs(x[j]))
    return stride


cdef void activate_pair(
    const Slot* source, Slot* target, Py_ssize_t point, Py_ssize_t row, Py_ssize_t n
) noexcept nogil:
    cdef double* factors = factors_of(target, point)
    cdef double* own_var = row_of(source, source.var, point)
    cdef double* mean = row_of(source, source.mean, row)
    cdef double* var = row_of(source, source.var, row)
    cdef double* new_mean = row_of(target, target.mean, point)
    cdef double* new_var = row_of(target, target.var, point)
    cdef Py_ssize_t minus = source.row_step // 8, plus = (row - point) * minus, first = 0, count, j
    cdef double slope, cov, spread
    cdef double moments[3][64]  # which no pointer can alias, so the loops vectorise
    while first < source.width:
        count = min(64, source.width - first)
        for j in range(first, first + count):
            slope, cov = (mean[j] - mean[minus + j]) / 2, (var[j] - var[minus + j]) / 4
            spread = (var[j] + var[minus + j]) / 2 - own_var[j]
            moments[0][j - first] = (
                factors[GAIN * n + j] * slope + factors[GAIN_BY_COV * n + j] * cov
            )
            moments[1][j - first] = 2 * (
                factors[COV_BY_SLOPE * n + j] * slope + factors[COV_BY_COV * n + j] * cov
            )
            moments[2][j - first] = (
                factors[VAR_BY_VAR * n + j] * spread
                + factors[VAR_BY_SLOPES * n + j] * slope * slope
                + (2 * factors[VAR_BY_BOTH * n + j] * slope
                   + factors[VAR_BY_COVS * n + j] * cov) * cov
            )
        for j in range(first, first + count):
            new_mean[plus + j] = new_mean[j] + moments[0][j - first]
            new_mean[plus + minus + j] = new_mean[j] - moments[0][j - first]
        for j in range(first, first + count):
            spread = new_var[j] + moments[2][j - first]
            new_var[plus + j] = spread + moments[1][j - first]
            new_var[plus + minus + j] = spread - moments[1][j - first]
        first += count


cdef void pool_alike(Operation operation, Pass* p, Fan fan) noexcept nogil:
    """Every row takes the maximum where its point does."""
    cdef Slot* source = &p.slots[operation.source]
    cdef Slot* target = &p.slots[operation.target]
    cdef Slot own_source = source[0], own_target = target[0]
    cdef Py_ssize_t row
    for row in range(fan.points, p.rows):
        repeat_gains(target, (row - fan.points) // (2 * fan.directions), 1, row)
    source.innovation, target.innovation = source.mean, target.mean
    operation.tangent(p)
    source.innovation, target.innovation = source.var, target.var
    operation.tangent(p)
    source[0], target[0] = own_source, own_target


cdef void fan_through(Operation operation, Pass* p, Fan fan) noexcept nogil:
    cdef Slot* source = &p.slots[operation.source]
    cdef Slot* target = &p.slots[operation.target]
    cdef Py_ssize_t rows = p.rows, point, k, side
    cdef bint nudged = operation.source == 0 and operation.has_parameters and operation.is_plain
    cdef double stride
    if not (operation.keeps_gain or nudged):
        operation.forward(p)
        return
    p.rows = fan.points
    operation.forward(p)
    p.rows = rows
    if operation.activates:
        operation.differentiate(p, fan.points)
    elif normalises(operation):
        fan_through_groups(<Normalisation>operation, p, fan.points, fan.directions)
        return
    elif not nudged:
        pool_alike(operation, p, fan)
        return
    for point in range(fan.points):
        stride = stride_at(p, point) if nudged else 0
        for k in range(fan.directions):
            if not nudged:
                activate_pair(source, target, point, pair_row(fan, point, k),
                              fan.points * source.row_step // 8)
            for side in range(2 * nudged):
                operation.nudge(p, point, pair_row(fan, point, k) + side, fan.first_input + k,
                                -stride if side else stride)


cdef void spread_inputs(Pass* p, Fan fan) noexcept nogil:
    cdef Slot* inputs = &p.slots[0]
    cdef Py_ssize_t point, k
    cdef double stride
    cdef double* row
    for point in range(fan.points):
        stride = stride_at(p, point)
        for k in range(2 * fan.directions):
            row = row_of(inputs, inputs.mean, pair_row(fan, point, 0) + k)
            memcpy(row, row_of(inputs, inputs.mean, point), inputs.row_step)
            row[fan.first_input + k // 2] += -stride if k % 2 else stride


cdef bint gather(const Job* job, Pass* p, Fan fan, Py_ssize_t first) noexcept nogil:
    cdef Slot* slot = &p.slots[(<Plan>job.plan).output]
    cdef Py_ssize_t minus = slot.row_step // 8, point, k, j
    cdef double* row
    cdef double inverse, value
    cdef bint finite = True
    for point in range(fan.points):
        inverse = 1 / stride_at(p, point)
        for k in range(fan.directions):
            row = row_of(slot, slot.var if job.variance else slot.mean, pair_row(fan, point, k))
            for j in range(slot.width):
                value = (row[j] - row[minus + j]) / 2 * inverse
                if job.variance:
                    value = (row[j] + row[minus + j]) / 2 - row_of(slot, slot.var, point)[j]
                    value = 0 if value < 0 else value * inverse * inverse
                finite &= isfinite(value) != 0
                write(of_point(job.result, first + point), fan.first_input + k, j, value)
    return finite


cdef void forward_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = &job.lanes[thread]
    cdef Py_ssize_t first = index // job.n_fans * job.block, width = p.slots[0].width
    cdef Fan fan = Fan(min(job.block, job.n - first), index % job.n_fans * job.directions, 0)
    cdef int i
    fan.directions = min(job.directions, width - fan.first_input)
    p.rows = pair_row(fan, fan.points, 0)
    if not copy_rows(job.x, first, NULL, slot_table(p, 0, p.slots[0].mean), fan.points, width):
        job.failed = True
    spread_inputs(p, fan)
    for i in range((<Plan>job.plan).output):
        fan_through(<Operation>(<Plan>job.plan).steps[i], p, fan)
    if not gather(job, p, fan, first):
        job.failed = True


def derivatives(Plan plan, cnp.ndarray x, cnp.ndarray result, bint variance, int n_threads):
    """Fill `result` (n, X, Y) with the means or the variances, and say if all are finite."""
    cdef Job job
    job.plan, job.n, job.x, job.result = <void*>plan, len(x), table_of(x), stack_of(result)
    job.variance, job.n_fans = variance, 1
    cdef bint backwards = not variance and plan.n_outputs <= 2 * plan.n_inputs
    cdef int uses = VARIANCES | KEEPS_MOMENT_DERIVATIVES
    uses |= JACOBIAN if backwards else UNCERTAIN_INPUTS
    cdef Operation operation
    for operation in plan.operations:
        if operation.activates and operation.has_parameters and not plan.learned[operation.source]:
            uses |= UNCERTAIN_INPUTS  # its moment derivatives are of a source with a variance
    cdef double rows = 2 + (plan.n_outputs if backwards else 2 * plan.n_inputs)  # for each point
    if backwards:
        job.block = block_rows(plan, job.n)
        job.room = sweep_rows(plan, job.block)
    else:
        job.room = max(2 * cached_rows(plan, 64), 3)
        job.n_fans = count_blocks(plan.n_inputs, (job.room - 1) // 2)
        job.directions = count_blocks(plan.n_inputs, job.n_fans)
        job.n_fans = count_blocks(plan.n_inputs, job.directions)
        job.block = job.room // (1 + 2 * job.directions)
    cdef Py_ssize_t n_tasks = count_blocks(job.n, job.block) * job.n_fans
    cdef double work = job.n * rows * plan.work
    cdef int n_lanes = lanes_for(plan, n_threads, n_tasks, work / max(n_tasks, 1))
    cdef Workspace workspace = borrow(plan, Needs(job.room, uses, n_lanes, n_threads, 0, 0, 0))
    job.lanes = workspace.lanes
    return run_lanes(
        plan, workspace, EXACT, n_threads, backward_task if backwards else forward_task, &job,
        n_tasks, work, &job.failed,
    )
