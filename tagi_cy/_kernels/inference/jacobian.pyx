"""The product of all weights and gains between the inputs and the outputs."""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.string cimport memset

from tagi_cy._kernels.core.arrays cimport (
    copy_rows, from_row, of_point, read, slot_table, stack_of, table_of, write,
)
from tagi_cy._kernels.core.operation cimport repeat_gains
from tagi_cy._kernels.core.state cimport Slot
from tagi_cy._kernels.core.workspace cimport (
    JACOBIAN, Needs, Workspace, block_rows, borrow, cached_rows, lanes_for, run_lanes,
)
from tagi_cy._kernels.simd.table cimport LINEAR, corner, count_blocks, transposed

cnp.import_array()

cdef struct Job:
    void* plan
    Pass* lanes
    Py_ssize_t n, block, room
    Table x
    Stack gain
    bint failed


cdef Py_ssize_t sweep_rows(Plan plan, Py_ssize_t points) noexcept:
    """Few points are replicated, so that one reading of the weights serves several sweeps."""
    cdef Py_ssize_t most = cached_rows(plan, points * min(plan.n_inputs, plan.n_outputs))
    return points * max(most // points, 1)


cdef void copy_gains(Plan plan, Pass* p, Py_ssize_t replicas) noexcept nogil:
    cdef Py_ssize_t k
    cdef int index
    for index in range(plan.output):
        for k in range(1, replicas):
            repeat_gains(&p.slots[index + 1], 0, p.rows, k * p.rows)


cdef bint store(Table result, Table into, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    if into.cells.column_step == 8:
        return copy_rows(result, 0, NULL, into, rows, columns)
    cdef Py_ssize_t i, j
    cdef bint finite = True
    for j in range(columns):
        for i in range(rows):
            write(into, i, j, read(result, i, j))
            finite &= isfinite(read(result, i, j)) != 0
    return finite


cdef void sweep(
    Plan plan, Pass* p, Py_ssize_t points, int start, Py_ssize_t unit, StepBack step
) noexcept nogil:
    """Carry a change in one unit of the slot `start` to the outputs, or from those back to the
    inputs. The rows are replicas of that many points, and replica k changes the unit `unit` + k."""
    cdef Slot* seeds = &p.slots[start]
    cdef Py_ssize_t i, k
    memset(seeds.innovation, 0, p.rows * seeds.row_step)
    if seeds.precision != NULL:
        memset(seeds.precision, 0, p.rows * seeds.row_step)
    for k in range(p.rows // points):
        for i in range(points):
            write(slot_table(p, start, seeds.innovation), k * points + i, unit + k, 1)
    if start == plan.output:
        plan.backward(p, plan.output, step, points)
    else:
        plan.tangent(p, plan.output, start)


cdef bint chain_gains(
    Plan plan, Pass* p, Py_ssize_t room, Stack gain, Py_ssize_t first, StepBack step
) noexcept nogil:
    """Fill gain (n, X, Y) for the rows that have just passed forward, from the point `first` on.

    It takes a sweep for each output, or for each input if they are fewer and no `step` of the
    caller's own is given. The slots have `room` rows, and replica k of the points makes sweep k.
    """
    cdef bint backwards = step != NULL or plan.n_outputs <= plan.n_inputs, finite = True
    cdef int start = plan.output if backwards else 0, end = plan.output - start
    cdef Slot* seeds = &p.slots[start]
    cdef Table result = slot_table(p, end, p.slots[end].innovation), into
    cdef Py_ssize_t points = p.rows, replicas = min(room // points, seeds.width), done = 0, k
    copy_gains(plan, p, replicas)
    while done < seeds.width:
        replicas = min(replicas, seeds.width - done)
        p.rows = replicas * points
        sweep(plan, p, points, start, done, step)
        for k in range(replicas):
            into = of_point(gain, first)
            into.cells = corner(transposed(into.cells) if backwards else into.cells, done + k, 0)
            into.cells.row_step = gain.step
            finite &= store(from_row(result, k * points), into, points, p.slots[end].width)
        done += replicas
    p.rows = points
    return finite


cdef void jacobian_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = &job.lanes[thread]
    cdef Py_ssize_t first = index * job.block
    p.rows = min(job.block, job.n - first)
    cdef bint finite = copy_rows(
        job.x, first, NULL, slot_table(p, 0, p.slots[0].mean), p.rows, p.slots[0].width
    )
    (<Plan>job.plan).forward(p, (<Plan>job.plan).output)
    if not (finite and chain_gains(<Plan>job.plan, p, job.room, job.gain, first, NULL)):
        job.failed = True


def jacobian(Plan plan, cnp.ndarray x, cnp.ndarray gain, int n_threads):
    """Fill gain (n, X, Y) with the derivatives at the mean parameters; say if all are finite."""
    cdef Job job
    job.plan, job.n, job.x, job.gain = <void*>plan, len(x), table_of(x), stack_of(gain)
    job.block = block_rows(plan, job.n)
    job.room = sweep_rows(plan, job.block)
    cdef double work = plan.work * (1 + min(plan.n_inputs, plan.n_outputs)) / 3
    cdef Py_ssize_t n_blocks = count_blocks(job.n, job.block)
    cdef int n_lanes = lanes_for(plan, n_threads, n_blocks, job.block * work)
    cdef Workspace workspace = borrow(plan, Needs(job.room, JACOBIAN, n_lanes, n_threads, 0, 0, 0))
    job.lanes = workspace.lanes
    return run_lanes(
        plan, workspace, LINEAR, n_threads, jacobian_task, &job, n_blocks, job.n * work, &job.failed
    )
