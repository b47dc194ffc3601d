"""Checks Gaussian inputs and sends them through a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tagi_cy._io.checkpoint import fingerprint
from tagi_cy._kernels.core.plan import Plan
from tagi_cy._kernels.inference import propagate as kernel
from tagi_cy._kernels.inference.semidefinite import first_defect
from tagi_cy._results import Moments
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._runtime.threads import run_kernel, thread_count
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Names

OVERFLOW = (
    "The result is not finite in {}. Scale the data to about one, and check that no parameter "
    "was set to NaN, infinity or a negative variance."
)


@dataclass(frozen=True)
class GaussianInputs:
    mean: Array  # (n, X)
    var: Array  # (n or 1, X)
    cov: Array | None  # (n or 1, X, X); None for independent inputs


def read_covariance(
    cov: Any, n: int, width: int, names: Names = None, n_threads: int | None = 1
) -> Array:
    """Symmetric, positive semi-definite matrices of the shape (n or 1, X, X)."""
    if names and hasattr(cov, "columns") and list(cov.index) == list(cov.columns):
        cov = check.by_name(check.by_name(cov, "cov", names).T, "cov", names).T
    given = check.as_floats(cov, "cov")
    if given.shape not in ((width, width), (n, width, width), (1, width, width)):
        raise ValueError(
            f"cov must have the shape ({width}, {width}) or ({n}, {width}, {width}), not "
            f"{given.shape}. For independent inputs, pass std instead."
        )
    stack = given.astype(np.float64, copy=False).reshape(-1, width, width)
    # Entries are judged as correlations, so that units do not matter, with room for the rounding
    # of a matrix that was computed in its own precision.
    tolerance = width * (1e-6 if given.dtype == np.float32 else 1e-10)
    if defect := run_kernel(first_defect, stack.size * (width + 200), n_threads, stack, tolerance):
        point, problem, row, column = defect
        name = f"cov[{point}]" if given.ndim == 3 else "cov"
        raise ValueError(f"{name} {problem} (row {row}, column {column}).")
    return stack


def read_gaussian(
    mean: Any, cov: Any, std: Any, width: int, names: Names, n_threads: int | None
) -> GaussianInputs:
    if (cov is None) == (std is None):
        raise TypeError("Pass either cov or std, not both or neither.")
    mean = check.as_floats(check.as_rows(mean, "mean", width, names), "mean")
    check.require_finite(mean, "mean", names)
    if cov is not None:
        cov = read_covariance(cov, len(mean), width, names, n_threads)
        return GaussianInputs(mean, np.diagonal(cov, axis1=1, axis2=2), cov)
    std = check.by_name(std, "std", names)
    if np.shape(std) == (width,):  # one for each input, even if there are as many points
        std = np.reshape(check.as_numbers(std, "std"), (1, width))
    std = check.as_stds(std, "std", len(mean), width)
    check.require_non_negative(std, "std")
    if std.size and std.max() > 1e150:
        raise ValueError(f"std of {std.max():g} is too large to square.")
    return GaussianInputs(mean, np.broadcast_to(std**2, (len(std), width)), None)


def propagate(
    plan: Plan,
    rule: int,
    inputs: GaussianInputs,
    full: bool,
    parameter_uncertainty: bool,
    n_threads: int | None,
    ranks: Ranks = ALONE,
    gains: bool = False,
) -> Moments:
    """All ranks pass the same points, take a part each, and get all the results. With `gains`,
    `cross_cov` holds the factor J of cov(x, y) = cov(x) J."""
    if ranks.size > 1:
        ranks.agree(fingerprint(vars(inputs), plan.mean), "the model or the points, by fingerprint")
        n_threads, n = ranks.threads(n_threads), len(inputs.mean)
        mine = slice(n * ranks.rank // ranks.size, n * (ranks.rank + 1) // ranks.size)
        tables: list[Any] = [
            a if a is None or len(a) < n else a[mine] for a in vars(inputs).values()
        ]
        own = plan, rule, GaussianInputs(*tables), full, parameter_uncertainty, n_threads
        part = ranks.together(lambda: propagate(*own, gains=gains))
        mean, var, cross_cov = map(ranks.stack, (part.mean, part.var, part.cross_cov))
        return Moments(mean, var, ranks.stack(part.cov) if full else None, cross_cov)
    n, n_inputs, n_outputs = *inputs.mean.shape, plan.widths[plan.output]
    cov_in = inputs.cov if full else None
    results = 8 * n * n_outputs * (2 + 2 * n_inputs + full * n_outputs)
    scratch = kernel.scratch_bytes(plan, rule, n, full, cov_in is not None, thread_count(n_threads))
    require_memory(
        results + scratch,
        f"Propagating {n:,} points through layers of up to {max(plan.widths):,} units",
        'Pass fewer points at a time, or covariance="diagonal".' if full else "Pass fewer points.",
    )
    mean, var = np.empty((n, n_outputs)), np.empty((n, n_outputs))
    cov = np.empty((n, n_outputs, n_outputs)) if full else None
    cross_cov = np.empty((n, n_inputs, n_outputs))
    parameter_var = plan.var if parameter_uncertainty else np.zeros(plan.size, np.uint8)
    arrays = inputs.mean, inputs.var, cov_in, mean, var, cov, cross_cov, gains
    work = n * (plan.work + full * plan.full_work) * 4
    if not run_kernel(kernel.propagate, work, n_threads, plan, rule, parameter_var, *arrays):
        raise FloatingPointError(OVERFLOW.format("float64"))
    return Moments(mean, var, cov, cross_cov)


def layer_by_layer(
    plans: Sequence[Plan | None],
    inputs: GaussianInputs,
    full: bool,
    step: Callable[[Plan, GaussianInputs], Moments],
) -> tuple[Moments, ...]:
    """The moments after each plan in turn; None changes nothing. `step` gives a plan's gains."""
    (n, width), widths = inputs.mean.shape, [p.widths[p.output] for p in plans if p is not None]
    require_memory(
        8.0 * n * sum(w * (2 + width + full * w) for w in (width, *widths)),
        f"The moments of every layer at {n:,} points",
        "Pass fewer points at a time.",
    )
    var = np.broadcast_to(inputs.var, (n, width)).copy()
    cov = var[:, None] * np.eye(width) if inputs.cov is None or not full else inputs.cov
    cov = np.broadcast_to(cov, (n, width, width)).copy()
    results = [Moments(inputs.mean.astype(float), var, cov, cov)]
    for plan in plans:
        if plan is None:
            results.append(results[-1])
            continue
        moments = step(plan, inputs)
        with serial_blas:
            moments.cross_cov = results[-1].cross_cov @ moments.cross_cov
        inputs = GaussianInputs(moments.mean, moments.var, moments.cov if full else None)
        results.append(moments)
    return tuple(results[1:])
