# The sine, and the logistic function with its relatives.
#
# The logistic distribution is a scale mixture of normal ones, so σ(z) = Σ pᵢ Φ(z/sᵢ). Eight terms,
# fitted by least squares, are within 1e-8. Then tanh(z) = 2σ(2z) − 1, softplus is the integral of
# σ, and SiLU is z σ(z): mixtures of steps, smoothed ReLUs and GELUs, whose moments are known.
#
# With tᵢ = √(v + sᵢ²), aᵢ = m/tᵢ, ρᵢ = √v/tᵢ and G_k = ρᵏ φ(a) h_k(a), two units of correlation r
# have the covariance Σ rᵏ d_k(1) d_k(2), as in series.pxi, where d₁ = √v · gain and d_k sums
#
#     sigmoid: p ρ G_{k−1}/√k        softplus: p t ρ² G_{k−2}/√(k (k − 1))
#     SiLU: softplus's, less p s² G_k/t.
#
# LONG_TERMS of them leave 1e-7 at r = 1 for a std of 5.

cdef enum:
    COMPONENTS = 8

cdef double[COMPONENTS] SHARES = [
    0.00558290554405968, 0.07326590779589735, 0.23341432232963136, 0.323438466434884,
    0.24398923113808116, 0.10109582331411365, 0.018407261677162355, 0.0008060817661705769,
]
cdef double[COMPONENTS] SCALES = [
    0.7582280858390555, 0.9855762815326311, 1.265578172955144, 1.6223912374145488,
    2.0778763452277773, 2.6528741280834565, 3.378963298202826, 4.343064587910541,
]

cdef struct Mixture:
    # PAIR_BLOCK units, and each of their components.
    double mean[PAIR_BLOCK]
    double gain[PAIR_BLOCK]
    double t[COMPONENTS][PAIR_BLOCK]
    double a[COMPONENTS][PAIR_BLOCK]
    double pdf[COMPONENTS][PAIR_BLOCK]


def logistic_mixture():
    return SHARES, SCALES


cdef inline void logistic(real z, real* value, real* slope, real* tail) noexcept nogil:
    tail[0] = decay(-magnitude(z))
    cdef real inverse = <real>1 / (<real>1 + tail[0])
    value[0] = inverse if z > 0 else tail[0] * inverse
    slope[0] = tail[0] * inverse * inverse


cdef void sine_values(Py_ssize_t n, real* z, real* out, real* gain) noexcept nogil:
    """z = k π + r with |r| ≤ π/2, and Taylor's series in r. π is split in three so that k times its
    first two parts is exact, which large z would pass."""
    cdef real shift = 12582912.0 if real is float else 6755399441055744.0
    cdef real most = 1e3 if real is float else 1e6
    cdef real k, r, y, y4, odd, even, sign
    cdef Py_ssize_t i
    if not largest_product(n, z, z) < most * most:
        for i in range(n):
            out[i], gain[i] = sin(z[i]), cos(z[i])
        return
    for i in range(n):
        k = (z[i] * <real>0.3183098861837907 + shift) - shift
        if real is float:
            r = (z[i] - k * <real>3.140625) - k * <real>9.675025939941406e-4
        else:
            r = (z[i] - k * 3.141592502593994) - k * 1.5099578831723193e-7
        r -= k * <real>(1.5099579909783764e-7 if real is float else 1.0780605716316238e-14)
        sign = <real>1 - <real>2 * magnitude(k - <real>2 * ((<real>0.5 * k + shift) - shift))
        y = -r * r
        y4 = (y * y) * (y * y)
        odd = cubic[real](y, 1 / 362880.0, 1 / 39916800.0, 1 / 6227020800.0, 1 / 1307674368000.0)
        even = cubic[real](y, 1 / 40320.0, 1 / 3628800.0, 1 / 479001600.0, 1 / 87178291200.0)
        if real is double:
            odd += y4 * (1 / 355687428096000.0) * cubic[real](y, 1, 1 / 342.0, 1 / 143640.0, 0)
            even += y4 * (1 / 20922789888000.0) * cubic[real](y, 1, 1 / 306.0, 1 / 116280.0, 0)
        out[i] = sign * r * (cubic[real](y, 1, 1 / 6.0, 1 / 120.0, 1 / 5040.0) + y4 * odd)
        gain[i] = sign * (cubic[real](y, 1, 0.5, 1 / 24.0, 1 / 720.0) + y4 * even)


