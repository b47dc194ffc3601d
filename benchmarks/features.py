"""Each kind of runs and each study beside its peer, at one size and at ten times that.

The simulator is a layered wall, which serves no other benchmark and guided no choice. A peer whose
effort can grow gets the least that reaches our error, and only that last run is timed.
"""

import functools
import itertools
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from harness import Session, figure, print_header, print_row, timed
from peers import decisions, smt_models, surrogates
from scipy import stats
from scipy.optimize import LinearConstraint
from scipy.special import ndtr, ndtri

import tagi_cy as tg
from tagi_cy.studies._tempering import effective_size

Array = np.ndarray
PATIENCE = 60  # seconds, for one run of a peer
MATERIALS = np.array([[1, 1], [1.6, 1.3], [0.7, 0.3], [2.2, 3], [1.2, 0.6]])


class Case(NamedTuple):
    ours: Callable[[], Any]
    error: Callable[[Any], float]  # of our result; NaN if there is no measure
    command: str  # in a folder with `files`
    files: dict[str, Any]
    peer: Callable[[int], float] | None  # its error at an effort
    efforts: int = 1


def wall(x: Array, material: Array | int = 0, frequency: float = 6, lumped: bool = False) -> Array:
    """A wall of layers with the porosities x, under a cycle of outdoor temperature: the amplitude
    of the heat that reaches the room, and the cost. Each layer passes on a complex temperature and
    flux, by the heat equation or as one lump."""
    depths = (shares := 0.85 ** np.arange(x.shape[1]) + 0.05) / shares.sum()
    (conduction, storage), temperature, flux = MATERIALS[material].T, 0.1, 1
    for depth, porosity in zip(depths, x.T, strict=True):
        resistance = depth * np.exp(3 * porosity - 1.5) / conduction
        admittance = 1j * frequency * depth * storage * (1.2 - porosity)
        g = np.sqrt(resistance * admittance)
        even, odd = (1 + g * g / 2, 1) if lumped else (np.cosh(g), np.sinh(g) / g)
        temperature, flux = (
            even * temperature + odd * resistance * flux,
            even * flux + odd * admittance * temperature,
        )
    return np.column_stack([1 / abs(temperature + 0.1 * flux), np.expm1(x) @ depths])


def cube(width: int) -> tg.Inputs:
    return tg.Inputs({f"x{k}": stats.uniform() for k in range(width)})


def design(n: int, width: int, seed: int = 0) -> Array:
    return stats.qmc.LatinHypercube(width, seed=seed).random(n)


def rmse(mean: Array, truth: Array) -> float:
    return float(np.sqrt(np.mean((mean - truth) ** 2) / truth.var(axis=0).mean()))


def fit(kind: str, factor: int) -> Case:
    """40 runs of four inputs; or 50, with 200 outputs."""
    x, test = design(50 if kind == "a field" else 40 * factor, 4), design(400, 4, 1)
    y, truth, more, flags = wall(x)[:, 0], wall(test)[:, 0], {}, ""
    table, points, rows = pd.DataFrame(x).add_prefix("x"), test, np.arange(len(x))
    if kind == "categories":
        x, test = (np.column_stack([a, np.arange(len(a)) % 5]) for a in (x, test))
        y, truth = (wall(a[:, :4], a[:, 4].astype(int))[:, 0] for a in (x, test))
        table["material"] = np.array(list("ABCDE"))[rows % 5]
        points = np.column_stack([points.astype(object), np.resize(list("ABCDE"), len(test))])
        peer = functools.partial(smt_models.mixed, x, y, {4: 5}, {}, "CONT_RELAX")
    elif kind == "fidelities":
        costly = rows >= 0.8 * len(x)
        cheap, flags = wall(x, lumped=True)[:, 0], "--fidelity level"
        peer = functools.partial(smt_models.multi_fidelity, (x, cheap), (x[costly], y[costly]))
        table, y = pd.concat([table, table[costly]]), np.append(cheap, y[costly])
        more["fidelity"] = 1 * (np.arange(len(y)) >= len(x))
    elif kind == "gradients":
        moves = [wall(x + h)[:, 0] - wall(x - h)[:, 0] for h in 1e-5 * np.eye(4)]
        more["gradients"] = slopes = np.transpose(moves) / 2e-5
        peer = functools.partial(smt_models.gradient_kriging, x, y, slopes, 2)
    elif kind == "failures":
        good, kept = (a[:, 0] + a[:, 1] < 1.5 for a in (x, test))
        y, points, test, truth = np.where(good, y, np.nan), test[kept], test[kept], truth[kept]
        more["skip_failed"], flags = True, "--skip-failed"
        peer = functools.partial(surrogates.sklearn_with_failures, x, y)
    else:
        cycles = np.geomspace(0.3, 100, 200 * factor)
        y, truth = (np.transpose([wall(a, 0, f)[:, 0] for f in cycles]) for a in (x, test))
        peer = functools.partial(smt_models.pod, x, y)
    columns = {f"y{k}": column for k, column in enumerate(y.reshape(len(y), -1).T)}
    columns |= {f"dy0/dx{k}": column for k, column in enumerate(more.get("gradients", x.T[:0].T).T)}
    columns |= {"level": more["fidelity"]} if "fidelity" in more else {}
    return Case(
        lambda: tg.Surrogate().fit(table, y, **more, progress=False),
        lambda model: rmse(model.predict_mean(points), truth),
        f"fit runs.csv --target y* -o model.tagi {flags}",
        {"runs.csv": table.reset_index(drop=True).join(pd.DataFrame(columns))},
        lambda _: rmse(peer()(test), truth),
    )


