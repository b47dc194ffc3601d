/* ---- Activations ---- */

enum { RECTIFIER, GELU, SINE, EXPONENTIAL, SIGMOID, TANH, SOFTPLUS, SILU, ELU, FORMULA, DENSE };
enum { ADDS = -1, MULTIPLIES = -2, DIVIDES = -3, MOST_STEPS = 16 };
enum { LINEAR, LAMBDA, EXACT };
enum { TERMS = 512, MOST_NODES = 8192 };

/* A dense layer has means w and variances v, of (n_in + 1, n_out) with the biases last; v may be
 * NULL. A formula has n_rows steps in w: what each does, and for both its operands the step that
 * gives it, a scale and a shift. The logistic function is the sum of p Phi(z/s) over n_rows pairs
 * (p, s) in w. */
typedef struct {
    int kind;
    size_t n_in, n_out, n_rows;
    double slope, scale;
    const double *w, *v;
} Layer;

typedef struct {
    double mean, var, gain;
} Unit;

/* 1 if a number is not finite. It reads the exponent's bits, since under -ffast-math isfinite is
 * always true. */
static int status(size_t n, const double *values) {
    for (size_t i = 0; i < n; ++i) {
        uint64_t bits;
        memcpy(&bits, values + i, sizeof bits);
        if ((bits >> 52 & 0x7FF) == 0x7FF) return 1;
    }
    return 0;
}

static double pdf(double a) { return 0.3989422804014327 * exp(-0.5 * a * a); }
static double cdf(double a) { return 0.5 * erfc(-0.7071067811865476 * a); }
static double clip(double x, double bound) { return x < -bound ? -bound : x > bound ? bound : x; }
static double positive(double x) { return x < 0 ? 0 : x; }

static Unit function(const Layer *f, double z);

static Unit formula(const Layer *f, double z) {
    Unit at[MOST_STEPS + 1];
    Layer inner = *f;
    at[0].mean = z, at[0].var = 0, at[0].gain = 1;
    for (size_t k = 0; k < f->n_rows; ++k) {
        const double *step = f->w + 7 * k;
        double x = step[2] * at[(int)step[1]].mean + step[3], dx = step[2] * at[(int)step[1]].gain;
        double y = step[5] * at[(int)step[4]].mean + step[6], dy = step[5] * at[(int)step[4]].gain;
        Unit u = {x + y, 0, dx + dy};
        inner.kind = (int)step[0];
        if (inner.kind == MULTIPLIES) u.mean = x * y, u.gain = dx * y + dy * x;
        if (inner.kind == DIVIDES) u.mean = x / y, u.gain = (dx - dy * u.mean) / y;
        if (inner.kind >= 0) u = function(&inner, x), u.gain *= dx;
        at[k + 1] = u;
    }
    return at[f->n_rows];
}

static Unit function(const Layer *f, double z) {
    Unit u = {0, 0, 0};
    if (f->kind == FORMULA) {
        u = formula(f, z);
    } else if (f->kind == EXPONENTIAL) {
        u.mean = u.gain = exp(z);
    } else if (f->kind == ELU) {
        u.gain = z > 0 ? f->scale : f->slope * exp(z);
        u.mean = z > 0 ? f->scale * z : u.gain - f->slope;
    } else if (f->kind == RECTIFIER) {
        u.gain = z > 0 ? 1 : f->slope;
        u.mean = u.gain * z;
    } else if (f->kind == GELU) {
        double p = cdf(z);
        u.mean = z * p;
        u.gain = p + z * pdf(z);
    } else if (f->kind == SINE) {
        u.mean = sin(z);
        u.gain = cos(z);
    } else if (f->kind == TANH) {
        u.mean = tanh(z);
        u.gain = 1 - u.mean * u.mean;
    } else {
        double tail = exp(-fabs(z)), s = (z > 0 ? 1 : tail) / (1 + tail);
        double slope = tail / ((1 + tail) * (1 + tail));
        u.mean = f->kind == SIGMOID ? s : f->kind == SILU ? z * s : positive(z) + log1p(tail);
        u.gain = f->kind == SIGMOID ? slope : f->kind == SILU ? s + z * slope : s;
    }
    return u;
}

/* Two rectifiers' or GELUs' covariance, less c times their gains. Its second derivative in c is
 * E[f''(z1) f''(z2)] (Price), which is integrated twice by the tanh-sinh rule, in asin(r). */
