"""The method in plain NumPy, written for clarity, for the kernels to be compared with."""

import functools

import numpy as np
from scipy import ndimage
from scipy.special import erfcx, expit, ndtr

import tagi_cy as tg

NODES, WEIGHTS = np.polynomial.legendre.leggauss(24)
# Pieces of the standard normal's range, and offsets that resolve a kink or GELU's curve.
EDGES = np.linspace(-12, 12, 13)
BREAKS = np.array([-30, -9, -3, -1, 0, 1, 3, 9])
SMOOTH = {
    tg.Tanh: lambda z: (np.tanh(z), 1 - np.tanh(z) ** 2),
    tg.Sigmoid: lambda z: (expit(z), expit(z) * expit(-z)),
    tg.Softplus: lambda z: (np.logaddexp(0, z), expit(z)),
    tg.SiLU: lambda z: (z * expit(z), expit(z) * (1 + z * expit(-z))),
    tg.Sine: lambda z: (np.sin(z), np.cos(z)),
    tg.Mish: lambda z: (z * (t := np.tanh(np.logaddexp(0, z))), t + z * (1 - t * t) * expit(z)),
    tg.TanhGELU: lambda z: by_complex_step(
        lambda z: z / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))), z
    ),
}


def by_complex_step(formula, z):
    value = formula(z + 1e-100j)
    return value.real, value.imag * 1e100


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
    if isinstance(layer, tg.Exp):
        return np.exp(z), np.exp(z)
    if isinstance(layer, tg.ELU | tg.SELU):
        alpha = layer.settings().get("alpha", 1.6732632423543772)
        scale = 1 if isinstance(layer, tg.ELU) else 1.0507009873554805
        below = np.minimum(z, 0)
        value, slope = (
            z - below + alpha * np.expm1(below),
            np.where(z > 0, 1, alpha * np.exp(below)),
        )
        return scale * value, scale * slope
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
    """(n, channels, *positions, *window)."""
    size, stride, pad = (
        np.broadcast_to(layer.settings()[name], x.ndim - 2)
        for name in ("kernel_size", "stride", "padding")
    )
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pad, pad, strict=True)], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, size, tuple(range(2, x.ndim)))
    views = views[:, :, *(slice(None, None, step) for step in stride)]
    return views.reshape(*views.shape[: x.ndim], -1)


def by_channel(array, x):
    return np.reshape(array, np.shape(array) + (1,) * (x.ndim - 1 - np.ndim(array)))


def spread(layer, x, weights):
    """A transposed convolution: each input pixel adds its kernel to the output."""
    stride, pad, extra = (
        np.broadcast_to(layer.settings()[name], x.ndim - 2)
        for name in ("stride", "padding", "output_padding")
    )
    sides = (np.array(x.shape[2:]) - 1) * stride + weights.shape[2:] + extra
    out = np.zeros((len(x), weights.shape[1], *sides))
    for pixel in np.ndindex(x.shape[2:]):
        patch = map(slice, pixel * stride, pixel * stride + weights.shape[2:], strict=True)
        out[:, :, *patch] += np.tensordot(x[:, :, *pixel], weights, 1)
    return out[:, :, *map(slice, pad, sides - pad, strict=True)]


def weigh(layer, x, weights, biases=0.0):
    """A layer's product, with other weights than its own."""
    if isinstance(layer, tg.Conv1d | tg.Conv2d):
        kernels = weights.reshape(*weights.shape[:2], -1)
        product = np.einsum("nc...k,ock->no...", windows(x, layer, 0), kernels, optimize=True)
    elif isinstance(layer, tg.ConvTranspose1d | tg.ConvTranspose2d):
        product = spread(layer, x, weights)
    else:
        product = x @ weights.T if isinstance(layer, tg.Linear) else x * by_channel(weights, x)
    return product + by_channel(biases, product)


