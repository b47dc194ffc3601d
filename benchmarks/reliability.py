"""Whether the interval of a failure probability holds a reference from the simulator itself."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
import solvers
from harness import Session, print_header, print_row
from scipy import stats
from simulators import Problem

import tagi_cy as tg

FORMULAS = "FourBranch", "RSCircularPipeCrack", "RSSpeedReducerShaft", "RSDampedOscillator"
SCRAMBLINGS = 8
SOLVERS = {solver.name: solver for solver in solvers.TUNED + solvers.HELD_OUT}


class Marginal:
    """A UQTestFuns marginal behind scipy.stats' names."""

    def __init__(self, marginal: object) -> None:
        self.ppf, self.cdf = marginal.icdf, marginal.cdf


def case(name: str) -> tuple[Callable[[np.ndarray], np.ndarray], tg.Inputs, float]:
    """The simulator, its inputs, and the threshold above which it fails: for a solver, about its
    97% quantile."""
    if name in FORMULAS:
        function = Problem(name, 0).function()
        marginals = [Marginal(marginal) for marginal in function.prob_input.marginals]
        return lambda x: -function(x), tg.Inputs(marginals), 0
    solver = SOLVERS[name]
    marginals = map(stats.uniform, solver.low, solver.high - solver.low, strict=True)
    threshold = np.quantile(solver.test_runs()[1], 0.97)
    return lambda x: solver.solve(*x.T), tg.Inputs(list(marginals)), threshold


def reference(name: str) -> list[float]:
    """By plain Sobol' points, doubled until the 95% error is under 1%. Also that error."""
    (function, inputs, threshold), blocks = case(name), []
    engines = [stats.qmc.Sobol(len(inputs), rng=seed) for seed in range(SCRAMBLINGS)]
    while True:
        for _ in range(max(len(blocks), 4)):
            points = (inputs.from_unit(engine.random(1024).clip(1e-12)) for engine in engines)
            blocks.append([np.mean(function(x) > threshold) for x in points])
        shares = np.mean(blocks, axis=0)
        error = 2.36 * shares.std(ddof=1) / SCRAMBLINGS**0.5 / (shares.mean() + 1e-300)
        if 0 < error < 0.01:
            return [shares.mean(), error]


def ours(name: str) -> list[float]:
    """A Latin hypercube of ten runs an input, and then four suggested batches of ten."""
    function, inputs, threshold = case(name)
    model = tg.Surrogate().fit(x := inputs.sample(10 * len(inputs)), function(x))
    for _ in range(4):
        model.update(x := tg.suggest(model, inputs, 10, threshold=threshold), function(x))
    result = tg.exceedance(model, inputs, threshold)
    return [10 * len(inputs) + 40, result.probability, *result.interval]


def main(session: Session) -> None:
    if session.quick:
        return
    warnings.simplefilter("ignore", tg.ReliabilityWarning)
    print_header(
        "Failure probabilities", "problem, runs", "reference", "ours", "95% interval", "holds"
    )
    held = []
    for name in [*SOLVERS, *FORMULAS]:
        truth, _ = session.row(f"failure-{name}", functools.partial(reference, name), True)
        runs, found, low, high = session.row(f"failure-{name}", functools.partial(ours, name))
        held.append(low <= truth <= high)
        figures = f"{truth:.3g}", f"{found:.3g}", f"{low:.3g} to {high:.3g}"
        print_row(f"{name}, {runs}", *figures, "yes" if held[-1] else "no")
    print(f"The interval holds the reference in {sum(held)} of {len(held)} problems.")
