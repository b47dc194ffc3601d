from libc.stdint cimport uint64_t

from tagi_cy._kernels.crew cimport Board, Crew

cdef struct Vigil:
    bint stop         # set by the calling thread, read by all
    double unchecked  # work done since Python was last asked about signals
    Py_ssize_t done   # what the progress callback is told
    uint64_t host_mode
    void* watch
    Board* board      # of the call's crew, if it has several threads

cdef struct Team:
    int n_threads
    int first   # the number of its first thread among all those of the call
    bint leads  # whether this is the thread that Python called
    Vigil* vigil

cdef struct Pace:
    # Finds by trial the thread count at which a short, repeated step is fastest. Zeros to start.
    int n_threads, rival, steps
    bint upwards
    double seconds[2]

ctypedef void (*Task)(void* job, Py_ssize_t index, int thread) noexcept nogil


cdef class Watch:
    cdef Vigil vigil
    cdef object callback  # told of the progress, or in `call_each` of each index
    cdef object error
    cdef Crew crew

    cdef Team begin(self, int n_threads, object callback) except *
    cdef int end(self) except -1


cdef uint64_t enter_kernel_mode() noexcept nogil
cdef void leave_kernel_mode(uint64_t host_mode) noexcept nogil
cdef int paced_threads(Pace* pace, int most, double work) noexcept nogil
cdef void run(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil
cdef void finish(const Team* team, Task task, void* job, Py_ssize_t n, double work) noexcept nogil


cdef inline Team member(const Team* team, int thread) noexcept nogil:
    """The team of one that a task uses for loops of its own."""
    cdef Team alone = team[0]
    alone.n_threads = 1
    alone.first = team.first + thread
    alone.leads = team.leads and thread == 0
    return alone
