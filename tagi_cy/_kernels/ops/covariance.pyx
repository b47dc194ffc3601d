"""One point's full covariance through a dense layer or an activation, in float64.

Only the lower triangle is kept. With L that triangle and half the diagonal, S = L + Lᵀ, so for
weights B of shape (in, out) and T = L B, Bᵀ S B = Bᵀ T + Tᵀ B and nothing is ever transposed.
Each task takes a band of PAIR_BLOCK rows or columns and stops at the diagonal.
"""

from libc.string cimport memset

from tagi_cy._kernels.core.parallel cimport run
from tagi_cy._kernels.core.product cimport multiply
from tagi_cy._kernels.core.state cimport (
    DIAGONAL, LOWER, WHOLE, biases_in, nothing, rows_of, weights_in,
)
from tagi_cy._kernels.simd.table cimport (
    EXACT, PAIR_BLOCK, Matrix, address, corner, count_blocks, round_up, transposed,
)

cdef enum:
    MOMENT_BLOCK = 64

cdef struct Job:
    Pass* p
    Slot* source
    Slot* target
    Affine layer
    Matrix weights
    Function f


cdef inline Matrix point_in(const Pass* p, const Slot* slot, char* array) noexcept nogil:
    return rows_of(p, slot, <char*>row_in(p, slot, array))


cdef inline Py_ssize_t band_at(Py_ssize_t index, Py_ssize_t n) noexcept nogil:
    """The first row of a task's band. The longest come first, to balance the threads."""
    return PAIR_BLOCK * (count_blocks(n, PAIR_BLOCK) - 1 - index)


cdef inline void clear_from_diagonal(Matrix cov, Py_ssize_t row) noexcept nogil:
    memset(address(cov, row, row), 0, 8 * (round_up(row + 1, PAIR_BLOCK) - row))


cdef void own_moments_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    """Some outputs' means, and the variances that their own parameters give them."""
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Slot* source = job.source
    cdef Slot* target = job.target
    cdef Py_ssize_t first = index * MOMENT_BLOCK
    cdef Py_ssize_t n = min(<Py_ssize_t>MOMENT_BLOCK, target.width - first)
    multiply(p.kernels, 1, n, source.width, point_in(p, source, source.mean),
             corner(job.weights, 0, first), corner(point_in(p, target, target.mean), 0, first),
             corner(biases_in(p, job.layer, p.mean), 0, first))
    multiply(p.kernels, 1, n, source.width, rows_of(p, source, source.second),
             corner(weights_in(job.layer, p.var), 0, first),
             corner(point_in(p, target, target.var), 0, first),
             corner(biases_in(p, job.layer, p.var), 0, first))


cdef void half_product_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Matrix cov = p.covariance.matrix
    cdef Matrix half = rows_of(p, job.target, p.covariance.half_product)
    cdef Py_ssize_t n = job.source.width, first = band_at(index, n)
    cdef Py_ssize_t end = min(first + PAIR_BLOCK, n), i, j
    cdef double* var = row_in(p, job.source, job.source.var)
    if p.covariance.form == DIAGONAL:
        for i in range(first, end):
            for j in range(job.target.width):
                (<double*>address(half, i, 0))[j] = (
                    var[i] * (<double*>address(job.weights, i, j))[0]
                )
        return
    if p.covariance.form == LOWER:
        for i in range(first, end):
            (<double*>address(cov, i, i))[0] = 0.5 * var[i]
    multiply(p.kernels, end - first, job.target.width, end if p.covariance.form == LOWER else n,
             corner(cov, first, 0), job.weights, corner(half, first, 0), nothing())


cdef void sandwich_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Py_ssize_t first = band_at(index, job.target.width), i
    cdef Py_ssize_t end = min(first + PAIR_BLOCK, job.target.width)
    cdef Matrix cov = p.covariance.matrix
    cdef Matrix half = rows_of(p, job.target, p.covariance.half_product)
    cdef Matrix band = corner(cov, first, 0)
    cdef double* var = row_in(p, job.target, job.target.var)
    multiply(p.kernels, end - first, end, job.source.width,
             transposed(corner(job.weights, 0, first)), half, band, nothing())
    if p.covariance.form == LOWER:
        multiply(p.kernels, end - first, end, job.source.width,
                 transposed(corner(half, 0, first)), job.weights, band, band)
    for i in range(first, end):
        # Rounding can leave a variance of zero slightly negative.
        var[i] += max(0.0, (<double*>address(cov, i, i))[0])
        clear_from_diagonal(cov, i)


