"""The moments of a function of standard normal points, refined until they meet a tolerance.

The points are scrambled Sobol' points. Each output y has a control c with exact moments, and β is
its regression on that. With sample moments, the mean is ȳ − β c̄, and the covariance is
S_y + β (Σ_c − S_c) β. What uncertain parameters add is a second term of the same form, with
β = 1 and no Σ. It costs more for each point and usually needs few, so each term has its own count.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport exp, fabs, hypot, isfinite, log, pow, sqrt
from libc.string cimport memset

import numpy as np

from tagi_cy._kernels.core.arrays cimport copy_rows, read, table_of
from tagi_cy._kernels.core.operation cimport padded_row
from tagi_cy._kernels.core.plan cimport aligned_zeros
from tagi_cy._kernels.core.product cimport multiply
from tagi_cy._kernels.core.state cimport nothing
from tagi_cy._kernels.core.workspace cimport take
from tagi_cy._kernels.simd.table cimport corner, matrix, round_up, subkey, transposed

cnp.import_array()

cdef enum Sum:
    VALUE
    CONTROL
    VALUE_SQUARE  # with the spread's, and the own variance
    CONTROL_SQUARE
    PRODUCT
    SUMS

cdef enum Summary:
    VALUE_MEAN
    CONTROL_MEAN
    BETA
    VARIANCE  # the term's part of the output's
    OWN       # a sum over the points
    FIRST_ERROR
    SUMMARIES

cdef enum:
    UNMOVED = 4096  # points that must all give one value before it is taken as constant
    # A term takes one in this many of its most points before it gives up on an output. At the rate
    # of random points, its error is then four times what they all would leave.
    PATIENCE = 16

# The 98% point for the replicates' mean. That leaves 95% after taking the worse of the mean and the
# std, and stopping at the first estimate that is low enough.
cdef double STUDENT = 2.6
cdef double STRETCH = 1.4        # of the first principal coordinate
cdef double PARAMETER_COST = 10  # of a point of that term, in those of the other

# A projected error is out of reach beyond this many tolerances. The margin is for a scatter that is
# high by chance, and for a rate that is still rising.
cdef double MARGIN = 2

replicates, principal, patience, margin = REPLICATES, PRINCIPAL, PATIENCE, MARGIN


cdef Matrix take_matrix(Arena* arena, Py_ssize_t rows, Py_ssize_t columns) noexcept:
    return matrix(take(arena, rows * padded_row(columns, 8)), padded_row(columns, 8), 8)


cdef inline void clear(Matrix a, Py_ssize_t rows) noexcept nogil:
    memset(a.data, 0, rows * a.row_step)


cdef void lay_out(Arena* arena, Cubature* c) noexcept:
    """Given its sizes, `block` and `lead`."""
    cdef Py_ssize_t width = c.n_inputs, size = c.n_outputs, term, k
    c.n_coordinates = round_up(PRINCIPAL + width, 8)
    c.digits = <uint32_t*>take(arena, 4 * c.n_coordinates)
    c.seeds = <uint32_t*>take(arena, 4 * (PILOT + 1) * REPLICATES * c.n_coordinates)
    c.principal = take_matrix(arena, c.lead, width)
    c.opposite = take_matrix(arena, width, c.lead)
    c.batch.points = take_matrix(arena, c.block, c.n_coordinates)
    if arena.base != NULL:
        c.batch.points = corner(c.batch.points, 0, c.lead)
    c.batch.values = take_matrix(arena, c.block, size)
    c.batch.controls = take_matrix(arena, c.block, size)
    c.batch.spread = take_matrix(arena, c.block, size)
    c.batch.own = take_matrix(arena, c.block, size)
    for term in range(2):
        c.tallies[term].sums = take_matrix(arena, REPLICATES * SUMS, size)
        c.tallies[term].summary = take_matrix(arena, SUMMARIES, size)
        c.tallies[term].points = take_matrix(arena, 1, width)
        for k in range(2):
            c.tallies[term].products[k] = take_matrix(arena, size, size)
            c.tallies[term].crosses[k] = take_matrix(arena, size, width)
    c.weights, c.weighted = take_matrix(arena, 1, c.block), take_matrix(arena, c.block, size)
    c.spare = take_matrix(arena, 3, max(width, size))
    c.mean, c.cov = take_matrix(arena, 1, size), take_matrix(arena, size, size)
    c.cross = take_matrix(arena, size, width)


cdef void aim(
    Cubature* c, const uint32_t[:, ::1] directions, double tolerance, uint64_t key
) noexcept:
    cdef Py_ssize_t i
    c.directions, c.most = &directions[0, 0], <Py_ssize_t>REPLICATES << directions.shape[0]
    c.tolerance = tolerance
    for i in range((PILOT + 1) * REPLICATES * c.n_coordinates):
        c.seeds[i] = <uint32_t>subkey(key, i)


cdef void next_points(Cubature* c, Term term, Py_ssize_t first, Py_ssize_t rows) noexcept nogil:
    """The principal directions V take the leading coordinates t, and the others w keep what is
    orthogonal to those: the point is w + (t − w Vᵀ) V.

    The first of them is stretched, and weighted to match. Its tails would otherwise make most of
    the error, since each replicate has only a point or two there.
    """
    cdef Matrix w = c.batch.points, t = corner(w, 0, -c.lead)
    cdef Py_ssize_t n = c.n_coordinates, index, changed, bit, i
    c.batch.term, c.batch.first, c.batch.rows = term, first, rows
    for index in range(first // REPLICATES, (first + rows) // REPLICATES):
        changed, bit = index ^ (index - 1), 0
        if index == first // REPLICATES:
            memset(c.digits, 0, 4 * n)
            changed = index
        while changed >> bit:
            for i in range(n if changed >> bit & 1 else 0):
                c.digits[i] ^= c.directions[bit * n + i]
            bit += 1
        c.kernels.scrambled_normals(n, c.digits, c.seeds + term * REPLICATES * n, REPLICATES,
                                    corner(t, index * REPLICATES - first, 0))
    for i in range(rows):
        row(c.weights, 0)[i] = 1
        if c.lead and term == INPUTS:
            row(c.weights, 0)[i] = exp((1 - STRETCH * STRETCH) / 2 * row(t, i)[0] ** 2)
            row(t, i)[0] *= STRETCH
    if c.lead and term != PILOT:
        multiply(c.kernels, rows, c.lead, c.n_inputs, w, c.opposite, t, t)
        multiply(c.kernels, rows, c.n_inputs, c.lead, t, c.principal, w, w)


cdef void add_products(const Cubature* c, Matrix a, Matrix products, Matrix crosses) noexcept nogil:
    """The lower triangle of Σ w aᵀ a, and unless `crosses` is nothing, Σ w aᵀ u."""
    cdef Py_ssize_t size = c.n_outputs, rows = c.batch.rows, i, j
    for i in range(rows):
        for j in range(size):
            row(c.weighted, i)[j] = row(c.weights, 0)[i] * row(a, i)[j]
    for i in range(0, size, 32):
        multiply(c.kernels, min(32, size - i), min(i + 32, size), rows,
                 transposed(corner(c.weighted, 0, i)), a, corner(products, i, 0),
                 corner(products, i, 0))
    if crosses.data != NULL:
        multiply(c.kernels, size, c.n_inputs, rows, transposed(c.weighted), c.batch.points, crosses,
                 crosses)


cdef void add_batch(Cubature* c, Tally* tally) noexcept nogil:
    """The points of the PARAMETERS all have the weight one."""
    cdef const Batch* batch = &c.batch
    cdef Py_ssize_t size = c.n_outputs, step = tally.sums.row_step // 8, i, j
    cdef double* sums
    cdef double y, control, weight
    for i in range(batch.rows):
        sums, weight = row(tally.sums, i % REPLICATES * SUMS), row(c.weights, 0)[i]
        tally.weights[i % REPLICATES] += weight
        tally.weight += weight
        for j in range(size):
            y, control = row(batch.values, i)[j], row(batch.controls, i)[j]
            sums[VALUE * step + j] += weight * y
            sums[CONTROL * step + j] += weight * control
            sums[VALUE_SQUARE * step + j] += weight * y * y
            sums[CONTROL_SQUARE * step + j] += weight * control * control
            sums[PRODUCT * step + j] += weight * y * control
        for j in range(size if batch.term == PARAMETERS else 0):
            sums[VALUE_SQUARE * step + j] += row(batch.spread, i)[j] ** 2 + row(batch.own, i)[j]
            row(tally.summary, OWN)[j] += row(batch.own, i)[j]
    multiply(c.kernels, 1, c.n_inputs, batch.rows, c.weights, batch.points, tally.points,
             tally.points)
    add_products(c, batch.values, tally.products[0], tally.crosses[0])
    add_products(c, batch.controls, tally.products[1], tally.crosses[1])
    if batch.term == PARAMETERS:
        add_products(c, batch.spread, tally.products[0], nothing())
    tally.n += batch.rows


cdef inline double average(const Tally* tally, Sum kind, Py_ssize_t j) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t r
    for r in range(REPLICATES):
        total += row(tally.sums, r * SUMS + kind)[j]
    return total / tally.weight


cdef void summarise(const Cubature* c, Tally* tally, Term term) noexcept nogil:
    """A control's variance may lie in a tail that no point has reached, so β does not go by a
    sample variance that is far below the exact one."""
    cdef Py_ssize_t j
    cdef double y, control, y_var, control_var, exact = 0, beta = 1
    for j in range(c.n_outputs):
        y, control = average(tally, VALUE, j), average(tally, CONTROL, j)
        y_var = average(tally, VALUE_SQUARE, j) - y * y
        control_var = average(tally, CONTROL_SQUARE, j) - control * control
        if term == INPUTS:
            exact = row(c.cov, j)[j]
            beta = (average(tally, PRODUCT, j) - y * control) / max(control_var, exact / 2, 1e-300)
        row(tally.summary, VALUE_MEAN)[j], row(tally.summary, CONTROL_MEAN)[j] = y, control
        row(tally.summary, BETA)[j] = beta
        row(tally.summary, VARIANCE)[j] = y_var + beta * beta * (exact - control_var)


cdef double error_of(const Tally* tally, Py_ssize_t j, double std) noexcept nogil:
    """Of the output's mean or std, whichever is larger, over its std."""
    cdef double y = row(tally.summary, VALUE_MEAN)[j], control = row(tally.summary, CONTROL_MEAN)[j]
    cdef double beta = row(tally.summary, BETA)[j], scale = REPLICATES / (tally.weight * std)
    cdef double mean = y - beta * control, of_mean = 0, of_std = 0, square
    cdef Py_ssize_t step = tally.sums.row_step // 8, r
    cdef double* sums
    # The average of y² − 2 ȳ y − β² (c² − 2 c̄ c), by which a point moves the variance.
    square = average(tally, VALUE_SQUARE, j) - 2 * y * y
    square -= beta * beta * (average(tally, CONTROL_SQUARE, j) - 2 * control * control)
    for r in range(REPLICATES):
        sums = row(tally.sums, r * SUMS) + j
        of_mean += (
            scale * (sums[VALUE * step] - beta * sums[CONTROL * step] - tally.weights[r] * mean)
        ) ** 2
        of_std += (scale / (2 * std) * (
            sums[VALUE_SQUARE * step] - 2 * y * sums[VALUE * step] - tally.weights[r] * square
            - beta * beta * (sums[CONTROL_SQUARE * step] - 2 * control * sums[CONTROL * step])
        )) ** 2
    if not isfinite(of_mean + of_std):
        return of_mean + of_std
    return STUDENT * sqrt(max(of_mean, of_std) / (REPLICATES * (REPLICATES - 1)))


