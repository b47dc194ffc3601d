"""The likelihood of measurements, with the model's own error beside theirs.

At given inputs the M residuals have the covariance diag(v) + S m mᵀ S. S has the model's std at
each, the modes m (M, K) are those of its errors' correlation, and v is the measurements' variance
and what the modes leave of the model's. Woodbury's identity then needs only a K × K factor.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import stats

from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array
from tagi_cy.studies._checks import Study, position
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._marginal import Marginal

DRAWS, MOST_MODES = 32, 32
NUGGET = 0.1  # of the model's variance, added for what its estimated correlation misses
UNKNOWN = "unknown"


class Variances(NamedTuple):
    """(n, M) or (1, M)."""

    correlated: Array
    independent: Array


def _is_prior(entry: Any) -> bool:
    return isinstance(entry, str) or hasattr(entry, "cdf")


class Noise:
    """The measurements' stds (S, Y), which are the model's if `given` is None. Where one is
    unknown, `owners` has its place among the `priors`, and elsewhere -1."""

    def __init__(self, given: Any, study: Study, shape: tuple[int, int]) -> None:
        self.is_own, self.owners, self.priors = given is None, np.full(shape, -1), []
        self.names: list[str] = []
        names = study.output_names
        if isinstance(given, Mapping):
            entries = {position(key, names, "noise_std"): value for key, value in given.items()}
            given = [entries.get(k, np.nan) for k in range(len(names))]
        if _is_prior(given):
            self.owners[:], self.priors, self.names, given = 0, [given], ["noise std"], 0
        elif isinstance(given, list | tuple) and any(map(_is_prior, given)):
            if len(given) != len(names):
                raise ValueError(f"noise_std must have an entry for each of {len(names)} outputs.")
            for k in filter(lambda k: _is_prior(given[k]), range(len(names))):
                self.owners[:, k] = len(self.priors)
                self.priors.append(given[k])
                self.names.append(f"noise std of {names[k]}")
            given = [[0 if _is_prior(entry) else entry for entry in given]]
        given = 0 if given is None else given
        self.std = np.broadcast_to(
            check.as_stds(given, "noise_std", *shape, study.model.output_names), shape
        )


class Likelihood:
    """Of y (S, Y), with NaN where not measured. `settings` has, by input, its value in each row.

    A point u has the normal coordinates of the inputs that vary, and then of unknown noise stds.
    """

    def __init__(
        self, study: Study, prior: Inputs, y: Array, settings: Mapping[int, Array], noise: Noise
    ) -> None:
        measured = np.flatnonzero(~np.isnan(y).all(axis=0))
        self.study, self.outputs = study.focused(measured)
        self.prior, self.settings, self.noise = prior.within(None), settings, noise
        self.seen = ~np.isnan(y[:, measured])
        self.target, self.stds, self.owners = (
            each[:, measured][self.seen] for each in (y, noise.std, noise.owners)
        )
        used = np.where(np.isnan(y), 0, noise.std)
        check.require_finite(used, "noise_std", study.model.output_names)
        check.require_non_negative(used, "noise_std")
        self.n_rows = len(y) if settings else 1
        correlated = np.any(prior.copula()[1] != np.eye(len(prior)))
        self.free = np.flatnonzero((np.ptp(prior.box(), axis=0) > 0) | correlated)
        self.width = len(self.free) + len(noise.priors)
        if self.width == 0:
            raise ValueError("Every input is fixed, so there is nothing to infer.")
        pilot = self._residuals(self._rows(prior.sample(256, "random")))
        self.floor = 1e-14 * pilot.var(axis=0) + (1e-15 * self.target) ** 2 + 1e-280
        self.levels = [self._level(k, pilot) for k in range(len(noise.priors))]
        self.modes = np.zeros((len(self.target), 0))

    def _level(self, k: int, pilot: Array) -> Marginal:
        """An unknown std is log-uniform, up to twice the distance from likely outputs."""
        if not isinstance(given := self.noise.priors[k], str):
            if (marginal := Marginal(given)).support[0] < 0:
                raise ValueError("A distribution for noise_std must have no negative values.")
            return marginal
        check.one_of(given, "A word for noise_std", [UNKNOWN])
        if not np.any(self.owners == k):
            raise ValueError(f"The {self.noise.names[k]} is unknown, but it was not measured.")
        size = np.median(np.sqrt(np.mean(pilot[:, self.owners == k] ** 2, axis=1))) + 1e-100
        return Marginal(stats.loguniform(2e-5 * size, 2 * size))

    def inputs(self, u: Array) -> tuple[Array, Array]:
        """And their log weights."""
        scores = np.zeros((len(u), len(self.prior)))
        scores[:, self.free] = u[:, : len(self.free)]
        return self.prior.weighted(scores)

    def noise_stds(self, u: Array) -> Array:
        """(n, unknown ones)."""
        columns = zip(self.levels, u[:, len(self.free) :].T, strict=True)
        return np.reshape([level.value(score) for level, score in columns], (-1, len(u))).T

    def _rows(self, x: Array) -> Array:
        """Each under every setting."""
        rows = np.repeat(x, self.n_rows, axis=0)
        for k, values in self.settings.items():
            rows[:, k] = np.tile(values, len(x))
        return rows

    def _measured(self, values: Array) -> Array:
        """(n, M), from the model's outputs at `_rows`."""
        values = values.reshape(len(values) // self.n_rows, self.n_rows, -1)
        rows, columns = np.nonzero(self.seen)
        return np.asarray(values[:, rows % self.n_rows, self.outputs[columns]], float)

    def _residuals(self, rows: Array) -> Array:
        return self._measured(self.study.mean(rows)) - self.target

    def _moments(self, rows: Array) -> tuple[Array, Variances]:
        p = self.study.model.predict(rows)
        noise = self._measured(p.noise_var) * self.noise.is_own
        alone = np.minimum(noise, self._measured(p.cov_diag)) if self.noise.is_own else noise
        variances = Variances(self._measured(p.epistemic_var) + noise - alone, alone)
        return self._measured(p.mean) - self.target, variances

    def _slabs(self, n: int) -> list[slice]:
        size = self.n_rows * (len(self.prior) + self.study.model.n_outputs) + len(self.target)
        return list(check.slabs(n, size // 2))

    def residuals(self, u: Array) -> Array:
        x = self.inputs(u)[0]
        return np.vstack([self._residuals(self._rows(x[part])) for part in self._slabs(len(u))])

    def variances(self, u: Array) -> Variances:
        return self._moments(self._rows(self.inputs(u)[0]))[1]

    def learn_modes(self, u: Array, seed: int) -> None:
        """From how the model's draws differ from its mean at those points."""
        rows = self._rows(self.inputs(u)[0])
        if len(self.target) == 1 or not self.variances(u).correlated.any():
            return
        mean = self._measured(self.study.mean(rows))
        moves = np.array([self._measured(y) - mean for y in self.study.drawn(rows, seed, DRAWS)])
        moves /= np.sqrt(len(u) * np.sum(moves**2, axis=0)) + 1e-300
        _, sizes, axes = np.linalg.svd(moves.reshape(-1, len(self.target)), full_matrices=False)
        self.modes = (axes.T * sizes)[:, : min(np.sum(sizes**2 > NUGGET / 10), MOST_MODES)]

    def _covariance(self, variances: Variances, u: Array) -> tuple[Array, Array]:
        """v, and S² over it."""
        stds = self.stds
        if self.levels:
            stds = np.where(self.owners < 0, stds, self.noise_stds(u)[:, self.owners.astype(int)])
        left = 1 - np.sum(self.modes**2, axis=1) + NUGGET * bool(self.modes.size)
        own = stds**2 + variances.independent + left * variances.correlated + self.floor
        return own, variances.correlated / own

    def whitened(self, u: Array, variances: Variances) -> Array:
        """The residuals, turned to have the identity for that one covariance."""
        own, shares = self._covariance(variances, u)
        axes, sizes, _ = np.linalg.svd(np.sqrt(shares).T * self.modes, full_matrices=False)
        z = self.residuals(u) / np.sqrt(own)
        return np.asarray(z + (z @ axes * ((1 + sizes**2) ** -0.5 - 1)) @ axes.T)

    @functools.cached_property
    def _products(self) -> Array:
        return np.asarray(
            np.einsum("mk,ml->mkl", self.modes, self.modes).reshape(len(self.modes), -1)
        )

    def _scores(self, rows: Array, u: Array, variances: Variances | None) -> Array:
        """(n, 2): the log likelihood and χ²."""
        residuals, variances = (
            (self._residuals(rows), variances) if variances else self._moments(rows)
        )
        own, shares = self._covariance(variances, u)
        z, count = residuals / np.sqrt(own), self.modes.shape[1]
        squares, volume = np.einsum("nm,nm->n", z, z), np.log(own).sum(axis=1)
        if count:
            along = (z * np.sqrt(shares)) @ self.modes
            inner = (shares @ self._products).reshape(-1, count, count) + np.eye(count)
            if len(inner) == 1:
                solved = np.linalg.solve(inner[0], along.T).T
            else:
                solved = np.linalg.solve(inner, along[..., None])[..., 0]
            squares = np.maximum(squares - np.einsum("nk,nk->n", along, solved), 0)
            volume = volume + np.linalg.slogdet(inner)[1]
        return np.column_stack([-(squares + volume) / 2, squares])

    def __call__(self, u: Array, variances: Variances | None = None) -> Array:
        """(n, 3): the prior's log weight, the log likelihood and χ². Given `variances` stand for
        the model's own at every point, which saves most of the time."""
        (x, logs), result = self.inputs(u), np.zeros((len(u), 3))
        possible = np.flatnonzero(logs > -np.inf)
        for part in (possible[rows] for rows in self._slabs(len(possible))):
            rows = self._rows(x[part])
            if self.study.failure_chance is not None:
                regions = self.study.regions(rows).reshape(len(part), self.n_rows, -1)
                with np.errstate(divide="ignore"):  # of the chance that every setting's run works
                    logs[part] += np.log(regions.all(axis=1).mean(axis=1))
            result[part, 1:] = self._scores(rows, u[part], variances)
        result[:, 0] = logs
        return result
