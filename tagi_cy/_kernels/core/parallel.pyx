"""Every parallel loop of the kernels is the OpenMP `prange` in `run`, which also keeps long calls
interruptible.

A loop's tasks depend on shapes alone and write to separate memory, so neither the number of
threads nor their timing changes a bit of the result. Work is counted in float32 operations.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport prange, threadid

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
    #if !defined(_OPENMP) || _OPENMP < 201511
        #define omp_get_num_places() 0
        #define omp_get_place_num_procs(place) 0
        #define omp_get_place_proc_ids(place, ids)
    #endif

    /* The kernels' floating-point mode: round to nearest, no traps, denormals flushed. */
    #if defined(__x86_64__) || defined(_M_X64)
        #include <xmmintrin.h>
        #define KERNEL_MODE 0x9FC0
        #define get_mode() _mm_getcsr()
        #define set_mode(mode) _mm_setcsr((unsigned int)(mode))
    #elif defined(__aarch64__)
        #define KERNEL_MODE (1 << 24)
        #define get_mode() ({ uint64_t m; __asm__ volatile("mrs %0, fpcr" : "=r"(m)); m; })
        #define set_mode(mode) __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(mode)))
    #else
        #define KERNEL_MODE 0
        #define get_mode() 0
        #define set_mode(mode) (void)(mode)
    #endif
    """
    bint HAS_OPENMP
    int omp_get_max_threads()
    int omp_get_num_procs()
    int omp_get_num_places()
    int omp_get_place_num_procs(int place)
    void omp_get_place_proc_ids(int place, int* ids)
    double omp_get_wtime() nogil
    uint64_t KERNEL_MODE
    uint64_t get_mode() nogil
    void set_mode(uint64_t mode) nogil

cdef double THREADED_WORK = 1e6  # the least that repays starting the threads
cdef double LONG_SHARE = 2e7     # of one thread, past which balance counts for more than caches
cdef double CHECK_WORK = 1e9     # between two looks at Python's signals
cdef double WINDOW = 1.5e8       # of steps that are timed together
cdef double LONG_STEP = 3e8      # from here on, every thread helps

cdef struct Loop:
    const Team* team
    Task task
    void* job
    Py_ssize_t n, chunk  # tasks in all, and in one iteration of the `prange`
    double work          # of one task

has_openmp = HAS_OPENMP
threaded_work = THREADED_WORK
cdef list timed_loops = None


def openmp_threads():
    """OpenMP's own limit, which OMP_NUM_THREADS and threadpoolctl set."""
    return omp_get_max_threads()


def processors():
    """Those that the process may run on. Under OMP_PROC_BIND, its affinity shows only one."""
    return omp_get_num_procs()


def placed_processors():
    """The numbers of those in OpenMP's places; none unless it binds its threads."""
    cdef bytearray ids
    cdef int place
    numbers = set()
    for place in range(omp_get_num_places()):
        ids = bytearray(sizeof(int) * omp_get_place_num_procs(place))
        omp_get_place_proc_ids(place, <int*><char*>ids)
        numbers.update(memoryview(ids).cast("i"))
    return numbers


def time_loops(list loops):
    """Until this is called with None, run each parallel loop on the calling thread, and append
    (start, end, whether its schedule is static, each iteration's seconds) to the list."""
    global timed_loops
    timed_loops = loops


cdef uint64_t enter_kernel_mode() noexcept nogil:
    cdef uint64_t host_mode = get_mode()
    set_mode(KERNEL_MODE)
    return host_mode


cdef void leave_kernel_mode(uint64_t host_mode) noexcept nogil:
    set_mode(host_mode)


@cython.final
cdef class KernelCall:
    """Brackets one call into the kernels, and carries an interrupt out of it."""

    cdef Team begin(self, int n_threads, object callback) except *:
        self.callback = callback
        self.cancellation.call = <void*>self
        self.cancellation.host_mode = enter_kernel_mode()
        return Team(n_threads, 0, True, &self.cancellation)

    cdef int end(self) except -1:
        set_mode(self.cancellation.host_mode)
        error, self.error = self.error, None
        if error is not None:
            raise error
        return 0


cdef void check_signals(Cancellation* cancellation) noexcept with gil:
    cdef KernelCall call = <KernelCall>cancellation.call
    set_mode(cancellation.host_mode)
    try:
        PyErr_CheckSignals()
        if call.callback is not None:
            call.callback(cancellation.done)
    except BaseException as error:
        call.error = error
        cancellation.stop = True
    set_mode(KERNEL_MODE)


