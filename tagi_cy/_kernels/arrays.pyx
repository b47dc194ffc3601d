"""Moves rows between the caller's arrays and the slots, without a converted copy of either."""

from libc.string cimport memcpy

import numpy as np

from tagi_cy._kernels.table cimport count_blocks, matrix
from tagi_cy._kernels.team cimport run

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


cdef Table table_of(cnp.ndarray array) noexcept:
    """A one-dimensional array is one column."""
    cdef cnp.npy_intp* strides = cnp.PyArray_STRIDES(array)
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(array)
    return Table(
        matrix(cnp.PyArray_BYTES(array), strides[0],
               strides[1] if cnp.PyArray_NDIM(array) > 1 else itemsize),
        itemsize,
    )


cdef Stack stack_of(cnp.ndarray array) noexcept:
    if array is None:
        return Stack(Table(matrix(NULL, 0, 0), 8), 0)
    cdef cnp.npy_intp* strides = cnp.PyArray_STRIDES(array)
    return Stack(Table(matrix(cnp.PyArray_BYTES(array), strides[1], strides[2]), 8), strides[0])


cdef inline bint copy_as(
    Matrix source, Py_ssize_t first, const cnp.int64_t* order, Matrix target, Py_ssize_t rows,
    Py_ssize_t columns, source_t* _source, target_t* _target,
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef char* row
    cdef target_t* out
    cdef target_t value
    cdef int bad = 0
    if order != NULL:
        for i in range(rows):
            prefetch(address(source, order[first + i], 0))
    for i in range(rows):
        row = address(source, first + i if order == NULL else order[first + i], 0)
        out = <target_t*>address(target, i, 0)
        if source.column_step == sizeof(source_t):
            for j in range(columns):
                value = <target_t>(<source_t*>row)[j]
                bad |= value - value != 0
                out[j] = value
        else:
            for j in range(columns):
                value = <target_t>(<source_t*>(row + j * source.column_step))[0]
                bad |= value - value != 0
                out[j] = value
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


cdef inline bint scan(
    Matrix table, const cnp.int64_t* order, Py_ssize_t rows, Py_ssize_t columns, source_t* low,
    source_t* high,
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef source_t value
    cdef char* row
    cdef int bad = 0
    for i in range(rows):
        row = address(table, i if order == NULL else order[i], 0)
        for j in range(columns):
            value = (<source_t*>(row + j * table.column_step))[0]
            bad |= value != value
            low[j] = value if value < low[j] else low[j]
            high[j] = value if value > high[j] else high[j]
    return not bad


def column_bounds(cnp.ndarray array, cnp.ndarray rows):
    """(2, columns): each column's least and greatest value in the chosen rows, in one pass.
    All are NaN if any entry is."""
    cdef Table table = table_of(array)
    cdef Py_ssize_t n = len(array if rows is None else rows), width = array.shape[1]
    cdef cnp.int64_t* order = NULL if rows is None else <cnp.int64_t*>cnp.PyArray_DATA(rows)
    cdef cnp.ndarray bounds = np.empty((2, width), array.dtype)
    cdef void* low = cnp.PyArray_DATA(bounds)
    cdef bint clean
    bounds[:] = array[0 if order == NULL else order[0]]
    with nogil:
        if table.itemsize == 8:
            clean = scan(table.cells, order, n, width, <double*>low, <double*>low + width)
        elif table.cells.column_step == 4:  # as a constant, the step lets the loop vectorise
            clean = scan(matrix(table.cells.data, table.cells.row_step, 4), order, n, width,
                         <float*>low, <float*>low + width)
        else:
            clean = scan(table.cells, order, n, width, <float*>low, <float*>low + width)
    return bounds.astype(np.float64) * (1 if clean else np.nan)
