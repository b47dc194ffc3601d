/* ---- Networks ---- */

typedef struct {
    size_t n_layers, n_in, n_out, widest;
    const Layer *layers;
    int rule;
} Net;

/* The units between two layers, in the caller's scratch. */
typedef struct {
    double *mean, *var, *by_mean, *by_var, *partials;
} Slot;

enum { MEANS, MOMENTS, SLOPES };

static Slot slot_of(const Net *net, size_t index, double *work) {
    double *at = work + 8 * net->widest * index;
    Slot slot = {at, at + net->widest, at + 2 * net->widest, at + 3 * net->widest,
                 at + 4 * net->widest};
    return slot;
}

/* mean = W m + b and var = V (m^2 + s) + c + W^2 s. */
static void dense(const Layer *f, Slot in, Slot out, int spread) {
    size_t n = f->n_out;
    for (size_t j = 0; j < n; ++j) {
        out.mean[j] = f->w[f->n_in * n + j];
        out.var[j] = f->v ? f->v[f->n_in * n + j] : 0;
    }
    for (size_t i = 0; i < f->n_in; ++i) {
        const double *w = f->w + i * n, m = in.mean[i], s = in.var[i];
        for (size_t j = 0; j < n; ++j) out.mean[j] += w[j] * m;
        if (spread && f->v)
            for (size_t j = 0; j < n; ++j) out.var[j] += f->v[i * n + j] * (m * m + s);
        if (spread && s != 0)
            for (size_t j = 0; j < n; ++j) out.var[j] += w[j] * w[j] * s;
    }
}

/* From the means in slot 0. Returns the last slot. */
static Slot forward(const Net *net, int wanted, double *work) {
    Slot in = slot_of(net, 0, work);
    size_t last_activation = 0;
    for (size_t k = 0; k < net->n_layers; ++k)
        if (net->layers[k].kind != DENSE) last_activation = k;
    for (size_t i = 0; i < net->n_in; ++i) in.var[i] = 0;
    for (size_t k = 0; k < net->n_layers; ++k) {
        const Layer *f = &net->layers[k];
        Slot out = slot_of(net, k + 1, work);
        int spread = wanted == MOMENTS || (k < last_activation && net->rule != LINEAR);
        if (f->kind == DENSE) dense(f, in, out, spread);
        for (size_t j = 0; f->kind != DENSE && j < f->n_out; ++j) {
            double *partials = out.partials + 4 * j;
            int uncertain = wanted == SLOPES && net->rule != LINEAR && in.var[j] > 0;
            Unit u = activate(f, net->rule, in.mean[j], in.var[j], spread);
            out.mean[j] = u.mean;
            out.var[j] = u.var;
            if (uncertain) {
                differentiate(f, in.mean[j], in.var[j], u, partials);
            } else {
                partials[0] = u.gain;
                partials[1] = partials[2] = partials[3] = 0;
            }
        }
        in = out;
    }
    return in;
}

/* After forward(SLOPES): the derivatives of one output's mean by every slot. Returns slot 0. */
static Slot backward(const Net *net, size_t output, double *work) {
    Slot out = slot_of(net, net->n_layers, work);
    for (size_t j = 0; j < net->n_out; ++j) {
        out.by_mean[j] = j == output;
        out.by_var[j] = 0;
    }
    for (size_t k = net->n_layers; k-- > 0;) {
        const Layer *f = &net->layers[k];
        Slot in = slot_of(net, k, work);
        for (size_t i = 0; i < f->n_in; ++i) {
            double by_mean = 0, by_var = 0;
            if (f->kind != DENSE) {
                const double *p = out.partials + 4 * i;
                by_mean = p[0] * out.by_mean[i] + p[2] * out.by_var[i];
                by_var = p[1] * out.by_mean[i] + p[3] * out.by_var[i];
            }
            for (size_t j = 0; f->kind == DENSE && j < f->n_out; ++j) {
                double w = f->w[i * f->n_out + j], v = f->v ? f->v[i * f->n_out + j] : 0;
                by_mean += w * out.by_mean[j] + 2 * in.mean[i] * v * out.by_var[j];
                by_var += (v + w * w) * out.by_var[j];
            }
            in.by_mean[i] = by_mean;
            in.by_var[i] = by_var;
        }
        out = in;
    }
    return out;
}

