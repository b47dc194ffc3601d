"""The inputs that give wanted or measured outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import chdtri

from tagi_cy._core.categories import code_of
from tagi_cy._core.model import Model
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine, square_root, white_points
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, position, table
from tagi_cy.studies._inputs import Inputs

RESTARTS = 6
FEW_OUTPUTS = 8  # whose errors are taken to be independent
MOST_ITERATIONS = 100


@dataclass(frozen=True, repr=False)
class Inference:
    """The inputs' Gaussian posterior. Trust it only if all three flags are true."""

    mean: Array
    cov: Array
    converged: bool
    reachable: bool  # whether likely inputs give the target
    unique: bool  # whether the restarts that explain it well agree
    names: tuple[str, ...]
    notes: list[str]

    @property
    def std(self) -> Array:
        return np.sqrt(np.diag(self.cov))

    def __repr__(self) -> str:
        return table("input", self.names, {"mean": self.mean, "std": self.std}, *self.notes)


@dataclass(frozen=True)
class _Belief:
    """About the standard normal coordinates of the prior."""

    mean: Array
    cov: Array
    cost: float  # −2 log evidence, up to a constant
    misfit: float
    converged: bool


def _condition(
    residual: Callable[[Array], Array], noise: Callable[[Array], Array], start: Array, points: Array
) -> _Belief:
    """Linearise the outputs under the current belief, from their cross-covariance with the
    inputs; condition the prior on that; and repeat. What the linearisation misses is noise."""
    width = len(start)
    mean, cov, pace, last = start, 0.01 * np.eye(width), 1.0, np.inf
    for _ in range(MOST_ITERATIONS):
        root = square_root(cov) + 1e-9 * np.eye(width)
        values = residual(mean + points @ root)
        centre = values.mean(axis=0)
        cross = points.T @ (values - centre) / len(points)
        missed = values - centre - points @ cross
        slope = np.linalg.solve(root, cross).T
        scatter = noise(mean) + missed.T @ missed / len(points)
        innovation, total = slope @ mean - centre, slope @ slope.T + scatter
        gain = np.linalg.solve(total, slope).T
        step, kept = gain @ innovation - mean, np.eye(width) - gain @ slope
        new_cov = kept @ kept.T + gain @ scatter @ gain.T  # Joseph's form, which stays positive
        std = np.sqrt(np.diag(new_cov)) + 1e-9
        change = max(np.max(abs(step) / std), np.max(abs(np.sqrt(np.diag(cov)) / std - 1)))
        if change < 1e-4:
            mean, cov = mean + step, new_cov
            break
        pace, last = (max(pace / 2, 0.05) if change > last else min(pace * 1.3, 1)), change
        # A linearisation is not to be trusted for more than a prior std.
        share = pace / max(1, np.max(abs(step)) / 2)
        mean, cov = mean + share * step, cov + share * (new_cov - cov)
    surprise = float(innovation @ np.linalg.solve(total, innovation))
    misfit = max(surprise, float(np.sum(centre**2 / np.diag(noise(mean) + 1e-12 * total))) / 4)
    return _Belief(mean, cov, surprise + np.linalg.slogdet(total)[1], misfit, bool(change < 1e-2))


