# The covariance of two activated units whose |r| is beyond the series' limit, up to 1.
#
# With unit scales, ψ(a) = a Φ(a) + φ(a), and φ₂ the bivariate density, ReLU's covariance is
# r Φ₁Φ₂ + N(r), where N″ = φ₂. N keeps its value when r and a₂ both change sign, so take r > 0
# and integrate down from the known value at 1, with a = min(a₁, a₂) and b = max(a₁, a₂):
#
#     r Φ₁Φ₂ + N(r) = (r + a b) Φ(a) + b φ(a) − ψ₁ψ₂ + ∫_r^1 (s − r) φ₂(s) ds.
#
# Put u = x² = (1 − s)/(1 + s), u₀ its value at r, β = (a₁ + a₂)²/8 and γ = (a₁ − a₂)²/8:
#
#     ∫ = 2/(π (1 + u₀)) e^(−β−γ) ∫_0^√u₀ (u₀ − u) e^(−βu)/(1 + u)² · e^(−γ/u) dx.
#
# The factor e^(−βu)/(1 + u)² is a power series Σ g_k (u/u₀)ᵏ that converges as u₀ᵏ, and the
# integrals i_k of (u/u₀)ᵏ e^(−γ/u), divided by √u₀ e^(−γ/u₀), follow by parts:
#
#     (2k + 1) i_k = 1 − z² i_{k−1},        i₀ = 1 − z Mills(z),        z² = 2γ/u₀.

cdef enum:
    QUEUE = 32
    NEAR_ONE_TERMS = 13

cdef struct Queue:
    # Pairs waiting to be computed together. `cov` is N(r) in units of t₁ t₂.
    int n
    double r[QUEUE]
    double score[2][QUEUE]
    double cdf[2][QUEUE]
    double pdf[2][QUEUE]
    double inverse_scale[2][QUEUE]
    double cov[QUEUE]


cdef inline double remainder_integral(double r, double a1, double a2) noexcept nogil:
    cdef double u0 = larger[double]((1 - r) / (1 + r), 1e-30)
    cdef double x0 = sqrt(u0)
    cdef double beta = 0.125 * (a1 + a2) * (a1 + a2)
    cdef double z = smaller[double](0.5 * fabs(a1 - a2) / x0, 39)
    cdef double exponential = 1, once = 1, twice = 1, total = 0
    cdef double integral = 1 - z * mills(z), following
    cdef int k
    for k in range(1, NEAR_ONE_TERMS + 1):
        following = (1 - z * z * integral) * (1.0 / (2 * k + 1))
        total += twice * (integral - following)
        integral = following
        # The next term of e^(−βu), then of that divided once and twice by 1 + u.
        exponential *= -beta * u0 * (1.0 / k)
        once = exponential - u0 * once
        twice = once - u0 * twice
    return (
        0.3183098861837907 * (1 + r) * u0 * x0 * total
        * decay(-0.25 * (a1 * a1 + a2 * a2) - 0.5 * z * z)
    )


cdef inline double rectifier_remainder(Queue* q, int i) noexcept nogil:
    """N(r): ReLU's covariance less its first term."""
    cdef double r = fabs(q.r[i])
    cdef double a1 = q.score[0][i], cdf1 = q.cdf[0][i], pdf1 = q.pdf[0][i]
    cdef double a2 = q.score[1][i], cdf2 = q.cdf[1][i], pdf2 = q.pdf[1][i]
    a2 = -a2 if q.r[i] < 0 else a2
    cdf2 = 1 - cdf2 if q.r[i] < 0 else cdf2
    return (
        (r + a1 * a2) * (cdf1 if a1 < a2 else cdf2) + (a2 * pdf1 if a1 < a2 else a1 * pdf2)
        - (a1 * cdf1 + pdf1) * (a2 * cdf2 + pdf2) - r * cdf1 * cdf2
        + remainder_integral(r, a1, a2)
    )


cdef inline double smoothing_term(
    double r, double q, double a, double pdf, double other, double other_cdf, double other_pdf
) noexcept nogil:
    """φ(a) (E[ReLU of the other unit, given that this one is zero] − ψ), less its term in r."""
    cdef double score = bounded_score((other - r * a) / q)
    cdef double score_pdf = density(score)
    return pdf * (
        (other - r * a) * distribution(score, score_pdf) + q * score_pdf
        - (other - r * a) * other_cdf - other_pdf
    )


cdef inline double gelu_correction(Queue* p, int i) noexcept nogil:
    """What GELU adds to N(r). Its mean is (1 − ∂²/∂m²) of ReLU's at the variance v + 1, so
    its covariance is (1 − ∂₁²)(1 − ∂₂²) of ReLU's."""
    cdef double r = p.r[i], a1 = p.score[0][i], a2 = p.score[1][i]
    cdef double pdf1 = p.pdf[0][i], pdf2 = p.pdf[1][i]
    cdef double g1 = p.inverse_scale[0][i] * p.inverse_scale[0][i]
    cdef double g2 = p.inverse_scale[1][i] * p.inverse_scale[1][i]
    cdef double q = sqrt(larger[double]((1 - r) * (1 + r), 1e-16))
    return (
        g1 * g2 * pdf1 * (density((a2 - r * a1) / q) / q - pdf2 * (1 + r * a1 * a2))
        - g1 * smoothing_term(r, q, a1, pdf1, a2, p.cdf[1][i], pdf2)
        - g2 * smoothing_term(r, q, a2, pdf2, a1, p.cdf[0][i], pdf1)
    )


cdef void run_queue(Function f, Queue* queue) noexcept nogil:
    """Fill `cov` with the series from its second term on, in units of t₁ t₂."""
    cdef int i
    cdef double jump = (1 - f.slope) * (1 - f.slope)
    for i in range(queue.n):
        queue.cov[i] = jump * rectifier_remainder(queue, i)
    if f.family == GELU:
        for i in range(queue.n):
            queue.cov[i] += gelu_correction(queue, i)
