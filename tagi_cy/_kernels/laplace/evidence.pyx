"""The hyperparameters of a Gaussian process, by their posterior's mode.

The inputs and the output are scaled to [0, 1], and each passes its own warp
t = log(1 + (eᵖ − 1) u)/p, whose slopes at the two ends have the ratio eᵖ. A point's coordinates
are w = t/length and a few more, t B, along learned directions. The warped outputs have the
covariance v K, with

    K = k(|w − w′|) + trend · (t − ½)·(t′ − ½)/length² + constant + diag(nugget + c noise slope²).

If the last input is a cheaper model's prediction, K also has guide · ((t − ½)(t′ − ½) + 1) of that
input. A derivative is observed as the scaled difference D between a pair of points, so its
covariance is D K Dᵀ, with a nugget of its own.

The cost is −log evidence, with the output warp's Jacobian. With α = K⁻¹ t, its derivative by K is
W = (K⁻¹ − α αᵀ/v)/2. Under known noise c = 1/v, and otherwise v is at its best, tᵀα/n.

The hyperparameters q are log length (X), p (X), B (X, rank), and then the output's p, log nugget,
log trend, log c, the derivatives' log nugget and log guide. Their prior is q = centre + root z with
z standard normal, and L-BFGS runs on z. It is written out here because SciPy's would hold the GIL
for longer than the evaluations take.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY, exp, expm1, fabs, log, log1p, sqrt
from libc.string cimport memcpy, memset
from scipy.linalg.cython_blas cimport daxpy, ddot, dgemv, dsymm, dsymv, dsyr, dsyrk, dtrmm, dtrsv
from scipy.linalg.cython_lapack cimport dlauum, dpotrf, dtrtri

import numpy as np

from tagi_cy._kernels.laplace.linearise cimport data
from tagi_cy._kernels.simd.table cimport CENTRE_BLOCK, Centres, Kernels, round_up

cnp.import_array()

cdef enum:
    MEMORY = 24  # L-BFGS's pairs
    SHARED = 6   # hyperparameters that belong to no input
    LEAF = 24    # triangles up to this side go to LAPACK whole

cdef int STEP = 1
cdef double ONE = 1, ZERO = 0, MINUS_ONE = -1
cdef double CONSTANT = 10
LEAST_NUGGET = 1e-11  # keeps K positive definite in float64
LEAST_SLOPE_NUGGET = 1e-9  # since differences magnify the rounding
NO_GUIDE = -50  # as its logarithm
cdef double least_nugget = LEAST_NUGGET, least_slope_nugget = LEAST_SLOPE_NUGGET
cdef double no_guide = NO_GUIDE


cdef inline double dot(int n, double* a, double* b) noexcept nogil:
    return ddot(&n, a, &STEP, b, &STEP)


cdef inline void add(int n, double factor, double* x, double* total) noexcept nogil:
    daxpy(&n, &factor, x, &STEP, total, &STEP)


cdef void warp_column(int n, double* u, double p, double* t, double* by_p) noexcept nogil:
    p = 1e-6 if fabs(p) < 1e-6 else p
    cdef double kappa = expm1(p)
    cdef int i
    for i in range(n):
        t[i] = log1p(kappa * u[i]) / p
        by_p[i] = ((1 + kappa) * u[i] / (1 + kappa * u[i]) - t[i]) / p


cdef inline double log_slope_by_p(double u, double p, double kappa) noexcept nogil:
    return (1 + kappa) * (1 / kappa - u / (1 + kappa * u)) - 1 / p


cdef void invert_triangle(int n, double* a, int step) noexcept nogil:
    """By halves, whose products run several times as fast as dtrtri's own small panels."""
    cdef int top = round_up(n // 2, 8), rest = n - top, info
    cdef double* last = a + <Py_ssize_t>top * (step + 1)
    if n <= LEAF:
        dtrtri("U", "N", &n, a, &step, &info)
        return
    invert_triangle(top, a, step)
    invert_triangle(rest, last, step)
    dtrmm("L", "U", "N", "N", &top, &rest, &MINUS_ONE, a, &step, a + top * step, &step)
    dtrmm("R", "U", "N", "N", &top, &rest, &ONE, last, &step, a + top * step, &step)


cdef void square_triangle(int n, double* a, int step) noexcept nogil:
    """U Uᵀ in place, by halves likewise."""
    cdef int top = round_up(n // 2, 8), rest = n - top, info
    cdef double* last = a + <Py_ssize_t>top * (step + 1)
    if n <= LEAF:
        dlauum("U", &n, a, &step, &info)
        return
    square_triangle(top, a, step)
    dsyrk("U", "N", &top, &rest, &ONE, a + top * step, &step, &ONE, a, &step)
    dtrmm("R", "U", "T", "N", &top, &rest, &ONE, last, &step, a + top * step, &step)
    square_triangle(rest, last, step)


@cython.final
cdef class Evidence:
    """One output's rows and scratch, for one thread. Tables have a row for each coordinate, so
    Fortran sees them as (runs, coordinates). Only the upper triangles are used."""

    cdef Kernels* kernels
    cdef object arrays
    cdef int n, runs, points  # the observations, those of them that are values, and their points
    cdef int d, rank, size, step, order
    cdef double gain      # on a pair's difference
    cdef bint known
    cdef double* u        # (X + 1, step): the inputs, and then the output
    cdef double* t        # these two likewise: warped, and derivatives by p
    cdef double* by_p
    cdef double* w        # (X + rank + 1, step), ending with ones
    cdef double* pulled   # likewise
    cdef double* sloped   # (X, step)
    cdef double* matrix   # (n, step)
    cdef double* full     # (points, step), as is the next. With no pairs, it is the matrix.
    cdef double* decline
    cdef double* noise    # these four have one entry an observation
    cdef double* given
    cdef double* scatter
    cdef double* alpha
    cdef double* centre   # and these four one a hyperparameter
    cdef double* q
    cdef double* by_q
    cdef double* point
    cdef double* root
    cdef readonly double variance  # v, at the latest evaluation

    def __init__(
        self, table, int order, int rank, cnp.ndarray unit, cnp.ndarray noise, bint known,
        cnp.ndarray centre, cnp.ndarray root, cnp.ndarray slopes, double gain,
    ):
        """`unit` is (points, X + 1): the runs, and then a pair of points for each of the `slopes`,
        with their run's output. `noise` (runs,) and the slopes are in that column's units."""
        self.kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
        self.runs, self.points, self.n = len(noise), len(unit), len(noise) + len(slopes)
        self.d, self.size = unit.shape[1] - 1, len(centre)
        self.order, self.rank, self.known, self.gain = order, rank, known, gain
        # No power of two, which the cache dislikes.
        self.step = round_up(self.points, CENTRE_BLOCK) + 8
        tables = np.zeros((6, self.d + rank + 1, self.step))
        tables[0, :self.d + 1, :self.points], tables[3, -1, :self.points] = unit.T, 1
        tables[0, self.d, self.runs:self.n] = unit[self.runs::2, self.d]
        squares = np.zeros((2 + (self.n > self.runs), self.points, self.step))
        rows, columns = np.zeros((4, self.n)), np.zeros((3, self.size))
        rows[0, :self.runs], rows[3, self.runs:] = noise, slopes
        self.arrays = tables, squares, rows, columns, centre, root
        self.full, self.given = data(squares[len(squares) - 1]), data(rows[3])
        self.u, self.t, self.by_p = data(tables[0]), data(tables[1]), data(tables[2])
        self.w, self.pulled, self.sloped = data(tables[3]), data(tables[4]), data(tables[5])
        self.decline, self.matrix = data(squares[0]), data(squares[1])
        self.noise, self.scatter, self.alpha = data(rows[0]), data(rows[1]), data(rows[2])
        self.q, self.by_q, self.point = data(columns[0]), data(columns[1]), data(columns[2])
        self.centre, self.root = data(centre), data(root)

    cdef void place_runs(self) noexcept nogil:
        cdef int n = self.points, d = self.d, step = self.step, i, j, r
        cdef double* t
        cdef double inverse
        memset(self.w + d * step, 0, 8 * self.rank * step)
        for j in range(d):
            t, inverse = self.t + j * step, exp(-self.q[j])
            warp_column(n, self.u + j * step, self.q[d + j], t, self.by_p + j * step)
            for i in range(n):
                t[i] -= 0.5
                self.w[j * step + i] = t[i] * inverse
            for r in range(self.rank):
                add(n, self.q[2 * d + j * self.rank + r], t, self.w + (d + r) * step)

    cdef void contract(self) noexcept nogil:
        """matrix = D full Dᵀ."""
        cdef int runs = self.runs, i, j, at
        cdef double square = self.gain * self.gain
        cdef double* column
        cdef double* up
        cdef double* down
        for i in range(runs):
            memcpy(self.matrix + i * self.step, self.full + i * self.step, 8 * (i + 1))
        for i in range(runs, self.n):
            column, up = self.matrix + i * self.step, self.full + (2 * i - runs) * self.step
            down = up + self.step
            up[2 * i - runs + 1] = down[2 * i - runs]
            for j in range(runs):
                column[j] = self.gain * (up[j] - down[j])
            for j in range(runs, i + 1):
                at = 2 * j - runs
                column[j] = square * ((up[at] - down[at]) - (up[at + 1] - down[at + 1]))

    cdef void expand(self) noexcept nogil:
        """full = Dᵀ matrix D."""
        cdef int runs = self.runs, i, j, at
        cdef double square = self.gain * self.gain
        cdef double* column
        cdef double* up
        cdef double* down
        for i in range(runs):
            memcpy(self.full + i * self.step, self.matrix + i * self.step, 8 * (i + 1))
        for i in range(runs, self.n):
            column, up = self.matrix + i * self.step, self.full + (2 * i - runs) * self.step
            down = up + self.step
            for j in range(runs):
                up[j] = self.gain * column[j]
                down[j] = -up[j]
            for j in range(runs, i + 1):
                at = 2 * j - runs
                up[at] = down[at + 1] = square * column[j]
                down[at] = up[at + 1] = -up[at]

    cdef void correlate(self, double* last) noexcept nogil:
        """K without its constant and its diagonal."""
        cdef int m = self.points, d = self.d, step = self.step, i, j
        cdef Centres centres = Centres(self.w, d + self.rank, step, self.order)
        cdef double trend = exp(last[2]), guide = exp(last[5])
        for i in range(m):
            for j in range(centres.width):
                self.point[j] = self.w[j * step + i]
            self.kernels.correlate(&centres, i + 1, self.point, self.full + i * step,
                                   self.decline + i * step)
        dsyrk("U", "N", &m, &d, &trend, self.w, &step, &ONE, self.full, &step)
        if last[5] > no_guide:
            dsyr("U", &m, &guide, self.t + (d - 1) * step, &STEP, self.full, &step)
        if self.n > self.runs:
            self.contract()

    cdef double fit_outputs(self) noexcept nogil:
        """The cost at q. Leaves K's Cholesky factor, and α."""
        cdef int n = self.n, runs = self.runs, d = self.d, step = self.step, i, j, info
        cdef double* last = self.q + self.size - SHARED
        cdef double* t = self.t + d * step
        cdef double* column
        cdef double p = 1e-6 if fabs(last[0]) < 1e-6 else last[0], kappa = expm1(p)
        cdef double c = exp(last[3]), constant = CONSTANT + exp(last[5])
        cdef double nugget = exp(last[1]) + least_nugget
        cdef double slope_nugget = exp(last[4]) + least_slope_nugget
        cdef double cost = 0, middle = 0, slope, misfit, u
        self.correlate(last)
        warp_column(runs, self.u + d * step, p, t, self.by_p + d * step)
        for i in range(runs):
            middle += t[i] / runs
        for i in range(n):
            column, u = self.matrix + i * step, self.u[d * step + i]
            slope = kappa / p / (1 + kappa * u)
            self.scatter[i] = c * self.noise[i] * slope * slope
            if i < runs:
                for j in range(i + 1):
                    column[j] += constant
                column[i] += nugget + self.scatter[i]
                t[i] -= middle
            else:
                column[i] += slope_nugget
                t[i] = slope * self.given[i]
                self.by_p[d * step + i] = t[i] * log_slope_by_p(u, p, kappa)
            self.alpha[i] = t[i]
            cost -= log(slope)
        dpotrf("U", &n, self.matrix, &step, &info)
        if info:
            return INFINITY
        dtrsv("U", "T", "N", &n, self.matrix, &step, self.alpha, &STEP)
        misfit = dot(n, self.alpha, self.alpha)
        dtrsv("U", "N", "N", &n, self.matrix, &step, self.alpha, &STEP)
        self.variance = 1 / c if self.known else misfit / n + 1e-30
        for i in range(n):
            cost += log(self.matrix[i * (step + 1)])
        return cost + (misfit / self.variance + n * log(self.variance)) / 2

    cdef void differentiate_shared(self) noexcept nogil:
        """Turns the matrix into 2 W, and finds what needs no points of the last derivatives."""
        cdef int n = self.n, runs = self.runs, d = self.d, step = self.step, i, j
        cdef double* last = self.q + self.size - SHARED
        cdef double* by_last = self.by_q + self.size - SHARED
        cdef double* ones = self.w + (d + self.rank) * step
        cdef double* column
        cdef double p = 1e-6 if fabs(last[0]) < 1e-6 else last[0], kappa = expm1(p), share
        invert_triangle(n, self.matrix, step)
        square_triangle(n, self.matrix, step)
        memset(by_last, 0, 8 * SHARED)
        for i in range(n):
            column, share = self.matrix + i * step, self.alpha[i] / self.variance
            for j in range(i + 1):
                column[j] -= share * self.alpha[j]
            by_last[0] += share * self.by_p[d * step + i] + (
                (column[i] * self.scatter[i] - 1) * log_slope_by_p(self.u[d * step + i], p, kappa)
            )
            by_last[1 if i < runs else 4] += column[i] / 2
            by_last[3] += column[i] * self.scatter[i] / 2
            if i < runs and last[5] > no_guide:
                by_last[5] += exp(last[5]) * (dot(i + 1, column, ones) - column[i] / 2)
        share = dot(runs, self.alpha, ones) / self.variance / runs
        by_last[0] -= share * dot(runs, self.by_p + d * step, ones)
        by_last[1] *= exp(last[1])
        by_last[4] *= exp(last[4])
        if self.known:
            by_last[3] += (dot(n, self.alpha, self.t + d * step) / self.variance - n) / 2

    cdef void differentiate(self) noexcept nogil:
        """After `fit_outputs`: the cost's derivatives by q."""
        cdef int n = self.points, d = self.d, step = self.step, width = d + self.rank + 1, i, j, r
        cdef double* last = self.q + self.size - SHARED
        cdef double* by_last = self.by_q + self.size - SHARED
        cdef double* sums = self.pulled + (width - 1) * step
        cdef double* by_w
        cdef double* column
        cdef double trend = exp(last[2]), guide = exp(last[5])
        self.differentiate_shared()
        if self.n > self.runs:
            self.expand()
        for i in range(n):
            by_w, column = self.decline + i * step, self.full + i * step
            for j in range(i + 1):
                by_w[j] *= column[j]
        dsymm("L", "U", &n, &width, &ONE, self.decline, &step, self.w, &step, &ZERO, self.pulled,
              &step)
        dsymm("L", "U", &n, &d, &trend, self.full, &step, self.w, &step, &ZERO, self.sloped, &step)
        for j in range(width - 1):
            for i in range(n):
                self.pulled[j * step + i] -= sums[i] * self.w[j * step + i]
        for j in range(d):
            by_w, column = self.pulled + j * step, self.by_p + j * step
            by_last[2] += dot(n, self.sloped + j * step, self.w + j * step) / 2
            add(n, 1, self.sloped + j * step, by_w)
            self.by_q[j] = -dot(n, by_w, self.w + j * step)
            self.by_q[d + j] = dot(n, by_w, column) * exp(-self.q[j])
            for r in range(self.rank):
                by_w, i = self.pulled + (d + r) * step, 2 * d + j * self.rank + r
                self.by_q[i] = dot(n, by_w, self.t + j * step)
                self.by_q[d + j] += self.q[i] * dot(n, by_w, column)
        if last[5] > no_guide:
            column = self.t + (d - 1) * step
            dsymv("U", &n, &guide, self.full, &step, column, &STEP, &ZERO, sums, &STEP)
            by_last[5] += dot(n, sums, column) / 2
            self.by_q[2 * d - 1] += dot(n, sums, self.by_p + (d - 1) * step)

    cdef double cost_at(self, double* z) noexcept nogil:
        cdef int i
        memcpy(self.q, self.centre, 8 * self.size)
        dgemv("T", &self.size, &self.size, &ONE, self.root, &self.size, z, &STEP, &ONE, self.q,
              &STEP)
        for i in range(self.size):
            if not fabs(self.q[i]) < 60:
                return INFINITY
        self.place_runs()
        return self.fit_outputs() + dot(self.size, z, z) / 2

    cdef void gradient_at(self, double* z, double* gradient) noexcept nogil:
        """After `cost_at` the same z."""
        self.differentiate()
        memcpy(gradient, z, 8 * self.size)
        dgemv("N", &self.size, &self.size, &ONE, self.root, &self.size, self.by_q, &STEP, &ONE,
              gradient, &STEP)

    cdef double descend(self, double* z, int limit, double tolerance, double* work) noexcept nogil:
        """Nocedal's two-loop recursion, with steps shortened until Armijo's condition holds."""
        cdef int m = self.size, count = 0, calm = 0, i, k
        cdef double* gradient = work
        cdef double* direction = work + m
        cdef double* trial = work + 2 * m
        cdef double* moves = work + 3 * m
        cdef double* changes = moves + MEMORY * m
        cdef double shares[MEMORY]
        cdef double curvatures[MEMORY]
        cdef double cost = self.cost_at(z), scale, slope, length, new, curvature
        if not cost < INFINITY:
            return INFINITY
        self.gradient_at(z, gradient)
        scale = 0.3 / (sqrt(dot(m, gradient, gradient)) + 1)
        while limit > 0 and calm < 3:
            memcpy(direction, gradient, 8 * m)
            for k in range(count - 1, max(count - MEMORY, 0) - 1, -1):
                i = k % MEMORY
                shares[i] = dot(m, moves + i * m, direction) / curvatures[i]
                add(m, -shares[i], changes + i * m, direction)
            for i in range(m):
                direction[i] *= scale
            for k in range(max(count - MEMORY, 0), count):
                i = k % MEMORY
                add(m, shares[i] - dot(m, changes + i * m, direction) / curvatures[i],
                    moves + i * m, direction)
            slope = dot(m, direction, gradient)
            length = min(1.0, 2 / (sqrt(dot(m, direction, direction)) + 1e-300))
            for _ in range(8):
                memcpy(trial, z, 8 * m)
                add(m, -length, direction, trial)
                new = self.cost_at(trial)
                if new <= cost - 1e-4 * length * slope:
                    break
                length *= 0.3
            else:
                break
            calm = calm + 1 if cost - new < tolerance else 0
            cost, limit = new, limit - 1
            memcpy(z, trial, 8 * m)
            memcpy(trial, gradient, 8 * m)
            self.gradient_at(z, gradient)
            for i in range(m):
                trial[i] = gradient[i] - trial[i]
                direction[i] *= -length
            curvature = dot(m, direction, trial)
            if curvature > 0:
                i, count = count % MEMORY, count + 1
                memcpy(moves + i * m, direction, 8 * m)
                memcpy(changes + i * m, trial, 8 * m)
                curvatures[i], scale = curvature, curvature / dot(m, trial, trial)
            else:
                scale *= 2
        return self.cost_at(z)

    def cost(self, cnp.ndarray z, cnp.ndarray gradient):
        """−log posterior at z, up to a constant. Also fills its gradient."""
        cdef double result = self.cost_at(data(z))
        self.gradient_at(data(z), data(gradient))
        return result

    def minimise(self, cnp.ndarray z, int limit, double tolerance):
        """Improve z in place for up to `limit` steps, or until three in a row gain less than the
        tolerance. Returns the cost there."""
        cdef cnp.ndarray work = np.empty((3 + 2 * MEMORY, self.size))
        cdef double result
        with nogil:
            result = self.descend(<double*>z.data, limit, tolerance, <double*>work.data)
        return result
