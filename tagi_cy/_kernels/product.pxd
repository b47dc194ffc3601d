from tagi_cy._kernels.table cimport Kernels, Matrix

cdef void multiply(
    const Kernels* kernels, Py_ssize_t m, Py_ssize_t n, Py_ssize_t k,
    Matrix a, Matrix b, Matrix c, Matrix start,
) noexcept nogil
