"""Finds in held-out residuals whether, and how, the noise depends on the inputs."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from tagi_cy._core.compile import dense_layers
from tagi_cy._network import Network
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.layers import GELU
from tagi_cy.surrogate.data import TINY, Data, HeldOut, Job
from tagi_cy.surrogate.folds import all_but, deal_folds, group_equal_rows
from tagi_cy.surrogate.wide import serial

# Below this variance, what looks like noise is mostly the fit's own error, and rows where that
# is large should not count for less.
REAL_NOISE = 1e-3


@dataclass(frozen=True)
class NoiseShape:
    """The noise variance relative to its mean, as a function of the inputs.

    A network predicts the cube root of the squared residuals, which is close to Gaussian
    (Wilson and Hilferty). The `slopes` are what cross-validation bears out of that prediction.
    """

    network: Network
    slopes: Array  # (Y,); zero for constant noise
    means: Array  # (Y,)
    powers: Array  # (Y,): 1 where training weighs the rows by the shape, and 0 elsewhere

    def __call__(self, x: Array) -> Array:
        return self.from_roots(self.network.predict(x).mean)

    def from_roots(self, predicted: Array) -> Array:
        # A smooth floor keeps the variance positive, and a ceiling finite far from the data.
        root = np.minimum(1 + self.slopes * predicted, 10)
        root = np.where(root < 0.3, 0.09 / (0.6 - np.minimum(root, 0.3)), root)
        return np.asarray(root**3 / self.means)

    def weigh(self, data: Data) -> Data:
        return replace(data, noise=self(data.x) ** self.powers) if self.powers.any() else data

    def description(self) -> State:
        """For the exported C."""
        return {"shape": self.network, "shape_slopes": self.slopes, "shape_means": self.means}

    def state(self) -> State:
        return vars(self) | {"network": self.network._state()}

    @classmethod
    def from_state(cls, state: State) -> NoiseShape:
        network = serial(Network._rebuilt(state["network"]))
        return cls(network, state["slopes"], state["means"], state["powers"])


def find_noise_shape(rows: Data, held: HeldOut, job: Job) -> tuple[NoiseShape, Array] | None:
    """The shape and its cross-validated values at the held-out `rows`, if they show one."""
    if rows.known:
        return None
    squares = (rows.y - held.mean) ** 2 / (held.var + held.noise + TINY)
    # Where the model's own variance outweighs the noise, that already has the shape.
    noise = held.noise.mean(axis=0)
    if (found := shape_of(rows.x, squares, noise > np.median(held.var, axis=0), job)) is None:
        return None
    return replace(found[0], powers=found[0].powers * (noise > REAL_NOISE)), found[1]


def shape_of(
    x: Array, squares: Array, noisy: np.ndarray, job: Job
) -> tuple[NoiseShape, Array] | None:
    """The same from squared residuals (n, Y), for the outputs that are `noisy`."""
    wanted = job.settings.heteroscedastic
    if not (wanted or (wanted is None and len(x) >= 50 and noisy.any())):
        return None
    roots = np.cbrt(squares)
    roots = roots / (roots.mean(axis=0) + TINY) - 1
    layers = dense_layers((x.shape[1], 24, roots.shape[1]), GELU())
    epochs = int(np.clip(40_000 // len(x), 4, 40))

    def train(chosen: Indices) -> Network:
        network = Network(layers, seed=job.seed, n_threads=job.n_threads, calibrate=False)
        return network.fit(x[chosen], roots[chosen], 1.0, epochs, progress=False)

    predicted = np.empty_like(roots)

    def predict(fold: Indices) -> None:
        predicted[fold] = train(all_but(fold, len(x))).predict(x[fold]).mean

    folds = deal_folds(group_equal_rows(x), 4, np.random.default_rng(job.seed))
    parallel_map(predict, folds, job.n_threads)
    length = np.linalg.norm(predicted, axis=0) + TINY
    slopes = np.sum(predicted * roots, axis=0) / length**2
    if wanted:
        slopes = slopes.clip(0.1, 1.2)
    else:
        # The slope must be more standard errors than chance would reach in any of the outputs.
        # Repeats of an input share the model's error there, so they count as one row.
        repeats = len(x) / (group_equal_rows(x).max() + 1)
        standard_error = roots.std(axis=0) * repeats**0.5 / length
        needed = -NormalDist().inv_cdf(2e-4 / len(slopes)) * standard_error
        slopes = np.where(noisy & (slopes > needed), slopes.clip(0, 1.2), 0)
    if not slopes.any():
        return None
    powers = 1.0 * (slopes > 0)
    shape = NoiseShape(serial(train(np.arange(len(x)))), slopes, np.ones(len(slopes)), powers)
    shape = replace(shape, means=shape.from_roots(predicted).mean(axis=0))
    return shape, shape.from_roots(predicted)
