"""Some of a committee's outputs, predicted by their own members alone."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import final, override

from tagi_cy._utils.types import Array, Generators, Indices
from tagi_cy.surrogate.predictor import Predictor


@final
@dataclass(frozen=True, kw_only=True)
class Selection(Predictor):
    whole: Predictor
    running: Predictor  # the same, with the other outputs' members at rest
    outputs: Indices

    @classmethod
    def of(cls, whole: Predictor, running: Predictor, outputs: Indices) -> Selection:
        shared = {each.name: getattr(whole, each.name) for each in fields(Predictor)}
        shared |= {"transform": whole.transform.outputs(outputs), "lower": None}
        shared["modes"] = None if whole.modes is None else whole.modes[:, outputs]
        return cls(**shared, whole=whole, running=running, outputs=outputs)

    @property
    @override
    def widths(self) -> tuple[int, int]:
        return self.whole.widths[0], len(self.outputs)

    @property
    @override
    def row_size(self) -> int:
        return self.whole.row_size

    @override
    def latent_mean(self, x: Array) -> Array:
        return self.running.latent_mean(x)[:, self.outputs]

    @override
    def latent(self, x: Array) -> tuple[Array, Array, Array]:
        mean, var, noise = (each[:, self.outputs] for each in self.running.latent(x))
        return mean, var, noise

    @override
    def inherited(self, x: Array) -> list[Array]:
        return [each[:, self.outputs] for each in self.running.inherited(x)]

    @override
    def latent_jacobian(self, x: Array) -> tuple[Array, Array]:
        mean, slopes = self.running.latent_jacobian(x)
        return mean[:, self.outputs], slopes[:, self.outputs]

    @override
    def jacobian_var(self, x: Array) -> tuple[Array]:
        return (self.running.jacobian_var(x)[0][:, self.outputs],)

    @override
    def latent_draws(self, rngs: Generators) -> Callable[[Array], Array]:
        """The modes mix all the outputs' deviations, so here every member runs."""
        draws = self.whole.latent_draws(rngs)
        return lambda x: draws(x)[..., self.outputs]

    @override
    def independent_noise(self, x: Array, noise: Array) -> Array:
        return self.whole.independent_noise(x, noise)

    @override
    def narrowed(self, outputs: Indices) -> Predictor:
        return self.whole.narrowed(self.outputs[outputs])
