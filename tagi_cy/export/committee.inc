/* ---- Prediction ---- */

typedef struct {
    double *x, *seen, *slopes;              /* (n_rows), (n_rows) and (widest, n_rows) */
    double *by_row;                         /* (n_rows) */
    double *means, *vars;                   /* (n_columns) */
    double *roots, *centre, *spread, *pull; /* (n_groups, n_out) */
    double *mean, *var, *total, *own;       /* (n_out), as are the next two */
    double *passed, *noise;
    double *gradient; /* (n_out, X), of any model but the outermost */
} Scratch;

static Scratch scratch_of(const Model *M, double *work) {
    size_t table = M->n_groups * M->n_out, n = M->n_out;
    Scratch s;
    s.x = work + TAPE + EXTRA + M->scratch, s.seen = s.x + M->n_rows, s.slopes = s.seen + M->n_rows;
    s.by_row = s.slopes + M->widest * M->n_rows;
    s.means = s.by_row + M->n_rows, s.vars = s.means + M->n_columns;
    s.roots = s.vars + M->n_columns, s.centre = s.roots + table;
    s.spread = s.centre + table, s.pull = s.spread + table;
    s.mean = s.pull + table, s.var = s.mean + n, s.total = s.var + n, s.own = s.total + n;
    s.passed = s.own + n, s.noise = s.passed + n, s.gradient = s.noise + n;
    return s;
}

/* Also 1 if a categorical input has no category's code. */
static int input_status(const double *x) {
    for (size_t k = 0; k < MODEL.n_codes;) {
        double input = MODEL.codes[2 * k];
        int known = 0;
        for (; k < MODEL.n_codes && MODEL.codes[2 * k] == input; ++k)
            known |= x[(size_t)input] == MODEL.codes[2 * k + 1];
        if (!known) return 1;
    }
    return status(X, x);
}

/* The value that an input's logarithm is taken at, or 1 if it is not. */
static double log_point(const Model *M, const double *x, size_t i) {
    double least = M->x_floor[i];
    return least > 0 ? (x[i] < least ? least : x[i]) : 1;
}

/* Runs through each member m and its outputs: w counts its own, y the model's, c the n_columns, and
 * g the entries of (n_groups, n_out). */
#define EACH_COLUMN                                                                    \
    for (size_t k = 0, c = 0; k < M->n_members; ++k)                                   \
        for (const Member *m = &M->members[k]; m; m = NULL)                            \
            for (size_t w = 0, y = m->first, g = m->group * M->n_out + y; w < m->width; \
                 ++w, ++y, ++g, ++c)

/* A member's share in its group's spread. */
static double say(Scratch s, double weight, size_t g) {
    return weight > 0 ? sqrt(weight) / s.roots[g] : 0;
}

static double trust(const Model *M, Scratch s, size_t g) {
    return 1 / (1 + s.spread[g] * M->inverse_reach[g]);
}

/* Beyond the runs, a network's variance grows with the squared distance. A surrogate loses a share
 * of the digits that its variance claims. */
static void widen(const Model *M, Scratch s, const double *x) {
    double squares = 0;
    for (size_t i = 0; i < X; ++i) {
        const double *row = M->extent + 4 * i, at = row[3] ? x[i] : s.x[i];
        double beyond = (positive(row[0] - at) + positive(at - row[1])) * row[2];
        squares += beyond * beyond;
    }
    for (size_t y = 0; squares > 0 && y < M->n_out; ++y)
        if (M->growth) s.var[y] += M->growth[y] * squares * (s.vars[y] > 0);
        else s.var[y] *= pow(1 + (1 + s.mean[y] * s.mean[y]) / (s.var[y] + M->least_var),
                             -expm1(-sqrt(squares)));
}

