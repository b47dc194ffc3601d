/* ---- Members, in standardised units ---- */

enum { DIAGONAL, LAST_LAYER, NETWORK, PROCESS };

typedef struct {
    int kind;
    size_t group, first, width; /* it predicts that many outputs, from the first */
    const double *weight, *variance_weight; /* the second is NULL if it has no variance */
    size_t n_in, n_all;
    const double *chosen, *rest; /* unless NULL: it sees these of n_all inputs, and then x . rest */
    Net net;
    size_t size;          /* of its scratch: for a network, its number of parameters */
    const double *factor; /* lower triangular U: their weights' covariance is U'U */
    int warps;
    const double *kappas; /* the inputs' warp parameters, and then the output's */
    double floor, ceiling, shift, scale;
    /* LAST_LAYER: the weights are independent along the bases, and an affine trend may be added. */
    size_t n_bases;
    const double *bases, *variances, *trend;
    /* PROCESS: kernels around centres, which lie between the training runs. */
    int order;
    size_t rank, n_centres;
    const double *origin, *metric, *centres, *weights, *whitening;
    double signal, misfit;
} Member;

typedef struct {
    double value, slope, by_kappa;
} Warped;

/* log(1 + kappa x)/kappa, straight on from its floor. */
static Warped warp_input(const Member *m, const double *x, size_t i) {
    double kappa = m->kappas[i], z = x[i] - (m->origin ? m->origin[i] : 0);
    double t = kappa * z, u = 1 + t < m->floor ? m->floor : 1 + t;
    Warped w = {z * (1 - t * (0.5 - t * (1 / 3.0 - t / 4))), 1 / u,
                z * z * (-0.5 + t * (2 / 3.0 - 0.75 * t))};
    if (fabs(t) >= 1e-3) {
        w.value = (log(u) + (1 + t - u) / u) / kappa;
        w.by_kappa = (z / u - w.value) / kappa;
    }
    return w;
}

/* (exp(kappa g) - 1)/kappa, straight on from its ceiling. */
static Warped warp_output(const Member *m, double g) {
    double kappa = m->kappas[m->n_in], t = kappa * g;
    Warped w = {g * (1 + t * (0.5 + t * (1 / 6.0 + t / 24))), exp(t < m->ceiling ? t : m->ceiling),
                g * g * (0.5 + t * (1 / 3.0 + t / 8))};
    if (fabs(t) >= 1e-3) {
        w.value = (w.slope * (1 + positive(t - m->ceiling)) - 1) / kappa;
        w.by_kappa = (g * w.slope - w.value) / kappa;
    }
    return w;
}

static double dot(size_t n, const double *a, const double *b) {
    double total = 0;
    for (size_t i = 0; i < n; ++i) total += a[i] * b[i];
    return total;
}

/* v becomes L v, for a lower triangle stored row by row. Returns its squared length. */
static double apply_triangle(size_t n, const double *lower, double *v) {
    for (size_t i = n; i-- > 0;) v[i] = dot(i + 1, lower + i * (i + 1) / 2, v);
    return dot(n, v, v);
}

/* Each of these three gives the means, and the variances and slopes (width, n_in) unless NULL. */

static void run_wide(const Member *m, const double *x, double *mean, double *var, double *slopes,
                     double *work) {
    size_t n = m->n_in, last = m->net.n_layers - 1, size = m->size / 2;
    double *features = work + TAPE, *along = features + size;
    Slot out;
    copy(n, x, work);
    out = forward(&m->net, slopes ? SLOPES : var ? MOMENTS : MEANS, work);
    copy(m->width, out.mean, mean);
    if (var) copy(m->width, out.var, var);
    if (var && m->kind == LAST_LAYER) {
        copy(size - 1, slot_of(&m->net, last, work).mean, features);
        features[size - 1] = 1;
        for (size_t y = 0; y < m->width; ++y) {
            const double *variances = m->variances + y * size;
            if (y < m->n_bases)
                multiply(1, size, size, features, 0, 1, m->bases + y * size * size, along);
            var[y] = 0;
            for (size_t i = 0; i < size; ++i) var[y] += along[i] * along[i] * variances[i];
        }
    }
    for (size_t y = 0; y < m->width; ++y) {
        if (slopes) copy(n, backward(&m->net, y, work).by_mean, slopes + y * n);
        for (size_t i = 0; m->trend && i <= n; ++i) {
            mean[y] += (i < n ? x[i] : 1) * m->trend[i * m->width + y];
            if (slopes && i < n) slopes[y * n + i] += m->trend[i * m->width + y];
        }
    }
}

