"""The studies: their time, and Sobol' indices beside SALib."""

import functools
import warnings

import numpy as np
from harness import Session, dense, print_header, print_row, smooth_data, timed, trained
from scipy import stats
from simulators import Problem

import tagi_cy as tg

SOBOL = ["20-50-1, closed form", "Ishigami surrogate", "Piston surrogate", "5-64-64-1", "20-50-1"]
SEEDS = range(3)


def both(indices: object) -> np.ndarray:
    return np.concatenate([np.ravel(indices.first), np.ravel(indices.total)])


def worst_error(estimates: list[np.ndarray], truth: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.abs(np.array(estimates) - truth).max(axis=1) ** 2)))


def time_salib(model: object, problem: dict, truth: np.ndarray, error: float) -> float:
    """At the first power of two that is within the error, without bootstrap or second order.
    It gives up at 65,536 base samples, so the time can be an underestimate."""
    from SALib.analyze.sobol import analyze
    from SALib.sample.sobol import sample

    def run(n: int, seed: int) -> np.ndarray:
        y = model.predict_mean(sample(problem, n, calc_second_order=False, seed=seed)).ravel()
        result = analyze(problem, y, calc_second_order=False, num_resamples=2, seed=seed)
        return np.concatenate([result["S1"], result["ST"]])

    for power in range(8, 17):
        runs = [timed(functools.partial(run, 2**power, seed)) for seed in SEEDS]
        if worst_error([indices for indices, _ in runs], truth) <= error:
            break
    return np.median([elapsed for _, elapsed in runs])


def sobol_case(name: str) -> tuple[object, tg.Inputs, dict]:
    """A model, and its inputs in our terms and in SALib's."""
    if name == "20-50-1, closed form":
        model, inputs = trained((20, 50, 1)).layerwise().network, tg.Inputs([stats.norm()] * 20)
        return model, inputs, {"bounds": [[0, 1]] * 20, "dists": ["norm"] * 20}
    if name.endswith("surrogate"):
        x, y = Problem(name.split()[0], 300).data(0)[:2]
        model, box = tg.Surrogate().fit(x, y), np.column_stack([x.min(axis=0), x.max(axis=0)])
    else:
        model = trained(tuple(map(int, name.split("-"))))
        box = np.tile([-2.0, 2.0], (model.n_inputs, 1))
    inputs = tg.Inputs([stats.uniform(low, high - low) for low, high in box])
    return model, inputs, {"bounds": box.tolist()}


def compare_sobol(name: str) -> list[float]:
    """Our time and error, and SALib's time to 0.001 (closed form) or to our error (sampled).
    Errors are root mean squares over the seeds, of the worst index."""
    model, inputs, problem = sobol_case(name)
    problem |= {"num_vars": len(inputs), "names": [f"x{k}" for k in range(len(inputs))]}
    truth = both(tg.sobol(model, inputs, tolerance=5e-5, seed=9))
    time_salib(model, problem, truth, 1)  # its imports are not its time
    results, times = zip(
        *(timed(functools.partial(tg.sobol, model, inputs, seed=seed)) for seed in SEEDS),
        strict=True,
    )
    error = worst_error([both(result) for result in results], truth)
    wanted = 1e-3 if results[0].method == "closed form" else error
    return [np.median(times), error, time_salib(model, problem, truth, wanted)]


def time_studies(large: bool) -> dict[str, float]:
    x, y = smooth_data(5000 if large else 200, 20 if large else 3, 4 if large else 2)
    model = dense((20, 128, 128, 4)).fit(x, y, epochs=10) if large else tg.Surrogate().fit(x, y)
    inputs = tg.Inputs([stats.uniform(-2, 4)] * x.shape[1])
    scatter, limit = tg.Inputs([stats.norm(0, 0.05)] * x.shape[1]), {1: (0, None)}
    design = functools.partial(tg.minimize, model, inputs, output=0, constraints=limit)
    calls = {
        "propagate": lambda: tg.propagate(model, inputs),
        "gradient, 100 points": lambda: tg.gradient(model, x[:100]),
        "sobol": lambda: tg.sobol(model, inputs),
        "shapley": lambda: tg.shapley(model, inputs),
        "exceedance": lambda: tg.exceedance(model, inputs, 0.9, output=0),
        "infer_inputs": lambda: tg.infer_inputs(model, y[0], inputs, 0.1),
        "minimize": lambda: tg.minimize(model, inputs, output=0),
        "minimize, with a limit": design,
        "minimize, to a reliability": lambda: design(uncertain=scatter, reliability=0.999),
        "pareto": lambda: tg.pareto(model, inputs, {0: "min", 1: "max"}),
        "suggest, 10 runs": lambda: tg.suggest(model, inputs, 10),
        "suggest, for a minimum": lambda: tg.suggest(model, inputs, 10, "minimum", output=0),
    }
    return {name: timed(call)[1] for name, call in calls.items()}


def main(session: Session) -> None:
    warnings.simplefilter("ignore", tg.ReliabilityWarning)
    print_header(
        "Studies: seconds", "study", "Surrogate, 3 inputs and 2 outputs", "Network 20-128-128-4"
    )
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
    for name in SOBOL:
        ours, error, salib = session.row(f"sobol-{name}", functools.partial(compare_sobol, name))
        print_row(name, ours, f"{error:.1g}", salib, salib / ours)
