"""A field's outputs as a regression on its coordinates, with each one's error and noise.

The outputs pass in slabs, and all that the runs have in common is a matrix over pairs of runs. So
time and memory are linear in the outputs.
"""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.special import chdtri

from tagi_cy._core.runs import Columns
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.basis import (
    SAMPLED,
    Projection,
    blind_smoother,
    predicts_itself,
    smoother,
)
from tagi_cy.surrogate.calibration import scale_total, student_factor
from tagi_cy.surrogate.correlation import leading_runs, unit_columns
from tagi_cy.surrogate.data import TINY, Job, some_of
from tagi_cy.surrogate.fitting import score
from tagi_cy.surrogate.noise_shape import NoiseShape, shape_of
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.validation import Validation
from tagi_cy.surrogate.white_noise import WhiteNoise, signal_projector

LEAST_RUNS = 20  # of a fidelity, for it to choose the link, or its halves to score each other
MOST_SHOWN = 2**17  # held-out predictions that `cross_validation` keeps
BORROWED = 0, 1e-4, 1e-2, 1  # the weights to try for the runs of lower fidelities


def _factors(squares: Array) -> Array:
    """On each output's variance. The coordinates' own is calibrated, so few residuals cannot take
    it far below one."""
    return np.asarray(
        student_factor(len(squares)) * scale_total(squares, np.ones((len(squares), 1)), 1)
    )


