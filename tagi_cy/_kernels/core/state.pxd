# What a pass through a network reads and writes. The caller owns all of it.

from libc.stdint cimport uint64_t

from tagi_cy._kernels.core.parallel cimport Team
from tagi_cy._kernels.simd.table cimport Kernels, Matrix, PairBlock, Rule, matrix

cdef enum:
    # A convolution's tile, in pixels, and in bytes of its patches and of its outputs.
    TILE_PIXELS = 128
    TILE_DEPTH = 1024
    TILE_BREADTH = 2048
    TILE_SCRATCH = TILE_PIXELS * (TILE_DEPTH + TILE_BREADTH + 128)

cdef struct Slot:
    # The units between two operations, one row a sample. Arrays that a pass has no use for
    # are NULL; without `var` the units are known exactly.
    Py_ssize_t width
    Py_ssize_t row_step
    char* mean
    char* var
    char* square      # mean²
    char* second      # mean² + var
    char* gain        # or whatever else the operation that wrote this slot keeps for later,
    char* extra       # and as much again
    char* innovation  # (posterior mean − mean)/var
    char* precision   # (var − posterior var)/var²
    bint reached      # whether this backward sweep has written the two above
    char* saved       # its whole covariance, if a later operation goes back to it
    char* moment_derivatives  # of an activation's units
    char* notes       # the operation's scratch, for all rows together

cdef enum Form:
    DIAGONAL  # the variances in the slot are all there is
    WHOLE     # both triangles
    LOWER     # the strict lower triangle, with the variances in the slot

cdef struct Covariance:
    # The full covariance of one row of the latest slot, and scratch for moving it on.
    Py_ssize_t row
    Form form
    Matrix matrix
    char* spare  # of the same size, if the plan has more than dense layers in a chain
    char* half_product
    PairBlock* blocks

cdef struct Draws:
    # Row i of the pass takes the draw numbered first + i % period.
    uint64_t key, noise_key  # of learned and of constant stds
    Py_ssize_t first, period
    bint kept  # whether the slots already hold these draws

cdef struct Pass:
    const Kernels* kernels
    Team team
    Rule rule
    Py_ssize_t rows
    Slot* slots
    Covariance covariance
    Draws draws
    bint learning  # whether batch normalisation goes by the batch
    char* tiles    # TILE_SCRATCH bytes for each thread
    # Flat vectors, all in the layout of the parameters.
    char* mean
    char* var
    char* mean_square
    char* statistics  # where batch normalisation keeps its running moments
    char* gradient   # Σ innovation · input, over the batch
    char* curvature  # Σ precision · input², over the batch
    bint continues   # whether the two sums already hold earlier rows of this batch

cdef struct Affine:
    # Where a layer's parameters lie in the flat vectors, in bytes. `weights` is (in, out).
    Py_ssize_t weights, in_step, out_step, biases


cdef inline Matrix rows_of(const Pass* p, const Slot* slot, char* array) noexcept nogil:
    return matrix(array, slot.row_step, p.kernels.itemsize)


cdef inline double* row_of(const Slot* slot, char* array, Py_ssize_t row) noexcept nogil:
    return <double*>(array + row * slot.row_step)


cdef inline Matrix weights_in(Affine layer, char* vector) noexcept nogil:
    return matrix(vector + layer.weights, layer.in_step, layer.out_step)


cdef inline Matrix biases_in(const Pass* p, Affine layer, char* vector) noexcept nogil:
    return matrix(vector + layer.biases, 0, p.kernels.itemsize)


cdef inline Matrix nothing() noexcept nogil:
    return matrix(NULL, 0, 0)


cdef inline char* advance(char* array, Py_ssize_t at) noexcept nogil:
    return array + at if array != NULL else array
