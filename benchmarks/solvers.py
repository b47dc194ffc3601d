"""Sixteen small numerical simulators: ODEs, PDEs and eigenvalue problems, vectorised over runs.

Each takes its inputs as columns, uniform over the ranges that its decorator gives.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

Array = np.ndarray


class Solver(NamedTuple):
    solve: Callable[..., Array]
    low: Array
    high: Array

    @property
    def name(self) -> str:
        return self.solve.__name__

    def runs(self, unit: Array) -> tuple[Array, Array]:
        """The inputs and outputs at points of the unit cube."""
        x = self.low + unit * (self.high - self.low)
        return x, self.solve(*x.T)

    def latin_hypercube(self, n: int, seed: int) -> tuple[Array, Array]:
        return self.runs(qmc.LatinHypercube(len(self.low), seed=seed).random(n))

    def test_runs(self) -> tuple[Array, Array]:
        return self.runs(np.random.default_rng(1000).random((2000, len(self.low))))


def over(*ranges: tuple[float, float]) -> Callable[[Callable[..., Array]], Solver]:
    return lambda solve: Solver(solve, *np.transpose(np.array(ranges, float)))


def march(rates: Callable[..., list], start: list, end: float | Array, steps: int) -> Array:
    """The states (steps, variables, runs) of the classical Runge-Kutta method."""
    state, h, path = np.array(np.broadcast_arrays(*start), float), end / steps, []
    for step in range(steps):
        k1 = np.array(rates(step * h, *state))
        k2 = np.array(rates((step + 0.5) * h, *(state + h / 2 * k1)))
        k3 = np.array(rates((step + 0.5) * h, *(state + h / 2 * k2)))
        k4 = np.array(rates((step + 1) * h, *(state + h * k3)))
        state = state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path.append(state)
    return np.array(path)


def tridiagonal(diagonal: Array, below: Array, above: Array) -> Array:
    """Matrices (runs, n, n) from their diagonals, whose last axis is the runs."""
    n = len(diagonal)
    matrix, k = np.zeros((diagonal.shape[1], n, n)), np.arange(n)
    matrix[:, k, k], matrix[:, k[1:], k[:-1]] = diagonal.T, np.transpose(below)
    matrix[:, k[:-1], k[1:]] = np.transpose(above)
    return matrix


def cells(n: int) -> Array:
    """The centres of n cells of the unit interval, as a column."""
    return ((np.arange(n) + 0.5) / n)[:, None]


def conduct(k: Array, sink: Array, source: Array) -> Array:
    """−∇·(k ∇u) + sink u = source on a unit square of (runs, n, n) cells, with no flux at the
    edges, by finite volumes."""
    runs, n, _ = k.shape
    index, flat = np.arange(n * n).reshape(n, n), k.reshape(runs, -1)
    a = np.concatenate([index[:-1], index[:, :-1]], axis=None)
    b = np.concatenate([index[1:], index[:, 1:]], axis=None)
    matrix = np.zeros((runs, n * n, n * n))
    matrix[:, a, b] = matrix[:, b, a] = -2 * n * n / (1 / flat[:, a] + 1 / flat[:, b])
    matrix[:, index.ravel(), index.ravel()] = sink.reshape(runs, -1) - matrix.sum(axis=2)
    return np.linalg.solve(matrix, source.reshape(runs, -1, 1)).reshape(k.shape)


@over((0.1, 0.4), (0.7, 1.4), (0, 0.3), (0.2, 0.6), (0.6, 1.5))
def duffing(c: Array, k: Array, cubic: Array, force: Array, omega: Array) -> Array:
    """The root mean square of a driven, hardening spring: a resonance."""

    def rates(t: float, u: Array, v: Array) -> list:
        return [v, force * np.cos(omega * t) - c * v - k * u - cubic * u**3]

    return np.sqrt(np.mean(march(rates, [0 * c, 0], 40, 400)[200:, 0] ** 2, axis=0))


@over((0.8, 1.2), (0.35, 0.55), (0.7, 1.1), (0.2, 0.3), (2, 6))
def predators(birth: Array, hunt: Array, death: Array, gain: Array, prey: Array) -> Array:
    """The prey of Lotka and Volterra after more than one cycle: an oscillation."""

    def rates(t: float, u: Array, v: Array) -> list:
        return [u * (birth - hunt * v), v * (gain * u - death)]

    return march(rates, [prey, 1.2], 9, 180)[-1, 0]


@over((20, 200), (5, 80), (0.1, 0.9), (400, 900), (0.03, 0.15), (0.001, 0.005))
def fin(k: Array, h: Array, emissivity: Array, base: Array, length: Array, thick: Array) -> Array:
    """The heat that a radiating fin sheds, by Newton's method: smooth."""
    n, glow = 24, 5.67e-8 * emissivity
    link, t = k * thick * (n / length) ** 2, np.tile(base, (n, 1))
    ends = np.array([3, *[2] * (n - 2), 1])[:, None]
    for _ in range(8):
        matrix = tridiagonal(ends * link + 2 * h + 8 * glow * t**3, -link[None], -link[None])
        load = 600 * h + 2 * glow * (3 * t**4 + 300.0**4)
        load[0] += 2 * link * base
        t = np.linalg.solve(matrix, load.T[:, :, None])[:, :, 0].T
    return 2 * k * thick * (base - t[0]) * n / length


