"""A fit, from the user's runs to a calibrated committee and its honest score."""

import operator
from dataclasses import replace

import numpy as np

from tagi_cy._core.runs import Columns
from tagi_cy._utils.types import Array
from tagi_cy.surrogate.calibration import calibrate
from tagi_cy.surrogate.cross_fit import CrossFit, Unseen
from tagi_cy.surrogate.data import Data, Job
from tagi_cy.surrogate.design import Design
from tagi_cy.surrogate.encoder import Encoder
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.folds import all_but
from tagi_cy.surrogate.gaps import Gaps
from tagi_cy.surrogate.links import choose_ends
from tagi_cy.surrogate.noise_shape import find_noise_shape
from tagi_cy.surrogate.outliers import find_outliers
from tagi_cy.surrogate.recipe import MOST_OUTPUTS, Recipe
from tagi_cy.surrogate.scaling import for_training
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.validation import Z95, Validation, gaussian_scores
from tagi_cy.surrogate.wide import FEW

MOST_KEPT = 2**24  # numbers in the runs that a model keeps


def standardised(x: Array, table: Table, transform: Transform) -> Data:
    """With the inputs `x`, which already are."""
    noise = None if table.noise_std is None else transform.noise(table.y, table.noise_std)
    return Data(x, for_training(transform, table.y), noise, known=noise is not None)


def score(y: Array, mean: Array, var: Array, transform: Transform, columns: Columns) -> Validation:
    """Of runs in the user's units, whose latent predictions are given."""
    scaling = transform.scaling
    residuals = transform.linked(y) - scaling.restore(mean)
    covered, density = gaussian_scores(residuals, var * scaling.scale**2)
    if len(transform.special):
        low, high = (transform.restore(mean + side * Z95 * np.sqrt(var)) for side in (-1, 1))
        covered[:, transform.special] = ((low <= y) & (y <= high))[:, transform.special]
        density -= np.log(np.maximum(transform.steepness(y), 1e-300))
    moments = transform.restore(mean), np.sqrt(transform.variance(mean, var))
    return Validation.of(y, moments, (covered, density), columns.flat, columns.output_names)


def _prepare(
    table: Table, bounds: Array, most_tested: int, job: Job
) -> tuple[Encoder, Transform, Data]:
    encoder = Encoder.choose(table.x, job.settings, job.shards)
    x = for_training(encoder, table.x)
    ends = choose_ends(x, table.y, bounds, most_tested, job)
    transform = Transform.fit(table.y, ends, bounds, job.settings.y_scaling, job.shards)
    return encoder, transform, standardised(x, table, transform)


def _blind_variances(unseen: Unseen, shape: Array, expected: float | None) -> Array:
    """Each held-out row's variance, as calibrated on the other folds."""
    data, var = unseen.data, np.empty(unseen.data.y.shape)
    for fold in np.unique(unseen.folds):
        own, others = unseen.folds == fold, np.flatnonzero(unseen.folds != fold)
        held = unseen.held.map(operator.itemgetter(others))
        calibration = calibrate(data[others], held, shape[others], expected)
        noise = calibration.noise * shape[own] if data.noise is None else data.noise[own]
        var[own] = calibration.epistemic_var(unseen.held.var[own]) + noise
    return var


def _between_levels(
    cross_fit: CrossFit, design: Design, data: Data, var: Array, job: Job
) -> tuple[dict[int, Array], Array, Array]:
    """By factor, how far holding out its levels raises the mean squared error. And the held-out
    means and variances, where each output's hardest factor replaces the ordinary ones."""
    unseen, n = cross_fit.unseen, job.shards.total(len(data.x))
    means, variances = unseen.held.mean.copy(), var.copy()
    excess: dict[int, Array] = {}
    if not (folds := design.level_folds(data.x, 16 if n < FEW else 4)):
        return excess, means, variances
    blind = cross_fit.predict_blind(data, [rows for _, rows in folds], job)
    factors = np.array([factor for factor, _ in folds])[
        blind.folds if len(folds) > 1 else 0 * blind.folds
    ]
    ordinary, worst = (unseen.held.mean - unseen.data.y) ** 2, np.zeros(data.y.shape[1])
    for factor in np.unique(factors).tolist():
        own = np.flatnonzero(factors == factor)
        squares = (blind.held.mean[own] - blind.data.y[own]) ** 2
        _, here, there = np.intersect1d(unseen.rows, blind.rows[own], return_indices=True)
        usual = ordinary[here if len(here) else slice(None)].mean(axis=0)
        excess[factor] = np.maximum(squares.mean(axis=0) - usual, 0)
        rise = np.sum(squares[there] - ordinary[here], axis=0)
        harder, worst = np.flatnonzero(rise > worst), np.maximum(rise, worst)
        means[:, harder], variances[:, harder] = unseen.held.mean[:, harder], var[:, harder]
        cells = np.ix_(here, harder)
        means[cells] = blind.held.mean[np.ix_(own[there], harder)]
        variances[cells] += excess[factor][harder]
    return excess, means, variances


