# Loops over whole padded arrays: squares, gains and the parameters' updates.


cdef void squares(
    Py_ssize_t n, real* mean, real* var, real* square, real* second
) noexcept nogil:
    """square = mean², and second = mean² + var where there is a variance."""
    cdef Py_ssize_t i
    cdef real value
    if var == NULL:
        for i in range(n):
            square[i] = mean[i] * mean[i]
    else:
        for i in range(n):
            value = mean[i] * mean[i]
            second[i] = value + var[i]
            square[i] = value


cdef void scale(
    Py_ssize_t n, real* gain, int power, real* x, real* out, bint add
) noexcept nogil:
    """out = gain^power x, for a power of 1 or 2, or that added to out."""
    cdef Py_ssize_t i
    if add:
        for i in range(n):
            out[i] += x[i] * gain[i] * (gain[i] if power == 2 else <real>1)
    else:
        for i in range(n):
            out[i] = x[i] * gain[i] * (gain[i] if power == 2 else <real>1)


cdef inline real largest_product(Py_ssize_t n, real* a, real* b) noexcept nogil:
    """max(a b) of non-negative arrays. Such numbers order as their bits do, with NaN on top,
    and a maximum of integers vectorises."""
    cdef uint32_t bits32, top32 = 0
    cdef uint64_t bits64, top64 = 0
    cdef Py_ssize_t i
    cdef real value
    for i in range(n):
        value = magnitude(a[i] * b[i])
        if real is float:
            memcpy(&bits32, &value, 4)
            top32 = max(top32, bits32)
        else:
            memcpy(&bits64, &value, 8)
            top64 = max(top64, bits64)
    memcpy(&value, <void*>&top32 if real is float else <void*>&top64, sizeof(real))
    return value


cdef inline void add_step(
    Py_ssize_t n, vector* var, vector* gradient, vector* curvature, StepSize* size
) noexcept nogil:
    cdef vector length, shrink
    cdef Py_ssize_t i
    set_zero(&length)
    set_zero(&shrink)
    for i in range(n):
        length = length + var[i] * gradient[i] * gradient[i]
        shrink = shrink + var[i] * curvature[i]
    length = length + (shrink - shrink)  # NaN if a curvature has overflowed
    add_lanes(&length, 1)
    size.length = (<float*>&length)[0] if vector is floats else (<double*>&length)[0]


cdef void measure(
    Py_ssize_t n, real* var, real* gradient, real* curvature, bint one_row, StepSize* size
) noexcept nogil:
    if real is float:
        add_step(n * 4 // sizeof(floats), <floats*>var, <floats*>gradient, <floats*>curvature, size)
    else:
        add_step(
            n * 8 // sizeof(doubles), <doubles*>var, <doubles*>gradient, <doubles*>curvature, size
        )
    size.shrink = largest_product(n, var, curvature) if one_row else 0


cdef void update_parameters(
    Py_ssize_t n, real* mean, real* var, real* gradient, real* curvature, double damping,
    double trust,
) noexcept nogil:
    """Equation 5. With U = trust · var · curvature, the variance falls to var (1 − U) up to
    U = ½ and to var/(4U) beyond; past U = 1 the mean takes Newton's step."""
    cdef real floor = 1e-30 if real is float else 1e-250
    cdef real v, u, inverse
    cdef Py_ssize_t i
    for i in range(n):
        v = var[i]
        u = v * curvature[i] * <real>trust
        inverse = <real>1 / larger(u, <real>0.5)
        mean[i] += <real>damping * smaller(inverse, <real>1) * (v * gradient[i])
        # A variance of zero stays zero; no other may underflow to it.
        var[i] = larger(
            v * (<real>1 - u if u <= <real>0.5 else <real>0.25 * inverse), smaller(v, floor)
        )


cdef void add_product(Py_ssize_t n, real* a, real* b, real* c, real* out) noexcept nogil:
    """out = a + b c, or a + b without c."""
    cdef Py_ssize_t i
    if c == NULL:
        for i in range(n):
            out[i] = a[i] + b[i]
    else:
        for i in range(n):
            out[i] = a[i] + b[i] * c[i]


cdef void perturb(Py_ssize_t n, real* mean, real* log_std, real* move, real* out) noexcept nogil:
    """Scale the standard normal `move` by the stds, and add it to the means."""
    cdef Py_ssize_t i
    for i in range(n):
        move[i] *= decay(smaller(log_std[i], <real>20))
    add_product(n, mean, move, <real*>NULL, out)


cdef void adam(
    Py_ssize_t n, real* value, real* first, real* second, real* gradient, real* precision,
    const AdamStep* step,
) noexcept nogil:
    """One step up the gradient, which is overwritten. An entry that has overflowed counts as
    zero, as does one whose prior has no precision, such as the padding."""
    cdef real rate = step.rate, epsilon = step.epsilon, scale = step.scale, weight = step.decay
    cdef real g, m, v
    cdef Py_ssize_t i
    # The prior costs precision · w²/2 for a mean, and precision · σ²/2 − log σ for a log σ.
    if step.log_stds:
        for i in range(n):
            gradient[i] = scale * gradient[i] - weight * (
                precision[i] * decay(smaller(value[i] + value[i], <real>40)) - <real>1
            )
        scale, weight = 1, 0
    for i in range(n):
        g = scale * gradient[i] - weight * precision[i] * value[i]
        gradient[i] = g if magnitude(g) < (<real>1e18 if precision[i] > 0 else <real>0) else <real>0
    for i in range(n):
        g = gradient[i]
        m = <real>0.9 * first[i] + <real>0.1 * g
        v = <real>0.999 * second[i] + <real>0.001 * g * g
        first[i] = m
        second[i] = v
        value[i] += rate * m / (root(v) + epsilon)
