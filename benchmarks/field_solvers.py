"""Twelve simulators whose outputs are curves or fields, as (runs, nodes).

Each has a cheap form, `coarse=True`: a coarser mesh, a longer step, or simpler physics.
"""

import numpy as np
from scipy.ndimage import zoom
from solvers import Array, cells, conduct, march, over, tridiagonal


def resampled(values: Array, *shape: int) -> Array:
    """Each run's cells on a mesh of that shape."""
    factors = np.divide(shape, values.shape[1:])
    runs = [zoom(run, factors, order=1, mode="nearest", grid_mode=True) for run in values]
    return np.reshape(runs, (len(values), -1))


def conduct_in_parts(k: Array, sink: Array, source: Array) -> Array:
    parts = zip(*(np.array_split(a, 1 + len(k) // 64) for a in (k, sink, source)), strict=True)
    return np.concatenate([conduct(*part) for part in parts])


@over((0.3, 0.8), (0.2, 0.5), (0.08, 0.2), (0, 0.01), (0.2, 0.8))
def epidemic(*rates: Array, coarse: bool = False) -> Array:
    """The infectious share over 400 times, under a lockdown: a peak that moves."""
    contact, onset, recovery, waning, kept = rates

    def change(t: float, s: Array, e: Array, i: Array) -> list:
        new = contact * (kept + (1 - kept) / (1 + np.exp((t - 40) / 4))) * s * i
        return [
            waning * (1 - s - e - i) * (not coarse) - new,
            new - onset * e,
            onset * e - recovery * i,
        ]

    return march(change, [0.998 + 0 * kept, 0, 0.002], 120, 400)[:, 2].T


@over(*[(-1.5, 1.5)] * 6)
def seepage(*modes: Array, coarse: bool = False) -> Array:
    """The head of Darcy flow on 256 cells, with six modes of log conductivity."""
    s, pairs = cells(4 if coarse else 16), [(i, j) for i in range(3) for j in range(3 - i)]
    shapes = [np.cos(np.pi * i * s) * np.cos(np.pi * j * s.T) / (1 + i + j) for i, j in pairs]
    k = np.exp(np.tensordot(np.transpose(modes), shapes, 1))
    drain = 2 * len(s) ** 2 * k * (s == s[0])
    return resampled(conduct_in_parts(k, drain, np.ones(k.shape)), 16, 16)


@over((0.015, 0.04), (0.7, 1.3), (0, 0.3), (0.15, 0.35))
def shock(viscosity: Array, left: Array, right: Array, start: Array, coarse: bool = False) -> Array:
    """Burgers' equation on 100 cells: a front that moves."""
    n = 25 if coarse else 100
    u = right + (left - right) * (1 - np.tanh((cells(n) - start) / 0.05)) / 2
    for _ in range(5 * n):
        u = np.vstack([left, u, u[-1]])
        flux = (u[1:] ** 2 + u[:-1] ** 2) / 4 - viscosity * n * np.diff(u, axis=0)
        u = u[1:-1] - 0.1 * np.diff(flux, axis=0)
    return resampled(u.T, 100)


@over((0.05, 0.3), (0.8, 1.3), (0, 0.4), (0.5, 1.5))
def ringing(c: Array, k: Array, cubic: Array, start: Array, coarse: bool = False) -> Array:
    """A hardening spring's free swing over 200 times: an oscillation."""

    def rates(t: float, u: Array, v: Array) -> list:
        return [v, -c * v - k * u - (0.5 * u if coarse else u**3) * cubic]

    return march(rates, [start, 0], 20, 200)[:, 0].T


@over((1, 10), (5, 50), (0.25, 0.75), (0.25, 0.75), (5, 20))
def chip(*values: Array, coarse: bool = False) -> Array:
    """The temperature of a cooled board on 400 cells, around a chip that moves."""
    s, (k, h, x, y, power) = cells(5 if coarse else 20), (v[:, None, None] for v in values)
    heat = 25 * power * np.exp(-((s - x) ** 2 + (s.T - y) ** 2) / 0.02)
    return resampled(conduct_in_parts(k + 0 * heat, h + 0 * heat, heat), 20, 20)


@over((0.2, 0.5), (0.5, 3), (15, 60), (0.3, 0.6), (10, 30), (0.1, 0.5))
def culture(*values: Array, coarse: bool = False) -> Array:
    """Biomass in kilograms and sugar in grams, at 80 times each: unlike scales."""
    rate, half, poison, share, sugar, seed = values

    def rates(t: float, mass: Array, left: Array) -> list:
        growth = rate * left / (half + abs(left) + left**2 / poison * (not coarse)) * mass
        return [growth - 0.02 * mass, -growth / share]

    path = march(rates, [seed, sugar], 12, 480)[5::6]
    return np.vstack([path[:, 0] / 1000, path[:, 1]]).T


@over((0.3, 0.9), (0.006, 0.015), (0, 1.5), (0.1, 0.3), (0.5, 2))
def spill(*values: Array, coarse: bool = False) -> Array:
    """A reacting spill's concentration on 96 cells: a bump that drifts."""
    (flow, spread, decay, source, amount), n = values, 24 if coarse else 96
    c = amount * np.exp(-(((cells(n) - source) / 0.06) ** 2))
    for _ in range(3 * n):
        c = np.vstack([0 * flow, c, c[-1]])
        flux = flow * (c[1:] + c[:-1]) / 2 - spread * n * np.diff(c, axis=0)
        c = c[1:-1] - 0.2 * (np.diff(flux, axis=0) + decay * c[1:-1] ** 2 / n)
    return resampled(c.T, 96)


@over((0.8, 1.2), (0.35, 0.55), (0.7, 1.1), (0.2, 0.3), (2, 6))
def cycles(*values: Array, coarse: bool = False) -> Array:
    """Prey and predators at 100 times each: an oscillation."""
    birth, hunt, death, gain, prey = values

    def rates(t: float, u: Array, v: Array) -> list:
        return [u * (birth * (1 - u / 40 * (not coarse)) - hunt * v), v * (gain * u - death)]

    return np.hstack(list(march(rates, [prey, 1.2], 10, 100).transpose(1, 2, 0)))


@over(*[(0.7, 1.4)] * 3, (0.8, 1.2), (0.05, 0.15))
def response(*values: Array, coarse: bool = False) -> Array:
    """A three-storey frame's amplitude at 300 frequencies: resonances that move."""
    k, (mass, damping) = np.array(values[:3]), values[3:]
    stiffness = tridiagonal(k + np.vstack([k[1:], 0 * mass]), -k[1:], -k[1:])
    squares, modes = np.linalg.eigh(stiffness / mass[:, None, None])
    omega, kept = np.linspace(0.1, 2, 300)[:, None, None], 1 if coarse else 3
    each = modes[:, -1] ** 2 / (squares - omega**2 + 2j * damping[:, None] * omega * squares**0.5)
    return abs(each[..., :kept].sum(axis=2) / mass).T


@over((0.5, 2), (200, 3000), (0, 0.6), (0.3, 0.7), (0.2, 0.8), (1, 3))
def rail(*values: Array, coarse: bool = False) -> Array:
    """The sag at 200 points of a tapered beam, partly bedded, under a load that moves."""
    stiffness, soil, taper, bedded, place, load = values
    s, waves = cells(200), np.pi * np.arange(1, 4 if coarse else 25)
    shapes, curvatures = np.sin(s * waves), np.sin(s * waves) * waves**2
    bedding = soil / (1 + np.exp((s - bedded) / 0.03))
    energy = (curvatures.T * (stiffness * (1 - taper * s) ** 2).T[:, None]) @ curvatures
    energy += (shapes.T * bedding.T[:, None]) @ shapes
    force = 200 * load[:, None] * np.sin(place[:, None] * waves)
    return np.linalg.solve(energy, force[..., None])[..., 0] @ shapes.T


@over((1, 5), (0.05, 20), (0.3, 0.7), (0.15, 0.3), (2, 30), (1, 3))
def insert(*values: Array, coarse: bool = False) -> Array:
    """The temperature on 324 cells of a wall with a round insert, heated on one side."""
    s = cells(6 if coarse else 18)
    k, ratio, x, radius, h, flux = (v[:, None, None] for v in values)
    inside = 1 / (1 + np.exp((np.hypot(s - x, s.T - 0.4) - radius) / 0.03))
    edges = (len(s) * a * (s == end) + 0 * inside for a, end in ((h, s[0]), (flux, s[-1])))
    return resampled(conduct_in_parts(k * ratio**inside, *edges), 18, 18)


@over((0.001, 0.004), (2, 6), (0.05, 0.3), (0.1, 0.5))
def invasion(*values: Array, coarse: bool = False) -> Array:
    """A population on 60 cells at 10 times, spreading towards poorer ground: a front."""
    (spread, growth, start, decline), n = values, 15 if coarse else 60
    u, frames = 1 / (1 + np.exp((cells(n) - start) / 0.03)), []
    for _ in range(10):
        for _ in range(n // 2):
            change = spread * n * n * np.diff(np.vstack([u[0], u, u[-1]]), 2, axis=0)
            u = u + 0.25 / (n // 2) * (change + growth * u * (1 - decline * cells(n) - u))
        frames.append(resampled(u.T, 60))
    return np.hstack(frames)


# The method was chosen on these,
TUNED = [epidemic, seepage, shock, ringing, chip, culture]
# and not on these.
HELD_OUT = [spill, cycles, response, rail, insert, invasion]