@over((60e9, 210e9), (2500, 8000), (0.8, 1.6), (0.02, 0.06), (0.01, 0.04), (0.2, 0.8), (0, 5))
def cantilever(
    young: Array, density: Array, length: Array, root: Array, tip: Array, step: Array, mass: Array
) -> Array:
    """The second bending frequency of a stepped beam with a mass at its tip: an eigenvalue."""
    s = cells(24)
    depth = tip + (root - tip) / (1 + np.exp((s - step) / 0.04))
    arm = np.maximum(s + 1 / 48 - s.T, 0)
    bending = (length / 24 * length**2 / (young * 0.04 * depth**3 / 12)).T
    masses = (density * 0.04 * depth * length / 24 + mass * (s == s[-1])).T ** 0.5
    flexibility = np.einsum("ik,rk,jk->rij", arm, bending, arm)
    values = np.linalg.eigvalsh(flexibility * masses[:, :, None] * masses[:, None])
    return values[:, -2] ** -0.5 / (2 * np.pi)


@over((0.01, 0.04), (0.7, 1.3), (0, 0.3), (0.15, 0.35))
def burgers(viscosity: Array, left: Array, right: Array, start: Array) -> Array:
    """The velocity at a probe that a viscous shock may have passed: a front."""
    u = right + (left - right) * (1 - np.tanh((cells(64) - start) / 0.05)) / 2
    for _ in range(250):
        u = np.vstack([left, u, u[-1]])
        flux = (u[1:] ** 2 + u[:-1] ** 2) / 4 - viscosity * 64 * np.diff(u, axis=0)
        u = u[1:-1] - 0.002 * 64 * np.diff(flux, axis=0)
    return u[36]


@over((0.8, 1.2), (30, 60), (0.02, 0.1), (2, 5), (1.5, 4), (0.1, 0.6))
def yielding(
    mass: Array, k: Array, damping: Array, strength: Array, force: Array, duration: Array
) -> Array:
    """The largest sway of an elastic, perfectly plastic frame under a pulse: a kink."""
    u = v = spring = most = 0 * mass
    for t in np.arange(1000) * 0.002:
        load = force * np.sin(np.pi * np.minimum(t / duration, 1))
        v = v + 0.002 * (load - 2 * damping * np.sqrt(k * mass) * v - spring) / mass
        u, spring = u + 0.002 * v, np.clip(spring + 0.002 * k * v, -strength, strength)
        most = np.maximum(most, u)
    return most


@over(*[(-1.5, 1.5)] * 10)
def aquifer(*modes: Array) -> Array:
    """The head at a well in Darcy flow, with ten modes of log conductivity: many inputs."""
    s, pairs = cells(10), [(i, j) for i in range(4) for j in range(4 - i)]
    shapes = [np.cos(np.pi * i * s) * np.cos(np.pi * j * s.T) / (1 + i + j) for i, j in pairs]
    k = np.exp(np.tensordot(np.transpose(modes), shapes, 1))
    return conduct(k, 200 * k * (s == s[0]), np.ones(k.shape))[:, 6, 3]


@over((30, 90), (0.2, 1.2), (0.001, 0.01), (-12, 12), (0, 30), (-0.1, 0.1))
def projectile(
    speed: Array, angle: Array, drag: Array, wind: Array, height: Array, spin: Array
) -> Array:
    """The range of a spinning ball in a wind: smooth."""

    def rates(t: float, x: Array, z: Array, u: Array, w: Array) -> list:
        slowing = drag * np.hypot(u - wind, w)
        return [u, w, -slowing * (u - wind) - spin * w, spin * (u - wind) - slowing * w - 9.81]

    path = march(rates, [0, height, speed * np.cos(angle), speed * np.sin(angle)], 25, 500)
    after, runs = np.argmax(path[:, 1] < 0, axis=0), np.arange(len(speed))
    (x0, z0), (x1, z1) = path[after - 1, :2, runs].T, path[after, :2, runs].T
    return x0 + (x1 - x0) * z0 / (z0 - z1)


@over(*[(0.5, 2)] * 4, *[(0.7, 1.4)] * 4)
def storeys(*values: Array) -> Array:
    """The largest drift of any storey of a shear building in its first mode: kinks."""
    k, root = np.array(values[:4]), np.sqrt(values[4:])
    link = -k[1:] / (root[1:] * root[:-1])
    squares, modes = np.linalg.eigh(
        tridiagonal((k + np.vstack([k[1:], 0 * k[0]])) / root**2, link, link)
    )
    mode = modes[:, :, 0].T
    sway = mode / root * np.sum(mode * root, axis=0) / np.sqrt(squares[:, 0])
    return np.diff(sway, axis=0, prepend=0).max(axis=0)


