cimport numpy as cnp
from libc.stdint cimport uint64_t

from tagi_cy._kernels.operations cimport Panel
from tagi_cy._kernels.plan cimport Plan
from tagi_cy._kernels.state cimport Pass
from tagi_cy._kernels.table cimport Matrix

cdef enum Kind:
    FIXED = 0     # one plane
    GAUSSIAN = 1  # means, and logarithms of stds
    LINEAR_IN_INDEX = 2  # a + B z: a, and a plane for each entry of z

cdef enum:
    MOST_PLANES = 256


cdef class Weights:
    cdef Plan plan
    cdef Kind kind
    cdef cnp.ndarray owner, prior_owner
    cdef char* planes
    cdef char* prior  # the planes of a network that is added and never trained, or NULL
    cdef double prior_scale
    cdef Py_ssize_t n_planes

    cdef void draw_index(self, uint64_t key, char* index) noexcept nogil
    cdef void realise(
        self, const Panel* panel, uint64_t key, Matrix indices, Py_ssize_t count, char* weights,
        char* extra,
    ) noexcept nogil
    cdef void point_at(self, Pass* p, char* weights) noexcept nogil
    cdef void point_at_prior(self, Pass* p, char* extra) noexcept nogil
