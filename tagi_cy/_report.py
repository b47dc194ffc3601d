"""One HTML page on a model, with its pictures inside it."""

import base64
import functools
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from tagi_cy import plot
from tagi_cy._core.categories import codes_of
from tagi_cy._core.model import Model, ReliabilityWarning
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy.plot._common import BLUE
from tagi_cy.studies import Effects, Indices, Inputs, propagate, shapley, sobol
from tagi_cy.studies._checks import Study
from tagi_cy.studies._propagate import LEVELS
from tagi_cy.studies._result import Table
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


class Story(NamedTuple):
    """A campaign's."""

    title: str
    history: Sequence[tuple[int, float, float]]  # the runs, the value and its error
    errors: dict[int, str]  # by run


def _paragraph(text: str, kind: str = "text") -> str:
    return f'<p class="{kind}">{escape(text)}</p>'


def _table(corner: str, labels: Sequence[str], columns: dict[str, Any], form: str = ".5g") -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in (corner, *columns))
    cells = (
        [escape(a) if isinstance(a, str) else f"{a:{form}}" for a in row]
        for row in Table(corner, labels, columns).rows(MOST_ROWS)
    )
    rows = "".join(
        f"<tr><td>{escape(label)}</td>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>"
        for label, row in zip(labels[:MOST_ROWS], cells, strict=False)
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
    if test is not None:
        yield _paragraph(f"The {len(test[0]):,} test runs:")
        yield _scores(_test_scores(study, *test), names)
    elif not (isinstance(model, Surrogate) and model.kept_runs() and held.mean is not None):
        yield _paragraph("Pass unseen runs with --test for parity and calibration pictures.")
        return
    for k, name in _shown(study):
        for draw in plot.parity, plot.calibration:
            yield _picture(
                functools.partial(draw, model, *test or (), output=k), f"{draw.__name__} of {name}"
            )


def _failures(study: Study, errors: dict[int, str]) -> Iterator[str]:
    if (attempts := study.model.attempts) is None:
        return
    yield "<h2>Failed runs</h2>"
    x, count = attempts.x[attempts.failed], round(attempts.weight @ attempts.failed)
    yield _paragraph(f"{count:,} of {round(attempts.weight.sum()):,} runs failed, at these inputs:")
    columns: dict[str, Any] = dict(zip(study.input_names[:MOST_ROWS], x.T, strict=False))
    for k, labels in study.model.categories.items():
        by_code = dict(zip(codes_of(labels).tolist(), labels, strict=True))
        columns[study.input_names[k]] = [str(by_code[code]) for code in x[:, k].tolist()]
    yield _table("", [""] * len(x), columns)
    causes: dict[str, list[int]] = {}
    for number, error in errors.items():
        causes.setdefault(error, []).append(number)
    for error, numbers in list(causes.items())[:MOST_ROWS]:
        listed = ", ".join(map(str, numbers[:MOST_ROWS])) + ", ..." * (len(numbers) > MOST_ROWS)
        yield _paragraph(f"Run {listed}: {error}")


def _convergence(story: Story, ax: Any) -> None:
    runs, values, _ = np.transpose(story.history)
    ax.plot(runs, values, marker=".", color=BLUE)
    spans = np.all(values > 0) and values.max() > 10 * values.min()
    ax.set(xlabel="runs", ylabel=story.title, yscale="log" if spans else "linear")
    ax.xaxis.get_major_locator().set_params(integer=True)


def _working_range(study: Study, at: Array, box: Array, k: int) -> Array:
    """Of input k, with the others at that point."""
    x = np.repeat(at, 201, axis=0)
    x[1:, k] = np.linspace(box[0, k], box[1, k], 200)
    return np.asarray(np.quantile(x[study.works(x) | (np.arange(201) == 0), k], [0, 1]))


def page(
    title: str,
    model: Model,
    inputs: Inputs,
    source: str,
    test: Sequence[Array] | None,
    seed: int,
    story: Story | None = None,
) -> str:
    study, moments = Study.of(model, judge=False), propagate(model, inputs, seed=seed)
    inputs = moments._inputs
    independent = inputs.within(None).independent
    with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):  # given just now
        share = sobol if independent else functools.partial(shapley, tolerance=0.01)
        shares = share(model, inputs, seed=seed)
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
        *_failures(study, story.errors if story else {}),
        "<h2>Distribution of the outputs</h2>",
        _paragraph(
            f"Inputs: {source}. Method: {moments.method}, with an error of {moments.error:.1e} "
            "of the std."
        ),
        _table("output", outputs, columns),
        _paragraph("The parts of the variance:"),
        _table("output", outputs, parts),
    ]
    if story:
        picture = _picture(functools.partial(_convergence, story), "the campaign's convergence")
        body[2 + len(notes) : 2 + len(notes)] = "<h2>Convergence</h2>", picture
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
            ends = (
                box[:, j] if j in model.categories else _working_range(moments._study, at, box, j)
            )
            draw = functools.partial(
                plot.prediction, model, j, at=at, limits=ends.tolist(), output=k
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
