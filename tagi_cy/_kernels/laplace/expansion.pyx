"""A Gaussian process's mean as a sum of kernels around centres, and a linear trend.

A point x has the coordinates w = [s ⊙ t, t B], where t is the warp of x − origin. Its basis is
[k(|w − centre|) for each centre, s ⊙ t, 1], and the mean is the output warp of basis · weights.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport ddot, dgemv, dtrmm
from scipy.linalg.cython_lapack cimport dpstrf

import numpy as np

from tagi_cy._kernels.laplace.linearise cimport data
from tagi_cy._kernels.simd.table cimport CENTRE_BLOCK, Centres, Kernels, Warped, round_up

cnp.import_array()

cdef enum:
    BLOCK = 32

cdef int STEP = 1
cdef double ONE = 1, ZERO = 0


cdef cnp.ndarray by_coordinate(cnp.ndarray points):
    table = np.zeros((points.shape[1], round_up(len(points), CENTRE_BLOCK)))
    table[:, :len(points)] = points.T
    return table


def independent_centres(table, int order, cnp.ndarray points, double tolerance):
    """The points whose kernels the earlier ones do not explain to within the tolerance, by a
    pivoted Cholesky factorisation, and the lower factor of their correlations."""
    cdef Kernels* kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
    cdef cnp.ndarray coordinates = by_coordinate(points)
    cdef int n = len(points), step = coordinates.shape[1], rank, info, i
    cdef Centres centres = Centres(data(coordinates), points.shape[1], step, order)
    cdef cnp.ndarray matrix = np.empty((n, step)), pivots = np.empty(n, np.intc)
    cdef cnp.ndarray work = np.empty(2 * n)
    with nogil:
        for i in range(n):
            kernels.correlate(&centres, i + 1, <double*>points.data + i * centres.width,
                              <double*>matrix.data + i * step, NULL)
        dpstrf("U", &n, <double*>matrix.data, &step, <int*>pivots.data, &rank, &tolerance,
               <double*>work.data, &info)
    return points[pivots[:rank] - 1], np.tril(matrix[:rank, :rank])


def apply_triangle(cnp.ndarray lower, cnp.ndarray rows):
    """Multiply the start of each contiguous row by a lower triangular matrix, in place."""
    cdef int size = len(lower), n = len(rows), step = rows.shape[1]
    with nogil:
        dtrmm("L", "U", "T", "N", &size, &n, &ONE, <double*>lower.data, &size, <double*>rows.data,
              &step)


@cython.final
cdef class Expansion:
    """Threads may share one. All arrays are contiguous float64."""

    cdef Kernels* kernels
    cdef Centres centres
    cdef object arrays
    cdef int d, rank, count
    cdef double floor, ceiling
    cdef double* origin
    cdef double* scales
    cdef double* directions
    cdef double* kappas  # the inputs' for each row of a block, and then the output's
    cdef double* weights

    def __init__(
        self, table, int order, cnp.ndarray origin, cnp.ndarray kappas, double floor,
        double ceiling, cnp.ndarray metric, cnp.ndarray centres, cnp.ndarray weights,
    ):
        """`origin` and `kappas` end with the output's. `metric` has the rows s and Bᵀ."""
        self.kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
        self.d, self.rank, self.count = metric.shape[1], len(metric) - 1, len(centres)
        coordinates = by_coordinate(centres)
        tiled = np.concatenate([np.tile(kappas[:self.d], BLOCK), np.full(BLOCK, kappas[self.d])])
        self.arrays = origin, tiled, metric, coordinates, weights
        self.centres = Centres(data(coordinates), len(coordinates), coordinates.shape[1], order)
        self.origin, self.kappas, self.weights = data(origin), data(tiled), data(weights)
        self.scales, self.directions = data(metric), data(metric) + self.d
        self.floor, self.ceiling = floor, ceiling

    cdef double combine(
        self, double* t, double* basis, double* by_t, double* work
    ) noexcept nogil:
        """basis · weights at one point. Also fills the basis and the slopes, unless NULL."""
        cdef int d = self.d, width = d + self.rank, step = <int>self.centres.step, j, r
        cdef double* w = work
        cdef double* by_w = w + width
        cdef double* value = by_w + width
        cdef double* decline = value + step if by_t != NULL else NULL
        cdef double* trend = self.weights + self.count
        cdef double total = trend[d], pull = 0, along
        for j in range(d):
            w[j] = self.scales[j] * t[j]
            total += trend[j] * w[j]
        for r in range(self.rank):
            along = 0
            for j in range(d):
                along += self.directions[r * d + j] * t[j]
            w[d + r] = along
        self.kernels.correlate(&self.centres, self.count, w, value, decline)
        if basis != NULL:
            memcpy(basis, value, 8 * self.count)
            memcpy(basis + self.count, w, 8 * d)
            basis[self.count + d] = 1
        if by_t != NULL:
            pull = ddot(&self.count, decline, &STEP, self.weights, &STEP)
            for j in range(self.count):
                decline[j] *= self.weights[j]
            dgemv("T", &self.count, &width, &ONE, <double*>self.centres.coordinates, &step,
                  decline, &STEP, &ZERO, by_w, &STEP)
            for j in range(d):
                by_t[j] = self.scales[j] * (by_w[j] - pull * w[j] + trend[j])
                for r in range(self.rank):
                    by_t[j] += self.directions[r * d + j] * (by_w[d + r] - pull * w[d + r])
        return total + ddot(&self.count, value, &STEP, self.weights, &STEP)

    def run(self, cnp.ndarray x, cnp.ndarray basis=None, cnp.ndarray by_inputs=None):
        """The mean, and the output warp's slope there, each (n,). Also fills the basis and the
        mean's derivatives, if it is given arrays for them."""
        cdef Py_ssize_t n = len(x), d = self.d, size = self.count + d + 1, first = 0, rows, i, j
        cdef cnp.ndarray result = np.empty((2, n))
        cdef cnp.ndarray scratch = np.empty(
            (3 * d + 2) * BLOCK + 2 * (d + self.rank + self.centres.step)
        )
        cdef double* mean = data(result)
        cdef double* slope = mean + n
        cdef double* moved = data(scratch)
        cdef Warped t = Warped(moved + d * BLOCK, moved + 2 * d * BLOCK, NULL)
        cdef double* latent = moved + 3 * d * BLOCK
        cdef double* bases = data(basis)
        cdef double* slopes = data(by_inputs)
        with nogil:
            while first < n:
                rows = min(<Py_ssize_t>BLOCK, n - first)
                for i in range(rows):
                    for j in range(d):
                        moved[i * d + j] = (<double*>x.data)[(first + i) * d + j] - self.origin[j]
                self.kernels.warp_inputs(rows * d, moved, self.kappas, self.floor, t)
                for i in range(rows):
                    latent[i] = self.combine(
                        t.value + i * d, NULL if bases == NULL else bases + (first + i) * size,
                        NULL if slopes == NULL else slopes + (first + i) * d, latent + 2 * BLOCK,
                    )
                self.kernels.warp_outputs(rows, latent, self.kappas + d * BLOCK, self.ceiling,
                                          Warped(mean + first, slope + first, latent + BLOCK))
                for i in range(rows):
                    mean[first + i] += self.origin[d]
                    for j in range(d if slopes != NULL else 0):
                        slopes[(first + i) * d + j] *= t.slope[i * d + j] * slope[first + i]
                first += rows
        return result
