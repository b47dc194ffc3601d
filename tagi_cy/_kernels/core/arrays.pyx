"""Moves rows between the caller's arrays and the slots, without a converted copy of either."""

from libc.math cimport INFINITY
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

import numpy as np

from tagi_cy._kernels.core.parallel cimport run
from tagi_cy._kernels.simd.table cimport count_blocks, matrix, mix

cnp.import_array()

cdef extern from *:
    """
    #if defined(__GNUC__)
        #define prefetch(address) __builtin_prefetch(address)
    #else
        #define prefetch(address)
    #endif
    """
    void prefetch(const char* address) nogil

cdef enum:
    LOAD_ROWS = 8
    HASHED = 64   # columns of a table that a row is known by
    STRIP = 1024  # columns whose bounds are found together

cdef struct Load:
    Pass* p
    Table x
    Py_ssize_t first
    const cnp.int64_t* order

ctypedef fused source_t:
    float
    double

ctypedef fused target_t:
    float
    double


cdef inline Py_ssize_t step_of(cnp.ndarray array, int axis) noexcept:
    """An axis of length one broadcasts."""
    return 0 if cnp.PyArray_DIM(array, axis) == 1 else cnp.PyArray_STRIDE(array, axis)


cdef Table table_of(cnp.ndarray array) noexcept:
    """A one-dimensional array is one column."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(array)
    cdef Py_ssize_t across = step_of(array, 1) if cnp.PyArray_NDIM(array) > 1 else size
    return Table(matrix(cnp.PyArray_BYTES(array), step_of(array, 0), across), size)


cdef Stack stack_of(cnp.ndarray array) noexcept:
    if array is None:
        return Stack(Table(matrix(NULL, 0, 0), 8), 0)
    cdef cnp.npy_intp* strides = cnp.PyArray_STRIDES(array)
    cdef Matrix first = matrix(cnp.PyArray_BYTES(array), strides[1], strides[2])
    return Stack(Table(first, 8), step_of(array, 0))


cdef inline uint64_t put(target_t* out, source_t given) noexcept nogil:
    """Returns the bits of x − x, which has none set if x is finite. That vectorises."""
    cdef target_t value = <target_t>given, zero = value - value
    cdef uint32_t bits32
    cdef uint64_t bits64
    out[0] = value
    if target_t is float:
        memcpy(&bits32, &zero, 4)
        return bits32
    else:
        memcpy(&bits64, &zero, 8)
        return bits64


cdef inline uint64_t put_all(
    Py_ssize_t n, char* row, Py_ssize_t step, target_t* out, source_t* _source
) noexcept nogil:
    cdef uint32_t bad32 = 0
    cdef uint64_t bad64 = 0
    cdef Py_ssize_t j
    for j in range(n):
        if target_t is float:
            bad32 |= <uint32_t>put(out + j, (<source_t*>(row + j * step))[0])
        else:
            bad64 |= put(out + j, (<source_t*>(row + j * step))[0])
    return bad32 | bad64


cdef inline bint copy_as(
    Matrix source, Py_ssize_t first, const cnp.int64_t* order, Matrix target, Py_ssize_t rows,
    Py_ssize_t columns, source_t* _source, target_t* _target,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef char* row
    cdef target_t* out
    cdef uint64_t bad = 0
    for i in range(rows):
        row = address(source, first + i if order == NULL else order[first + i], 0)
        out = <target_t*>address(target, i, 0)
        if columns == 1:
            bad |= put(out, (<source_t*>row)[0])
        elif source.column_step == sizeof(source_t):
            bad |= put_all(columns, row, sizeof(source_t), out, _source)
        elif source.column_step == 0:
            bad |= put_all(columns, row, 0, out, _source)
        else:
            bad |= put_all(columns, row, source.column_step, out, _source)
    return not bad


cdef bint copy_rows(
    Table source, Py_ssize_t first, const cnp.int64_t* order, Table target, Py_ssize_t rows,
    Py_ssize_t columns,
) noexcept nogil:
    """Copy source[first:] or source[order[first:]] into contiguous rows; say if all are finite."""
    cdef float* narrow = NULL
    cdef double* wide = NULL
    cdef Matrix a = source.cells, b = target.cells
    if source.itemsize == 4 and target.itemsize == 4:
        return copy_as(a, first, order, b, rows, columns, narrow, narrow)
    if source.itemsize == 4:
        return copy_as(a, first, order, b, rows, columns, narrow, wide)
    if target.itemsize == 4:
        return copy_as(a, first, order, b, rows, columns, wide, narrow)
    return copy_as(a, first, order, b, rows, columns, wide, wide)


cdef void fetch_rows(
    Table table, const cnp.int64_t* order, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    """Ask the cache for the start of rows that will soon be read."""
    cdef Py_ssize_t last = min(columns - 1, 256 // table.itemsize), i, j
    for i in range(rows if table.cells.data != NULL and table.cells.row_step else 0):
        for j in range(0, last, 16):
            prefetch(address(table.cells, order[i], j))
        prefetch(address(table.cells, order[i], last))


cdef void load_task(void* job, Py_ssize_t index, int _thread) noexcept nogil:
    cdef Load* load = <Load*>job
    cdef Pass* p = load.p
    cdef Py_ssize_t skip = index * LOAD_ROWS
    cdef Py_ssize_t rows = min(<Py_ssize_t>LOAD_ROWS, p.rows - skip), size = p.kernels.itemsize, i
    cdef Table slot = from_row(slot_table(p, 0, p.slots[0].mean), skip)
    if load.x.itemsize == load.x.cells.column_step == size and p.slots[0].width >= 32:
        for i in range(rows):
            memcpy(address(slot.cells, i, 0),
                   address(load.x.cells, load.order[load.first + skip + i], 0),
                   p.slots[0].width * size)
    else:
        copy_rows(load.x, load.first + skip, load.order, slot, rows, p.slots[0].width)


cdef void load_inputs(Pass* p, Table x, Py_ssize_t first, const cnp.int64_t* order) noexcept nogil:
    """Fill slot 0. Shuffled rows come from main memory, whose waits the threads share."""
    cdef Load load = Load(p, x, first, order)
    run(&p.team, load_task, &load, count_blocks(p.rows, LOAD_ROWS),
        30.0 * p.rows * p.slots[0].row_step)


cdef inline void widen(
    Py_ssize_t n, char* row, Py_ssize_t step, source_t* low, source_t* high, source_t* zeros
) noexcept nogil:
    cdef Py_ssize_t j
    cdef source_t value
    for j in range(n):
        value = (<source_t*>(row + j * step))[0]
        low[j] = value if value < low[j] else low[j]
        high[j] = value if value > high[j] else high[j]
        zeros[j] += value - value


cdef void scan(
    Matrix table, const cnp.int64_t* order, Py_ssize_t rows, Py_ssize_t columns, double* bounds,
    source_t* _source,
) noexcept nogil:
    cdef source_t low[STRIP]
    cdef source_t high[STRIP]
    cdef source_t zeros[STRIP]
    cdef Py_ssize_t first = 0, size = sizeof(source_t), n, lanes, group, i, j
    cdef char* row
    cdef bint dense = order == NULL and table.row_step == columns * size and (
        columns == 1 or table.column_step == size
    )
    while first < columns:
        n = min(1 if 0 < 4 * table.row_step < table.column_step else STRIP, columns - first)
        # Narrow rows that follow each other are taken several at a time.
        group = max(min(STRIP // columns, rows), 1) if dense and n == columns else 1
        lanes, i = n * group, 0
        for j in range(lanes):
            low[j], high[j], zeros[j] = INFINITY, -INFINITY, 0
        while i < rows:
            row = address(table, i if order == NULL else order[i], first)
            if table.column_step == size or group > 1:
                widen(n * min(group, rows - i), row, size, &low[0], &high[0], &zeros[0])
            else:
                widen(n, row, table.column_step, &low[0], &high[0], &zeros[0])
            i += group
        for j in range(n, lanes):
            low[j % n], high[j % n] = min(low[j % n], low[j]), max(high[j % n], high[j])
            zeros[j % n] += zeros[j]
        for j in range(n):
            bounds[first + j], bounds[columns + first + j] = low[j] + zeros[j], high[j] + zeros[j]
        first += n


def column_bounds(cnp.ndarray array, cnp.ndarray rows, double largest):
    """(2, columns): each column's least and greatest value in the chosen rows, in one pass.
    None if one is NaN, or beyond `largest` in size."""
    cdef Table table = table_of(array)
    cdef Py_ssize_t n = len(array if rows is None else rows), width = array.shape[1], j
    cdef cnp.int64_t* order = NULL if rows is None else <cnp.int64_t*>cnp.PyArray_DATA(rows)
    cdef cnp.ndarray result = np.empty((2, width))
    cdef double* bounds = <double*>cnp.PyArray_DATA(result)
    with nogil:
        if table.itemsize == 8:
            scan(table.cells, order, n, width, bounds, <double*>NULL)
        else:
            scan(table.cells, order, n, width, bounds, <float*>NULL)
    for j in range(width):
        if not (bounds[j] >= -largest and bounds[width + j] <= largest):
            return None
    return result


cdef inline uint64_t add_to_hash(
    uint64_t key, Table table, Py_ssize_t row, Py_ssize_t width, Py_ssize_t stride
) noexcept nogil:
    """In float32, so that a table's precision does not count, nor the sign of a zero."""
    cdef Py_ssize_t j = 0
    cdef float value
    cdef uint32_t bits
    while j < width:
        value = <float>read(table, row, j) + <float>0
        memcpy(&bits, &value, 4)
        key, j = (key + bits) * 0x9E3779B97F4A7C15ULL, j + stride
    return key


def hash_rows(cnp.ndarray x, cnp.ndarray y, cnp.ndarray rows):
    """32 bits for each chosen row, from evenly spaced columns of both tables."""
    cdef Table inputs = table_of(x), outputs = table_of(y)
    cdef Py_ssize_t n = len(x if rows is None else rows), d = x.shape[1], m = y.shape[1], i, row
    cdef Py_ssize_t across = count_blocks(d, HASHED), along = count_blocks(m, HASHED)
    cdef cnp.int64_t* order = NULL if rows is None else <cnp.int64_t*>cnp.PyArray_DATA(rows)
    cdef cnp.ndarray result = np.empty(n, np.uint32)
    cdef uint32_t* keys = <uint32_t*>cnp.PyArray_DATA(result)
    cdef uint64_t key
    with nogil:
        for i in range(n):
            row = i if order == NULL else order[i]
            key = add_to_hash(1, inputs, row, d, across)
            keys[i] = mix(add_to_hash(key, outputs, row, m, along)) >> 32
    return result