cdef inline double growth_for(double excess, double fallen, double grown) noexcept nogil:
    """The factor on the points that would bring an error of `excess` tolerances within reach. It
    has `fallen` by one factor while they have `grown` by another, and is projected at that rate,
    which in the end is at least the one half of random points."""
    cdef double rate = log(max(fallen, 1.0)) / log(max(grown, 2.0))
    return pow(max(excess / MARGIN, 1.0), 1 / max(rate, 0.5))


@cython.ufunc
cdef double growth_needed(double excess, double fallen, double grown) noexcept nogil:
    return growth_for(excess, fallen, grown)


cdef bint in_reach(const Cubature* c, Tally* tally, Py_ssize_t j, double error) noexcept nogil:
    """Whether the most points may bring that output's error within the tolerance."""
    cdef double* first = row(tally.summary, FIRST_ERROR) + j
    if tally.n == tally.least:
        first[0] = error
    return PATIENCE * tally.n < c.most or c.most >= tally.n * growth_for(
        error / c.tolerance, first[0] / max(error, 1e-150), <double>tally.n / tally.least
    )


cdef double measure(Cubature* c) noexcept nogil:
    """Sets what each term still pursues, and returns the error of both, over all the outputs."""
    cdef Tally* inputs = &c.tallies[0]
    cdef Tally* parameters = &c.tallies[1]
    cdef Py_ssize_t j, term
    cdef double var, std, error
    cdef double worst[2]
    worst[0] = worst[1] = inputs.pursued = parameters.pursued = 0
    for j in range(c.n_outputs):
        var = row(inputs.summary, VARIANCE)[j] if inputs.n else row(c.cov, j)[j]
        # Rounding leaves a scatter that no number of points would remove.
        std = 1e-9 * fabs(row(c.mean, 0)[j]) + 1e-150
        if 0 < inputs.n < UNMOVED and var <= std * std < row(c.cov, j)[j]:
            worst[0] = inputs.pursued = 1
        std += sqrt(max(var + row(parameters.summary, VARIANCE)[j], 0.0))
        for term in range(2):
            error = error_of(&c.tallies[term], j, std) if c.tallies[term].n else 0
            if not isfinite(error + std):
                return error + std
            worst[term] = max(worst[term], error)
            if in_reach(c, &c.tallies[term], j, error):
                c.tallies[term].pursued = max(c.tallies[term].pursued, error)
    return hypot(worst[0], worst[1])


