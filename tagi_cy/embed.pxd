# Prediction and propagation from other Cython code, without the GIL and without allocation.
#
# Make an Evaluator of a Network or a Surrogate for each thread, with the GIL. Arrays are contiguous
# and row by row, with X = n_inputs and Y = n_outputs. Each call returns 0, or 1 if a number in or
# out is not finite, a variance is negative or a category is unknown.

cdef class Evaluator:
    cdef readonly Py_ssize_t n_inputs, n_outputs
    cdef object _owners
    cdef void* _state

    # x is (n, X), and the results are (n, Y).
    cdef int predict(
        self, Py_ssize_t n, const double* x, double* mean, double* epistemic_var, double* noise_var
    ) noexcept nogil

    # One Gaussian input: `mean` (X) and `cov` (X, X), which must be positive semi-definite. The
    # results are `mean_out` (Y), `cov_out` (Y, Y) and, unless it is NULL, `cross_cov` (X, Y).
    # It returns 3 if it has written them, but the most points did not reach the tolerance.
    cdef int propagate(
        self, const double* mean, const double* cov, double* mean_out, double* cov_out,
        double* cross_cov,
    ) noexcept nogil
