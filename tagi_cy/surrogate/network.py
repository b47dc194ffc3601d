"""One small network whose parameters are conditioned jointly."""

import bisect
import dataclasses
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self, final

import numpy as np

from tagi_cy._core.compile import compile_plan, dense_layers
from tagi_cy._kernels.laplace.gauss_newton import GaussNewton
from tagi_cy._kernels.laplace.linearise import Linearisation, warp
from tagi_cy._runtime.simd import instruction_set, kernel_table
from tagi_cy._runtime.threads import check_cancelled
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Generators, State
from tagi_cy.layers import Activation
from tagi_cy.surrogate.data import LEAST_NOISE, STEP, TINY, Data, Job, Rows
from tagi_cy.surrogate.layerwise import between, fixed_network
from tagi_cy.surrogate.linear_posterior import condition_weights
from tagi_cy.surrogate.member import (
    Description,
    Function,
    Layered,
    Member,
    Stack,
    in_single_precision,
    packed,
    unpacked,
)
from tagi_cy.surrogate.settings import Settings

FLOOR, CEILING = 0.1, 5.0  # where the inputs' and the output's warps turn straight in training
MOST_ROWS = 20_000
WORK = 2.5e9  # products in one step, beyond which a network sees a sample of the rows
BIAS_VAR = 0.5
INPUT_WARP_STD, OUTPUT_WARP_STD = 0.2, 0.3


def count_parameters(widths: Sequence[int]) -> int:
    return sum((n_in + 1) * n_out for n_in, n_out in pairwise(widths)) + widths[0] + 1


def step_work(n: int, size: int) -> float:
    """The products in one step of a network with that many parameters."""
    return float(n * size * min(n, size) + min(n, size) ** 3)


def affordable_rows(size: int, work: float = WORK) -> int:
    return max(bisect.bisect(range(1, MOST_ROWS + 1), work, key=lambda n: step_work(n, size)), 200)


class Architecture:
    """The plan of a dense network, and the prior on its parameters in the kernels' order.

    Parameters in one group share what is learned of their prior variance: the weights from
    each input, and each later layer's weights and biases. Warp parameters keep their prior.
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
        kappas = [INPUT_WARP_STD**2] * widths[0] + [OUTPUT_WARP_STD**2] if warps else []
        self.prior_var: Array = np.concatenate([*prior, kappas])
        self._local = threading.local()

    def kernel(self, ceiling: float) -> Linearisation:
        """This thread's own."""
        if not hasattr(self._local, "kernel"):
            self._local.kernel = Linearisation(self.plan, self.places, self.warps)
        kernel: Linearisation = self._local.kernel
        kernel.floor, kernel.ceiling = FLOOR, ceiling
        return kernel


@functools.lru_cache(maxsize=16)
def _architecture(
    widths: tuple[int, ...], activation: Activation, warps: bool, _instruction_set: str
) -> Architecture:
    return Architecture(widths, activation, warps)


def shared_architecture(widths: Sequence[int], activation: Activation, warps: bool) -> Architecture:
    """One plan for all the members of a shape."""
    return _architecture(tuple(widths), activation, warps, instruction_set())


