# A Gaussian process's correlations k(r) between one point and many centres.

cdef void correlate(
    const Centres* centres, Py_ssize_t n, const double* point, double* value, double* decline
) noexcept nogil:
    """For the first n centres, rounded up to whole blocks. `decline`, unless NULL, gets −k′(r)/r.
    Distances come from differences, since |a|² − 2 a·b + |b|² would cancel."""
    cdef double squares[CENTRE_BLOCK]
    cdef const double* coordinate
    cdef double r, fading, gap
    # Matérn's kernel is (1 + r + a r² + b r³) exp(−r), at r = √(2ν) times the distance.
    cdef double twice_nu = 2 * centres.order + 1
    cdef double a = 0.4 if centres.order == 3 else 1 / 3.0
    cdef double b = 1 / 15.0 if centres.order == 3 else 0
    cdef Py_ssize_t block, i, j
    n = round_up(n, CENTRE_BLOCK)
    for block in range(n // CENTRE_BLOCK):
        for i in range(CENTRE_BLOCK):
            squares[i] = 0
        for j in range(centres.width):
            coordinate = centres.coordinates + j * centres.step + block * CENTRE_BLOCK
            r = point[j]
            for i in range(CENTRE_BLOCK):
                gap = r - coordinate[i]
                squares[i] += gap * gap
        for i in range(CENTRE_BLOCK):
            value[block * CENTRE_BLOCK + i] = squares[i]
    if centres.order == 0:
        for i in range(n):
            value[i] = decay(-0.5 * value[i])
        if decline != NULL:
            memcpy(decline, value, 8 * n)
    elif decline == NULL:
        for i in range(n):
            r = sqrt(twice_nu * value[i])
            value[i] = cubic[double](r, 1, 1, a, b) * decay(-r)
    else:
        for i in range(n):
            r = sqrt(twice_nu * value[i])
            fading = decay(-r)
            value[i] = cubic[double](r, 1, 1, a, b) * fading
            decline[i] = twice_nu * (1 - 2 * a + r * (a - 3 * b + b * r)) * fading
