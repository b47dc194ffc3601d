# An activation's effect on the covariances between units, in place.
#
# `cov` holds the strict lower triangle, with zeros from the diagonal to the end of its block.
# A call covers the PAIR_BLOCK columns from `first`, in every row from `first` to `n`.

cdef struct Waiting:
    Queue queue
    Py_ssize_t row[QUEUE]
    int column[QUEUE]


cdef void scaled_pairs(
    const double* gain, Matrix cov, Py_ssize_t first, Py_ssize_t n
) noexcept nogil:
    cdef double column_gain[PAIR_BLOCK]
    cdef double row_gain
    cdef double* row
    cdef Py_ssize_t i, j
    memcpy(column_gain, gain + first, sizeof(column_gain))
    for i in range(first, n):
        row = <double*>address(cov, i, first)
        row_gain = gain[i]
        for j in range(PAIR_BLOCK):
            row[j] *= row_gain * column_gain[j]


cdef void describe_smooth(Function f, double* mean, double* var, PairBlock* block) noexcept nogil:
    """For the sine, `scale` is half the variance, `pdf` the mean's sine and `cdf` its cosine. For
    the exponential, `scale` is the activated mean."""
    cdef double* series = &block.series[0][0]
    cdef Mixture x
    cdef int j
    for j in range(PAIR_BLOCK):
        block.inverse_scale[j] = 1 / larger[double](sqrt(var[j]), 1e-150)
        block.scale[j] = growth(mean[j] + 0.5 * var[j]) if f.family == EXPONENTIAL else 0.5 * var[j]
    if f.family == SINE:
        sine_values[double](PAIR_BLOCK, mean, block.pdf, block.cdf)
    elif f.family == ELU:
        block.n_terms = elu_series(f, mean, var, series)
    elif f.family == FORMULA:
        block.n_terms = formula_series(f, mean, var, series)
    elif f.family != EXPONENTIAL:
        mix_components(f.family, mean, var, &x)
        block.n_terms = logistic_series(f.family, var, &x, largest(var), series)


cdef void describe_pairs(
    Function f, const double* mean, const double* var, const double* var_out, PairBlock* block
) noexcept nogil:
    cdef double older[PAIR_BLOCK]
    cdef double newer[PAIR_BLOCK]
    cdef double g = f.family == GELU
    cdef double t, inverse, a, pdf, cdf
    cdef int j, k
    if f.family >= SINE:
        describe_smooth(f, <double*>mean, <double*>var, block)
        return
    for j in range(PAIR_BLOCK):
        t = sqrt(var[j] + g)
        inverse = 1 / larger[double](t, 1e-150)
        a = bounded_score(mean[j] * inverse)
        pdf = density(a)
        cdf = distribution(a, pdf)
        block.scale[j] = t
        block.inverse_scale[j] = inverse
        block.score[j] = a
        block.pdf[j] = pdf
        block.cdf[j] = cdf
        block.std_out[j] = sqrt(var_out[j])
        block.series[0][j] = t * (f.slope + (1 - f.slope) * cdf) + g * a * pdf * inverse
        older[j] = (1 - f.slope) * pdf
        newer[j] = a * older[j]
    for k in range(2, MAX_TERMS + 1):
        for j in range(PAIR_BLOCK):
            block.series[k - 1][j] = next_coefficient(
                k, block.score[j], block.scale[j], g * block.inverse_scale[j], &older[j], &newer[j]
            )