static void add_gaps(const Model *M, Scratch s) {
    const double *bulge = M->bulges;
    for (size_t k = 0; k < M->n_bulges + M->n_products; ++k) {
        double value;
        if (k < M->n_bulges) {
            size_t n = (size_t)bulge[1], at = 0;
            const double *level = bulge + 2, x = s.x[(size_t)bulge[0]];
            double inside = x < level[0] ? level[0] : x > level[n - 1] ? level[n - 1] : x, squares = 0;
            for (size_t i = 0; i + 1 < n; ++i) {
                squares += (level[i + 1] - level[i]) * (level[i + 1] - level[i]);
                if (level[i] < inside) at = i;
            }
            value = (inside - level[at]) * (level[at + 1] - inside) / (level[at + 1] - level[at]);
            value = (value - fabs(x - inside)) * 4 * (level[n - 1] - level[0]) / squares;
            bulge = level + n;
        } else {
            const double *pair = M->products + 4 * (k - M->n_bulges);
            value = (s.x[(size_t)pair[0]] - pair[2]) * (s.x[(size_t)pair[1]] - pair[3]);
        }
        for (size_t y = 0; y < M->n_out; ++y)
            s.var[y] += value * value * M->gap_variances[k * M->n_out + y];
    }
}

/* An output in the user's units, and its slope by the latent one. */
static Warped restored(const Model *M, size_t y, double latent) {
    Warped out = {latent * M->y_scale[y] + M->y_centre[y], M->y_scale[y], 0};
    const double *limit = M->y_limits ? M->y_limits + 8 * y : NULL;
    if (limit && (limit[0] || limit[1])) {
        double least = limit[0] ? -600 : -300;
        double power = exp(out.value > 300 ? 300 : out.value < least ? least : out.value);
        double low = limit[2], high = limit[3];
        out.value = !limit[1] ? low + power : !limit[0] ? high - 1 / power
                                                        : low + (high - low) * power / (1 + power);
        if (limit[0]) out.slope *= out.value - low;
        if (limit[1]) out.slope *= (high - out.value) / (limit[0] ? high - low : 1);
    }
    if (limit && limit[4] && out.value <= limit[6]) out.value = limit[6], out.slope = 0;
    if (limit && limit[5] && out.value >= limit[7]) out.value = limit[7], out.slope = 0;
    return out;
}

/* The mean squared distance of a restored Gaussian from its median. */
static double restored_variance(const Model *M, size_t y, double latent, double var) {
    const double *limit = M->y_limits ? M->y_limits + 8 * y : NULL;
    double total = 0, median;
    if (!limit || !(limit[0] || limit[1] || limit[4] || limit[5]))
        return var * M->y_scale[y] * M->y_scale[y];
    median = restored(M, y, latent).value;
    for (size_t k = 0; k < M->n_nodes; ++k) {
        double move = restored(M, y, latent + M->nodes[k] * sqrt(var)).value - median;
        total += M->node_weights[k] * move * move;
    }
    return total;
}

/* The latent mean at s.x, and if wanted its variance. A group of members that is at odds with
 * itself loses its share of both. */
static void mix(const Model *M, Scratch s, int with_variance, double *work) {
    memset(s.vars, 0, sizeof(double) * (size_t)(s.passed - s.vars));
    for (size_t k = 0, c = 0; k < M->n_members; c += M->members[k++].width) {
        const Member *m = &M->members[k];
        double *var = with_variance && m->variance_weight ? s.vars + c : NULL;
        run_member(m, s.x, s.means + c, var, NULL, s.seen, work);
    }
    EACH_COLUMN s.roots[g] += sqrt(m->weight[w]);
    EACH_COLUMN s.centre[g] += say(s, m->weight[w], g) * s.means[c];
    EACH_COLUMN {
        double apart = s.means[c] - s.centre[g];
        s.spread[g] += say(s, m->weight[w], g) * apart * apart;
    }
    EACH_COLUMN {
        s.total[y] += m->weight[w] * trust(M, s, g);
        if (m->variance_weight) s.own[y] += m->variance_weight[w] * trust(M, s, g);
    }
    EACH_COLUMN s.mean[y] += m->weight[w] * trust(M, s, g) / s.total[y] * s.means[c];
    EACH_COLUMN {
        double share = m->weight[w] * trust(M, s, g) / s.total[y], apart = s.means[c] - s.mean[y];
        s.pull[g] += share * apart;
        s.var[y] += M->disagreement * share * apart * apart;
        if (m->variance_weight)
            s.var[y] += m->variance_weight[w] * trust(M, s, g) / s.own[y] * s.vars[c];
    }
    for (size_t y = 0; y < M->n_out; ++y) s.var[y] = s.var[y] * M->epistemic[y] + M->flat[y];
}

