"""The method in plain NumPy, written for clarity, for the kernels to be compared with."""

import numpy as np
from scipy.special import erfcx, expit, ndtr

import tagi_cy as tg

NODES, WEIGHTS = np.polynomial.legendre.leggauss(24)
# Pieces of the standard normal's range, and offsets that resolve a kink or GELU's curve.
EDGES = np.linspace(-12, 12, 13)
BREAKS = np.array([-9, -3, -1, 0, 1, 3, 9])
SMOOTH = {
    tg.Tanh: lambda z: (np.tanh(z), 1 - np.tanh(z) ** 2),
    tg.Sigmoid: lambda z: (expit(z), expit(z) * expit(-z)),
    tg.Softplus: lambda z: (np.logaddexp(0, z), expit(z)),
    tg.SiLU: lambda z: (z * expit(z), expit(z) * (1 + z * expit(-z))),
    tg.Sine: lambda z: (np.sin(z), np.cos(z)),
}


def pdf(a):
    return np.exp(-0.5 * a * a) / np.sqrt(2 * np.pi)


def normal_rule(breaks):
    """Nodes and weights for E[g(U)], U standard normal, with g smooth between the breaks."""
    edges = np.unique(np.clip(np.concatenate([EDGES, np.ravel(breaks)]), -12, 12))
    half = np.diff(edges)[:, None] / 2
    nodes = (edges[:-1, None] + half * (1 + NODES)).ravel()
    return nodes, (half * WEIGHTS).ravel() * pdf(nodes)


def function(layer, z):
    """An activation's value and derivative."""
    if type(layer) in SMOOTH:
        return SMOOTH[type(layer)](z)
    if isinstance(layer, tg.GELU):
        return z * ndtr(z), ndtr(z) + z * pdf(z)
    slope = np.where(z > 0, 1.0, getattr(layer, "slope", 0.0))
    return slope * z, slope


def smoothed(layer, m, v):
    """E[f(Z)] for Z ~ N(m, v)."""
    t = np.sqrt(v + isinstance(layer, tg.GELU))
    if t == 0:
        return function(layer, m)[0]
    slope = getattr(layer, "slope", 0.0)
    a = np.clip(m / t, -50, 50)
    return slope * m + (1 - slope) * (m * ndtr(a) + v / t * pdf(a))


def pair_covariance(layer, m1, m2, s1, s2, r):
    """cov(f(Z1), f(Z2)): integrate over Z1, with Z2's conditional mean in closed form."""
    left = s2 * s2 * (1 - r) * (1 + r)
    breaks = [(BREAKS - m1) / s1]
    if r:
        breaks += [(BREAKS * np.sqrt(left + isinstance(layer, tg.GELU)) - m2) / (r * s2)]
    u, w = normal_rule(breaks)
    first = function(layer, m1 + s1 * u)[0]
    second = smoothed(layer, m2 + r * s2 * u, left)
    return w @ ((first - w @ first) * (second - w @ second))


@np.vectorize(excluded={0}, otypes=[float] * 3)
def integrated_moments(layer, m, v):
    if v == 0:
        return function(layer, m)[0], 0.0, function(layer, m)[1]
    u, w = normal_rule((BREAKS - m) / np.sqrt(v))
    value, slope = function(layer, m + np.sqrt(v) * u)
    return w @ value, w @ (value - w @ value) ** 2, w @ slope


def activate(layer, rule, m, v):
    """The mean, variance and gain of each unit."""
    if rule == "exact":
        return integrated_moments(layer, m, v)
    if rule == "linear":
        value, slope = function(layer, m)
        return value, slope**2 * v, slope
    alpha = -m / np.sqrt(v)  # the paper's equation 6
    omega = ndtr(-alpha)
    beta = np.sqrt(2 / np.pi) / erfcx(alpha / np.sqrt(2))
    kappa = 1 + alpha * beta - beta**2
    truncated = m + beta * np.sqrt(v)
    var = omega * kappa * v + omega * (1 - omega) * truncated**2
    return omega * truncated, var, np.sqrt(omega * kappa)


def parameters(layer):
    names = "weight_mean", "weight_var", "bias_mean", "bias_var"
    return [np.array(getattr(layer, name), dtype=float) for name in names]


def forward(net, m, s=0.0):
    """Diagonal mode: (mean, variance, gain) of the input and after every layer."""
    states = [(m, s + np.zeros_like(m), None)]
    for layer in net.layers:
        m, s, _ = states[-1]
        if isinstance(layer, tg.Linear):
            w, v, b, c = parameters(layer)
            states.append((m @ w.T + b, (m**2 + s) @ v.T + s @ (w**2).T + c, None))
        else:
            states.append(activate(layer, net.rule, m, s))
    return states


