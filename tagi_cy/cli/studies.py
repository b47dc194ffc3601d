"""A command for each study."""

from argparse import Namespace
from typing import Any

import numpy as np

import tagi_cy as tg
from tagi_cy.cli.distributions import read_inputs
from tagi_cy.cli.labels import is_label
from tagi_cy.cli.numbers import decimal_mark, read_numbers, text_columns
from tagi_cy.cli.output import say, show, write_csv, write_json
from tagi_cy.cli.reading import end_of, inputs_of, rows_of, study_of, table_with
from tagi_cy.cli.tables import find, key, read_table
from tagi_cy.studies._checks import Study
from tagi_cy.studies._result import plain


def _output(name: str | None, study: Study) -> int | None:
    return None if name is None else find(name, study.output_names, "The model")


def _by_output(rows: list[list[str]], study: Study) -> dict[Any, list[str]]:
    found = {_output(name, study): rest for name, *rest in rows}
    if len(found) < len(rows):
        raise ValueError("An output is named twice.")
    return found


def _limits(options: Namespace, study: Study) -> dict[Any, Any]:
    rows = _by_output(options.limit, study).items()
    return {k: tuple(end_of(end, "--limit") for end in ends) for k, ends in rows}


def _objectives(options: Namespace, study: Study) -> dict[Any, Any]:
    rows = [[name, sense] for sense in ("min", "max") for name in getattr(options, sense)]
    return {k: sense for k, (sense,) in _by_output(rows, study).items()}


def _groups(options: Namespace, study: Study) -> list[list[int]]:
    return [[find(name, study.input_names, "The model") for name in g] for g in options.group]


def _write_rows(names: list[str], x: Any, form: str) -> None:
    if form == "json":
        write_json([dict(zip(names, plain(row), strict=True)) for row in x.tolist()])
    else:
        write_csv(names, x.tolist())


def _compare(model: Any, inputs: tg.Inputs, seed: int) -> tg.RuleComparison:
    if (moments := inputs.gaussian_moments()) is None:
        say("The rules take Gaussian inputs, so these are replaced by their mean and covariance.")
        x = inputs.sample(2**14, seed=seed)
        moments = x.mean(axis=0), np.atleast_2d(np.cov(x.T))
    return tg.compare_rules(model, moments[0][None], moments[1], seed=seed)


def propagate(options: Namespace) -> None:
    """Print the outputs' mean, std, parts of the variance and quantiles."""
    inputs = inputs_of(options, study := study_of(options))
    if options.compare:
        if options.format != "text":
            raise ValueError("--compare prints text only.")
        print(_compare(study.model, inputs, options.seed))
        return
    show(result := tg.propagate(study.model, inputs, seed=options.seed), options.format)
    if options.format == "text":
        print("", result.quantile_table(), sep="\n")


def gradient(options: Namespace) -> None:
    """Print the outputs' derivatives, at a table's rows or averaged over the inputs."""
    study = study_of(options)
    if options.at is None:
        x = inputs_of(options, study)
    else:
        x = rows_of(options, *table_with(options, options.at, study.input_names), study.model)
    show(tg.gradient(study.model, x, seed=options.seed), options.format)


def sobol(options: Namespace) -> None:
    """Print each independent input's share of the outputs' variance."""
    inputs, groups = inputs_of(options, study := study_of(options)), _groups(options, study)
    show(tg.sobol(study.model, inputs, groups=groups, seed=options.seed), options.format)


def shapley(options: Namespace) -> None:
    """Print each input's share of the outputs' variance, whatever their dependence."""
    inputs, groups = inputs_of(options, study := study_of(options)), _groups(options, study)
    show(tg.shapley(study.model, inputs, groups=groups, seed=options.seed), options.format)


def exceedance(options: Namespace) -> None:
    """Print the probability that outputs pass their thresholds, and the likeliest such inputs."""
    study = study_of(options)
    if not (rows := _by_output(options.above + options.below, study)):
        raise ValueError("Pass a threshold, as in --above stress 250.")
    thresholds: dict[Any, Any] = {k: end_of(a, "A threshold") for k, (a,) in rows.items()}
    result = tg.exceedance(
        *(study.model, inputs_of(options, study), thresholds),
        below=list(_by_output(options.below, study)),
        system=options.system,
        seed=options.seed,
    )
    show(result, options.format)


