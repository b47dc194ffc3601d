"""One point's full covariance through a whole plan, with its branches and its image layers.

Those layers are linear maps L, or are taken as such at the mean. Their `tangent` turns rows S into
S Lᵀ, so two sweeps with a transposition between give L S Lᵀ from the geometry that they have.
In such a plan the point is row 0 of a lane of BAND rows.
"""

from libc.string cimport memcpy

from tagi_cy._kernels.core.operation cimport Operation, repeat_gains
from tagi_cy._kernels.core.state cimport DIAGONAL, LOWER, WHOLE
from tagi_cy._kernels.ops.covariance cimport row_in
from tagi_cy._kernels.simd.table cimport Matrix, address, count_blocks, matrix


cdef inline double* cell(Matrix a, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    return <double*>address(a, i, j)


cdef inline Matrix saved_in(const Slot* slot) noexcept nogil:
    return matrix(slot.saved, 8 * slot.width, 8)


cdef inline Matrix like_covariance(const Pass* p, char* data) noexcept nogil:
    return matrix(data, p.covariance.matrix.row_step, 8)


cdef void copy_square(Matrix source, Matrix target, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        memcpy(cell(target, i, 0), cell(source, i, 0), 8 * n)


cdef void make_whole(Pass* p, const Slot* slot) noexcept nogil:
    cdef Matrix cov = p.covariance.matrix
    cdef Py_ssize_t band, i, j, n = slot.width
    if p.covariance.form == WHOLE:
        return
    for band in range(count_blocks(n, BAND)):
        for j in range(min(band * BAND + BAND, n)):
            for i in range(max(band * BAND, j + 1), min(band * BAND + BAND, n)):
                if p.covariance.form == DIAGONAL:
                    cell(cov, i, j)[0] = 0
                cell(cov, j, i)[0] = cell(cov, i, j)[0]
    for i in range(n):
        cell(cov, i, i)[0] = row_in(p, slot, slot.var)[i]
    p.covariance.form = WHOLE


cdef void push(
    Plan plan, Pass* p, int start, int first, int last, Matrix rows, Py_ssize_t n, Matrix out
) noexcept nogil:
    """Put n rows in the slot `start`, carry them to the slot `last` by the operations after
    `first`, and write them to `out` as columns."""
    cdef Slot* source = &p.slots[start]
    cdef Slot* target = &p.slots[last]
    cdef Py_ssize_t band, i, j
    for band in range(count_blocks(n, BAND)):
        p.rows = min(<Py_ssize_t>BAND, n - band * BAND)
        for i in range(p.rows):
            memcpy(source.innovation + i * source.row_step, cell(rows, band * BAND + i, 0),
                   8 * source.width)
        plan.tangent(p, last, first)
        for j in range(target.width):
            for i in range(p.rows):
                cell(out, j, band * BAND + i)[0] = (
                    <double*>(target.innovation + i * target.row_step)
                )[j]
    p.rows = 1


cdef void spread_gain(Operation operation, Pass* p) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(1, BAND):
        repeat_gains(&p.slots[operation.target], 0, 1, row)


cdef void take_diagonal(Slot* slot, Matrix cov) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(slot.width):
        (<double*>slot.var)[i] = max(0.0, cell(cov, i, i)[0])


cdef void second_moments(Matrix cov, const Slot* slot, Matrix out) noexcept nogil:
    cdef double* mean = <double*>slot.mean
    cdef Py_ssize_t i, j
    for i in range(slot.width):
        for j in range(slot.width):
            cell(out, i, j)[0] = cell(cov, i, j)[0] + mean[i] * mean[j]


cdef void through_linear(Plan plan, Operation operation, Pass* p) noexcept nogil:
    cdef Slot* source = &p.slots[operation.source]
    cdef Slot* target = &p.slots[operation.target]
    cdef Matrix cov = p.covariance.matrix, result = like_covariance(p, p.covariance.spare)
    cdef Matrix half = like_covariance(p, p.covariance.half_product)
    cdef int step = operation.target - 1
    push(plan, p, operation.source, step, step + 1, cov, source.width, half)
    push(plan, p, operation.source, step, step + 1, half, target.width, result)
    if operation.has_parameters:
        second_moments(cov, source, half)
        operation.add_shared(p, half, result)
    take_diagonal(target, result)
    if not operation.marginal:
        p.covariance.matrix, p.covariance.spare, p.covariance.form = result, cov.data, LOWER
        make_whole(p, target)


cdef void through_sum(Plan plan, Operation operation, Pass* p) noexcept nogil:
    """The two ways from the fork have the covariance G₁ᵀ S G₂, with G their gains."""
    cdef Slot* fork = &p.slots[operation.fork]
    cdef Slot* target = &p.slots[operation.target]
    cdef Matrix cov = p.covariance.matrix, other = saved_in(&p.slots[operation.other])
    cdef Matrix half = like_covariance(p, p.covariance.half_product)
    cdef Matrix cross = like_covariance(p, p.covariance.spare)
    cdef Py_ssize_t i, j
    push(plan, p, operation.fork, operation.fork, operation.other, saved_in(fork), fork.width, half)
    push(plan, p, operation.fork, operation.other, operation.source, half, target.width, cross)
    for i in range(target.width):
        for j in range(target.width):
            cell(cov, i, j)[0] += cell(other, i, j)[0] + cell(cross, i, j)[0] + cell(cross, j, i)[0]
    take_diagonal(target, cov)


cdef inline void remember(Pass* p, Slot* slot) noexcept nogil:
    if slot.saved != NULL:
        make_whole(p, slot)
        copy_square(p.covariance.matrix, saved_in(slot), slot.width)


cdef inline int take_step(Plan plan, Operation operation, Pass* p, int latest) noexcept nogil:
    """Given the slot whose covariance is in hand, returns the one that then is."""
    cdef Slot* source = &p.slots[operation.source]
    if operation.source != latest and source.saved != NULL:
        copy_square(saved_in(source), p.covariance.matrix, source.width)
        p.covariance.form, latest = WHOLE, operation.source
    if not operation.is_plain:
        make_whole(p, source)
    operation.propagate(p)
    if not plan.is_plain:
        spread_gain(operation, p)
    if operation.is_plain or operation.activates:
        pass
    elif operation.joins:
        through_sum(plan, operation, p)
    else:
        through_linear(plan, operation, p)
    if operation.marginal:
        return latest
    remember(p, &p.slots[operation.target])
    return operation.target


cdef void walk(Plan plan, Pass* p, int last) noexcept nogil:
    """From the inputs to the slot `last`."""
    cdef int i, latest = 0
    remember(p, &p.slots[0])
    for i in range(last):
        latest = take_step(plan, <Operation>plan.steps[i], p, latest)
