"""Observing the outputs, and learning their noise by approximate Gaussian variance inference.

(Deka, Nguyen and Goulet's AGVI.) The noise e has a variance s, itself believed Gaussian with
moments (m, v), so e² has the prior moments (m, 3v + 2m²). Conditioning e on y gives e²'s
posterior moments, and that change is smoothed back to s with the gain v/(3v + 2m²).

A heteroscedastic network has s = level · exp(z), with z its second output. The level carries
the scale, which falls by orders of magnitude in training, and z only the shape.
"""

from libc.math cimport exp, expm1, isfinite, sqrt

from tagi_cy._kernels.core.arrays cimport copy_rows, read, slot_table, write
from tagi_cy._kernels.core.state cimport Slot
from tagi_cy._kernels.simd.table cimport (
    EXPLAINED, OBSERVED_WIDTH, RESISTED, Observed, corner, matrix,
)

cdef enum:
    TILE = 1024  # observations that are taken from the caller's arrays at a time

# One row may claim at most this many times the expected e², so that an outlier or an early,
# poor fit cannot throw the logarithm of the noise far off.
cdef double SURPRISE = 25


cdef inline double log_var_of(double var) noexcept nogil:
    """Far from the data z's variance grows without bound, and exp(z) would overflow."""
    return min(var, 2.0)


cdef double relative_noise(double mean, double var) noexcept nogil:
    """E[exp(z)]."""
    return exp(max(min(mean, 30.0), -30.0) + 0.5 * log_var_of(var))


cdef void add_first_errors(
    const Observations* data, Pass* p, const cnp.int64_t* order, double* totals
) noexcept nogil:
    cdef Slot* slot = &p.slots[data.output]
    cdef Py_ssize_t i, j
    for i in range(p.rows):
        for j in range(slot.width):
            totals[j] += (
                (read(data.y, order[i], j) - read(slot_table(p, data.output, slot.mean), i, j)) ** 2
                + 0.1 * read(slot_table(p, data.output, slot.var), i, j)
            )


cdef void start_level(Level* level, double error) noexcept nogil:
    """If it has seen no data, a vague belief on the scale of the first rows' squared error."""
    error = max(error, 1e-100)
    if level.mean == 0 and error < 1e150:
        level[0] = Level(error, error * error)


cdef void observe_shapes(const Observations* data, Pass* p, double* evidence) noexcept nogil:
    """Smooth e²'s posterior moments, in units of its prior mean, back to z."""
    cdef int index = data.noise_output
    cdef Slot* slot = &p.slots[index]
    cdef Table innovations = slot_table(p, index, slot.innovation)
    cdef Table precisions = slot_table(p, index, slot.precision)
    cdef double var, prior, innovation, shift, left
    cdef Py_ssize_t i, j
    for i in range(p.rows):
        for j in range(slot.width):
            shift, left = read(innovations, i, j), read(precisions, i, j)
            var = log_var_of(read(slot_table(p, index, slot.var), i, j))
            prior = 3 * expm1(var) + 2  # and cov(z, e²) = var
            innovation = (min(shift + left, SURPRISE) - 1) / prior
            write(innovations, i, j, innovation)
            write(precisions, i, j, max(prior - 2 * left * (left + 2 * shift), 0.0) / prior ** 2)
            evidence[EXPLAINED * slot.width + j] += prior * innovation * innovation
            evidence[RESISTED * slot.width + j] += (prior - var) * innovation * innovation


cdef void learned_stds(
    const Observations* data, Pass* p, Py_ssize_t row, Py_ssize_t column, const Observed* tile,
    double* std,
) noexcept nogil:
    cdef Slot* shape = &p.slots[data.noise_output]
    cdef Py_ssize_t i, j
    for j in range(tile.width):
        std[j] = sqrt(data.levels[column + j].mean)
    for i in range(1, tile.rows):
        for j in range(tile.width):
            std[i * tile.width + j] = std[j]
    for i in range(tile.rows if data.noise_output else 0):
        for j in range(tile.width):
            std[i * tile.width + j] *= sqrt(relative_noise(
                read(slot_table(p, data.noise_output, shape.mean), row + i, column + j),
                read(slot_table(p, data.noise_output, shape.var), row + i, column + j),
            ))


cdef inline void gather(
    Table table, const cnp.int64_t* order, Py_ssize_t column, const Observed* tile, double* out
) noexcept nogil:
    copy_rows(Table(corner(table.cells, 0, column), table.itemsize), 0, order,
              Table(matrix(<char*>out, 8 * tile.width, 8), 8), tile.rows, tile.width)


cdef void observe_outputs(
    const Observations* data, Pass* p, const cnp.int64_t* order, double* evidence
) noexcept nogil:
    """Write the outputs' innovations and precisions, and add to the batch's `Evidence`."""
    cdef Slot* slot = &p.slots[data.output]
    cdef Slot* shape = &p.slots[data.noise_output]
    cdef double y[TILE]
    cdef double std[TILE]
    cdef Observed tile
    cdef Py_ssize_t column = 0, row, at
    tile.y, tile.std, tile.shift = y, std, NULL
    tile.row_step, tile.evidence_step = slot.row_step, slot.width
    while column < slot.width:
        tile.width, row = min(<Py_ssize_t>OBSERVED_WIDTH, slot.width - column), 0
        while row < p.rows:
            tile.rows = p.rows - row
            if tile.rows * tile.width > TILE:
                tile.rows = TILE // tile.width
            at = row * slot.row_step + column * p.kernels.itemsize
            tile.mean, tile.var, tile.evidence = slot.mean + at, slot.var + at, evidence + column
            tile.innovation, tile.precision = slot.innovation + at, slot.precision + at
            if data.noise_output:
                tile.shift, tile.left = shape.innovation + at, shape.precision + at
            gather(data.y, order + row, column, &tile, y)
            if data.known_std.cells.data != NULL:
                gather(data.known_std, order + row, column, &tile, std)
            else:
                learned_stds(data, p, row, column, &tile, std)
            p.kernels.observe(&tile, NULL)
            row += tile.rows
        column += tile.width
    if data.noise_output:
        observe_shapes(data, p, evidence)


cdef void learn_level(
    Level* level, double square, double square_var, Py_ssize_t rows
) noexcept nogil:
    """Each row gets the gain that it would have on average if the rows came one by one."""
    cdef double m = level.mean, v = level.var
    cdef double gain = v / ((rows + 2) * v + 2 * m * m)
    cdef double mean = m * (1 + gain * (square - rows))
    cdef double var = v * (1 - rows * gain) + (gain * m) ** 2 * square_var
    if isfinite(mean + var):
        level[0] = Level(min(max(mean, 1e-100), 1e150), var)
