"""Moves rows between the caller's arrays and the slots, without a converted copy of either."""

from libc.math cimport fabs

from tagi_cy._kernels.table cimport matrix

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


cdef inline bint copy_as(
    Matrix source, Py_ssize_t first, const cnp.int64_t* order, Matrix target, Py_ssize_t rows,
    Py_ssize_t columns, source_t* _source, target_t* _target,
) noexcept nogil:
    cdef Py_ssize_t i, j
    cdef char* row
    cdef target_t* out
    cdef target_t value
    cdef target_t bound = 3.4e38 if target_t is float else 1.79e308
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
                bad |= not fabs(value) <= bound
                out[j] = value
        else:
            for j in range(columns):
                value = <target_t>(<source_t*>(row + j * source.column_step))[0]
                bad |= not fabs(value) <= bound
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
