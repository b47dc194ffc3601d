"""One HTML page on a model, with its pictures inside it."""

import base64
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from tagi_cy import plot
from tagi_cy._core.model import Model
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy.studies import Effects, Indices, Inputs, propagate, shapley, sobol
from tagi_cy.studies._checks import Study
from tagi_cy.studies._propagate import LEVELS
from tagi_cy.surrogate import Surrogate, Validation
from tagi_cy.surrogate.validation import gaussian_scores

MARK = '<meta name="generator" content="tagi-cy">'
MOST_OUTPUTS, MOST_ROWS, SLICES = 8, 50, 3
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
       color: #1a1a1a; background: #fff; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #e4e4e4 }
tr > :first-child { text-align: left }
img { width: 20rem; max-width: 100% }
.warning { background: #fff3d6; border-left: 4px solid #e69f00; padding: .5rem 1rem }
"""


def _paragraph(text: str, kind: str = "text") -> str:
    return f'<p class="{kind}">{escape(text)}</p>'


def _table(corner: str, labels: Sequence[str], columns: dict[str, Any], form: str = ".5g") -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in (corner, *columns))
    values = np.column_stack([np.ravel(column)[:MOST_ROWS] for column in columns.values()])
    rows = "".join(
        f"<tr><td>{escape(label)}</td>{''.join(f'<td>{value:{form}}</td>' for value in row)}</tr>"
        for label, row in zip(labels[:MOST_ROWS], values, strict=False)
    )
    more = _paragraph(f"And {len(labels) - MOST_ROWS:,} more.") * (len(labels) > MOST_ROWS)
    return f'<div class="table"><table><tr>{head}</tr>{rows}</table></div>{more}'


def _picture(draw: Callable[..., Any], description: str) -> str:
    figure = import_extra("matplotlib.figure", "plot").Figure(
        figsize=(4.4, 3.4), layout="constrained"
    )
    draw(ax=figure.subplots())
    figure.savefig(image := io.BytesIO(), format="png", dpi=140, metadata={"Software": None})
    data = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">'


def _scores(scores: Validation, names: Sequence[str]) -> str:
    columns = {"Q²": scores.q2, "RMSE": scores.rmse, "inside the 95% interval": scores.coverage}
    return _table("output", names, columns | {"log-likelihood": scores.log_likelihood}, ".6g")


def _test_scores(study: Study, x: Array, y: Array) -> Validation:
    if isinstance(study.model, Surrogate):
        return study.model.validate(x, y)
    mean, *parts = study.moments(x)
    var = np.sum(parts, axis=0)
    return Validation.of(y, (mean, np.sqrt(var)), gaussian_scores(y - mean, var), False, None)


def _shown(study: Study) -> list[tuple[int, str]]:
    """The outputs that get pictures: the first ones, or three along a field."""
    names = study.output_names
    places = [len(names) * k // 4 for k in (1, 2, 3)] if study.is_field else range(len(names))
    return [(k, names[k]) for k in places[:MOST_OUTPUTS]]


def _shares(shares: Indices | Effects, prefix: str = "") -> dict[str, Array]:
    names = {"first index": "first", "total index": "total"}
    names = names if isinstance(shares, Indices) else {"Shapley effect": "effects"}
    return {title: np.atleast_2d(getattr(shares, prefix + name)) for title, name in names.items()}


def _field(model: Model, at: Array, shares: Indices | Effects) -> Iterator[str]:
    yield "<h2>The outputs as a whole</h2>"
    yield _picture(functools.partial(plot.curve, model, at), "the outputs at typical inputs")
    if isinstance(shares, Indices):
        yield _picture(functools.partial(plot.sobol_along, shares), "Sobol' indices along them")
    yield _table("input", shares.names, _shares(shares, "aggregated_"), ".4f")


def _validation(study: Study, test: Sequence[Array] | None) -> Iterator[str]:
    model, names = study.model, study.output_names
    yield "<h2>Validation</h2>"
    if isinstance(model, Surrogate):
        held = model.cross_validation
        yield _paragraph(f"{held.n_rows:,} training runs, each by models that never saw it:")
        yield _scores(held, names)
        yield from (_paragraph(remark, "warning") for remark in held.remarks())
    if test is None:
        yield _paragraph("Pass unseen runs with --test for parity and calibration pictures.")
        return
    yield _paragraph(f"The {len(test[0]):,} test runs:")
    yield _scores(_test_scores(study, *test), names)
    for k, name in _shown(study):
        for draw in plot.parity, plot.calibration:
            yield _picture(
                functools.partial(draw, model, *test, output=k), f"{draw.__name__} of {name}"
            )


def page(
    title: str, model: Model, inputs: Inputs, source: str, test: Sequence[Array] | None, seed: int
) -> str:
    study, moments = Study.of(model, judge=False), propagate(model, inputs, seed=seed)
    independent, inputs = moments._inputs.independent, moments._inputs
    shares = (sobol if independent else shapley)(model, inputs, seed=seed)
    outputs, names, box = study.output_names, moments._study.input_names, inputs.box()
    notes = dict.fromkeys(moments.notes + shares.notes)
    columns = {"mean": moments.mean, "std": moments.std}
    columns |= {f"{level:.1%}": moments._quantile(level, MOST_ROWS) for level in LEVELS}
    parts = {
        "from the inputs": moments.input_var,
        "epistemic": moments.epistemic_var,
        "noise": moments.noise_var,
    }
    body = [
        f"<h1>{escape(title)}</h1>",
        _paragraph(repr(model).partition("\n")[0][:500]),
        *(_paragraph(note, "warning") for note in notes),
        *_validation(study, test),
        "<h2>Distribution of the outputs</h2>",
        _paragraph(
            f"Inputs: {source}. Method: {moments.method}, with an error of {moments.error:.1e} "
            "of the std."
        ),
        _table("output", outputs, columns),
        _paragraph("The parts of the variance:"),
        _table("output", outputs, parts),
    ]
    at = inputs.typical()[None]
    if len(outputs) > MOST_OUTPUTS:
        body += _field(model, at, shares)
    for k, output in _shown(study):
        body.append(f"<h2>{escape(output)}</h2>")
        body.append(
            _picture(
                functools.partial(plot.distribution, moments, output=k), f"density of {output}"
            )
        )
        own = {title: values[k] for title, values in _shares(shares).items()}
        order = np.argsort(-list(own.values())[-1], kind="stable")
        bars: Any = plot.sobol if independent else plot.shapley
        body.append(_picture(functools.partial(bars, shares, output=k), f"shares of {output}"))
        own = {title: values[order] for title, values in own.items()}
        body.append(_table("input", [names[int(j)] for j in order], own, ".4f"))
        if inputs.linear is not None:
            continue  # no input can move alone
        body.append(_paragraph("Along single inputs, with the others at typical values:"))
        for j in order[box[0, order] < box[1, order]][:SLICES]:
            draw = functools.partial(
                plot.prediction, model, j, at=at, limits=box[:, j].tolist(), output=k
            )
            body.append(_picture(draw, f"{output} along {names[j]}"))
    if len(outputs) > (count := len(_shown(study))):
        body.append(_paragraph(f"Only {count} of the {len(outputs):,} outputs have pictures."))
    head = f'<meta charset="utf-8">{MARK}<meta name="viewport" content="width=device-width">'
    head += f"<title>{escape(title)}</title><style>{STYLE}</style>"
    return (
        f'<!doctype html><html lang="en"><head>{head}</head><body>\n'
        + "\n".join(body)
        + "\n</body></html>\n"
    )
