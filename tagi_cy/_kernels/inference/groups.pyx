"""The two sweeps of `derivatives` through a normalisation or a softmax.

As in simd/groups.pxi, a group's result y has the Jacobian J = diag(d) − c (e 1 1ᵀ + y yᵀ), and the
variances (J ∘ J) v. J depends on the means, and a normalisation's σ on the variances too.
"""

from libc.string cimport memset

from tagi_cy._kernels.core.state cimport Slot, row_of
from tagi_cy._kernels.simd.table cimport Groups

cdef struct Group:
    Py_ssize_t n
    const double* y
    const double* var
    double flat, by_y  # d = flat + by_y y
    double c, e
    double by_var      # d log σ / d v


cdef struct Sums:
    double plain, first, second  # Σ x, Σ x y and Σ x y²


cdef inline Group group_at(
    const Groups* groups, const Slot* source, const Slot* target, Py_ssize_t point, Py_ssize_t index
) noexcept nogil:
    cdef Py_ssize_t n = groups.length
    cdef double flat = 0 if groups.softmax else row_of(target, target.extra, point)[index]
    return Group(
        n, row_of(target, target.gain, point) + index * n,
        row_of(source, source.var, point) + index * n, flat, groups.softmax,
        1 if groups.softmax else flat / n, groups.centred,
        flat * flat * (n - groups.centred) / (2.0 * n * n),
    )


cdef inline void add_to(Sums* sums, double x, double y) noexcept nogil:
    sums.plain += x
    sums.first += x * y
    sums.second += x * y * y


cdef inline Sums sums_of(const Group* g, const double* x) noexcept nogil:
    cdef Sums sums = Sums(0, 0, 0)
    cdef Py_ssize_t i
    for i in range(g.n):
        add_to(&sums, x[i], g.y[i])
    return sums


cdef inline double squared(const Group* g, Py_ssize_t i, double x, Sums sums) noexcept nogil:
    """Entry i of (J ∘ J) x, given that of x."""
    cdef double y = g.y[i], d = g.flat + g.by_y * y
    return x * d * (d - 2 * g.c * (g.e + y * y)) + g.c * g.c * (
        g.e * (sums.plain + 2 * y * sums.first) + y * y * sums.second
    )


cdef inline double by_result(
    const Group* g, Py_ssize_t i, double by_var, Sums variances, Sums precisions
) noexcept nogil:
    """The derivative by yᵢ of Σ precision · (J ∘ J) v, at a fixed σ."""
    cdef double y = g.y[i], v = g.var[i], d = g.flat + g.by_y * y
    return 2 * by_var * v * (g.by_y * (d - g.c * y * y) - 2 * g.c * d * y) + 2 * g.c * g.c * (
        by_var * (g.e * variances.first + y * variances.second)
        + v * (g.e * precisions.first + y * precisions.second)
    )


cdef void back_through_group(
    const Group* g, const double* by_mean, const double* by_var, double* to_mean, double* to_var
) noexcept nogil:
    cdef Sums variances = sums_of(g, g.var), precisions = sums_of(g, by_var), pulls = Sums(0, 0, 0)
    cdef double by_log_std = 0, pull, y
    cdef Py_ssize_t i
    for i in range(g.n):
        add_to(&pulls, by_mean[i] + by_result(g, i, by_var[i], variances, precisions), g.y[i])
        by_log_std -= 2 * by_var[i] * squared(g, i, g.var[i], variances)
    by_log_std = (by_log_std - pulls.first) * (1 - g.by_y)
    for i in range(g.n):
        pull, y = by_mean[i] + by_result(g, i, by_var[i], variances, precisions), g.y[i]
        to_mean[i] += (g.flat + g.by_y * y) * pull + g.c * (
            y * (by_log_std - g.by_y * pulls.first) - g.e * pulls.plain
        )
        to_var[i] += squared(g, i, by_var[i], precisions) + by_log_std * g.by_var


cdef void back_through_groups(Normalisation operation, Pass* p, Py_ssize_t points) noexcept nogil:
    cdef Slot* source = &p.slots[operation.source]
    cdef Slot* target = &p.slots[operation.target]
    cdef Py_ssize_t row, index, at
    cdef Group g
    if not source.reached:
        memset(source.innovation, 0, p.rows * source.row_step)
        memset(source.precision, 0, p.rows * source.row_step)
    for row in range(p.rows):
        for index in range(operation.groups.count):
            g = group_at(&operation.groups, source, target, row % points, index)
            at = row * source.row_step // 8 + index * g.n
            back_through_group(
                &g, <double*>target.innovation + at, <double*>target.precision + at,
                <double*>source.innovation + at, <double*>source.precision + at,
            )