/* c (m, n) = a (m, k) b (k, n), where a's entry (i, j) is a[i * down + j * across]. */
static void multiply(size_t m, size_t n, size_t k, const double *a, size_t down, size_t across,
                     const double *b, double *c) {
    for (size_t i = 0; i < m; ++i) {
        for (size_t j = 0; j < n; ++j) c[i * n + j] = 0;
        for (size_t d = 0; d < k; ++d)
            for (size_t j = 0; j < n; ++j) c[i * n + j] += a[i * down + d * across] * b[d * n + j];
    }
}

static void copy(size_t n, const double *from, double *to) { memcpy(to, from, n * sizeof *to); }

static void activate_pairs(const Layer *f, int rule, Slot in, double *gain, double *cov,
                           double *series) {
    size_t n = f->n_out;
    for (size_t i = 0; rule == EXACT && f->kind >= SIGMOID && i < n; ++i)
        if (in.var[i] > 0) expand(f, in.mean[i], in.var[i], series + i * TERMS);
    for (size_t i = 0; i < n; ++i)
        for (size_t j = 0; j < i; ++j) {
            double c = cov[i * n + j], result = c * gain[i] * gain[j];
            double m1 = in.mean[i], v1 = in.var[i], m2 = in.mean[j], v2 = in.var[j];
            if (rule != EXACT || c == 0 || v1 == 0 || v2 == 0) {
                /* the gains are all */
            } else if (f->kind == SINE) {
                result = sine_covariance(m1, v1, m2, v2, c);
            } else if (f->kind == EXPONENTIAL) {
                result = gain[i] * (gain[j] * expm1(c));
            } else if (f->kind >= SIGMOID) {
                double r = clip(c / (sqrt(v1) * sqrt(v2)), 1);
                result = sum_series(series + i * TERMS, series + j * TERMS, r);
            } else {
                result += curved_part(f, m1, v1, m2, v2, c);
            }
            cov[i * n + j] = cov[j * n + i] = result;
        }
}

/* The whole covariance of each layer, and its covariance with the inputs. */
static void propagate_layers(const Net *net, const double *mean, const double *cov_in,
                             double *mean_out, double *cov_out, double *cross_out, double *work) {
    size_t wide = net->widest, x = net->n_in;
    double *cov = work + 16 * wide, *half = cov + wide * wide, *cross = half + wide * wide;
    double *series = cross + x * wide;
    Slot in = slot_of(net, 0, work), out = slot_of(net, 1, work);
    copy(x, mean, in.mean);
    copy(x * x, cov_in, cov);
    copy(x * x, cov_in, cross);
    for (size_t k = 0; k < net->n_layers; ++k) {
        const Layer *f = &net->layers[k];
        size_t m = f->n_in, n = f->n_out;
        for (size_t i = 0; i < m; ++i) in.var[i] = positive(cov[i * m + i]);
        if (f->kind == DENSE) {
            dense(f, in, out, 0);
            multiply(m, n, m, cov, m, 1, f->w, half);
            multiply(n, n, m, f->w, 1, n, half, cov);
            for (size_t j = 0; f->v && j < n; ++j) {
                cov[j * n + j] += out.var[j];
                for (size_t i = 0; i < m; ++i)
                    cov[j * n + j] += f->v[i * n + j] * (in.mean[i] * in.mean[i] + in.var[i]);
            }
            multiply(x, n, m, cross, m, 1, f->w, half);
            copy(x * n, half, cross);
        } else {
            for (size_t j = 0; j < n; ++j) {
                Unit u = activate(f, net->rule, in.mean[j], in.var[j], 1);
                out.mean[j] = u.mean;
                out.partials[j] = u.gain;
                cov[j * n + j] = u.var;
                for (size_t i = 0; i < x; ++i) cross[i * n + j] *= u.gain;
            }
            activate_pairs(f, net->rule, in, out.partials, cov, series);
        }
        copy(n, out.mean, in.mean);
    }
    copy(net->n_out, in.mean, mean_out);
    copy(net->n_out * net->n_out, cov, cov_out);
    copy(x * net->n_out, cross, cross_out);
}
