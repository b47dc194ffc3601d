"""The commands that fit, use and describe a model."""

from argparse import Namespace

import numpy as np

import tagi_cy as tg
from tagi_cy._io.files import write_text
from tagi_cy._report import MARK, page
from tagi_cy.cli.labels import is_label
from tagi_cy.cli.output import require_replaceable, say, write_csv
from tagi_cy.cli.reading import end_of, inputs_of, load, rows_of, study_of, table_with
from tagi_cy.cli.runs import read_fit_table
from tagi_cy.cli.tables import find
from tagi_cy.studies._checks import Study


def fit(options: Namespace) -> None:
    """Fit a surrogate to a table of runs, and print its cross-validated error."""
    require_replaceable(options.output, b"arrays/0.npy")
    runs = read_fit_table(options)
    table, names = runs.table, list(runs.x.columns)
    for note in table.notes:
        say(note)
    shown = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
    complete = np.isfinite(runs.y).all(axis=1) & runs.x.notna().all(axis=1)
    complete &= np.isfinite(runs.x.select_dtypes(float)).all(axis=1)
    say(f"Fitting {complete.sum():,} runs of {len(names):,} inputs: {shown}.")
    bounds = {
        find(name, list(runs.y.columns), "--target"): (
            end_of(low, "--bounds"),
            end_of(high, "--bounds"),
        )
        for name, low, high in options.bounds
    }
    model = tg.Surrogate(output_bounds=bounds or None, seed=options.seed).fit(
        *(runs.x, runs.y.iloc[:, 0] if runs.y.shape[1] == 1 else runs.y, options.noise_std),
        gradients=runs.gradients,
        fidelity=runs.fidelity,
        skip_failed=options.skip_failed,
    )
    model.save(options.output)
    if model.n_skipped:
        say(f"Left out {model.n_skipped:,} incomplete runs.")
    print(model)
    if bad := list(model.cross_validation.outliers):
        word, lines = "line" if table.separator else "row", map(str, table.cells.index[bad])
        say(f"The bad runs are in {table.path}, {word} {', '.join(lines)}.")
    Study.of(model)  # which warns of a poor fit
    say(f"Wrote {options.output}.")


def predict(options: Namespace) -> None:
    """Print the outputs' mean, std and interval for each row of a table, as CSV."""
    study = study_of(options)
    table, columns = table_with(options, options.table, study.input_names)
    x, model = rows_of(options, table, columns, study.model), study.model
    labels = [k for k in range(len(table.names)) if k not in columns and is_label(table, k)]
    if options.fidelity is None:
        p = model.predict(x)
    elif isinstance(model, tg.Surrogate):
        p = model.predict(x, fidelity=options.fidelity)
    else:
        raise ValueError("--fidelity is for a surrogate that was fitted with it.")
    results = np.stack([p.mean, p.std, *p.interval(options.level)], axis=-1).reshape(len(x), -1)
    Study.of(study.model).check_range(model._columns.rows(x, "x", model.n_inputs), "the rows")
    names = [f"{y}_{part}" for y in study.output_names for part in ("mean", "std", "low", "high")]
    names = [*(table.names[k] for k in labels), *study.input_names, *names]
    rows = zip(table.cells[labels].to_numpy(), x, results, strict=True)
    write_csv(names, ([*map(str, texts), *at.tolist(), *row.tolist()] for texts, at, row in rows))


def export(options: Namespace) -> None:
    """Write a model as C source with a Fortran module."""
    for path in tg.export_c(load(options.model), options.output, options.name):
        say(f"Wrote {path}.")


def report(options: Namespace) -> None:
    """Write one HTML page with a model's validation, pictures and indices."""
    require_replaceable(options.output, MARK.encode())
    study, test = study_of(options), None
    inputs = inputs_of(options, study)
    if options.test is not None:
        table, columns = table_with(
            options, options.test, [*study.input_names, *study.output_names]
        )
        advice = None if options.skip_failed else " Pass --skip-failed to leave out such runs."
        cells = rows_of(options, table, columns, study.model, None, advice)
        cells = cells[
            [all(a is not None and a == a not in (np.inf, -np.inf) for a in row) for row in cells]
        ]
        if len(cells) == 0:
            raise ValueError(f"{options.test} has no complete run.")
        say(f"Testing on {len(cells):,} of {len(table.cells):,} runs.")
        x, y = np.hsplit(cells, [len(study.input_names)])
        test = study.model._columns.rows(x, "x", x.shape[1]), y.astype(float)
    source = options.inputs.name if options.inputs else "uniform over the training data's range"
    write_text(
        options.output, page(options.model.name, study.model, inputs, source, test, options.seed)
    )
    say(f"Wrote {options.output}.")
