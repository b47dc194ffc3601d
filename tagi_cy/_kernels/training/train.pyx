"""The epoch driver: forward, observe, backward and accumulate for each batch, then an optional sum
over ranks, then apply. A `Learner` says what is observed and how the sums are applied."""

from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memset

import numpy as np

from tagi_cy._kernels.core.arrays cimport fetch_rows, load_inputs, table_of
from tagi_cy._kernels.core.operation cimport Operation, Panel
from tagi_cy._kernels.core.parallel cimport KernelCall, Team, fastest_threads, member, run
from tagi_cy._kernels.core.workspace cimport (
    TRAINING, Needs, Workspace, borrow, give_back, lanes_for, training_block,
)
from tagi_cy._kernels.simd.table cimport Rule, count_blocks, round_up, subkey

cnp.import_array()

cdef enum:
    # A larger batch is summed in pieces, so the workspace does not grow with it. Networks with
    # very many units take fewer rows, down to what batch normalisation still works on.
    CHUNK = 256
    LEAST_CHUNK = 32
    # Tables past this many bytes may not fit in memory, and are shuffled a window at a time.
    STREAMED = 1 << 30

cdef struct Epoch:
    Driver* drivers  # one for each thread that trains learners of its own
    void** learners
    Py_ssize_t n_learners, n_drivers, batch_size, n_steps
    const cnp.int64_t* counts  # each rank's rows
    Py_ssize_t rank, n_ranks
    double* errors             # (learners, outputs)
    double work                # of all learners
    Team team


cdef class Learner:
    cdef Py_ssize_t scratch_size(self, Py_ssize_t held) noexcept:
        """In doubles, for that many rows in hand."""
        return 0

    cdef void begin_call(self, Driver* driver) noexcept nogil:
        pass

    cdef void begin_step(self, Driver* driver) noexcept nogil:
        pass

    cdef void begin_pass(self, Driver* driver, int index) noexcept nogil:
        """Point the driver's pass at its parameters and at the vectors for its sums."""

    cdef void observe(self, Driver* driver, Pass* p, Py_ssize_t first, double* sums) noexcept nogil:
        """Run forward on a block that starts at that row in hand, and write its innovations."""

    cdef void inspect(self, Driver* driver, Py_ssize_t panel) noexcept nogil:
        """Look at a panel's finished sums, while they are in the cache."""

    cdef bint apply(self, Driver* driver, const double* sums) noexcept nogil:
        """Change the parameters and add to the errors, or return False after an overflow."""
        return False


cdef void shuffle_range(cnp.int64_t* order, Py_ssize_t n, uint64_t key) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(n):
        j = subkey(key, i - 1) % <uint64_t>(i + 1)
        order[i], order[j] = order[j], order[i]


