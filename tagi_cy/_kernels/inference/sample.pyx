"""A sampled network's outputs at fixed indices, which all rows share.

If the weights are fixed, a row passes the operations before the first draw once, and then becomes
one row for each sample. Otherwise a lane makes one sample's weights and takes blocks through them.
"""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

import numpy as np

from tagi_cy._kernels.core.arrays cimport (
    Table, copy_rows, from_row, read, slot_table, table_of, write,
)
from tagi_cy._kernels.core.operation cimport Operation
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Draws, Pass, Slot
from tagi_cy._kernels.core.workspace cimport (
    JACOBIAN, Needs, Workspace, borrow, cached_rows, lanes_for, run_lanes,
)
from tagi_cy._kernels.inference.jacobian cimport sweep
from tagi_cy._kernels.ops.weights cimport FIXED, MOST_COPIES, Weights
from tagi_cy._kernels.simd.table cimport LINEAR, count_blocks, matrix, subkey

cnp.import_array()

cdef struct Held:
    # What a lane has drawn.
    Py_ssize_t group, rows

cdef struct Job:
    void* plan
    void** members
    Pass* lanes
    Held* held
    Table x
    Table values    # (samples · n, Y), in either precision
    double* slopes  # (samples, n, Y, X), or NULL
    Py_ssize_t block  # rows of x in a task, of which `fanned` at a time become rows of samples
    Py_ssize_t n, fanned, n_blocks, first, count, replicas, n_members
    uint64_t key, noise_key
    int shared  # the operations that a row passes once for all its samples
    bint failed


cdef inline bint is_read_later(Plan plan, int index, int shared) noexcept nogil:
    cdef bint wanted = index == plan.output
    cdef int k
    for k in range(shared, plan.output):
        wanted |= (<Operation>plan.steps[k]).source == index
        wanted |= (<Operation>plan.steps[k]).joins and (<Operation>plan.steps[k]).other == index
    return wanted


cdef void fan_out(
    const Job* job, Pass* p, Py_ssize_t first, Py_ssize_t rows, Py_ssize_t replicas
) noexcept nogil:
    """Repeat those rows of the block, which wait behind the samples' rows in the shared slots."""
    cdef Slot* slot
    cdef Py_ssize_t row, step
    cdef char* waiting
    cdef int index
    for index in range(job.shared + 1):
        if is_read_later(<Plan>job.plan, index, job.shared):
            slot = &p.slots[index]
            step = slot.row_step
            waiting = slot.mean + max(job.fanned * job.replicas, job.block) * step
            if first == 0:
                memcpy(waiting, slot.mean, p.rows * step)
            for row in range(rows):
                p.kernels.move_runs(
                    replicas, step // p.kernels.itemsize, waiting + (first + row) * step, 0,
                    slot.mean + row * replicas * step, step, False,
                )
    p.rows = rows * replicas


