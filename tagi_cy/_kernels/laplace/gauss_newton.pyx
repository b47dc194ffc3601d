"""Gauss-Newton: Gaussian conditioning of all of a network's parameters at once.

In units of the prior, u = θ/prior std, and with each row divided by its relative noise std, the
posterior's mode minimises E = |r|²/σ² + |u|². With J the Jacobian, Levenberg and Marquardt's
step at the damping λ, with c = 1/(1 + λ), is

    δ = −c u + S (r + c J u),        S = (JᵀJ + σ²/c)⁻¹ Jᵀ = Jᵀ (J Jᵀ + σ²/c)⁻¹,

and the smaller of the two matrices is the one factorised. Applying S again to what the linear
model missed turns the step along the valley, which saves most of the steps.

A derivative is observed as the difference between a pair of points. J is stored by rows, so
Fortran sees Jᵀ.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport ddot, dgemv, dsyrk, dtrmm, dtrsv
from scipy.linalg.cython_lapack cimport dpotrf, dtpqrt, dtrtri

import numpy as np

from tagi_cy._kernels.laplace.linearise cimport Derivatives, Linearisation, data

cnp.import_array()

cdef enum:
    ATTEMPTS = 8
    CORRECTIONS = 2

cdef int STEP = 1
cdef double ONE = 1, ZERO = 0


cdef inline double squared(int n, double* x) noexcept nogil:
    return ddot(&n, x, &STEP, x, &STEP)


@cython.final
cdef class GaussNewton:
    """Holds one member's rows and scratch. All arrays are contiguous float64."""

    cdef Linearisation model
    cdef object arrays
    cdef int n, runs, points  # the observations, those of them that are values, and their points
    cdef int size, side
    cdef bint by_rows
    cdef double* x
    cdef double* y
    cdef double* weight
    cdef double* jacobian
    cdef double* gram
    cdef double* factor
    cdef double* residual  # these four have one entry a row,
    cdef double* expected
    cdef double* missed
    cdef double* spare
    cdef double* u  # and these one a parameter
    cdef double* move
    cdef double* trial
    cdef double* candidate
    cdef readonly double misfit  # |r|² after the latest step

    def __init__(self, Linearisation model, cnp.ndarray x, cnp.ndarray y, cnp.ndarray weight):
        """`weight` is the inverse of each point's relative noise std. If `y` is shorter than `x`,
        its last entries are the differences within pairs of points."""
        self.model = model
        self.n, self.points, self.size = len(y), len(x), model.n_parameters
        self.runs = 2 * self.n - self.points
        self.by_rows = self.n < self.size
        self.side = min(self.n, self.size)
        jacobian, squares = np.empty((self.points, self.size)), np.zeros((2, self.side, self.side))
        rows, columns = np.empty((4, self.points)), np.empty((4, self.size))
        self.arrays = x, y, weight, jacobian, squares, rows, columns
        self.x, self.y, self.weight, self.jacobian = data(x), data(y), data(weight), data(jacobian)
        self.gram, self.factor = data(squares[0]), data(squares[1])
        self.residual, self.expected = data(rows[0]), data(rows[1])
        self.missed, self.spare = data(rows[2]), data(rows[3])
        self.u, self.move = data(columns[0]), data(columns[1])
        self.trial, self.candidate = data(columns[2]), data(columns[3])

    cdef double residuals(self, double* theta, double* out, Derivatives wanted) noexcept nogil:
        cdef Py_ssize_t i, j, at, size = self.size
        cdef double* jacobian = wanted.parameters
        self.model.evaluate(theta, self.x, self.points, out, wanted)
        for i in range(self.runs):
            out[i] = self.weight[i] * (self.y[i] - out[i])
        for i in range(self.runs, self.n):
            at = 2 * i - self.runs
            out[i] = self.weight[at] * (self.y[i] - (out[at] - out[at + 1]))
            for j in range(size if jacobian != NULL else 0):
                jacobian[i * size + j] = jacobian[at * size + j] - jacobian[(at + 1) * size + j]
        return squared(self.n, out)

    cdef void apply_jacobian(self, char* form, double* x, double* out) noexcept nogil:
        """out = J x in the form "T", and Jᵀ x in the form "N"."""
        dgemv(form, &self.size, &self.n, &ONE, self.jacobian, &self.size, x, &STEP, &ZERO, out,
              &STEP)

    cdef bint factorise(self, double ridge) noexcept nogil:
        cdef int i, info
        cdef Py_ssize_t at
        for i in range(self.side):
            at = <Py_ssize_t>i * (self.side + 1)
            memcpy(self.factor + at, self.gram + at, 8 * (self.side - i))
            self.factor[at] += ridge
        dpotrf("L", &self.side, self.factor, &self.side, &info)
        return info == 0

    cdef void smooth(self, double* rows, double* out) noexcept nogil:
        """out = S rows, which are overwritten."""
        cdef double* solved = rows if self.by_rows else out
        if not self.by_rows:
            self.apply_jacobian("N", rows, out)
        dtrsv("L", "N", "N", &self.side, self.factor, &self.side, solved, &STEP)
        dtrsv("L", "T", "N", &self.side, self.factor, &self.side, solved, &STEP)
        if self.by_rows:
            self.apply_jacobian("N", rows, out)

    cdef double attempt(
        self, double* theta, double* std, double noise, double c, double energy
    ) noexcept nogil:
        """Move θ if that lowers E. Returns the fall of E over the linear model's, or zero."""
        cdef double best = energy, promised, misfit, new, previous = 0
        cdef Derivatives nothing = Derivatives(NULL, NULL, NULL, NULL)
        cdef int i, correction
        if not self.factorise(noise / c):
            return 0
        self.apply_jacobian("T", self.u, self.spare)
        for i in range(self.n):
            self.spare[i] = self.residual[i] + c * self.spare[i]
        self.smooth(self.spare, self.move)
        for i in range(self.size):
            self.move[i] -= c * self.u[i]
            self.trial[i] = self.u[i] + self.move[i]
        self.apply_jacobian("T", self.move, self.expected)
        for i in range(self.n):
            self.expected[i] = self.residual[i] - self.expected[i]
        promised = energy - squared(self.n, self.expected) / noise - squared(self.size, self.trial)
        for correction in range(CORRECTIONS + 1):
            if correction:
                for i in range(self.n):
                    self.missed[i] -= self.expected[i]
                self.smooth(self.missed, self.move)
                for i in range(self.size):
                    self.trial[i] += self.move[i]
            for i in range(self.size):
                self.candidate[i] = self.trial[i] * std[i]
            misfit = self.residuals(self.candidate, self.missed, nothing)
            new = misfit / noise + squared(self.size, self.trial)
            if correction and not new < previous:
                break
            previous = new
            if new < best:
                best, self.misfit = new, misfit
                memcpy(theta, self.candidate, 8 * self.size)
        return (energy - best) / max(promised, 1e-300)

    cdef bint measure(self, double noise, double* gamma) noexcept nogil:
        """MacKay's γ of each parameter: 1 − posterior variance/prior variance. Overwrites J."""
        cdef int i, j, info, length
        cdef double* column
        if not self.factorise(noise):
            return False
        dtrtri("L", "N", &self.side, self.factor, &self.side, &info)
        if self.by_rows:
            dtrmm("R", "L", "T", "N", &self.size, &self.n, &ONE, self.factor, &self.n,
                  self.jacobian, &self.size)
            for j in range(self.size):
                gamma[j] = 0
            for i in range(self.n):
                column = self.jacobian + <Py_ssize_t>i * self.size
                for j in range(self.size):
                    gamma[j] += column[j] * column[j]
        else:
            for j in range(self.size):
                length = self.size - j
                column = self.factor + <Py_ssize_t>j * (self.size + 1)
                gamma[j] = 1 - noise * squared(length, column)
        return True

    def step(
        self, cnp.ndarray theta, cnp.ndarray prior_std, double noise, double damping,
        cnp.ndarray gamma=None,
    ):
        """Improve θ in place and return the next damping. Fills `gamma` if it is given,
        unless the noise is too small to factorise at, which leaves it alone."""
        cdef double* values = data(theta)
        cdef double* std = data(prior_std)
        cdef double* gammas = data(gamma)
        cdef double energy, gain
        cdef int i, depth = max(self.n, self.size)
        self.model.begin()
        with nogil:
            self.misfit = self.residuals(
                values, self.residual, Derivatives(self.jacobian, self.weight, std, NULL)
            )
            for i in range(self.size):
                self.u[i] = values[i] / std[i]
            energy = self.misfit / noise + squared(self.size, self.u)
            dsyrk("L", "T" if self.by_rows else "N", &self.side, &depth, &ONE, self.jacobian,
                  &self.size, &ZERO, self.gram, &self.side)
            for _ in range(ATTEMPTS):
                gain = self.attempt(values, std, noise, 1 / (1 + damping), energy)
                if gain > 0:
                    gain = 2 * min(gain, 1.0) - 1
                    damping *= max(1 / 3.0, 1 - gain * gain * gain)  # Nielsen's rule
                    break
                damping = min(max(3 * damping, 0.1), 1e12)
            if gammas != NULL:
                self.measure(noise, gammas)
        self.model.end()
        return damping


def absorb_rows(cnp.ndarray triangle, cnp.ndarray block, bint is_triangle=False):
    """Update a QR factorisation's R with more rows, which are overwritten. Both arrays are the
    transposes, so that Fortran sees them upright. Unlike SciPy's wrapper, this frees the GIL."""
    cdef int size = len(triangle), rows = block.shape[1], panel = min(size, 16), info
    cdef int ragged = size if is_triangle else 0
    cdef cnp.ndarray scratch = np.empty((2, panel * size))
    cdef double* reflectors = data(scratch)
    with nogil:
        dtpqrt(&rows, &size, &ragged, &panel, <double*>triangle.data, &size, <double*>block.data,
               &rows, reflectors, &panel, reflectors + <Py_ssize_t>panel * size, &info)


def inverse_factor(cnp.ndarray triangle):
    """The inverse of a lower triangular matrix."""
    cdef cnp.ndarray inverse = triangle.copy()
    cdef int size = len(inverse), info
    with nogil:
        dtrtri("U", "N", &size, <double*>inverse.data, &size, &info)
    return inverse