def infer_inputs(
    model: Model,
    y: ArrayLike | Mapping[str, float],
    prior: Inputs,
    noise_std: ArrayLike | None = None,
    *,
    fixed: Mapping[Any, Any] | None = None,
    seed: int = 0,
) -> Inference:
    """The posterior of the inputs, given the outputs `y` (Y,), with NaN for those not measured.

    `y` may be a dict by name. `noise_std` is the measurements' error, the model's noise by default;
    the epistemic variance is added to it. `fixed` maps inputs, by name or position, to known
    values.
    """
    study = Study.of(model)
    prior, n_outputs = study.match(prior), model.n_outputs
    known = {position(k, study.input_names, "fixed"): v for k, v in (fixed or {}).items()}
    for k, marginal in prior.categorical.items():
        name, labels = study.input_names[k], model.categories.get(k, marginal.labels)
        if k not in known and len(marginal.codes) > 1:
            raise ValueError(
                f"{name} is categorical, and has no Gaussian posterior: put it in fixed."
            )
        known[k] = code_of(known[k], labels, name) if k in known else marginal.codes[0]
    prior = prior.given(known)
    if isinstance(y, Mapping):
        by_position = {position(key, study.output_names, "y"): value for key, value in y.items()}
        y = [by_position.get(k, np.nan) for k in range(n_outputs)]
    target = check.as_rows(y, "y", n_outputs, model.output_names).astype(float)
    if len(target) != 1 or np.isinf(target).any() or np.isnan(target).all():
        raise ValueError(f"y must be {n_outputs} finite numbers or NaN, and not all NaN.")
    seen = ~np.isnan(target[0])
    if noise_std is not None:
        noise_std = check.as_stds(noise_std, "noise_std", 1, n_outputs, model.output_names)
        check.require_non_negative(noise_std, "noise_std")

    measured = np.flatnonzero(seen)
    require_memory(
        8.0 * len(measured) * (8 * len(measured) + 16384),
        f"{len(measured):,} measured outputs",
        "Pass NaN for most.",
    )
    study, places = study.focused(measured)

    def residual(u: Array) -> Array:
        return np.asarray(study.mean(prior.from_normal(u))[:, places] - target[:, measured])

    u = normal_points(sobol_engine(len(prior), seed), 4096)
    values = residual(u)
    spread = values.var(axis=0)

    def noise(point: Array) -> Array:
        """A covariance. A field's errors go together, but its few modes do not span them all."""
        p = study.model.predict(prior.from_normal(point[None]))
        epistemic, own, var = (np.ravel(a)[places] for a in (p.epistemic_var, p.noise_var, p.var))
        if noise_std is not None:
            own = np.broadcast_to(np.square(noise_std), target.shape)[0, measured]
        cov = np.diag(epistemic + own + 1e-14 * spread + 1e-300)
        if len(measured) > FEW_OUTPUTS:
            share = 1 if noise_std is None else np.sqrt(epistemic / (var + 1e-300))[:, None]
            cov += (factor := share * p.cov_factor[0, places]) @ factor.T
        return cov

    # Start from likely points that come near the target and lie apart.
    costs = np.sum(values**2 / (np.diag(noise(u[0] * 0)) + 0.01 * spread), axis=1) + np.sum(
        u**2, axis=1
    )
    beliefs, points = [], white_points(len(prior), 128, seed)
    for _ in range(RESTARTS):
        start = u[costs.argmin()]
        beliefs.append(_condition(residual, noise, start, points))
        costs[np.linalg.norm(u - start, axis=1) < 0.7 * len(prior) ** 0.5] = np.inf
    best = min(beliefs, key=lambda belief: belief.cost + 10 * (not belief.converged))
    rivals = (b for b in beliefs if b.converged and b.cost < best.cost + 6)
    floor = 1e-12 * np.eye(len(prior))
    distances = [(d := b.mean - best.mean) @ np.linalg.solve(best.cov + floor, d) for b in rivals]
    reachable, unique = bool(best.misfit < chdtri(seen.sum(), 1e-4)), max(distances, default=0) < 4
    if not best.converged:
        study.note("The conditioning did not converge: the posterior is far from Gaussian.")
    if not reachable:
        study.note("The target is out of reach: no inputs that the prior allows give it.")
    if not unique:
        study.note("Restarts disagree: other inputs explain the target about as well as these.")
    x = prior.from_normal(best.mean + points @ square_root(best.cov))
    cov = np.atleast_2d(np.cov((x - x[0]).T, bias=True))
    flags = best.converged, reachable, bool(unique)
    return Inference(
        x[0] + (x - x[0]).mean(axis=0), cov, *flags, tuple(study.input_names), study.notes
    )