static double curved_part(const Layer *f, double m1, double v1, double m2, double v2, double c) {
    double g = f->kind == GELU, t1 = sqrt(v1 + g), t2 = sqrt(v2 + g), total = 0;
    if (c == 0 || t1 * t2 == 0) return 0;
    double a = clip(m1 / t1, 39), b = clip(m2 / t2, 39) * (c < 0 ? -1 : 1);
    double end = asin(clip(fabs(c) / (t1 * t2), 1)), g1 = g / (t1 * t1), g2 = g / (t2 * t2);
    for (int k = -48; k <= 48; ++k) {
        double e = exp(k / 16.0), odds = exp(1.5707963267948966 * (e - 1 / e));
        double left = end / (1 + odds), angle = end - left;
        double weight = left * odds / (1 + odds) * 1.5707963267948966 * (e + 1 / e) / 16;
        double s = sin(angle), q = cos(angle) * cos(angle), factor = 1;
        if (g) {
            double x = (a - s * b) / q, y = (b - s * a) / q, xx = x * x - 1 / q, yy = y * y - 1 / q;
            factor += g1 * g2 * (xx * yy + (4 * x * y + 2 * s / q) * s / q) - g1 * xx - g2 * yy;
        }
        total += weight * 2 * cos(end - left / 2) * sin(left / 2) * factor
                 * exp(-0.5 * (a - b) * (a - b) / q - a * b / (1 + s));
    }
    return (1 - f->slope) * (1 - f->slope) * t1 * t2 * total / 6.283185307179586;
}

/* A logistic function's mean and gain and, if `series` is given, the coefficients d such that
 * two units of correlation r have the covariance sum r^(k+1) d1[k] d2[k]. */
static Unit logistic(const Layer *f, double m, double v, double *series) {
    int steps = f->kind <= TANH, smooth = f->kind == SILU;
    Unit u = {f->kind == TANH ? -1.0 : 0.0, 0, 0};
    for (int k = 0; series && k < TERMS; ++k) series[k] = 0;
    for (size_t i = 0; i < f->n_rows; ++i) {
        double p = f->w[2 * i] * (f->kind == TANH ? 2 : 1);
        double g = f->w[2 * i + 1] * f->w[2 * i + 1] * (f->kind == TANH ? 0.25 : 1);
        double t = sqrt(v + g), a = clip(m / t, 39), rho = sqrt(v) / t;
        double older = pdf(a), newer = older * a * rho, power = 1;
        u.mean += p * (steps ? cdf(a) : m * cdf(a) + (smooth ? v : v + g) / t * older);
        u.gain += p * (steps ? older / t : cdf(a) + smooth * g * a * older / (t * t));
        for (int k = 2; series && k <= TERMS && (power *= rho) > 1e-15; ++k) {
            double high = rho * (a * newer - rho * sqrt(k - 1.0) * older) / sqrt(1.0 * k);
            series[k - 1] += steps ? p * rho * newer / sqrt(1.0 * k)
                                   : p * (v * older / sqrt(k * (k - 1.0)) - smooth * g * high) / t;
            older = newer;
            newer = high;
        }
    }
    if (series) series[0] = sqrt(v) * u.gain;
    return u;
}

/* The trapezoidal rule's spacing in stds, for a function as smooth as tanh. */
static double node_spacing(double v) {
    return status(1, &v) ? 1 : fmax(1 / sqrt(1.8 + v / 0.09), 7.5 / MOST_NODES);
}

/* A formula's moments. The variance lies between v E[f']^2 and v E[f'^2], which meet when it is too
 * small for the sums to show. */
static Unit integrated(const Layer *f, double m, double v) {
    double spacing = node_spacing(v), centre = function(f, m).mean, slopes = 0;
    Unit u = {0, 0, 0};
    for (int reach = (int)(7.5 / spacing), k = -reach; k <= reach; ++k) {
        Unit at = function(f, m + sqrt(v) * k * spacing);
        double weight = spacing * pdf(k * spacing), change = at.mean - centre;
        u.mean += weight * change, u.var += weight * change * change;
        u.gain += weight * at.gain, slopes += weight * at.gain * at.gain;
    }
    u.var = fmin(fmax(u.var - u.mean * u.mean, v * u.gain * u.gain), v * slopes);
    u.mean += centre;
    return u;
}

/* d[k] = s E[f' h_k]/sqrt(k + 1), with h the normalised Hermite polynomials. */
static void formula_series(const Layer *f, double m, double v, double *series) {
    double std = sqrt(v);
    int terms = status(1, &v) ? 1 : (int)fmin(8 + std * (16 + 40 * std), TERMS);
    double spacing = 1 / (1 / node_spacing(v) + sqrt(1.0 * terms) / 6.28);
    memset(series, 0, sizeof(double) * TERMS);
    for (int reach = (int)(9.5 / spacing), node = -reach; node <= reach; ++node) {
        double t = node * spacing, older = 0;
        double newer = std * spacing * pdf(t) * function(f, m + std * t).gain;
        for (int k = 0; k < terms; ++k) {
            double next = (t * newer - sqrt(1.0 * k) * older) / sqrt(k + 1.0);
            series[k] += newer / sqrt(k + 1.0);
            older = newer, newer = next;
        }
    }
}