cdef Py_ssize_t square_root(
    const Kernels* kernels, Table cov, Py_ssize_t n, Matrix root, Matrix spare
) noexcept nogil:
    """R with Rᵀ R = cov, by Cholesky's method with pivots; returns its rank. If cov is a little
    short of semi-definite, its diagonal is kept, and the other entries give way."""
    cdef double* left = row(spare, 0)  # of each variance
    cdef double* inverse = row(spare, 1)
    cdef double* known = row(spare, 2)
    cdef Py_ssize_t rank, pivot, i
    cdef double best, scale, entry
    clear(root, n)
    for i in range(n):
        left[i], known[i] = max(read(cov, i, i), 0.0), 0
        inverse[i] = 1 / max(left[i], 1e-300)
    for rank in range(n):
        pivot, best = -1, 1e-14 * n
        for i in range(n):
            if left[i] * inverse[i] > best:
                pivot, best = i, left[i] * inverse[i]
        if pivot < 0:
            return rank
        if rank:
            multiply(kernels, 1, n, rank, transposed(corner(root, 0, pivot)), root,
                     corner(spare, 2, 0), nothing())
        best = sqrt(left[pivot])
        scale, left[pivot] = 1 / best, 0
        for i in range(n):
            entry = (read(cov, pivot, i) - known[i]) * scale if left[i] > 0 else 0
            if entry * entry > left[i]:
                entry = sqrt(left[i]) if entry > 0 else -sqrt(left[i])
            row(root, rank)[i], left[i] = entry, max(left[i] - entry * entry, 0.0)
        row(root, rank)[pivot] = best
    return n


