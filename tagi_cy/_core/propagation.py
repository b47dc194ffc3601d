"""Checks Gaussian inputs and sends them through a plan."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tagi_cy._core.cubature import checked_tolerance, direction_numbers
from tagi_cy._core.lack_of_fit import LackOfFit
from tagi_cy._io.checkpoint import fingerprint
from tagi_cy._kernels.core.plan import Plan
from tagi_cy._kernels.inference import controlled
from tagi_cy._kernels.inference import propagate as kernel
from tagi_cy._kernels.inference.exactness import is_exact
from tagi_cy._kernels.inference.semidefinite import first_defect
from tagi_cy._results import BY_LAYERS, BY_POINTS, CLOSED_FORM, Moments
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._runtime.limits import require_memory
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._runtime.threads import run_kernel, thread_count
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import RULES, Array, Names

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
    if names and hasattr(cov, "columns") and any(isinstance(c, str) for c in cov.columns):
        # Rows are in the order of the columns, unless they have those labels too.
        columns, labels = list(cov.columns), list(getattr(cov, "index", ()))
        check.require_columns(columns, names, "cov")
        if len(cov) == len(columns):
            rows = labels if set(labels) == set(columns) else columns
            cov = np.asarray(cov)[np.ix_(*([*map(each.index, names)] for each in (rows, columns)))]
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


@dataclass(frozen=True)
class Propagator:
    """How inputs are sent through a plan.

    Only the exact rule with `full` covariance has a `tolerance`. With `gains`, `cross_cov` holds
    the factor J of cov(x, y) = cov(x) J. The `calibration` counts only if points are taken, as does
    `single`, which gives the plan's float32 twin.
    """

    plan: Plan
    rule: int
    full: bool
    parameter_uncertainty: bool = True
    tolerance: float | None = None
    calibration: LackOfFit | None = None
    gains: bool = False
    single: Callable[[], Plan | None] = lambda: None

    @functools.cached_property
    def _parameter_var(self) -> NDArray[np.uint8]:
        return self.plan.var if self.parameter_uncertainty else np.zeros(self.plan.size, np.uint8)

    def method(self, inputs_vary: bool) -> str:
        """A calibration scales the variance at each input, for which there is no closed form."""
        if self.tolerance is not None:
            checked_tolerance(self.tolerance)
        if not (self.full and self.rule == RULES["exact"]):
            return BY_LAYERS
        scaled = inputs_vary and self.calibration is not None
        if not scaled and is_exact(self.plan, self._parameter_var, inputs_vary):
            return CLOSED_FORM
        return BY_LAYERS if self.tolerance is None else BY_POINTS

    def __call__(
        self, inputs: GaussianInputs, n_threads: int | None, ranks: Ranks = ALONE
    ) -> Moments:
        """All ranks pass the same points, take a part each, and get all the results."""
        method = self.method(bool(inputs.var.any()))
        if ranks.size == 1:
            return self._run(inputs, method, n_threads)
        job = fingerprint(vars(inputs), self.plan.mean, self.tolerance)
        ranks.agree(job, "the model or the points, by fingerprint")
        n_threads, n = ranks.threads(n_threads), len(inputs.mean)
        mine = slice(n * ranks.rank // ranks.size, n * (ranks.rank + 1) // ranks.size)
        tables: list[Any] = [
            a if a is None or len(a) < n else a[mine] for a in vars(inputs).values()
        ]
        own = GaussianInputs(*tables), method, n_threads
        part = ranks.together(lambda: self._run(*own))
        mean, var, cross, error = map(
            ranks.stack, (part.mean, part.var, part.cross_cov, part.error)
        )
        return Moments(
            mean, var, ranks.stack(part.cov) if self.full else None, cross, method, error
        )

    def _run(self, inputs: GaussianInputs, method: str, n_threads: int | None) -> Moments:
        plan, full, threads = self.plan, self.full, thread_count(n_threads)
        n, n_inputs, n_outputs = *inputs.mean.shape, plan.widths[plan.output]
        cov_in, parameter_var = inputs.cov if full else None, self._parameter_var
        scratch = kernel.scratch_bytes(plan, self.rule, n, full, cov_in is not None, threads)
        if method == BY_POINTS and scratch < 2**48:
            sizes = self.calibration is not None, n, cov_in is not None, threads
            scratch = controlled.scratch_bytes(plan, parameter_var, *sizes)
        require_memory(
            8 * n * n_outputs * (2 + 2 * n_inputs + full * n_outputs) + scratch,
            f"Propagating {n:,} points through layers of up to {max(plan.widths):,} units",
            "Pass fewer points" + (' at a time, or covariance="diagonal".' if full else "."),
        )
        mean, var = np.empty((n, n_outputs)), np.empty((n, n_outputs))
        cov = np.empty((n, n_outputs, n_outputs)) if full else None
        cross_cov, error = np.empty((n, n_inputs, n_outputs)), None
        arrays = inputs.mean, inputs.var, cov_in, mean, var, cov, cross_cov
        work = n * (plan.work + full * plan.full_work) * 4
        if method == BY_POINTS and self.tolerance is not None:
            directions, error = direction_numbers(n_inputs, self.tolerance), np.empty(n)
            table = None if self.calibration is None else self.calibration.table
            settings = parameter_var, table, directions, self.tolerance
            job = plan, self.single(), *settings, *arrays, error
            finite = run_kernel(controlled.propagate_within, 256 * work, n_threads, *job)
        else:
            pure = plan, self.rule, parameter_var, *arrays, self.gains
            finite = run_kernel(kernel.propagate, work, n_threads, *pure)
        if not finite:
            raise FloatingPointError(OVERFLOW.format("float64"))
        return Moments(mean, var, cov, cross_cov, method, error)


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