/* The guides, that many stds from their means. */
static void set_guides(const Model *M, Scratch s, Scratch below, double score) {
    for (size_t k = 0; k < M->n_guides; ++k) {
        size_t y = (size_t)M->guides[k];
        s.x[X + M->n_indicators + k] = below.mean[y] + (score ? score * sqrt(below.var[y]) : 0);
    }
}

/* A field's output y from a quantity of each coordinate, which has that power of its unit. */
static double loaded(const Model *M, size_t y, const double *values, int power) {
    const double *row = M->loadings + y * M->lower->n_out;
    double total = 0;
    for (size_t r = 0; r < M->lower->n_out; ++r) total += row[r] * (power > 1 ? row[r] : 1) * values[r];
    return total;
}

static Scratch combine(const Model *M, const double *x, int with_variance, double *work) {
    Scratch s = scratch_of(M, work), below = M->lower ? combine(M->lower, x, with_variance, work) : s;
    if (M->loadings) {
        for (size_t r = 0; r < M->lower->n_out; ++r) {
            s.x[r] = restored(M->lower, r, below.mean[r]).value;
            s.seen[r] = restored_variance(M->lower, r, below.mean[r], below.var[r]);
        }
        for (size_t y = 0; y < M->n_out; ++y) {
            s.mean[y] = loaded(M, y, s.x, 1) + M->offset[y];
            s.var[y] = with_variance ? M->epistemic[y] * (loaded(M, y, s.seen, 2) + M->flat[y]) : 0;
        }
        return s;
    }
    for (size_t i = 0; i < X; ++i) {
        double at = log_point(M, x, i), value = M->x_floor[i] > 0 ? log(at) + (x[i] - at) / at : x[i];
        s.x[i] = (value - M->x_centre[i]) * M->x_inverse[i];
    }
    for (size_t k = 0; k < M->n_indicators; ++k) {
        const double *row = M->indicators + 3 * k;
        s.x[X + k] = 2 * ((x[(size_t)row[0]] == row[1]) - row[2]);
    }
    /* The guides' uncertainty is passed on by the secant over one std each way. */
    memset(s.passed, 0, sizeof(double) * M->n_out);
    for (int side = -1; M->n_guides && with_variance && side <= 1; side += 2) {
        set_guides(M, s, below, side);
        mix(M, s, 0, work);
        for (size_t y = 0; y < M->n_out; ++y) s.passed[y] += side * s.mean[y] / 2;
    }
    set_guides(M, s, below, 0);
    mix(M, s, with_variance, work);
    if (with_variance && M->extent) widen(M, s, x);
    if (with_variance) add_gaps(M, s);
    for (size_t y = 0; y < M->n_out; ++y) s.var[y] += s.passed[y] * s.passed[y];
    return s;
}

