"""The memory of one call: a lane for each thread that walks the plan on rows of its own.

In training, lane 0 holds the whole batch and the others are views of its blocks of rows.
"""

cimport cython
cimport numpy as cnp

from tagi_cy._kernels.operations cimport Operation, padded_row
from tagi_cy._kernels.plan cimport aligned_zeros
from tagi_cy._kernels.state cimport Slot, advance
from tagi_cy._kernels.table cimport (
    PAIR_BLOCK, ROW_BYTES, PairBlock, count_blocks, matrix, round_up,
)
from tagi_cy._kernels.team cimport member

cnp.import_array()

cdef struct Arena:
    char* base  # NULL while only measuring
    Py_ssize_t used


cdef char* take(Arena* arena, Py_ssize_t size, bint wanted=True) noexcept:
    cdef char* start = arena.base + arena.used if arena.base != NULL and wanted else NULL
    if wanted:
        # The pair kernels read whole blocks, past the end of a slot's last row.
        arena.used += round_up(size, ROW_BYTES) + 8 * PAIR_BLOCK
    return start


cdef Slot lay_out_slot(Arena* arena, Plan plan, int index, Py_ssize_t rows, int uses):
    cdef Slot slot
    cdef bint feeds_weights = False, takes_weights = False, uncertain = uses & VARIANCES
    cdef Operation operation
    for operation in plan.operations:
        feeds_weights |= operation.source == index and operation.has_parameters
        takes_weights |= operation.target == index and operation.has_parameters
    if index == 0 and feeds_weights:
        uncertain = uses & UNCERTAIN_INPUTS
    slot.width = plan.widths[index]
    slot.row_step = padded_row(slot.width, plan.kernels.itemsize)
    cdef Py_ssize_t size = rows * slot.row_step
    cdef bint learns = uses & TRAINING and index > 0
    slot.mean = take(arena, size)
    slot.var = take(arena, size, uncertain)
    slot.square = take(arena, size, feeds_weights and uses & VARIANCES)
    slot.second = take(arena, size, feeds_weights and uncertain)
    slot.gain = take(arena, size, index > 0 and not takes_weights)
    slot.innovation = take(arena, size, learns or uses & JACOBIAN)
    slot.precision = take(arena, size, learns)
    slot.reached = False
    return slot


cdef Slot from_row(Slot slot, Py_ssize_t row) noexcept:
    cdef Py_ssize_t at = row * slot.row_step
    return Slot(
        slot.width, slot.row_step, advance(slot.mean, at), advance(slot.var, at),
        advance(slot.square, at), advance(slot.second, at), advance(slot.gain, at),
        advance(slot.innovation, at), advance(slot.precision, at), False,
    )


cdef int lay_out_covariance(Arena* arena, Plan plan, Pass* lane, bint whole_input) except -1:
    cdef Py_ssize_t widest = max(plan.widths[0 if whole_input else 1:])
    cdef Py_ssize_t step = padded_row(round_up(widest, PAIR_BLOCK), 8), half = 0
    cdef Operation operation
    for operation in plan.operations:
        if operation.has_parameters:
            half = max(half, plan.widths[operation.source] * padded_row(operation.width, 8))
    lane.covariance.matrix = matrix(take(arena, widest * step), step, 8)
    lane.covariance.half_product = take(arena, half)
    lane.covariance.blocks = <PairBlock*>take(
        arena, count_blocks(widest, PAIR_BLOCK) * sizeof(PairBlock)
    )
    return 0


cdef Pass* lay_out(Arena* arena, Plan plan, Py_ssize_t rows, int uses, int n_lanes) except? NULL:
    cdef Pass* lanes = <Pass*>take(arena, n_lanes * sizeof(Pass))
    cdef Pass lane
    cdef Slot slot
    cdef int i, index
    lane.kernels = plan.kernels
    lane.mean = <char*>cnp.PyArray_DATA(plan.mean)
    lane.var = <char*>cnp.PyArray_DATA(plan.var)
    lane.mean_square = take(arena, plan.size, uses & VARIANCES and not uses & COVARIANCE)
    lane.gradient = take(arena, plan.size, uses & TRAINING)
    lane.curvature = take(arena, plan.size, uses & TRAINING)
    for i in range(n_lanes):
        lane.slots = <Slot*>take(arena, (plan.n_steps + 1) * sizeof(Slot))
        for index in range(plan.n_steps + 1):
            if i == 0 or not uses & TRAINING:
                slot = lay_out_slot(arena, plan, index, rows, uses)
            elif lanes != NULL:
                slot = from_row(lanes[0].slots[index], (i - 1) * training_block(plan, rows))
            if lanes != NULL:
                lane.slots[index] = slot
        if uses & COVARIANCE:
            lay_out_covariance(arena, plan, &lane, uses & INPUT_COVARIANCE)
        if lanes != NULL:
            lanes[i] = lane
    return lanes


cdef Py_ssize_t size_of(Plan plan, Py_ssize_t rows, int uses, int n_lanes) except -1:
    cdef Arena arena = Arena(NULL, 0)
    lay_out(&arena, plan, rows, uses, n_lanes)
    return arena.used


@cython.final
cdef class Workspace:
    cdef void begin(self, Team team, Rule rule) noexcept:
        """A single lane gets the whole team for its operations; several get a thread each."""
        cdef int i
        for i in range(self.n_lanes):
            self.lanes[i].team = team if self.n_lanes == 1 else member(&team, i)
            self.lanes[i].rule = rule


cdef Workspace borrow(Plan plan, Py_ssize_t rows, int uses, int n_lanes):
    """A workspace that no other call is using: the last one, if it has the same shape."""
    cdef Workspace workspace = plan.spare
    plan.spare = None
    if workspace is not None and (
        workspace.rows == rows and workspace.uses == uses and workspace.n_lanes == n_lanes
    ):
        return workspace
    workspace = Workspace()
    workspace.rows, workspace.uses, workspace.n_lanes = rows, uses, n_lanes
    workspace.memory = aligned_zeros(size_of(plan, rows, uses, n_lanes))
    cdef Arena arena = Arena(<char*>cnp.PyArray_DATA(workspace.memory), 0)
    workspace.lanes = lay_out(&arena, plan, rows, uses, n_lanes)
    return workspace


cdef void give_back(Plan plan, Workspace workspace) noexcept:
    """Only after a call that succeeded: a failed one may leave NaN in the padding."""
    if not workspace.uses & COVARIANCE or plan.full_work < 1e10:
        plan.spare = workspace


cdef Py_ssize_t block_rows(Plan plan, Py_ssize_t n) noexcept:
    """Few rows keep a small network's slots in cache; many repay reading a large one's weights."""
    cdef Py_ssize_t rows = 32 if plan.size < 1 << 16 else 64 if plan.size < 1 << 19 else 256
    return max(1, min(n, rows, (1 << 21) // plan.row_bytes))


cdef Py_ssize_t training_block(Plan plan, Py_ssize_t rows) noexcept:
    """Threads share a step by rows if each can keep all the parameters in its cache. Otherwise
    the batch is one block, and they share each layer's units."""
    if plan.size > 1 << 18 or rows * plan.work < 5e5:
        return rows
    return min(round_up(count_blocks(rows, 2), 4), 32)


cdef int lanes_for(int n_threads, Py_ssize_t n_blocks, double block_work) noexcept:
    """Blocks go to separate threads, unless they are so few or so long that threads would idle
    and an interrupt would wait. Then all threads share each block."""
    if block_work > 1e10 or (block_work > 5e7 and n_blocks < 4 * n_threads):
        return 1
    return <int>max(1, min(n_threads, n_blocks))
