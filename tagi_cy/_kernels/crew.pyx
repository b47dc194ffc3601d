"""The threads that help a caller with its loops.

An OpenMP region ends only when every thread has come, and one that finds no free core, as when
BLAS's threads spin on after the caller's own products, comes milliseconds late. So the caller posts
each loop on a board, takes items itself, and waits only for those that a helper has begun.

One short region starts the helpers, so OpenMP's settings limit and place them. They do not stay in
it: GNU OpenMP would count them as busy, and slow the regions of other libraries, such as PyTorch.
"""

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock,
    PyThread_type_lock,
)
from cython.parallel cimport parallel, threadid
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

ctypedef void (*Routine)(void* argument) noexcept nogil


cdef extern from *:
    """
    #ifdef _OPENMP
        #include <omp.h>
        #define HAS_OPENMP 1
    #else
        #define HAS_OPENMP 0
        #define omp_get_max_threads() 1
        #define omp_get_num_procs() 1
        #define omp_get_wtime() 0.0
    #endif

    /* Both are sequentially consistent. `fetch_add` returns the old value. */
    #ifdef _MSC_VER
        #include <intrin.h>
        #define fetch_add(counter, n) _InterlockedExchangeAdd64(counter, n)
        #define fetch(counter) fetch_add(counter, 0)
    #else
        #define fetch_add(counter, n) __atomic_fetch_add(counter, n, __ATOMIC_SEQ_CST)
        #define fetch(counter) __atomic_load_n(counter, __ATOMIC_SEQ_CST)
    #endif

    #ifdef _WIN32
        __declspec(dllimport) int __stdcall SwitchToThread(void);
        #define sched_yield SwitchToThread
    #else
        #include <sched.h>
    #endif
    """
    bint HAS_OPENMP
    int omp_get_max_threads() nogil
    int omp_get_num_procs() nogil
    double omp_get_wtime() nogil
    int64_t fetch_add(int64_t* counter, int64_t n) nogil
    int64_t fetch(int64_t* counter) nogil
    int sched_yield() nogil
    void PyThread_free_lock(PyThread_type_lock lock) nogil
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int) nogil
    size_t PyThread_start_new_thread(Routine routine, void* argument) nogil


cdef double SPIN = 1e-5     # seconds that a helper looks for a loop before it offers its core,
cdef double WAKEFUL = 5e-4  # and before it sleeps
cdef double WAKING = 5e-4   # seconds of loops in a row that repay waking it

cdef struct Seat:
    # One thread's, on cache lines of its own. Its share of a loop is every n-th item, so that it
    # meets the same data in each.
    int64_t taken   # of its share, by any thread
    char gap[120]
    int64_t asleep
    PyThread_type_lock bell  # held, except to wake the thread; the caller's never rings
    Board* board
    char padding[104]

cdef struct Board:
    int64_t posts  # odd while a loop is open
    Work work
    void* job
    Py_ssize_t n
    int n_threads, size
    Seat* seats
    int64_t dismissed
    int64_t users  # the crew and its threads, of which the last frees the board
    bint started
    double began, ended  # the latest run of loops with no long pause between them
    char gap[128]
    int64_t inside  # helpers that may be reading the loop

has_openmp = HAS_OPENMP
cdef list idle = []


def openmp_threads():
    """OpenMP's own limit, which OMP_NUM_THREADS and threadpoolctl set."""
    return omp_get_max_threads()


def processors():
    """Those that the process may run on. Under OMP_PROC_BIND, its affinity shows only one."""
    return omp_get_num_procs()


cdef double now() noexcept nogil:
    return omp_get_wtime()


cdef bint take_items(Board* board, int thread) noexcept nogil:
    """Its own share, and then what is left of the others'. A helper breaks off now and then to
    offer its core, and says so: to lose it in the middle of an item would hold the caller up."""
    cdef int n_threads = board.n_threads, k, share
    cdef int64_t* taken
    cdef Py_ssize_t index
    cdef double offered = now() if thread else 0
    for k in range(n_threads):
        share = (thread + k) % n_threads
        taken = &board.seats[share].taken
        while fetch(taken) * n_threads + share < board.n:
            index = fetch_add(taken, 1) * n_threads + share
            if index < board.n:
                board.work(board.job, index, thread)
            if thread and now() - offered > 2e-4:
                return True
    return False


cdef inline void wake(Seat* seat) noexcept nogil:
    if fetch(&seat.asleep):
        fetch_add(&seat.asleep, -1)
        PyThread_release_lock(seat.bell)


