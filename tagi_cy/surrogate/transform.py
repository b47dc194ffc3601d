"""Between the user's outputs and the latent ones, which are standardised and Gaussian."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from tagi_cy._runtime.ranks import Ranks
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.scaling import Scaling

LARGEST_POWER = 300.0  # of e, whose square is still finite
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(12)
NODE_WEIGHTS = NODE_WEIGHTS / NODE_WEIGHTS.sum()


@dataclass(frozen=True)
class Link:
    """log(y − low) − log(high − y) for the `ends` (2, Y), without the term of an infinite one. If
    both are, it is y itself."""

    ends: Array

    @functools.cached_property
    def _parts(self) -> tuple[np.ndarray, np.ndarray, Array, Array]:
        has_low, has_high = np.isfinite(self.ends)
        return has_low, has_high, *np.where([has_low, has_high], self.ends, 0)

    def _gaps(self, y: Array) -> tuple[Array, Array]:
        has_low, has_high, low, high = self._parts
        return np.where(has_low, y - low, 1), np.where(has_high, high - y, 1)

    @functools.cached_property
    def curved(self) -> np.ndarray:
        return np.asarray(np.isfinite(self.ends).any(axis=0))

    def __call__(self, y: Array) -> Array:
        """Infinite at and beyond the ends."""
        with np.errstate(divide="ignore"):
            above, below = (np.log(np.maximum(gap, 0)) for gap in self._gaps(y))
        return np.where(self.curved, above - below, y)

    def steepness(self, y: Array) -> Array:
        """The derivative of y by the link's value."""
        (has_low, has_high, low, high), (above, below) = self._parts, self._gaps(y)
        return above * below / np.where(has_low & has_high, high - low, 1)

    @functools.cached_property
    def is_logarithm(self) -> bool:
        """Whether every output has a low end, and no other."""
        return bool(np.all(self._parts[0] & ~self._parts[1]))

    def inverse(self, t: Array) -> Array:
        has_low, has_high, low, high = self._parts
        power = np.exp(np.clip(t, -2 * LARGEST_POWER, LARGEST_POWER))
        if self.is_logarithm:
            return np.asarray(low + power)
        inside = np.where(has_high, (high - low) * power / (1 + power), power)
        return np.where(
            has_low,
            low + inside,
            np.where(has_high, high - 1 / np.maximum(power, np.exp(-LARGEST_POWER)), t),
        )


@dataclass(frozen=True)
class Transform:
    """The link, and then the scaling. On the way back, values beyond the `bounds` (2, Y) are moved
    onto them. Only the `special` outputs have a link or bounds."""

    scaling: Scaling
    ends: Array  # (2, Y): the link's
    bounds: Array

    @classmethod
    def fit(
        cls, y: Array, ends: Array, bounds: Array, given: tuple[Array, Array] | None, ranks: Ranks
    ) -> Transform:
        transform = cls(Scaling.choose(y, given, "y_scaling", ranks), ends, bounds)
        if len(curved := np.flatnonzero(Link(ends).curved)) == 0:
            return transform
        own = Scaling.of(Link(ends[:, curved])(y[:, curved].astype(float)), ranks)
        return replace(transform, scaling=transform.scaling.with_columns(curved, own))

    @functools.cached_property
    def special(self) -> Indices:
        return np.flatnonzero(np.isfinite(np.vstack([self.ends, self.bounds])).any(axis=0))

    @functools.cached_property
    def _own(self) -> slice | Indices:
        """The special outputs, as a view if that is all of them."""
        return slice(None) if len(self.special) == self.ends.shape[1] else self.special

    @functools.cached_property
    def _link(self) -> Link:
        return Link(self.ends[:, self._own])

    @functools.cached_property
    def _limits(self) -> Array | None:
        return self.bounds[:, self._own] if np.isfinite(self.bounds).any() else None

    def outputs(self, chosen: slice | Indices) -> Transform:
        scaling = Scaling(self.scaling.centre[chosen], self.scaling.scale[chosen])
        return Transform(scaling, self.ends[:, chosen], self.bounds[:, chosen])

    def linked(self, y: Array) -> Array:
        if len(self.special):
            y = np.array(y, float)
            y[:, self._own] = self._link(y[:, self._own])
        return y

    def __call__(self, y: Array) -> Array:
        return self.scaling.standardise(self.linked(y))

    def steepness(self, y: Array) -> Array:
        """The derivative of y by the link's value, or what broadcasts to it."""
        if len(self.special) == 0:
            return np.ones((1, 1))
        result = np.ones(y.shape)
        result[:, self._own] = self._link.steepness(y[:, self._own])
        return result

    def noise(self, y: Array, std: Array) -> Array:
        """The latent variances of runs with that noise."""
        return np.broadcast_to(self.scaling.noise_for_training(std / self.steepness(y)), y.shape)

    def _unlinked(self, t: Array) -> Array:
        y = self._link.inverse(t)
        return y if self._limits is None else np.clip(y, *self._limits)

    def restore(self, latent: Array) -> Array:
        y = self.scaling.restore(latent)
        if len(self.special):
            y[:, self._own] = self._unlinked(y[:, self._own])
        return y

    def slopes(self, latent: Array) -> Array:
        """Of `restore`, as (n, Y) or what broadcasts to it."""
        if len(self.special) == 0:
            return self.scaling.scale[None]
        y = self.restore(latent)
        free = (self.bounds[0] < y) & (y < self.bounds[1])
        return np.asarray(self.scaling.scale * self.steepness(y) * free)

    def variance(self, latent: Array, var: Array) -> Array:
        """The mean squared distance of a restored Gaussian from its restored mean, which is its
        median. By Gauss-Hermite quadrature, where the transform is not linear."""
        result = var * self.scaling.scale**2
        if len(self.special):
            t, std = self.scaling.restore(latent)[:, self._own], np.sqrt(result[:, self._own])
            median, total = self._unlinked(t), np.zeros(t.shape)
            for node, weight in zip(NODES, NODE_WEIGHTS, strict=True):
                total += weight * (self._unlinked(t + node * std) - median) ** 2
            result[:, self._own] = total
        return result

    def description(self) -> State:
        """For the exported C."""
        fields: State = {"y_centre": self.scaling.centre, "y_scale": self.scaling.scale}
        if len(self.special):
            pairs = [
                (np.isfinite(a), np.nan_to_num(a, posinf=0, neginf=0))
                for a in (self.ends, self.bounds)
            ]
            fields |= {"y_limits": np.reshape(pairs, (8, -1)).T, "n_nodes": len(NODES)}
            fields |= {"nodes": NODES, "node_weights": NODE_WEIGHTS}
        return fields

    def state(self) -> State:
        return self.scaling.state() | {"ends": self.ends, "bounds": self.bounds}

    @classmethod
    def from_state(cls, state: State) -> Transform:
        scaling = Scaling.from_state(state)
        shape = 2, len(scaling.centre)
        return cls(scaling, *(check.shaped(state[key], key, shape) for key in ("ends", "bounds")))
