"""Gaussian inputs through a float64 plan, with diagonal or full covariance."""

cimport numpy as cnp

import numpy as np

from tagi_cy._kernels.core.arrays cimport (
    copy_rows, from_row, of_point, read, slot_table, stack_of, table_of, write,
)
from tagi_cy._kernels.core.state cimport DIAGONAL, WHOLE, Slot
from tagi_cy._kernels.core.workspace cimport (
    COVARIANCE, INPUT_COVARIANCE, JACOBIAN, UNCERTAIN_INPUTS, VARIANCES, Needs, Workspace,
    block_rows, borrow, lanes_for, run_lanes, size_of,
)
from tagi_cy._kernels.inference.branches cimport BAND, walk
from tagi_cy._kernels.inference.jacobian cimport chain_gains, sweep_rows
from tagi_cy._kernels.simd.table cimport EXACT, Rule, count_blocks

cnp.import_array()

cdef struct Shape:
    Py_ssize_t block
    Needs needs
    double work  # of one point


cdef void carry_covariance(
    Plan plan, const Job* job, Pass* p, Py_ssize_t point, int last
) noexcept nogil:
    """To the slot `last`, from the means and variances in slot 0."""
    p.covariance.form = DIAGONAL
    if job.cov_in.first.cells.data != NULL:
        p.covariance.form = WHOLE
        copy_rows(of_point(job.cov_in, point), 0, NULL, Table(p.covariance.matrix, 8),
                  plan.n_inputs, plan.n_inputs)
    walk(plan, p, last)


cdef void full_point(Plan plan, const Job* job, Pass* p, Py_ssize_t point) noexcept nogil:
    cdef Table cov = of_point(job.cov, point)
    cdef Table var = slot_table(p, plan.output, p.slots[plan.output].var)
    cdef Py_ssize_t i, j
    cdef double value
    carry_covariance(plan, job, p, point, plan.output)
    cdef Table lower = Table(p.covariance.matrix, 8)
    for i in range(plan.n_outputs):
        write(cov, i, i, read(var, p.covariance.row, i))
        for j in range(i):
            value = 0 if p.covariance.form == DIAGONAL else read(lower, i, j)
            write(cov, i, j, value)
            write(cov, j, i, value)


cdef void cross_covariance(Plan plan, const Job* job, Py_ssize_t point) noexcept nogil:
    """cov(x, y) = cov(x) J, with J the product of all gains. Both results are contiguous."""
    cdef Table cov = of_point(job.cov_in, point)
    cdef double* gain = <double*>of_point(job.gain, point).cells.data
    cdef double* cross = <double*>of_point(job.cross_cov, point).cells.data
    cdef Py_ssize_t width = plan.n_outputs, i, j, k
    cdef double factor
    for i in range(plan.n_inputs):
        factor = read(job.var_in, point, i)
        for j in range(width):
            cross[i * width + j] = factor * gain[i * width + j]
        for k in range(plan.n_inputs if cov.cells.data != NULL else 0):
            factor = 0 if k == i else read(cov, i, k)
            for j in range(width):
                cross[i * width + j] += factor * gain[k * width + j]