cdef void add_term(Cubature* c, const Tally* tally, Term term) noexcept nogil:
    """To the results, of which the term of the INPUTS first scales the control's by β."""
    cdef double* y = row(tally.summary, VALUE_MEAN)
    cdef double* control = row(tally.summary, CONTROL_MEAN)
    cdef double* beta = row(tally.summary, BETA)
    cdef double share = 1 / tally.weight, mean
    cdef Py_ssize_t size = c.n_outputs, i, j
    for i in range(size):
        mean = y[i] - beta[i] * control[i]
        row(c.mean, 0)[i] += mean
        for j in range(i + 1):
            row(c.cov, i)[j] = row(c.cov, j)[i] = (
                share * row(tally.products[0], i)[j] - y[i] * y[j] + beta[i] * beta[j] * (
                    row(c.cov, i)[j] + control[i] * control[j]
                    - share * row(tally.products[1], i)[j]
                )
            )
        row(c.cov, i)[i] = max(row(c.cov, i)[i] + share * row(tally.summary, OWN)[i], 0.0)
        for j in range(c.n_inputs):
            row(c.cross, i)[j] = beta[i] * row(c.cross, i)[j] + share * (
                row(tally.crosses[0], i)[j] - beta[i] * row(tally.crosses[1], i)[j]
                - mean * row(tally.points, 0)[j]
            )
    if term == INPUTS and size > 1:
        # Outputs that nearly determine each other may now be short of semi-definite.
        j = square_root(c.kernels, Table(c.cov, 8), size, tally.products[0], c.spare)
        multiply(c.kernels, size, size, max(j, 1), transposed(tally.products[0]), tally.products[0],
                 c.cov, nothing())