@functools.cache
def surrogate(width: int) -> tg.Surrogate:
    x = design(100, width)
    return tg.Surrogate().fit(pd.DataFrame(x).add_prefix("x"), wall(x), progress=False)


def missing_volume(front: Array, best: Array) -> float:
    """The share of the best front's hypervolume, up to its own ends, that another lacks."""
    from pymoo.indicators.hv import HV

    volume = HV(ref_point=best.max(axis=0))
    return 1 - volume(front) / volume(best)


def study(kind: str, factor: int) -> Case:
    """On a surrogate of 100 runs of three inputs."""
    width = 3 * factor
    model, inputs = surrogate(width), cube(width)
    mean, x = model.predict_mean, design(100, width)
    y = mean(inputs.sample(2**14, "sobol"))
    limit, files = float(np.median(y[:, 1])), {"model.tagi": model, "inputs.toml": width}
    limited = {"output": 0, "constraints": {1: (None, limit)}}
    flags = f"--target y0 --limit y1 none {limit}"

    def case(ours: Callable, error: Callable, command: str, *peer: Any) -> Case:
        name, _, rest = command.partition(" ")
        return Case(ours, error, f"{name} model.tagi {rest} --inputs inputs.toml", files, *peer)

    if kind == "sobol of groups":
        call = functools.partial(tg.sobol, model, inputs, groups=[[0, 1]])
        truth = np.append((best := call(tolerance=2e-4, seed=9)).first[0], best.total[0])
        groups = [0, *range(width - 1)]
        return case(
            call,
            lambda found: abs(np.append(found.first[0], found.total[0]) - truth).max(),
            "sobol --group x0 x1",
            lambda effort: abs(decisions.salib_groups(mean, groups, effort) - truth).max(),
            12,
        )
    if kind == "shapley":
        return case(lambda: tg.shapley(model, inputs), lambda found: found.error, "shapley", None)
    if kind == "exceedance of a system":
        ends, scales = np.quantile(y, 0.9995, axis=0), y.std(axis=0)
        return case(
            lambda: tg.exceedance(model, inputs, list(ends)),
            lambda found: found.error / found.probability,
            f"exceedance --above y0 {ends[0]} --above y1 {ends[1]}",
            functools.partial(
                decisions.openturns_subsets, lambda x: ((mean(x) - ends) / scales).max(1), width
            ),
            8,
        )
    if kind == "infer_inputs":
        measured, std = wall(design(1, width, 2))[0], 0.05 * y.std(axis=0).min()
        files["measured.csv"] = pd.DataFrame([measured]).add_prefix("y")
        call = functools.cache(lambda: tg.infer_inputs(model, measured, inputs, std))

        def emcee(effort: int) -> float:
            """It starts within our posterior, and takes the model's variance as constant."""
            start = np.random.default_rng(0).permutation(np.unique(call().samples, axis=0))[:512]
            var = std**2 + model.predict(start).epistemic_var.mean(axis=0)

            def log_density(u: Array) -> Array:
                misfit = np.sum((mean(ndtr(u)) - measured) ** 2 / var, axis=1)
                return -(misfit + np.sum(u**2, axis=1)) / 2

            return effective_size(decisions.emcee_chains(log_density, ndtri(start), effort)) ** -0.5

        command = f"infer measured.csv --noise-std {std}"
        return case(call, lambda found: found.effective_size**-0.5, command, emcee, 9)
    if kind == "minimize with a limit":
        peer = functools.partial(
            decisions.slsqp,
            lambda x: mean(x)[0] - [0, limit],
            lambda x: model.jacobian(x)[0],
            width,
        )
        least, scale = peer(3), y[:, 0].std()
        return case(
            lambda: tg.minimize(model, inputs, **limited, confidence=0.5),
            lambda found: max((mean(found.x)[0, 0] - least) / scale, 1e-6),
            f"minimize {flags} --confidence 0.5",
            lambda effort: max((peer(effort) - least) / scale, 1e-6),
            4,
        )
    if kind == "pareto":
        call = functools.partial(tg.pareto, model, inputs, {0: "min", 1: "min"}, n=100)
        best = mean(call(n=400, seed=9).x)
        return case(
            call,
            lambda found: missing_volume(mean(found.x), best),
            "pareto --min y0 y1 -n 100",
            lambda effort: missing_volume(decisions.nsga(mean, width, effort), best),
            7,
        )
    front = kind == "suggest for a front"
    goal = {"goal": {0: "min", 1: "min"}} if front else {"goal": "minimum", **limited}
    return case(
        lambda: tg.suggest(model, inputs, 4, **goal),
        lambda _: np.nan,
        "suggest -n 4 " + ("--min y0 y1" if front else f"--goal minimum {flags}"),
        lambda _: np.nan * decisions.botorch_batch(x, wall(x) - [0, limit], 4, front).size,
    )


