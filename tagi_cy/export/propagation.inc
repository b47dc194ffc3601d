/* ---- Propagation ---- */

enum { REPLICATES = 16, INPUTS = 0, PARAMETERS = 1 };

/* R with R'R = cov, by Cholesky's method with pivots. If cov is short of semi-definite, its diagonal
 * is kept, and the other entries give way. `left` is scratch for n numbers. */
static void square_root(size_t n, const double *cov, double *root, double *left) {
    memset(root, 0, sizeof(double) * n * n);
    for (size_t i = 0; i < n; ++i) left[i] = positive(cov[i * n + i]);
    for (size_t rank = 0; rank < n; ++rank) {
        size_t pivot = n;
        double best = 1e-14 * (double)n, std;
        for (size_t i = 0; i < n; ++i)
            if (left[i] > 0 && left[i] / cov[i * n + i] > best)
                pivot = i, best = left[i] / cov[i * n + i];
        if (pivot == n) return;
        std = sqrt(left[pivot]), left[pivot] = 0;
        for (size_t i = 0; i < n; ++i) {
            double entry = cov[pivot * n + i];
            for (size_t k = 0; k < rank; ++k) entry -= root[k * n + pivot] * root[k * n + i];
            root[rank * n + i] = entry = clip(entry / std, sqrt(left[i]));
            left[i] = positive(left[i] - entry * entry);
        }
        root[rank * n + pivot] = std;
    }
}

static int is_covariance(const double *cov, double *root, double *spare) {
    for (size_t i = 0; i < X; ++i)
        if (status(X, cov + i * X) || cov[i * X + i] < 0) return 0;
    square_root(X, cov, root, spare);
    for (size_t i = 0; i < X; ++i) {
        multiply(1, X, X, root + i, 0, X, root, spare);
        for (size_t j = 0; j < X; ++j) {
            double entry = cov[i * X + j], size = sqrt(cov[i * X + i]) * sqrt(cov[j * X + j]);
            if (!(fabs(entry - cov[j * X + i]) <= 1e-8 * size)) return 0;
            if (!(fabs(entry - spare[j]) <= 1e-5 * size)) return 0;
        }
    }
    return 1;
}

/* MurmurHash3's finaliser, of a key and an index. */
static uint32_t hash(uint32_t key, size_t index) {
    uint32_t h = key + ((uint32_t)index + 1) * 0x9E3779B9u;
    h = (h ^ h >> 16) * 0x85EBCA6Bu;
    h = (h ^ h >> 13) * 0xC2B2AE35u;
    return h ^ h >> 16;
}

/* A coordinate of a Sobol' point. Each digit flips by a hash of the earlier ones (Owen). */
static double sobol(size_t index, size_t coordinate, uint32_t key) {
    uint32_t digits = 0, value = 0;
    for (size_t k = 0; k < MODEL.bits; ++k)
        if (index >> k & 1) digits ^= (uint32_t)MODEL.directions[coordinate * MODEL.bits + k];
    for (size_t k = 0; k < MODEL.bits; ++k) {
        key = hash(key, (digits << 1) >> k & 1);
        value = value << 1 | ((digits >> k ^ key >> 31) & 1);
    }
    return ldexp(value + (hash(key, digits) + 0.5) / 4294967296.0, -(int)MODEL.bits);
}

/* One of the two standard normal numbers of Box and Muller. */
static double normal(double radial, double angular, size_t which) {
    return sqrt(-2 * log(radial)) * sin(6.283185307179586 * (angular + 0.25 * (double)which));
}

/* A network's outputs at a draw of its parameters, at the opposite one, or with no sign at their
 * means. Given its inputs, a layer's outputs are independent Gaussians. The last layer's are not
 * drawn: half their variance is added to `own`. */
static void draw(const double *x, double sign, uint32_t key, double *y, double *own, double *work) {
    const Net *net = &MODEL.members[0].net;
    Slot in = slot_of(net, 0, work), out = slot_of(net, 1, work);
    copy(X, x, in.mean);
    memset(in.var, 0, sizeof(double) * net->widest);
    for (size_t k = 0; k < net->n_layers; ++k) {
        const Layer *f = &net->layers[k];
        if (f->kind == DENSE) dense(f, in, out, sign != 0);
        for (size_t j = 0; j < f->n_out; ++j) {
            in.mean[j] = f->kind == DENSE ? out.mean[j] : function(f, in.mean[j]).mean;
            if (sign == 0 || !f->v) continue;
            key = hash(key, j);
            if (k + 1 == net->n_layers) own[j] += out.var[j] / 2;
            else in.mean[j] += sign * sqrt(out.var[j])
                               * normal((key + 0.5) / 4294967296.0, hash(key, 0) / 4294967296.0, 0);
        }
    }
    copy(Y, in.mean, y);
}

/* Each output is its control, which is linear in the standard normal point u, plus two terms: what
 * the inputs add to that at the mean parameters, and what the parameters' uncertainty adds. */
