"""Every parallel loop goes through `run`, which also keeps long calls interruptible.

A loop's tasks depend on shapes alone and write to separate memory, so neither the number of
threads nor their timing changes a bit of the result. Work is counted in float32 operations.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from tagi_cy._kernels.crew cimport hire, now, release, share_out

cdef extern from *:
    """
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
    uint64_t KERNEL_MODE
    uint64_t get_mode() nogil
    void set_mode(uint64_t mode) nogil

cdef double THREAD_WORK = 5e5  # the least that repays waking one more thread
cdef double LONG_TASK = 2e6    # that repays the taking of it
cdef double CHECK_WORK = 1e9   # between two looks at Python's signals
cdef double RATE = 1e11        # of one thread, in a second
cdef double SPELL = 1.5e8      # of steps that are timed together
cdef double LONG_STEP = 3e8    # from here on, every thread helps

cdef struct Loop:
    Team team
    Task task
    void* job
    Py_ssize_t n, chunk  # tasks in all, and in one item for the crew
    double work          # of one

threaded_work = 2 * THREAD_WORK


cdef uint64_t enter_kernel_mode() noexcept nogil:
    cdef uint64_t host_mode = get_mode()
    set_mode(KERNEL_MODE)
    return host_mode


cdef void leave_kernel_mode(uint64_t host_mode) noexcept nogil:
    set_mode(host_mode)


@cython.final
cdef class Watch:
    """Brackets one call into the kernels, and carries an interrupt out of it."""

    cdef Team begin(self, int n_threads, object callback) except *:
        cdef Team team
        if n_threads > 1:
            self.crew = hire(n_threads)
            self.vigil.board = self.crew.board
        self.callback = callback
        self.vigil.watch = <void*>self
        self.vigil.host_mode = enter_kernel_mode()
        team.n_threads = n_threads
        team.first = 0
        team.leads = True
        team.vigil = &self.vigil
        return team

    cdef int end(self) except -1:
        set_mode(self.vigil.host_mode)
        if self.crew is not None:
            release(self.crew)
            self.crew = None
        error, self.error = self.error, None
        if error is not None:
            raise error
        return 0


cdef void check_in(Vigil* vigil) noexcept with gil:
    cdef Watch watch = <Watch>vigil.watch
    set_mode(vigil.host_mode)
    try:
        PyErr_CheckSignals()
        if watch.callback is not None:
            watch.callback(vigil.done)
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


cdef void run_chunk(void* loop_, Py_ssize_t item, int thread) noexcept nogil:
    cdef Loop* loop = <Loop*>loop_
    cdef Py_ssize_t index
    if thread:
        set_mode(KERNEL_MODE)
    for index in range(item * loop.chunk, min((item + 1) * loop.chunk, loop.n)):
        run_task(&loop.team, loop.task, loop.job, index, thread, loop.work)


cdef void run(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil:
    """Call task(job, index, thread) for each index below n, unless interrupted."""
    cdef int n_threads = threads_for(team, n, work)
    cdef Py_ssize_t index, chunk
    cdef Loop loop
    if n > 1:
        work /= n
    if n_threads > 1:
        chunk = max(1, min(<Py_ssize_t>(LONG_TASK / work), n // (16 * n_threads)))
        loop = Loop(team[0], task, job, n, chunk, work)
        share_out(team.vigil.board, run_chunk, &loop, (n + chunk - 1) // chunk, n_threads,
                  n * work / RATE)
    else:
        for index in range(n):
            # The fixed part stands for the overhead, which is all of a tiny task's time.
            run_task(team, task, job, index, 0, work + 1e4)


cdef void finish(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil:
    """Like `run`, for a loop that must not be left half done."""
    cdef Team deaf = team[0]
    deaf.leads = False
    run(&deaf, task, job, n, work)


cdef int paced_threads(Pace* pace, int most, double work) noexcept nogil:
    """The threads for the next step.

    Whether threads help a step of microseconds depends on whether their cores share a cache
    and on what else runs, so it is measured. Of every 128 spells, one times the current count and
    one half or twice as many, each after a spell to wake the threads and warm the caches. More
    threads must win by a twentieth.
    """
    if most == 1 or work > LONG_STEP:
        return most
    cdef int spell = <int>min(max(SPELL / work, 4.0), 256.0), step = pace.steps
    cdef double margin = 1.05 if pace.upwards else 0.95
    pace.steps = step + 1 if step < 128 * spell else 0
    if not 0 < pace.n_threads <= most:
        pace.n_threads = most
    if step == spell or step == 3 * spell:
        pace.seconds[step > spell] = -now()
    elif step == 2 * spell:
        pace.seconds[0] += now()
        pace.upwards = pace.n_threads == 1 or (pace.n_threads < most and not pace.upwards)
        pace.rival = 2 * pace.n_threads if pace.upwards else pace.n_threads // 2
    elif step == 4 * spell and margin * (pace.seconds[1] + now()) < pace.seconds[0]:
        pace.n_threads = max(min(pace.rival, most), 1)
    return max(min(pace.rival, most), 1) if 2 * spell <= step < 4 * spell else pace.n_threads


cdef void python_task(void* watch, Py_ssize_t index, int _thread) noexcept with gil:
    set_mode((<Watch>watch).vigil.host_mode)
    try:
        if not (<Watch>watch).vigil.stop:
            (<Watch>watch).callback(index)
    except BaseException as error:
        (<Watch>watch).error = (<Watch>watch).error or error
        (<Watch>watch).vigil.stop = True


def call_each(function, Py_ssize_t n, int n_threads):
    """function(index) for each index below n, on at least two threads. The first error drops the
    calls that have not begun."""
    cdef Watch watch = Watch()
    watch.begin(n_threads, function)
    with nogil:
        share_out(watch.vigil.board, python_task, <void*>watch, n, n_threads, 1)
    watch.end()
