cimport numpy as cnp

from tagi_cy._kernels.core.state cimport Pass, rows_of
from tagi_cy._kernels.simd.table cimport Matrix, address, corner

cdef struct Table:
    # A caller's two-dimensional array of float32 or float64, with any strides.
    Matrix cells
    Py_ssize_t itemsize

cdef struct Stack:
    # A float64 matrix for each point.
    Table first
    Py_ssize_t step


cdef Table table_of(cnp.ndarray array) noexcept
cdef Stack stack_of(cnp.ndarray array) noexcept
cdef bint copy_rows(
    Table source, Py_ssize_t first, const cnp.int64_t* order, Table target, Py_ssize_t rows,
    Py_ssize_t columns,
) noexcept nogil
cdef void fetch_rows(
    Table table, const cnp.int64_t* order, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil
cdef void load_inputs(Pass* p, Table x, Py_ssize_t first, const cnp.int64_t* order) noexcept nogil


cdef inline double read(Table table, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    cdef char* cell = address(table.cells, row, column)
    return (<float*>cell)[0] if table.itemsize == 4 else (<double*>cell)[0]


cdef inline void write(Table table, Py_ssize_t row, Py_ssize_t column, double x) noexcept nogil:
    cdef char* cell = address(table.cells, row, column)
    if table.itemsize == 4:
        (<float*>cell)[0] = <float>x
    else:
        (<double*>cell)[0] = x


cdef inline Table slot_table(const Pass* p, int slot, char* array) noexcept nogil:
    return Table(rows_of(p, &p.slots[slot], array), p.kernels.itemsize)


cdef inline Table from_row(Table table, Py_ssize_t row) noexcept nogil:
    return Table(corner(table.cells, row, 0), table.itemsize)


cdef inline Table of_point(Stack stack, Py_ssize_t point) noexcept nogil:
    cdef Table table = stack.first
    table.cells.data += point * stack.step
    return table
