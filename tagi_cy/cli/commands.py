"""The commands. Results go to standard output, and all else to standard error."""

import csv
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from scipy import stats

import tagi_cy as tg
from tagi_cy._core.model import Model
from tagi_cy._utils.types import Array
from tagi_cy.cli.distributions import read_inputs
from tagi_cy.cli.numbers import is_label, read_cells
from tagi_cy.cli.report import MARK, page
from tagi_cy.cli.runs import read_fit_table
from tagi_cy.cli.tables import Table, find, read_table
from tagi_cy.studies._checks import Study


def say(text: str) -> None:
    print(f"tagi-cy: {text}", file=sys.stderr)


def _as_text(cell: Any) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads."""
    text = str(cell)
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@＝＋－＠") else text


def write_csv(names: Sequence[str], values: Array, labels: Sequence[Sequence[Any]] = ()) -> None:
    """Text is always quoted, so that no locale's separator can start a new cell inside it."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_as_text, names))
    texts = ([_as_text(column[row]) for column in labels] for row in range(len(values)))
    rows = (row.tolist() for row in values)
    if values.dtype == object:
        rows = ([_as_text(c) if isinstance(c, str | bool) else c for c in row] for row in rows)
    writer.writerows(text + row for text, row in zip(texts, rows, strict=True))


def _require_replaceable(path: Path, start: bytes) -> None:
    """Checked before the work. Only a file of the same kind is ever replaced."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists():
        with path.open("rb") as file:
            if (head := file.read(200)) and start not in head:
                raise FileExistsError(
                    f"{path} exists and is another kind of file. Choose another name."
                )


def _load(path: Path) -> Any:
    return tg.from_onnx(path) if path.suffix.lower() == ".onnx" else tg.load(path)


def _study(options: Namespace) -> Study:
    model = _load(options.model)
    if not isinstance(model, Model):
        raise ValueError(f"{options.model} holds a classifier, and the commands take regressions.")
    return Study.of(model, judge=False)


def _table(options: Namespace, path: Path, wanted: Sequence[str]) -> tuple[Table, list[int]]:
    table = read_table(path, wanted, options.sheet, options.encoding)
    return table, [find(name, table.names, path) for name in wanted]


def _rows(options: Namespace, table: Table, columns: list[int], model: Model) -> Any:
    """The first columns are the model's inputs."""
    categories = model.categories.items()
    words = {columns[k]: own for k, own in categories if any(type(a) in (str, bool) for a in own)}
    return read_cells(table, columns, words, options.decimal)


def _inputs(options: Namespace, study: Study) -> tg.Inputs:
    if options.inputs is not None:
        return read_inputs(options.inputs, study.input_names, study.model.categories)
    if (bounds := study.model.bounds) is None:
        raise ValueError("The model has no training data to go by: pass --inputs.")
    say("Without --inputs, the inputs are uniform over the training data's range.")
    marginals = [stats.uniform(low, high - low) if high > low else low for low, high in bounds.T]
    for k in study.model.integer_inputs:
        marginals[k] = stats.randint(np.ceil(bounds[0, k]), np.floor(bounds[1, k]) + 1)
    for k, labels in study.model.categories.items():
        marginals[k] = tg.Categorical(labels)
    return tg.Inputs(dict(zip(study.input_names, marginals, strict=True)))


def _end(text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise ValueError(f"--bounds takes a number or none for each end, not {text!r}.") from None


def fit(options: Namespace) -> None:
    """Fit a surrogate to a table of runs, and print its cross-validated error."""
    _require_replaceable(options.output, b"arrays/0.npy")
    runs = read_fit_table(options)
    table, names = runs.table, list(runs.x.columns)
    for note in table.notes:
        say(note)
    shown = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
    say(f"Fitting {len(runs.x):,} runs of {len(names):,} inputs: {shown}.")
    bounds = {
        find(name, list(runs.y.columns), "--target"): (_end(low), _end(high))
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
    study = _study(options)
    table, columns = _table(options, options.table, study.input_names)
    x, model = _rows(options, table, columns, study.model), study.model
    labels = [k for k in range(len(table.names)) if k not in columns and is_label(table, k)]
    if options.fidelity is None:
        p = model.predict(x)
    elif isinstance(model, tg.Surrogate):
        p = model.predict(x, fidelity=options.fidelity)
    else:
        raise ValueError("--fidelity is for a surrogate that was fitted with it.")
    results = np.stack([p.mean, p.std, *p.interval(options.level)], axis=-1).reshape(len(x), -1)
    for note in table.notes:
        say(note)
    Study.of(study.model).check_range(model._columns.rows(x, "x", model.n_inputs), "the rows")
    names = [f"{y}_{part}" for y in study.output_names for part in ("mean", "std", "low", "high")]
    names = [*(table.names[k] for k in labels), *study.input_names, *names]
    write_csv(names, np.hstack([x, results]), [table.cells[k].tolist() for k in labels])


def _compare(model: Any, inputs: tg.Inputs, seed: int) -> tg.RuleComparison:
    if (moments := inputs.gaussian_moments()) is None:
        say("The rules take Gaussian inputs, so these are replaced by their mean and covariance.")
        x = inputs.sample(2**14, seed=seed)
        moments = x.mean(axis=0), np.atleast_2d(np.cov(x.T))
    return tg.compare_rules(model, moments[0][None], moments[1], seed=seed)


def propagate(options: Namespace) -> None:
    """Print the outputs' mean, std, parts of the variance and quantiles."""
    study = _study(options)
    if options.compare:
        print(_compare(study.model, _inputs(options, study), options.seed))
        return
    result = tg.propagate(study.model, _inputs(options, study), seed=options.seed)
    print(result, result.quantile_table(), sep="\n\n")


def sobol(options: Namespace) -> None:
    """Print each input's share of the outputs' variance."""
    study = _study(options)
    print(tg.sobol(study.model, _inputs(options, study), seed=options.seed))


def suggest(options: Namespace) -> None:
    """Print the next simulator runs, as CSV."""
    study = _study(options)
    output = options.target and find(options.target, study.output_names, "The model")
    settings = {"threshold": options.threshold, "output": output, "seed": options.seed}
    settings["costs"] = {int(level): cost for level, cost in options.cost} or None
    if any(level % 1 for level, _ in options.cost):
        raise ValueError("--cost takes a fidelity, which is a whole number, and then its cost.")
    x = tg.suggest(study.model, _inputs(options, study), options.n, options.goal, **settings)
    if options.cost:
        write_csv([*study.input_names, "fidelity"], np.column_stack([x[0].astype(object), x[1]]))
    else:
        write_csv(study.input_names, x)


def export(options: Namespace) -> None:
    """Write a model as C source with a Fortran module."""
    for path in tg.export_c(_load(options.model), options.output, options.name):
        say(f"Wrote {path}.")


def report(options: Namespace) -> None:
    """Write one HTML page with a model's validation, pictures and indices."""
    _require_replaceable(options.output, MARK.encode())
    study, test = _study(options), None
    inputs = _inputs(options, study)
    if options.test is not None:
        table, columns = _table(options, options.test, [*study.input_names, *study.output_names])
        x, y = np.hsplit(_rows(options, table, columns, study.model), [len(study.input_names)])
        test = study.model._columns.rows(x, "x", x.shape[1]), y.astype(float)
    source = options.inputs.name if options.inputs else "uniform over the training data's range"
    options.output.write_text(
        page(options.model.name, study.model, inputs, source, test, options.seed), "utf-8"
    )
    say(f"Wrote {options.output}.")