cdef bint grow(
    Cubature* c, Term term, Py_ssize_t n, Integrand integrand, void* context
) noexcept nogil:
    cdef Tally* tally = &c.tallies[<int>term]
    cdef int k
    if tally.n == 0:
        clear(tally.summary, SUMMARIES)
        tally.least = n
        if n == 0:
            return True
        memset(tally.weights, 0, sizeof(tally.weights))
        tally.weight = 0
        clear(tally.points, 1)
        clear(tally.sums, REPLICATES * SUMS)
        for k in range(2):
            clear(tally.products[k], c.n_outputs)
            clear(tally.crosses[k], c.n_outputs)
    while tally.n < n:
        next_points(c, term, tally.n, min(c.block, n - tally.n))
        if not integrand(context, &c.batch):
            return False
        add_batch(c, tally)
    summarise(c, tally, term)
    return True


cdef inline Py_ssize_t next_count(Py_ssize_t n, double excess) noexcept nogil:
    """The points are most even at a power of two, and next to that at its quarters."""
    cdef Py_ssize_t power = REPLICATES
    while 2 * power <= n:
        power *= 2
    return 2 * power if excess > 1.4 or power < 16 * REPLICATES else n + power // 4


cdef double refine(
    Cubature* c, Integrand integrand, void* context, Py_ssize_t inputs, Py_ssize_t parameters
) noexcept nogil:
    """From that many points of each term on. Without points of the INPUTS, the control is the
    function. Returns the error, which is negative if the integrand gave up. No points are spent on
    an output that is out of reach, such as a rare event, but its error still counts."""
    cdef Tally* tallies = c.tallies
    cdef Term term
    cdef Py_ssize_t n
    cdef double error, pursued
    tallies[0].n = tallies[1].n = 0
    if not (grow(c, INPUTS, inputs, integrand, context)
            and grow(c, PARAMETERS, parameters, integrand, context)):
        return -1
    error = measure(c)
    while isfinite(error):
        pursued = hypot(tallies[0].pursued, tallies[1].pursued)
        if pursued <= c.tolerance:
            break
        term = INPUTS if (
            tallies[0].pursued ** 2 / max(tallies[0].n, 1)
            > tallies[1].pursued ** 2 / max(PARAMETER_COST * tallies[1].n, 1)
        ) else PARAMETERS
        if tallies[<int>term].n == c.most:
            break
        n = next_count(tallies[<int>term].n, pursued / c.tolerance)
        if not grow(c, term, n, integrand, context):
            return -1
        error = measure(c)
    if inputs:
        add_term(c, &tallies[0], INPUTS)
    if parameters:
        add_term(c, &tallies[1], PARAMETERS)
    return error


