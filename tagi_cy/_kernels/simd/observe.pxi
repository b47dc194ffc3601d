# TAGI's outputs meet their observations; noise.pyx has the method.

cdef void observe(const Observed* seen, real* _) noexcept nogil:
    # No observation is sharper than the rounding of the prediction, or than what can be squared.
    cdef double rounding = 1e-14 if real is float else 1e-32
    cdef double least = 1e-24 if real is float else 1e-120
    cdef double sums[EVIDENCE][OBSERVED_WIDTH]
    cdef double shift[OBSERVED_WIDTH]
    cdef double left[OBSERVED_WIDTH]
    cdef double y, std, residual, var, noise, inverse, innovation
    cdef Py_ssize_t n = seen.width, at, i, j, k
    cdef Observed own = seen[0]
    for k in range(EVIDENCE):
        for j in range(n):
            sums[k][j] = own.evidence[k * own.evidence_step + j]
    for i in range(own.rows):
        at = i * own.row_step
        for j in range(n):
            y, std = own.y[i * n + j], own.std[i * n + j]
            residual, var = y - (<real*>(own.mean + at))[j], (<real*>(own.var + at))[j]
            noise = larger(std * std, rounding * y * y + least)
            inverse = 1 / (var + noise)
            innovation = residual * inverse
            (<real*>(own.innovation + at))[j] = <real>innovation
            (<real*>(own.precision + at))[j] = <real>inverse
            # e given y has the mean² `shift` and the variance `left`, in units of the noise.
            shift[j], left[j] = noise * innovation * innovation, var * inverse
            sums[<int>EXPLAINED][j] += residual * innovation
            sums[<int>RESISTED][j] += shift[j]
            sums[<int>SQUARED_ERROR][j] += residual * residual
            sums[<int>SQUARE][j] += shift[j] + left[j]
            sums[<int>SQUARE_VAR][j] += 2 * left[j] * (left[j] + 2 * shift[j])
        for j in range(n if own.shift != NULL else 0):
            (<real*>(own.shift + at))[j] = <real>smaller[double](shift[j], 1e30)
            (<real*>(own.left + at))[j] = <real>left[j]
    for k in range(EVIDENCE):
        for j in range(n):
            own.evidence[k * own.evidence_step + j] = sums[k][j]