/* After `combine` with the variance: the noise variance in the model's own units. */
static void find_noise(const Model *M, double *noise, double *work) {
    Scratch s = scratch_of(M, work);
    copy(M->n_out, M->noise, noise);
    if (M->noise_head) {
        const Net *net = &M->members[0].net;
        Slot out = slot_of(net, net->n_layers, work);
        dense(M->noise_head, slot_of(net, net->n_layers - 1, work), out, 1);
        for (size_t y = 0; y < M->n_out; ++y)
            noise[y] *= exp(clip(out.mean[y], 30) + 0.5 * clip(out.var[y], 2));
    }
    if (M->shape.n_layers) { /* a field has one for all its outputs */
        Slot out;
        copy(M->shape.n_in, scratch_of(M->loadings ? M->lower : M, work).x, work);
        out = forward(&M->shape, MEANS, work);
        for (size_t y = 0; y < M->n_out; ++y) {
            size_t k = M->loadings ? 0 : y;
            double root = 1 + M->shape_slopes[k] * out.mean[k];
            root = root > 10 ? 10 : root < 0.3 ? 0.09 / (0.6 - root) : root;
            noise[y] *= root * root * root / M->shape_means[k];
        }
    }
    if (M->sharing) {
        double *below = scratch_of(M->lower, work).noise;
        find_noise(M->lower, below, work);
        for (size_t y = 0; y < M->n_out; ++y) noise[y] += M->sharing[y] * loaded(M, y, below, 2);
    }
    for (size_t y = 0; y < M->n_out; ++y)
        noise[y] = M->y_limits ? positive(restored_variance(M, y, s.mean[y], s.var[y] + noise[y])
                                          - restored_variance(M, y, s.mean[y], s.var[y]))
                               : restored_variance(M, y, s.mean[y], noise[y]);
}

/* After `combine`: the latent mean's derivatives (n_out, X). */
static void find_slopes(const Model *M, const double *x, double *gradient, double *work) {
    Scratch s = scratch_of(M, work), below = M->lower ? scratch_of(M->lower, work) : s;
    if (M->lower) find_slopes(M->lower, x, below.gradient, work);
    memset(gradient, 0, sizeof(double) * M->n_out * X);
    for (size_t r = 0; M->loadings && r < M->lower->n_out; ++r) {
        double slope = restored(M->lower, r, below.mean[r]).slope;
        for (size_t y = 0; y < M->n_out; ++y)
            for (size_t i = 0; i < X; ++i)
                gradient[y * X + i] +=
                    M->loadings[y * M->lower->n_out + r] * slope * below.gradient[r * X + i];
    }
    EACH_COLUMN {
        const double *slopes = s.slopes + w * m->n_in;
        double share = m->weight[w] / s.total[y], *row = gradient + y * X;
        if (w == 0) run_member(m, s.x, s.vars + c, NULL, s.slopes, s.seen, work);
        if (share == 0) continue;
        /* A member's mean also moves the shares, through its group's spread. */
        share -= 2 * say(s, m->weight[w], g) * (s.means[c] - s.centre[g]) * s.pull[g] *
                 M->inverse_reach[g];
        share *= trust(M, s, g);
        for (size_t i = 0; i < M->n_rows; ++i)
            s.by_row[i] = m->rest ? slopes[m->n_in - 1] * m->rest[i] : m->chosen ? 0 : slopes[i];
        for (size_t i = 0; m->chosen && i + !!m->rest < m->n_in; ++i)
            s.by_row[(size_t)m->chosen[i]] += slopes[i];
        for (size_t i = 0; i < X; ++i) {
            row[i] += share * s.by_row[i] * M->x_inverse[i] / log_point(M, x, i);
            for (size_t j = 0; j < M->n_guides; ++j)
                row[i] += share * s.by_row[X + M->n_indicators + j] *
                          below.gradient[(size_t)M->guides[j] * X + i];
        }
    }
}

/* The mean, and the epistemic variance unless `var` is NULL. */
static int moments(const double *x, double *mean, double *var, double *work) {
    Scratch s = combine(&MODEL, x, var != NULL, work);
    for (size_t y = 0; y < Y; ++y) {
        mean[y] = restored(&MODEL, y, s.mean[y]).value;
        if (var) var[y] = restored_variance(&MODEL, y, s.mean[y], s.var[y]);
    }
    return input_status(x) | status(Y, mean) | (var ? status(Y, var) : 0);
}

static int predict(const double *x, double *mean, double *epistemic_var, double *noise_var,
                   double *work) {
    int failed = moments(x, mean, epistemic_var, work);
    find_noise(&MODEL, noise_var, work);
    return failed | status(Y, noise_var);
}
