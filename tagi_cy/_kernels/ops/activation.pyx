"""An activation, under any of the three rules."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer

import numpy as np

from tagi_cy._kernels.core.operation cimport SPAN, Job, Operation, run_spans, span_length
from tagi_cy._kernels.core.state cimport Pass, Slot, advance, row_of
from tagi_cy._kernels.ops.covariance cimport through_activation
from tagi_cy._kernels.simd.table cimport (
    ADDS, DIVIDES, LINEAR, LONG_TERMS, MAX_TERMS, MOST_STEPS, MULTIPLIES, SIGMOID, Family, Kernels,
    Step,
)

cnp.import_array()

# In the order of `Family`.
FAMILIES = (
    "rectifier", "gelu", "sine", "exponential", "sigmoid", "tanh", "softplus", "silu", "elu",
    "formula",
)
ARITHMETIC = {"add": ADDS, "multiply": MULTIPLIES, "divide": DIVIDES}


cdef void activate_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Py_ssize_t at = index * SPAN
    job.p.kernels.activate(
        (<Activation>job.operation).function, job.p.rule, span_length(job, at),
        job.source.mean + at, advance(job.source.var, at), job.target.mean + at,
        advance(job.target.var, at), job.target.gain + at,
    )


@cython.final
cdef class Activation(Gated):
    """A formula has a row of `steps` for each `Step`."""

    def __init__(self, int source, str family, double slope=0, double scale=0, steps=()):
        if len(steps) > MOST_STEPS:
            raise ValueError(f"A formula may have {MOST_STEPS} steps, not {len(steps)}.")
        self.source, self.activates, self.steps = source, True, np.array(steps, np.float64)
        self.function = Function(
            <Family><int>FAMILIES.index(family), len(steps), slope, scale,
            <Step*>cnp.PyArray_DATA(self.steps),
        )
        self.series_terms = LONG_TERMS if self.function.family >= SIGMOID else MAX_TERMS

    def evaluate(self, table, z):
        """The plain function and its derivative, with a float64 table."""
        cdef Kernels* kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
        cdef cnp.ndarray given = np.ascontiguousarray(z, np.float64)
        cdef cnp.ndarray value = np.empty_like(given), gain = np.empty_like(given)
        cdef Py_ssize_t n = given.size
        with nogil:
            kernels.activate(self.function, LINEAR, n, given.data, NULL, value.data, NULL,
                             gain.data)
        return value, gain

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.work = 30.0 * itemsize * width
        self.full_work = 8.0 * width * width
        return Operation.place(self, width, itemsize, offset)

    cdef void forward(self, Pass* p) noexcept nogil:
        run_spans(self, p, activate_task, 10 if p.rule == LINEAR else 30)

    cdef void differentiate(self, Pass* p, Py_ssize_t points) noexcept nogil:
        cdef Slot* source = &p.slots[self.source]
        cdef Slot* target = &p.slots[self.target]
        cdef Py_ssize_t n = source.row_step // 8, i
        for i in range(points):
            p.kernels.moment_derivatives(
                self.function, n, row_of(source, source.mean, i), row_of(source, source.var, i),
                row_of(target, target.moment_derivatives, i), points * n,
            )

    cdef void propagate(self, Pass* p) noexcept nogil:
        through_activation(
            p, self.function, &p.slots[self.source], &p.slots[self.target], self.marginal
        )
