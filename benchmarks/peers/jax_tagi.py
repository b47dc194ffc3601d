"""The same method in JAX: an epoch is one compiled scan, and propagation is jit over vmap."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Layers = list[tuple[Array, ...]]


def pdf(a: Array) -> Array:
    return jnp.exp(-0.5 * a * a) * 0.3989422804014327


def cdf(a: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(a * 0.7071067811865476)


def relu_moments(m: Array, v: Array) -> tuple[Array, Array, Array, Array]:
    std = jnp.sqrt(v)
    a = m / std
    mass, density = cdf(a), pdf(a)
    mean = m * mass + std * density
    return mean, jnp.maximum(m * mean + v * mass - mean * mean, 0), mass, density


def step(layers: Layers, x: Array, y: Array, noise: float) -> Layers:
    m, s, inputs, gains = x, None, [], []
    for index, (w, v, b, c) in enumerate(layers):
        if index:
            m, s, gain, _ = relu_moments(m, s)
            gains.append(gain)
        inputs.append(m)
        s = (m * m) @ v + c if s is None else (m * m + s) @ v + s @ (w * w) + c
        m = m @ w + b
    dv = 1 / (s + noise)
    dm = (y - m) * dv
    explained, length, sums = jnp.sum(dm * (y - m)), noise * jnp.sum(dm * dm), []
    for index in reversed(range(len(layers))):
        (w, v, b, c), a = layers[index], inputs[index]
        sums[:0] = [(w, v, a.T @ dm, (a * a).T @ dv), (b, c, dm.sum(0), dv.sum(0))]
        if index:
            dm, dv = dm @ w.T * gains[index - 1], dv @ (w * w).T * gains[index - 1] ** 2
    length += sum(jnp.sum(var * gradient**2) for _, var, gradient, _ in sums)
    damping, new = explained / jnp.maximum(explained, 2 * length - explained), []
    for mean, var, gradient, curvature in sums:
        u = var * curvature * jnp.minimum(1, 4 * damping)
        inverse = 1 / jnp.maximum(u, 0.5)
        new.append(mean + damping * jnp.minimum(inverse, 1) * var * gradient)
        new.append(var * jnp.where(u <= 0.5, 1 - u, 0.25 * inverse))
    return [tuple(new[i : i + 4]) for i in range(0, len(new), 4)]


def epoch_runner(
    parameters: list, x: np.ndarray, y: np.ndarray, noise_std: float, batch: int
) -> Callable[[], Layers]:
    layers = [tuple(jnp.asarray(array.T) for array in layer) for layer in parameters]
    batches = tuple(jnp.asarray(table.reshape(-1, batch, table.shape[1])) for table in (x, y))

    @jax.jit
    def epoch(layers: Layers, batches: tuple[Array, ...]) -> Layers:
        return jax.lax.scan(lambda p, xy: (step(p, *xy, noise_std**2), None), layers, batches)[0]

    return lambda: jax.block_until_ready(epoch(layers, batches))


def exact_pairs(a: Array, mass: Array, std: Array, cov: Array) -> Array:
    """r Φ₁Φ₂ + ∫₀ʳ (r − t) φ₂ dt, by eight Gauss-Legendre nodes in arcsin(t)."""
    scale = jnp.outer(std, std)
    r = jnp.clip(cov / scale, -1, 1)
    angle, product, squares = jnp.arcsin(r), jnp.outer(a, a), (a * a)[:, None] + a * a
    total = 0.0
    for node, weight in zip(*np.polynomial.legendre.leggauss(8), strict=True):
        t = jnp.sin(angle * (1 + node) / 2)
        total += weight * (r - t) * jnp.exp((t * product - squares / 2) / (1 - t * t))
    return scale * (r * jnp.outer(mass, mass) + angle * total / (4 * np.pi))


def propagate_point(layers: Layers, rule: str, m: Array, cov: Array) -> tuple[Array, ...]:
    first, gains = cov, []
    for index, (w, v, b, c) in enumerate(layers):
        var = jnp.diag(cov)
        if index:
            std = jnp.sqrt(var)
            a = m / std
            m, var, gain, density = relu_moments(m, var)
            if rule == "exact":
                cov = exact_pairs(a, gain, std, cov)
            else:
                hazard = density / jnp.maximum(gain, 1e-300)
                gain = jnp.sqrt(jnp.maximum(gain - density * (a + hazard), 0))
                cov = jnp.outer(gain, gain) * cov
            cov = jnp.where(jnp.eye(len(m), dtype=bool), var, cov)
            gains.append(gain)
        m, cov = w @ m + b, w @ cov @ w.T + jnp.diag(v @ (m * m + var) + c)
    chain = layers[-1][0]
    for (w, *_), gain in zip(layers[-2::-1], gains[::-1], strict=True):
        chain = (chain * gain) @ w
    return m, cov, first @ chain.T


def propagation_runner(
    parameters: list, rule: str, mean: np.ndarray, cov: np.ndarray
) -> Callable[[], tuple[Array, ...]]:
    jax.config.update("jax_enable_x64", True)
    arguments = jax.tree.map(jnp.asarray, (parameters, mean, cov))
    axes = None, 0, 0
    compiled = jax.jit(jax.vmap(lambda p, m, s: propagate_point(p, rule, m, s), axes))
    return lambda: jax.block_until_ready(compiled(*arguments))
