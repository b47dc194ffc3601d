"""Observing the outputs, and learning their noise by approximate Gaussian variance inference.

(Deka, Nguyen and Goulet's AGVI.) The noise e has a variance s, itself believed Gaussian with
moments (m, v), so e² has the prior moments (m, 3v + 2m²). Conditioning e on y gives e²'s
posterior moments, and that change is smoothed back to s with the gain v/(3v + 2m²).

A heteroscedastic network has s = level · exp(z), with z its second output. The level carries
the scale, which falls by orders of magnitude in training, and z only the shape.
"""

from libc.math cimport exp, expm1, isfinite

from tagi_cy._kernels.arrays cimport read, slot_table, write
from tagi_cy._kernels.state cimport Slot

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


cdef inline void observe_shape(
    const Observations* data, Pass* p, Py_ssize_t i, Py_ssize_t j, double square,
    double square_var, Fit* fit,
) noexcept nogil:
    """Smooth e²'s posterior moments, in units of its prior mean, back to z."""
    cdef int index = data.noise_output
    cdef Slot* slot = &p.slots[index]
    cdef double var = log_var_of(read(slot_table(p, index, slot.var), i, j))
    cdef double prior = 3 * expm1(var) + 2  # and cov(z, e²) = var
    cdef double innovation = (min(square, SURPRISE) - 1) / prior
    write(slot_table(p, index, slot.innovation), i, j, innovation)
    write(slot_table(p, index, slot.precision), i, j, max(prior - square_var, 0.0) / prior ** 2)
    fit.explained += prior * innovation * innovation
    fit.resisted += (prior - var) * innovation * innovation


cdef void observe_outputs(
    const Observations* data, Pass* p, const cnp.int64_t* order, Fit* fit, Evidence* evidence
) noexcept nogil:
    """Write the outputs' innovations and precisions, and add to the batch's sums."""
    cdef Slot* slot = &p.slots[data.output]
    cdef Slot* shape = &p.slots[data.noise_output]
    cdef Table means = slot_table(p, data.output, slot.mean)
    cdef Table variances = slot_table(p, data.output, slot.var)
    cdef Table innovations = slot_table(p, data.output, slot.innovation)
    cdef Table precisions = slot_table(p, data.output, slot.precision)
    cdef bint learns = data.known_std.cells.data == NULL, single = p.kernels.itemsize == 4
    # No observation is sharper than the rounding of the prediction, or than what can be squared.
    cdef double rounding = 1e-14 if single else 1e-32, least = 1e-24 if single else 1e-120
    cdef double y, residual, var, noise, relative = 1, inverse, innovation, shift, left
    cdef double explained = 0, resisted = 0, square, square_var
    cdef Py_ssize_t i, j, row
    for i in range(p.rows):
        row = order[i]
        for j in range(slot.width):
            y = read(data.y, row, j)
            residual = y - read(means, i, j)
            var = read(variances, i, j)
            if not learns:
                noise = read(data.known_std, row, j) ** 2
            else:
                if data.noise_output:
                    relative = relative_noise(
                        read(slot_table(p, data.noise_output, shape.mean), i, j),
                        read(slot_table(p, data.noise_output, shape.var), i, j),
                    )
                noise = data.levels[j].mean * relative
            noise = max(noise, rounding * y * y + least)
            inverse = 1 / (var + noise)
            innovation = residual * inverse
            write(innovations, i, j, innovation)
            write(precisions, i, j, inverse)
            explained += residual * innovation
            resisted += noise * innovation * innovation
            evidence[j].error += residual * residual
            if learns:
                # e given y has the mean² `shift` and the variance `left`, in units of the noise.
                shift = noise * innovation * innovation
                left = var * inverse
                square = shift + left
                square_var = 2 * left * (left + 2 * shift)
                evidence[j].square += square
                evidence[j].square_var += square_var
                if data.noise_output:
                    observe_shape(data, p, i, j, square, square_var, fit)
    fit.explained += explained
    fit.resisted += resisted


cdef void learn_level(Level* level, Evidence evidence, Py_ssize_t rows) noexcept nogil:
    """Each row gets the gain that it would have on average if the rows came one by one."""
    cdef double m = level.mean, v = level.var
    cdef double gain = v / ((rows + 2) * v + 2 * m * m)
    cdef double mean = m * (1 + gain * (evidence.square - rows))
    cdef double var = v * (1 - rows * gain) + (gain * m) ** 2 * evidence.square_var
    if isfinite(mean + var):
        level[0] = Level(min(max(mean, 1e-100), 1e150), var)
