# How an activated unit's moments, and those of its derivative, depend on the unit's own.
#
# With z = mean + std · t, g = f′(z) and u = g t/std, these are the expectations over the standard
# normal t that `MomentDerivative` in table.pxd lists.

cdef enum:
    UNITS = PAIR_BLOCK


cdef void rectifier_derivatives(
    double slope, Py_ssize_t n, const double* mean, const double* var, double* out, Py_ssize_t step
) noexcept nogil:
    """g is slope + jump · 1[t > −a], with a = mean/std."""
    cdef double jump = 1 - slope
    cdef double sums[MOMENT_DERIVATIVES][UNITS]
    cdef double std, inverse, a, pdf, tail, cdf, rest, excess, by_t, u2
    cdef Py_ssize_t i, k
    for i in range(n):
        std = sqrt(var[i])
        inverse = 1 / positive(std) if std > 1e-150 else 0
        a = bounded_score(mean[i] / positive(std))
        pdf = density(a)
        tail = pdf * mills(fabs(a))
        cdf = 1 - tail if mean[i] > 0 else tail if std > 0 else 0
        rest = 1 - cdf
        excess, by_t = a * cdf + pdf, jump * pdf  # E[max(a + t, 0)] and E[g t]
        sums[<int>GAIN][i] = slope + jump * cdf
        sums[<int>GAIN_BY_COV][i] = by_t * inverse
        sums[<int>COV_BY_SLOPE][i] = jump * std * (slope * pdf + jump * excess * rest)
        u2 = slope * slope + jump * (1 + slope) * cdf  # E[g²]
        sums[<int>COV_BY_COV][i] = u2 - by_t * (slope * a + jump * excess)
        sums[<int>VAR_BY_VAR][i] = u2
        sums[<int>VAR_BY_SLOPES][i] = jump * jump * cdf * rest
        sums[<int>VAR_BY_BOTH][i] = by_t * (slope + jump * rest) * inverse
        sums[<int>VAR_BY_COVS][i] = -by_t * ((1 + slope) * a + by_t) * inverse * inverse
    for k in range(MOMENT_DERIVATIVES):
        memcpy(out + k * step, sums[k], 8 * n)


cdef void smooth_derivatives(
    Function f, Py_ssize_t n, double* mean, const double* var, double* out, Py_ssize_t step
) noexcept nogil:
    """By the trapezoidal rule. The sums are of changes from the mean, so little cancels."""
    cdef double std[UNITS]
    cdef double z[UNITS]
    cdef double centre[2][UNITS]
    cdef double at[2][UNITS]
    cdef double sums[8][UNITS]
    cdef double widest = 0, t, weight, value, gain, inverse, g0, e, et, shift
    cdef Py_ssize_t i
    for i in range(n):
        std[i] = sqrt(var[i])
    for i in range(n):
        widest = larger(widest, std[i])
    cdef double stride = node_spacing(f.family, widest)
    cdef int node, reach = <int>(7.5 / stride) if widest > 0 else 0
    memset(sums, 0, sizeof(sums))
    activate[double](f, LINEAR, n, mean, NULL, centre[0], NULL, centre[1])
    for node in range(-reach, reach + 1):
        t = node * stride
        weight = stride * density(t)
        for i in range(n):
            z[i] = mean[i] + std[i] * t
        activate[double](f, LINEAR, n, z, NULL, at[0], NULL, at[1])
        for i in range(n):
            value, gain = at[0][i] - centre[0][i], at[1][i] - centre[1][i]
            sums[0][i] += weight * gain
            sums[1][i] += weight * t * gain
            sums[2][i] += weight * value
            sums[3][i] += weight * value * gain
            sums[4][i] += weight * t * value * at[1][i]
            sums[5][i] += weight * gain * gain
            sums[6][i] += weight * t * gain * gain
            sums[7][i] += weight * (t * t - 1) * gain * (gain + 2 * centre[1][i])
    for i in range(n):
        inverse = 1 / positive(std[i]) if std[i] > 1e-150 else 0
        g0, e, et, shift = centre[1][i], sums[0][i], sums[1][i], sums[2][i]
        out[GAIN * step + i] = g0 + e
        out[GAIN_BY_COV * step + i] = et * inverse
        out[COV_BY_SLOPE * step + i] = sums[3][i] - shift * e
        out[COV_BY_COV * step + i] = (sums[4][i] - shift * et) * inverse if inverse else g0 * g0
        out[VAR_BY_VAR * step + i] = g0 * (g0 + 2 * e) + sums[5][i]
        out[VAR_BY_SLOPES * step + i] = sums[5][i] - e * e
        out[VAR_BY_BOTH * step + i] = (sums[6][i] + (g0 - e) * et) * inverse
        out[VAR_BY_COVS * step + i] = (sums[7][i] - et * et) * inverse * inverse


cdef void moment_derivatives(
    Function f, Py_ssize_t n, double* mean, double* var, double* out, Py_ssize_t step
) noexcept nogil:
    cdef Py_ssize_t first = 0, count
    while first < n:
        count = min(<Py_ssize_t>UNITS, n - first)
        if f.family == RECTIFIER:
            rectifier_derivatives(f.slope, count, mean + first, var + first, out + first, step)
        elif f.family == EXPONENTIAL or f.family == ELU:
            exponential_derivatives(f, count, mean + first, var + first, out + first, step)
        else:
            smooth_derivatives(f, count, mean + first, var + first, out + first, step)
        first += count
