"""The exported C, compiled once, for a surrogate whose tables are in memory. What an export has as
constants, each thread here has in `current`."""

cimport cython

import ctypes

import numpy as np

from tagi_cy.export.tables import MOST_PROPAGATED, MemoryTables, structure

cdef extern from *:
    """
    #include <stdint.h>
    #ifdef _MSC_VER
        #define _Thread_local __declspec(thread)
    #endif
    static _Thread_local struct {
        const void *model;
        size_t n_inputs, n_outputs, tape, extra, work;
    } current;
    #define MODEL (*(const Model *)current.model)
    #define X current.n_inputs
    #define Y current.n_outputs
    #define TAPE current.tape
    #define EXTRA current.extra
    #define WORK current.work
    #define MOST_PROPAGATED SIZE_MAX
    #include "activations.inc"
    #include "network.inc"
    #include "members.inc"
    #include "description.inc"
    #include "committee.inc"
    #include "propagation.inc"
    #undef X
    #undef Y
    #define make_current(shape) memcpy(&current, shape, sizeof current)
    #define MODEL_BYTES sizeof(Model)
    #define MEMBER_BYTES sizeof(Member)
    """
    size_t MODEL_BYTES, MEMBER_BYTES
    void make_current(const Shape* shape) noexcept nogil
    int predict_point "predict" (const double*, double*, double*, double*, double*) noexcept nogil
    int propagate_point "propagate" (
        const double*, const double*, double*, double*, double*, double*
    ) noexcept nogil

assert ctypes.sizeof(structure("Model")) == MODEL_BYTES
assert ctypes.sizeof(structure("Member")) == MEMBER_BYTES


@cython.final
cdef class Runtime:
    def __cinit__(self, model, bint propagation, tolerance):
        cdef Py_ssize_t x = model.n_inputs, y = model.n_outputs
        if propagation and y > MOST_PROPAGATED:
            raise ValueError(
                f"A surrogate of over {MOST_PROPAGATED:,} outputs has too large a covariance. "
                "Pass propagation=False."
            )
        tables = MemoryTables(model, tolerance)
        cdef Py_ssize_t size = tables.propagate_work if propagation else tables.work
        cdef double[::1] work = np.zeros(size + x * y * propagation)
        self.owners, self.work = (tables, work), &work[0]
        self.cross_cov = &work[size] if propagation else NULL
        self.shape = Shape(
            <void*><size_t>ctypes.addressof(tables.model), x, y, tables.sizes["tape"],
            tables.sizes["extra"], tables.work,
        )

    cdef int predict(
        self, Py_ssize_t n, const double* x, double* mean, double* epistemic_var, double* noise_var
    ) noexcept nogil:
        cdef Py_ssize_t width = self.shape.n_inputs, size = self.shape.n_outputs, i
        cdef int failed = 0
        make_current(&self.shape)
        for i in range(n):
            failed |= predict_point(x + i * width, mean + i * size, epistemic_var + i * size,
                                    noise_var + i * size, self.work)
        return failed

    cdef int propagate(
        self, const double* mean, const double* cov, double* mean_out, double* cov_out,
        double* cross_cov,
    ) noexcept nogil:
        if self.cross_cov == NULL:
            return 1
        make_current(&self.shape)
        cdef int status = propagate_point(
            mean, cov, mean_out, cov_out, cross_cov if cross_cov else self.cross_cov, self.work
        )
        return 1 if status == 2 else status