cdef inline void sum_series(
    int terms, const PairBlock* rows, int i, const PairBlock* columns, double* r, double* out
) noexcept nogil:
    """Horner's rule, on four vectors at a time to hide the latency of each."""
    cdef doubles total[4]
    cdef doubles* ratio
    cdef int j, k, part, lanes = sizeof(doubles) // 8
    for part in range(PAIR_BLOCK // (4 * lanes)):
        ratio = <doubles*>r + 4 * part
        for j in range(4):
            set_zero(&total[j])
        for k in range(terms - 1, -1, -1):
            for j in range(4):
                total[j] = total[j] * ratio[j] + (
                    rows.series[k][i] * (<doubles*>columns.series[k])[4 * part + j]
                )
        for j in range(4):
            (<doubles*>out)[4 * part + j] = total[j] * ratio[j]


cdef inline void enqueue(Queue* queue, int side, const PairBlock* block, int unit) noexcept nogil:
    queue.score[side][queue.n] = block.score[unit]
    queue.cdf[side][queue.n] = block.cdf[unit]
    queue.pdf[side][queue.n] = block.pdf[unit]
    queue.inverse_scale[side][queue.n] = block.inverse_scale[unit]


cdef void finish_waiting(
    Function f, const PairBlock* blocks, Matrix cov, Py_ssize_t first, Waiting* waiting
) noexcept nogil:
    cdef const PairBlock* columns = &blocks[first // PAIR_BLOCK]
    cdef const PairBlock* rows
    cdef int i, j, k
    run_queue(f, &waiting.queue)
    for k in range(waiting.queue.n):
        rows = &blocks[<size_t>waiting.row[k] // PAIR_BLOCK]
        i = <size_t>waiting.row[k] % PAIR_BLOCK
        j = waiting.column[k]
        (<double*>address(cov, waiting.row[k], first))[j] = clip(
            waiting.queue.r[k] * rows.series[0][i] * columns.series[0][j]
            + waiting.queue.cov[k] * rows.scale[i] * columns.scale[j],
            rows.std_out[i] * columns.std_out[j],
        )
    waiting.queue.n = 0


cdef void smooth_pairs(
    Family family, const PairBlock* blocks, Matrix cov, Py_ssize_t first, Py_ssize_t n
) noexcept nogil:
    cdef const PairBlock* columns = &blocks[first // PAIR_BLOCK]
    cdef const PairBlock* rows
    cdef double r[PAIR_BLOCK]
    cdef double* out
    cdef Py_ssize_t row
    cdef int i, j, terms
    for row in range(first, n):
        rows, i = &blocks[row // PAIR_BLOCK], row % PAIR_BLOCK
        out = <double*>address(cov, row, first)
        if family == SINE:
            for j in range(PAIR_BLOCK):
                out[j] = sine_covariance(out[j], rows, i, columns, j)
            continue
        if family == EXPONENTIAL:
            for j in range(PAIR_BLOCK):
                r[j] = rows.scale[i] * (columns.scale[j] * growth_less_one(out[j]))
                out[j] = r[j] if out[j] != 0 else 0
            continue
        for j in range(PAIR_BLOCK):
            r[j] = clip[double](out[j] * rows.inverse_scale[i] * columns.inverse_scale[j], 1)
        terms = logistic_terms(sqrt(largest_product(PAIR_BLOCK, &r[0], &r[0])))
        sum_series(min(terms, <int>min(rows.n_terms, columns.n_terms)), rows, i, columns, r, out)


cdef void exact_pairs(
    Function f, const PairBlock* blocks, Matrix cov, Py_ssize_t first, Py_ssize_t n
) noexcept nogil:
    cdef const PairBlock* columns = &blocks[first // PAIR_BLOCK]
    cdef const PairBlock* rows
    cdef Waiting waiting
    cdef double r[PAIR_BLOCK]
    cdef double in_reach[PAIR_BLOCK]
    cdef int far[PAIR_BLOCK]
    cdef double limit = SERIES_LIMIT, inverse
    cdef double* out
    cdef Py_ssize_t row, n_far
    cdef int i, j, k
    if f.family >= SINE:
        smooth_pairs(f.family, blocks, cov, first, n)
        return
    waiting.queue.n = 0
    for row in range(first, n):
        rows = &blocks[row // PAIR_BLOCK]
        i = row % PAIR_BLOCK
        out = <double*>address(cov, row, first)
        inverse = rows.inverse_scale[i]
        n_far = 0
        for j in range(PAIR_BLOCK):
            r[j] = clip[double](out[j] * inverse * columns.inverse_scale[j], 1)
            in_reach[j] = 0.0 if fabs(r[j]) > limit else 1.0
            n_far += fabs(r[j]) > limit
        sum_series(
            series_terms(largest_product(PAIR_BLOCK, &r[0], &in_reach[0])), rows, i, columns, r, out
        )
        if n_far == 0:
            continue
        n_far = 0
        for j in range(PAIR_BLOCK):
            far[n_far] = j
            n_far += fabs(r[j]) > limit
        for k in range(n_far):
            j = far[k]
            enqueue(&waiting.queue, 0, rows, i)
            enqueue(&waiting.queue, 1, columns, j)
            waiting.queue.r[waiting.queue.n] = r[j]
            waiting.row[waiting.queue.n] = row
            waiting.column[waiting.queue.n] = j
            waiting.queue.n += 1
            if waiting.queue.n == QUEUE:
                finish_waiting(f, blocks, cov, first, &waiting)
    finish_waiting(f, blocks, cov, first, &waiting)
