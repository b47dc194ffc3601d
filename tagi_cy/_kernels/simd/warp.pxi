# A surrogate's warps, each entry with its own parameter κ, and their derivatives by x and by κ.
# Near κ x = 0 the formulas cancel, and their series take over.

cdef inline double logarithm(double x) noexcept nogil:
    """Of a positive, normal number: its exponent's and its mantissa's."""
    cdef uint64_t bits, exponent_bits
    cdef double mantissa, exponent
    memcpy(&bits, &x, 8)
    exponent_bits = bits >> 52 | 0x4330000000000000ULL  # 2⁵² plus the biased exponent
    bits = bits & 0xFFFFFFFFFFFFFULL | 0x3FF0000000000000ULL
    memcpy(&exponent, &exponent_bits, 8)
    memcpy(&mantissa, &bits, 8)
    return 0.6931471805599453 * (exponent - 4503599627371519.0) + log_one_plus(mantissa - 1)


cdef void warp_inputs(
    Py_ssize_t n, const double* x, const double* kappa, double floor, Warped out
) noexcept nogil:
    """log(1 + κ x)/κ, which goes on straight from 1 + κ x = floor."""
    cdef double t, u, inverse, value
    cdef Py_ssize_t i
    for i in range(n):
        t = kappa[i] * x[i]
        u = larger[double](1 + t, floor)
        inverse = 1 / u
        value = (logarithm(u) + (1 + t - u) * inverse) / kappa[i]
        out.slope[i] = inverse
        out.value[i] = x[i] * cubic[double](t, 1, -0.5, 1 / 3.0, -0.25) if fabs(t) < 1e-3 else value
    for i in range(n if out.by_kappa != NULL else 0):
        t, value = kappa[i] * x[i], (x[i] * out.slope[i] - out.value[i]) / kappa[i]
        u = x[i] * x[i] * (-0.5 + t * (2 / 3.0 - 0.75 * t))
        out.by_kappa[i] = u if fabs(t) < 1e-3 else value


cdef void warp_outputs(
    Py_ssize_t n, const double* x, const double* kappa, double ceiling, Warped out
) noexcept nogil:
    """(exp(κ x) − 1)/κ, which goes on straight from κ x = ceiling."""
    cdef double t, slope, value, near
    cdef Py_ssize_t i
    for i in range(n):
        t = kappa[i] * x[i]
        slope = decay(smaller[double](t, ceiling))
        value = (slope * (1 + larger[double](t - ceiling, 0)) - 1) / kappa[i]
        near = x[i] * cubic[double](t, 1, 0.5, 1 / 6.0, 1 / 24.0)
        out.slope[i] = slope
        out.value[i] = near if fabs(t) < 1e-3 else value
    for i in range(n if out.by_kappa != NULL else 0):
        t, value = kappa[i] * x[i], (x[i] * out.slope[i] - out.value[i]) / kappa[i]
        near = x[i] * x[i] * (0.5 + t * (1 / 3.0 + t / 8))
        out.by_kappa[i] = near if fabs(t) < 1e-3 else value
