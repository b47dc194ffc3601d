from libc.stdint cimport uint64_t

cdef struct Cancellation:
    bint stop         # set by the calling thread, read by all
    double unchecked  # work done since Python was last asked about signals
    Py_ssize_t done   # what the progress callback is told
    uint64_t host_mode
    void* call        # the `KernelCall`

cdef struct Team:
    int n_threads
    int first   # the number of its first thread among all those of the call
    bint leads  # whether this is the thread that Python called
    Cancellation* cancellation

cdef struct ThreadTrial:
    # Finds the thread count at which a short, repeated step is fastest. Zeros to start.
    int n_threads, rival, steps
    bint upwards
    double seconds[2]

ctypedef void (*Task)(void* job, Py_ssize_t index, int thread) noexcept nogil


cdef class KernelCall:
    cdef Cancellation cancellation
    cdef object callback  # told of the progress
    cdef object error

    cdef Team begin(self, int n_threads, object callback) except *
    cdef int end(self) except -1


cdef uint64_t enter_kernel_mode() noexcept nogil
cdef void leave_kernel_mode(uint64_t host_mode) noexcept nogil
cdef int fastest_threads(ThreadTrial* trial, int most, double work) noexcept nogil
cdef void run(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil
cdef void finish(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil


cdef inline Team member(const Team* team, int thread) noexcept nogil:
    """The team of one that a task uses for loops of its own."""
    cdef Team alone = team[0]
    alone.n_threads = 1
    alone.first = team.first + thread
    alone.leads = team.leads and thread == 0
    return alone