cdef void fan_through_group(
    const Group* g, const double* own_var, const double* mean, const double* var, double* new_mean,
    double* new_var, Py_ssize_t minus,
) noexcept nogil:
    """The result's derivative is J ż + J̇ z, for the deviations z of the units and ż of theirs.
    With ρ = σ̇/σ, J̇ = K − ρ J, where K = diag(by_y ẏ) − c (ẏ yᵀ + y ẏᵀ)."""
    cdef Sums slopes = Sums(0, 0, 0), covs = slopes, spreads = slopes, turns = slopes
    cdef Sums turned_covs = slopes, variances = sums_of(g, g.var)
    cdef double rho, y, rate, cov, spread, d, k, own, mixed, mixed_cov, pure, turn_squares = 0
    cdef Py_ssize_t i
    for i in range(g.n):
        add_to(&slopes, (mean[i] - mean[minus + i]) / 2, g.y[i])
        add_to(&covs, (var[i] - var[minus + i]) / 4, g.y[i])
        add_to(&spreads, (var[i] + var[minus + i]) / 2 - g.var[i], g.y[i])
    rho = (1 - g.by_y) * (g.c * slopes.first + 2 * g.by_var * covs.plain)
    for i in range(g.n):
        y = g.y[i]
        new_mean[i] = rate = (
            (g.flat + g.by_y * y) * (mean[i] - mean[minus + i]) / 2 - rho * y
            - g.c * (g.e * slopes.plain + g.by_y * y * slopes.first)
        )
        add_to(&turns, rate * g.var[i], y)
        add_to(&turned_covs, rate * (var[i] - var[minus + i]) / 4, y)
        turn_squares += rate * rate * g.var[i]
    for i in range(g.n):
        y, rate, cov = g.y[i], new_mean[i], (var[i] - var[minus + i]) / 4
        d, k = g.flat + g.by_y * y, g.by_y * rate
        own = d * k - g.c * (2 * d * y * rate + k * (g.e + y * y))
        # (J ∘ K) v, (J ∘ K) cov and (K ∘ K) v.
        mixed = own * g.var[i] + g.c * g.c * (
            rate * (g.e * variances.first + y * variances.second)
            + y * (g.e * turns.plain + y * turns.first)
        )
        mixed_cov = own * cov + g.c * g.c * (
            rate * (g.e * covs.first + y * covs.second)
            + y * (g.e * turned_covs.plain + y * turned_covs.first)
        )
        pure = k * (k - 4 * g.c * y * rate) * g.var[i] + g.c * g.c * (
            rate * (rate * variances.second + 2 * y * turns.first) + y * y * turn_squares
        )
        spread = squared(g, i, (var[i] + var[minus + i]) / 2 - g.var[i], spreads)
        cov = squared(g, i, cov, covs)
        spread += 2 * (mixed_cov - rho * cov) + pure + rho * (rho * own_var[i] - 2 * mixed)
        cov += mixed - rho * own_var[i]
        new_mean[i], new_mean[minus + i] = y + rate, y - rate
        new_var[i] = own_var[i] + spread + 2 * cov
        new_var[minus + i] = own_var[i] + spread - 2 * cov


cdef void fan_through_groups(
    Normalisation operation, Pass* p, Py_ssize_t points, Py_ssize_t directions
) noexcept nogil:
    cdef Slot* source = &p.slots[operation.source]
    cdef Slot* target = &p.slots[operation.target]
    cdef Py_ssize_t step = source.row_step // 8, pair, index, at
    cdef Group g
    for pair in range(points * directions):
        for index in range(operation.groups.count):
            g = group_at(&operation.groups, source, target, pair // directions, index)
            at = (points + 2 * pair) * step + index * g.n
            fan_through_group(
                &g, row_of(target, target.var, pair // directions) + index * g.n,
                <double*>source.mean + at, <double*>source.var + at, <double*>target.mean + at,
                <double*>target.var + at, step,
            )
