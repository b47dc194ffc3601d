"""posterior="diagonal": the published method, stopped and calibrated on held-out rows."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar, final

import numpy as np

from tagi_cy._compile import dense_layers
from tagi_cy._network import Network, at_means
from tagi_cy._types import Array, State
from tagi_cy.surrogate.layerwise import stack_of
from tagi_cy.surrogate.posterior import (
    TINY,
    Data,
    Draw,
    HeldOut,
    Job,
    Layered,
    Posterior,
    Reweigh,
    all_but,
    deal_folds,
    serial,
)
from tagi_cy.surrogate.settings import Settings

P = TypeVar("P", bound=Posterior)
FEW = 2500  # rows


def _count(data: Data, job: Job) -> int:
    return int(job.shards.total(len(data.x)))


def _train(network: Network, data: Data, epochs: int, job: Job) -> None:
    std = np.sqrt(data.noise + 1e-6) if data.known and data.noise is not None else None
    batch_size = max(int(np.clip(_count(data, job) // 100, 16, 64)) // job.shards.size, 4)

    def fit() -> Network:
        comm = job.shards.comm
        return network.fit(data.x, data.y, std, epochs, batch_size, progress=False, comm=comm)

    if job.journal is None:
        fit()
    else:
        network._become(job.step(lambda: fit()._state()))


def _new_network(data: Data, job: Job) -> Network:
    n, n_inputs, settings = _count(data, job), data.x.shape[1], job.settings
    hidden = settings.hidden or (
        (64, 64) if n < 5000 else (128, 128) if n < 20_000 else (128, 128, 128)
    )
    layers = dense_layers((n_inputs, *hidden, data.y.shape[1]), settings.activation)
    network = Network(layers, dtype="float32", seed=job.seed, n_threads=job.n_threads)
    for layer in network.layers[::2]:
        for name, array in layer.arrays.items():
            array *= (settings.prior_scale or 1) ** (2 if name.endswith("var") else 1)
    return network


def _train_until_best(data: Data, held: Data, job: Job) -> tuple[Network, int]:
    """The latest network whose held-out error is within chance of the least, and its epochs.
    Each look at that error is a quarter further on than the last."""
    network, fixed = _new_network(data, job), job.settings.iterations
    n, n_held = _count(data, job), _count(held, job)
    limit = fixed or int(np.clip(2_000_000 // n, 3, 300))
    precisions, chance = held.precisions(data.noise_levels(job.shards)), 1 / np.sqrt(n_held)
    best, lowest, done = (network, 0), np.inf, 0
    while done < min(limit, fixed or 2 * best[1] + 8):
        # Before a few hundred steps, the parameters still follow the latest batch.
        epochs = min(1 + done // 4 if done else 1 + 4000 // max(n, 16), limit - done)
        _train(network, data, epochs, job)
        done += epochs
        job.report(done / limit)
        squares = (network.predict(held.x).mean - held.y) ** 2 * precisions
        error = job.shards.first(np.log(job.shards.total(squares.sum(0)) / n_held + TINY).mean())
        lowest = min(lowest, error)
        if error < lowest + chance or fixed:
            best = copy.deepcopy(network), done
    return best


def cross_fit(
    data: Data, job: Job, build: Callable[[Network, Data], tuple[P, Array]], targets: Data
) -> tuple[Network, HeldOut]:
    """A network for all the rows, and held-out predictions of what `build` makes of such networks.
    The networks learn `targets`, which has the same rows.

    Few rows are all held out, a fifth at a time. Of many, one share is enough, and the network
    that was trained on the others then takes them in.
    """
    n, rng = _count(data, job), np.random.default_rng(job.seed)
    few = n < FEW
    folds = deal_folds(data.x, 5 if few else max(10, n // 20_000), rng)[: None if few else 1]
    parts, epochs = [], []
    for index, fold in enumerate(folds):
        others = all_but(fold, len(data.x))
        training, stage = targets[others], job.stage(index, len(folds) + few)
        network, best = _train_until_best(training, targets[fold], stage)
        posterior, noise = build(network, training if targets is data else data[others])
        parts.append(posterior.moments(data.x[fold]))
        epochs.append(best)
    mean, var = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    if few:
        network = _new_network(targets, job)
    _train(network, targets, int(np.median(epochs)) if few else 1 + epochs[0] // 5, job)
    return network, HeldOut(np.concatenate(folds), mean, var, noise)


def describe_network(network: Network, n_outputs: int) -> str:
    return "-".join(map(str, [*(each.n_inputs for each in network.layers[::2]), n_outputs]))


class Features:
    """The last hidden layer at its mean parameters, and a constant."""

    def __init__(self, network: Network) -> None:
        self.network = serial(network)
        self.size = network.layers[-1].n_inputs + 1
        self.hidden = at_means(network.layers[:-1], None, 1).draw(0)

    def __call__(self, x: Array) -> Array:
        return np.column_stack([self.hidden(x), np.ones(len(x))])


@final
@dataclass(frozen=True)
class DiagonalPosterior(Posterior):
    name = "diagonal"

    network: Network
    noise: Array  # (Y,)

    @classmethod
    def of(cls, network: Network, data: Data) -> tuple[Self, Array]:
        noise = network.predict(np.zeros((1, network.n_inputs))).noise_var[0].astype(float)
        return cls(serial(network), noise), noise

    @classmethod
    def fit(cls, data: Data, job: Job, reweigh: Reweigh) -> tuple[Self, HeldOut]:
        network, held = cross_fit(data, job, cls.of, data)
        reweigh(held)
        return cls.of(network, data)[0], held

    def updated(self, data: Data, job: Job) -> Self:
        network = Network(self.network.layers, n_threads=job.n_threads)
        noise = np.ones(1) if data.noise is None else data.noise
        noise = noise if data.known else noise * self.noise
        _train(
            network, Data(data.x, data.y, np.broadcast_to(noise, data.y.shape), known=True), 1, job
        )
        return replace(self, network=serial(network))

    def moments(self, x: Array) -> tuple[Array, Array]:
        prediction = self.network.predict(x)
        return prediction.mean, prediction.epistemic_var

    def mean(self, x: Array) -> Array:
        return self.network.predict(x).mean

    def jacobian(self, x: Array) -> Array:
        return self.network.jacobian(x)

    def layerwise(self) -> Layered:
        return Layered(stack_of(self.network), np.eye(self.network.n_outputs))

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

    def draw(self, rng: np.random.Generator) -> Draw:
        moves = rng.normal(0, np.sqrt(self._output_layer[1]))

        def evaluate(x: Array) -> tuple[Array, Array]:
            phi, scale = self._basis(x)
            return self.mean(x), phi @ moves.T * scale

        return evaluate

    @property
    def widths(self) -> tuple[int, int]:
        return self.network.n_inputs, self.network.n_outputs

    def describe(self) -> str:
        return describe_network(self.network, self.network.n_outputs)

    def state(self) -> State:
        return {"network": self.network._state(), "noise": self.noise}

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> Self:
        return cls(serial(Network._from_state(state["network"])), state["noise"])
