"""Operations that only move units about or add them."""

cimport cython
cimport numpy as cnp
from libc.string cimport memset

import numpy as np

from tagi_cy._kernels.core.operation cimport (
    SPAN, Job, Operation, pass_on, run_rows, run_spans, run_tasks, span_length, task_rows,
)
from tagi_cy._kernels.core.state cimport Pass, Slot, advance
from tagi_cy._kernels.simd.table cimport Route, count_blocks

cnp.import_array()

ROUTE = np.dtype([(name, np.intp) for name in ("target", "source", "length")] + [("weight", float)])


cdef inline void add_both(Job* job, Py_ssize_t at, char* a, char* b, char* out) noexcept nogil:
    cdef Py_ssize_t n = span_length(job, at)
    if a != NULL and b != NULL:
        job.p.kernels.add_product(n, a + at, b + at, NULL, out + at)
    else:
        pass_on(job.p, n, advance(a if b == NULL else b, at), advance(out, at), False)


cdef inline void hand_back(Job* job, Py_ssize_t at, Slot* slot) noexcept nogil:
    cdef Py_ssize_t n = span_length(job, at)
    pass_on(job.p, n, job.target.innovation + at, advance(slot.innovation, at), slot.reached)
    pass_on(job.p, n, advance(job.target.precision, at), advance(slot.precision, at), slot.reached)


cdef void sum_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    add_both(job, index * SPAN, job.source.mean, job.other.mean, job.target.mean)
    add_both(job, index * SPAN, job.source.var, job.other.var, job.target.var)


cdef void sum_backward_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    hand_back(job, index * SPAN, job.source)
    hand_back(job, index * SPAN, job.other)


cdef void sum_tangent_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    add_both(job, index * SPAN, job.source.innovation, job.other.innovation, job.target.innovation)


@cython.final
cdef class Sum(Operation):
    """The end of a residual block. The operations after `fork` lead to `other`, and those after
    `other` lead from `fork` to `source`. Diagonal mode takes the two as independent."""

    def __init__(self, int source, int other, int fork):
        self.source, self.other, self.fork, self.joins = source, other, fork, True

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.work, self.full_work = 10.0 * itemsize * width, 100.0 * width * width
        return Operation.place(self, width, itemsize, offset)

    cdef void forward(self, Pass* p) noexcept nogil:
        run_spans(self, p, sum_task, 10)

    cdef void backward(self, Pass* p) noexcept nogil:
        run_spans(self, p, sum_backward_task, 10)

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_spans(self, p, sum_tangent_task, 5)


cdef void select_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    (<Selection>job.operation).move(job, index, job.source.mean, job.target.mean, False)
    (<Selection>job.operation).move(job, index, job.source.var, job.target.var, False)


cdef void select_backward_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    (<Selection>job.operation).move(job, index, job.source.innovation, job.target.innovation, True)
    (<Selection>job.operation).move(job, index, job.source.precision, job.target.precision, True)


cdef void select_tangent_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    (<Selection>job.operation).move(job, index, job.source.innovation, job.target.innovation, False)


@cython.final
cdef class Selection(Operation):
    """For each of `passes`, `count` runs of `length` units that lie `step` apart in the source.
    The first pass starts at the unit `first`, and each other one a run further on.

    That is a transposition, or one half of each pixel's channels. The two halves of a slot are
    its only readers, and each writes its own part of the innovations.
    """

    cdef Py_ssize_t passes, count, length, step, first
    cdef Py_ssize_t rows  # of one task

    def __init__(
        self, int source, Py_ssize_t passes, Py_ssize_t count, Py_ssize_t length, Py_ssize_t step,
        Py_ssize_t first,
    ):
        self.source, self.width = source, passes * count * length
        self.passes, self.count, self.length, self.step, self.first = (
            passes, count, length, step, first
        )

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.work = self.width * (10.0 * itemsize + 60.0 / self.length)
        self.full_work = self.work * (width + self.width)
        self.rows = count_blocks(SPAN, self.width * itemsize)
        return offset

    cdef void move(
        self, Job* job, Py_ssize_t index, char* source, char* target, bint back
    ) noexcept nogil:
        if source == NULL:
            return
        cdef Py_ssize_t size = job.p.kernels.itemsize, first = index * self.rows, row, k
        cdef Py_ssize_t rows = min(self.rows, job.p.rows - first), count = self.count
        cdef Py_ssize_t source_step = self.step * size, target_step = self.length * size
        cdef bint add = job.source.reached and self.width == job.source.width
        cdef char* a
        cdef char* b
        if count == 1:  # then the rows are the runs
            count, rows = rows, 1
            source_step, target_step = job.source.row_step, job.target.row_step
        for row in range(first, first + rows):
            for k in range(self.passes):
                a = source + row * job.source.row_step + (self.first + k * self.length) * size
                b = target + row * job.target.row_step + k * self.count * self.length * size
                if back:
                    job.p.kernels.move_runs(count, self.length, b, target_step, a, source_step, add)
                else:
                    job.p.kernels.move_runs(
                        count, self.length, a, source_step, b, target_step, False
                    )

    cdef void forward(self, Pass* p) noexcept nogil:
        run_tasks(self, p, select_task, count_blocks(p.rows, self.rows))

    cdef void backward(self, Pass* p) noexcept nogil:
        run_tasks(self, p, select_backward_task, count_blocks(p.rows, self.rows))

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_tasks(self, p, select_tangent_task, count_blocks(p.rows, self.rows))


