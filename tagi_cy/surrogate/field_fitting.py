"""A field's fit: its basis, a committee for the coordinates, and then each output's calibration.

The outputs pass in slabs, and all that the runs have in common is a matrix over pairs of runs. So
time and memory are linear in the outputs.
"""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.special import chdtri

from tagi_cy._core.runs import Columns
from tagi_cy._runtime.ranks import ALONE
from tagi_cy._runtime.threads import parallel_map
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.basis import (
    LEAST_FULL,
    PILOT_ROWS,
    SAMPLED,
    Projection,
    blind_smoother,
    budget,
    choose_basis,
    predicts_itself,
    smoother,
)
from tagi_cy.surrogate.calibration import scale_total, student_factor
from tagi_cy.surrogate.correlation import leading_runs, unit_columns
from tagi_cy.surrogate.data import TINY, Data, Job, sample_rows, some_of
from tagi_cy.surrogate.encoder import Encoder
from tagi_cy.surrogate.field import Field
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.fitting import design_of, fit_levels, keeps_runs, score, with_scores
from tagi_cy.surrogate.folds import all_but, first_of_each
from tagi_cy.surrogate.noise_shape import NoiseShape, shape_of
from tagi_cy.surrogate.outliers import find_outliers
from tagi_cy.surrogate.recipe import MOST_OUTPUTS
from tagi_cy.surrogate.scaling import for_training
from tagi_cy.surrogate.settings import OPEN
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.validation import Validation
from tagi_cy.surrogate.white_noise import WhiteNoise, signal_projector

FEW_OUTPUTS = 8  # up to which each has members of its own
LEAST_RUNS = 20  # of the highest fidelity, for it to choose the link
MOST_ROWS = 2000  # that the loadings and the calibration go by
MOST_SHOWN = 2**17  # held-out predictions that `cross_validation` keeps
BORROWED = 0, 1e-4, 1e-2, 1  # the weights to try for the runs of lower fidelities


def inner_job(job: Job) -> Job:
    return replace(job, settings=replace(job.settings, output_bounds=None))


def _encoded(table: Table, columns: Columns, job: Job) -> Array:
    encoder = Encoder.choose(table.x, columns.categories, job.settings, job.shards)
    return for_training(encoder, table.x, encoder.width)


def _bad_runs(table: Table, columns: Columns, job: Job) -> Indices:
    """Their row numbers on this rank."""
    found = []
    for level in table.levels(job.ranks):
        own = table.at_level(level)
        data = Data(_encoded(own, columns, job), own.y, None, known=False)
        found.append(own.numbers[find_outliers(data, FEW_OUTPUTS, job)])
    return np.concatenate(found)


def _transforms(table: Table, bounds: Array, job: Job) -> list[Transform]:
    """With no link. And if most outputs allow one, with a link to each bound that no run touches,
    or else to zero."""
    ranks, y = job.ranks, table.y
    low, high = ranks.ends(y)
    plain = np.repeat(np.array(OPEN)[:, None], len(low), axis=1)
    ends = np.where([low > bounds[0], high < bounds[1]], bounds, plain)
    free = np.isinf(bounds).all(axis=0)
    ends[0, free & (low > 0)], ends[1, free & (high < 0)] = 0, 0
    ends[:, low == high] = plain[:, low == high]
    most = 2 * np.isfinite(ends).any(axis=0).sum() > np.sum(low < high)
    links = bool(most) and job.settings.warp is not False
    return [Transform.fit(y, each, bounds, None, ranks) for each in [plain, ends][: 1 + links]]