def step(net, x, y, noise_var):
    """Every Linear layer's parameters after one batch."""
    states = forward(net, x)
    m, s, _ = states[-1]
    dm, dv = (y - m) / (s + noise_var), 1 / (s + noise_var)
    explained, length, sums = np.sum(dm * (y - m)), np.sum(noise_var * dm**2), []
    for index, layer in reversed(list(enumerate(net.layers))):
        if isinstance(layer, tg.Linear):
            w, v, b, c = parameters(layer)
            a = states[index][0]
            sums[:0] = [(w, v, dm.T @ a, dv.T @ a**2), (b, c, dm.sum(axis=0), dv.sum(axis=0))]
            dm, dv = dm @ w, dv @ w**2
        else:
            dm, dv = dm * states[index + 1][2], dv * states[index + 1][2] ** 2
    length += sum(np.sum(var * gradient**2) for _, var, gradient, _ in sums)
    damping, result = explained / max(explained, 2 * length - explained), []
    for mean, var, gradient, curvature in sums:
        u = var * curvature * min(1, 4 * damping)
        result.append(mean + damping * var * gradient / np.maximum(u, 1))
        result.append(np.where(u <= 0.5, var * (1 - u), var / (4 * np.maximum(u, 0.5))))
    return result


def propagate(net, rule, m, cov, uncertain=True):
    """Full mode for one point: the mean, covariance and cross-covariance with the input."""
    cross = cov
    for layer in net.layers:
        var = np.diag(cov)
        if isinstance(layer, tg.Linear):
            w, v, b, c = parameters(layer)
            cov = w @ cov @ w.T + uncertain * np.diag(v @ (m**2 + var) + c)
            m, cross = w @ m + b, cross @ w.T
            continue
        mean, var_out, gain = activate(layer, rule, m, var)
        std, result = np.sqrt(var), np.outer(gain, gain) * cov
        for i, j in zip(*np.tril_indices(len(m) * (rule == "exact"), -1), strict=True):
            r = np.clip(cov[i, j] / (std[i] * std[j]), -1, 1)
            result[i, j] = result[j, i] = pair_covariance(layer, m[i], m[j], std[i], std[j], r)
        np.fill_diagonal(result, var_out)
        m, cov, cross = mean, result, cross * gain
    return m, cov, cross


def windows(x, layer, fill):
    """(n, channels, height, width, down, across)."""
    size, stride, pad = (
        np.broadcast_to(layer.settings()[name], 2) for name in ("kernel_size", "stride", "padding")
    )
    padded = np.pad(x, [(0, 0), (0, 0), [pad[0]] * 2, [pad[1]] * 2], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, size, (2, 3))
    return views[:, :, :: stride[0], :: stride[1]]


def by_channel(vector, x):
    return np.reshape(vector, (-1, *[1] * (x.ndim - 2)))


def weigh(layer, x, weights, biases=0.0):
    """A layer's product, with other weights than its own."""
    if isinstance(layer, tg.Conv2d):
        product = np.einsum("nchwij,ocij->nohw", windows(x, layer, 0), weights, optimize=True)
    else:
        product = x * by_channel(weights, x) if weights.ndim == 1 else x @ weights.T
    return product + by_channel(biases, product)


def image_moments(layers, m, s):
    """Diagonal mode under the linear rule, for every kind of layer."""
    for layer in layers:
        if isinstance(layer, tg.BatchNorm):
            spread = by_channel(layer.running_var, m) + 1e-5
            m, s = (m - by_channel(layer.running_mean, m)) / np.sqrt(spread), s / spread
        if isinstance(layer, tg.Linear | tg.Conv2d | tg.BatchNorm):
            w, v, b, c = parameters(layer)
            m, s = weigh(layer, m, w, b), weigh(layer, m**2 + s, v, c) + weigh(layer, s, w**2)
        elif isinstance(layer, tg.Flatten):
            m, s = m.reshape(len(m), -1), s.reshape(len(m), -1)
        elif isinstance(layer, tg.AvgPool2d):
            m, s = windows(m, layer, 0).mean(axis=(4, 5)), windows(s, layer, 0)
            s = s.mean(axis=(4, 5)) / np.prod(s.shape[4:])
        elif isinstance(layer, tg.MaxPool2d):
            m, s = (
                a.reshape(*a.shape[:4], -1)
                for a in (windows(m, layer, -np.inf), windows(s, layer, 0))
            )
            m, s = (np.take_along_axis(a, m.argmax(-1)[..., None], -1)[..., 0] for a in (m, s))
        elif isinstance(layer, tg.Residual):
            m, s = np.add(image_moments(layer.layers, m, s), image_moments(layer.shortcut, m, s))
        else:
            m, s, _ = activate(layer, "linear", m, s)
    return m, s
