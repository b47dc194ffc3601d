# An activation that is given as a formula: a few steps, each of them one vectorised loop. Its slope
# follows by the chain rule, and its moments by the trapezoidal rule, whose error falls
# exponentially with the number of nodes in a std of the unit and in a unit of z.

cdef enum:
    FORMULA_BLOCK = 64
    MOST_NODES = 8192  # on each side of the mean


cdef inline double node_spacing(Family family, double std) noexcept nogil:
    """In stds, for an error of about 1e-12 where the function is as smooth as tanh."""
    cdef double resolved = std / (0.55 if family == GELU else 0.3)
    return max(1 / sqrt(1.8 + resolved * resolved), 7.5 / MOST_NODES)


cdef void formula_block(Function f, Py_ssize_t n, real* z, real* out, real* gain) noexcept nogil:
    cdef real values[MOST_STEPS + 1][FORMULA_BLOCK]
    cdef real slopes[MOST_STEPS + 1][FORMULA_BLOCK]
    cdef real argument[FORMULA_BLOCK]
    cdef real a, b, c, d, x, y
    cdef Function inner = f
    cdef const Step* step
    cdef Py_ssize_t i
    cdef int k, left, right
    for i in range(n):
        values[0][i], slopes[0][i] = z[i], 1
    for k in range(1, f.n_steps + 1):
        step = &f.steps[k - 1]
        left, a, b = <int>step.left.source, step.left.scale, step.left.shift
        right, c, d = <int>step.right.source, step.right.scale, step.right.shift
        if step.kind == ADDS:
            for i in range(n):
                values[k][i] = (a * values[left][i] + b) + (c * values[right][i] + d)
                slopes[k][i] = a * slopes[left][i] + c * slopes[right][i]
        elif step.kind == MULTIPLIES:
            for i in range(n):
                x, y = a * values[left][i] + b, c * values[right][i] + d
                slopes[k][i] = a * slopes[left][i] * y + c * slopes[right][i] * x
                values[k][i] = x * y
        elif step.kind == DIVIDES:
            for i in range(n):
                y = <real>1 / (c * values[right][i] + d)
                x = (a * values[left][i] + b) * y
                slopes[k][i] = (a * slopes[left][i] - c * slopes[right][i] * x) * y
                values[k][i] = x
        else:
            inner.family = <Family><int>step.kind
            for i in range(n):
                argument[i] = a * values[left][i] + b
            smooth_values(inner, n, &argument[0], &values[k][0], &slopes[k][0])
            for i in range(n):
                slopes[k][i] *= a * slopes[left][i]
    memcpy(out, values[f.n_steps], n * sizeof(real))
    memcpy(gain, slopes[f.n_steps], n * sizeof(real))


cdef void formula_values(Function f, Py_ssize_t n, real* z, real* out, real* gain) noexcept nogil:
    cdef Py_ssize_t block, i
    for block in range(count_blocks(n, FORMULA_BLOCK)):
        i = block * FORMULA_BLOCK
        formula_block(f, min(<Py_ssize_t>FORMULA_BLOCK, n - i), z + i, out + i, gain + i)


cdef void formula_moments(
    Function f, Py_ssize_t n, real* mean, real* var, real* mean_out, real* var_out, real* gain
) noexcept nogil:
    """Of at most FORMULA_BLOCK units. The variance lies between v E[f′]² and v E[f′²], which meet
    when it is too small for the sums to show."""
    cdef real std[FORMULA_BLOCK]
    cdef real z[FORMULA_BLOCK]
    cdef real centre[FORMULA_BLOCK]
    cdef real at[2][FORMULA_BLOCK]
    cdef double sums[4][FORMULA_BLOCK]
    cdef double spacing = node_spacing(FORMULA, sqrt(sqrt(largest_product(n, var, var))))
    cdef double total = 0, weight, change, slope
    cdef real t
    cdef Py_ssize_t i
    spacing *= 1.35 if real is float else 1
    cdef int node, reach = <int>((5.8 if real is float else 7.5) / spacing) if spacing > 0 else 0
    memset(sums, 0, sizeof(sums))
    formula_block(f, n, mean, &centre[0], gain)
    for i in range(n):
        std[i] = root(var[i])
    for node in range(-reach, reach + 1):
        t, weight = node * spacing, density(node * spacing)
        total += weight
        for i in range(n):
            z[i] = mean[i] + std[i] * t
        formula_block(f, n, &z[0], &at[0][0], &at[1][0])
        for i in range(n):
            change, slope = at[0][i] - centre[i], at[1][i]
            sums[0][i] += weight * change
            sums[1][i] += weight * change * change
            sums[2][i] += weight * slope
            sums[3][i] += weight * slope * slope
    total = 1 / total
    for i in range(n):
        change, slope = total * sums[0][i], total * sums[2][i]
        mean_out[i], gain[i] = centre[i] + change, slope
        var_out[i] = smaller[double](
            larger[double](total * sums[1][i] - change * change, var[i] * slope * slope),
            var[i] * total * sums[3][i],
        )


cdef int formula_series(Function f, double* mean, const double* var, double* series) noexcept nogil:
    """d_{k+1} = s E[f′ h_k]/√(k + 1), of PAIR_BLOCK units. With tanh's poles, d_k² falls as
    exp(−π √k/s), and h_k takes √k/2π more nodes in a std."""
    cdef double std[PAIR_BLOCK]
    cdef double z[PAIR_BLOCK]
    cdef double at[2][PAIR_BLOCK]
    cdef double widest = smaller[double](sqrt(largest(var)), 1e6), t, older, newer
    cdef int terms = <int>min(8 + widest * (16 + 40 * widest), <double>LONG_TERMS), node, j, k
    if not widest >= 0:
        terms, widest = 1, 0
    cdef double spacing = 1 / (1 / node_spacing(FORMULA, widest) + sqrt(terms) / 6.28)
    memset(series, 0, terms * PAIR_BLOCK * 8)
    for j in range(PAIR_BLOCK):
        std[j] = sqrt(var[j])
    for node in range(-<int>(9.5 / spacing), <int>(9.5 / spacing) + 1):
        t = node * spacing
        for j in range(PAIR_BLOCK):
            z[j] = mean[j] + std[j] * t
        formula_block[double](f, PAIR_BLOCK, z, at[0], at[1])
        older, newer = 0, spacing * density(t)
        for k in range(terms):
            for j in range(PAIR_BLOCK):
                series[k * PAIR_BLOCK + j] += newer * at[1][j]
            older, newer = newer, t * inverse_root[k + 1] * newer - hermite_ratio[k + 1] * older
    for k in range(terms):
        for j in range(PAIR_BLOCK):
            series[k * PAIR_BLOCK + j] *= std[j] * inverse_root[k + 1]
    return terms
