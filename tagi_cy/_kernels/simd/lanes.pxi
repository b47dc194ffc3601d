# Number types. Most loops are scalar formulas that the compiler vectorises. Products and sums
# name their vectors, because a compiler may not reorder a sum to vectorise it.

cdef extern from *:
    """
    #if defined(__AVX512F__)
        #define VECTOR_BYTES 64
        #define DOUBLE_PAIRS(i, n) i, i + n, i + 1, i + n + 1, i + 2, i + n + 2, i + 3, i + n + 3
    #elif defined(__AVX2__)
        #define VECTOR_BYTES 32
        #define DOUBLE_PAIRS(i, n) i, i + n, i + 1, i + n + 1
    #else
        #define VECTOR_BYTES 16
        #define DOUBLE_PAIRS(i, n) i, i + n
    #endif
    #define FLOAT_PAIRS(i, n) DOUBLE_PAIRS(i, n), DOUBLE_PAIRS(i + n / 4, n)
    /* A tile of 4 rows by TILE_VECTORS, with its operands, must fit in the registers. */
    #if defined(__AVX512F__) || defined(__aarch64__)
        #define TILE_VECTORS 4
    #else
        #define TILE_VECTORS 3
    #endif
    #if defined(__GNUC__)
        typedef float floats __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
        typedef double doubles __attribute__((vector_size(VECTOR_BYTES), aligned(8)));
        typedef int float_lanes __attribute__((vector_size(VECTOR_BYTES)));
        typedef long long double_lanes __attribute__((vector_size(VECTOR_BYTES)));
        #define ZERO_LIKE(x) (__typeof__(x)){0}
    #else
        #define ZERO_LIKE(x) 0
        typedef float floats;
        typedef double doubles;
    #endif
    #if defined(__clang__)
        #define SHUFFLE(a, b, lanes, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
    #elif defined(__GNUC__)
        #define SHUFFLE(a, b, lanes, ...) __builtin_shuffle(a, b, (lanes){__VA_ARGS__})
    #else
        #define SHUFFLE(a, ...) (a)  /* never reached with one lane */
    #endif
    #define zip_floats(a, b, half) \\
        SHUFFLE(a, b, float_lanes, FLOAT_PAIRS(half * VECTOR_BYTES / 8, VECTOR_BYTES / 4))
    #define zip_doubles(a, b, half) \\
        SHUFFLE(a, b, double_lanes, DOUBLE_PAIRS(half * VECTOR_BYTES / 16, VECTOR_BYTES / 8))
    #define set_zero(x) (*(x) = ZERO_LIKE(*(x)))
    """
    ctypedef float floats
    ctypedef double doubles
    enum: TILE_VECTORS
    void set_zero(...) noexcept nogil
    floats zip_floats(floats a, floats b, int half) noexcept nogil
    doubles zip_doubles(doubles a, doubles b, int half) noexcept nogil

ctypedef fused real:
    float
    double

ctypedef fused vector:
    floats
    doubles


cdef inline real larger(real a, real b) noexcept nogil:
    """The larger of the two; a NaN in `a` is passed on."""
    return b if a < b else a


cdef inline real smaller(real a, real b) noexcept nogil:
    return b if b < a else a


cdef inline real clip(real x, real bound) noexcept nogil:
    return smaller(larger(x, -bound), bound)


cdef inline void add_scaled(vector* total, const char* scalar, const vector* x) noexcept nogil:
    if vector is floats:
        total[0] = total[0] + (<float*>scalar)[0] * x[0]
    else:
        total[0] = total[0] + (<double*>scalar)[0] * x[0]


cdef inline int lanes_of(const vector* _) noexcept nogil:
    return sizeof(vector) // (4 if vector is floats else 8)


cdef inline void zip_halves(const vector* a, const vector* b, vector* out) noexcept nogil:
    """Two vectors with the lanes a0, b0, a1, b1 and so on."""
    if vector is floats:
        out[0] = zip_floats(a[0], b[0], 0)
        out[1] = zip_floats(a[0], b[0], 1)
    else:
        out[0] = zip_doubles(a[0], b[0], 0)
        out[1] = zip_doubles(a[0], b[0], 1)


cdef inline void zip_all(const vector* x, vector* out) noexcept nogil:
    cdef int i, half = lanes_of(x) // 2
    for i in range(half):
        zip_halves(&x[i], &x[i + half], &out[2 * i])


cdef inline vector* transpose(vector* x, vector* spare) noexcept nogil:
    """A square of vectors: each zip rotates the bits of (vector, lane) by one. Returns whichever
    array has the result. As a loop, the levels would keep the vectors out of the registers."""
    cdef int lanes = lanes_of(x)
    if lanes >= 2:
        zip_all(x, spare)
    if lanes >= 4:
        zip_all(spare, x)
    if lanes >= 8:
        zip_all(x, spare)
    if lanes >= 16:
        zip_all(spare, x)
    return spare if lanes == 2 or lanes == 8 else x


cdef inline void fold(vector* x, int count, int level) noexcept nogil:
    cdef vector zipped[2]
    cdef int i, half = count >> level
    if lanes_of(x) >> level:
        for i in range(half + (half == 0)):
            zip_halves(&x[i], &x[i + half], &zipped[0])
            x[i] = zipped[0] + zipped[1]


cdef inline void add_lanes(vector* x, int count) noexcept nogil:
    """Sum the lanes of each of `count` vectors, a power of two up to the number of lanes.
    The sum of x[i] ends in lane i · lanes/count of x[0]."""
    fold(x, count, 1)
    fold(x, count, 2)
    fold(x, count, 3)
    fold(x, count, 4)
