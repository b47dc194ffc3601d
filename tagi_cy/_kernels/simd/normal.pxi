# The standard normal density and tail, free of branches and library calls so that they vectorise.

from libc.stdint cimport uint32_t, uint64_t

cdef extern from "<math.h>" nogil:
    float sqrtf(float x)
    float fabsf(float x)


cdef inline real root(real x) noexcept nogil:
    return sqrtf(x) if real is float else sqrt(x)


cdef inline real magnitude(real x) noexcept nogil:
    return fabsf(x) if real is float else fabs(x)


cdef inline real positive(real x) noexcept nogil:
    """x, or the smallest number that is safe to divide by."""
    return larger(x, <real>(2e-38 if real is float else 3e-308))


cdef inline real bounded_score(real a) noexcept nogil:
    """Beyond this many stds the tail underflows, so every formula has reached its limit."""
    return clip(a, <real>(14 if real is float else 39))


cdef inline real cubic(real x, real c0, real c1, real c2, real c3) noexcept nogil:
    return (c0 + c1 * x) + (x * x) * (c2 + c3 * x)


cdef inline real decay(real x) noexcept nogil:
    """exp(x) for x ≤ 80, as 2ⁿ exp(f) with |f| ≤ ln(2)/2 and Taylor's series for exp(f)."""
    cdef real lowest = -87 if real is float else -708
    # Adding 1.5 · 2^(mantissa bits) rounds to an integer and leaves it in the low bits.
    cdef real shift = 12582912.0 if real is float else 6755399441055744.0
    cdef real shifted = x * <real>1.4426950408889634 + shift
    cdef real n = shifted - shift
    cdef real f, f4, high, power
    cdef uint32_t bits32
    cdef uint64_t bits64
    # ln(2) is split in two so that n times its first part is exact.
    if real is float:
        f = (x - n * <real>0.693359375) + n * <real>2.12194440e-4
        memcpy(&bits32, &shifted, 4)
        bits32 = (bits32 + 127) << 23
        memcpy(&power, &bits32, 4)
    else:
        f = (x - n * 6.93147180369123816490e-1) - n * 1.90821492927058770002e-10
        memcpy(&bits64, &shifted, 8)
        bits64 = (bits64 + 1023) << 52
        memcpy(&power, &bits64, 8)
    f4 = (f * f) * (f * f)
    high = cubic[real](f, 1 / 24.0, 1 / 120.0, 1 / 720.0, 1 / 5040.0)
    if real is double:
        high += f4 * (
            cubic[real](f, 1 / 40320.0, 1 / 362880.0, 1 / 3628800.0, 1 / 39916800.0)
            + f4 * (1 / 479001600.0)
        )
    power *= cubic[real](f, 1, 1, 0.5, 1 / 6.0) + f4 * high
    return <real>0 if x < lowest else power


cdef inline real log_one_plus(real x) noexcept nogil:
    """log(1 + x) for x from 0 to 1, as the series of 2 artanh(u) with u = x/(2 + x) ≤ 1/3."""
    cdef real u = x / (<real>2 + x)
    cdef real y = u * u
    cdef real y4 = (y * y) * (y * y)
    cdef real high = cubic[real](y, 1 / 9.0, 1 / 11.0, 1 / 13.0, 1 / 15.0)
    if real is double:
        high += y4 * (cubic[real](y, 1 / 17.0, 1 / 19.0, 1 / 21.0, 1 / 23.0)
                      + y4 * cubic[real](y, 1 / 25.0, 1 / 27.0, 1 / 29.0, 1 / 31.0))
    return <real>2 * u * (cubic[real](y, 1, 1 / 3.0, 1 / 5.0, 1 / 7.0) + y4 * high)


cdef inline real density(real a) noexcept nogil:
    return <real>0.3989422804014327 * decay(<real>-0.5 * a * a)


cdef inline real mills(real x) noexcept nogil:
    """Mills' ratio Φ(−x)/φ(x) = √(π/2) erfcx(x/√2), from 0 to the bound on scores.

    The polynomials are Chebyshev interpolants of (x + c) times the ratio, in
    y = (x − c)/(x + c). Their errors are 3e-8 in float32 and 2e-15 in float64.
    """
    cdef real centre = 4 if real is float else 5
    cdef real inverse = <real>1 / (x + centre)
    cdef real y = (x - centre) * inverse
    cdef real y4 = (y * y) * (y * y)
    cdef real p
    if real is float:
        p = <real>0.000504488344 - <real>0.000301257618 * y
        p = p * y4 + cubic[real](y, 0.151417114, -0.0188730327, -0.00883883176, 0.00394121645)
        p = p * y4 + cubic[real](y, 1.89321908, -1.52377085, 0.970407758, -0.467543036)
    else:
        p = cubic[real](y, 1.0493955549438042e-06, 1.5291688804177218e-07,
                        -1.2203880631084488e-07, -3.301692394481675e-08)
        p = p * y4 + cubic[real](y, 4.1816442347350495e-05, 1.002152793983964e-05,
                                 -6.930840401838255e-06, -9.067059883259601e-07)
        p = p * y4 + cubic[real](y, -0.0019999610579765677, 0.0013658633925841058,
                                 -0.0001488359343324002, -0.00012475379881484683)
        p = p * y4 + cubic[real](y, 0.4136447157419378, -0.17325473404405034,
                                 0.05212550227706313, -0.007503283399998944)
        p = p * y4 + cubic[real](y, 1.9280810471531586, -1.667866595188945,
                                 1.241547061573632, -0.785911075548015)
    return p * inverse


cdef inline real distribution(real a, real pdf) noexcept nogil:
    """Φ(a) of a bounded score, given φ(a)."""
    cdef real tail = pdf * mills(magnitude(a))
    return <real>1 - tail if a > 0 else tail
