"""A sampled network's weights as a function of its trained copies and a random index."""

cimport cython

from tagi_cy._kernels.core.arrays cimport Table, write
from tagi_cy._kernels.core.product cimport multiply
from tagi_cy._kernels.core.state cimport nothing
from tagi_cy._kernels.simd.table cimport matrix, subkey

cnp.import_array()


@cython.final
cdef class Weights:
    def __init__(
        self, Plan plan, str kind, cnp.ndarray copies, cnp.ndarray prior, double prior_scale
    ):
        self.plan, self.owner, self.prior_owner = plan, copies, prior
        self.kind = <Kind><int>("fixed", "gaussian", "linear").index(kind)
        self.copies, self.n_copies = cnp.PyArray_BYTES(copies), len(copies)
        self.prior = NULL if prior is None else cnp.PyArray_BYTES(prior)
        self.prior_scale = prior_scale

    cdef void draw_index(self, uint64_t key, char* index) noexcept nogil:
        """Each copy's factor: one for the first, and standard normal for a hypermodel's others."""
        cdef Py_ssize_t size = self.plan.kernels.itemsize
        if self.kind == LINEAR_IN_INDEX:
            self.plan.kernels.normals(0, self.n_copies, key, 1, index)
        write(Table(matrix(index, 0, size), size), 0, 0, 1)

    cdef void realise(
        self, const Panel* panel, uint64_t key, Matrix indices, Py_ssize_t count, char* weights,
        char* extra,
    ) noexcept nogil:
        """One panel of `count` vectors of weights. `extra` gets as many of their distances from
        the means, if Gaussian, or else of the prior network's weights."""
        cdef Py_ssize_t size = self.plan.size, itemsize = self.plan.kernels.itemsize, k
        cdef Py_ssize_t at = panel.offset, n = panel.size // itemsize
        if self.kind == GAUSSIAN:
            for k in range(count):
                self.plan.kernels.normals(
                    (at - panel.stripe) // itemsize, n, subkey(subkey(key, k), panel.stripe), 1,
                    extra + k * size + at,
                )
                self.plan.kernels.perturb(n, self.copies + at, self.copies + size + at,
                                          extra + k * size + at, weights + k * size + at)
        elif self.kind == LINEAR_IN_INDEX:
            for k in range(1 + (self.prior != NULL)):
                multiply(
                    self.plan.kernels, count, n, self.n_copies, indices,
                    matrix((self.prior if k else self.copies) + at, size, itemsize),
                    matrix((extra if k else weights) + at, size, itemsize), nothing(),
                )

    cdef void point_at(self, Pass* p, char* weights) noexcept nogil:
        p.mean, p.statistics = self.copies if self.kind == FIXED else weights, self.copies

    cdef void point_at_prior(self, Pass* p, char* extra) noexcept nogil:
        p.mean, p.statistics = self.prior if self.kind == FIXED else extra, self.prior