def _measurements(options: Namespace, study: Study) -> tuple[dict[int, Any], dict[str, Any]]:
    """By output, and the settings by input. No column of numbers is passed over unasked."""
    known = [*study.input_names, *study.output_names]
    table = read_table(options.table, options.ignore, options.sheet, options.encoding, known)
    for note in table.notes:
        say(note)
    ignored, keys = {find(a, table.names, table.path) for a in options.ignore}, set(map(key, known))
    columns = {}
    for column, name in enumerate(table.names):
        if column in ignored or (key(name) not in keys and is_label(table, column)):
            continue
        if key(name) not in keys:
            raise ValueError(
                f"{table.path}: the column {name!r} is none of the model's inputs and outputs. "
                f"Pass --ignore {name!r}, or mend its name."
            )
        find(name, table.names, table.path)  # which refuses a name that is there twice
        columns[find(name, known, "The model")] = column
    inputs = [k for k in columns if k < len(study.input_names)]
    if not (outputs := {k - len(study.input_names): columns[k] for k in columns.keys() - inputs}):
        raise ValueError(f"{table.path} has none of the model's outputs.")
    used = list(columns.values())
    numeric = [k for k in used if k not in text_columns(table, [columns[j] for j in inputs])]
    options.decimal = options.decimal or decimal_mark(table, numeric)
    y, fixed = read_numbers(table, list(outputs.values()), options.decimal, None), {}
    if inputs:
        x = rows_of(options, table, [columns[k] for k in inputs], study.model, inputs)
        for k, values in zip(inputs, x.T.tolist(), strict=True):
            fixed[study.input_names[k]] = values if len(set(values)) > 1 else values[0]
    return dict(zip(outputs, y.T, strict=True)), fixed


def _noise(text: str) -> float | str:
    try:
        return text if text == "unknown" else float(text)
    except ValueError:
        raise ValueError(f"A noise std must be a number or unknown, not {text!r}.") from None


def infer(options: Namespace) -> None:
    """Print the posterior of the inputs, given a table of measured outputs and their settings."""
    y, fixed = _measurements(options, study := study_of(options))
    noise: Any = options.noise_std and _noise(options.noise_std)
    if own := _by_output(options.noise_of, study):
        for k in y.keys() - own.keys() if noise is None else ():
            raise ValueError(f"Pass --noise-std or --noise-of for {study.output_names[k]} too.")
        noise = {k: _noise(own[k][0]) if k in own else noise for k in y}
    prior = inputs_of(options, study, list(fixed))
    result = tg.infer_inputs(study.model, y, prior, noise, fixed=fixed, seed=options.seed)
    if options.samples:
        samples = np.hstack([result.samples, result.noise_std])
        _write_rows(list(result.table().labels), samples, options.format)
    else:
        show(result, options.format)


def minimize(options: Namespace) -> None:
    """Print the best design, within limits on other outputs, and robustly under scatter."""
    study, scatter = study_of(options), None
    if options.uncertain is not None:
        names = study.input_names
        scatter = read_inputs(options.uncertain, names, study.model.categories, names)
        if options.inputs is None:
            raise ValueError("With --uncertain, pass --inputs to say which inputs are chosen.")
    result = tg.minimize(
        study.model,
        inputs_of(options, study, (scatter and scatter.names) or ()),
        output=_output(options.target, study),
        maximize=options.maximize,
        constraints=_limits(options, study),
        confidence=options.confidence,
        uncertain=scatter,
        quantile=options.quantile,
        reliability=options.reliability,
        seed=options.seed,
    )
    show(result, options.format)


def pareto(options: Namespace) -> None:
    """Print the designs that no other beats in every objective."""
    study = study_of(options)
    result = tg.pareto(
        *(study.model, inputs_of(options, study), _objectives(options, study)),
        constraints=_limits(options, study),
        confidence=options.confidence,
        n=options.n,
        seed=options.seed,
    )
    show(result, options.format)


def suggest(options: Namespace) -> None:
    """Print the next simulator runs."""
    study, pending = study_of(options), None
    if any(level % 1 for level, _ in options.cost):
        raise ValueError("--cost takes a fidelity, which is a whole number, and then its cost.")
    if (front := _objectives(options, study)) and options.goal:
        raise ValueError("--min and --max make the goal a front, so leave out --goal.")
    if options.pending is not None:
        found = table_with(options, options.pending, study.input_names)
        pending = rows_of(options, *found, study.model)
    x = tg.suggest(
        *(study.model, inputs_of(options, study), options.n, front or options.goal),
        threshold=options.threshold,
        output=_output(options.target, study),
        constraints=_limits(options, study),
        pending=pending,
        costs={int(level): cost for level, cost in options.cost} or None,
        seed=options.seed,
    )
    if options.cost:
        x = np.column_stack([x[0].astype(object), x[1]])
    _write_rows([*study.input_names, *["fidelity"] * bool(options.cost)], x, options.format)