/* E[exp(k z); z < 0]. Far in the tail it is pdf(a) times Mills' ratio. */
static double partial(double m, double v, int k) {
    double a = clip(m / sqrt(v), 39), b = a + k * sqrt(v), r = 1 / (b * b);
    if (b > 35) return pdf(a) / b * (1 - r * (1 - r * (3 - r * (15 - r * 105))));
    return exp(k * (m + 0.5 * k * v)) * cdf(-b);
}

/* An ELU's moments. Its variance is that of f + alpha, within the bounds of `integrated`, and where
 * that would cancel, a leaky rectifier's. */
static Unit exponential_linear(const Layer *f, double m, double v) {
    double a = clip(m / sqrt(v), 39), p = cdf(a), excess = m * p + sqrt(v) * pdf(a);
    double scale = f->scale, alpha = f->slope, first = partial(m, v, 1), second = partial(m, v, 2);
    double rise = scale * excess + alpha * (p + first), ramp = a * p + pdf(a);
    double slope = alpha * exp(fmin(m, 0)), jump = scale - slope;
    Unit u = {scale * excess + alpha * (first - cdf(-a)), 0, scale * p + alpha * first};
    u.var = scale * scale * (m * excess + v * p) - rise * rise
            + alpha * (2 * scale * excess + alpha * (p + second));
    if (v < 1e-10) u.var = v * (slope * (slope + 2 * jump * p) + jump * jump * (p + ramp * (a - ramp)));
    u.var = fmin(fmax(u.var, v * u.gain * u.gain), v * (scale * scale * p + alpha * alpha * second));
    return u;
}

/* With q[k] = pdf(a) h_k(-a), e[k] = E[exp(z) h_k; z < 0] = (s e[k-1] - q[k-1])/sqrt(k). That magnifies
 * errors up to k = v, so for a wide unit it runs outwards from there, and the solution without q
 * is projected out. */
static void elu_series(const Layer *f, double m, double v, double *e) {
    double std = sqrt(v), a = clip(m / std, 39), q[TERMS], bare[TERMS], overlap = 0, length = 0;
    int peak = !status(1, &v) && v > 25 ? (int)fmin(v, TERMS - 1) : 0;
    q[0] = pdf(a), q[1] = -a * q[0];
    for (int k = 2; k < TERMS; ++k) q[k] = (-a * q[k - 1] - sqrt(k - 1.0) * q[k - 2]) / sqrt(1.0 * k);
    e[peak] = peak ? 0 : partial(m, v, 1), bare[peak] = peak > 0;
    for (int k = peak; k > 0; --k)
        e[k - 1] = (sqrt(1.0 * k) * e[k] + q[k - 1]) / std, bare[k - 1] = bare[k] * sqrt(1.0 * k) / std;
    for (int k = peak + 1; k < TERMS; ++k)
        e[k] = (std * e[k - 1] - q[k - 1]) / sqrt(1.0 * k), bare[k] = bare[k - 1] * std / sqrt(1.0 * k);
    for (int k = 0; k < TERMS; ++k) overlap += bare[k] * e[k], length += bare[k] * bare[k];
    for (int k = 1; k < TERMS; ++k) {
        double below = peak ? e[k] - overlap / length * bare[k] : e[k];
        e[k] = std * (f->scale * q[k - 1] / sqrt(1.0 * k) + f->slope * below) / sqrt(k + 1.0);
    }
    e[0] = std * (f->scale * cdf(a) + f->slope * partial(m, v, 1));
}

/* Of a family from SIGMOID on, and a unit that has a variance. */
static void expand(const Layer *f, double m, double v, double *series) {
    if (f->kind == FORMULA) formula_series(f, m, v, series);
    else if (f->kind == ELU) elu_series(f, m, v, series);
    else logistic(f, m, v, series);
}

static double sum_series(const double *a, const double *b, double r) {
    double total = 0;
    for (int k = TERMS; k-- > 0;) total = (total + a[k] * b[k]) * r;
    return total;
}

static double sine_covariance(double m1, double v1, double m2, double v2, double c) {
    double size = fabs(c), top = 0.5 * exp(size - 0.5 * (v1 + v2)), lost = expm1(-size);
    return top * (lost * lost * sin(m1) * sin(m2)
                  - (c < 0 ? -1 : 1) * expm1(-2 * size) * cos(m1) * cos(m2));
}

