"""The inputs that give wanted or measured outputs."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import chdtri

from tagi_cy._core.categories import code_of
from tagi_cy._core.model import Model
from tagi_cy._runtime.limits import require_memory
from tagi_cy._utils import validation as check
from tagi_cy._utils.points import normal_points, sobol_engine, white_points
from tagi_cy._utils.types import Array
from tagi_cy.studies._categorical import Categorical
from tagi_cy.studies._checks import Study, position
from tagi_cy.studies._conditioning import condition
from tagi_cy.studies._function import Function
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._likelihood import Likelihood, Noise, Variances
from tagi_cy.studies._mixture import Mixture
from tagi_cy.studies._posterior import LEAST_P_VALUE, Inference
from tagi_cy.studies._sampling import resampled
from tagi_cy.studies._tempering import Sampler, effective_share, effective_size

PARTICLES, CHECKED = 2048, 256
MOST_ERROR = 0.02  # of a posterior std, that a shortcut may cause
LEAST_LINEAR = 0.9  # of the outputs' variance under the prior, which rules out another mode
LEAST_SHARE = 0.6  # of the samples' effective size, that reweighting must leave


def _read_fixed(fixed: Mapping[Any, Any], study: Study, prior: Inputs) -> dict[int, Array]:
    """By position, one value or one for each setting, in the model's codes."""
    known = {}
    for key, given in fixed.items():
        name = study.input_names[k := position(key, study.input_names, "fixed")]
        values = np.atleast_1d(np.array(given, object))
        if labels := study.model.categories.get(k):
            values = np.array([code_of(label, labels, name) for label in values])
        known[k] = check.as_doubles(values, f"fixed {name}")
        if known[k].ndim != 1 or len(values) == 0:
            raise ValueError(f"fixed {name} must be a finite value, or a list of them.")
        check.require_finite(known[k][:, None], f"fixed {name}", advice=" Pass a finite value.")
        if len(values) > 1 and prior.linear and prior.linear.matrix[:, k].any():
            raise ValueError(
                f"{name} stands in a constraint, so it can be fixed at one value only."
            )
    if len({len(values) for values in known.values()} - {1}) > 1:
        raise ValueError("The lists in fixed must be equally long: one value for each setting.")
    return known


def _read_measurements(y: Any, study: Study, n_settings: int) -> Array:
    """(S, Y), with NaN for what was not measured."""
    names = study.output_names
    if isinstance(y, Mapping):
        given = {position(key, names, "y"): check.as_doubles(a, "y") for key, a in y.items()}
        if len({each.size for each in given.values()}) != 1:
            raise ValueError("The entries of y must be equally long. Use NaN for a gap.")
        y = np.full((next(iter(given.values())).size, len(names)), np.nan)
        y[:, list(given)] = np.column_stack([each.ravel() for each in given.values()])
    y = check.as_rows(y, "y", len(names), study.model.output_names).astype(float)
    check.require_finite(np.where(np.isnan(y), 0, y), "y", study.model.output_names)
    if np.isnan(y).all():
        raise ValueError(f"y must be {len(names)} finite numbers or NaN, and not all NaN.")
    if n_settings not in (1, len(y)):
        raise ValueError(f"y must have a row for each of {n_settings} settings, not {len(y)}.")
    return np.asarray(y)


def _by_key(fixed: Any) -> dict[Any, Any]:
    """A data frame has a list for each of its columns, and one of its rows a value."""
    if hasattr(fixed, "columns"):
        return {name: fixed[name].to_list() for name in fixed.columns}
    return {} if fixed is None else dict(fixed)


def _with_settings(prior: Any, fixed: Mapping[Any, Any]) -> Any:
    """A prior by name need not describe the inputs that are fixed."""
    names = getattr(prior, "names", None) or ()
    added = {
        key: a for key, a in fixed.items() if names and isinstance(key, str) and key not in names
    }
    if not added:
        return prior
    values = (np.atleast_1d(np.array(given, object)).tolist() for given in added.values())
    return prior.joined(
        Inputs(dict(zip(added, (Categorical([*dict.fromkeys(v)]) for v in values), strict=True)))
    )


def _shifts(u: Array, logs: Array) -> float:
    """The most that those weights move a mean or a std of the points, over that std."""
    weights, z = np.exp(logs - logs.max()), (u - u.mean(axis=0)) / (u.std(axis=0) + 1e-300)
    weights /= weights.sum()
    return float(max(abs(weights @ z).max(), abs(weights @ z**2 - 1).max() / 2))


def _gaussian_states(
    likelihood: Likelihood, belief: Mixture, prior: Array, seed: int
) -> Array | None:
    """Points of the belief, if it is the posterior: importance weights then change nothing."""
    values = likelihood.residuals(prior)
    values -= values.mean(axis=0)
    missed = values - prior @ np.linalg.lstsq(prior, values)[0]
    if np.any(missed.var(axis=0) > (1 - LEAST_LINEAR) * values.var(axis=0) + likelihood.floor):
        return None
    z = white_points(likelihood.width, 2 * CHECKED, seed)
    scores = likelihood(u := belief.means + z @ belief.roots[0].T)
    logs = scores[:, 0] + scores[:, 1] + np.sum(z**2 - u**2, axis=1) / 2
    if not np.isfinite(logs).all() or effective_share(logs) < 0.99 or _shifts(z, logs) > MOST_ERROR:
        return None
    return np.hstack([u, scores])


