"""The studies: their time, Sobol' indices beside SALib, and exceedance beside OpenTURNS."""

import functools
import warnings

import numpy as np
from harness import Session, dense, print_header, print_row, smooth_data, timed, trained
from scipy import stats
from simulators import Problem

import tagi_cy as tg

RELIABILITY = [
    Problem("FourBranch", 200),
    Problem("GaytonHat", 100),
    Problem("RSCircularBar", 60),
    Problem("RSCircularPipeCrack", 60),
    Problem("RSSpeedReducerShaft", 150),
    Problem("RSDampedOscillator", 500),
]
ISHIGAMI = np.array([0.31391, 0.44241, 0, 0.55759, 0.44241, 0.24368])


class Marginal:
    """A UQTestFuns marginal behind scipy.stats' names."""

    def __init__(self, marginal: object) -> None:
        self.ppf, self.cdf = marginal.icdf, marginal.cdf

    def isf(self, q: np.ndarray) -> np.ndarray:
        return self.ppf(1 - q)


def inputs_of(problem: Problem) -> tg.Inputs:
    return tg.Inputs([Marginal(m) for m in problem.function().prob_input.marginals])


def both(indices: object) -> np.ndarray:
    return np.concatenate([np.ravel(indices.first), np.ravel(indices.total)])


def time_salib(model: object, problem: dict, truth: np.ndarray, error: float) -> float:
    """At the first power of two that is within the error, without bootstrap or second order.
    It gives up at 65,536 base samples, so the time can be an underestimate."""
    from SALib.analyze.sobol import analyze
    from SALib.sample.sobol import sample

    def run(n: int) -> np.ndarray:
        y = model.predict_mean(sample(problem, n, calc_second_order=False, seed=0)).ravel()
        result = analyze(problem, y, calc_second_order=False, num_resamples=2, seed=0)
        return np.concatenate([result["S1"], result["ST"]])

    for power in range(8, 17):
        indices, elapsed = timed(functools.partial(run, 2**power))
        if np.abs(indices - truth).max() <= error:
            break
    return elapsed


def compare_sobol(gaussian: bool) -> list[float]:
    """Our time and error, and SALib's time to 0.001 (closed form) or to our error (sampled)."""
    if gaussian:
        model, inputs = trained((20, 50, 1)).layerwise().network, tg.Inputs([stats.norm()] * 20)
        problem = {"num_vars": 20, "bounds": [[0, 1]] * 20, "dists": ["norm"] * 20}
    else:
        model = tg.Surrogate().fit(*Problem("Ishigami", 300).data(0)[:2])
        inputs = tg.Inputs([stats.uniform(-np.pi, 2 * np.pi)] * 3)
        problem = {"num_vars": 3, "bounds": [[-np.pi, np.pi]] * 3}
    problem["names"] = [f"x{k}" for k in range(len(inputs))]
    truth = both(tg.sobol(model, inputs, tolerance=2e-4, seed=1))
    time_salib(model, problem, truth, 1)  # its imports are not its time
    result, elapsed = timed(lambda: tg.sobol(model, inputs))
    error = np.abs(both(result) - truth).max()
    assert gaussian or np.abs(both(result) - ISHIGAMI).max() < 0.01
    return [elapsed, error, time_salib(model, problem, truth, 1e-3 if gaussian else error)]


def true_probability(problem: Problem) -> float:
    """OpenTURNS' subset sampling on the function itself."""
    import openturns as ot

    function, inputs = problem.function(), inputs_of(problem)
    model = ot.PythonFunction(
        len(inputs), 1, func_sample=lambda u: function(inputs.from_normal(np.array(u)))[:, None]
    )
    output = ot.CompositeRandomVector(model, ot.RandomVector(ot.Normal(len(inputs))))
    algorithm = ot.SubsetSampling(ot.ThresholdEvent(output, ot.Less(), 0))
    algorithm.setMaximumOuterSampling(20)
    algorithm.setBlockSize(10_000)
    algorithm.run()
    return algorithm.getResult().getProbabilityEstimate()


def our_probability(problem: Problem, first_runs: int, seed: int = 0) -> list[float]:
    """A Latin hypercube, and then suggested runs in batches of ten."""
    function, inputs = problem.function(), inputs_of(problem)
    x = inputs.sample(first_runs, seed=seed)
    model = tg.Surrogate().fit(x, function(x))
    for step in range((problem.runs - first_runs) // 10):
        x = tg.suggest(model, inputs, 10, threshold=0, seed=step)
        model.update(x, function(x))
    result = tg.exceedance(model, inputs, 0, below=True)
    return [result.probability, *result.interval]


def time_studies(large: bool) -> dict[str, float]:
    x, y = smooth_data(5000 if large else 200, 20 if large else 3, 4 if large else 1)
    model = dense((20, 128, 128, 4)).fit(x, y, epochs=10) if large else tg.Surrogate().fit(x, y)
    inputs = tg.Inputs([stats.uniform(-2, 4)] * x.shape[1])
    calls = {
        "propagate": lambda: tg.propagate(model, inputs),
        "gradient, 100 points": lambda: tg.gradient(model, x[:100]),
        "sobol": lambda: tg.sobol(model, inputs),
        "exceedance": lambda: tg.exceedance(model, inputs, 1, output=0),
        "infer_inputs": lambda: tg.infer_inputs(model, y[0], inputs, 0.1),
        "minimize": lambda: tg.minimize(model, inputs, output=0),
        "suggest, 10 runs": lambda: tg.suggest(model, inputs, 10),
    }
    return {name: timed(call)[1] for name, call in calls.items()}


def main(session: Session) -> None:
    warnings.simplefilter("ignore", tg.ReliabilityWarning)
    print_header("Studies: seconds", "study", "Surrogate, 3 inputs", "Network 20-128-128-4")
    small, large = (
        session.row(f"studies-{large}", functools.partial(time_studies, large))
        for large in (False, not session.quick)
    )
    for name, seconds in small.items():
        print_row(name, seconds, "" if session.quick else large[name])
    if session.quick:
        return

    print_header(
        "Sobol' indices beside SALib", "model", "ours, s", "our error", "SALib, s", "x SALib"
    )
    for name, gaussian in ("20-50-1, closed form", True), ("Ishigami surrogate, sampled", False):
        ours, error, salib = session.row(
            f"sobol-{gaussian}", functools.partial(compare_sobol, gaussian)
        )
        print_row(name, ours, f"{error:.1g}", salib, salib / ours)

    print_header("Failure probabilities", "problem, runs", "OpenTURNS", "ours", "95% interval")
    cases = [(problem, problem.runs - 50, 0) for problem in RELIABILITY]
    for problem, first, seed in cases + [(Problem("FourBranch", 150), 30, k) for k in range(3)]:
        truth = session.row(
            f"failure-{problem.name}", functools.partial(true_probability, problem), True
        )
        measure = functools.partial(our_probability, problem, first, seed)
        ours, low, high = session.row(f"failure-{problem}-{first}-{seed}", measure)
        name = f"{problem.name}, {first} + {problem.runs - first}"
        print_row(name, f"{truth:.3g}", f"{ours:.3g}", f"{low:.3g} to {high:.3g}")
