# The mean, variance and gain of single activated units, under each rule.

cdef enum:
    GELU_BLOCK = 128


cdef inline void rectify(
    Rule rule, real slope, real m, real v, real* mean, real* var, real* gain
) noexcept nogil:
    """The exact moments, from the lighter side of the kink so that nothing cancels:
    max(z, 0) = z + max(−z, 0)."""
    cdef real one = 1
    cdef real std = root(v)
    cdef real a = bounded_score(m / positive(std))
    cdef real b = magnitude(a)
    cdef real pdf = density(b)
    cdef real ratio = mills(b)
    cdef real tail = pdf * ratio
    cdef real excess = pdf - b * tail
    cdef real spread = larger(tail - excess * (b + excess), <real>0)
    cdef real cdf = one - tail if a > 0 else tail
    cdef real bend = one - slope
    cdef real hazard
    spread = spread + (one - <real>2 * tail) if a > 0 else spread
    mean[0] = slope * m + bend * (larger(m, <real>0) + std * excess)
    var[0] = v * (slope * (slope + <real>2 * bend * cdf) + bend * bend * spread)
    if rule == LAMBDA:
        # λ² = ω κ = ω − φ (a + β). Below zero, β = φ/ω is the inverse of Mills' ratio.
        hazard = (pdf if a > 0 else one) / (cdf if a > 0 else ratio)
        gain[0] = root(larger(cdf - pdf * (a + hazard), <real>0))
    else:
        gain[0] = slope + bend * cdf


cdef inline void gelu(real m, real* mean, real* gain) noexcept nogil:
    cdef real a = bounded_score(m)
    cdef real pdf = density(a)
    cdef real cdf = distribution(a, pdf)
    mean[0] = m * cdf
    gain[0] = cdf + a * pdf


cdef void exact_gelu(
    Py_ssize_t n, real* mean, real* var, real* mean_out, real* var_out, real* gain
) noexcept nogil:
    """At most GELU_BLOCK units. The variance is a unit's covariance with itself, at
    r = v/(v + 1), where small variances need only a few terms."""
    cdef real t[GELU_BLOCK]
    cdef real inverse[GELU_BLOCK]
    cdef real a[GELU_BLOCK]
    cdef real pdf[GELU_BLOCK]
    cdef real cdf[GELU_BLOCK]
    cdef real r[GELU_BLOCK]
    cdef real in_reach[GELU_BLOCK]
    cdef real power[GELU_BLOCK]
    cdef real older[GELU_BLOCK]
    cdef real newer[GELU_BLOCK]
    cdef real total[GELU_BLOCK]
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


cdef void activate(
    Function f, Rule rule, Py_ssize_t n, real* mean, real* var, real* mean_out, real* var_out,
    real* gain,
) noexcept nogil:
    """Without `var`, the plain function and its derivative."""
    cdef Py_ssize_t i = 0
    cdef real slope = f.slope
    if rule == LINEAR or var == NULL:
        if f.family == GELU:
            for i in range(n):
                gelu(mean[i], &mean_out[i], &gain[i])
        else:
            for i in range(n):
                gain[i] = <real>1 if mean[i] > 0 else slope
                mean_out[i] = gain[i] * mean[i]
        if var != NULL:
            scale(n, gain, 2, var, var_out, False)
    elif f.family == GELU:
        while i < n:
            exact_gelu(min(GELU_BLOCK, n - i), mean + i, var + i, mean_out + i, var_out + i,
                       gain + i)
            i += GELU_BLOCK
    elif rule == LAMBDA:
        for i in range(n):
            rectify(LAMBDA, <real>0, mean[i], var[i], &mean_out[i], &var_out[i], &gain[i])
    else:
        for i in range(n):
            rectify(EXACT, slope, mean[i], var[i], &mean_out[i], &var_out[i], &gain[i])
