"""A compiled network: operations between numbered slots, and one flat vector of parameters."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pycapsule cimport PyCapsule_GetPointer

import numpy as np

from tagi_cy._kernels.core.operation cimport Operation
from tagi_cy._kernels.core.parallel cimport run
from tagi_cy._kernels.core.state cimport Slot
from tagi_cy._kernels.simd.table cimport ROW_BYTES

cnp.import_array()

cdef struct Job:
    Pass* p
    Panel* panels
    bint all_panels


cpdef cnp.ndarray aligned_zeros(Py_ssize_t size):
    cdef cnp.ndarray raw = np.zeros(size + ROW_BYTES, np.uint8)
    cdef Py_ssize_t skip = -<size_t>cnp.PyArray_DATA(raw) % ROW_BYTES
    return raw[skip:skip + size]


cdef void square_task(void* job_, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Job* job = <Job*>job_
    cdef Pass* p = job.p
    cdef Panel* panel = &job.panels[index]
    if panel.needs_squares or job.all_panels:
        p.kernels.squares(panel.size // p.kernels.itemsize, p.mean + panel.offset, NULL,
                          p.mean_square + panel.offset, NULL)


cdef bint follows_marginal(tuple operations, Operation operation):
    return operation.source > 0 and operations[operation.source - 1].marginal


cdef list longest_first(tuple operations):
    """Their panels. An operation's are reversed where that keeps its even stripes at even places,
    and so with the thread that multiplies by them."""
    cdef list own = [(<Operation>operation).panels() for operation in operations], panels = []
    for _, k in sorted([(-min([panel[3] for panel in each], default=0), k)
                        for k, each in enumerate(own)]):
        panels += [(operations[k], panel) for panel in own[k][:: -1 if len(panels) % 2 else 1]]
    return panels


@cython.final
cdef class Plan:
    """Slot 0 is the input, and operation i writes slot i + 1 from any earlier slot.

    Any operations after the slot `output` are a branch that ends in the logarithm of the noise
    variance. The means may be the first of several `copies` of the parameters.
    `require_memory(bytes, what, advice)` may refuse a workspace.
    """

    def __cinit__(
        self, table, Py_ssize_t n_inputs, operations, int output, int n_copies, require_memory
    ):
        cdef Operation operation
        cdef Py_ssize_t i
        self.kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
        self.operations, self.require_memory = tuple(operations), require_memory
        self.n_steps = len(operations)
        self.output = output
        self.noise_output = self.n_steps if self.n_steps > output else 0
        self.first_random, self.is_plain, self.revisited = output, True, set()
        widths, learned, latest = [n_inputs], [False], 0
        for operation in operations:
            operation.target = len(widths)
            self.size = operation.place(widths[operation.source], self.kernels.itemsize, self.size)
            widths.append(operation.width)
            learned.append(operation.has_parameters or learned[operation.source]
                           or learned[operation.other])
            if operation.target <= output and not follows_marginal(self.operations, operation):
                self.revisited |= {operation.source} - {latest}
                if operation.joins and not operation.is_plain:
                    self.revisited |= {operation.other, operation.fork}
                latest = operation.source if operation.marginal else operation.target
            if operation.is_random:
                self.first_random = min(self.first_random, operation.target - 1)
            self.n_weighted += operation.has_parameters
            self.is_plain &= operation.is_plain
            self.mixes_rows |= operation.mixes_rows
            self.needs_tiles |= operation.needs_tiles
            self.work += operation.work
            self.full_work += operation.full_work
        self.widths, self.learned = tuple(widths), tuple(learned)
        self.row_bytes = sum(widths) * self.kernels.itemsize
        self.n_inputs, self.n_outputs = n_inputs, widths[output]
        self.copies = aligned_zeros(n_copies * self.size).reshape(n_copies, self.size)
        self.mean = self.copies[0]
        self.var = aligned_zeros(self.size)
        panels = longest_first(self.operations)
        self.n_panels = len(panels)
        self.steps = <void**>PyMem_Calloc(self.n_steps, sizeof(void*))
        self.panels = <Panel*>PyMem_Calloc(self.n_panels, sizeof(Panel))
        if self.steps == NULL or self.panels == NULL:
            raise MemoryError()
        for i, operation in enumerate(operations):
            self.steps[i] = <void*>operation
        for i, (operation, (first, count, offset, size, stripe)) in enumerate(panels):
            self.panels[i] = Panel(
                <void*>operation, first, count, offset, size, stripe, learned[operation.source]
            )

    def __dealloc__(self):
        PyMem_Free(self.steps)
        PyMem_Free(self.panels)

    cdef void square_weights(self, const Team* team, Pass* p, bint uncertain_inputs) noexcept nogil:
        cdef Job job = Job(p, self.panels, uncertain_inputs)
        run(team, square_task, &job, self.n_panels, 6.0 * self.size)

    cdef void forward(self, Pass* p, int last, int first=0) noexcept nogil:
        """Fill the slots after `first`, up to `last`."""
        cdef int i
        for i in range(first, last):
            (<Operation>self.steps[i]).forward(p)

    cdef void backward(
        self, Pass* p, int last, StepBack step=NULL, Py_ssize_t points=0
    ) noexcept nogil:
        """Carry the innovations of the outputs up to `last` to every slot that has room."""
        cdef Slot* source
        cdef Slot* other
        cdef int i
        for i in range(last):
            p.slots[i].reached = False
        for i in range(last - 1, -1, -1):
            source = other = &p.slots[(<Operation>self.steps[i]).source]
            if (<Operation>self.steps[i]).joins:
                other = &p.slots[(<Operation>self.steps[i]).other]
            if source.innovation != NULL or other.innovation != NULL:
                if step == NULL:
                    (<Operation>self.steps[i]).backward(p)
                else:
                    step(<Operation>self.steps[i], p, points)
                source.reached = other.reached = True

    cdef void tangent(self, Pass* p, int last, int first=0) noexcept nogil:
        cdef int i
        for i in range(first, last):
            (<Operation>self.steps[i]).tangent(p)
