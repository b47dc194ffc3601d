# Mehler's series for the covariance of two activated units.
#
# ReLU (g = 0) and GELU (g = 1) share it. A unit of mean m and variance v has the scale
# t = √(v + g) and the score a = m/t. Two units of covariance c have r = c/(t₁ t₂), and
#
#     cov = Σ_{k≥1} rᵏ d_k(1) d_k(2),        d₁ = t · gain,
#     d_k = φ(a) (t h_{k−2}(a)/√(k (k − 1)) − g h_k(a)/t),
#
# where h_k = He_k/√k! are the normalised Hermite polynomials. (A sign (−1)ᵏ cancels in pairs.)
# The series serves up to |r| = SERIES_LIMIT, where MAX_TERMS terms leave 1e-13 of σ₁σ₂.

cdef double SERIES_LIMIT = 0.7

cdef enum:
    REACH_BINS = 128

cdef double inverse_root[LONG_TERMS + 1]
cdef double hermite_ratio[LONG_TERMS + 1]
cdef double second_ratio[LONG_TERMS + 1]
cdef int terms_by_reach[2][REACH_BINS + 1]


cdef void tabulate_series() noexcept:
    cdef int k
    cdef double reach
    for k in range(1, LONG_TERMS + 1):
        inverse_root[k] = 1 / sqrt(k)
        hermite_ratio[k] = sqrt((k - 1.0) / k)
        second_ratio[k] = 1 / sqrt(k * (k - 1.0)) if k > 1 else 0
    for k in range(REACH_BINS + 1):
        reach = min(((k + 1.0) / REACH_BINS) ** 2, SERIES_LIMIT)
        terms_by_reach[0][k] = min(MAX_TERMS, 1 + <int>(log(1e-6) / log(reach)))
        terms_by_reach[1][k] = min(MAX_TERMS, 1 + <int>(log(1e-13) / log(reach)))


tabulate_series()


cdef inline int series_terms(real reach) noexcept nogil:
    """The number of terms that reaches the precision for every |r| up to `reach`."""
    if not reach < 1:
        return MAX_TERMS
    return terms_by_reach[0 if real is float else 1][<int>(root(reach) * REACH_BINS)]


cdef inline real next_coefficient(
    int k, real a, real plain, real smooth, real* older, real* newer
) noexcept nogil:
    """d_k, with plain = t and smooth = g/t. Moves φ h_{k−2} and φ h_{k−1} on by one."""
    cdef real low = older[0]
    cdef real high = a * <real>inverse_root[k] * newer[0] - <real>hermite_ratio[k] * low
    older[0] = newer[0]
    newer[0] = high
    return plain * <real>second_ratio[k] * low - smooth * high
