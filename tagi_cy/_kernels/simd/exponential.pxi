# The exponential function and the ELU, whose moments are those of a lognormal and of a part of one.
#
# An ELU is λ z above zero and α (eᶻ − 1) below. A unit of mean m, std s and score a = m/s has the
# partial moments T_k = E[e^(k z); z < 0].

cdef double STABLE_STD = 5  # up to which the ELU's series can be found from its first term on

cdef struct Parts:
    double std[PAIR_BLOCK]
    double score[PAIR_BLOCK]
    double pdf[PAIR_BLOCK]
    double above[PAIR_BLOCK]   # P(z > 0)
    double excess[PAIR_BLOCK]  # E[z; z > 0]
    double partial[3][PAIR_BLOCK]


cdef inline real growth(real x) noexcept nogil:
    """exp(x), which overflows to infinity."""
    cdef real half = decay(smaller(<real>0.5 * x, <real>(45 if real is float else 360)))
    return half * half


cdef inline double growth_less_one(double x) noexcept nogil:
    cdef double near = x * cubic[double](x, 1, 0.5, 1 / 6.0, 1 / 24.0)
    return near if fabs(x) < 1e-3 else growth(x) - 1


cdef void exponential_values(
    Function f, Py_ssize_t n, real* z, real* out, real* gain
) noexcept nogil:
    cdef real scale = f.scale, alpha = f.slope, x, below
    cdef Py_ssize_t i
    if f.family == EXPONENTIAL:
        for i in range(n):
            out[i] = gain[i] = growth(z[i])
        return
    for i in range(n):
        x = z[i]
        below = alpha * decay(smaller(x, <real>0))
        out[i], gain[i] = scale * x if x > 0 else below - alpha, scale if x > 0 else below


cdef void split_at_zero(Py_ssize_t n, const double* m, const double* v, Parts* x) noexcept nogil:
    """With b = a + k s, T_k is φ(a) times Mills' ratio of b, or else what the whole exceeds that of
    −b by. Neither overflows."""
    cdef double b, tail, ratio
    cdef Py_ssize_t j
    cdef int k
    for j in range(n):
        x.std[j] = sqrt(v[j])
        x.score[j] = bounded_score(m[j] / positive(x.std[j])) if m[j] != 0 or v[j] > 0 else -39
    for j in range(n):
        x.pdf[j] = density(x.score[j])
    for k in range(3):
        for j in range(n):
            b = x.score[j] + k * x.std[j]
            ratio = 1 / (b * b)
            ratio = cubic[double](ratio, 1, -1, 3, -15) / b if b > 39 else mills(fabs(b))
            x.partial[k][j] = x.pdf[j] * ratio
        for j in range(n):
            tail, b = x.partial[k][j], x.score[j] + k * x.std[j]
            ratio = 1 if k == 0 else decay(smaller[double](k * (m[j] + 0.5 * k * v[j]), 0))
            x.partial[k][j] = tail if b > 0 else ratio - tail
    for j in range(n):
        x.above[j] = distribution(x.score[j], x.pdf[j])
        x.excess[j] = m[j] * x.above[j] + x.std[j] * x.pdf[j]


cdef void exponential_moments(
    Function f, const double* m, const double* v, double* mean, double* var, double* gain
) noexcept nogil:
    """Of PAIR_BLOCK units. An ELU's variance cancels when it is small. It lies between v E[f′]² and
    v E[f′²], which then meet unless the unit is at the kink, where it is a leaky rectifier's."""
    cdef Parts x
    cdef double scale = f.scale, alpha = f.slope, rise, second, slope, jump, ramp
    cdef int j
    if f.family == EXPONENTIAL:
        for j in range(PAIR_BLOCK):
            mean[j] = gain[j] = growth(m[j] + 0.5 * v[j])
        for j in range(PAIR_BLOCK):
            var[j] = mean[j] * (mean[j] * growth_less_one(v[j]))
        return
    split_at_zero(PAIR_BLOCK, m, v, &x)
    for j in range(PAIR_BLOCK):
        # The moments of f + α, which vanishes far below zero.
        rise = scale * x.excess[j] + alpha * (x.above[j] + x.partial[1][j])
        second = (
            scale * scale * (m[j] * x.excess[j] + v[j] * x.above[j])
            + alpha * (2 * scale * x.excess[j] + alpha * (x.above[j] + x.partial[2][j]))
        ) - rise * rise
        slope = alpha * x.partial[1][j] / positive(x.partial[0][j]) if v[j] < 1e-10 else 0
        jump, ramp = scale - slope, x.score[j] * x.above[j] + x.pdf[j]
        ramp = x.above[j] + ramp * (x.score[j] - ramp)
        ramp = v[j] * (slope * (slope + 2 * jump * x.above[j]) + jump * jump * ramp)
        mean[j] = scale * x.excess[j] + alpha * (x.partial[1][j] - x.partial[0][j])
        gain[j] = scale * x.above[j] + alpha * x.partial[1][j]
        var[j] = smaller(
            larger(ramp if v[j] < 1e-10 else second, v[j] * gain[j] * gain[j]),
            v[j] * (scale * scale * x.above[j] + alpha * alpha * x.partial[2][j]),
        )