cdef void add_results(
    Job* job, Pass* p, Py_ssize_t sample, Py_ssize_t first, Py_ssize_t replicas, double factor,
    bint starts,
) noexcept nogil:
    cdef int output = (<Plan>job.plan).output
    cdef Slot* slot = &p.slots[output]
    cdef Table values = slot_table(p, output, slot.mean)
    cdef Table slopes = slot_table(p, 0, p.slots[0].innovation)
    cdef Py_ssize_t width = slot.width, depth = p.slots[0].width, i, j, k, at
    cdef Table results
    cdef double total = 0
    values.cells.row_step *= replicas
    for k in range(replicas):
        results = from_row(job.values, (sample + k) * job.n + first)
        values.cells.data = slot.mean + k * slot.row_step
        if starts and not copy_rows(values, 0, NULL, results, p.rows // replicas, width):
            job.failed = True
        for i in range(0 if starts else p.rows // replicas):
            for j in range(width):
                write(results, i, j, read(results, i, j) + factor * read(values, i, j))
                total += 0 * read(results, i, j)
    if not isfinite(total):
        job.failed = True
    for j in range(width if job.slopes != NULL else 0):
        sweep(<Plan>job.plan, p, p.rows, (<Plan>job.plan).output, j, NULL)
        for i in range(p.rows):
            at = (((sample + i % replicas) * job.n + first + i // replicas) * width + j) * depth
            for k in range(depth):
                job.slopes[at + k] = (
                    factor * read(slopes, i, k) + (0 if starts else job.slopes[at + k])
                )


cdef void run_block(
    Job* job, Plan plan, Weights weights, Pass* p, Held* held, Py_ssize_t group, Py_ssize_t first
) noexcept nogil:
    cdef Py_ssize_t sample = group * job.replicas, k
    cdef Py_ssize_t replicas = min(job.replicas, job.count - sample)
    cdef uint64_t key = subkey(job.key, job.first + sample)
    cdef double index[MOST_COPIES]
    cdef char* extra = p.gradient + plan.size
    if held.group != group and weights.kind != FIXED:
        weights.draw_index(key, <char*>index)
        for k in range(plan.n_panels):
            weights.realise(&plan.panels[k], key, matrix(<char*>index, 0, plan.kernels.itemsize), 1,
                            p.gradient, extra)
    cdef Py_ssize_t rows = min(job.block, job.n - first), done = 0, count
    p.rows = rows
    if not copy_rows(job.x, first, NULL, slot_table(p, 0, p.slots[0].mean), rows, plan.n_inputs):
        job.failed = True
    weights.point_at(p, p.gradient)
    plan.forward(p, job.shared)
    while done < rows:
        count = min(job.fanned, rows - done)
        p.draws = Draws(job.key, job.noise_key, job.first + sample, replicas,
                        held.group == group and held.rows >= count)
        held.group, held.rows = group, count
        if job.replicas > 1:
            fan_out(job, p, done, count, replicas)
        plan.forward(p, plan.output, job.shared)
        add_results(job, p, sample, first + done, replicas, 1, True)
        done += count
    if weights.prior != NULL:
        weights.point_at_prior(p, extra)
        plan.forward(p, plan.output)
        add_results(job, p, sample, first, replicas, weights.prior_scale, False)


cdef void sample_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Py_ssize_t group = index // job.n_blocks
    run_block(job, <Plan>job.plan, <Weights>job.members[(job.first + group) % job.n_members],
              &job.lanes[thread], &job.held[4 * thread], group, index % job.n_blocks * job.block)


def sample(
    list members, cnp.ndarray x, uint64_t key, uint64_t noise_key, Py_ssize_t first,
    cnp.ndarray values, cnp.ndarray slopes, int n_threads,
):
    """Fill `values`, and `slopes` if given, from the sample numbered `first` on. The members take
    turns. Returns whether all numbers in and out are finite."""
    cdef Weights weights = members[0]
    cdef Plan plan = weights.plan
    cdef Job job
    job.plan, job.x = <void*>plan, table_of(x)
    job.count, job.n, job.first = len(values), len(x), first
    job.key, job.noise_key, job.n_members = key, noise_key, len(members)
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(values)
    job.values = Table(matrix(values.data, itemsize * plan.n_outputs, itemsize), itemsize)
    job.slopes = NULL if slopes is None else <double*>cnp.PyArray_DATA(slopes)
    job.shared = plan.first_random if slopes is None else 0
    job.replicas = 1
    cdef Py_ssize_t rows = max(cached_rows(plan, job.n * job.count), 1), i
    rows = max(rows, min(job.n, 128, (1 << 16) // plan.row_bytes))  # there are no variances
    if weights.kind == FIXED and weights.prior == NULL and job.n_members == 1:
        rows = max(rows, min(256, job.n * job.count, (1 << 20) // plan.row_bytes))
        # Groups of equal size, and as large as may be: they share the first operations.
        job.replicas = count_blocks(job.count, count_blocks(job.count, min(rows, 128)))
    job.block = job.fanned = max(min(rows // job.replicas, job.n), 1)
    if job.replicas > 1 and job.shared:
        job.block = max(job.fanned, min(16, rows, count_blocks(job.n, 2)))
    rows = max(job.fanned * job.replicas, job.block) + job.block * (job.replicas > 1)
    job.n_blocks = count_blocks(job.n, job.block)

    cdef Py_ssize_t n_tasks = job.n_blocks * count_blocks(job.count, job.replicas)
    # Of one row and group: writing its results to fresh memory, and a pass with no variances.
    cdef double work = 40.0 * job.replicas * plan.n_outputs
    for i in range(plan.output):
        work += (<Operation>plan.steps[i]).work * (1 if i < job.shared else job.replicas) / 2
    cdef int n_lanes = lanes_for(plan, n_threads, n_tasks, job.block * work / 8)
    cdef Workspace workspace = borrow(plan, Needs(
        rows, 0 if slopes is None else JACOBIAN, n_lanes, n_threads,
        0 if weights.kind == FIXED else 2, 0, 0,
    ))
    cdef cnp.ndarray memory = np.full(8 * n_lanes + job.n_members, -1, np.int64)
    job.lanes, job.held = workspace.lanes, <Held*>cnp.PyArray_DATA(memory)
    job.members = <void**>(job.held + 4 * n_lanes)
    for i in range(job.n_members):
        job.members[i] = <void*>members[i]
    return run_lanes(plan, workspace, LINEAR, n_threads, sample_task, &job, n_tasks,
                     n_tasks * (job.block + 4.0) * work, &job.failed)
