"""Predictions at known inputs, in blocks of rows that are spread over the threads."""

cimport cython
cimport numpy as cnp

from tagi_cy._kernels.core.arrays cimport copy_rows, from_row, read, slot_table, table_of, write
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.workspace cimport (
    VARIANCES, Needs, Workspace, block_rows, borrow, lanes_for, run_lanes,
)
from tagi_cy._kernels.ops.noise cimport relative_noise
from tagi_cy._kernels.simd.table cimport Rule, address, count_blocks

cnp.import_array()


cdef bint write_noise(const Job* job, Pass* p, Py_ssize_t first) noexcept nogil:
    cdef int index = (<Plan>job.plan).noise_output
    cdef Slot* shape = &p.slots[index]
    cdef Py_ssize_t i, j
    cdef double noise, total = 0
    cdef Py_ssize_t width = (<Plan>job.plan).n_outputs
    for i in range(p.rows if index else 1):
        for j in range(width):
            noise = job.levels[j].mean
            if index:
                noise *= relative_noise(read(slot_table(p, index, shape.mean), i, j),
                                        read(slot_table(p, index, shape.var), i, j))
            total += noise
            write(job.noise, first + i, j, noise)
    if not index:
        p.kernels.move_runs(p.rows - 1, width, address(job.noise.cells, first, 0), 0,
                            address(job.noise.cells, first + 1, 0), job.noise.cells.row_step, False)
    return total < (3e38 if p.kernels.itemsize == 4 else 1e308)


cdef inline void calibrate_rows(
    const double* table, const Slot* x, const Slot* slot, Py_ssize_t rows, cython.floating* _
) noexcept nogil:
    cdef Py_ssize_t i, j, size = slot.width
    cdef const double* low = table + 3 * size
    cdef const double* high = low + x.width
    cdef double beyond, squares, added
    for i in range(rows):
        point, squares = <cython.floating*>(x.mean + i * x.row_step), 0
        for j in range(x.width):
            if point[j] < low[j] or point[j] > high[j]:
                beyond = max(low[j] - point[j], point[j] - high[j]) * high[x.width + j]
                squares += beyond * beyond
        var = <cython.floating*>(slot.var + i * slot.row_step)
        for j in range(size):
            added = table[size + j] + table[2 * size + j] * squares
            var[j] = <cython.floating>(table[j] * var[j] + added * (var[j] > 0))


cdef void calibrate(const double* table, const Pass* p, const Slot* slot) noexcept nogil:
    """The slot's variances, at the inputs in slot 0. An output whose parameters are fixed stays
    certain."""
    if p.kernels.itemsize == 4:
        calibrate_rows(table, p.slots, slot, p.rows, <float*>NULL)
    else:
        calibrate_rows(table, p.slots, slot, p.rows, <double*>NULL)


cdef void predict_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = &job.lanes[thread]
    cdef int output = (<Plan>job.plan).output
    cdef Slot* slot = &p.slots[output]
    cdef Py_ssize_t first = index * job.block
    p.rows = min(job.block, job.n - first)
    cdef bint finite = copy_rows(
        job.x, first, NULL, slot_table(p, 0, p.slots[0].mean), p.rows, p.slots[0].width
    )
    (<Plan>job.plan).forward(p, output if slot.var == NULL else (<Plan>job.plan).n_steps)
    finite &= copy_rows(
        slot_table(p, output, slot.mean), 0, NULL, from_row(job.mean, first), p.rows, slot.width
    )
    if slot.var != NULL:
        if job.calibration != NULL:
            calibrate(job.calibration, p, slot)
        finite &= write_noise(job, p, first) & copy_rows(
            slot_table(p, output, slot.var), 0, NULL, from_row(job.var, first), p.rows, slot.width
        )
    if not finite:
        job.failed = True


def predict(
    Plan plan, Rule rule, cnp.ndarray x, cnp.ndarray levels, cnp.ndarray calibration, bint flat,
    int n_threads,
):
    """(mean, epistemic variance, noise variance), or None if a number in or out is not finite.

    Without noise `levels`, only the plain network at its mean parameters: (mean,).
    """
    cdef cnp.npy_intp shape[2]
    cdef int kind = cnp.NPY_FLOAT32 if plan.kernels.itemsize == 4 else cnp.NPY_FLOAT64
    cdef bint uncertain = levels is not None
    cdef Job job
    job.plan = <void*>plan
    job.n = shape[0] = cnp.PyArray_DIM(x, 0)
    shape[1] = plan.n_outputs
    job.x = table_of(x)
    mean = cnp.PyArray_EMPTY(2 - flat, shape, kind, 0)
    job.mean = table_of(mean)
    if uncertain:
        var = cnp.PyArray_EMPTY(2 - flat, shape, kind, 0)
        noise = cnp.PyArray_EMPTY(2 - flat, shape, kind, 0)
        job.var, job.noise = table_of(var), table_of(noise)
        job.levels = <Level*>cnp.PyArray_DATA(levels)
        job.calibration = NULL if calibration is None else <double*>cnp.PyArray_DATA(calibration)
    job.block = block_rows(plan, job.n)

    cdef Py_ssize_t n_blocks = count_blocks(job.n, job.block)
    cdef int n_lanes = lanes_for(plan, n_threads, n_blocks, job.block * plan.work)
    cdef Workspace workspace = borrow(
        plan, Needs(job.block, VARIANCES if uncertain else 0, n_lanes, n_threads, 0, 0, 0)
    )
    job.lanes = workspace.lanes
    if not run_lanes(plan, workspace, rule, n_threads, predict_task, &job, n_blocks,
                     job.n * plan.work, &job.failed):
        return None
    return (mean, var, noise) if uncertain else (mean,)