cdef inline void run_tasks(
    const Loop* loop, Py_ssize_t first, Py_ssize_t end, int thread
) noexcept nogil:
    cdef Cancellation* cancellation = loop.team.cancellation
    cdef Py_ssize_t index
    for index in range(first, end):
        if cancellation.stop:
            return
        loop.task(loop.job, index, thread)
        if loop.team.leads and thread == 0:
            # The fixed part stands for the overhead, which is all of a tiny task's time.
            cancellation.unchecked += loop.work + 1e4
            if cancellation.unchecked > CHECK_WORK and not cancellation.stop:
                cancellation.unchecked = 0
                check_signals(cancellation)


cdef void run_chunk(const Loop* loop, Py_ssize_t chunk, int thread) noexcept nogil:
    """Other libraries share OpenMP's threads, so each gets its own floating-point mode back."""
    cdef uint64_t mode = enter_kernel_mode()
    run_tasks(loop, chunk * loop.chunk, min((chunk + 1) * loop.chunk, loop.n), thread)
    set_mode(mode)


cdef void run_timed(const Loop* loop, Py_ssize_t n_chunks, bint is_static) noexcept nogil:
    cdef double start = omp_get_wtime(), seconds
    cdef Py_ssize_t chunk
    with gil:
        durations = []
        for chunk in range(n_chunks):
            with nogil:
                seconds = -omp_get_wtime()
                run_chunk(loop, chunk, 0)
                seconds += omp_get_wtime()
            durations.append(seconds)
        timed_loops.append((start, omp_get_wtime(), is_static, durations))


cdef void run_parallel(Loop* loop, double work) noexcept nogil:
    """The region always has the whole team: GNU OpenMP ends the threads that one leaves out, and
    would start them again for the next."""
    cdef int n_threads = loop.team.n_threads
    # In short loops, such as a training step's, a task stays with the thread that has its data.
    cdef bint is_static = loop.n <= n_threads or work < n_threads * LONG_SHARE
    loop.chunk = max(1, min(<Py_ssize_t>(5 * LONG_SHARE / loop.work), loop.n // (32 * n_threads)))
    cdef Py_ssize_t n_chunks = (loop.n + loop.chunk - 1) // loop.chunk, chunk
    if timed_loops is not None:
        run_timed(loop, n_chunks, is_static)
    elif is_static:
        for chunk in prange(n_chunks, schedule="static", chunksize=1, num_threads=n_threads):
            run_chunk(loop, chunk, threadid())
    else:
        for chunk in prange(n_chunks, schedule="dynamic", num_threads=n_threads):
            run_chunk(loop, chunk, threadid())


cdef void run(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil:
    """Call task(job, index, thread) for each index below n, unless interrupted. The thread's
    number is below n too. Unequal tasks should come longest first."""
    cdef Loop loop = Loop(team, task, job, n, 1, work / n if n > 1 else work)
    if team.n_threads > 1 and n > 1 and work >= THREADED_WORK:
        run_parallel(&loop, work)
    else:
        run_tasks(&loop, 0, n, 0)


cdef void finish(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil:
    """Like `run`, for a loop that must not be left half done."""
    cdef Team deaf = team[0]
    deaf.leads = False
    run(&deaf, task, job, n, work)


cdef int fastest_threads(ThreadTrial* trial, int most, double work) noexcept nogil:
    """The threads for the next step.

    Whether threads help a step of microseconds depends on whether their cores share a cache
    and on what else runs, so it is measured. Of every 128 timing windows, one has the current count
    and one half or twice as many, each after a window to wake the threads and warm the caches.
    More threads must win by a twentieth.
    """
    if most == 1 or work > LONG_STEP or timed_loops is not None:
        return most
    cdef int window = <int>min(max(WINDOW / work, 4.0), 256.0), step = trial.steps
    cdef double margin = 1.05 if trial.upwards else 0.95
    trial.steps = step + 1 if step < 128 * window else 0
    if not 0 < trial.n_threads <= most:
        trial.n_threads = most
    if step == window or step == 3 * window:
        trial.seconds[step > window] = -omp_get_wtime()
    elif step == 2 * window:
        trial.seconds[0] += omp_get_wtime()
        trial.upwards = trial.n_threads == 1 or (trial.n_threads < most and not trial.upwards)
        trial.rival = 2 * trial.n_threads if trial.upwards else trial.n_threads // 2
    elif step == 4 * window and margin * (trial.seconds[1] + omp_get_wtime()) < trial.seconds[0]:
        trial.n_threads = max(min(trial.rival, most), 1)
    return max(min(trial.rival, most), 1) if 2 * window <= step < 4 * window else trial.n_threads