cdef void route_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    (<Routing>job.operation).follow(job, index, job.source.mean, job.target.mean, 1, False)
    (<Routing>job.operation).follow(job, index, job.source.var, job.target.var, 2, False)


cdef void route_backward_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Slot* source = job.source
    (<Routing>job.operation).follow(job, index, source.innovation, job.target.innovation, 1, True)
    (<Routing>job.operation).follow(job, index, source.precision, job.target.precision, 2, True)


cdef void route_tangent_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Slot* source = job.source
    (<Routing>job.operation).follow(job, index, source.innovation, job.target.innovation, 1, False)


@cython.final
cdef class Routing(Operation):
    """A fixed sparse linear map. Term k of the target's unit j is weights[k, j] times the source's
    unit sources[k, j], and no two terms of a unit have the same source."""

    cdef cnp.ndarray table
    cdef const Route* routes
    cdef Py_ssize_t n_routes

    def __init__(self, int source, cnp.ndarray sources, cnp.ndarray weights):
        self.source, self.width = source, sources.shape[1]
        # A term continues a run if it takes the next source unit, with the same weight.
        starts = np.ones((len(sources), self.width), bool)
        starts[:, 1:] = (np.diff(sources) != 1) | (np.diff(weights) != 0)
        first = np.flatnonzero(starts)
        table = np.empty(len(first), ROUTE)
        table["target"], table["length"] = first % self.width, np.diff(first, append=starts.size)
        table["source"], table["weight"] = sources.ravel()[first], weights.ravel()[first]
        table = table[table["weight"] != 0]
        self.table = table[np.argsort(table["target"], kind="stable")]
        self.routes, self.n_routes = <Route*>cnp.PyArray_DATA(self.table), len(self.table)

    cdef Py_ssize_t place(self, Py_ssize_t width, Py_ssize_t itemsize, Py_ssize_t offset) noexcept:
        self.work = 5.0 * itemsize * (self.width + self.table["length"].sum()) + 100 * self.n_routes
        self.full_work = self.work * (width + self.width)
        return offset

    cdef void follow(
        self, Job* job, Py_ssize_t index, char* source, char* target, int power, bint back
    ) noexcept nogil:
        cdef Py_ssize_t first = index * task_rows(job.target), row
        cdef Py_ssize_t rows = min(task_rows(job.target), job.p.rows - first)
        if source == NULL:
            return
        if not back:
            memset(target + first * job.target.row_step, 0, rows * job.target.row_step)
        elif not job.source.reached:
            memset(source + first * job.source.row_step, 0, rows * job.source.row_step)
        for row in range(first, first + rows):
            job.p.kernels.follow_routes(
                self.n_routes, self.routes, source + row * job.source.row_step,
                target + row * job.target.row_step, power, back,
            )

    cdef void forward(self, Pass* p) noexcept nogil:
        run_rows(self, p, route_task)

    cdef void backward(self, Pass* p) noexcept nogil:
        run_rows(self, p, route_backward_task)

    cdef void tangent(self, Pass* p) noexcept nogil:
        run_rows(self, p, route_tangent_task)
