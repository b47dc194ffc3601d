# The mean, variance and gain of single activated units, under each rule.

cdef enum:
    UNIT_BLOCK = 256


cdef inline real mixture_lambda(real a, real omega, real phi, real ratio) noexcept nogil:
    """Equation 6: λ = √(ω κ), for a unit whose mean is a stds above zero.

    With α = −a, κ = 1 + α β − β² and β = φ/ω, so λ² = ω − φ (a + β). Below zero, where ω
    vanishes, β is the inverse of Mills' ratio, and so needs no floor δ on ω.
    """
    cdef real beta = (phi if a > 0 else <real>1) / (omega if a > 0 else ratio)
    return root(larger(omega - phi * (a + beta), <real>0))


cdef void rectifier_moments(
    Rule rule, real slope, Py_ssize_t n, real* mean, real* var, real* mean_out, real* var_out,
    real* gain,
) noexcept nogil:
    """Equation 6's mean and variance, which are exact, of at most UNIT_BLOCK units. They come from
    the lighter side of the kink so that nothing cancels: max(z, 0) = z + max(−z, 0). Short loops
    let the processor overlap their steps."""
    cdef real std[UNIT_BLOCK]
    cdef real score[UNIT_BLOCK]
    cdef real pdf[UNIT_BLOCK]
    cdef real ratio[UNIT_BLOCK]
    cdef real one = 1, jump = one - slope
    cdef real a, b, m, v, tail, excess, spread, cdf
    cdef Py_ssize_t i
    for i in range(n):
        std[i] = root(var[i])
        score[i] = bounded_score(mean[i] / positive(std[i]))
    for i in range(n):
        pdf[i] = density(score[i])
    for i in range(n):
        ratio[i] = mills(magnitude(score[i]))
    for i in range(n):
        m, v, a = mean[i], var[i], score[i]
        b = magnitude(a)
        tail = pdf[i] * ratio[i]
        excess = pdf[i] - b * tail
        cdf = one - tail if a > 0 else tail
        spread = larger(tail - excess * (b + excess), <real>0) + (cdf - tail)
        mean_out[i] = slope * m + jump * (larger(m, <real>0) + std[i] * excess)
        var_out[i] = v * (slope * (slope + <real>2 * jump * cdf) + jump * jump * spread)
        gain[i] = slope + jump * cdf
    if rule == LAMBDA:
        for i in range(n):
            gain[i] = mixture_lambda(score[i], gain[i], pdf[i], ratio[i])


cdef void gelu(Py_ssize_t n, real* z, real* value, real* gain) noexcept nogil:
    cdef real a, pdf, cdf
    cdef Py_ssize_t i
    for i in range(n):
        value[i] = density(bounded_score(z[i]))
    for i in range(n):
        a, pdf = bounded_score(z[i]), value[i]
        cdf = distribution(a, pdf)
        value[i] = z[i] * cdf
        gain[i] = cdf + a * pdf


cdef void exact_gelu(
    Py_ssize_t n, real* mean, real* var, real* mean_out, real* var_out, real* gain
) noexcept nogil:
    """At most UNIT_BLOCK units. The variance is a unit's covariance with itself, at
    r = v/(v + 1), where small variances need only a few terms."""
    cdef real t[UNIT_BLOCK]
    cdef real inverse[UNIT_BLOCK]
    cdef real a[UNIT_BLOCK]
    cdef real pdf[UNIT_BLOCK]
    cdef real cdf[UNIT_BLOCK]
    cdef real r[UNIT_BLOCK]
    cdef real in_reach[UNIT_BLOCK]
    cdef real power[UNIT_BLOCK]
    cdef real older[UNIT_BLOCK]
    cdef real newer[UNIT_BLOCK]
    cdef real total[UNIT_BLOCK]
    cdef real d, limit = SERIES_LIMIT
    cdef Py_ssize_t i
    cdef int k, n_far = 0
    for i in range(n):
        t[i] = root(var[i] + <real>1)
        inverse[i] = <real>1 / t[i]
        a[i] = bounded_score(mean[i] * inverse[i])
        pdf[i] = density(a[i])
        cdf[i] = distribution(a[i], pdf[i])
        r[i] = var[i] * inverse[i] * inverse[i]
        n_far += r[i] > limit
        in_reach[i] = <real>0 if r[i] > limit else <real>1
        power[i] = r[i] * in_reach[i]
        older[i] = pdf[i]
        newer[i] = a[i] * pdf[i]
        total[i] = 0
    for k in range(2, series_terms(largest_product(n, &r[0], &in_reach[0])) + 1):
        for i in range(n):
            d = next_coefficient(k, a[i], t[i], inverse[i], &older[i], &newer[i])
            power[i] *= r[i]
            total[i] += power[i] * d * d
    if n_far:
        add_far_variances(n, &r[0], &a[0], &inverse[0], &total[0])
    for i in range(n):
        mean_out[i] = mean[i] * cdf[i] + var[i] * inverse[i] * pdf[i]
    for i in range(n):
        gain[i] = cdf[i] + a[i] * pdf[i] * inverse[i] * inverse[i]
    for i in range(n):
        var_out[i] = total[i] + var[i] * gain[i] * gain[i]