def _sampled(
    likelihood: Likelihood,
    prior: Array,
    belief: Mixture | None,
    frozen: Variances | None,
    size: int,
    seed: int,
) -> Inference:
    """With `frozen` variances first. Weights mend that, unless they are too uneven."""
    rng, study = np.random.default_rng(seed), likelihood.study
    sampler = Sampler(functools.partial(likelihood, variances=frozen), belief, rng)
    chains = sampler.run(prior, size, study.report)
    states, reached = np.vstack(list(chains.states)), effective_size(chains.states[..., :-3])

    def corrections(states: Array) -> tuple[Array, Array]:
        exact = np.hstack([states[:, :-3], likelihood(states[:, :-3])])
        return exact, chains.power * (exact[:, -2] - states[:, -2])

    if frozen and (logs := corrections(states[:: len(states) // CHECKED])[1]).std() > MOST_ERROR:
        if effective_share(logs) >= LEAST_SHARE:
            states, logs = corrections(states)
        if (share := effective_share(logs)) < LEAST_SHARE:
            return _sampled(likelihood, prior, belief, None, size, seed)
        states, reached = states[resampled(logs, len(states), rng)], reached * share
    if chains.power < 1:
        study.note(
            "The posterior is too thin to follow. These samples are for a noise_std that is "
            f"{chains.power**-0.5:.3g} times as large."
        )
    elif reached < size / 2:
        study.note(f"The sampling reached {reached:,.0f} effective samples only.")
    states = rng.permutation(states)
    u, converged = states[:, :-3], chains.power == 1 and reached >= size / 2
    logs = states[:, -3] + chains.power * states[:, -2] - np.sum(u**2, axis=1) / 2
    modes = chains.mixture.modes(u, logs)
    states[:, -1] *= chains.power  # χ² under the noise that the samples are for
    return Inference(likelihood, states, modes, "sequential Monte Carlo", reached, converged)


def _posterior(likelihood: Likelihood, size: int, seed: int) -> Inference:
    width = likelihood.width
    count = max(PARTICLES, 1 << (32 * width).bit_length())
    prior = normal_points(sobol_engine(width, seed), count)
    few = prior[: max(CHECKED, count // 8)]
    scores = likelihood(few)
    best = few[np.argsort(np.sum(few**2, axis=1) / 2 - scores[:, 0] - scores[:, 1])[:16]]
    likelihood.learn_modes(best, seed)
    belief, centre = None, best[:1]
    if not likelihood.levels and not any(m.count > 1 for m in likelihood.prior.marginals):
        mean, cov = condition(likelihood, best[0], seed)
        root = np.linalg.cholesky(cov * (1 + 1e-15 * np.eye(width)) + 1e-20 * np.eye(width))
        belief, centre = Mixture(np.ones(1), mean[None], root[None]), mean[None]
        if (states := _gaussian_states(likelihood, belief, few, seed)) is not None:
            u = mean + white_points(width, 1 << (size - 1).bit_length() - 1, seed) @ root.T
            states = np.hstack([u, np.tile(states[:, -3:].mean(axis=0), (len(u), 1))])
            return Inference(
                likelihood, states, np.zeros(len(u), int), "Gaussian conditioning", len(u), True
            )
    # Where only the model's own uncertainty lets it explain the measurements, that must count.
    frozen, limit = likelihood.variances(centre), chdtri(len(likelihood.target), LEAST_P_VALUE)
    excused = (likelihood(few)[:, 2] < limit) & (likelihood(few, frozen)[:, 2] > 2 * limit)
    return _sampled(likelihood, prior, belief, None if excused.any() else frozen, size, seed)


def infer_inputs(
    model: Model | Function,
    y: ArrayLike | Mapping[Any, ArrayLike],
    prior: Inputs,
    noise_std: Any = None,
    *,
    fixed: Mapping[Any, Any] | None = None,
    effective_size: int = 8000,
    seed: int = 0,
    progress: bool = True,
) -> Inference:
    """The posterior of the inputs, given measured outputs.

    Parameters
    ----------
    model : Model or function
    y : array_like, or dict by output
        (Y,), or (S, Y) for several settings or repeats, with NaN where not measured.
    prior : Inputs
    noise_std : array_like, "unknown" or distribution, optional
        The measurements' error: one number, or one for each output, row or entry. By default it
        is the model's noise. "unknown", or a prior, infers one level for all the outputs; in a
        list or dict by output, it infers that output's own. The model's error is always added.
    fixed : dict or data frame, optional
        By input name or position, its known value, or a list of its value in each row of y.
    effective_size : int
        The number of independent samples that the result should be worth.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    Inference

    Examples
    --------
    >>> posterior = tg.infer_inputs(lambda x: x[:, 0], 2, tg.Inputs([stats.norm()]), noise_std=1)
    >>> posterior.mean.round(1), posterior.std.round(1)
    (array([1.]), array([0.7]))
    """
    size = check.whole_number(effective_size, "effective_size", least=100, most=10**7)
    prior = _with_settings(prior, fixed := _by_key(fixed))
    with Study.running("Inference", model, prior, progress) as (study, prior):
        known = _read_fixed(fixed, study, prior)
        settings = {k: values for k, values in known.items() if len(values) > 1}
        y = _read_measurements(y, study, max(map(len, known.values()), default=1))
        require_memory(16e3 * np.sum(~np.isnan(y)), "These measurements", "Pass NaN for most.")
        require_memory(400.0 * size * len(prior), "The samples", "Lower effective_size.")
        prior = prior.given({k: a[0] for k, a in known.items()}, informs=known.keys() - settings)
        noise = Noise(noise_std, study, (len(y), y.shape[1]))
        return _posterior(Likelihood(study, prior, y, settings, noise), size, seed)
