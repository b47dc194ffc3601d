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


cdef inline float radius_at(float u) noexcept nogil:
    """√(−2 log p) for p = u/2³¹."""
    cdef float mantissa
    cdef uint32_t bits
    memcpy(&bits, &u, 4)
    cdef float halvings = <float>(158 - <int32_t>(bits >> 23))
    bits = (bits & 0x7FFFFFU) | 0x3F800000U
    memcpy(&mantissa, &bits, 4)
    return root(larger[float](
        <float>1.3862943611 * halvings - <float>2 * log_one_plus(mantissa - <float>1), 0
    ))


cdef inline void box_muller(uint32_t radial, uint32_t angular, float* x, float* y) noexcept nogil:
    """Two independent standard normals, which reach 6.6."""
    cdef float radius = radius_at(<float><int32_t>(radial >> 1) + <float>0.5)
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


cdef void add_noise(
    Py_ssize_t n, const double* mean, const double* var, const double* noise, double* out
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = mean[i] + sqrt(larger[double](var[i], 0)) * noise[i]


cdef inline uint32_t reversed_bits(uint32_t x) noexcept nogil:
    x = (x >> 1 & 0x55555555U) | (x & 0x55555555U) << 1
    x = (x >> 2 & 0x33333333U) | (x & 0x33333333U) << 2
    x = (x >> 4 & 0x0F0F0F0FU) | (x & 0x0F0F0F0FU) << 4
    x = (x >> 8 & 0x00FF00FFU) | (x & 0x00FF00FFU) << 8
    return x >> 16 | x << 16


cdef inline float normal_score(int32_t tail) noexcept nogil:
    """The standard normal score that has the sign of `tail`, and beyond it the probability
    p = |tail + ½|/2³². The polynomial in (−2 log p)^¼ is a Chebyshev interpolant."""
    cdef float y = root(radius_at(fabsf(<float>tail + <float>0.5) * <float>0.5)) - <float>1.8
    cdef float y4 = (y * y) * (y * y)
    cdef float z = cubic[float](y, -0.00071651746, 0.00045947832, -0.00038538252, 0.0001577936)
    z = z * y4 + cubic[float](y, -0.040875735, 0.014713667, -0.0050032198, 0.001766669)
    z = z * y4 + cubic[float](y, 2.55866023, 4.0552681, 0.76790512, 0.1029488)
    return -z if tail < 0 else z


cdef void scrambled_normals(
    Py_ssize_t n, const uint32_t* digits, const uint32_t* seeds, Py_ssize_t rows, Matrix out
) noexcept nogil:
    """One point of n coordinates, scrambled for each row by that row's n `seeds`, as standard
    normal scores. A coordinate's binary `digits` start at the lowest bit.

    Sums and products carry only upwards, so whether a digit flips depends on the earlier ones
    alone. That is Owen's nested scrambling, in the form of Laine and Karras.
    """
    cdef Py_ssize_t row, i
    cdef uint32_t x, seed
    cdef double* scores
    for row in range(rows):
        scores = <double*>address(out, row, 0)
        for i in range(n):
            seed = seeds[row * n + i]
            x = (digits[i] ^ digits[i] * 0x85EBCA6AU) * (seed >> 15 | 1) + seed
            x = (x ^ x * 0xC2B2AE36U) + (seed >> 11)
            scores[i] = normal_score(<int32_t>reversed_bits(x ^ x * 0x9E3779BAU))
