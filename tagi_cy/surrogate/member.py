"""One small network whose parameters are conditioned jointly."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tagi_cy._compile import compile_plan, dense_layers
from tagi_cy._kernels.condition import Conditioner, absorb_rows, inverse_factor
from tagi_cy._kernels.linearise import Linearisation
from tagi_cy._types import Array
from tagi_cy.layers import Activation

BIAS_VAR = 0.5
INPUT_BEND_STD, OUTPUT_BEND_STD = 0.2, 0.3


def count_parameters(widths: Sequence[int]) -> int:
    return sum((n_in + 1) * n_out for n_in, n_out in pairwise(widths)) + widths[0] + 1


class Architecture:
    """The plan of a dense network, and the prior on its parameters in the kernels' order.

    Parameters in one group share what is learned of their prior variance: the weights from
    each input, and each later layer's weights and biases. Bends keep the prior that they have.
    """

    def __init__(self, widths: Sequence[int], activation: Activation, warps: bool) -> None:
        self.widths, self.activation, self.warps = tuple(widths), activation, warps
        layers = dense_layers(widths, activation)
        self.plan = compile_plan(layers, self.widths[:1], np.dtype(np.float64))
        # The layers view the plan's vector, so numbering its entries shows where each lies.
        self.plan.mean.view(np.float64)[:] = np.arange(self.plan.size // 8)
        places, prior, groups = [], [], []
        for index, layer in enumerate(layers[::2]):
            n_in, n_out = widths[index : index + 2]
            places.append(np.vstack([layer.arrays["weight_mean"].T, layer.arrays["bias_mean"]]))
            prior.append(np.repeat([(1 if index else 0.5) / n_in] * n_in + [BIAS_VAR], n_out))
            first = widths[0] - 1 + 2 * index
            labels = [first] * n_in + [first + 1] if index else list(range(n_in + 1))
            groups.append(np.repeat(labels, n_out))
        self.places = np.concatenate(places, axis=None).astype(np.int64)
        self.groups = np.concatenate(groups)
        bends = [INPUT_BEND_STD**2] * widths[0] + [OUTPUT_BEND_STD**2] if warps else []
        self.prior_var: Array = np.concatenate([*prior, bends])
        self._local = threading.local()

    def kernel(self) -> Linearisation:
        """This thread's own."""
        if not hasattr(self._local, "kernel"):
            self._local.kernel = Linearisation(self.plan, self.places, self.warps)
        kernel: Linearisation = self._local.kernel
        return kernel


@dataclass(frozen=True)
class Rows:
    """One output's standardised runs."""

    x: Array
    y: Array
    weight: Array  # the inverse of each row's relative noise std

    def __getitem__(self, chosen: np.ndarray | slice) -> "Rows":
        return Rows(self.x[chosen], self.y[chosen], self.weight[chosen])