cdef void propagate_task(void* job_, Py_ssize_t index, int thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = &job.lanes[thread]
    cdef int output = (<Plan>job.plan).output
    cdef Slot* inputs = &p.slots[0]
    cdef Slot* outputs = &p.slots[output]
    cdef Py_ssize_t first = index * job.block, i
    p.rows = min(job.block, job.n - first)
    copy_rows(job.mean_in, first, NULL, slot_table(p, 0, inputs.mean), p.rows, inputs.width)
    copy_rows(job.var_in, first, NULL, slot_table(p, 0, inputs.var), p.rows, inputs.width)
    if job.cov.first.cells.data == NULL:
        (<Plan>job.plan).forward(p, output)
    else:
        for i in range(p.rows):
            p.covariance.row = i
            full_point(<Plan>job.plan, job, p, first + i)
    if not (
        copy_rows(slot_table(p, output, outputs.mean), 0, NULL, from_row(job.mean, first), p.rows,
                  outputs.width)
        and copy_rows(slot_table(p, output, outputs.var), 0, NULL, from_row(job.var, first),
                      p.rows, outputs.width)
        and chain_gains(<Plan>job.plan, p, job.room, job.gain, first, NULL)
    ):
        job.failed = True
    for i in range(p.rows if job.cross_cov.first.cells.data != NULL else 0):
        cross_covariance(<Plan>job.plan, job, first + i)


cdef Shape shape_for(
    Plan plan, Rule rule, Py_ssize_t n, bint full, bint whole_input, int n_threads
) noexcept:
    cdef Shape shape
    cdef int uses = VARIANCES | UNCERTAIN_INPUTS | JACOBIAN
    shape.work = plan.work * (1 + min(plan.n_inputs, plan.n_outputs) / 3.0)
    shape.block = block_rows(plan, n)
    if full:
        uses |= COVARIANCE | (INPUT_COVARIANCE if whole_input else 0)
        shape.work += plan.full_work * (3 if rule == EXACT else 1)
        shape.block = max(1, min(shape.block, <Py_ssize_t>(4e6 / shape.work)))
    cdef Py_ssize_t rows = sweep_rows(plan, shape.block)
    if full and not plan.is_plain:
        shape.block, rows = 1, BAND
    cdef Py_ssize_t n_blocks = count_blocks(n, shape.block)
    cdef int n_lanes = lanes_for(plan, n_threads, n_blocks, shape.block * shape.work)
    shape.needs = Needs(rows, uses, n_lanes, n_threads, 0, 0, plan.output)
    return shape


def scratch_bytes(Plan plan, Rule rule, Py_ssize_t n, bint full, bint whole_input, int n_threads):
    """At least the covariance's size, even if that is past what an integer can count."""
    if full and max(plan.widths[1:]) > 2**24:
        return 8 * max(plan.widths[1:]) ** 2
    return size_of(plan, shape_for(plan, rule, n, full, whole_input, n_threads).needs)


def propagate(
    Plan plan, Rule rule, cnp.ndarray parameter_var, cnp.ndarray mean_in, cnp.ndarray var_in,
    cnp.ndarray cov_in, cnp.ndarray mean, cnp.ndarray var, cnp.ndarray cov, cnp.ndarray cross_cov,
    bint gains, int n_threads,
):
    """Fill mean and var (n, Y), cov (n, Y, Y) and cross_cov (n, X, Y); say if all are finite.

    Without `cov` the mode is diagonal. Without `cov_in` the inputs are independent. With
    `gains`, cross_cov is not multiplied by the inputs' covariance.
    """
    cdef Job job
    job.plan = <void*>plan
    job.n = len(mean_in)
    job.mean_in, job.var_in = table_of(mean_in), table_of(var_in)
    job.mean, job.var = table_of(mean), table_of(var)
    cdef cnp.ndarray gain = cross_cov if gains or cov_in is None else np.empty_like(cross_cov)
    job.cov_in, job.cov = stack_of(cov_in), stack_of(cov)
    job.gain, job.cross_cov = stack_of(gain), stack_of(None if gains else cross_cov)

    cdef bint full = cov is not None
    cdef Shape shape = shape_for(plan, rule, job.n, full, cov_in is not None, n_threads)
    cdef Workspace workspace = borrow(plan, shape.needs)
    cdef int i
    for i in range(shape.needs.n_lanes):
        workspace.lanes[i].var = cnp.PyArray_BYTES(parameter_var)
    job.lanes, job.block, job.room = workspace.lanes, shape.block, shape.needs.rows
    return run_lanes(plan, workspace, rule, n_threads, propagate_task, &job,
                     count_blocks(job.n, job.block), job.n * shape.work, &job.failed)
