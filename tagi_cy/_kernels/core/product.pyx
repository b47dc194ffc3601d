"""Matrix products: SciPy's BLAS, or the register kernel for the shapes that BLAS is slow on."""

cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport dgemm, sgemm

from tagi_cy._kernels.simd.table cimport address, matrix

cnp.import_array()


cdef inline char* orientation(Matrix a, Py_ssize_t itemsize) noexcept nogil:
    return "N" if a.column_step == itemsize else "T"


cdef void call_blas(const Product* p, Py_ssize_t itemsize) noexcept nogil:
    # Fortran sees each row-major matrix transposed, so ask it for cᵀ = bᵀ aᵀ.
    cdef int m = <int>p.m, n = <int>p.n, k = <int>p.k
    cdef int lda = <int>(max(p.a.row_step, p.a.column_step) // itemsize)
    cdef int ldb = <int>(max(p.b.row_step, p.b.column_step) // itemsize)
    cdef int ldc = <int>(p.c.row_step // itemsize)
    cdef double one = 1, keep = p.start.data != NULL
    cdef float one32 = 1, keep32 = p.start.data != NULL
    cdef Py_ssize_t row
    if p.start.data != NULL and p.start.data != p.c.data:
        for row in range(p.m):
            memcpy(address(p.c, row, 0), address(p.start, row, 0), p.n * itemsize)
    if itemsize == 4:
        sgemm(orientation(p.b, 4), orientation(p.a, 4), &n, &m, &k, &one32, <float*>p.b.data,
              &ldb, <float*>p.a.data, &lda, &keep32, <float*>p.c.data, &ldc)
    else:
        dgemm(orientation(p.b, 8), orientation(p.a, 8), &n, &m, &k, &one, <double*>p.b.data,
              &ldb, <double*>p.a.data, &lda, &keep, <double*>p.c.data, &ldc)


cdef Matrix matrix_of(cnp.ndarray array):
    return matrix(cnp.PyArray_BYTES(array), array.strides[0], array.strides[1])


def repeat_product(table, cnp.ndarray a, cnp.ndarray b, cnp.ndarray c, bint blas, int repeats):
    """c = a b by the chosen route, for measuring where `blas_side` belongs."""
    cdef Kernels* kernels = <Kernels*>PyCapsule_GetPointer(table, "tagi_cy.Kernels")
    cdef Product p = Product(a.shape[0], b.shape[1], a.shape[1], matrix_of(a), matrix_of(b),
                             matrix_of(c), matrix(NULL, 0, 0))
    for _ in range(repeats):
        if blas:
            call_blas(&p, kernels.itemsize)
        else:
            kernels.product(&p)