@dataclass
class Loadings:
    """One fidelity's scored runs, followed by those borrowed from below. Each matrix acts on their
    latent outputs."""

    own: Table
    borrowed: list[Table]
    transform: Transform
    projection: Projection
    predicted: Array  # (own, R): the held-out coordinates, and then their variances
    var: Array
    noise: Array  # the part of those that is learned noise

    def __post_init__(self) -> None:
        self.sampled = some_of(np.arange(self.own.y.shape[1]), SAMPLED)
        self.true = self._coordinates(self.own)
        # Each run's white noise over the mean, and that noise's covariance in the coordinates.
        self.relative: Array = np.ones((len(self.own.x), 1))
        self.white: Array = np.zeros((self.projection.rank,) * 2)

    def latent(self, outputs: slice | Indices) -> Array:
        transform = self.transform.outputs(outputs)
        return np.vstack([transform(each.y[:, outputs]) for each in (self.own, *self.borrowed)])

    def _coordinates(self, table: Table) -> Array:
        return self.projection.table(replace(table, gradients=None), self.transform).y

    def _known_noise(self, outputs: Indices) -> Array | None:
        own = self.own.outputs(outputs)
        if own.noise_std is None:
            return None
        return self.transform.outputs(outputs).noise(own.y, own.noise_std)

    def fit(self, x: Array, folds: list[Indices], job: Job) -> NoiseShape | None:
        """If white noise matters and is not known, it is measured. Returns how it depends on the
        encoded inputs x; if it does, the runs are weighed by it."""
        z, n, shape = self.latent(self.sampled), len(x), None
        self._regress(z, folds, known := self._known_noise(self.sampled))
        self.signal, self.n_dropped = signal_projector(self.true, z[:n], self.precision)
        residuals = self._residuals(self.sampled)
        if known is None and self._is_noisy(*residuals[:3]):
            found = WhiteNoise.of(z[:n], self.projected @ z)
            self.white, white = self._in_coordinates(found), found.variances(z[:n])
            if shaped := shape_of(x, found.levels, np.array([True]), job):
                shape, self.relative = shaped
                self._regress(z, folds, self.relative * white)
            self.signal, self.n_dropped = signal_projector(self.true, z[:n], self.precision, white)
            residuals = self._residuals(self.sampled)
        self.runs = leading_runs(residuals[-1])
        return shape

    def _is_noisy(self, loadings: Array, truncation: Array, white: Array) -> bool:
        """Whether any output's white noise outweighs its error."""
        var = np.median(self.var - self.noise, axis=0) @ loadings[:-1] ** 2 + truncation
        return bool(np.any(white > var))

    def _in_coordinates(self, found: WhiteNoise) -> Array:
        """Its covariance. A coordinate's learned noise is all white, unless it exceeds that by more
        than chance would, with the half of the runs' degrees of freedom that the members leave."""
        n = len(self.own.x)
        cov = self.projection.covariance(found.variances(self.latent(self.projection.used)[:n]))
        ratios = self.noise.mean(axis=0) / (np.diag(cov) + 1e-300)
        scales = np.sqrt(np.where(ratios < chdtri(n / 2, 0.01) / (n / 2), ratios, 1))
        return np.asarray(cov * np.outer(scales, scales))

    def _regress(self, z: Array, folds: list[Indices], noise: Array | None) -> None:
        """For the sampled outputs z, whose `noise` may differ from run to run."""
        true, n, precision = self.true, len(self.own.x), None
        if noise is not None:
            # The share of the signal that the coordinates fail to predict counts as noise too.
            share = np.median(self.var, axis=0).sum() / (true.var(axis=0).sum() + 1e-300)
            precision = 1 / (noise.mean(axis=1) + share * z[:n].var(axis=0).mean() + TINY**2)
        error = np.average((self.predicted - true) ** 2, axis=0, weights=precision)
        others = [true[:0]]
        weights = [np.ones(n)]
        for part in map(self._coordinates, self.borrowed):
            others.append(part := part - part.mean(axis=0))
            weights.append(
                np.full(len(part), np.sqrt(true.var(0).sum() / (part.var(0).sum() + 1e-300)))
            )
        options = []
        for share in BORROWED[: len(BORROWED) if self.borrowed else 1]:
            scales = np.concatenate(weights) * np.where(np.arange(len(z)) < n, 1, share**0.5)
            rest = np.vstack(others) * scales[n:, None]
            given = true, rest, error
            blind = blind_smoother(*given, folds, self.predicted, true, weights=precision) * scales
            final = smoother(*given, precision) * scales
            options.append((np.sum((blind[0] @ z - z[:n]) ** 2), blind, final))
        _, (self.blind, self.projected), self.final = min(options, key=lambda option: option[0])
        # (own,): how much of each run's noise variance stays in the loadings, at a typical point.
        shares = true @ self.final[:-1, :n] + self.final[-1, :n]
        self.leverage, self.precision = np.average(shares**2, 0, precision), precision

    @property
    def _white_shares(self) -> Array:
        """(R,), in the coordinates' learned noise."""
        return np.asarray(np.diag(self.white) / (self.noise.mean(axis=0) + 1e-300))

    def _residuals(self, outputs: Indices) -> tuple[Array, ...]:
        """The loadings, the truncation and white variances, the held-out means and their
        uncalibrated variances, and their residuals from the signal, also over those stds."""
        z, n, anchors = self.latent(outputs), len(self.own.x), self.projection.anchors
        loadings, mean, clean = self.final @ z, self.blind @ z, self.signal @ z[:n]
        truncation = np.average((self.projected @ z - clean) ** 2, 0, self.precision)
        white = np.sum((z[:n] - clean) ** 2, axis=0) / max(self.n_dropped, 1)
        _, here, which = np.intersect1d(outputs, anchors, return_indices=True)
        which += self.projection.components.shape[1]
        better = predicts_itself(self.predicted[:, which], mean[:, here], z[:n, here])
        here, which = here[better], which[better]
        loadings[:, here], truncation[here], white[here] = np.eye(len(loadings))[:, which], 0, 0
        mean[:, here] = self.predicted[:, which]
        # The coordinates' white noise is in the signal too, where much of it may cancel.
        var = (self.var - self.noise * self._white_shares).clip(0) @ (slopes := loadings[:-1]) ** 2
        var += self.relative * np.vecdot(slopes, self.white @ slopes, axis=0).clip(0)
        var += truncation + TINY**2
        return loadings, truncation, white, mean, var, (mean - clean) / np.sqrt(var)

    def calibrate(self, part: slice, columns: Columns) -> tuple[dict[str, Array], Validation]:
        """The scores of each half of the runs go by the other half's factors."""
        outputs = np.arange(*part.indices(self.own.y.shape[1]))
        transform = self.transform.outputs(part)
        loadings, truncation, white, mean, var, scores = self._residuals(outputs)
        own, squares = self.own.outputs(part), scores**2
        factor = _factors(squares)
        for half in range(2):
            others = slice(1 - half, None, 2) if len(var) >= LEAST_RUNS else slice(None)
            var[half::2] *= _factors(squares[others])
        var += self.relative * white
        # The signal has the same noise as the loadings, so no residual from it shows that.
        inherited = self.leverage @ self.relative * white
        if (noise := self._known_noise(outputs)) is not None:
            inherited, white = self.leverage @ noise * (white > 0), noise.mean(axis=0)
        truncation = truncation + inherited / (factor + 1e-300)
        fields = {"loadings": loadings[:-1], "offset": loadings[-1], "factor": factor}
        # An output has its own white noise, so it takes on only the rest of the coordinates'.
        passed = self.noise.mean(axis=0)[:, None] * loadings[:-1] ** 2 + 1e-300
        share = (1 - self._white_shares).clip(0) @ passed / passed.sum(axis=0)
        share[white == 0] = 1  # as for an anchor that predicts itself
        fields |= {"truncation": truncation, "sharing": factor * share, "white": white}
        fields["modes"] = unit_columns(self.runs @ unit_columns(scores) + 1e-50)
        fields["error"] = np.mean((mean - transform(own.y)) ** 2, axis=0)
        shown = some_of(np.arange(len(var)), max(MOST_SHOWN // self.own.y.shape[1], 1))
        return fields, score(own.y, mean, var, transform, columns).showing(shown)
