"""The models, tables and inputs that the commands' options name."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tagi_cy as tg
from tagi_cy._core.model import Model
from tagi_cy.cli.distributions import read_inputs
from tagi_cy.cli.numbers import read_cells
from tagi_cy.cli.output import say
from tagi_cy.cli.tables import Table, find, read_table
from tagi_cy.studies._checks import Study


def load(path: Path) -> Any:
    return tg.from_onnx(path) if path.suffix.lower() == ".onnx" else tg.load(path)


def study_of(options: Namespace) -> Study:
    model = load(options.model)
    if not isinstance(model, Model):
        raise ValueError(f"{options.model} holds a classifier, and the commands take regressions.")
    return Study.of(model, judge=False)


def table_with(options: Namespace, path: Path, wanted: Sequence[str]) -> tuple[Table, list[int]]:
    table = read_table(path, wanted, options.sheet, options.encoding)
    for note in table.notes:
        say(note)
    return table, [find(name, table.names, path) for name in wanted]


def rows_of(
    options: Namespace,
    table: Table,
    columns: list[int],
    model: Model,
    inputs: Sequence[int] | None = None,
    missing_advice: str | None = "",
) -> Any:
    """The first columns are those of the model's inputs, or else all of them."""
    places, categories = range(model.n_inputs) if inputs is None else inputs, model.categories
    words = {
        column: categories[k]
        for k, column in zip(places, columns, strict=False)
        if any(type(label) in (str, bool) for label in categories.get(k, ()))
    }
    return read_cells(table, columns, words, options.decimal, missing_advice)


def inputs_of(options: Namespace, study: Study, optional: Sequence[str] = ()) -> tg.Inputs:
    """The file may leave out the `optional` ones."""
    model = study.model
    if options.inputs is not None:
        return read_inputs(options.inputs, study.input_names, model.categories, optional)
    if model.bounds is None:
        raise ValueError("The model has no training data to go by: pass --inputs.")
    say("Without --inputs, the inputs are uniform over the training data's range.")
    return tg.Inputs.from_model(model)._with(names=tuple(study.input_names))


def end_of(text: str, option: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise ValueError(f"{option} takes a number or none for each end, not {text!r}.") from None
