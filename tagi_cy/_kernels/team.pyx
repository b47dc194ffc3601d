"""Every parallel loop goes through `run`, which also keeps long calls interruptible.

A loop's tasks depend on shapes alone and write to separate memory, so neither the number of
threads nor their timing changes a bit of the result. Work is counted in float32 operations.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport parallel, prange, threadid

cdef extern from *:
    """
    #ifdef _OPENMP
        #include <omp.h>
        #define HAS_OPENMP 1
    #else
        #define HAS_OPENMP 0
        #define omp_get_max_threads() 1
        #define omp_get_wtime() 0.0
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
    uint64_t KERNEL_MODE
    int omp_get_max_threads() nogil
    double omp_get_wtime() nogil
    uint64_t get_mode() nogil
    void set_mode(uint64_t mode) nogil

cdef double THREAD_WORK = 5e5  # the least that repays waking one more thread
cdef double LONG_TASK = 2e6    # from here on, balance matters more than a warm cache
cdef double CHECK_WORK = 1e9   # between two looks at Python's signals
cdef double LONG_STEP = 3e8    # from here on, every thread helps
cdef double SLOW_RATE = 1.2e10  # operations a second that one thread exceeds
cdef double LONG_LOOP = 4e9    # from here on, a loop outlasts the wait for a busy core

# While other threads hold the cores, such as BLAS's, which spin on after the caller's own products,
# a short loop waits longer for its team than it would take alone. It then runs alone for a pause,
# which doubles while that keeps happening. Races on these numbers can only cost time.
cdef struct Crowding:
    double until, pause
    double slowness  # how much longer than SLOW_RATE allows a loop has lately taken even alone

cdef Crowding crowding = Crowding(0, 0, 1)

has_openmp = HAS_OPENMP
threaded_work = 2 * THREAD_WORK


def openmp_threads():
    """OpenMP's own limit, which OMP_NUM_THREADS and threadpoolctl set."""
    return omp_get_max_threads()


cdef uint64_t enter_kernel_mode() noexcept nogil:
    cdef uint64_t host_mode = get_mode()
    set_mode(KERNEL_MODE)
    return host_mode


cdef void leave_kernel_mode(uint64_t host_mode) noexcept nogil:
    set_mode(host_mode)


@cython.final
cdef class Watch:
    """Brackets one call into the kernels, and carries an interrupt out of it."""

    cdef Team begin(self, int n_threads, object progress) noexcept:
        cdef Team team
        self.progress = progress
        self.vigil.watch = <void*>self
        self.vigil.host_mode = enter_kernel_mode()
        team.n_threads = n_threads
        team.first = 0
        team.leads = True
        team.vigil = &self.vigil
        return team

    cdef int end(self) except -1:
        set_mode(self.vigil.host_mode)
        error, self.error = self.error, None
        if error is not None:
            raise error
        return 0


cdef void check_in(Vigil* vigil) noexcept with gil:
    cdef Watch watch = <Watch>vigil.watch
    set_mode(vigil.host_mode)
    try:
        PyErr_CheckSignals()
        if watch.progress is not None:
            watch.progress(vigil.done)
    except BaseException as error:
        watch.error = error
        vigil.stop = True
    set_mode(KERNEL_MODE)


cdef inline void run_task(
    const Team* team, Task task, void* job, Py_ssize_t index, int thread, double work
) noexcept nogil:
    if team.vigil.stop:
        return
    task(job, index, thread)
    if team.leads and thread == 0:
        team.vigil.unchecked += work
        if team.vigil.unchecked > CHECK_WORK and not team.vigil.stop:
            team.vigil.unchecked = 0
            check_in(team.vigil)


cdef inline int threads_for(const Team* team, Py_ssize_t n_tasks, double work) noexcept nogil:
    cdef Py_ssize_t most = min(team.n_threads, n_tasks)
    if most > 1 and work < most * THREAD_WORK:
        most = <Py_ssize_t>(work / THREAD_WORK)
    return <int>max(most, 1)


