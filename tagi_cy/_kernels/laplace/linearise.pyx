"""A one-output network between learned warps, and its derivatives, on the engine's plan.

Each input passes log(1 + κ x)/κ and the output passes (exp(κ g) − 1)/κ, each with its own
warp parameter κ. At κ = 0 they are the identity, and at κ = std/mean of the raw column they are
its logarithm and exponential, which turn products and powers into sums. Both go on straight from a
limit, so that neither leaves its domain or runs away.

The parameters θ are each dense layer's weights (in, out) and biases, and then the warp parameters.
"""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport ddot, dtrmm

import numpy as np

from tagi_cy._kernels.core.operation cimport Operation
from tagi_cy._kernels.core.parallel cimport Team
from tagi_cy._kernels.core.plan cimport aligned_zeros
from tagi_cy._kernels.core.state cimport Pass, Slot, row_of
from tagi_cy._kernels.core.workspace cimport JACOBIAN, Needs, borrow
from tagi_cy._kernels.simd.table cimport LINEAR, Kernels, Warp, Warped

cnp.import_array()

cdef enum:
    BLOCK = 64
    FACTOR_BLOCK = 256  # rows that share one reading of the posterior's factor


def warp(table, cnp.ndarray values, cnp.ndarray kappas, double limit, bint of_outputs):
    """Each column of a contiguous array through its warp, with a float64 table of kernels."""
    cdef Kernels* kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
    cdef cnp.ndarray result = np.empty_like(values), slopes = np.empty_like(kappas)
    cdef Warp function = kernels.warp_outputs if of_outputs else kernels.warp_inputs
    cdef Py_ssize_t width = len(kappas), i
    for i in range(len(values)):
        function(width, data(values) + i * width, data(kappas), limit,
                 Warped(data(result) + i * width, data(slopes), NULL))
    return result


