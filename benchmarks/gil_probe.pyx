# cython: language_level=3
"""Samples whether the main thread holds the GIL, from a timer's signal."""

from libc.signal cimport SIGALRM, signal
from posix.time cimport ITIMER_REAL, itimerval, setitimer

cdef extern from "Python.h":
    int PyGILState_Check() nogil

cdef long interval = 200  # microseconds
cdef long held = 0


cdef void tick(int _signal) noexcept nogil:
    global held
    held += PyGILState_Check()


def switch(bint on):
    cdef itimerval timer
    timer.it_interval.tv_sec, timer.it_interval.tv_usec = 0, on * interval
    timer.it_value = timer.it_interval
    signal(SIGALRM, tick)
    setitimer(ITIMER_REAL, &timer, NULL)


def seconds():
    """For which it has been held so far."""
    return 1e-6 * interval * held