cdef inline void run_share(
    const Team* team, Task task, void* job, Py_ssize_t n, double work, int worker, int n_workers
) noexcept nogil:
    """Tasks are dealt in turn, so a thread meets the same data in each loop."""
    cdef Py_ssize_t index = worker
    while index < n:
        run_task(team, task, job, index, threadid(), work)
        index += n_workers


cdef void run_parallel(
    const Team* team, Task task, void* job, Py_ssize_t n, double work, int n_threads
) noexcept nogil:
    cdef Py_ssize_t index, chunk = <Py_ssize_t>(LONG_TASK / work) + 1
    cdef uint64_t mode = 0
    cdef int worker
    # Always the whole team: GNU OpenMP ends the threads that a smaller region leaves out.
    with parallel(num_threads=team.n_threads):
        mode = get_mode()
        set_mode(KERNEL_MODE)
        if n > 16 * n_threads * chunk:
            for index in prange(n, schedule="dynamic", chunksize=chunk):
                run_task(team, task, job, index, threadid(), work)
        else:
            for worker in prange(n_threads, schedule="static", chunksize=1):
                run_share(team, task, job, n, work, worker, n_threads)
        set_mode(mode)


cdef inline bint is_crowded(double work) noexcept nogil:
    return work < LONG_LOOP and crowding.pause > 0 and omp_get_wtime() < crowding.until


cdef inline void judge_crowding(double start, double work) noexcept nogil:
    cdef double now = omp_get_wtime(), wait = now - start - crowding.slowness * work / SLOW_RATE
    if wait > 5e-4:
        crowding.pause = min(max(2 * crowding.pause, 2 * wait), 0.25)
        crowding.until = now + crowding.pause
    elif crowding.pause > 0:
        crowding.pause = 0.98 * crowding.pause if crowding.pause > 1e-4 else 0
        crowding.slowness = max(1.0, 0.98 * crowding.slowness) if crowding.pause else 1


cdef inline void judge_alone(double start, double work) noexcept nogil:
    """A loop that is slow alone too was not waiting: its work was underestimated."""
    cdef double seconds = omp_get_wtime() - start
    if seconds > crowding.slowness * work / SLOW_RATE + 5e-4:
        crowding.slowness, crowding.until = 1.5 * crowding.slowness, 0


cdef void run(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil:
    """Call task(job, index, thread) for each index below n, unless interrupted."""
    cdef int n_threads = threads_for(team, n, work)
    cdef Py_ssize_t index
    cdef double start = omp_get_wtime() if n_threads > 1 else 0, total = work
    if n > 1:
        work /= n
    if n_threads > 1 and not is_crowded(total):
        run_parallel(team, task, job, n, work, n_threads)
        if total < LONG_LOOP:
            judge_crowding(start, total)
    else:
        for index in range(n):
            # The fixed part stands for the overhead, which is all of a tiny task's time.
            run_task(team, task, job, index, 0, work + 1e4)
        if n_threads > 1:
            judge_alone(start, total)


cdef void finish(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil:
    """Like `run`, for a loop that must not be left half done."""
    cdef Team deaf = team[0]
    deaf.leads = False
    run(&deaf, task, job, n, work)


cdef int paced_threads(Pace* pace, int most, double work) noexcept nogil:
    """The threads for the next step.

    Whether threads help a step of microseconds depends on whether their cores share a cache
    and on what else runs, so it is measured. Of every 512 steps, 8 time the current count and 8
    half or twice as many, each after 4 to warm the caches.
    """
    if most == 1 or work > LONG_STEP:
        return most
    cdef int step = pace.steps
    pace.steps = (step + 1) % 512
    if not 0 < pace.n_threads <= most:
        pace.n_threads = most
    if step == 4 or step == 16:
        pace.seconds[step == 16] = -omp_get_wtime()
    elif step == 12:
        pace.seconds[0] += omp_get_wtime()
        pace.upwards = pace.n_threads == 1 or (pace.n_threads < most and not pace.upwards)
        pace.rival = 2 * pace.n_threads if pace.upwards else pace.n_threads // 2
    elif step == 24 and pace.seconds[1] + omp_get_wtime() < pace.seconds[0]:
        pace.n_threads = min(pace.rival, most)
    return min(pace.rival, most) if 12 <= step < 24 else pace.n_threads
