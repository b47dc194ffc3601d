"""A fit, from the user's runs to a calibrated committee and its honest score."""

import operator
from dataclasses import replace

import numpy as np

from tagi_cy._core.runs import Columns
from tagi_cy._utils.types import Array, Indices
from tagi_cy.surrogate.calibration import calibrate, student_factor
from tagi_cy.surrogate.correlation import error_modes
from tagi_cy.surrogate.cross_fit import CrossFit, Unseen
from tagi_cy.surrogate.data import TINY, Data, Job
from tagi_cy.surrogate.design import Design
from tagi_cy.surrogate.extent import Extent
from tagi_cy.surrogate.fitted import Fitted
from tagi_cy.surrogate.folds import all_but, row_keys
from tagi_cy.surrogate.gaps import Gaps
from tagi_cy.surrogate.gradients import check_gradients
from tagi_cy.surrogate.noise_shape import find_noise_shape
from tagi_cy.surrogate.outliers import find_outliers
from tagi_cy.surrogate.predictor import Predictor
from tagi_cy.surrogate.preparation import prepare
from tagi_cy.surrogate.recipe import MOST_OUTPUTS, Recipe
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.validation import Z95, Validation, gaussian_scores
from tagi_cy.surrogate.wide import FEW

WRONG_GRADIENTS = "The gradients"  # how a note on them starts
MOST_KEPT = 2**24  # numbers in the runs that a model keeps


def keeps_runs(n: int, table: Table, job: Job) -> bool:
    """A field's basis is itself as large as a few hundred runs."""
    (n_inputs, n_outputs) = table.x.shape[1], table.y.shape[1]
    size = n_inputs + n_outputs * (1 if table.gradients is None else 1 + n_inputs)
    return job.settings.posterior in ("auto", "full") and n * size <= max(
        MOST_KEPT, 256 * n_outputs
    )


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
    blank, whole = (
        [k for f in design.factors if len(f.tested()) == 0 and f.whole == kind for k in f.columns]
        for kind in (False, True)
    )
    notes = {
        "Whole levels were held out, so the scores are for points between those of {}.": held,
        "No score can speak for points between the two levels of {}; intervals widen there.": blank,
        "The scores are for whole values of {}; intervals widen between them.": whole,
        "No score can speak for the interactions of {}, which some pairs never vary together; "
        "intervals widen where they do.": np.unique(design.apart).tolist(),
    }
    return tuple(text.format(listed(inputs)) for text, inputs in notes.items() if inputs)


def _gradient_notes(off: Array, columns: Columns) -> tuple[str, ...]:
    """`off` (Y, X) has the factor by which each derivative is off."""
    notes = []
    for k in np.flatnonzero(np.any(off != 1, axis=0)):
        wrong, names = np.flatnonzero(off[:, k] != 1), columns.output_names
        factor, outputs = off[wrong[0], k], [names[j] if names else f"y{j}" for j in wrong[:10]]
        of = f" of {', '.join(outputs)}" * (len(wrong) < len(off))
        fault = "sign" if -1.5 < factor < -1 / 1.5 else "unit" if factor > 0 else "sign and unit"
        notes.append(
            f"{WRONG_GRADIENTS}{of} by {columns.input_names[k] if columns.input_names else f'x{k}'}"
            f" were left out: their {fault} must be wrong, as they are about {factor:.2g} times "
            "what the values show."
        )
    return tuple(notes)


def bad_runs(data: Data, table: Table, transform: Transform, most_tested: int, job: Job) -> Indices:
    return find_outliers(
        Data(data.x, transform.linked(table.y), data.noise, data.known), most_tested, job
    )


def design_of(x: Array, columns: Columns, job: Job) -> Design:
    """From standardised inputs."""
    assert columns.bounds is not None
    counts = {k: round(np.ptp(columns.bounds[:, k])) + 1 for k in columns.integers}
    return Design.of(x[:, : columns.bounds.shape[1]], counts, job.shards)


def _with_blind_guides(fitted: Fitted, x: Array, mean: Array, var: Array) -> tuple[Array, Array]:
    """Held-out predictions, with the error of the fidelity below. Where it has a run at the same
    point, it is far better than elsewhere, so its own held-out prediction stands in."""
    if (lower := fitted.lower) is None or len(fitted.guided) == 0:
        return mean, var
    (below, uncertain, _), rows = lower.latent(x), fitted.encode(x)
    blind, predicted = below.copy(), lower.cross_validation.predicted
    if lower.runs is not None and predicted is not None:
        _, runs, places = np.intersect1d(lower.runs.numbers, predicted.rows, return_indices=True)
        known = dict(zip(row_keys(lower.runs.x[runs]).tolist(), places.tolist(), strict=True))
        found = np.array([known.get(key, -1) for key in row_keys(x).tolist()])
        y, std = predicted.mean[found[found >= 0]], predicted.std[found[found >= 0]]
        with np.errstate(divide="ignore", invalid="ignore"):
            blind[found >= 0] = lower.transform(y)
            uncertain[found >= 0] = lower.transform.noise(y, std)
        usable = np.isfinite(blind + uncertain)
        blind, uncertain = np.where(usable, blind, below), np.where(usable, uncertain, 0)
    shift = fitted.shifted(rows, blind - below) - fitted.committee.mean(rows)
    return mean + shift, var + fitted.passed_on(rows, uncertain)


