from libc.stdint cimport uint32_t, uint64_t

from tagi_cy._kernels.core.arrays cimport Table
from tagi_cy._kernels.core.workspace cimport Arena
from tagi_cy._kernels.simd.table cimport Kernels, Matrix, address

cdef enum:
    REPLICATES = 16  # independent scramblings, whose scatter gives the error
    PRINCIPAL = 8    # directions that take the first and most even coordinates

cdef enum Term:
    INPUTS      # what they cause at the mean parameters
    PARAMETERS  # what their uncertainty adds
    PILOT       # the points that find the principal directions

cdef struct Batch:
    # Row i is of the replicate i % REPLICATES. For the term of the PARAMETERS, `values` and
    # `spread` are half the sum and half the difference at opposite draws, and `controls` are the
    # values at the mean parameters. Values and controls are measured from a guess at their mean,
    # which for the control of the INPUTS must be exact.
    Term term
    Py_ssize_t first, rows
    Matrix points                         # (rows, X), standard normal
    Matrix values, controls, spread, own  # (rows, Y); the last is a variance, independent of all

# Fills a batch's outputs, and says whether to go on.
ctypedef bint (*Integrand)(void* context, const Batch* batch) noexcept nogil

cdef struct Tally:
    Py_ssize_t n, least  # points, now and at first
    double pursued       # the worst error among the outputs that are in reach of the tolerance
    double weights[REPLICATES]
    double weight       # of all
    Matrix points       # (1, X), their sum
    Matrix sums         # a row for each replicate and `Sum`
    Matrix summary      # a row for each `Summary`
    Matrix products[2]  # (Y, Y), of the values and of the controls
    Matrix crosses[2]   # (Y, X), of those with the points

cdef struct Cubature:
    const Kernels* kernels
    Py_ssize_t n_inputs, n_outputs, block
    Py_ssize_t lead  # PRINCIPAL, or 0 if the points are not turned
    Py_ssize_t n_coordinates, most
    const uint32_t* directions  # (bits, n_coordinates)
    uint32_t* digits
    uint32_t* seeds
    double tolerance
    Matrix principal, opposite  # (PRINCIPAL, X), orthonormal or zero; and its transpose, negated
    Batch batch
    Tally tallies[2]
    Matrix weights, weighted  # (1, rows), and (rows, Y)
    Matrix spare
    # Given the guess at the mean and the control's exact moments, these become the outputs'.
    Matrix mean, cov, cross  # (1, Y), (Y, Y) and (Y, X)


cdef inline double* row(Matrix a, Py_ssize_t index) noexcept nogil:
    return <double*>address(a, index, 0)


cdef Matrix take_matrix(Arena* arena, Py_ssize_t rows, Py_ssize_t columns) noexcept
cdef void lay_out(Arena* arena, Cubature* c) noexcept
cdef void aim(
    Cubature* c, const uint32_t[:, ::1] directions, double tolerance, uint64_t key
) noexcept
cdef void next_points(Cubature* c, Term term, Py_ssize_t first, Py_ssize_t rows) noexcept nogil
cdef double refine(
    Cubature* c, Integrand integrand, void* context, Py_ssize_t inputs, Py_ssize_t parameters
) noexcept nogil
cdef Py_ssize_t square_root(
    const Kernels* kernels, Table cov, Py_ssize_t n, Matrix root, Matrix spare
) noexcept nogil
