"""A solver of its own: a voltage pulls a taut strip towards a plate, until it snaps down.

It reads switch.in, prints the strip's sag over the gap, and exits with 1 past the pull-in.
"""

import sys
import tomllib
from pathlib import Path

NODES = 41


def sag(voltage: float, gap: float, tension: float) -> float:
    """u″ = −load/(1 − u)², with u = 0 at both ends, by iterating its Green's function."""
    load, u = 0.004 * voltage**2 / (tension * gap**3), [0.0] * NODES
    places = [(k + 0.5) / NODES for k in range(NODES)]
    for _ in range(500):
        forces = [load / NODES / (1 - value) ** 2 for value in u]
        pairs = list(zip(places, forces, strict=True))
        u, before = [sum(f * min(s, t) * (1 - max(s, t)) for t, f in pairs) for s in places], u
        if max(u) >= 1:
            break
        if max(u) - max(before) < 1e-10:
            return max(u)
    sys.exit("The strip has snapped down.")


if __name__ == "__main__":
    print("sag =", sag(**tomllib.loads(Path("switch.in").read_text())))
