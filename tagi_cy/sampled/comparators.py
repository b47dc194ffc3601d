"""The four methods that the variational network's paper compares it with."""

from collections.abc import Iterable
from typing import Unpack, final

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import State
from tagi_cy.layers import Activation, Layer
from tagi_cy.layers._base import walk
from tagi_cy.sampled.network import SAMPLES, WEAK_PRIOR, Options, SampledNetwork
from tagi_cy.sampled.parameters import Method


@final
class BayesByBackprop(SampledNetwork):
    """Independent Gaussian weights, drawn anew in each pass (Blundell and others, 2015).

    Their stds start at `initial_std` times the prior's. The layers show the means.
    """

    def __init__(
        self, layers: Iterable[Layer], *, initial_std: float = 0.5, **options: Unpack[Options]
    ) -> None:
        self._initial_std = check.real_number(initial_std, "initial_std", least=1e-12)
        super().__init__(layers, Method("gaussian", copies=2), **options)
        std = self._initial_std * np.sqrt(self._plan.var.view(self._dtype))
        self._parameters.copies[1] = np.log(std, out=np.full_like(std, -1e3), where=std > 0)

    def _settings(self) -> State:
        return {"initial_std": self._initial_std}


@final
class MCDropout(SampledNetwork):
    """Drops units at that `rate` after each activation layer, in prediction too (Gal and
    Ghahramani, 2016)."""

    _usual_prior_weight = WEAK_PRIOR

    def __init__(
        self, layers: Iterable[Layer], *, rate: float = 0.05, **options: Unpack[Options]
    ) -> None:
        rate = check.real_number(rate, "rate", below=1)
        super().__init__(layers, Method(dropout=rate), **options)
        if not any(isinstance(layer, Activation) for layer in walk(self._layers)):
            raise ValueError("MCDropout drops units after activation layers, and has none.")

    def _settings(self) -> State:
        return {"rate": self._method.dropout}


def _with_priors(kind: str, members: int, copies: int, scale: float, perturbation: float) -> Method:
    scale = check.real_number(scale, "prior_scale")
    return Method(kind, members, copies, scale, check.real_number(perturbation, "perturbation"))


@final
class Ensemble(SampledNetwork):
    """`members` networks with randomised priors (Osband, Aslanides and Cassirer, 2018).

    Each is added to an untrained twin times `prior_scale`, and fits targets with noise of its
    own, `perturbation` times the noise's std. The layers show the first member.
    """

    def __init__(
        self,
        layers: Iterable[Layer],
        *,
        members: int = 30,
        prior_scale: float = 3.0,
        perturbation: float = 1.0,
        **options: Unpack[Options],
    ) -> None:
        members = check.whole_number(members, "members", most=SAMPLES)
        method = _with_priors("fixed", members, 1, prior_scale, perturbation)
        super().__init__(layers, method, **options)
        if members > 1:
            self._parameters.draw(self._parameters.copies[1:], [self.seed, 1, 1])
        if self._parameters.prior is not None:
            self._parameters.draw(self._parameters.prior, [self.seed, 1, 2])

    def _settings(self) -> State:
        names = "members", "prior_scale", "perturbation"
        return {name: getattr(self._method, name) for name in names}

    def _count(self, samples: int | None) -> int:
        """More samples than members would only count some of them twice."""
        members = self._method.members
        return members if samples is None else min(super()._count(samples), members)


@final
class Hypermodel(SampledNetwork):
    """Weights a + B z, for a standard normal z of `index_size` entries (Dwaracherla and others,
    2020). Its prior function and perturbed targets are as an `Ensemble`'s, and linear in z. The
    layers show a."""

    _usual_passes = 8

    def __init__(
        self,
        layers: Iterable[Layer],
        *,
        index_size: int = 20,
        prior_scale: float = 1.0,
        perturbation: float = 1.0,
        **options: Unpack[Options],
    ) -> None:
        size = check.whole_number(index_size, "index_size", most=255)
        method = _with_priors("linear", 1, 1 + size, prior_scale, perturbation)
        super().__init__(layers, method, **options)
        self._parameters.draw(self._parameters.copies[1:], [self.seed, 1, 1], 0.3 / size**0.5)
        if (prior := self._parameters.prior) is not None:
            self._parameters.draw(prior[:1], [self.seed, 1, 2])
            self._parameters.draw(prior[1:], [self.seed, 1, 3], size**-0.5)

    def _settings(self) -> State:
        shared = {name: getattr(self._method, name) for name in ("prior_scale", "perturbation")}
        return {"index_size": self._method.copies - 1} | shared
