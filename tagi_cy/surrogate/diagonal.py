"""posterior="diagonal": the published method, stopped and calibrated on held-out rows."""

import functools
from dataclasses import dataclass, replace
from typing import Self, final

import numpy as np

from tagi_cy._network import Network
from tagi_cy._utils.types import Array, Generators, Indices, State
from tagi_cy.surrogate.data import Data, HeldOut, Job
from tagi_cy.surrogate.folds import Folds, all_but
from tagi_cy.surrogate.layerwise import stack_of
from tagi_cy.surrogate.member import (
    Description,
    Finished,
    Function,
    Layered,
    Member,
    Trainer,
)
from tagi_cy.surrogate.schedule import Rounds
from tagi_cy.surrogate.settings import Settings
from tagi_cy.surrogate.wide import (
    Features,
    WideTraining,
    describe_network,
    serial,
    train,
    train_until_best,
)


@final
@dataclass(frozen=True)
class Diagonal(Member):
    name = "diagonal"

    network: Network
    noise: Array  # (Y,)

    @classmethod
    def of(cls, network: Network) -> Self:
        noise = network.predict(np.zeros((1, network.n_inputs))).noise_var[0].astype(float)
        return cls(serial(network), noise)

    def updated(self, every: Data | None, new: Data, job: Job) -> Self:
        network = Network(self.network.layers, n_threads=job.n_threads, calibrate=False)
        noise = np.ones(1) if new.noise is None else new.noise
        noise = noise if new.known else noise * self.noise
        train(network, Data(new.x, new.y, np.broadcast_to(noise, new.y.shape), known=True), 1, job)
        return replace(self, network=serial(network))

    def moments(self, x: Array) -> tuple[Array, Array]:
        prediction = self.network.predict(x)
        return prediction.mean, prediction.epistemic_var

    def mean(self, x: Array) -> Array:
        return self.network.predict(x).mean

    def jacobian(self, x: Array) -> Array:
        return self.network.jacobian(x)

    def layered(self) -> Layered:
        return Layered([stack_of(self.network)])

    def description(self) -> Description:
        return Description("DIAGONAL", self.network, {})

    @functools.cached_property
    def _output_layer(self) -> tuple[Features, Array]:
        last = self.network.layers[-1]
        return Features(self.network), np.column_stack([last.weight_var, last.bias_var])

    def _basis(self, x: Array) -> tuple[Array, Array]:
        """A deviation is the output layer's, scaled at each point to the whole diagonal variance.
        These are its features (n, H) and that scale (n, Y)."""
        features, variances = self._output_layer
        phi = features(x)
        return phi, np.sqrt(self.moments(x)[1] / (phi**2 @ variances.T))

    def difference_var(self, a: Array, b: Array) -> Array:
        (phi, scale), (other, other_scale) = self._basis(a), self._basis(b)
        change, growth, variances = phi - other, scale - other_scale, self._output_layer[1].T
        return np.asarray(
            scale**2 * (change**2 @ variances)
            + 2 * scale * growth * (change * other @ variances)
            + growth**2 * (other**2 @ variances)
        )

    def deviations(self, rngs: Generators) -> Function:
        moves = np.array([rng.normal(0, np.sqrt(self._output_layer[1])) for rng in rngs])

        def evaluate(x: Array) -> Array:
            phi, scale = self._basis(x)
            return np.asarray(phi @ moves.mT * scale)

        return evaluate

    @property
    def widths(self) -> tuple[int, int]:
        return self.network.n_inputs, self.network.n_outputs

    def label(self) -> str:
        return describe_network(self.network, self.network.n_outputs)

    def state(self) -> State:
        return {"network": self.network._state(), "noise": self.noise}

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Self:
        return cls(serial(Network._rebuilt(state["network"])), state["noise"])


@final
class DiagonalTrainer(Trainer):
    def __init__(self) -> None:
        self.training = WideTraining()

    def hold_out(self, data: Data, folds: Folds, job: Job) -> Rounds[HeldOut]:
        def blind(fold: Indices, own: Job) -> tuple[Network, int, State]:
            network, epochs = train_until_best(data[all_but(fold, len(data.x))], own)
            member = Diagonal.of(network)
            held = HeldOut.of(*member.moments(data.x[fold]), member.noise)
            return network, epochs, {"held": vars(held)}

        parts = yield from self.training.hold_out(blind, folds, job)
        held = [HeldOut(**part["held"]) for part in parts]
        return HeldOut.merge(held, lambda arrays: np.concatenate(arrays)[None])

    def finish(self, data: Data, weights: Array, job: Job) -> Rounds[list[Finished]]:
        yield from ()
        return [Finished(Diagonal.of(self.training.final(data, job)), 0)]
