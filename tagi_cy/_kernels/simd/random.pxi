# Random numbers as a hash of a key and a position, so that they vectorise and need no state.
# Both precisions get the same float32 draws.

from libc.stdint cimport int32_t

cdef enum:
    PAIRS = 16


cdef inline uint32_t scramble(uint32_t h) noexcept nogil:
    """MurmurHash3's finaliser."""
    h = (h ^ (h >> 16)) * 0x85EBCA6BU
    h = (h ^ (h >> 13)) * 0xC2B2AE35U
    return h ^ (h >> 16)


cdef inline uint32_t counter(uint64_t key, uint32_t position) noexcept nogil:
    return scramble(position * 0x9E3779B9U + <uint32_t>key)


cdef inline void box_muller(uint32_t radial, uint32_t angular, float* x, float* y) noexcept nogil:
    """Two independent standard normals, which reach 6.6."""
    cdef float u = <float><int32_t>(radial >> 1) + <float>0.5, mantissa
    cdef uint32_t bits
    memcpy(&bits, &u, 4)
    cdef float halvings = <float>(158 - <int32_t>(bits >> 23))
    bits = (bits & 0x7FFFFFU) | 0x3F800000U
    memcpy(&mantissa, &bits, 4)
    cdef float radius = root(larger[float](
        <float>1.3862943611 * halvings - <float>2 * log_one_plus(mantissa - <float>1), 0
    ))
    # An angle within ±π/2, and a spare bit for the other half of the circle.
    cdef float t = <float><int32_t>angular * <float>7.3145903963e-10
    cdef float s = t * t
    cdef float s4 = (s * s) * (s * s)
    y[0] = radius * t * (cubic[float](s, 1, -1 / 6.0, 1 / 120.0, -1 / 5040.0)
                         + s4 * (<float>(1 / 362880.0) - s * <float>(1 / 39916800.0)))
    x[0] = (-radius if angular & 1 else radius) * (
        cubic[float](s, 1, -0.5, 1 / 24.0, -1 / 720.0)
        + s4 * (<float>(1 / 40320.0) - s * <float>(1 / 3628800.0))
    )


cdef void normals(
    Py_ssize_t first, Py_ssize_t n, uint64_t key, double size, real* out
) noexcept nogil:
    """n numbers of the std `size`, from the key's stream. `first` is a multiple of 2 PAIRS."""
    cdef float drawn[2][8 * PAIRS]
    cdef uint32_t radial_key = <uint32_t>(key >> 32), angular_key = <uint32_t>mix(key), h
    cdef Py_ssize_t done = 0
    cdef int i, half, count
    cdef real std = size
    while done < n:
        count = <int>min(n - done, 16 * PAIRS)
        for i in range(count_blocks(count, 2 * PAIRS) * PAIRS):
            h = counter(key, <uint32_t>((first + done) // 2 + i))
            box_muller(scramble(h ^ radial_key), scramble(h + angular_key), &drawn[0][i],
                       &drawn[1][i])
        for half in range(count // PAIRS):
            for i in range(PAIRS):
                out[done + half * PAIRS + i] = std * drawn[half & 1][(half >> 1) * PAIRS + i]
        half = count // PAIRS
        for i in range(count % PAIRS):
            out[done + half * PAIRS + i] = std * drawn[half & 1][(half >> 1) * PAIRS + i]
        done += count


cdef void masks(
    Py_ssize_t first, Py_ssize_t n, uint64_t key, double rate, real* out
) noexcept nogil:
    """Zeros at that rate, and otherwise what keeps the mean at one."""
    cdef uint32_t limit = <uint32_t>(rate * 4294967296.0), second_key = <uint32_t>(key >> 32)
    cdef uint32_t bits
    cdef real kept = 1 / (1 - rate)
    cdef Py_ssize_t i
    for i in range(n):
        bits = scramble(counter(key, <uint32_t>(first + i)) ^ second_key)
        out[i] = <real>0 if bits < limit else kept