cdef void add_far_variances(
    Py_ssize_t n, real* r, real* a, real* inverse, real* total
) noexcept nogil:
    cdef Queue queue
    cdef Py_ssize_t units[QUEUE]
    cdef Py_ssize_t i
    cdef int j, side
    cdef Function f
    f.family = GELU
    f.slope = 0
    queue.n = 0
    for i in range(n):
        units[queue.n] = i
        queue.n += r[i] > <real>SERIES_LIMIT
        if queue.n == QUEUE or i == n - 1:
            for j in range(queue.n):
                queue.r[j] = smaller[double](r[units[j]], 1)
                for side in range(2):
                    queue.score[side][j] = a[units[j]]
                    queue.inverse_scale[side][j] = inverse[units[j]]
            for j in range(queue.n):
                queue.pdf[0][j] = queue.pdf[1][j] = density(queue.score[0][j])
                queue.cdf[0][j] = queue.cdf[1][j] = distribution(queue.score[0][j], queue.pdf[0][j])
            run_queue(f, &queue)
            for j in range(queue.n):
                total[units[j]] = larger[double](queue.cov[j], 0) / queue.inverse_scale[0][j] ** 2
            queue.n = 0


cdef void linearised_moments(
    Function f, Py_ssize_t n, real* mean, real* var, real* mean_out, real* var_out, real* gain
) noexcept nogil:
    """Equation 3: f(μ), and f′(μ)² σ² if there is a variance."""
    cdef real slope = f.slope
    cdef Py_ssize_t i
    if f.family == FORMULA:
        formula_values(f, n, mean, mean_out, gain)
    elif f.family >= SINE:
        smooth_values(f, n, mean, mean_out, gain)
    elif f.family == GELU:
        gelu(n, mean, mean_out, gain)
    else:
        for i in range(n):
            gain[i] = <real>1 if mean[i] > 0 else slope
            mean_out[i] = gain[i] * mean[i]
    if var != NULL:
        scale(n, gain, 2, var, var_out, False)


cdef void activate(
    Function f, Rule rule, Py_ssize_t n, real* mean, real* var, real* mean_out, real* var_out,
    real* gain,
) noexcept nogil:
    """Equation 2. Without `var`, the plain function and its derivative."""
    cdef Py_ssize_t i = 0, count
    cdef real slope = f.slope
    cdef Py_ssize_t block = (
        FORMULA_BLOCK if f.family == FORMULA else PAIR_BLOCK if f.family >= SINE else UNIT_BLOCK
    )
    if rule == LINEAR or var == NULL or (f.family >= SINE and largest_product(n, var, var) == 0):
        linearised_moments(f, n, mean, var, mean_out, var_out, gain)
        return
    while i < n:
        count = min(block, n - i)
        if f.family == FORMULA:
            formula_moments(f, count, mean + i, var + i, mean_out + i, var_out + i, gain + i)
        elif f.family >= SINE:
            smooth_moments(f, count, mean + i, var + i, mean_out + i, var_out + i, gain + i)
        elif f.family == GELU:
            exact_gelu(count, mean + i, var + i, mean_out + i, var_out + i, gain + i)
        else:
            rectifier_moments(
                rule, slope, count, mean + i, var + i, mean_out + i, var_out + i, gain + i
            )
        i += count


cdef inline void leak_unit(const Leaky* u, Py_ssize_t i, real w, real w_var) noexcept nogil:
    cdef real m = (<real*>u.mean)[i], v = (<real*>u.var)[i] if u.var != NULL else <real>0
    cdef real rectified = (<real*>u.mean_out)[i], above = (<real*>u.gain)[i]
    cdef real jump = <real>1 - w, negative = m - rectified, spread
    (<real*>u.mean_out)[i], (<real*>u.gain)[i] = rectified + w * negative, w + jump * above
    (<real*>u.negative)[i] = negative
    if u.var_out != NULL:
        spread = (<real*>u.var_out)[i] if u.var != NULL else <real>0
        (<real*>u.var_out)[i] = (
            v * w * (w + <real>2 * jump * above) + jump * jump * spread
            + w_var * (negative * negative + larger(v - <real>2 * v * above + spread, <real>0))
        )


cdef void leak(
    Py_ssize_t pixels, Py_ssize_t channels, const Leaky* units, real* slope, real* slope_var
) noexcept nogil:
    """From a ReLU's moments to those of max(z, 0) + w min(z, 0), for a Gaussian slope w."""
    cdef Leaky u = units[0]
    cdef real w = slope[0], w_var = slope_var[0]
    cdef Py_ssize_t i, c
    if channels == 1:
        for i in range(pixels):
            leak_unit(&u, i, w, w_var)
        return
    for i in range(pixels):
        for c in range(channels):
            leak_unit(&u, i * channels + c, slope[c], slope_var[c])
