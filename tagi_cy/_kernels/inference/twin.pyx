"""The float32 twin of a float64 plan, which passes a cubature's points twice as fast."""

cimport numpy as cnp
from libc.math cimport fabs
from libc.string cimport memset

from tagi_cy._kernels.core.arrays cimport copy_rows, slot_table
from tagi_cy._kernels.core.workspace cimport borrow, size_of
from tagi_cy._kernels.inference.cubature cimport Batch, row

cnp.import_array()

cdef double ROUNDING = 0.01  # the share of the tolerance that float32 may take


cdef inline Needs twin_needs(Needs needs) noexcept:
    """The same rows and lanes, for means alone."""
    return Needs(needs.rows, 0, needs.n_lanes, needs.n_threads, 0, 0, 0)


cdef Py_ssize_t twin_bytes(Plan plan, Needs needs) except -1:
    """Of the twin of a workspace that has those needs."""
    return size_of(plan, twin_needs(needs)) // 2


cdef int attach_twin(Workspace workspace, Plan single, Needs needs) except -1:
    """Gives the workspace a twin, whose lanes read the parameters of `single`."""
    cdef Pass* twin
    cdef Py_ssize_t i
    if workspace.twin is None:
        workspace.twin = borrow(single, twin_needs(needs))
    for i in range(needs.n_lanes):
        twin = &workspace.twin.lanes[i]
        twin.mean = twin.statistics = cnp.PyArray_BYTES(single.mean)
        twin.var = cnp.PyArray_BYTES(single.var)
    return 0


cdef inline void copy_means(Pass* source, Pass* target, int slot) noexcept nogil:
    copy_rows(slot_table(source, slot, source.slots[slot].mean), 0, NULL,
              slot_table(target, slot, target.slots[slot].mean), source.rows,
              source.slots[slot].width)


cdef void forward_twin(Plan single, Pass* twin, Pass* p, int head) noexcept nogil:
    """From the inputs of the float64 pass, fills the slots of its head and its outputs."""
    twin.rows, twin.team = p.rows, p.team
    copy_means(p, twin, 0)
    single.forward(twin, single.output)
    if 0 < head < single.output:
        copy_means(twin, p, head)
    copy_means(twin, p, single.output)


cdef bint rounding_is_harmless(const Cubature* c) noexcept nogil:
    """The batch has the plan's `values` and `controls`, and the twin's in `spread` and `own`."""
    cdef const Batch* batch = &c.batch
    cdef double total, squares, gap, gaps, value
    cdef Py_ssize_t i, j
    for j in range(c.n_outputs):
        total = squares = gaps = 0
        for i in range(batch.rows):
            value = row(batch.values, i)[j] - row(batch.values, 0)[j]
            gap = (fabs(row(batch.spread, i)[j] - row(batch.values, i)[j])
                   + fabs(row(batch.own, i)[j] - row(batch.controls, i)[j]))
            total, squares, gaps = total + value, squares + value * value, gaps + gap * gap
        if not gaps <= (ROUNDING * c.tolerance) ** 2 * (squares - total * total / batch.rows):
            return False
    return True


cdef void wipe(Pass* p, int last, Py_ssize_t rows) noexcept nogil:
    """An overflow leaves NaN in the padding."""
    cdef int k
    for k in range(last + 1):
        memset(p.slots[k].mean, 0, rows * p.slots[k].row_step)