typedef struct {
    const double *mean;
    double *root, *slopes;                   /* (X, X) and (Y, X) */
    double *u, *x;                           /* (X) */
    double *centre, *y, *control, *spread, *own; /* (Y) */
    size_t n[2];
    double *sums[2];                  /* (REPLICATES, 2, Y): first and second moments */
    double *products[2], *crosses[2]; /* (Y, Y) and (Y, X) */
} Cubature;

/* The outputs at u and the mean parameters, less the centre. */
static void evaluate(Cubature *c, double *y, double *work) {
    multiply(1, X, X, c->u, 0, 1, c->root, c->x);
    for (size_t i = 0; i < X; ++i) c->x[i] += c->mean[i];
    if (MODEL.is_network) draw(c->x, 0, 0, y, NULL, work);
    else moments(c->x, y, NULL, work);
    for (size_t j = 0; j < Y; ++j) y[j] -= c->centre[j];
}

/* What the calibration adds to a network's variance at x. */
static void add_calibration(const double *x, double *var, size_t step, double *work) {
    Scratch s = combine(&MODEL, x, 1, work);
    for (size_t j = 0; j < Y; ++j) var[j * step] += s.var[j] - s.vars[j];
}

static void evaluate_uncertainty(Cubature *c, uint32_t key, double *work) {
    evaluate(c, c->control, work);
    if (!MODEL.is_network) {
        moments(c->x, c->y, c->own, work);
        copy(Y, c->control, c->y);
        return;
    }
    if (MODEL.is_calibrated) add_calibration(c->x, c->own, 1, work);
    draw(c->x, 1, key, c->y, c->own, work);
    draw(c->x, -1, key, c->spread, c->own, work);
    for (size_t j = 0; j < Y; ++j) {
        c->spread[j] = (c->y[j] - c->spread[j]) / 2;
        c->y[j] -= c->spread[j] + c->centre[j];
    }
}

static void grow(Cubature *c, int term, size_t n, double *work) {
    const double *y = c->y, *control = c->control, *spread = c->spread;
    for (size_t k = c->n[term]; k < n; ++k) {
        uint32_t key = hash((uint32_t)term, k % REPLICATES);
        double *sums = c->sums[term] + k % REPLICATES * 2 * Y, radial = 1, angular = 0;
        for (size_t i = 0; i < X; ++i) {
            if (i % 2 == 0) radial = sobol(k / REPLICATES, i, hash(key, i));
            if (i % 2 == 0) angular = sobol(k / REPLICATES, i + 1, hash(key, i + 1));
            c->u[i] = normal(radial, angular, i % 2);
        }
        memset(c->spread, 0, sizeof(double) * 2 * Y);
        if (term == INPUTS) {
            evaluate(c, c->y, work);
            multiply(Y, 1, X, c->slopes, X, 1, c->u, c->control);
        } else {
            evaluate_uncertainty(c, hash(2, k), work);
        }
        for (size_t j = 0; j < Y; ++j) {
            for (size_t i = 0; i < Y; ++i) {
                double product = y[i] * y[j] - control[i] * control[j] + spread[i] * spread[j];
                if (i == j) sums[Y + j] += product += c->own[j];
                c->products[term][j * Y + i] += product;
            }
            sums[j] += y[j] - control[j];
            for (size_t i = 0; i < X; ++i) c->crosses[term][j * X + i] += (y[j] - control[j]) * c->u[i];
        }
    }
    c->n[term] = n;
}

/* Each term's squared error, of the worst mean or std and over that std, at Student's 98% point.
 * The means' distances from the centre are left in `y`. */
static void measure(Cubature *c, double *errors) {
    errors[INPUTS] = errors[PARAMETERS] = 0;
    for (size_t j = 0; j < Y; ++j) {
        double averages[2][2] = {{0, 0}, {0, 0}}, var = 0, std;
        for (size_t k = 0; k < 4 * REPLICATES; ++k)
            if (c->n[k % 2])
                averages[k % 2][k / 2 % 2] += c->sums[k % 2][k / 2 * Y + j] / (double)c->n[k % 2];
        c->y[j] = averages[INPUTS][0] + averages[PARAMETERS][0];
        for (size_t i = 0; i < X; ++i) var += c->slopes[j * X + i] * c->slopes[j * X + i];
        var += averages[INPUTS][1] + averages[PARAMETERS][1] - c->y[j] * c->y[j];
        std = sqrt(positive(var)) + 1e-9 * fabs(c->centre[j]) + 1e-150;
        for (int term = 0; term < 2 && c->n[term]; ++term) {
            double of_mean = 0, of_std = 0, share = REPLICATES / (double)c->n[term], error;
            for (size_t r = 0; r < REPLICATES; ++r) {
                double first = c->sums[term][2 * r * Y + j] * share - averages[term][0];
                double second = c->sums[term][(2 * r + 1) * Y + j] * share - averages[term][1];
                of_mean += pow(first / std, 2);
                of_std += pow((second / 2 - c->y[j] * first) / std / std, 2);
            }
            error = 2.6 * 2.6 * fmax(of_mean, of_std) / (REPLICATES * (REPLICATES - 1));
            errors[term] = fmax(errors[term], error);
        }
    }
}