@dataclass(frozen=True)
class Member:
    """Immutable, so that an earlier state is kept just by holding on to it."""

    architecture: Architecture
    theta: Array
    prior_std: Array
    noise: float  # variance of a row of weight one
    damping: float = 10.0
    # Lower triangular U: θ/prior_std has the posterior covariance Uᵀ U. Set by `settled`.
    factor: Array | None = None

    @classmethod
    def start(
        cls, architecture: Architecture, scale: float, noise: float, rng: np.random.Generator
    ) -> "Member":
        """A draw from the prior, with a nearly flat output and no warp."""
        n_weights = len(architecture.places)
        std = np.sqrt(architecture.prior_var)
        std[:n_weights] *= scale
        theta = rng.normal(0, std)
        theta[n_weights - architecture.widths[-2] - 1 : n_weights] *= 0.1
        theta[n_weights:] = 0
        return cls(architecture, theta, std, noise)

    def improved(
        self, rows: Rows, steps: int, least_noise: float | None, learns_prior: bool
    ) -> "Member":
        """After more steps. Every third also re-estimates the noise and the prior, unless
        there is no `least_noise`."""
        conditioner = Conditioner(self.architecture.kernel(), rows.x, rows.y, rows.weight)
        theta, std, damping = self.theta.copy(), self.prior_std, self.damping
        noise = max(self.noise, least_noise or 0)
        for step in range(1, steps + 1):
            if step % 3 or least_noise is None:
                damping = conditioner.step(theta, std, noise, damping)
                continue
            determined = np.full(len(theta), np.nan)
            damping = conditioner.step(theta, std, noise, damping, determined)
            if np.isnan(determined[0]):
                estimate = 4 * noise
            else:
                # MacKay's update: the misfit over the rows that no parameter has used up. The
                # features adapt too, so each counts a quarter more, or noise would be fitted.
                free = max(len(rows.y) - 1.25 * determined.sum(), 0.02 * len(rows.y))
                estimate = conditioner.misfit / free
                if learns_prior:
                    std = self._learned_prior(theta, std, determined.clip(1e-12, 1), noise)
            estimate = min(max(estimate, noise / 4, least_noise), 4 * noise)
            damping = max((1 + damping) * (noise / estimate) ** 0.5 - 1, 0.01)
            noise = estimate
        return Member(self.architecture, theta, std, noise, damping)

    def _learned_prior(self, theta: Array, std: Array, determined: Array, noise: float) -> Array:
        """MacKay's variance for each group, Σθ²/Σdetermined, and then for each weight with its
        group's counting as one observation. Inputs pay three more, which prunes the inert ones.
        No variance fades much faster than the noise: what is unused in a coarse fit may matter
        in a fine one."""
        groups = self.architecture.groups
        n = len(groups)
        square, determined, old = theta[:n] ** 2, determined[:n], std[:n] ** 2
        counts = np.bincount(groups, determined)
        counts[: self.architecture.widths[0]] += 3
        shared = (np.bincount(groups, square) / counts)[groups]
        var = ((square + shared) / (determined + 1)).clip(old / 4, old * 4)
        var = var.clip(min(0.01 * noise, 1) * self.architecture.prior_var[:n], 1e4)
        return np.concatenate([np.sqrt(var), std[n:]])

    def jacobian(self, x: Array) -> tuple[Array, Array]:
        """The outputs, and their derivatives (n, P) by θ/prior_std."""
        jacobian = np.empty((len(x), len(self.theta)))
        return self.architecture.kernel().run(self.theta, x, self.prior_std, jacobian), jacobian

    def conditioned(self, rows: Rows) -> tuple["Member", Array]:
        """The member with its posterior covariance, (I + JᵀJ/σ²)⁻¹, and the step in θ/prior_std
        that is still left to the linearised posterior's mean. A QR factorisation of [I; J/σ],
        with the residuals beside it, avoids JᵀJ, whose rounding would swamp I on noise-free data.
        """
        size = len(self.theta)
        upper = np.eye(size + 1, order="F")
        upper[:size, size] = -self.theta / self.prior_std
        for first in range(0, len(rows.y), 2048):
            part = rows[first : first + 2048]
            mean, jacobian = self.jacobian(part.x)
            block = np.empty((len(mean), size + 1), order="F")
            block[:, :size], block[:, size] = jacobian, part.y - mean
            block *= (part.weight / self.noise**0.5)[:, None]
            absorb_rows(upper.T, block.T)
        factor = inverse_factor(upper.T)[:size, :size].copy()
        return replace(self, factor=factor), upper[:size, size] @ factor

    def settled(self, rows: Rows) -> "Member":
        return self.conditioned(rows)[0]

    def slopes(self, x: Array) -> Array:
        """(n, X): the derivatives by the inputs."""
        slopes = np.empty_like(x)
        self.architecture.kernel().run(self.theta, x, by_inputs=slopes)
        return slopes

    def unpacked(self) -> tuple[list[Array], Array]:
        """Each layer's weights (in, out) with its biases below, and the bends."""
        shapes = [(n_in + 1, n_out) for n_in, n_out in pairwise(self.architecture.widths)]
        *parts, bends = np.split(self.theta, np.cumsum([rows * n for rows, n in shapes]))
        stack = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        return stack, bends if self.architecture.warps else np.zeros(shapes[0][0])

    def mean(self, x: Array) -> Array:
        return self.architecture.kernel().run(self.theta, x)

    def moments(self, x: Array) -> tuple[Array, Array]:
        assert self.factor is not None
        return self.architecture.kernel().moments(self.theta, x, self.prior_std, self.factor)
