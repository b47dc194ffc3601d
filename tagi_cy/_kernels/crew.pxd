ctypedef void (*Work)(void* job, Py_ssize_t index, int thread) noexcept nogil

cdef struct Board


cdef class Crew:
    cdef Board* board
    cdef int size


cdef Crew hire(int size)
cdef void release(Crew crew) noexcept
cdef void share_out(
    Board* board, Work work, void* job, Py_ssize_t n, int n_threads, double seconds
) noexcept nogil
cdef double now() noexcept nogil