cdef inline bint is_known(const Pass* p, const Slot* slot) noexcept nogil:
    cdef double* var = row_in(p, slot, slot.var)
    cdef Py_ssize_t i
    for i in range(slot.width):
        if var[i] != 0:
            return False
    return True


cdef void add_diagonal(const Job* job) noexcept nogil:
    """Of the sandwich, without forming it."""
    cdef Pass* p = job.p
    cdef Matrix half = rows_of(p, job.target, p.covariance.half_product)
    cdef double* var = row_in(p, job.target, job.target.var)
    cdef double* row
    cdef double times = 2 if p.covariance.form == LOWER else 1
    cdef Py_ssize_t i, j
    for i in range(job.source.width):
        row = <double*>address(half, i, 0)
        for j in range(job.target.width):
            var[j] += times * row[j] * (<double*>address(job.weights, i, j))[0]
    for j in range(job.target.width):
        var[j] = max(0.0, var[j])


cdef void through_dense(
    Pass* p, Affine layer, Slot* source, Slot* target, bint marginal
) noexcept nogil:
    """mean = W m + b and cov = W S Wᵀ + diag(V (m² + diag S) + c)."""
    cdef Py_ssize_t n_in = source.width, n_out = target.width
    cdef Job job
    job.p = p
    job.source = source
    job.target = target
    job.layer = layer
    job.weights = weights_in(layer, p.mean)
    p.kernels.squares(source.row_step // 8, row_in(p, source, source.mean),
                      row_in(p, source, source.var), source.square, source.second)
    run(&p.team, own_moments_task, &job, count_blocks(n_out, MOMENT_BLOCK), 40.0 * n_in * n_out)
    if is_known(p, source):
        p.covariance.form = DIAGONAL
        return
    run(&p.team, half_product_task, &job, count_blocks(n_in, PAIR_BLOCK),
        2.0 * n_in * n_out * (1 if p.covariance.form == DIAGONAL else n_in))
    if marginal:
        add_diagonal(&job)
        return
    run(&p.team, sandwich_task, &job, count_blocks(n_out, PAIR_BLOCK), 4.0 * n_in * n_out * n_out)
    p.covariance.form = LOWER


cdef void describe_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Py_ssize_t first = index * PAIR_BLOCK
    p.kernels.describe_pairs(
        job.f, row_in(p, job.source, job.source.mean) + first,
        row_in(p, job.source, job.source.var) + first,
        row_in(p, job.target, job.target.var) + first, &p.covariance.blocks[index],
    )


cdef void pairs_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Py_ssize_t n = job.source.width
    cdef Py_ssize_t first = index * PAIR_BLOCK
    if p.rule == EXACT:
        p.kernels.exact_pairs(job.f, p.covariance.blocks, p.covariance.matrix, first, n)
    else:
        p.kernels.scaled_pairs(
            row_in(p, job.target, job.target.gain), p.covariance.matrix, first, n
        )


cdef void through_activation(
    Pass* p, Function f, Slot* source, Slot* target, bint marginal
) noexcept nogil:
    cdef Py_ssize_t n = source.width, n_blocks = count_blocks(n, PAIR_BLOCK), i
    cdef Job job
    job.p = p
    job.source = source
    job.target = target
    job.f = f
    p.kernels.activate(
        f, p.rule, source.row_step // 8, row_in(p, source, source.mean),
        row_in(p, source, source.var), row_in(p, target, target.mean),
        row_in(p, target, target.var), row_in(p, target, target.gain),
    )
    if marginal or p.covariance.form == DIAGONAL:
        return
    if p.covariance.form == WHOLE:
        for i in range(n):
            clear_from_diagonal(p.covariance.matrix, i)
        p.covariance.form = LOWER
    if p.rule == EXACT:
        run(&p.team, describe_task, &job, n_blocks, 2000.0 * n)
    run(&p.team, pairs_task, &job, n_blocks, (150.0 if p.rule == EXACT else 8.0) * n * n)