def _basis(table: Table, columns: Columns, job: Job) -> tuple[Transform, Projection]:
    """From the highest fidelity, and if that has fewer runs, also from the one with the most."""
    bounds = job.settings.bounds(table.y.shape[1], columns.output_names)
    transforms, samples = _transforms(table, bounds, job), list[tuple[Array, Array]]()
    for level in table.levels(job.ranks):
        own = table.at_level(level)
        rows = sample_rows(len(own.x), PILOT_ROWS, job.ranks)
        x = job.ranks.stack(_encoded(own, columns, job)[rows])
        y = job.ranks.stack(own.y if len(rows) == len(own.y) else own.y[rows])
        distinct = first_of_each(x)
        samples.append((x, y) if len(distinct) == len(x) else (x[distinct], y[distinct]))
    top, most = samples[-1], max(samples[::-1], key=lambda sample: len(sample[0]))
    first, second = (top, most) if len(top[0]) >= LEAST_RUNS else (most, top)
    _, transform, projection = choose_basis(*first, transforms, job)
    if second is not first:
        projection = projection.joined(choose_basis(*second, [transform], job).projection)
    return job.ranks.first((transform, projection))


def _factors(squares: Array) -> Array:
    """On each output's variance. The coordinates' own is calibrated, so few residuals cannot take
    it far below one."""
    return np.asarray(
        student_factor(len(squares)) * scale_total(squares, np.ones((len(squares), 1)), 1)
    )


