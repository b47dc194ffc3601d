# The sampled networks' losses, for one row and its replicas. Sums are in float64.

cdef enum:
    LOSS_BLOCK = 256


cdef inline real* replica(const Losses* t, void* rows, Py_ssize_t k, real* _) noexcept nogil:
    return <real*>(<char*>rows + k * t.row_step)


cdef inline void average_replicas(const Losses* t, real* _) noexcept nogil:
    cdef double* mean = t.mean
    cdef double part = 1.0 / t.replicas
    cdef real* outputs
    cdef Py_ssize_t j, k
    for k in range(t.replicas):
        outputs = replica(t, t.outputs, k, _)
        for j in range(t.n):
            mean[j] += outputs[j] * part


cdef void regress(const Losses* t, real* _) noexcept nogil:
    """The Gaussian loss is (r²/v + log v)/2, with v the noise plus the replicas' variance.

    Its gradient is weighted by v/noise (the β-NLL of Seitzer and others, 2022, at β = 1).
    Otherwise a row that is fitted badly gains variance, and so loses its pull on the mean.
    """
    cdef double scratch[6][LOSS_BLOCK]
    cdef double* noise = scratch[0]
    cdef double* v = scratch[1]
    cdef double* residual = scratch[2]
    cdef double* inverse = scratch[3]
    cdef double* pull = scratch[4]
    cdef double* spread_pull = scratch[5]
    cdef double part = 1.0 / t.replicas, by_spread = 1.0 / max(t.replicas - 1, 1)
    cdef Py_ssize_t size = t.n, first = 0, n, j, k
    cdef double* mean
    cdef double* tallies
    cdef real* outputs
    cdef real* innovations
    average_replicas(t, _)
    while first < size:
        n = min(<Py_ssize_t>LOSS_BLOCK, size - first)
        mean, tallies = t.mean + first, t.tallies + first
        for j in range(n):
            v[j] = noise[j] = larger[double](t.noise[first + j], 1e-12)
            residual[j] = t.y[first + j] - mean[j]
        for k in range(t.replicas if t.replicas > 1 else 0):
            outputs = replica(t, t.outputs, k, _) + first
            for j in range(n):
                v[j] += (outputs[j] - mean[j]) * (outputs[j] - mean[j]) * by_spread
        for j in range(n):
            inverse[j] = 1 / v[j]
            tallies[LOSS_ERROR * size + j] += residual[j] * residual[j]
        for j in range(n):
            tallies[LOSS_EXCESS * size + j] += (
                noise[j] * inverse[j] * (residual[j] * residual[j] * inverse[j] - 1)
            )
        for j in range(n):
            tallies[LOSS_SHARE * size + j] += noise[j] * inverse[j]
        for j in range(n if t.shifts != NULL else 0):
            residual[j] += sqrt(noise[j]) * t.shifts[first + j]
        for j in range(n):
            pull[j], spread_pull[j] = residual[j] * part, 0
        for j in range(n if t.is_gaussian else 0):
            noise[j] = 1 / noise[j]
            pull[j] *= noise[j]
        for j in range(n if t.is_gaussian and t.replicas > 1 else 0):
            spread_pull[j] = (residual[j] * residual[j] * inverse[j] - 1) * noise[j] * by_spread
        for k in range(t.replicas):
            outputs = replica(t, t.outputs, k, _) + first
            innovations = replica(t, t.innovations, k, _) + first
            for j in range(n):
                innovations[j] = pull[j] + spread_pull[j] * (outputs[j] - mean[j])
        first += n


cdef void classify(const Losses* t, real* _) noexcept nogil:
    cdef double* logits = t.mean
    cdef double* errors = t.tallies + LOSS_ERROR * t.n
    cdef double* y = t.y
    cdef double top, factor, part = 1.0 / t.replicas
    cdef real* innovations
    cdef Py_ssize_t n = t.n, j, k
    average_replicas(t, _)
    top = logits[0]
    for j in range(n):
        top = larger(top, logits[j])
    for j in range(n):
        logits[j] = decay(logits[j] - top)
    factor = sum_of(n, y, y, 0) / sum_of(n, logits, logits, 0)
    for j in range(n):
        logits[j] = y[j] - factor * logits[j]
    for j in range(n):
        errors[j] += logits[j] * logits[j]
    for k in range(t.replicas):
        innovations = replica(t, t.innovations, k, _)
        for j in range(n):
            innovations[j] = logits[j] * part