cdef void mend_wide_unit(double std, const double* kink, double* e) noexcept nogil:
    """For a wide unit, the recurrence magnifies errors up to k = s², by sᵏ/√k!. So it runs outwards
    from there, and that solution, to which the true one is all but orthogonal, is projected out."""
    cdef double free[LONG_TERMS]
    cdef double overlap = 0, length = 0
    cdef int k, peak = <int>min(std * std, LONG_TERMS - 1.0)
    e[peak * PAIR_BLOCK], free[peak] = 0, 1
    for k in range(peak, 0, -1):
        e[(k - 1) * PAIR_BLOCK] = (sqrt(k) * e[k * PAIR_BLOCK] + kink[(k - 1) * PAIR_BLOCK]) / std
        free[k - 1] = free[k] * sqrt(k) / std
    for k in range(peak + 1, LONG_TERMS):
        e[k * PAIR_BLOCK] = (std * e[(k - 1) * PAIR_BLOCK] - kink[(k - 1) * PAIR_BLOCK]) / sqrt(k)
        free[k] = free[k - 1] * std / sqrt(k)
    for k in range(LONG_TERMS):
        overlap += free[k] * e[k * PAIR_BLOCK]
        length += free[k] * free[k]
    for k in range(LONG_TERMS):
        e[k * PAIR_BLOCK] -= overlap / length * free[k]


cdef int elu_series(Function f, const double* m, const double* v, double* series) noexcept nogil:
    """d_{k+1} = s (λ q_{k−1}/√k + α e_k)/√(k + 1), where q_k = φ(a) h_k(−a), and by parts
    e_k = E[eᶻ h_k; z < 0] = (s e_{k−1} − q_{k−1})/√k."""
    cdef double kink[LONG_TERMS][PAIR_BLOCK]
    cdef Parts x
    cdef int j, k
    split_at_zero(PAIR_BLOCK, m, v, &x)
    for j in range(PAIR_BLOCK):
        series[j], kink[0][j], kink[1][j] = x.partial[1][j], x.pdf[j], -x.score[j] * x.pdf[j]
    for k in range(2, LONG_TERMS):
        for j in range(PAIR_BLOCK):
            kink[k][j] = (
                -x.score[j] * inverse_root[k] * kink[k - 1][j] - hermite_ratio[k] * kink[k - 2][j]
            )
    for k in range(1, LONG_TERMS):
        for j in range(PAIR_BLOCK):
            series[k * PAIR_BLOCK + j] = inverse_root[k] * (
                x.std[j] * series[(k - 1) * PAIR_BLOCK + j] - kink[k - 1][j]
            )
    for j in range(PAIR_BLOCK):
        if x.std[j] > STABLE_STD:
            mend_wide_unit(x.std[j], &kink[0][j], series + j)
        series[j] = x.std[j] * (f.scale * x.above[j] + f.slope * x.partial[1][j])
    for k in range(1, LONG_TERMS):
        for j in range(PAIR_BLOCK):
            series[k * PAIR_BLOCK + j] = x.std[j] * inverse_root[k + 1] * (
                f.scale * inverse_root[k] * kink[k - 1][j] + f.slope * series[k * PAIR_BLOCK + j]
            )
    return LONG_TERMS


cdef void exponential_derivatives(
    Function f, Py_ssize_t n, const double* m, const double* v, double* out, Py_ssize_t step
) noexcept nogil:
    """Each `MomentDerivative` of at most PAIR_BLOCK units. By parts, E[h(z) t/std] = E[h′(z)]."""
    cdef Parts x
    cdef double scale = f.scale, alpha = f.slope, mean, gain, curve, first, second, ramp, steps
    cdef double inverse, kink, jump = scale * scale - alpha * alpha
    cdef Py_ssize_t j
    split_at_zero(n, m, v, &x)
    for j in range(n):
        if f.family == EXPONENTIAL:
            mean = gain = curve = growth(m[j] + 0.5 * v[j])
            second, first, ramp, steps, kink, inverse = growth(2 * (m[j] + v[j])), 0, 0, 0, 0, 0
        else:
            inverse = 1 / x.std[j] if x.std[j] > 1e-150 else 0
            kink = x.pdf[j] * inverse
            mean = scale * x.excess[j] + alpha * (x.partial[1][j] - x.partial[0][j])
            gain = scale * x.above[j] + alpha * x.partial[1][j]
            curve = (scale - alpha) * kink + alpha * x.partial[1][j]
            first, second = alpha * alpha * x.partial[1][j], alpha * alpha * x.partial[2][j]
            ramp, steps = scale * scale * x.excess[j], scale * scale * x.above[j]
        out[GAIN * step + j], out[GAIN_BY_COV * step + j] = gain, curve
        out[COV_BY_SLOPE * step + j] = ramp + second - first - mean * gain
        out[COV_BY_COV * step + j] = steps + 2 * second - first - mean * curve
        out[VAR_BY_VAR * step + j] = steps + second
        out[VAR_BY_SLOPES * step + j] = steps + second - gain * gain
        out[VAR_BY_BOTH * step + j] = jump * kink + 2 * second - gain * curve
        out[VAR_BY_COVS * step + j] = (
            4 * second - kink * (jump * x.score[j] * inverse + 2 * alpha * alpha) - curve * curve
        )
