"""Matrix products: SciPy's BLAS, or the register kernel for the shapes that BLAS is slow on."""

from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport dgemm, sgemm

from tagi_cy._kernels.table cimport Product, address

# BLAS copies both operands before it multiplies, which only pays when each entry is then
# used this many times. benchmarks/products.py measures both sides of the limit.
import os
cdef Py_ssize_t BLAS_SIDE = int(os.environ.get("SIDE", 96))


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


cdef void multiply(
    const Kernels* kernels, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k,
    Matrix a, Matrix b, Matrix c, Matrix start,
) noexcept nogil:
    """c = start + a b on the calling thread; see `Product` for the layouts."""
    cdef Product p
    p.m = m
    p.n = n
    p.k = k
    p.a = a
    p.b = b
    p.c = c
    p.start = start
    if min(m, n, k) >= BLAS_SIDE:
        call_blas(&p, kernels.itemsize)
    else:
        kernels.product(&p)