/* A Gaussian unit through the activation. Its variance is left out unless `spread` is set. */
static Unit activate(const Layer *f, int rule, double m, double v, int spread) {
    Unit u = {0, 0, 0};
    if (rule == LINEAR || v == 0) {
        u = function(f, m);
        u.var = v * u.gain * u.gain;
    } else if (f->kind == RECTIFIER) {
        double std = sqrt(v), a = clip(m / std, 39), b = fabs(a), jump = 1 - f->slope;
        double tail = cdf(-b), density = pdf(a), excess = density - b * tail;
        double p = a > 0 ? 1 - tail : tail;
        u.mean = f->slope * m + jump * (positive(m) + std * excess);
        u.var = v * (f->slope * (f->slope + 2 * jump * p)
                     + jump * jump * (positive(tail - excess * (b + excess)) + (p - tail)));
        u.gain = f->slope + jump * p;
        if (rule == LAMBDA) u.gain = p > 0 ? sqrt(positive(p - density * (a + density / p))) : 0;
    } else if (f->kind == GELU) {
        double t = sqrt(v + 1), a = clip(m / t, 39), p = cdf(a), density = pdf(a);
        u.mean = m * p + v / t * density;
        u.gain = p + a * density / (v + 1);
        if (spread) u.var = v * u.gain * u.gain + curved_part(f, m, v, m, v, v);
    } else if (f->kind == SINE) {
        u.mean = exp(-0.5 * v) * sin(m);
        u.gain = exp(-0.5 * v) * cos(m);
        u.var = sine_covariance(m, v, m, v, v);
    } else if (f->kind == EXPONENTIAL) {
        u.mean = u.gain = exp(m + 0.5 * v);
        u.var = u.mean * (u.mean * expm1(v));
    } else if (f->kind >= ELU) {
        u = f->kind == ELU ? exponential_linear(f, m, v) : integrated(f, m, v);
    } else if (f->kind <= TANH && v > 0.01) {
        u = logistic(f, m, v, NULL);
        u.var = fmax((f->kind == TANH ? 1 : u.mean) - u.gain - u.mean * u.mean, v * u.gain * u.gain);
    } else {
        double series[TERMS];
        u = logistic(f, m, v, spread ? series : NULL);
        if (spread) u.var = sum_series(series, series, 1);
    }
    return u;
}

/* The derivatives of the activated unit's mean and variance by m and by v. A smooth function's are
   integrals, by the trapezoidal rule. */
static void differentiate(const Layer *f, double m, double v, Unit u, double *partials) {
    double std = sqrt(v), sums[4] = {0, 0, 0, 0};
    if (f->kind == RECTIFIER) {
        double a = clip(m / std, 39), p = cdf(a), jump = 1 - f->slope, kink = jump * pdf(a);
        sums[0] = f->slope + jump * p;
        sums[1] = kink;
        sums[2] = std * (f->slope * kink + jump * jump * (a * p + pdf(a)) * (1 - p));
        sums[3] = std * (f->slope * f->slope + jump * (1 + f->slope) * p) - kink * u.mean;
    } else if (f->kind == EXPONENTIAL) {
        sums[0] = u.mean, sums[1] = std * u.mean;
        sums[2] = u.var, sums[3] = std * (2 * u.var + u.mean * u.mean);
    } else if (f->kind == ELU) {
        double a = clip(m / std, 39), steps = f->scale * f->scale * cdf(a), alpha = f->slope;
        double first = alpha * partial(m, v, 1), second = alpha * alpha * partial(m, v, 2);
        sums[0] = u.gain, sums[1] = (f->scale - alpha) * pdf(a) + std * first;
        sums[2] = m * steps + f->scale * f->scale * std * pdf(a) + second - alpha * first
                  - u.mean * u.gain;
        sums[3] = std * (steps + 2 * second - alpha * first) - u.mean * sums[1];
    } else {
        double stride = node_spacing(v), centre = function(f, m).gain;
        for (int reach = (int)(7.5 / stride), k = -reach; k <= reach; ++k) {
            double t = k * stride, weight = stride * pdf(t);
            Unit at = function(f, m + std * t);
            sums[0] += weight * at.gain;
            sums[1] += weight * (at.gain - centre) * t;
            sums[2] += weight * (at.mean - u.mean) * (at.gain - centre);
            sums[3] += weight * (at.mean - u.mean) * at.gain * t;
        }
    }
    partials[0] = sums[0];
    partials[1] = sums[1] / (2 * std);
    partials[2] = 2 * sums[2];
    partials[3] = sums[3] / std;
}