cdef void leave(Board* board) noexcept nogil:
    cdef int thread
    if fetch_add(&board.users, -1) == 1:
        for thread in range(board.size):
            if board.seats[thread].bell != NULL:
                PyThread_free_lock(board.seats[thread].bell)
        free(board)


cdef void start(Board* board, Routine routine, void* argument) noexcept nogil:
    """If the system has no thread to give, the others take its share."""
    fetch_add(&board.users, 1)
    if PyThread_start_new_thread(routine, argument) == <unsigned long>-1:
        leave(board)


cdef void help_out(void* seat_) noexcept nogil:
    cdef Seat* seat = <Seat*>seat_
    cdef Board* board = seat.board
    cdef int thread = <int>(seat - board.seats)
    cdef int64_t seen = 0, posts
    cdef double since = now(), waited
    cdef bint unfinished
    while not fetch(&board.dismissed):
        posts = fetch(&board.posts)
        if posts & 1 and posts != seen:
            # The caller closes the loop and then reads `inside`, so it sees this thread there,
            # or this thread sees the loop closed.
            fetch_add(&board.inside, 1)
            unfinished = False
            if fetch(&board.posts) == posts and thread < board.n_threads:
                unfinished = take_items(board, thread)
                since = now()
            fetch_add(&board.inside, -1)
            if unfinished:
                sched_yield()
            else:
                seen = posts
            continue
        waited = now() - since
        if waited > WAKEFUL:
            fetch_add(&seat.asleep, 1)
            if not fetch(&board.dismissed):
                PyThread_acquire_lock(seat.bell, WAIT_LOCK)
            since = now()
        elif waited > SPIN:
            sched_yield()
    leave(board)


cdef void start_helpers(void* board_) noexcept nogil:
    """A new thread inherits the place of the one that starts it. Thread 0 has the caller's."""
    cdef Board* board = <Board*>board_
    with parallel(num_threads=board.size):
        if threadid() > 0:
            start(board, help_out, &board.seats[threadid()])
    leave(board)


cdef void share_out(
    Board* board, Work work, void* job, Py_ssize_t n, int n_threads, double seconds
) noexcept nogil:
    """Call work(job, index, thread) for each index below n. The caller is thread 0, and
    would take about that many seconds alone."""
    cdef int thread
    if not board.started:
        board.started = True
        start(board, start_helpers, board)
    board.work, board.job, board.n, board.n_threads = work, job, n, n_threads
    for thread in range(n_threads):
        board.seats[thread].taken = 0
    fetch_add(&board.posts, 1)
    cdef double posted = now()
    if posted - board.ended > 0.2 * WAKING:
        board.began = posted
    for thread in range(1, n_threads if posted + seconds > board.began + WAKING else 0):
        wake(&board.seats[thread])
    take_items(board, 0)
    fetch_add(&board.posts, 1)
    # An item that takes longer than all of the caller's has lost its core, and may need this one.
    cdef double patience = 2 * now() - posted + 5e-5
    while fetch(&board.inside):
        if now() > patience:
            PyThread_acquire_lock_timed(board.seats[0].bell, 20, 0)
    board.ended = now()


@cython.final
cdef class Crew:
    """`size` counts the caller. The threads posted with the first loop, and end with the crew."""

    def __cinit__(self, int size):
        cdef Board* board = <Board*>calloc(1, sizeof(Board) + (size + 1) * sizeof(Seat))
        cdef int thread
        if board == NULL:
            raise MemoryError()
        self.board, self.size = board, size
        board.size, board.users, board.seats = size, 1, <Seat*>(board + 1) + 1
        for thread in range(size):
            board.seats[thread].board = board
            board.seats[thread].bell = PyThread_allocate_lock()
            if board.seats[thread].bell == NULL:
                raise MemoryError()
            PyThread_acquire_lock(board.seats[thread].bell, WAIT_LOCK)

    def __dealloc__(self):
        cdef int thread
        if self.board != NULL:
            fetch_add(&self.board.dismissed, 1)
            for thread in range(1, self.size):
                wake(&self.board.seats[thread])
            leave(self.board)


cdef Crew hire(int size):
    """One that no other call is using."""
    cdef Crew crew = idle.pop() if idle else None
    return crew if crew is not None and crew.size >= size else Crew(size)


cdef void release(Crew crew) noexcept:
    idle.append(crew)
