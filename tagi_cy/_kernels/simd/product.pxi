# Products too small or too thin for BLAS, which spends their time on its call and on packing.
# Tile sizes are constants at each call, so a tile's sums stay in registers.

cdef enum:
    TILE_ROWS = 4
    DEPTH_BLOCK = 128  # rows of b that stay in the first-level cache beside a tile


cdef inline void outer_tile(
    int rows, int vectors, Py_ssize_t k, Matrix a, Matrix b, Matrix c, Matrix start, vector* _
) noexcept nogil:
    """A tile of c as a sum of outer products: scalars of a times row vectors of b."""
    cdef vector total[2 * TILE_ROWS][4]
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
    # A narrow tile needs more rows to have enough independent sums.
    while vectors == 1 and i + 2 * TILE_ROWS <= m:
        outer_tile(
            2 * TILE_ROWS, 1, k, corner(a, i, 0), b, corner(c, i, 0), start_at(start, i, 0), _
        )
        i += 2 * TILE_ROWS
    while i + TILE_ROWS <= m:
        outer_tile(
            TILE_ROWS, vectors, k, corner(a, i, 0), b, corner(c, i, 0), start_at(start, i, 0), _
        )
        i += TILE_ROWS
    while i < m:
        outer_tile(1, vectors, k, corner(a, i, 0), b, corner(c, i, 0), start_at(start, i, 0), _)
        i += 1


cdef inline void outer_columns(
    Py_ssize_t m, Py_ssize_t n, Py_ssize_t k, Matrix a, Matrix b, Matrix c, Matrix start, vector* _
) noexcept nogil:
    """At most one tile's width of columns."""
    if TILE_VECTORS > 3 and n > 3 * lanes_of(_):
        outer_strip(4, m, k, a, b, c, start, _)
    elif n > 2 * lanes_of(_):
        outer_strip(3, m, k, a, b, c, start, _)
    elif n > lanes_of(_):
        outer_strip(2, m, k, a, b, c, start, _)
    else:
        outer_strip(1, m, k, a, b, c, start, _)


cdef void pack(const Matrix* b, Py_ssize_t k, Py_ssize_t n, vector* out) noexcept nogil:
    """Copy k rows of n contiguous columns of b into rows of four vectors."""
    cdef vector square[16]
    cdef vector spare[16]
    cdef vector* result
    cdef Py_ssize_t down, across
    cdef int i, lanes = lanes_of(out)
    cdef char* columns[16]
    for across in range(count_blocks(n, lanes)):
        for i in range(lanes):
            columns[i] = address(b[0], 0, min(across * lanes + i, n - 1))
        for down in range(count_blocks(k, lanes)):
            for i in range(lanes):
                square[i] = (<vector*>columns[i])[down]
            result = transpose(&square[0], &spare[0])
            for i in range(lanes):
                out[4 * (down * lanes + i) + across] = result[i]


cdef void outer_product(const Product* p, vector* packed) noexcept nogil:
    """`packed` is NULL if the rows of b are contiguous, and scratch otherwise."""
    # With a few rows b is read once, and few rows of it at a time are what prefetchers follow.
    cdef Py_ssize_t block = 16 if p.m <= TILE_ROWS and p.n >= 256 else DEPTH_BLOCK
    cdef Py_ssize_t depth = 0, j, k, n
    cdef Matrix b, c
    while depth < p.k:
        k = min(block, p.k - depth)
        j = 0
        while j < p.n:
            n = min(TILE_VECTORS * lanes_of(packed), p.n - j)
            b = corner(p.b, depth, j)
            c = corner(p.c, 0, j)
            if packed != NULL:
                pack(&b, k, n, packed)
                b = matrix(<char*>packed, 4 * sizeof(vector), 0)
            outer_columns(p.m, n, k, corner(p.a, 0, depth), b, c,
                          c if depth else start_at(p.start, 0, j), packed)
            j += n
        depth += k


cdef void packed_product(const Product* p, vector* _) noexcept nogil:
    cdef vector packed[DEPTH_BLOCK * 4 + 1]
    outer_product(p, <vector*>round_up(<Py_ssize_t>&packed[0], sizeof(vector)))


cdef void unpack(
    vector* rows, Py_ssize_t m, Py_ssize_t n, Matrix c, Matrix start
) noexcept nogil:
    """c = start + the transpose of n rows of four vectors."""
    cdef vector square[16]
    cdef vector spare[16]
    cdef vector* result
    cdef Py_ssize_t down, across, row
    cdef int i, lanes = lanes_of(rows)
    for down in range(count_blocks(m, lanes)):
        for across in range(count_blocks(n, lanes)):
            for i in range(lanes):
                square[i] = rows[4 * min(across * lanes + i, n - 1) + down]
            result = transpose(&square[0], &spare[0])
            for i in range(min(lanes, m - down * lanes)):
                row = down * lanes + i
                if start.data != NULL:
                    result[i] = result[i] + (<vector*>address(start, row, 0))[across]
                (<vector*>address(c, row, 0))[across] = result[i]


