# Products too small or too thin for BLAS, which spends their time on its call and on packing.
# Tile sizes are constants at each call, so a tile's sums stay in registers.

cdef enum:
    TILE_ROWS = 4
    DEPTH_BLOCK = 128  # rows of b that stay in the first-level cache beside a tile


cdef inline void outer_tile(
    int rows, int vectors, Py_ssize_t k, Matrix a, Matrix b, Matrix c, Matrix start, vector* _
) noexcept nogil:
    """A tile of c as a sum of outer products: scalars of a times row vectors of b."""
    cdef vector total[TILE_ROWS][4]
    cdef vector row[4]
    cdef int i, j
    cdef Py_ssize_t depth
    for i in range(rows):
        for j in range(vectors):
            if start.data == NULL:
                set_zero(&total[i][j])
            else:
                total[i][j] = (<vector*>address(start, i, 0))[j]
    for depth in range(k):
        for j in range(vectors):
            row[j] = (<vector*>address(b, depth, 0))[j]
        for i in range(rows):
            for j in range(vectors):
                add_scaled(&total[i][j], address(a, i, depth), &row[j])
    for i in range(rows):
        for j in range(vectors):
            (<vector*>address(c, i, 0))[j] = total[i][j]


cdef inline Matrix start_at(Matrix start, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return start if start.data == NULL else corner(start, row, column)


cdef inline void outer_strip(
    int vectors, Py_ssize_t m, Py_ssize_t k, Matrix a, Matrix b, Matrix c, Matrix start, vector* _
) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + TILE_ROWS <= m:
        outer_tile(
            TILE_ROWS, vectors, k, corner(a, i, 0), b, corner(c, i, 0), start_at(start, i, 0), _
        )
        i += TILE_ROWS
    while i < m:
        outer_tile(1, vectors, k, corner(a, i, 0), b, corner(c, i, 0), start_at(start, i, 0), _)
        i += 1


cdef inline void pack(Matrix b, Py_ssize_t k, Py_ssize_t n, Matrix out, vector* _) noexcept nogil:
    """Copy k rows and n columns of b so that its rows become contiguous."""
    cdef Py_ssize_t itemsize = 4 if vector is floats else 8
    cdef Py_ssize_t depth, j
    for depth in range(k):
        set_zero(<vector*>address(out, depth, 0) + (n - 1) * itemsize // sizeof(vector))
    for j in range(n):
        for depth in range(k):
            memcpy(address(out, depth, j), b.data + j * b.column_step + depth * itemsize, itemsize)


cdef inline void outer_product(const Product* p, bint packs, vector* _) noexcept nogil:
    cdef vector packed[DEPTH_BLOCK * 4]
    cdef Py_ssize_t itemsize = 4 if vector is floats else 8
    cdef Py_ssize_t lanes = sizeof(vector) // itemsize
    # With a few rows b is read once, and few rows of it at a time are what prefetchers follow.
    cdef Py_ssize_t block = 16 if p.m <= TILE_ROWS and p.n >= 256 else DEPTH_BLOCK
    cdef Py_ssize_t depth = 0, j, k, n
    cdef Matrix a, b, c, start
    while depth < p.k:
        k = min(block, p.k - depth)
        a = corner(p.a, 0, depth)
        j = 0
        while j < p.n:
            n = min(TILE_VECTORS * lanes, p.n - j)
            b = corner(p.b, depth, j)
            c = corner(p.c, 0, j)
            start = c if depth else start_at(p.start, 0, j)
            if packs:
                pack(b, k, n, matrix(<char*>packed, 4 * sizeof(vector), itemsize), _)
                b = matrix(<char*>packed, 4 * sizeof(vector), itemsize)
            if n > 3 * lanes:
                outer_strip(4, p.m, k, a, b, c, start, _)
            elif n > 2 * lanes:
                outer_strip(3, p.m, k, a, b, c, start, _)
            elif n > lanes:
                outer_strip(2, p.m, k, a, b, c, start, _)
            else:
                outer_strip(1, p.m, k, a, b, c, start, _)
            j += n
        depth += k


cdef inline void inner_tile(
    int rows, int columns, const Product* p, Py_ssize_t row, Py_ssize_t column, vector* _
) noexcept nogil:
    """A tile of c as inner products of rows of a with columns of b."""
    cdef vector total[TILE_ROWS][4]
    cdef Py_ssize_t depth, itemsize = 4 if vector is floats else 8
    cdef int i, j
    cdef double value
    cdef char* out
    cdef char* start
    for i in range(rows):
        for j in range(columns):
            set_zero(&total[i][j])
    for depth in range(count_blocks(p.k * itemsize, sizeof(vector))):
        for i in range(rows):
            for j in range(columns):
                total[i][j] = total[i][j] + (
                    (<vector*>address(p.a, row + i, 0))[depth]
                    * (<vector*>address(p.b, 0, column + j))[depth]
                )
    for i in range(rows):
        out = address(p.c, row + i, column)
        start = start_at(p.start, row + i, column).data
        for j in range(columns):
            value = add_lanes(&total[i][j])
            if vector is floats:
                (<float*>out)[j] = <float>value + ((<float*>start)[j] if start else <float>0)
            else:
                (<double*>out)[j] = value + ((<double*>start)[j] if start else 0)


cdef inline void inner_strip(
    int columns, const Product* p, Py_ssize_t column, vector* _
) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + TILE_ROWS <= p.m:
        inner_tile(TILE_ROWS, columns, p, i, column, _)
        i += TILE_ROWS
    while i < p.m:
        inner_tile(1, columns, p, i, column, _)
        i += 1


cdef inline void small_product(const Product* p, vector* _) noexcept nogil:
    cdef Py_ssize_t j = 0, itemsize = 4 if vector is floats else 8
    cdef bint rows_of_b = p.b.column_step == itemsize
    # An inner product ends in a sum over lanes, and packing moves each entry of b once:
    # the first costs less where k is long beside m, or where c is narrower than a vector.
    if rows_of_b or p.a.column_step != itemsize or (p.k < 4 * p.m and p.n > 4):
        outer_product(p, not rows_of_b, _)
        return
    while j + TILE_VECTORS <= p.n:
        inner_strip(TILE_VECTORS, p, j, _)
        j += TILE_VECTORS
    while j < p.n:
        inner_strip(1, p, j, _)
        j += 1


cdef void product_float(const Product* p) noexcept nogil:
    small_product(p, <floats*>NULL)


cdef void product_double(const Product* p) noexcept nogil:
    small_product(p, <doubles*>NULL)
