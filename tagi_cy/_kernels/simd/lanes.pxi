# Number types. Most loops are scalar formulas that the compiler vectorises. Products and sums
# name their vectors, because a compiler may not reorder a sum to vectorise it.

cdef extern from *:
    """
    #if defined(__AVX512F__)
        #define VECTOR_BYTES 64
    #elif defined(__AVX2__)
        #define VECTOR_BYTES 32
    #else
        #define VECTOR_BYTES 16
    #endif
    /* A tile of 4 rows by TILE_VECTORS, with its operands, must fit in the registers. */
    #if defined(__AVX512F__) || defined(__aarch64__)
        #define TILE_VECTORS 4
    #else
        #define TILE_VECTORS 3
    #endif
    #if defined(__GNUC__)
        typedef float floats __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
        typedef double doubles __attribute__((vector_size(VECTOR_BYTES), aligned(8)));
    #else
        typedef float floats;
        typedef double doubles;
    #endif
    #define set_zero(vector) memset(vector, 0, sizeof(*(vector)))
    """
    ctypedef float floats
    ctypedef double doubles
    enum: TILE_VECTORS
    void set_zero(...) noexcept nogil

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


cdef inline double add_lanes(const vector* x) noexcept nogil:
    """Sum a vector's lanes by halving, which takes one shuffle and one addition a level."""
    cdef float narrow[16]
    cdef double wide[8]
    cdef int i, level
    cdef int lanes = sizeof(vector) // (4 if vector is floats else 8)
    memcpy(<void*>narrow if vector is floats else <void*>wide, x, sizeof(vector))
    for level in range(1, 5):
        for i in range(lanes >> level):
            if vector is floats:
                narrow[i] += narrow[i + (lanes >> level)]
            else:
                wide[i] += wide[i + (lanes >> level)]
    return narrow[0] if vector is floats else wide[0]