cdef void smooth_values(Function f, Py_ssize_t n, real* z, real* out, real* gain) noexcept nogil:
    cdef Family family = f.family
    cdef Py_ssize_t i
    cdef real value, slope, tail
    if family == SINE:
        sine_values(n, z, out, gain)
    elif family == EXPONENTIAL or family == ELU:
        exponential_values(f, n, z, out, gain)
    elif family == SIGMOID:
        for i in range(n):
            logistic(z[i], &out[i], &gain[i], &tail)
    elif family == TANH:
        for i in range(n):
            logistic(z[i] + z[i], &value, &slope, &tail)
            out[i], gain[i] = value + value - <real>1, <real>4 * slope
    elif family == SOFTPLUS:
        for i in range(n):
            logistic(z[i], &value, &slope, &tail)
            out[i], gain[i] = larger(z[i], <real>0) + log_one_plus(tail), value
    else:
        for i in range(n):
            logistic(z[i], &value, &slope, &tail)
            out[i], gain[i] = z[i] * value, value + z[i] * slope


cdef inline double share_of(Family family, int component) noexcept nogil:
    return SHARES[component] * (2 if family == TANH else 1)


cdef inline double square_scale(Family family, int component) noexcept nogil:
    return SCALES[component] * SCALES[component] * (0.25 if family == TANH else 1)


cdef void mix_components(
    Family family, const double* mean, const double* var, Mixture* x
) noexcept nogil:
    cdef double steps = family <= TANH, ramps = 1 - steps, smoothing = family == SILU
    cdef double p, g, inverse, a, pdf, cdf
    cdef int i, j
    for j in range(PAIR_BLOCK):
        x.mean[j], x.gain[j] = -1.0 * (family == TANH), 0
    for i in range(COMPONENTS):
        p, g = share_of(family, i), square_scale(family, i)
        for j in range(PAIR_BLOCK):
            x.t[i][j] = sqrt(var[j] + g)
            inverse = 1 / x.t[i][j]
            x.a[i][j] = a = bounded_score(mean[j] * inverse)
            x.pdf[i][j] = pdf = density(a)
            cdf = distribution(a, pdf)
            x.mean[j] += p * (
                steps * cdf + ramps * (mean[j] * cdf + (var[j] + g - smoothing * g) * inverse * pdf)
            )
            x.gain[j] += p * (
                steps * pdf * inverse + ramps * (cdf + smoothing * g * a * pdf * inverse * inverse)
            )


cdef inline int logistic_terms(double ratio) noexcept nogil:
    """For a series whose terms fall by that ratio."""
    if not ratio < 0.955:
        return LONG_TERMS
    return 2 + <int>(-23 / log(ratio + 1e-300))


cdef int logistic_series(
    Family family, const double* var, const Mixture* x, double reach, double* series
) noexcept nogil:
    """Fill series[k − 1][unit] with d_k, as far as variances up to `reach` need. Says how far."""
    cdef double older[PAIR_BLOCK]
    cdef double newer[PAIR_BLOCK]
    cdef double rho[PAIR_BLOCK]
    cdef double weights[3][PAIR_BLOCK]
    cdef double steps = family <= TANH, smoothing = family == SILU, p, g, high
    cdef int i, j, k, terms = logistic_terms(reach / (reach + square_scale(family, 0)))
    memset(series, 0, terms * PAIR_BLOCK * 8)
    for j in range(PAIR_BLOCK):
        series[j] = sqrt(var[j]) * x.gain[j]
    for i in range(COMPONENTS):
        p, g = share_of(family, i), square_scale(family, i)
        for j in range(PAIR_BLOCK):
            rho[j] = sqrt(var[j]) / x.t[i][j]
            older[j], newer[j] = x.pdf[i][j], x.pdf[i][j] * x.a[i][j] * rho[j]
            weights[0][j] = (1 - steps) * p * var[j] / x.t[i][j]
            weights[1][j] = steps * p * rho[j]
            weights[2][j] = -smoothing * p * g / x.t[i][j]
        for k in range(2, min(terms, logistic_terms(sqrt(reach / (reach + g)))) + 1):
            for j in range(PAIR_BLOCK):
                high = rho[j] * (
                    x.a[i][j] * inverse_root[k] * newer[j] - rho[j] * hermite_ratio[k] * older[j]
                )
                series[(k - 1) * PAIR_BLOCK + j] += (
                    weights[0][j] * second_ratio[k] * older[j]
                    + weights[1][j] * inverse_root[k] * newer[j] + weights[2][j] * high
                )
                older[j], newer[j] = newer[j], high
    return terms


