"""The memory of one call: a lane for each thread that walks the plan on rows of its own.

In training, lane 0 holds the whole batch and the others are views of its blocks of rows.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcmp, memset

from tagi_cy._kernels.core.operation cimport Operation, padded_row
from tagi_cy._kernels.core.parallel cimport KernelCall, member, run
from tagi_cy._kernels.core.plan cimport aligned_zeros
from tagi_cy._kernels.core.state cimport TILE_SCRATCH, Slot, advance
from tagi_cy._kernels.simd.table cimport (
    MOMENT_DERIVATIVES, PAIR_BLOCK, ROW_BYTES, PairBlock, UnitRow, count_blocks, matrix, round_up,
)

cnp.import_array()

cdef extern from *:
    """
    #ifdef __SANITIZE_ADDRESS__
        #include <sanitizer/asan_interface.h>
        #define GUARD_BYTES 64
    #else
        #define ASAN_POISON_MEMORY_REGION(start, size)
        #define GUARD_BYTES 0
    #endif
    """
    enum: GUARD_BYTES
    void ASAN_POISON_MEMORY_REGION(char* start, size_t size)

cdef enum:
    MOST_CORES = 128  # that a call's rows are cut for,
    LEAST_ROWS = 64   # in blocks that still repay reading a large network's weights

cdef double TILE_WORK = 2.5e7  # of a task within a large layer


cdef char* take(Arena* arena, Py_ssize_t size, bint wanted=True) noexcept:
    cdef char* start = arena.base + arena.used if arena.base != NULL and wanted else NULL
    if wanted:
        # The pair kernels read whole blocks, past the end of a slot's last row.
        arena.used += round_up(size, ROW_BYTES) + 8 * PAIR_BLOCK + GUARD_BYTES
    if start != NULL:
        ASAN_POISON_MEMORY_REGION(arena.base + arena.used - GUARD_BYTES, GUARD_BYTES)
    return start


cdef Slot lay_out_slot(
    Arena* arena, Plan plan, int index, bint feeds_weights, Needs needs
):
    cdef Slot slot
    cdef Py_ssize_t rows = needs.rows, uses = needs.uses
    cdef Operation writer = plan.operations[index - 1] if index else None
    cdef bint varies = plan.learned[index] or index == plan.output
    cdef bint uncertain = uses & VARIANCES and (varies or uses & UNCERTAIN_INPUTS)
    cdef bint learns = uses & TRAINING and varies
    cdef bint sweeps_variances = uses & KEEPS_MOMENT_DERIVATIVES and uses & JACOBIAN
    slot.width = plan.widths[index]
    slot.row_step = padded_row(slot.width, plan.kernels.itemsize)
    cdef Py_ssize_t size = rows * slot.row_step
    slot.mean = take(arena, size)
    slot.var = take(arena, size, uncertain)
    slot.square = take(arena, size, feeds_weights and uses & VARIANCES)
    slot.second = take(arena, size, feeds_weights and uncertain)
    slot.gain = take(arena, size, index and writer.keeps_gain)
    slot.extra = take(arena, size, index and writer.keeps_extra)
    slot.notes = take(arena, writer.notes if index else 0, index and writer.notes)
    slot.innovation = take(arena, size, learns or uses & JACOBIAN)
    slot.precision = take(arena, size, (learns or sweeps_variances) and uncertain)
    slot.reached = False
    slot.moment_derivatives = take(
        arena, MOMENT_DERIVATIVES * size,
        uses & KEEPS_MOMENT_DERIVATIVES and index and writer.activates,
    )
    slot.saved = take(
        arena, 8 * slot.width * slot.width,
        uses & COVARIANCE and index in plan.revisited and index < needs.covered,
    )
    return slot


cdef Slot from_row(Slot slot, Py_ssize_t row) noexcept:
    cdef Py_ssize_t at = row * slot.row_step
    return Slot(
        slot.width, slot.row_step, advance(slot.mean, at), advance(slot.var, at),
        advance(slot.square, at), advance(slot.second, at), advance(slot.gain, at),
        advance(slot.extra, at), advance(slot.innovation, at), advance(slot.precision, at), False,
        NULL, NULL, slot.notes,
    )


cdef int lay_out_covariance(Arena* arena, Plan plan, Pass* lane, Needs needs) except -1:
    cdef bint whole_input = needs.uses & INPUT_COVARIANCE or not (plan.is_plain and needs.covered)
    cdef Py_ssize_t widest = max(plan.widths[0 if whole_input else 1:needs.covered + 1])
    cdef Py_ssize_t step = padded_row(round_up(widest, PAIR_BLOCK), 8), half = 0, terms = 0, i
    cdef Operation operation
    for operation in plan.operations[:needs.covered]:
        terms = max(terms, operation.series_terms)
        if operation.has_parameters and operation.is_plain:
            half = max(half, plan.widths[operation.source] * padded_row(operation.width, 8))
    if not plan.is_plain:
        half = widest * step
    lane.covariance.blocks = <PairBlock*>take(
        arena, count_blocks(widest, PAIR_BLOCK) * sizeof(PairBlock)
    )
    cdef char* series
    for i in range(count_blocks(widest, PAIR_BLOCK)):
        series = take(arena, terms * sizeof(UnitRow))
        if series != NULL:
            lane.covariance.blocks[i].series = <UnitRow*>series
    lane.covariance.matrix = matrix(take(arena, widest * step), step, 8)
    lane.covariance.spare = take(arena, widest * step, not plan.is_plain)
    lane.covariance.half_product = take(arena, half)
    return 0


cdef Pass* lay_out(Arena* arena, Plan plan, Needs needs) except? NULL:
    cdef Pass* lanes = <Pass*>take(arena, needs.n_lanes * sizeof(Pass))
    cdef Pass lane
    cdef Slot slot
    cdef Operation operation
    cdef int i, index, uses = needs.uses
    cdef set feed_weights = set()
    for operation in plan.operations:
        if operation.has_parameters:
            feed_weights.add(operation.source)
    memset(&lane, 0, sizeof(lane))
    lane.kernels = plan.kernels
    lane.mean_square = take(
        arena, plan.size, uses & BOTH_MODES or (uses & VARIANCES and not uses & COVARIANCE)
    )
    lane.tiles = take(arena, needs.n_threads * TILE_SCRATCH, plan.needs_tiles)
    for i in range(needs.n_lanes):
        lane.slots = <Slot*>take(arena, (plan.n_steps + 1) * sizeof(Slot))
        if uses & COVARIANCE:
            lay_out_covariance(arena, plan, &lane, needs)
        if i == 0 or not uses & TRAINING:
            lane.gradient = take(arena, needs.n_vectors * plan.size, needs.n_vectors)
        for index in range(plan.n_steps + 1):
            if i == 0 or not uses & TRAINING:
                slot = lay_out_slot(arena, plan, index, index in feed_weights, needs)
            elif lanes != NULL:
                slot = from_row(lanes[0].slots[index], (i - 1) * needs.block)
            if lanes != NULL:
                lane.slots[index] = slot
        if lanes != NULL:
            lanes[i] = lane
            lanes[i].mean = lanes[i].statistics = cnp.PyArray_BYTES(plan.mean)
            lanes[i].var = cnp.PyArray_BYTES(plan.var)
    return lanes


cdef Py_ssize_t size_of(Plan plan, Needs needs) except -1:
    cdef Arena arena = Arena(NULL, 0)
    lay_out(&arena, plan, needs)
    return arena.used


@cython.final
cdef class Workspace:
    """Each lane's `gradient` is the first of its vectors; in training all share lane 0's."""

    cdef void begin(self, Team team, Rule rule) noexcept nogil:
        """A single lane gets the whole team for its operations; several get a thread each."""
        cdef int i
        for i in range(self.needs.n_lanes):
            self.lanes[i].team = team if self.needs.n_lanes == 1 else member(&team, i)
            self.lanes[i].rule = rule


cdef Workspace borrow(Plan plan, Needs needs):
    """A workspace that no other call is using: the last one, if it has the same shape."""
    cdef Workspace workspace = plan.spare
    plan.spare = None
    if not plan.needs_tiles:
        needs.n_threads = 0
    if workspace is not None and memcmp(&workspace.needs, &needs, sizeof(Needs)) == 0:
        return workspace
    workspace = Workspace()
    workspace.needs = needs
    cdef Py_ssize_t size = size_of(plan, needs)
    plan.require_memory(size, "The network's units", "Use smaller layers or fewer threads.")
    workspace.memory = aligned_zeros(size)
    cdef Arena arena = Arena(<char*>cnp.PyArray_DATA(workspace.memory), 0)
    workspace.lanes = lay_out(&arena, plan, needs)
    return workspace


cdef void give_back(Plan plan, Workspace workspace) noexcept:
    """Only after a call that succeeded: a failed one may leave NaN in the padding."""
    if not workspace.needs.uses & COVARIANCE or len(workspace.memory) < 1 << 27:
        plan.spare = workspace


cdef bint run_lanes(
    Plan plan, Workspace workspace, Rule rule, int n_threads, Task task, void* job, Py_ssize_t n,
    double work, bint* failed,
) except -1:
    """One whole call: n tasks, each on the lane of its thread. Returns whether none set `failed`,
    and then keeps the workspace for the next call."""
    cdef KernelCall call = KernelCall()
    cdef Team team = call.begin(n_threads, None)
    failed[0] = False
    with nogil:
        workspace.begin(team, rule)
        if workspace.lanes.mean_square != NULL:
            plan.square_weights(&team, workspace.lanes, workspace.needs.uses & UNCERTAIN_INPUTS)
        if workspace.needs.n_lanes == 1:
            team.n_threads = 1
        run(&team, task, job, n, work)
    call.end()
    if not failed[0]:
        give_back(plan, workspace)
    return not failed[0]


cdef Py_ssize_t cached_rows(Plan plan, Py_ssize_t n) noexcept:
    """Few rows keep a small network's slots in cache; many repay reading a large one's weights."""
    cdef Py_ssize_t rows = 32 if plan.size < 1 << 16 else 64 if plan.size < 1 << 19 else 256
    cdef Py_ssize_t room = max(1 << 21, min(plan.size, 1 << 23))
    return max(1, min(n, rows, room // plan.row_bytes))


cdef Py_ssize_t block_rows(Plan plan, Py_ssize_t n) noexcept:
    """Of n rows, few enough for every core to get some. They never follow the thread count, as
    a block's shape decides the order of its sums."""
    cdef Py_ssize_t rows = cached_rows(plan, n)
    if plan.size > 1 << 25:  # such weights come from main memory, and have tiles enough
        return rows
    return min(rows, max(LEAST_ROWS, round_up(count_blocks(n, MOST_CORES), 4)))


cdef Py_ssize_t training_block(Plan plan, Py_ssize_t rows) noexcept:
    """Threads share a step by rows if each can keep all the parameters in its cache. Otherwise
    the batch is one block, and they share each layer's units."""
    if plan.size > 1 << 19 or (plan.size > 1 << 18 and not plan.needs_tiles):
        return rows
    if plan.mixes_rows or rows * plan.work < 5e5:
        return rows
    return min(round_up(count_blocks(rows, 2), 4), 16, round_up((1 << 18) // plan.row_bytes + 1, 4))


cdef int lanes_for(Plan plan, int n_threads, Py_ssize_t n_blocks, double block_work) noexcept:
    """Blocks go to separate threads, unless all threads would be faster sharing each block's
    tiles, or an interrupt would wait too long for the last block."""
    if n_blocks <= 1 or block_work > 5e10:
        return 1
    cdef double apart = n_blocks / <double>count_blocks(n_blocks, n_threads)
    cdef double tiles = block_work / (max(plan.n_weighted, 1) * TILE_WORK)
    return 1 if 0.8 * min(<double>n_threads, tiles) > apart else <int>min(n_threads, n_blocks)