cdef void shuffle(
    const cnp.int64_t* rows, cnp.int64_t* order, Py_ssize_t n, Py_ssize_t row_bytes, uint64_t key
) noexcept nogil:
    """A permutation of `rows`, or of range(n), that depends on the key and the shape alone.

    A huge table is cut into 256 stripes, and a window takes 1 MiB from a random place in each.
    """
    cdef Py_ssize_t piece = max((1 << 20) // row_bytes, 1), stripe = n // (256 * piece), i, k, at
    cdef Py_ssize_t windows = stripe if n * row_bytes > STREAMED else 0
    for i in range(n):
        at = i
        if i < windows * 256 * piece:
            k = i // piece % 256
            at = (k * stripe + (i // (256 * piece) + subkey(~key, k) % stripe) % stripe) * piece
            at += i % piece
        order[i] = at if rows == NULL else rows[at]
    for k in range(windows):
        shuffle_range(order + k * 256 * piece, 256 * piece, subkey(key, k))
    shuffle_range(order + windows * 256 * piece, n - windows * 256 * piece, key)


cdef void call_exchange(
    Driver* driver, char* data, Py_ssize_t n, Py_ssize_t size
) noexcept with gil:
    try:
        memory = PyMemoryView_FromMemory(data, n * size, PyBUF_WRITE)
        (<object>driver.exchange)(np.frombuffer(memory, f"f{size}"))
    except BaseException as error:
        (<KernelCall>driver.p.team.cancellation.call).error = error
        driver.p.team.cancellation.stop = True


cdef void add_over_ranks(Driver* driver, void* data, Py_ssize_t n, Py_ssize_t size) noexcept nogil:
    if driver.exchange != NULL:
        call_exchange(driver, <char*>data, n, size)


cdef void choose_rows(Driver* driver, Py_ssize_t first, Py_ssize_t rows) noexcept nogil:
    """Take in hand those rows of the batch."""
    cdef Py_ssize_t replicas = (<Learner>driver.learner).replicas, i, k
    driver.p.rows = rows * replicas
    driver.p.draws.first = (driver.batch.before + first) * replicas
    first += driver.batch.first
    for i in range(rows):
        for k in range(replicas):
            driver.chosen[i * replicas + k] = (
                first + i if driver.order == NULL else driver.order[first + i]
            )


cdef void fetch_next_inputs(Driver* driver, Py_ssize_t first, Py_ssize_t rows) noexcept nogil:
    """Those that this block will have in the next batch, if they come shuffled."""
    cdef Py_ssize_t replicas = (<Learner>driver.learner).replicas
    first = driver.batch.first + driver.batch.rows + first // replicas
    if driver.order != NULL and first < driver.n_rows:
        fetch_rows(driver.x, driver.order + first, min(rows // replicas, driver.n_rows - first),
                   (<Plan>driver.plan).n_inputs)


cdef void block_task(void* job, Py_ssize_t index, int thread) noexcept nogil:
    """Forward, observe and backward, for one block of rows."""
    cdef Driver* driver = <Driver*>job
    cdef Pass* whole = driver.p
    cdef Pass* p = whole + 1 + index
    cdef Py_ssize_t first = index * driver.block
    p.rows = min(driver.block, whole.rows - first)
    p.team = whole.team if driver.n_blocks == 1 else member(&whole.team, thread)
    p.mean, p.statistics, p.learning = whole.mean, whole.statistics, True
    p.draws = whole.draws
    p.draws.first, p.draws.period = whole.draws.first + first, p.rows
    load_inputs(p, driver.x, first, driver.chosen)
    fetch_rows(driver.y, driver.chosen + first, p.rows, (<Plan>driver.plan).n_outputs)
    fetch_next_inputs(driver, first, p.rows)
    (<Learner>driver.learner).observe(driver, p, first, driver.sums + index * driver.sums_step + 1)
    (<Plan>driver.plan).backward(p, (<Plan>driver.plan).n_steps)


cdef void inspect_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    (<Learner>(<Driver*>job).learner).inspect(<Driver*>job, index)


cdef void accumulate_task(void* job, Py_ssize_t index, int thread) noexcept nogil:
    cdef Driver* driver = <Driver*>job
    cdef Panel* panel = &(<Plan>driver.plan).panels[index]
    (<Operation>panel.operation).accumulate(driver.p, panel, thread)
    if driver.completes and driver.exchange == NULL:
        inspect_task(job, index, thread)


cdef void run_pass(Plan plan, Driver* driver, Py_ssize_t chunk) noexcept nogil:
    cdef Pass* p = driver.p
    cdef Py_ssize_t done = 0, rows
    while done < driver.batch.rows:
        rows = min(chunk, driver.batch.rows - done)
        choose_rows(driver, done, rows)
        p.continues = done > 0
        done += rows
        driver.completes = done == driver.batch.rows
        run(&p.team, block_task, driver,
            1 if driver.n_blocks == 1 else count_blocks(p.rows, driver.block),
            2 * plan.work * p.rows)
        run(&p.team, accumulate_task, driver, plan.n_panels, driver.panel_work)


cdef void join_ranks(Plan plan, Learner learner, Driver* driver) noexcept nogil:
    """Every rank gets here in every step, even after an interrupt, and all halt together."""
    cdef Py_ssize_t size = plan.kernels.itemsize
    if driver.batch.rows == 0:
        memset(driver.vectors, 0, learner.n_summed * plan.size)
    add_over_ranks(driver, driver.vectors, learner.n_summed * plan.size // size, size)
    driver.sums[0] = driver.p.team.cancellation.stop
    add_over_ranks(driver, driver.sums, 1 + learner.n_sums, 8)
    driver.p.team.leads = False
    run(&driver.p.team, inspect_task, driver, plan.n_panels, 4.0 * plan.size)
    driver.p.team.leads = True


cdef bint step(Plan plan, Learner learner, Driver* driver) noexcept nogil:
    """Learn from one batch. An interrupt or an overflow leaves the parameters as they were."""
    cdef Pass* p = driver.p
    cdef Py_ssize_t rows = driver.batch.rows * learner.replicas, block, i
    cdef int index
    # One figure for all loops over the panels, so that each panel stays with its thread.
    driver.panel_work = plan.size * (min(driver.held, rows) + 8.0)
    if plan.needs_tiles:
        driver.panel_work = plan.work * min(driver.held, rows)
    p.team.n_threads = fastest_threads(
        driver.trial, driver.n_threads, 2 * plan.work * rows + driver.panel_work
    )
    memset(driver.sums, 0, 8 * driver.n_blocks * driver.sums_step)
    learner.begin_step(driver)
    for index in range(learner.n_passes):
        learner.begin_pass(driver, index)
        run_pass(plan, driver, driver.held // learner.replicas)
    for block in range(1, driver.n_blocks):
        for i in range(1 + learner.n_sums):
            driver.sums[i] += driver.sums[block * driver.sums_step + i]
    if driver.exchange != NULL:
        join_ranks(plan, learner, driver)
    if p.team.cancellation.stop or driver.sums[0]:
        return False
    return learner.apply(driver, driver.sums + 1)


cdef inline Batch batch_of(const Epoch* epoch, Py_ssize_t index) noexcept nogil:
    """Each rank gives its next batch_size rows, while it has any."""
    cdef Batch batch = Batch(index * epoch.batch_size, 0, 0, 0)
    cdef Py_ssize_t rank, rows
    for rank in range(epoch.n_ranks):
        rows = max(min(epoch.counts[rank] - batch.first, epoch.batch_size), 0)
        if rank == epoch.rank:
            batch.rows, batch.before = rows, batch.total
        batch.total += rows
    return batch


cdef void learner_task(void* job, Py_ssize_t index, int thread) noexcept nogil:
    """One learner's epoch."""
    cdef Epoch* epoch = <Epoch*>job
    cdef Driver* driver = &epoch.drivers[thread]
    cdef Py_ssize_t number
    driver.learner = epoch.learners[index]
    driver.errors = epoch.errors + index * (<Plan>driver.plan).n_outputs
    for number in range(0 if driver.failed else epoch.n_steps):
        driver.batch = batch_of(epoch, number)
        if not step(<Plan>driver.plan, <Learner>driver.learner, driver):
            driver.failed = True
            return
        if epoch.n_learners == 1:
            epoch.team.cancellation.done += driver.batch.total


cdef bint run_epoch(Epoch* epoch) noexcept nogil:
    cdef Py_ssize_t index
    if epoch.n_drivers > 1:
        run(&epoch.team, learner_task, epoch, epoch.n_learners, epoch.work)
    else:
        for index in range(epoch.n_learners):
            learner_task(epoch, index, 0)
    for index in range(epoch.n_drivers):
        if epoch.drivers[index].failed:
            return False
    return not epoch.team.cancellation.stop


cdef tuple equip(Driver* driver, Learner learner, Py_ssize_t rows, int n_threads):
    """Give the driver its memory, for batches of that many rows. Returns what owns it."""
    cdef Plan plan = learner.plan
    cdef Py_ssize_t most = max(min(CHUNK, (1 << 26) // plan.row_bytes), LEAST_CHUNK)
    driver.plan, driver.learner, driver.n_threads = <void*>plan, <void*>learner, n_threads
    driver.held = max(min(rows, most // learner.replicas), 1) * learner.replicas
    driver.block = round_up(training_block(plan, driver.held), learner.replicas)
    driver.n_blocks = count_blocks(driver.held, driver.block)
    # Whole cache lines apart, as different threads write them.
    driver.sums_step = round_up(1 + learner.n_sums, 16)
    cdef Workspace workspace = borrow(plan, Needs(
        driver.held, learner.uses | TRAINING, 1 + driver.n_blocks, n_threads, learner.n_vectors,
        driver.block, 0,
    ))
    cdef cnp.ndarray memory = np.empty(
        driver.n_blocks * driver.sums_step + driver.held + learner.scratch_size(driver.held)
    )
    driver.p, driver.trial = workspace.lanes, &workspace.trial
    driver.vectors = workspace.lanes[1].gradient
    driver.sums = <double*>cnp.PyArray_DATA(memory)
    driver.chosen = <cnp.int64_t*>(driver.sums + driver.n_blocks * driver.sums_step)
    driver.scratch = <double*>(driver.chosen + driver.held)
    return workspace, memory


def train(
    list learners, Rule rule, cnp.ndarray x, cnp.ndarray y, cnp.ndarray rows, cnp.ndarray known_std,
    Py_ssize_t batch_size, cnp.ndarray errors, seed, uint64_t first_epoch, cnp.ndarray counts,
    int rank, exchange, progress, int n_threads,
):
    """Run an epoch for each row of `errors`, and return whether all were free of overflow.

    A finished epoch's row gets its sums of squared residuals, as a mean over the learners, which
    are alike and share a plan. `rows` selects the rows of x, y and known_std to use, and with a
    seed they are shuffled. `counts` has each rank's number of them, and `exchange` sums an array
    over the ranks in place.
    """
    cdef Plan plan = (<Learner>learners[0]).plan
    cdef Py_ssize_t n_epochs = len(errors), done = 0, width = plan.n_outputs, total = 0, i, j
    cdef Epoch epoch
    epoch.counts, epoch.n_ranks = <cnp.int64_t*>cnp.PyArray_DATA(counts), len(counts)
    epoch.rank, epoch.batch_size, epoch.n_learners = rank, batch_size, len(learners)
    epoch.n_steps = 0
    for i in range(epoch.n_ranks):
        total += epoch.counts[i]
        if epoch.counts[i]:
            epoch.n_steps = max(epoch.n_steps, (epoch.counts[i] - 1) // batch_size + 1)
    cdef Py_ssize_t n = epoch.counts[rank], batch_rows = min(batch_size, n)
    epoch.n_drivers = 1 if exchange is not None else lanes_for(
        plan, n_threads, epoch.n_learners, 10 * plan.work * batch_rows
    )
    epoch.work = epoch.n_learners * (3 * plan.work * n + 20.0 * plan.size * epoch.n_steps)
    cdef bint shuffles = seed is not None
    cdef uint64_t key = subkey(seed, rank - 1) if shuffles else 0
    cdef cnp.ndarray order = np.empty(n, np.int64) if shuffles else rows
    cdef cnp.int64_t* usable = NULL if rows is None else <cnp.int64_t*>cnp.PyArray_DATA(rows)
    cdef cnp.ndarray memory = np.zeros(
        epoch.n_drivers * sizeof(Driver) + epoch.n_learners * 8 * (1 + width), np.uint8
    )
    epoch.drivers = <Driver*>cnp.PyArray_DATA(memory)
    epoch.learners = <void**>(epoch.drivers + epoch.n_drivers)
    epoch.errors = <double*>(epoch.learners + epoch.n_learners)
    for i in range(epoch.n_learners):
        epoch.learners[i] = <void*>learners[i]
    cdef Driver* driver
    cdef list owners = []
    for i in range(epoch.n_drivers):
        driver = &epoch.drivers[i]
        owners.append(
            equip(driver, learners[0], batch_rows, 1 if epoch.n_drivers > 1 else n_threads)
        )
        driver.x, driver.y, driver.n_rows = table_of(x), table_of(y), n
        if known_std is not None:
            driver.known_std = table_of(known_std)
        driver.order = NULL if order is None else <cnp.int64_t*>cnp.PyArray_DATA(order)
        driver.exchange = NULL if exchange is None else <void*>exchange
    cdef double* history = <double*>cnp.PyArray_DATA(errors)
    cdef Py_ssize_t row_bytes = plan.n_inputs * 4

    cdef KernelCall call = KernelCall()
    epoch.team = call.begin(n_threads, progress)
    for i in range(epoch.n_drivers):
        driver = &epoch.drivers[i]
        (<Workspace>owners[i][0]).begin(epoch.team, rule)
        driver.p.team = member(&epoch.team, i) if epoch.n_drivers > 1 else epoch.team
        driver.p.team.first = 0
    with nogil:
        (<Learner>epoch.learners[0]).begin_call(epoch.drivers)
        while done < n_epochs:
            if shuffles:
                shuffle(usable, <cnp.int64_t*>epoch.drivers.order, n, row_bytes,
                        subkey(key + first_epoch + done, -1))
            memset(epoch.errors, 0, 8 * width * epoch.n_learners)
            if not run_epoch(&epoch):
                break
            for j in range(width):
                for i in range(1, epoch.n_learners):
                    epoch.errors[j] += epoch.errors[i * width + j]
                epoch.errors[j] /= epoch.n_learners
            memcpy(history + done * width, epoch.errors, 8 * width)
            done += 1
            epoch.team.cancellation.done = done * total
    call.end()
    if done < n_epochs and epoch.drivers.sums[0]:
        raise KeyboardInterrupt("Another rank was interrupted.")
    if done == n_epochs:
        give_back(plan, owners[0][0])
    return done == n_epochs