@over((2, 8), (0.9, 1.5), (0.7, 2), (0, 0.02))
def tunnelling(barrier: Array, spacing: Array, mass: Array, tilt: Array) -> Array:
    """The gap between the two lowest levels of a double well: an eigenvalue over decades."""
    s = 6 * cells(60) - 3
    kinetic = (50 / mass)[None]
    potential = barrier * ((s / spacing) ** 2 - 1) ** 2 + tilt * s
    levels = np.linalg.eigvalsh(tridiagonal(2 * kinetic + potential, -kinetic, -kinetic))
    return levels[:, 1] - levels[:, 0]


@over((0.3, 0.9), (0.004, 0.015), (0, 1.5), (0.1, 0.3), (0.5, 2), (1, 1.6))
def plume(
    flow: Array, spread: Array, decay: Array, source: Array, amount: Array, sorption: Array
) -> Array:
    """The concentration at a well as a reacting spill drifts past: a bump."""
    c = amount * np.exp(-(((cells(80) - source) / 0.05) ** 2))
    for _ in range(250):
        c = np.vstack([0 * flow, c, c[-1]])
        flux = flow * (c[1:] + c[:-1]) / 2 - spread * 80 * np.diff(c, axis=0)
        c = c[1:-1] - 0.003 * (80 * np.diff(flux, axis=0) + decay * c[1:-1] ** 2) / sorption
    return c[44]


@over((0.2, 1.5), (0.8, 1.3), (0.5, 2.5), (0, 0.5))
def triode(gain: Array, omega: Array, start: Array, bias: Array) -> Array:
    """Van der Pol's oscillator after more than one cycle: an oscillation."""

    def rates(t: float, u: Array, v: Array) -> list:
        return [v, gain * (1 - u * u) * v - omega**2 * u + bias]

    return march(rates, [start, 0], 8, 200)[-1, 0]


@over((0.2, 0.5), (0.5, 3), (15, 60), (0.3, 0.6), (10, 30), (0.1, 0.5), (0.01, 0.05))
def fermenter(
    rate: Array, half: Array, poison: Array, share: Array, sugar: Array, seed: Array, death: Array
) -> Array:
    """The biomass of a batch culture that may have run out of sugar: a soft kink."""

    def rates(t: float, mass: Array, left: Array) -> list:
        growth = rate * left / (half + abs(left) + left**2 / poison) * mass
        return [growth - death * mass, -growth / share]

    return march(rates, [seed, sugar], 16, 800)[-1, 0]


@over((0.5, 2), (200, 3000), (0.7, 1.3), (0, 0.6), (0.3, 0.7))
def pile(stiffness: Array, soil: Array, length: Array, taper: Array, depth: Array) -> Array:
    """The buckling load of a tapered, partly buried pile, whose mode changes: kinks."""
    s, waves = cells(60), np.pi * np.arange(1, 11)
    shapes = np.sin(s * waves)
    bending = stiffness * (1 - taper * s) ** 2 / length**2
    bedding = soil * length**2 / (1 + np.exp((s - depth) / 0.03))
    energy = np.einsum("si,sr,sj->rij", shapes * waves, bending, shapes * waves)
    energy += np.einsum("si,sr,sj->rij", shapes / waves, bedding, shapes / waves)
    return np.linalg.eigvalsh(energy / 30)[:, 0]


@over((1, 10), (5, 50), (0.2, 0.8), (0.2, 0.8), (0.2, 0.8), (0.2, 0.8), (5, 20), (5, 20))
def board(k: Array, h: Array, *chips: Array) -> Array:
    """The hottest point of a cooled board with two chips: a bump and a kink."""
    s, (x1, y1, x2, y2, p1, p2) = cells(12), (chip[:, None, None] for chip in chips)
    heat = sum(
        25 * p * np.exp(-((s - x) ** 2 + (s.T - y) ** 2) / 0.03)
        for x, y, p in ((x1, y1, p1), (x2, y2, p2))
    )
    ones = np.ones(heat.shape)
    return conduct(k[:, None, None] * ones, h[:, None, None] * ones, heat).max(axis=(1, 2))


@over((250, 450), (12e3, 35e3), (600, 2500), (150e3, 250e3), (3, 15), (0.5, 2))
def suspension(
    mass: Array, spring: Array, damper: Array, tyre: Array, speed: Array, bump: Array
) -> Array:
    """The largest acceleration of a quarter car over a bump: a resonance."""

    def rates(t: float, body: Array, wheel: Array, v: Array, w: Array) -> list:
        road = 0.05 * np.sin(np.pi * np.minimum(speed * t / bump, 1)) ** 2
        force = spring * (wheel - body) + damper * (w - v)
        return [v, w, force / mass, (tyre * (road - wheel) - force) / 40]

    body, wheel, v, w = march(rates, [0 * mass, 0, 0, 0], 0.8, 800).transpose(1, 0, 2)
    return np.max(abs(spring * (wheel - body) + damper * (w - v)), axis=0) / mass


# The defaults were chosen on these,
TUNED = [duffing, predators, fin, cantilever, burgers, yielding, aquifer, projectile]
# and not on these.
HELD_OUT = [storeys, tunnelling, plume, triode, fermenter, pile, board, suspension]
