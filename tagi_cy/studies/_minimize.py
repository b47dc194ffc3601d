"""The best design for one objective."""

from dataclasses import dataclass
from typing import Any, override

import numpy as np

from tagi_cy._core.model import Model
from tagi_cy._utils import validation as check
from tagi_cy._utils.design import Design
from tagi_cy.studies._checks import Study, position
from tagi_cy.studies._function import Function
from tagi_cy.studies._inputs import Inputs
from tagi_cy.studies._responses import Limits, Responses
from tagi_cy.studies._result import Result, Table
from tagi_cy.studies._robust import FINE, Robust, whole_inputs
from tagi_cy.studies._search import Search, nominal, where_it_works
from tagi_cy.studies._space import Space

CANDIDATES, RESTARTS = 2048, 12
CONFIDENCE = 0.975  # the upper end of a 95% interval


@dataclass(frozen=True, repr=False)
class Minimum(Result):
    """The result of `minimize`.

    Attributes
    ----------
    x : ndarray
        The best values of the inputs `names`, with labels for categorical ones.
    value, std : float
        The objective there, and its epistemic std.
    outputs : dict
        Each constrained output's value there, by name, and without scatter.
    feasible : bool
        If not, x is the point that breaks the constraints least.
    reliability : float or None
        Under scatter, the probability that the model's mean meets all the constraints.
    converged : bool
    """

    x: Any
    value: float
    std: float
    outputs: dict[str, float]
    feasible: bool
    reliability: float | None
    converged: bool
    names: tuple[str, ...]
    failing: float
    notes: list[str]
    _facts = "value", "std", "outputs", "feasible", "reliability", "converged"

    @override
    def table(self) -> Table:
        return Table("input", self.names, {"at": self.x})

    @override
    def _summary(self) -> str:
        lines = [f"The objective there is {self.value:.6g}, with the std {self.std:.2g}."]
        lines += [f"{name} is {value:.6g}." for name, value in list(self.outputs.items())[:20]]
        if self.reliability is not None:
            lines.append(f"The constraints fail with the probability {1 - self.reliability:.3g}.")
        return "\n".join(lines)


def _level(value: float | None, name: str) -> float | None:
    if value is not None and not 1e-9 <= check.real_number(value, name) <= 1 - 1e-9:
        raise ValueError(f"{name} must lie between 0 and 1, by at least 1e-9, not {value}.")
    return value


def minimize(
    model: Model | Function,
    inputs: Inputs,
    *,
    output: int | str | None = None,
    maximize: bool = False,
    constraints: Limits = None,
    confidence: float = CONFIDENCE,
    uncertain: Inputs | None = None,
    quantile: float | None = None,
    reliability: float | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Minimum:
    """The least, or greatest, predicted output.

    Parameters
    ----------
    model : Model or function
    inputs : Inputs
        The design keeps to their `box()`, their levels and their linear constraints.
    output : int or str, optional
    maximize : bool
    constraints : dict, optional
        By output name or position, its limits (low, high); None leaves an end open.
    confidence : float
        With which each limit must hold, given the model's epistemic uncertainty. At 0.5 its mean
        must.
    uncertain : Inputs, optional
        For a robust design: the inputs that are not chosen, and scatter that is added to those
        that are. The objective is then the output's mean under these.
    quantile : float, optional
        Makes the objective that quantile instead.
    reliability : float, optional
        With `uncertain` and `constraints`, the probability with which all must hold.
    seed : int
    progress : bool
        Whether a long study shows a bar.

    Returns
    -------
    Minimum

    Examples
    --------
    >>> inputs = tg.Inputs([stats.uniform()] * 2)
    >>> tg.minimize(lambda x: (x[:, 0] - 0.3) ** 2 - x[:, 1], inputs).x.round(2)
    array([0.3, 1. ])
    """
    quantile, reliability = _level(quantile, "quantile"), _level(reliability, "reliability")
    if uncertain is None and (quantile or reliability):
        raise ValueError("quantile and reliability need the scatter: pass uncertain.")
    whole = inputs if uncertain is None else whole_inputs(inputs, uncertain)
    with Study.running("Optimisation", model, whole, progress, ranges=False) as (study, whole):
        goals = {position(output, study.output_names, "output"): -1.0 if maximize else 1.0}
        robust = None if uncertain is None else Robust(study, whole, inputs, uncertain, seed)
        space, shown = (robust.space, robust.designed) if robust else (Space(whole), slice(None))
        candidates = space.spread(CANDIDATES, seed)
        moves = robust.points(FINE).moves if robust else np.zeros((1, len(whole)))
        probes = candidates + np.resize(moves, candidates.shape)
        responses = Responses(study, goals, constraints, confidence, probes)
        if robust is None:
            search = Search(where_it_works(nominal(responses, space), study, space), space)
            found, reached = search.best(candidates, RESTARTS, study.report), None
            value = responses.reported(found.x[None])[0][0, 0]
        elif (reliability is None) != (len(responses.outputs) == 1):
            raise ValueError("With uncertain, pass constraints and a reliability together.")
        else:
            level = quantile and (1 - quantile if maximize else quantile)
            found, column, reached = robust.solve(responses, level, reliability, candidates)
            value = responses.origins[0] + responses.scales[0] * column
        if not found.feasible:
            study.note(
                "No design was found that meets the constraints, with a margin for the model's "
                "uncertainty. This one breaks them least."
            )
        elif not found.converged:
            study.note("The search had not converged.")
        study.check_range(found.x + moves, "the best inputs")
        there = responses.reported(found.x[None])[0][0, 1:].tolist()
        names = tuple(np.array(study.input_names)[shown].tolist())
        x = whole.labelled(found.x[None])[0, shown]
        return Minimum(
            Design.of(x, whole.names and names),
            float(value),
            float(responses.reported(found.x + moves[:256])[1][:, 0].mean()),
            dict(zip(responses.names[1:], there, strict=True)),
            *(
                bool(found.feasible),
                reached,
                bool(found.converged),
                names,
                study.failing,
                study.notes,
            ),
        )