def _notes(design: Design, tested: list[int], columns: Columns) -> tuple[str, ...]:
    def listed(inputs: list[int]) -> str:
        names = [columns.input_names[k] if columns.input_names else f"x{k}" for k in sorted(inputs)]
        return ", ".join(names[:10]) + ", ..." * (len(names) > 10)

    held = [k for factor in tested for k in design.factors[factor].columns] + design.case_columns
    blank = [k for factor in design.factors if len(factor.tested()) == 0 for k in factor.columns]
    notes = {
        "Whole levels were held out, so the scores are for points between those of {}.": held,
        "No score can speak for points between the two levels of {}; intervals widen there.": blank,
        "No score can speak for the interactions of {}, which some pairs never vary together; "
        "intervals widen where they do.": np.unique(design.apart).tolist(),
    }
    return tuple(text.format(listed(inputs)) for text, inputs in notes.items() if inputs)


def fit(table: Table, n_given: int, columns: Columns, job: Job) -> Fitted:
    """From each rank's own runs. Few are gathered, and many stay where they are."""
    settings, (n_inputs, n_outputs) = job.settings, (table.x.shape[1], table.y.shape[1])
    n = int(job.ranks.total(len(table.x)))
    recipe = Recipe.choose(n, n_inputs, n_outputs, settings)
    bounds = settings.bounds(n_outputs, columns.output_names)
    job = replace(job, sharded=recipe.n_folds == 1)
    table = table if job.sharded else table.joined(job.ranks)
    kept = None
    if settings.posterior in ("auto", "full") and n * (n_inputs + n_outputs) <= MOST_KEPT:
        kept = table[np.arange(len(table.x))].joined(job.shards)

    most_tested = MOST_OUTPUTS if recipe.posterior == "full" else 8
    encoder, transform, data = _prepare(table, bounds, most_tested, job)
    bad = find_outliers(replace(data, y=transform.linked(table.y)), most_tested, job)
    outliers = table[bad].joined(job.shards)
    if len(outliers.x):
        table = table[all_but(bad, len(table.x))]
        encoder, transform, data = _prepare(table, bounds, most_tested, job)

    design = Design.of(data.x, job.shards)
    stages = 2 if any(len(factor.tested()) for factor in design.factors) else 1
    folds = design.folds(data.x, recipe.n_folds, job.seed, job.shards)
    first = job.stage(0, stages)
    cross_fit = CrossFit(
        recipe.entries(n_outputs, design.coarse, settings), data, folds, first.stage(0, 1.2)
    )
    unseen = cross_fit.unseen
    even = None, np.ones((len(unseen.rows), 1))
    shape, values = find_noise_shape(unseen.data, unseen.held, job) or even
    committee, final = cross_fit.finish(shape.weigh(data) if shape else data, first.stage(5, 6))

    # The members' hyperparameters are fitted to the runs too, which tells most if those are few.
    expected = max(6 * n_inputs / n, 0.5) if recipe.posterior == "full" else None
    calibration = replace(calibrate(unseen.data, unseen.held, values, expected, final), shape=shape)
    var = _blind_variances(unseen, values, expected)
    excess, mean, var = _between_levels(cross_fit, design, data, var, job.stage(1, 2))

    own = job.shards.own_part(len(table.x))
    mine = unseen.rows[(own.start <= unseen.rows) & (unseen.rows < own.stop)] - own.start
    scored = table[mine].joined(job.shards)
    scores = score(scored.y, mean, var, transform, columns).at_rows(scored.numbers, n_given)
    scores = replace(
        scores, outliers=outliers.numbers.tolist(), notes=_notes(design, list(excess), columns)
    )
    fitted = Fitted(
        *(recipe.posterior, encoder, transform, committee, calibration),
        *(Gaps.of(design, excess, data, job.shards), scores, data.known, n),
        *(final.gain * np.mean((unseen.held.mean - unseen.data.y) ** 2, axis=0), n_given, kept),
    )
    return _with_outliers_predicted(fitted, outliers) if len(outliers.x) else fitted


def _with_outliers_predicted(fitted: Fitted, outliers: Table) -> Fitted:
    """The final model never saw them."""
    scores, (mean, var, noise, *_) = fitted.cross_validation, fitted.moments(outliers.x)
    assert scores.predicted is not None
    predicted = scores.predicted.with_rows(outliers.numbers, mean, np.sqrt(var + noise))
    return replace(fitted, cross_validation=replace(scores, predicted=predicted))