def fit(
    table: Table, n_given: int, columns: Columns, job: Job, lower: Fitted | None, n_full: int | None
) -> Fitted:
    """One fidelity, from each rank's own runs. Few are gathered, and many stay where they are.

    If `n_full` is given, the outputs are a field's coordinates, and that many get every kind of
    member. The field then sees to bad runs and to correlations.
    """
    settings, (n_inputs, n_outputs) = job.settings, (table.x.shape[1], table.y.shape[1])
    n, (level,) = int(job.ranks.total(len(table.x))), table.levels(job.ranks)
    n_inputs += sum(len(labels) - 1 for labels in columns.categories.values() if len(labels) > 2)
    recipe = Recipe.choose(n, n_inputs, n_outputs, settings)
    bounds = settings.bounds(n_outputs, columns.output_names)
    job = replace(job, sharded=recipe.n_folds == 1)
    table = table if job.sharded else table.joined(job.ranks)
    kept = table[np.arange(len(table.x))].joined(job.shards) if keeps_runs(n, table, job) else None

    most_tested = MOST_OUTPUTS if recipe.posterior == "full" else 8
    ready = prepare(table, columns, bounds, most_tested, lower, job)
    bad = np.arange(0) if n_full else bad_runs(ready.data, table, ready.transform, most_tested, job)
    outliers = table[bad].joined(job.shards)
    if len(outliers.x):
        table = table[all_but(bad, len(table.x))]
        ready = prepare(table, columns, bounds, most_tested, lower, job)
    off: Array = np.ones((1, 1))
    data = ready.data
    if data.gradients is not None:
        data, off = check_gradients(data, 4 if n_full else most_tested, bool(n_full), job)

    design = design_of(data.x, columns, job)
    stages = 2 if any(len(factor.tested()) for factor in design.factors) else 1
    folds = design.folds(data.x, recipe.n_folds, job.seed, job.shards)
    first, guided = job.stage(0, stages), np.isin(np.arange(n_outputs), ready.guided).tolist()
    slopes = 0 if data.gradients is None else np.sum(~np.isnan(data.gradients.values)) / n_outputs
    seen = n + float(job.shards.total(slopes))
    entries = recipe.entries(
        guided, n_full or n_outputs, design.coarse, seen < 2 * n_inputs + 2, settings
    )
    cross_fit = CrossFit(entries, data, folds, first.stage(0, 1.2))
    unseen = cross_fit.unseen
    even = None, np.ones((len(unseen.rows), 1))
    shape, values = find_noise_shape(unseen.data, unseen.held, job) or even
    committee, final = cross_fit.finish(shape.weigh(data) if shape else data, first.stage(5, 6))

    # The members' hyperparameters are fitted to the runs too, which tells most if those are few.
    expected = max(6 * n_inputs / n, 0.5) if recipe.posterior == "full" else None
    calibration = replace(calibrate(unseen.data, unseen.held, values, expected, final), shape=shape)
    # A higher fidelity has very few runs, whose errors are often small by luck.
    wider = student_factor(n) if lower else 1
    calibration = replace(calibration, epistemic=wider * calibration.epistemic)
    var, residuals = _blind_variances(unseen, values, expected), unseen.held.mean - unseen.data.y
    modes = None if n_full or n_outputs == 1 else error_modes(residuals / np.sqrt(var + TINY))
    excess, mean, var = _between_levels(cross_fit, design, data, var, job.stage(1, 2))

    own = job.shards.own_part(len(table.x))
    mine = unseen.rows[(own.start <= unseen.rows) & (unseen.rows < own.stop)] - own.start
    scored, notes = table[mine].joined(job.shards), _notes(design, list(excess), columns)
    fitted = Fitted(
        posterior=recipe.posterior,
        encoder=ready.encoder,
        transform=ready.transform,
        guided=ready.guided,
        committee=committee,
        calibration=calibration,
        extent=Extent.of(data.x, ready.encoder, job.shards),
        gaps=Gaps.of(design, excess, data, job.shards),
        cross_validation=Validation(0, 0, 0, 0, 0),
        modes=modes,
        noise_known=data.known,
        n_rows=n,
        error=final.gain * np.mean(residuals**2, axis=0),
        n_given=n_given,
        runs=kept,
        fidelity=level,
        lower=lower,
    )
    mean, var = _with_blind_guides(fitted, scored.x, mean, var)
    scores = score(scored.y, mean, var, ready.transform, columns).at_rows(scored.numbers, n_given)
    scores = replace(scores, notes=notes + _gradient_notes(off, columns))
    return with_scores(fitted, scores, outliers)


def with_scores[P: Predictor](result: P, scores: Validation, outliers: Table) -> P:
    """The final model never saw the outliers, so it predicts them."""
    if len(outliers.x):
        assert scores.predicted is not None
        mean, var, noise, *_ = result.moments(outliers.x)
        predicted = scores.predicted.with_rows(outliers.numbers, mean, np.sqrt(var + noise))
        scores = replace(scores, predicted=predicted)
    return replace(result, cross_validation=replace(scores, outliers=outliers.numbers.tolist()))


def fit_levels(
    table: Table, n_given: int, columns: Columns, job: Job, n_full: int | None = None
) -> Fitted:
    """Each fidelity on top of the one below."""
    levels, fitted = table.levels(job.ranks), None
    for k, level in enumerate(levels):
        own = table.at_level(level)
        fitted = fit(own, n_given, columns, job.stage(k, len(levels)), fitted, n_full)
        if job.ranks.size > 1:
            fitted = Fitted.from_state(job.ranks.first(fitted.state()), job.settings)
    assert fitted is not None
    return fitted