cdef void swapped_product(const Product* p, vector* _) noexcept nogil:
    """cᵀ = bᵀ aᵀ, for at most one tile's width of rows. It transposes a and c, and reads b in
    place."""
    cdef vector room[2 * DEPTH_BLOCK * 4 + 1]
    cdef vector* packed = <vector*>round_up(<Py_ssize_t>&room[0], sizeof(vector))
    cdef Matrix a, sums = matrix(<char*>(packed + DEPTH_BLOCK * 4), 4 * sizeof(vector), 0)
    cdef Py_ssize_t j = 0, depth, n, k
    while j < p.n:
        n, depth = min(<Py_ssize_t>DEPTH_BLOCK, p.n - j), 0
        while depth < p.k:
            k, a = min(<Py_ssize_t>DEPTH_BLOCK, p.k - depth), transposed(corner(p.a, 0, depth))
            pack(&a, k, p.m, packed)
            outer_columns(n, p.m, k, transposed(corner(p.b, depth, j)),
                          matrix(<char*>packed, 4 * sizeof(vector), 0), sums,
                          sums if depth else matrix(NULL, 0, 0), _)
            depth += k
        unpack(<vector*>sums.data, p.m, n, corner(p.c, 0, j), start_at(p.start, 0, j))
        j += n


cdef inline void inner_tile(
    int rows, int columns, const Product* p, Py_ssize_t row, Py_ssize_t column, vector* _
) noexcept nogil:
    """A tile of c as inner products of rows of a with columns of b."""
    cdef vector total[16]
    cdef vector sums[16]
    cdef int i, j, lanes = lanes_of(_), group = min(rows * columns, lanes), lane
    cdef Py_ssize_t depth
    cdef Matrix a = corner(p.a, row, 0), b = corner(p.b, 0, column)
    cdef Matrix c = corner(p.c, row, column), start = start_at(p.start, row, column)
    for i in range(rows * columns):
        set_zero(&total[i])
    for depth in range(count_blocks(p.k, lanes)):
        for i in range(rows):
            for j in range(columns):
                total[i * columns + j] = total[i * columns + j] + (
                    (<vector*>address(a, i, 0))[depth] * (<vector*>address(b, 0, j))[depth]
                )
    for i in range(rows * columns // group):
        add_lanes(&total[i * group], group)
        sums[i] = total[i * group]
    for i in range(rows):
        for j in range(columns):
            lane = (i * columns + j) * (lanes // group)
            if vector is floats:
                (<float*>address(c, i, 0))[j] = (<float*>sums)[lane] + (
                    (<float*>address(start, i, 0))[j] if start.data else <float>0
                )
            else:
                (<double*>address(c, i, 0))[j] = (<double*>sums)[lane] + (
                    (<double*>address(start, i, 0))[j] if start.data else 0
                )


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


cdef void inner_product(const Product* p, vector* _) noexcept nogil:
    cdef Py_ssize_t j = 0
    cdef int columns = 4 if TILE_VECTORS == 4 else 2
    while j + columns <= p.n:
        inner_strip(columns, p, j, _)
        j += columns
    while j < p.n:
        inner_strip(1, p, j, _)
        j += 1


cdef void single_row(const Product* p, vector* _) noexcept nogil:
    """Online learning is all such products, and their time is all overhead."""
    cdef Py_ssize_t j = 0, lanes = lanes_of(_)
    while j + 4 * lanes < p.n + lanes:
        outer_tile(1, 4, p.k, p.a, corner(p.b, 0, j), corner(p.c, 0, j), start_at(p.start, 0, j), _)
        j += 4 * lanes
    while j < p.n:
        outer_tile(1, 1, p.k, p.a, corner(p.b, 0, j), corner(p.c, 0, j), start_at(p.start, 0, j), _)
        j += lanes


cdef void single_sum(const Product* p, vector* _) noexcept nogil:
    inner_tile(1, 1, p, 0, 0, _)


cdef inline void small_product(const Product* p, vector* _) noexcept nogil:
    cdef Py_ssize_t itemsize = 4 if vector is floats else 8
    if p.b.column_step == itemsize:
        if p.m == 1 and p.n < 256:
            single_row(p, _)
        else:
            outer_product(p, _)
    elif p.a.column_step != itemsize:
        packed_product(p, _)
    elif p.m == 1 and p.n == 1:
        single_sum(p, _)
    # Rows that fill whole vectors, where a and c are each at most half of b to transpose.
    elif (p.m % lanes_of(_) == 0 and p.m <= TILE_VECTORS * lanes_of(_)
          and 2 * p.m <= min(p.k, p.n)):
        swapped_product(p, _)
    # An inner product ends in a sum over lanes, and packing moves each entry of b once:
    # the first costs less where k is long beside m, or where c is narrower than a vector.
    elif p.k >= 16 * p.m or 2 * p.n <= lanes_of(_):
        inner_product(p, _)
    else:
        packed_product(p, _)


cdef void product_float(const Product* p) noexcept nogil:
    small_product(p, <floats*>NULL)


cdef void product_double(const Product* p) noexcept nogil:
    small_product(p, <doubles*>NULL)