static void run_network(const Member *m, const double *x, double *mean, double *var,
                        double *slopes, double *work) {
    double *next = work + TAPE;
    Warped y;
    Slot first;
    for (size_t i = 0; i < m->n_in; ++i) work[i] = warp_input(m, x, i).value;
    y = warp_output(m, forward(&m->net, SLOPES, work).mean[0]);
    *mean = m->shift + m->scale * y.value;
    if (!var && !slopes) return;
    first = backward(&m->net, 0, work);
    for (size_t i = 0; slopes && i < m->n_in; ++i)
        slopes[i] = m->scale * y.slope * first.by_mean[i] * warp_input(m, x, i).slope;
    if (!var) return;
    for (size_t k = 0; k < m->net.n_layers; k += 2) {
        const Layer *f = &m->net.layers[k];
        Slot in = slot_of(&m->net, k, work), out = slot_of(&m->net, k + 1, work);
        for (size_t i = 0; i <= f->n_in; ++i)
            for (size_t j = 0; j < f->n_out; ++j)
                *next++ = y.slope * (i < f->n_in ? in.mean[i] : 1) * out.by_mean[j];
    }
    for (size_t i = 0; m->warps && i < m->n_in; ++i)
        *next++ = y.slope * first.by_mean[i] * warp_input(m, x, i).by_kappa;
    if (m->warps) *next = y.by_kappa;
    *var = m->scale * m->scale * apply_triangle(m->size, m->factor, work + TAPE);
}

static void run_process(const Member *m, const double *x, double *mean, double *var,
                        double *slopes, double *work) {
    size_t n = m->n_in, count = m->n_centres, width = n + m->rank;
    double *basis = work + TAPE, *w = basis + count + n + 1, *by_w = w + width;
    double twice_nu = 2 * m->order + 1, a = m->order == 3 ? 0.4 : 1 / 3.0;
    double b = m->order == 3 ? 1 / 15.0 : 0;
    Warped y;
    for (size_t j = 0; j < width; ++j) w[j] = by_w[j] = 0;
    for (size_t j = 0; j < n; ++j) {
        double t = warp_input(m, x, j).value;
        basis[count + j] = w[j] = m->metric[j] * t;
        by_w[j] = m->weights[count + j];
        for (size_t r = 0; r < m->rank; ++r) w[n + r] += m->metric[(r + 1) * n + j] * t;
    }
    basis[count + n] = 1;
    for (size_t k = 0; k < count; ++k) {
        const double *centre = m->centres + k * width;
        double square = 0, r, decline;
        for (size_t j = 0; j < width; ++j) square += (w[j] - centre[j]) * (w[j] - centre[j]);
        r = sqrt(twice_nu * square);
        basis[k] = decline = exp(m->order ? -r : -0.5 * square);
        if (m->order) {
            basis[k] *= 1 + r * (1 + r * (a + r * b));
            decline *= twice_nu * (1 - 2 * a + r * (a - 3 * b + b * r));
        }
        for (size_t j = 0; slopes && j < width; ++j)
            by_w[j] += m->weights[k] * decline * (centre[j] - w[j]);
    }
    y = warp_output(m, dot(count + n + 1, basis, m->weights));
    *mean = m->origin[n] + y.value;
    for (size_t j = 0; slopes && j < n; ++j) {
        slopes[j] = m->metric[j] * by_w[j];
        for (size_t r = 0; r < m->rank; ++r) slopes[j] += m->metric[(r + 1) * n + j] * by_w[n + r];
        slopes[j] *= y.slope * warp_input(m, x, j).slope;
    }
    if (!var) return;
    *var = m->signal * positive(1 - apply_triangle(count, m->whitening, basis)) + m->misfit;
    *var = y.slope * y.slope * (*var + apply_triangle(count + n + 1, m->factor, basis));
}

/* From all the inputs. `seen` has room for those that the member sees. */
static void run_member(const Member *m, const double *x, double *mean, double *var, double *slopes,
                       double *seen, double *work) {
    if (m->chosen) {
        for (size_t i = 0; i + !!m->rest < m->n_in; ++i) seen[i] = x[(size_t)m->chosen[i]];
        if (m->rest) seen[m->n_in - 1] = dot(m->n_all, x, m->rest);
        x = seen;
    }
    if (m->kind == NETWORK) run_network(m, x, mean, var, slopes, work);
    else if (m->kind == PROCESS) run_process(m, x, mean, var, slopes, work);
    else run_wide(m, x, mean, var, slopes, work);
}