cdef inline void scaled(
    Py_ssize_t n, double factor, const double* a, const double* b, double* out
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(n):
        out[j] = factor * a[j] * b[j]


@cython.final
cdef class Linearisation:
    """For one thread at a time. `places` are the offsets of θ's entries in the plan's vector.
    All arrays are contiguous float64."""

    def __init__(self, Plan plan, cnp.ndarray places, bint warps):
        self.plan, self.places, self.warps = plan, places, warps
        self.n_parameters = len(places) + warps * (plan.n_inputs + 1)
        self.workspace = borrow(plan, Needs(BLOCK, JACOBIAN, 1, 1, 0, 0, 0))
        self.call = KernelCall()
        self.vector = aligned_zeros(plan.size)
        self.scratch = np.zeros((4, BLOCK * (plan.n_inputs + 1)))

    cdef int begin(self) except -1:
        cdef Team team = self.call.begin(1, None)
        team.leads = False  # these calls are short
        self.workspace.begin(team, LINEAR)
        self.workspace.lanes.mean = cnp.PyArray_BYTES(self.vector)
        return 0

    cdef int end(self) except -1:
        return self.call.end()

    cdef void evaluate_block(self, const double* x, double* out, Derivatives wanted) noexcept nogil:
        """The scratch has four parts: κ, values, slopes and derivatives by κ. Each has the
        block's inputs, and then its outputs."""
        cdef Pass* p = self.workspace.lanes
        cdef Py_ssize_t d = self.plan.n_inputs, part = self.scratch.shape[1], i, j, at
        cdef Py_ssize_t last = BLOCK * d
        cdef Slot* inputs = &p.slots[0]
        cdef Slot* output = &p.slots[self.plan.output]
        cdef Slot* source
        cdef Slot* target
        cdef double* kappas = <double*>self.scratch.data
        cdef Warped warped = Warped(kappas + part, kappas + 2 * part, NULL)
        cdef double* row
        cdef double* sensitivity
        cdef double weight
        cdef int step
        if wanted.parameters != NULL:
            warped.by_kappa = kappas + 3 * part
        if self.warps:
            p.kernels.warp_inputs(p.rows * d, x, kappas, self.floor, warped)
        p.kernels.move_runs(p.rows, d, warped.value if self.warps else <double*>x, 8 * d,
                            inputs.mean, inputs.row_step, False)
        self.plan.forward(p, self.plan.output)
        for i in range(p.rows):
            warped.value[last + i] = row_of(output, output.mean, i)[0]
        p.kernels.warp_outputs(p.rows, warped.value + last, kappas + last, self.ceiling,
                               Warped(out, warped.slope + last, kappas + 3 * part + last))
        if wanted.parameters == NULL and wanted.inputs == NULL:
            return
        for i in range(p.rows):
            row_of(output, output.innovation, i)[0] = warped.slope[last + i]
        # With gains for derivatives, the sweep of equation 4 is backpropagation.
        self.plan.backward(p, self.plan.output)
        for i in range(p.rows):
            for j in range(d if wanted.inputs != NULL else 0):
                wanted.inputs[i * d + j] = row_of(inputs, inputs.innovation, i)[j] * (
                    warped.slope[i * d + j] if self.warps else 1
                )
            if wanted.parameters == NULL:
                continue
            row, at = wanted.parameters + i * self.n_parameters, 0
            weight = 1 if wanted.row_scale == NULL else wanted.row_scale[i]
            for step in range(self.plan.output):
                if (<Operation>self.plan.steps[step]).has_parameters:
                    source, target = &p.slots[step], &p.slots[step + 1]
                    sensitivity = row_of(target, target.innovation, i)
                    for j in range(source.width + 1):
                        scaled(
                            target.width,
                            weight * (row_of(source, source.mean, i)[j] if j < source.width else 1),
                            sensitivity, wanted.column_scale + at, row + at,
                        )
                        at += target.width
            for j in range(self.warps * (d + 1)):
                row[at + j] = weight * wanted.column_scale[at + j] * (
                    warped.by_kappa[i * d + j] * row_of(inputs, inputs.innovation, i)[j] if j < d
                    else warped.by_kappa[last + i]
                )

    cdef void evaluate(
        self, const double* theta, const double* x, Py_ssize_t n, double* out, Derivatives wanted
    ) noexcept nogil:
        cdef Pass* p = self.workspace.lanes
        cdef Py_ssize_t d = self.plan.n_inputs, first = 0, i
        cdef Py_ssize_t n_weights = self.n_parameters - self.warps * (d + 1)
        for i in range(n_weights):
            (<double*>p.mean)[(<cnp.int64_t*>self.places.data)[i]] = theta[i]
        for i in range(min(<Py_ssize_t>BLOCK, n) if self.warps else 0):
            memcpy(<double*>self.scratch.data + i * d, theta + n_weights, 8 * d)
            (<double*>self.scratch.data)[BLOCK * d + i] = theta[n_weights + d]
        while first < n:
            p.rows = min(<Py_ssize_t>BLOCK, n - first)
            self.evaluate_block(x + first * d, out + first, wanted)
            first += BLOCK
            if wanted.parameters != NULL:
                wanted.parameters += BLOCK * self.n_parameters
            if wanted.row_scale != NULL:
                wanted.row_scale += BLOCK
            if wanted.inputs != NULL:
                wanted.inputs += BLOCK * d

    def run(
        self, cnp.ndarray theta, cnp.ndarray x, cnp.ndarray column_scale=None,
        cnp.ndarray by_parameters=None, cnp.ndarray by_inputs=None,
    ):
        """The outputs (n,). Also fills the arrays of derivatives that it is given."""
        cdef Py_ssize_t n = len(x)
        cdef cnp.ndarray out = np.empty(n)
        cdef Derivatives wanted = Derivatives(
            data(by_parameters), NULL, data(column_scale), data(by_inputs)
        )
        self.begin()
        with nogil:
            self.evaluate(<double*>theta.data, <double*>x.data, n, <double*>out.data, wanted)
        self.end()
        return out

    def moments(self, cnp.ndarray theta, cnp.ndarray x, cnp.ndarray scale, cnp.ndarray factor):
        """The outputs and their variances, if θ/scale has the covariance Uᵀ U, where U is the
        lower triangular `factor`."""
        cdef Py_ssize_t n = len(x), first = 0, i
        cdef cnp.ndarray mean = np.empty(n), var = np.empty(n)
        cdef cnp.ndarray block = np.empty((min(n, FACTOR_BLOCK), self.n_parameters))
        cdef Derivatives wanted = Derivatives(data(block), NULL, data(scale), NULL)
        cdef int size = <int>self.n_parameters, rows, one = 1
        cdef double unit = 1
        cdef double* row
        self.begin()
        with nogil:
            while first < n:
                rows = <int>min(<Py_ssize_t>FACTOR_BLOCK, n - first)
                self.evaluate(<double*>theta.data, <double*>x.data + first * self.plan.n_inputs,
                              rows, <double*>mean.data + first, wanted)
                dtrmm("L", "U", "T", "N", &size, &rows, &unit, <double*>factor.data, &size,
                      wanted.parameters, &size)
                for i in range(rows):
                    row = wanted.parameters + i * size
                    (<double*>var.data)[first + i] = ddot(&size, row, &one, row, &one)
                first += rows
        self.end()
        return mean, var