@final
@dataclass(frozen=True)
class SmallNetwork(Member):
    """Its output is shift + scale times that of the warped network, in whose units the other
    fields are."""

    name = "network"

    architecture: Architecture
    theta: Array
    prior_std: Array
    noise: float  # variance of a row of weight one
    shift: float = 0
    scale: float = 1
    damping: float = 10.0
    ceiling: float = CEILING
    least_noise: float | None = None  # None if learning the noise any further would overfit
    # Lower triangular U: θ/prior_std has the posterior covariance Uᵀ U.
    factor: Array | None = None

    @classmethod
    def start(
        cls, architecture: Architecture, rows: Rows, prior_scale: float, rng: np.random.Generator
    ) -> SmallNetwork:
        """A draw from the prior, with a nearly flat output and no warp. Its noise is a part of
        what a linear fit leaves: enough to start smooth, and too little for the data to pass for
        pure noise."""
        n_weights = len(architecture.places)
        std = np.sqrt(architecture.prior_var)
        std[:n_weights] *= prior_scale
        theta = rng.normal(0, std)
        theta[n_weights - architecture.widths[-2] - 1 : n_weights] *= 0.1
        theta[n_weights:] = 0
        shift, scale = float(rows.y.mean()), float(rows.y.std()) + TINY**0.5
        design = np.column_stack([rows.x, np.ones(len(rows.y))]) * rows.weight[:, None]
        target = (rows.y - shift) / scale * rows.weight
        residual = target - design @ np.linalg.lstsq(design, target, rcond=None)[0]
        noise = 0.09 * max(float(np.mean(residual**2)), 0.01)
        least_noise = max(rows.level / scale**2, LEAST_NOISE)
        return cls(architecture, theta, std, noise, shift, scale, least_noise=least_noise)

    def improved(self, rows: Rows, steps: int, learns_prior: bool) -> Self:
        """After more steps. Every third also re-estimates the noise and the prior, unless
        there is no `least_noise`."""
        y, weight, least_noise = rows.y - self.shift, rows.weight, self.least_noise
        if rows.slopes is not None:
            y = np.append(y, 2 * STEP * rows.slopes.value)
            weight = np.append(weight, np.full(2 * rows.n_slopes, rows.slopes.weight / (2 * STEP)))
        kernel = self.architecture.kernel(CEILING)
        solver = GaussNewton(kernel, rows.points(), y / self.scale, weight)
        theta, std, damping = self.theta.copy(), self.prior_std, self.damping
        noise = max(self.noise, least_noise or 0)
        for step in range(1, steps + 1):
            check_cancelled()
            if step % 3 or least_noise is None:
                damping = solver.step(theta, std, noise, damping)
                continue
            gamma = np.full(len(theta), np.nan)
            damping = solver.step(theta, std, noise, damping, gamma)
            if np.isnan(gamma[0]):
                estimate = 4 * noise
            else:
                # MacKay's update: the misfit over the rows that no parameter has used up. The
                # features adapt too, so each counts a quarter more, or noise would be fitted.
                free = max(len(y) - 1.25 * gamma.sum(), 0.02 * len(y))
                estimate = solver.misfit / free
                if learns_prior:
                    std = self._learned_prior(theta, std, gamma.clip(1e-12, 1), noise)
            estimate = min(max(estimate, noise / 4, least_noise), 4 * noise)
            damping = max((1 + damping) * (noise / estimate) ** 0.5 - 1, 0.01)
            noise = estimate
        member = replace(self, theta=theta, prior_std=std, noise=float(noise), damping=damping)
        return replace(member, ceiling=CEILING, factor=None)

    def _learned_prior(self, theta: Array, std: Array, gamma: Array, noise: float) -> Array:
        """MacKay's variance for each group, Σθ²/Σγ, and then for each weight with its
        group's counting as one observation. Inputs pay three more, which prunes the inert ones.
        No variance fades much faster than the noise: what is unused in a coarse fit may matter
        in a fine one."""
        groups = self.architecture.groups
        n = len(groups)
        square, gamma, old = theta[:n] ** 2, gamma[:n], std[:n] ** 2
        counts = np.bincount(groups, gamma)
        counts[: self.architecture.widths[0]] += 3
        shared = (np.bincount(groups, square) / counts)[groups]
        var = ((square + shared) / (gamma + 1)).clip(old / 4, old * 4)
        var = var.clip(min(0.01 * noise, 1) * self.architecture.prior_var[:n], 1e4)
        return np.concatenate([np.sqrt(var), std[n:]])

    def capped(self, rows: Rows) -> Self:
        """With the output's warp straight once it is twice as steep as at any of the rows."""
        kappa = self.theta[-1] * self.architecture.warps
        steepest = 1 + max(float(np.max(kappa * (rows.y - self.shift) / self.scale)), 0)
        return replace(self, ceiling=min(float(np.log(2 * steepest)), CEILING))

    def with_covariance(self, rows: Rows) -> Self:
        """(I + JᵀJ/σ²)⁻¹."""
        more = np.full(rows.n_slopes, rows.slopes.weight if rows.slopes else 0)
        _, factor = condition_weights(
            lambda part: (rows.features(self.by_parameters, part), np.zeros(1)),
            np.append(rows.weight, more) / (self.scale * self.noise**0.5),
            len(self.theta),
        )
        return replace(self, factor=factor)

    @property
    def _kernel(self) -> Linearisation:
        return self.architecture.kernel(self.ceiling)

    def by_parameters(self, x: Array) -> Array:
        """(n, P): the output's derivatives by θ/prior_std."""
        jacobian = np.empty((len(x), len(self.theta)))
        self._kernel.run(self.theta, x, self.scale * self.prior_std, jacobian)
        return jacobian

    @property
    def widths(self) -> tuple[int, int]:
        return self.architecture.widths[0], 1

    def mean(self, x: Array) -> Array:
        return self.shift + self.scale * self._kernel.run(self.theta, x)[:, None]

    def moments(self, x: Array) -> tuple[Array, Array]:
        assert self.factor is not None
        mean, var = self._kernel.moments(self.theta, x, self.scale * self.prior_std, self.factor)
        return self.shift + self.scale * mean[:, None], var[:, None]

    def jacobian(self, x: Array) -> Array:
        slopes = np.empty_like(x)
        self._kernel.run(self.theta, x, by_inputs=slopes)
        return self.scale * slopes[:, None]

    def difference_var(self, a: Array, b: Array) -> Array:
        assert self.factor is not None
        change = (self.by_parameters(a) - self.by_parameters(b)) @ self.factor.T
        return np.asarray(np.sum(change**2, axis=1, keepdims=True))

    def deviations(self, rngs: Generators) -> Function:
        """J δ with δ ~ N(0, Σ). It is linearised because good fits lie in a narrow, curved valley,
        which parameters drawn from Σ would leave."""
        assert self.factor is not None
        moves = np.array([rng.normal(size=len(self.theta)) for rng in rngs]) @ self.factor
        return lambda x: (moves @ self.by_parameters(x).T)[..., None]

    @property
    def variance_work(self) -> int:
        return len(self.theta) ** 2

    def without_variance(self) -> Self:
        return replace(self, factor=None)

    def compact(self) -> Self:
        return replace(self, factor=in_single_precision(self.factor))

    def updated(self, every: Data | None, new: Data, job: Job) -> Self:
        if every is None:
            return self
        rows = every.sample(np.arange(len(every.x)), affordable_rows(len(self.theta)), job.seed)
        steps = 2 if self.least_noise is None else 6
        member = self.improved(rows, steps, job.settings.prior_scale is None).capped(rows)
        return member if self.factor is None else member.with_covariance(rows)

    def unpacked(self) -> tuple[Stack, Array]:
        """The layers, and the warp parameters."""
        shapes = [(n_in + 1, n_out) for n_in, n_out in pairwise(self.architecture.widths)]
        *parts, kappas = np.split(self.theta, np.cumsum([rows * n for rows, n in shapes]))
        stack = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
        return stack, kappas if self.architecture.warps else np.zeros(shapes[0][0])

    def layered(self) -> Layered:
        (stack, kappas), table = self.unpacked(), kernel_table(check.FLOATS[0])
        if not self.architecture.warps:
            return Layered(
                [between(None, stack, (np.array([[self.scale]]), np.array([self.shift])))]
            )

        def after(g: Array) -> Array:
            warped = warp(table, np.array(g, order="C"), kappas[-1:], self.ceiling, True)
            return self.shift + self.scale * warped

        return Layered([stack], lambda x: warp(table, x, kappas[:-1], FLOOR, False), after)

    def description(self) -> Description:
        (stack, kappas), size = self.unpacked(), len(self.theta)
        fields: dict[str, Array | float] = {
            **{"size": size, "warps": int(self.architecture.warps), "kappas": kappas},
            **{"floor": FLOOR, "ceiling": self.ceiling, "shift": self.shift, "scale": self.scale},
        }
        if self.factor is not None:
            fields["factor"] = (self.factor * self.prior_std)[np.tril_indices(size)]
        return Description("NETWORK", fixed_network([stack], self.architecture.activation), fields)

    def label(self) -> str:
        return "-".join(map(str, self.architecture.widths))

    def state(self) -> State:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["factor"] = packed(self.factor)
        return fields | {"architecture": [list(self.architecture.widths), self.architecture.warps]}

    @classmethod
    def from_state(cls, state: State, settings: Settings) -> SmallNetwork:
        widths, warps = tuple(state["architecture"][0]), bool(state["architecture"][1])
        if len(widths) < 3 or widths[-1] != 1:
            raise ValueError("a member's layers do not fit the data")
        size = count_parameters(widths) - (not warps) * (widths[0] + 1)
        arrays: State = {
            key: check.shaped(state[key], key, (size,)) for key in ("theta", "prior_std")
        }
        if state["factor"] is not None:
            arrays["factor"] = unpacked(state["factor"], "factor", size)
        arrays["architecture"] = shared_architecture(widths, settings.activation, warps)
        return cls(**state | arrays)
