cimport numpy as cnp
from libc.stdint cimport uint64_t

from tagi_cy._kernels.core.operation cimport Panel
from tagi_cy._kernels.core.plan cimport Plan
from tagi_cy._kernels.core.state cimport Pass
from tagi_cy._kernels.simd.table cimport Matrix

cdef enum Kind:
    FIXED = 0     # one copy
    GAUSSIAN = 1  # means, and logarithms of stds
    LINEAR_IN_INDEX = 2  # a + B z: a, and a copy for each entry of z

cdef enum:
    MOST_COPIES = 256


cdef class Weights:
    cdef Plan plan
    cdef Kind kind
    cdef cnp.ndarray owner, prior_owner
    cdef char* copies
    cdef char* prior  # the copies of a network that is added and never trained, or NULL
    cdef double prior_scale
    cdef Py_ssize_t n_copies

    cdef void draw_index(self, uint64_t key, char* index) noexcept nogil
    cdef void realise(
        self, const Panel* panel, uint64_t key, Matrix indices, Py_ssize_t count, char* weights,
        char* extra,
    ) noexcept nogil
    cdef void point_at(self, Pass* p, char* weights) noexcept nogil
    cdef void point_at_prior(self, Pass* p, char* extra) noexcept nogil