@cython.final
cdef class Callbacks:
    cdef object mean, variance, error
    cdef Py_ssize_t n_inputs, n_outputs

    cdef void put(self, cnp.ndarray values, Matrix target):
        copy_rows(table_of(values), 0, NULL, Table(target, 8), len(values), self.n_outputs)

    cdef int fill(self, const Batch* batch) except -1:
        cdef cnp.ndarray points = np.empty((batch.rows, self.n_inputs))
        copy_rows(Table(batch.points, 8), 0, NULL, table_of(points), batch.rows, self.n_inputs)
        if batch.term == INPUTS:
            values, controls = self.mean(points)
            self.put(values, batch.values)
            self.put(controls, batch.controls)
        else:
            clear(batch.values, batch.rows)
            clear(batch.controls, batch.rows)
            self.put(self.variance(points), batch.own)
        return 0


cdef bint call_back(void* callbacks, const Batch* batch) noexcept with gil:
    try:
        (<Callbacks>callbacks).fill(batch)
    except BaseException as error:
        (<Callbacks>callbacks).error = error
        return False
    return True


def integrate(
    table, mean, variance, cnp.ndarray centre, cnp.ndarray slopes, directions, double tolerance,
    uint64_t seed, Py_ssize_t block, Py_ssize_t inputs, Py_ssize_t parameters,
):
    """(mean, cov, cross, error) of a Python function of points u (n, X).

    `mean(u)` gives its values less the `centre` (1, Y), and the control u slopesᵀ, for `slopes`
    (Y, X). `variance(u)` gives what is added to the diagonal. All are float64.
    """
    cdef Cubature c
    cdef Callbacks callbacks = Callbacks()
    cdef Arena arena = Arena(NULL, 0)
    callbacks.mean, callbacks.variance = mean, variance
    c.kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
    c.n_outputs, c.n_inputs = callbacks.n_outputs, callbacks.n_inputs = (<object>slopes).shape
    c.block, c.lead = round_up(block, REPLICATES), 0
    lay_out(&arena, &c)
    cdef cnp.ndarray memory = aligned_zeros(arena.used), cov = slopes @ slopes.T
    cdef cnp.ndarray result = np.empty_like(centre), cross = np.empty_like(slopes)
    arena = Arena(cnp.PyArray_BYTES(memory), 0)
    lay_out(&arena, &c)
    aim(&c, directions, tolerance, seed)
    callbacks.put(centre, c.mean)
    callbacks.put(cov, c.cov)
    copy_rows(table_of(slopes), 0, NULL, Table(c.cross, 8), c.n_outputs, c.n_inputs)
    cdef double error = refine(&c, call_back, <void*>callbacks, inputs, parameters)
    if callbacks.error is not None:
        raise callbacks.error
    copy_rows(Table(c.mean, 8), 0, NULL, table_of(result), 1, c.n_outputs)
    copy_rows(Table(c.cov, 8), 0, NULL, table_of(cov), c.n_outputs, c.n_outputs)
    copy_rows(Table(c.cross, 8), 0, NULL, table_of(cross), c.n_outputs, c.n_inputs)
    return result[0], cov, cross, error


def covariance_root(table, cnp.ndarray cov):
    """(rank, X): R with Rᵀ R = cov."""
    cdef Py_ssize_t n = len(cov), step = padded_row(n, 8)
    cdef cnp.ndarray memory = aligned_zeros((n + 3) * step)
    cdef Matrix root = matrix(cnp.PyArray_BYTES(memory), step, 8)
    cdef Kernels* kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
    cdef Py_ssize_t rank = square_root(kernels, table_of(cov), n, root, corner(root, n, 0))
    return memory.view(np.float64).reshape(n + 3, -1)[:rank, :n]
