# Functions of whole groups of units: normalisation and the softmax.
#
# With y the result, both have the symmetric Jacobian J = diag(d) − c (e 1 1ᵀ + y yᵀ). For the
# softmax d = y, c = 1 and e = 0. For a normalisation by σ, d = 1/σ and c = 1/(n σ), and e is 1 if
# it takes the mean out.

cdef enum:
    SUM_LANES = 16


cdef inline double sum_of(Py_ssize_t n, real* x, real* y, int power) noexcept nogil:
    """Σ x y^power, in lanes that the compiler may vectorise. `power` is a constant."""
    cdef double lanes[SUM_LANES]
    cdef double total = 0
    cdef Py_ssize_t block, i, whole = n // SUM_LANES * SUM_LANES
    if whole:
        for i in range(SUM_LANES):
            lanes[i] = 0
        for block in range(n // SUM_LANES):
            for i in range(SUM_LANES):
                lanes[i] += x[block * SUM_LANES + i] * (
                    1 if power == 0 else y[block * SUM_LANES + i]
                ) * (y[block * SUM_LANES + i] if power == 2 else 1)
        for i in range(SUM_LANES):
            total += lanes[i]
    for i in range(whole, n):
        total += x[i] * (1 if power == 0 else y[i]) * (y[i] if power == 2 else 1)
    return total


cdef void normalise(const Groups* g, real* z, real* var, real* y, real* inverse) noexcept nogil:
    """A normalisation goes by the expected mean square, so by the variances too if it has them."""
    cdef Py_ssize_t n = g.length, group, i
    cdef double spread
    cdef real shift, factor
    for group in range(g.count):
        shift = sum_of(n, z + group * n, z, 0) / n if g.centred else z[group * n] * g.softmax
        for i in range(group * n, group * n + n * g.softmax):
            shift = larger(shift, z[i])
        for i in range(group * n, group * n + n):
            y[i] = z[i] - shift
    for i in range(g.count * n * g.softmax):
        y[i] = decay(y[i])
    for group in range(g.count):
        if g.softmax:
            factor = 1 / sum_of(n, y, y, 0)
        else:
            spread = sum_of(n, y, y, 1)
            if var != NULL:
                spread += sum_of(n, var + group * n, var, 0) * (n - g.centred) / n
            factor = 1 / sqrt(spread / n + g.epsilon) + (spread - spread)  # NaN after an overflow
        for i in range(n):
            y[i] *= factor
        inverse[group], y = factor, y + n


cdef void couple(
    const Groups* g, real* y, real* inverse, int power, real* x, real* out, bint add
) noexcept nogil:
    """out = J x, or with a power of 2 the same with J's entries squared; or that added to out."""
    cdef Py_ssize_t n = g.length, group, i
    cdef real e = g.centred, by_y = g.softmax, flat, c, s0, s1, s2, own, value
    for group in range(g.count):
        flat = 0 if g.softmax else inverse[group]
        c = 1 if g.softmax else flat / n
        s0, s1 = sum_of(n, x, y, 0) if g.centred else 0, sum_of(n, x, y, 1)
        if power == 1:
            for i in range(n):
                value = (flat + by_y * y[i]) * x[i] - c * (s0 + y[i] * s1)
                out[i] = out[i] + value if add else value
        else:
            s2 = sum_of(n, x, y, 2)
            for i in range(n):
                own = e + y[i] * y[i]
                value = s0 + y[i] * (<real>2 * e * s1 + y[i] * s2) - own * own * x[i]
                own = flat + by_y * y[i] - c * own
                value = own * own * x[i] + c * c * larger(value, <real>0)
                out[i] = out[i] + value if add else value
        x, y, out = x + n, y + n, out + n