def routed(layer, x):
    """Through a layer that moves or mixes units with fixed weights."""
    settings = layer.settings()
    if isinstance(layer, tg.Slice):
        kept = slice(settings["start"], settings["stop"], settings["step"])
        return x[:, *[slice(None)] * settings["axis"], kept]
    if isinstance(layer, tg.Gather):
        taken = x.reshape(len(x), -1)[:, settings["indices"]]
        return taken if settings["weights"] is None else (taken * settings["weights"]).sum(1)
    zoom = 1, 1, *np.broadcast_to(settings["scale"], x.ndim - 2)
    order = settings["mode"] == "linear"
    return ndimage.zoom(x, zoom, order=order, mode="nearest", grid_mode=True)


def normalised(layer, x):
    axes = 1 if isinstance(layer, tg.Softmax) else tuple(range(1, 1 + layer.weight_mean.ndim))
    if isinstance(layer, tg.Softmax):
        return np.exp(x) / np.exp(x).sum(axes, keepdims=True)
    x = x - x.mean(axes, keepdims=True) * isinstance(layer, tg.LayerNorm)
    return x / np.sqrt(np.mean(x**2, axes, keepdims=True) + 1e-5)


def linearised(function, m, s, step):
    """Its values, and the variances that its derivatives give."""
    moves = step * np.eye(m[0].size).reshape(-1, *m.shape[1:])
    if isinstance(step, complex):
        slopes = [function(point + moves).imag / step.imag for point in m]
    else:
        slopes = [function(moves)] * len(m)
    variances = [np.tensordot(var.ravel(), j**2, 1) for var, j in zip(s, slopes, strict=True)]
    return function(m), np.array(variances)


def image_moments(layers, m, s):
    """Diagonal mode under the linear rule, for every kind of layer."""
    for layer in layers:
        if isinstance(layer, tg.BatchNorm):
            spread = by_channel(layer.running_var, m) + 1e-5
            m, s = (m - by_channel(layer.running_mean, m)) / np.sqrt(spread), s / spread
        elif isinstance(layer, tg.LayerNorm | tg.RMSNorm | tg.Softmax):
            m, s = linearised(functools.partial(normalised, layer), m, s, 1e-100j)
        if "weight" in layer.shapes():
            w, v, b, c = parameters(layer)
            m, s = weigh(layer, m, w, b), weigh(layer, m**2 + s, v, c) + weigh(layer, s, w**2)
        elif isinstance(layer, tg.Flatten | tg.Reshape):
            m, s = (a.reshape(len(a), *layer.settings().get("shape", [-1])) for a in (m, s))
        elif isinstance(layer, tg.Slice | tg.Gather | tg.Upsample):
            m, s = linearised(functools.partial(routed, layer), m, s, 1.0)
        elif isinstance(layer, tg.AvgPool1d | tg.AvgPool2d):
            m, s = windows(m, layer, 0).mean(-1), windows(s, layer, 0)
            s = s.mean(-1) / s.shape[-1]
        elif isinstance(layer, tg.MaxPool1d | tg.MaxPool2d):
            m, s = windows(m, layer, -np.inf), windows(s, layer, 0)
            m, s = (np.take_along_axis(a, m.argmax(-1)[..., None], -1)[..., 0] for a in (m, s))
        elif isinstance(layer, tg.Residual):
            m, s = np.add(image_moments(layer.layers, m, s), image_moments(layer.shortcut, m, s))
        elif isinstance(layer, tg.Concatenate):
            m, s = np.concatenate([image_moments(each, m, s) for each in layer.branches], 2)
        elif isinstance(layer, tg.PReLU):
            w, v = (by_channel(a.astype(float), m) for a in (layer.slope_mean, layer.slope_var))
            m, s = np.where(m > 0, (m, s), (w * m, w**2 * s + v * (m**2 + s)))
        elif not isinstance(layer, tg.Softmax):
            m, s, _ = activate(layer, "linear", m, s)
    return m, s
