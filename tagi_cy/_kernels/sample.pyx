"""A sampled network's outputs at fixed indices, which all rows share.

If the weights are fixed, a row passes the operations before the first draw once, and then becomes
one row for each sample. Otherwise a lane makes one sample's weights and takes blocks through them.
"""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

import numpy as np

from tagi_cy._kernels.arrays cimport Table, copy_rows, read, slot_table, table_of, write
from tagi_cy._kernels.operations cimport Operation
from tagi_cy._kernels.plan cimport Plan
from tagi_cy._kernels.state cimport Draws, Pass, Slot
from tagi_cy._kernels.table cimport LINEAR, count_blocks, matrix, subkey
from tagi_cy._kernels.team cimport Team, Watch, run
from tagi_cy._kernels.weights cimport FIXED, MOST_PLANES, Weights
from tagi_cy._kernels.workspace cimport (
    JACOBIAN, Needs, Workspace, block_rows, borrow, give_back, lanes_for,
)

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
    double* values  # (samples, n, Y)
    double* slopes  # (samples, n, Y, X), or NULL
    Py_ssize_t n, block, n_blocks, first, count, copies, n_members
    uint64_t key, noise_key
    int shared  # the operations that a row passes once for all its samples
    bint failed


cdef void fan_out(Plan plan, Pass* p, int shared, Py_ssize_t copies) noexcept nogil:
    """Repeat each row of the slots that later operations read."""
    cdef Slot* slot
    cdef Py_ssize_t row
    cdef int index, k
    cdef bint wanted
    for index in range(shared + 1 if copies > 1 else 0):
        slot, wanted = &p.slots[index], index == plan.output
        for k in range(shared, plan.output):
            wanted |= (<Operation>plan.steps[k]).source == index
            wanted |= (<Operation>plan.steps[k]).joins and (<Operation>plan.steps[k]).other == index
        for row in range(p.rows * copies - 1 if wanted else 0, 0, -1):
            memcpy(slot.mean + row * slot.row_step, slot.mean + row // copies * slot.row_step,
                   slot.row_step)
    p.rows *= copies


cdef void add_results(
    Job* job, Pass* p, Py_ssize_t sample, Py_ssize_t first, Py_ssize_t copies, double factor,
    bint starts,
) noexcept nogil:
    cdef int output = (<Plan>job.plan).output
    cdef Slot* slot = &p.slots[output]
    cdef Table values = slot_table(p, output, slot.mean)
    cdef Table slopes = slot_table(p, 0, p.slots[0].innovation)
    cdef Py_ssize_t width = slot.width, depth = p.slots[0].width, i, j, k, at
    cdef double total = 0
    for k in range(copies):
        at = ((sample + k) * job.n + first) * width
        for i in range(p.rows // copies):
            for j in range(width):
                job.values[at] = (
                    factor * read(values, i * copies + k, j) + (0 if starts else job.values[at])
                )
                total += 0 * job.values[at]
                at += 1
    if not isfinite(total):
        job.failed = True
    for j in range(width if job.slopes != NULL else 0):
        memset(slot.innovation, 0, p.rows * slot.row_step)
        for i in range(p.rows):
            write(slot_table(p, output, slot.innovation), i, j, factor)
        (<Plan>job.plan).backward(p, output)
        for i in range(p.rows):
            at = (((sample + i % copies) * job.n + first + i // copies) * width + j) * depth
            for k in range(depth):
                job.slopes[at + k] = read(slopes, i, k) + (0 if starts else job.slopes[at + k])


cdef void run_block(
    Job* job, Plan plan, Weights weights, Pass* p, Held* held, Py_ssize_t group, Py_ssize_t first
) noexcept nogil:
    cdef Py_ssize_t sample = group * job.copies, copies = min(job.copies, job.count - sample), k
    cdef uint64_t key = subkey(job.key, job.first + sample)
    cdef double index[MOST_PLANES]
    cdef char* extra = p.gradient + plan.size
    if held.group != group and weights.kind != FIXED:
        weights.draw_index(key, <char*>index)
        for k in range(plan.n_panels):
            weights.realise(&plan.panels[k], key, matrix(<char*>index, 0, plan.kernels.itemsize), 1,
                            p.gradient, extra)
    p.rows = min(job.block, job.n - first)
    p.draws = Draws(job.key, job.noise_key, job.first + sample, copies,
                    held.group == group and held.rows >= p.rows)
    held.group, held.rows = group, p.rows
    if not copy_rows(job.x, first, NULL, slot_table(p, 0, p.slots[0].mean), p.rows, plan.n_inputs):
        job.failed = True
    weights.point_at(p, p.gradient)
    plan.forward(p, job.shared)
    fan_out(plan, p, job.shared, copies)
    plan.forward(p, plan.output, job.shared)
    add_results(job, p, sample, first, copies, 1, True)
    if weights.prior != NULL:
        weights.point_at_prior(p, extra)
        plan.forward(p, plan.output)
        add_results(job, p, sample, first, copies, weights.prior_scale, False)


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
    job.plan, job.x, job.failed = <void*>plan, table_of(x), False
    job.count, job.n, job.first = len(values), len(x), first
    job.key, job.noise_key, job.n_members = key, noise_key, len(members)
    job.values = <double*>cnp.PyArray_DATA(values)
    job.slopes = NULL if slopes is None else <double*>cnp.PyArray_DATA(slopes)
    job.shared = plan.first_random if slopes is None else 0
    job.copies = 1
    cdef Py_ssize_t rows = max(block_rows(plan, job.n * job.count), 1), i
    if weights.kind == FIXED and weights.prior == NULL and job.n_members == 1:
        rows = max(rows, min(256, job.n * job.count, (1 << 20) // plan.row_bytes))
        # Groups of equal size, and as large as may be: they share the first operations.
        job.copies = count_blocks(job.count, count_blocks(job.count, min(rows, 128)))
    job.block = max(min(rows // job.copies, job.n), 1)
    job.n_blocks = count_blocks(job.n, job.block)

    cdef Py_ssize_t n_tasks = job.n_blocks * count_blocks(job.count, job.copies)
    cdef int n_lanes = lanes_for(n_threads, n_tasks, job.block * job.copies * plan.work)
    cdef Workspace workspace = borrow(plan, Needs(
        job.block * job.copies, 0 if slopes is None else JACOBIAN, n_lanes, n_threads,
        0 if weights.kind == FIXED else 2, 0,
    ))
    cdef cnp.ndarray memory = np.full(8 * n_lanes + job.n_members, -1, np.int64)
    job.lanes, job.held = workspace.lanes, <Held*>cnp.PyArray_DATA(memory)
    job.members = <void**>(job.held + 4 * n_lanes)
    for i in range(job.n_members):
        job.members[i] = <void*>members[i]
    cdef Watch watch = Watch()
    cdef Team team = watch.begin(n_threads, None)
    workspace.begin(team, LINEAR)
    team.n_threads = n_lanes
    with nogil:
        run(&team, sample_task, &job, n_tasks, job.count * (job.n + 4.0) * plan.work)
    watch.end()
    if not job.failed:
        give_back(plan, workspace)
    return not job.failed
