cimport cython

cdef struct Shape:
    const void* model
    size_t n_inputs, n_outputs, tape, extra, work


@cython.final
cdef class Runtime:
    cdef Shape shape
    cdef object owners
    cdef double* work
    cdef double* cross_cov  # where it goes if it is not wanted, or NULL without propagation

    cdef int predict(
        self, Py_ssize_t n, const double* x, double* mean, double* epistemic_var, double* noise_var
    ) noexcept nogil
    cdef int propagate(
        self, const double* mean, const double* cov, double* mean_out, double* cov_out,
        double* cross_cov,
    ) noexcept nogil
