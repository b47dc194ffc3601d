from libc.limits cimport INT_MAX

from tagi_cy._kernels.simd.table cimport Kernels, Matrix, Product

cdef void call_blas(const Product* p, Py_ssize_t itemsize) noexcept nogil


cdef inline void multiply(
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
    # BLAS takes its sizes and steps as 32-bit integers.
    if min(m, n, k) >= kernels.blas_side and max(m, n, k, b.row_step, c.row_step) < INT_MAX:
        call_blas(&p, kernels.itemsize)
    else:
        kernels.product(&p)