def distribution(kind: str, factor: int) -> Case:
    if kind == "from_samples":
        table = np.hstack([x := design(5000 * factor, 4), wall(x)])
        ours = lambda: tg.Inputs.from_samples(table).sample(len(table))  # noqa: E731
        peer = functools.partial(decisions.openturns_copula, table)
    else:
        width = 4 * factor
        total = LinearConstraint(np.ones(width), 1, 1)
        ours = lambda: tg.Inputs([stats.uniform()] * width, constraints=[total]).sample(500)  # noqa: E731
        peer = functools.partial(decisions.botorch_blend, width, 500)
    return Case(ours, lambda _: np.nan, "", {}, lambda _: np.nan * peer().size)


def cases() -> Iterator[tuple[str, str, Callable[[int], Case]]]:
    """The name, with what grows, and the peer."""
    fits = {"categories": "SMT", "fidelities": "SMT's MFK", "gradients": "SMT's GEKPLS"}
    for kind, peer in (fits | {"failures": "scikit-learn", "a field": "SMT's PODI"}).items():
        size = "200 outputs" if kind == "a field" else "40 runs"
        yield f"fit with {kind}, {size}", peer, functools.partial(fit, kind)
    for kind, peer in {
        "sobol of groups": "SALib",
        "shapley": "none",
        "exceedance of a system": "OpenTURNS",
        "infer_inputs": "emcee",
        "minimize with a limit": "SciPy's SLSQP",
        "pareto": "pymoo's NSGA-II",
        "suggest for a minimum": "BoTorch",
        "suggest for a front": "BoTorch",
    }.items():
        yield f"{kind}, 3 inputs", peer, functools.partial(study, kind)
    yield "from_samples, 5,000 rows", "OpenTURNS", functools.partial(distribution, "from_samples")
    yield "a blend's design, 4 inputs", "BoTorch", functools.partial(distribution, "blend")


def command_seconds(case: Case) -> float:
    """In a new process, so with its imports."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in case.files.items():
            if name.endswith("toml"):
                entry = 'inputs.x{} = {{ distribution = "uniform", low = 0, high = 1 }}\n'
                Path(folder, name).write_text("".join(map(entry.format, range(content))))
            elif name.endswith("csv"):
                content.to_csv(Path(folder, name), index=False)
            else:
                content.save(Path(folder, name))
        script = "import sys; from tagi_cy.cli import main; sys.exit(main())"
        words = [sys.executable, "-c", script, *case.command.split()]
        return timed(lambda: subprocess.run(words, cwd=folder, check=True, capture_output=True))[1]


def give_up(*_: object) -> None:
    raise TimeoutError


def peer_run(case: Case, wanted: float) -> tuple[float, float]:
    """Its error and its seconds. A first run that outlasts the patience has no error."""
    found = np.nan, PATIENCE
    signal.signal(signal.SIGALRM, give_up)
    for effort in range(case.efforts):
        signal.alarm(PATIENCE)
        try:
            found = timed(functools.partial(case.peer, effort))
        except TimeoutError:
            break
        finally:
            signal.alarm(0)
        if found[0] <= wanted or 4 * found[1] > PATIENCE:
            break
    return found


def measure(make: Callable[[int], Case], factor: int) -> list[float]:
    """Our seconds and error, the command's seconds, and the peer's error and seconds."""
    if factor == 1:  # imports are no part of a call's time
        (first := make(1)).ours()
        first.peer and first.peer(0)
    result, seconds = timed((case := make(factor)).ours)
    error, command = case.error(result), command_seconds(case) if case.command else np.nan
    return [seconds, error, command, *(peer_run(case, error) if case.peer else [np.nan] * 2)]


def main(session: Session) -> None:
    warnings.simplefilter("ignore")
    columns = "size", "s", "command, s", "peer", "peer, s", "x the peer", "error", "the peer's"
    print_header("Features beside their peers", "call, what grows", *columns)
    for (name, peer, make), factor in itertools.product(
        list(cases())[:: 5 if session.quick else 1], [1] if session.quick else [1, 10]
    ):
        row = session.row(f"feature-{name}-{factor}", functools.partial(measure, make, factor))
        ours, error, command, peer_error, seconds = row
        cells = [ours, command, seconds, seconds / ours, error, peer_error]
        cells = ["" if np.isnan(cell) else figure(cell) for cell in cells]
        print_row(name, f"{factor}x", *cells[:2], peer, *cells[2:])