/* Returns whether the tolerance was reached. The input's root lies after the model's scratch. */
static int propagate_points(const double *mean, double *mean_out, double *cov, double *cross,
                            double *work) {
    const size_t y = Y, tally = y * (2 * REPLICATES + y + X);
    const double allowed = MODEL.tolerance * MODEL.tolerance;
    double errors[2];
    Cubature c;
    c.mean = mean, c.root = work + WORK, c.u = c.root + (size_t)X * X, c.x = c.u + X;
    c.centre = c.x + X, c.y = c.centre + y, c.control = c.y + y, c.spread = c.control + y;
    c.own = c.spread + y, c.slopes = c.own + y;
    memset(c.u, 0, sizeof(double) * (2 * X + y * (5 + X) + 2 * tally));
    for (int term = 0; term < 2; ++term) {
        c.n[term] = 0, c.sums[term] = c.slopes + y * X + (size_t)term * tally;
        c.products[term] = c.sums[term] + 2 * REPLICATES * y;
        c.crosses[term] = c.products[term] + y * y;
    }
    evaluate(&c, c.y, work);
    copy(Y, c.y, c.centre);
    for (size_t i = 0; i < X; ++i) {
        c.u[i] = 1, evaluate(&c, c.y, work);
        c.u[i] = -1, evaluate(&c, c.control, work);
        c.u[i] = 0;
        for (size_t j = 0; j < Y; ++j) c.slopes[j * X + i] = (c.y[j] - c.control[j]) / 2;
    }
    grow(&c, INPUTS, 64 * REPLICATES, work);
    if (MODEL.is_uncertain) grow(&c, PARAMETERS, 4 * REPLICATES, work);
    for (measure(&c, errors); errors[INPUTS] + errors[PARAMETERS] > allowed; measure(&c, errors)) {
        /* A point of the parameters' term costs about ten of the other. */
        int term = errors[PARAMETERS] * (double)c.n[INPUTS] > errors[INPUTS] * 10 * (double)c.n[PARAMETERS];
        if (c.n[term] == (size_t)REPLICATES << MODEL.bits) break;
        grow(&c, term, 2 * c.n[term], work);
    }
    for (size_t j = 0; j < Y; ++j) {
        double shares[2] = {1.0 / (double)c.n[INPUTS], 1.0 / fmax((double)c.n[PARAMETERS], 1)};
        mean_out[j] = c.centre[j] + c.y[j];
        multiply(Y, 1, X, c.slopes, X, 1, c.slopes + j * X, cov + j * y);
        for (size_t i = 0; i < Y; ++i)
            cov[j * y + i] += shares[0] * c.products[0][j * y + i]
                              + shares[1] * c.products[1][j * y + i] - c.y[i] * c.y[j];
        for (size_t i = 0; i < X; ++i)
            c.u[i] = c.slopes[j * X + i] + shares[0] * c.crosses[0][j * X + i]
                     + shares[1] * c.crosses[1][j * X + i];
        multiply(1, X, X, c.u, 0, 1, c.root, c.x);
        for (size_t i = 0; i < X; ++i) cross[i * y + j] = c.x[i];
    }
    if (status(y * y, cov)) return 0;
    /* Outputs that nearly determine each other may be short of semi-definite. */
    square_root(Y, cov, c.products[0], c.y);
    multiply(Y, Y, Y, c.products[0], 1, Y, c.products[0], cov);
    return errors[INPUTS] + errors[PARAMETERS] <= allowed;
}

static int propagate(const double *mean, const double *cov, double *mean_out, double *cov_out,
                     double *cross_cov, double *work) {
    int reached = 1, varies = 0;
    if (Y > MOST_PROPAGATED && !MODEL.is_network) return 4;
    if (!is_covariance(cov, work + WORK, work + WORK + (size_t)X * X)) return 2;
    if (input_status(mean)) return 1;
    for (size_t k = 0; k < MODEL.n_codes; ++k)
        if (cov[(size_t)MODEL.codes[2 * k] * (X + 1)] > 0) return 2;
    for (size_t i = 0; i < X; ++i) varies |= cov[i * X + i] > 0;
    if (MODEL.by_layers >> varies & 1) {
        propagate_layers(&MODEL.members[0].net, mean, cov, mean_out, cov_out, cross_cov, work);
        add_calibration(mean, cov_out, Y + 1, work);
    } else {
        reached = propagate_points(mean, mean_out, cov_out, cross_cov, work);
    }
    return status(Y, mean_out) | status((size_t)Y * Y, cov_out) ? 1 : reached ? 0 : 3;
}