@dataclass
class _Level:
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
        self.relative = np.ones((len(self.own.x), 1))  # each run's white noise, over the mean
        self.white = np.zeros((self.projection.rank,) * 2)  # its covariance in the coordinates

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
        """If white noise matters and is not known, it is measured, and the fit is done again.
        Returns how it depends on the encoded inputs x."""
        z, n, learned = self.latent(self.sampled), len(x), self.noise.mean(axis=0)
        self._regress(z, folds, self._known_noise(self.sampled))
        loadings, truncation, white, *_ = self._residuals(self.sampled)
        noisy = white > np.median(self.var - self.noise, axis=0) @ loadings[:-1] ** 2 + truncation
        if self.own.noise_std is not None or not noisy.any():
            return None
        found = WhiteNoise.of(z[:n], self.projected @ z)
        cov = self.projection.covariance(found.variances(self.latent(self.projection.used)[:n]))
        # A coordinate's noise is all white, unless it exceeds that by more than chance would. Its
        # members leave about half the runs' degrees of freedom.
        ratios = learned / (np.diag(cov) + 1e-300)
        scales = np.sqrt(np.where(ratios < chdtri(n / 2, 0.01) / (n / 2), ratios, 1))
        self.white, white = cov * np.outer(scales, scales), found.variances(z[:n])
        shape, self.relative = shape_of(x, found.levels, np.array([True]), job) or (
            None,
            self.relative,
        )
        self._regress(z, folds, self.relative * white if shape else None, white)
        return shape

    def _regress(
        self, z: Array, folds: list[Indices], noise: Array | None, white: Array | None = None
    ) -> None:
        """For the sampled outputs z, whose `noise` may differ from run to run."""
        true, n, precision = self._coordinates(self.own), len(self.own.x), None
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
        self.signal, self.n_dropped = signal_projector(true, z[:n], precision, white)
        self.runs = leading_runs(self._residuals(self.sampled)[-1])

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
        share = np.where(
            white > 0, (1 - self._white_shares).clip(0) @ passed / passed.sum(axis=0), 1
        )
        fields |= {"truncation": truncation, "sharing": factor * share, "white": white}
        fields["modes"] = unit_columns(self.runs @ unit_columns(scores) + 1e-50)
        fields["error"] = np.mean((mean - transform(own.y)) ** 2, axis=0)
        shown = some_of(np.arange(len(var)), max(MOST_SHOWN // self.own.y.shape[1], 1))
        return fields, score(own.y, mean, var, transform, columns).showing(shown)


def _some(table: Table, rows: Indices, job: Job) -> Table:
    """A sample of those rows, from all ranks."""
    most = int(np.clip(2**26 // table.y.shape[1], PILOT_ROWS, MOST_ROWS))
    rows, table = rows[sample_rows(len(rows), most, job.ranks)], replace(table, gradients=None)
    return (table if len(rows) == len(table.x) else table[rows]).joined(job.ranks)


def _level(
    table: Table,
    inner: Fitted,
    lower: Field | None,
    basis: tuple[Transform, Projection],
    columns: Columns,
    job: Job,
) -> tuple[Field, Validation]:
    held, (transform, projection) = inner.cross_validation.predicted, basis
    assert held is not None
    own = table.at_level(inner.fidelity)
    own = _some(own, np.flatnonzero(np.isin(own.numbers, held.rows)), job)
    below = (table.at_level(each.fidelity) for each in inner.levels[:-1])
    borrowed = [_some(each, np.arange(len(each.x)), job) for each in below]
    order = np.argsort(held.rows)
    places = order[np.searchsorted(held.rows, own.numbers, sorter=order)]
    noise = inner.moments(own.x)[2] * (not inner.noise_known)
    level = _Level(own, borrowed, *basis, held.mean[places], held.std[places] ** 2, noise)
    x, alone = for_training(inner.encoder, own.x, inner.encoder.width), replace(job, sharded=False)
    folds = design_of(x, columns, alone).folds(x, 10, job.seed, ALONE)
    shape = level.fit(for_training(inner.encode, own.x, inner.committee.widths[0]), folds, alone)
    slabs = list(check.slabs(own.y.shape[1], 4 * level.final.shape[1]))
    parts = parallel_map(lambda part: level.calibrate(part, columns), slabs, job.n_threads)
    arrays = {key: np.hstack([own.pop(key) for own, _ in parts]) for key in list(parts[0][0])}
    scores = Validation.side_by_side([each for _, each in parts])
    assert scores.predicted is not None
    scores = scores.at_rows(own.numbers[scores.predicted.rows], inner.n_given)
    field = Field(
        **arrays,
        transform=transform,
        cross_validation=scores,
        noise_known=inner.noise_known,
        n_rows=inner.n_rows,
        n_given=inner.n_given,
        runs=None,
        fidelity=inner.fidelity,
        lower=lower,
        inner=inner,
        shape=shape,
        projection=projection,
    )
    return field, replace(scores, notes=inner.cross_validation.notes)


def fit_field(table: Table, n_given: int, columns: Columns, job: Job) -> Field | None:
    """None if the outputs are better each with members of its own, or if the settings say so."""
    n_outputs, spread = table.y.shape[1], replace(job, sharded=True)
    if n_outputs <= FEW_OUTPUTS or job.settings.fixes_outputs:
        return None
    bad = np.flatnonzero(np.isin(table.numbers, _bad_runs(table, columns, spread)))
    good = table[all_but(bad, len(table.x))] if len(bad) else table
    transform, projection = basis = _basis(good, columns, spread)
    n_varying = int(np.count_nonzero(transform.scaling.scale))
    if n_outputs <= MOST_OUTPUTS and projection.rank >= max(n_varying, 1):
        return None
    if projection.rank == 0:  # all the outputs are constant
        basis = transform, (projection := replace(projection, anchors=np.arange(1)))
    coordinates = replace(columns, output_names=None)
    n_full, field = budget(n_outputs, LEAST_FULL), None
    inner = fit_levels(
        projection.table(good, transform), n_given, coordinates, inner_job(job), n_full
    )
    keeps = keeps_runs(int(job.ranks.total(len(table.x))), table, job)
    for each in inner.levels:
        field, scores = _level(good, each, field, basis, columns, job)
        if keeps:
            own = table.at_level(each.fidelity)
            field = replace(field, runs=own[np.arange(len(own.x))].joined(job.ranks))
        field = with_scores(field, scores, table[bad].at_level(each.fidelity).joined(job.ranks))
    return field


def fit_any(table: Table, n_given: int, columns: Columns, job: Job) -> Field | Fitted:
    return fit_field(table, n_given, columns, job) or fit_levels(table, n_given, columns, job)
