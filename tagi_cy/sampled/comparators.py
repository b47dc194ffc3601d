"""The four methods that the variational network's paper compares it with."""

from collections.abc import Iterable
from typing import Unpack, final

import numpy as np

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import State
from tagi_cy.layers import Layer
from tagi_cy.layers._activations import Nonlinearity
from tagi_cy.layers._base import walk
from tagi_cy.sampled.network import SAMPLES, WEAK_PRIOR, Options, SampledNetwork
from tagi_cy.sampled.parameters import Method


@final
class BayesByBackprop(SampledNetwork):
    """A network of independent Gaussian weights, drawn anew in each pass.

    The method is that of Blundell and others (2015). The layers show the weights' means.

    Parameters
    ----------
    layers : iterable of Layer
        The network works on its own copies, and keeps any parameter that was assigned.
    initial_std : float, default 0.5
        The weights' starting std, over the prior's.
    **options
        The keywords that all sampled networks take. ``loss`` is "gaussian" (the default), "squared"
        or "cross_entropy". ``learning_rate`` is Adam's, 0.001 by default. ``passes`` is the number
        of draws in a step, and ``prior_weight`` multiplies the prior's cost. ``dtype``, ``seed``,
        ``n_threads`` and ``input_shape`` are as for `Network`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)
    >>> net = tg.BayesByBackprop([tg.Linear(1, 30), tg.ReLU(), tg.Linear(30, 1)])
    >>> net.fit(x, x**2, 0.05, epochs=5).sample([0.1, 0.7], samples=3).shape
    (3, 2)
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
    """A network that drops units after each activation, in prediction too.

    The method is that of Gal and Ghahramani (2016).

    Parameters
    ----------
    layers : iterable of Layer
        The network works on its own copies, and keeps any parameter that was assigned.
    rate : float, default 0.05
        The probability that a unit is dropped.
    **options
        The keywords that all sampled networks take. ``loss`` is "gaussian" (the default), "squared"
        or "cross_entropy". ``learning_rate`` is Adam's, 0.001 by default. ``passes`` is the number
        of draws in a step, and ``prior_weight`` multiplies the prior's cost. ``dtype``, ``seed``,
        ``n_threads`` and ``input_shape`` are as for `Network`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)
    >>> net = tg.MCDropout([tg.Linear(1, 30), tg.ReLU(), tg.Linear(30, 1)])
    >>> net.fit(x, x**2, 0.05, epochs=5).sample([0.1, 0.7], samples=3).shape
    (3, 2)
    """

    _usual_prior_weight = WEAK_PRIOR

    def __init__(
        self, layers: Iterable[Layer], *, rate: float = 0.05, **options: Unpack[Options]
    ) -> None:
        rate = check.real_number(rate, "rate", below=1)
        super().__init__(layers, Method(dropout=rate), **options)
        if not any(isinstance(layer, Nonlinearity) for layer in walk(self._layers)):
            raise ValueError("MCDropout drops units after activation layers, and has none.")

    def _settings(self) -> State:
        return {"rate": self._method.dropout}


def _with_priors(kind: str, members: int, copies: int, scale: float, perturbation: float) -> Method:
    scale = check.real_number(scale, "prior_scale")
    return Method(kind, members, copies, scale, check.real_number(perturbation, "perturbation"))


@final
class Ensemble(SampledNetwork):
    """Several networks with randomised priors, each with its own noise on the targets.

    The method is that of Osband, Aslanides and Cassirer (2018). The layers show the first member.

    Parameters
    ----------
    layers : iterable of Layer
        The network works on its own copies, and keeps any parameter that was assigned.
    members : int, default 30
        The number of networks, at most 100.
    prior_scale : float, default 3
        The multiple of an untrained twin network that is added to the output.
    perturbation : float, default 1
        The std of the noise that is added to the targets, over that of their own.
    **options
        The keywords that all sampled networks take. ``loss`` is "gaussian" (the default), "squared"
        or "cross_entropy". ``learning_rate`` is Adam's, 0.001 by default. ``passes`` is the number
        of draws in a step, and ``prior_weight`` multiplies the prior's cost. ``dtype``, ``seed``,
        ``n_threads`` and ``input_shape`` are as for `Network`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)
    >>> net = tg.Ensemble([tg.Linear(1, 30), tg.ReLU(), tg.Linear(30, 1)], members=3)
    >>> net.fit(x, x**2, 0.05, epochs=5).sample([0.1, 0.7], samples=3).shape
    (3, 2)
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
    """A network with the weights a + B z, for a standard normal index z.

    The method is that of Dwaracherla and others (2020). The prior function and the targets' noise
    are linear in z too. The layers show a.

    Parameters
    ----------
    layers : iterable of Layer
        The network works on its own copies, and keeps any parameter that was assigned.
    index_size : int, default 20
        The length of z.
    prior_scale : float, default 1
        The multiple of an untrained twin network that is added to the output.
    perturbation : float, default 1
        The std of the noise that is added to the targets, over that of their own.
    **options
        The keywords that all sampled networks take. ``loss`` is "gaussian" (the default), "squared"
        or "cross_entropy". ``learning_rate`` is Adam's, 0.001 by default. ``passes`` is the number
        of draws in a step, and ``prior_weight`` multiplies the prior's cost. ``dtype``, ``seed``,
        ``n_threads`` and ``input_shape`` are as for `Network`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)
    >>> net = tg.Hypermodel([tg.Linear(1, 30), tg.ReLU(), tg.Linear(30, 1)])
    >>> net.fit(x, x**2, 0.05, epochs=5).sample([0.1, 0.7], samples=3).shape
    (3, 2)
    """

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