cdef inline double largest(const double* var) noexcept nogil:
    return sqrt(largest_product(PAIR_BLOCK, <double*>var, <double*>var))


cdef void logistic_variances(
    Family family, const double* var, const Mixture* x, double* total
) noexcept nogil:
    """σ² = σ − σ′ and tanh² = 1 − tanh′ give those two a closed form, but it cancels when the
    variance is small, where the series is short."""
    cdef double series[LONG_TERMS][PAIR_BLOCK]
    cdef double limit = 0.01 if family <= TANH else 1e300, closed
    cdef int j, k
    for j in range(PAIR_BLOCK):
        total[j] = 0
    for k in range(logistic_series(family, var, x, min(largest(var), limit), &series[0][0])):
        for j in range(PAIR_BLOCK):
            total[j] += series[k][j] * series[k][j]
    for j in range(PAIR_BLOCK):
        closed = (1 if family == TANH else x.mean[j]) - x.gain[j] - x.mean[j] * x.mean[j]
        closed = larger(closed, var[j] * x.gain[j] * x.gain[j])
        total[j] = closed if var[j] > limit else total[j]


cdef void sine_moments(
    double* m, const double* v, double* mean, double* var, double* gain
) noexcept nogil:
    cdef double fade, lost
    cdef int j
    sine_values(PAIR_BLOCK, m, mean, gain)
    for j in range(PAIR_BLOCK):
        fade, lost = decay(-0.5 * v[j]), -growth_less_one(-v[j])
        mean[j], gain[j] = fade * mean[j], fade * gain[j]
        var[j] = lost * (0.5 * lost + gain[j] * gain[j])


cdef void smooth_moments(
    Function f, Py_ssize_t n, real* mean, real* var, real* mean_out, real* var_out, real* gain
) noexcept nogil:
    """Of at most PAIR_BLOCK units."""
    cdef double m[PAIR_BLOCK]
    cdef double v[PAIR_BLOCK]
    cdef double total[PAIR_BLOCK]
    cdef Mixture x
    cdef Py_ssize_t j
    for j in range(PAIR_BLOCK):
        m[j], v[j] = mean[min(j, n - 1)], var[min(j, n - 1)]
    if f.family == SINE:
        sine_moments(m, v, x.mean, total, x.gain)
    elif f.family == EXPONENTIAL or f.family == ELU:
        exponential_moments(f, m, v, x.mean, total, x.gain)
    else:
        mix_components(f.family, m, v, &x)
        logistic_variances(f.family, v, &x, total)
    for j in range(n):
        mean_out[j], var_out[j], gain[j] = x.mean[j], total[j], x.gain[j]


cdef inline double sine_covariance(
    double c, const PairBlock* rows, int i, const PairBlock* columns, int j
) noexcept nogil:
    """e^(−(v₁ + v₂)/2) (sinh c cos m₁ cos m₂ + (cosh c − 1) sin m₁ sin m₂)."""
    cdef double h = rows.scale[i] + columns.scale[j], s = c * c
    cdef double up = decay(smaller[double](c - h, 0)), down = decay(smaller[double](-c - h, 0))
    cdef double fade = decay(-h)
    cdef double odd = fade * c * (1 + s / 6) if s < 1e-6 else 0.5 * (up - down)
    cdef double even = fade * s * (0.5 + s / 24) if s < 1e-6 else 0.5 * (up + down) - fade
    return odd * rows.cdf[i] * columns.cdf[j] + even * rows.pdf[i] * columns.pdf[j]
