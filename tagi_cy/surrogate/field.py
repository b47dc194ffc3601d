"""Many outputs that follow linearly from a few coordinates, which a committee predicts.

An output's variance is that of the coordinates, times their squared loadings, plus what the basis
leaves out, and all that times a factor from held-out runs. The correlations are those of the
held-out residuals, so a draw is a smooth field, and its sum has an honest spread.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import final, override

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Generators, Indices, State
from tagi_cy.surrogate.basis import Projection
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.noise_shape import NoiseShape
from tagi_cy.surrogate.predictor import Predictor
from tagi_cy.surrogate.settings import Settings

BY_OUTPUT = "offset", "factor", "truncation", "sharing", "white"


@final
@dataclass(frozen=True, kw_only=True)
class Field(Predictor):
    inner: Fitted  # of the coordinates
    projection: Projection
    loadings: Array  # (R, Y)
    offset: Array  # (Y,), as are the rest
    factor: Array
    truncation: Array  # the variance that the basis leaves out
    sharing: Array  # the factor on the coordinates' noise
    white: Array  # the noise that the outputs do not share
    shape: NoiseShape | None  # of that noise, the same for all of them

    @property
    def posterior(self) -> str:
        return self.inner.posterior

    @property
    def heteroscedastic(self) -> bool:
        return self.inner.heteroscedastic or self.shape is not None

    @property
    @override
    def widths(self) -> tuple[int, int]:
        return self.inner.widths[0], len(self.offset)

    @property
    @override
    def row_size(self) -> int:
        return self.inner.row_size + len(self.offset)

    @functools.cached_property
    def _noise_squares(self) -> Array:
        return self.loadings**2 * self.sharing

    @functools.cached_property
    def _squares(self) -> Array:
        return self.loadings**2 * self.factor

    def _epistemic(self, var: Array) -> Array:
        """From that of the coordinates."""
        return np.asarray(var @ self._squares + self.factor * self.truncation)

    def _white(self, x: Array) -> Array:
        shape = self.shape(self.inner.encode(x)) if self.shape else np.ones((len(x), 1))
        return shape * self.white

    @override
    def latent_mean(self, x: Array) -> Array:
        return np.asarray(self.inner.mean(x)[0] @ self.loadings + self.offset)

    @override
    def latent(self, x: Array) -> tuple[Array, Array, Array]:
        mean, var, noise, *_ = self.inner.moments(x)
        total = self._white(x) + (0 if self.noise_known else noise @ self._noise_squares)
        return mean @ self.loadings + self.offset, self._epistemic(var), total

    @override
    def inherited(self, x: Array) -> list[Array]:
        parts = np.moveaxis(self.inner.variance_by_fidelity(x)[0], 2, 0)
        return [part @ self._squares for part in parts[:-1]]

    @override
    def independent_noise(self, x: Array, noise: Array) -> Array:
        return self._white(x)

    @override
    def latent_jacobian(self, x: Array) -> tuple[Array, Array]:
        return self.latent_mean(x), self.loadings.T @ self.inner.jacobian(x)[0]

    @override
    def jacobian_var(self, x: Array) -> tuple[Array]:
        """What the basis leaves out is taken to vary with x as fast as the coordinates' errors."""
        (mean, var, *_), (own,) = self.inner.moments(x), self.inner.jacobian_var(x)
        rate = np.mean(own / (var[..., None] + 1e-300), axis=1, keepdims=True)
        total = self._squares.T @ own + (self.factor * self.truncation)[:, None] * rate
        return (total * self.transform.slopes(mean @ self.loadings + self.offset)[..., None] ** 2,)

    @override
    def latent_draws(self, rngs: Generators) -> Callable[[Array], Array]:
        """Each mode is weighed by one coordinate's deviation over its std. Those beyond the
        coordinates' number have constant weights."""
        assert self.modes is not None
        draws, (modes, rest) = self.inner.draws(rngs), np.split(self.modes, [len(self.loadings)])
        constants = np.array([[rng.normal(size=len(rest))] for rng in rngs]) @ rest

        def values(x: Array) -> Array:
            mean, var, *_ = self.inner.moments(x)
            scores = ((draws(x) - mean) / (np.sqrt(var) + 1e-300))[..., : len(modes)]
            std = np.sqrt(self._epistemic(var))
            return np.asarray(
                mean @ self.loadings + self.offset + std * (scores @ modes + constants)
            )

        return values

    @override
    def narrowed(self, outputs: Indices) -> Field:
        assert self.modes is not None
        parts = {key: getattr(self, key)[..., outputs] for key in (*BY_OUTPUT, "loadings", "modes")}
        lower = self.lower and self.lower.narrowed(outputs)
        return replace(self, **parts, transform=self.transform.outputs(outputs), lower=lower)

    def describe(self) -> str:
        counts = len(self.projection.anchors), self.projection.components.shape[1]
        parts = [
            f"{n} {word}" for n, word in zip(counts, ("anchors", "components"), strict=True) if n
        ]
        return f"{len(self.offset):,} outputs from {' and '.join(parts)}; {self.inner.describe()}"

    def description(self) -> State:
        """For the exported C, in the names of the template's `Model`."""
        fields: State = {"lower": self.inner, "n_rows": len(self.loadings)}
        fields |= {"loadings": self.loadings.T, "offset": self.offset}
        fields |= {"epistemic": self.factor, "flat": self.truncation, "noise": self.white}
        fields["sharing"] = None if self.noise_known else self.sharing
        fields |= self.shape.description() if self.shape else {}
        return fields | self.transform.description()

    @override
    def state(self) -> State:
        """A lower fidelity's committee is part of this one's."""
        state = super().state()
        if state["lower"]:
            state["lower"] = state["lower"] | {"inner": None}
        return state

    @classmethod
    def from_state(cls, state: State, settings: Settings, inner: Fitted | None = None) -> Field:
        inner, width = inner or Fitted.from_state(state["inner"], settings), len(state["error"])
        arrays: State = {key: check.shaped(state[key], key, (width,)) for key in BY_OUTPUT}
        field = cls(
            **cls._shared_fields(state, inner.widths[0]) | arrays,
            lower=state["lower"] and cls.from_state(state["lower"], settings, inner.lower),
            inner=inner,
            shape=state["shape"] and NoiseShape.from_state(state["shape"]),
            projection=Projection.from_state(state["projection"], width),
            loadings=check.shaped(state["loadings"], "loadings", (inner.widths[1], width)),
        )
        if field.modes is None or field.projection.rank != inner.widths[1]:
            raise ValueError("a field's parts do not fit together")
        return field._checked(inner.encoder.middle)
