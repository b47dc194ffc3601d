"""Every public function and command, on seeded data, at one size and at ten times that size.

A case takes the factor on its size and returns the call to time. Its name says what grows. Memory
is the peak that a call allocates, results included.
"""

import contextlib
import functools
import io
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path

import interface_cases
import numpy as np
from harness import Session, dense, median_times, print_header, print_row, smooth_data, timed
from interface_cases import Call, Cases
from sampled_speed import METHODS, build
from scipy import stats
from threadpoolctl import ThreadpoolController

import tagi_cy as tg
from tagi_cy import cli
from tagi_cy.demo import borehole

WIDTHS = 11, 67, 39, 2
LONG = 2  # seconds of a call that is timed only once


def data(rows: int, widths: tuple = WIDTHS) -> tuple[np.ndarray, np.ndarray]:
    return smooth_data(rows, widths[0], widths[-1])


@functools.cache
def model(kind: str, widths: tuple = WIDTHS) -> object:
    x, y = data(300, widths)
    if kind in ("full", "last_layer", "diagonal"):
        return tg.Surrogate(kind, iterations=12).fit(x, y)
    if kind == "Classifier":
        return tg.Classifier(dense(widths)).fit(x, y.argmax(axis=1), 2)
    return (dense(widths) if kind == "Network" else build(kind, widths)).fit(x, y, epochs=3)


def on_rows(kind: str, method: str, rows: int, labelled: bool = False) -> Callable[[int], Call]:
    def case(factor: int) -> Call:
        x, y = data(rows * factor)
        y = y.argmax(axis=1) if kind == "Classifier" else y
        function = model(kind).draw(0) if method == "draw" else getattr(model(kind), method)
        more = {"propagate": {"std": 0.3}, "fit": {"epochs": 1}}.get(method, {})
        return functools.partial(function, *(x, y)[: 1 + labelled], **more)

    return case


def models() -> Cases:
    methods = {"predict": 5000, "predict_mean": 5000, "draw": 5000}
    methods |= {"jacobian": 500, "jacobian_var": 200}
    for kind in "Network", "full", "last_layer", "diagonal", *METHODS:
        own = {"propagate": 20} if hasattr(model(kind), "propagate") else {}
        own |= {"sample": 500} if kind in METHODS else {}
        for method, rows in (methods | own).items():
            rows //= 5 if kind in METHODS else 1
            yield f"{kind} {method}, {rows:,} rows", on_rows(kind, method, rows)
        for method in ("fit", "partial_fit") if kind in ("Network", *METHODS) else ("validate",):
            yield f"{kind} {method}, 2,000 rows", on_rows(kind, method, 2000, True)
    for method in "fit", "validate", "predict", "predict_proba", "entropy":
        labelled = method in ("fit", "validate")
        yield f"Classifier {method}, 5,000 rows", on_rows("Classifier", method, 5000, labelled)


def surrogate_fits() -> Cases:
    def fit(kind: str, sizes: tuple[int, int, int], axis: int, factor: int) -> Call:
        x, y = smooth_data(*(size * factor ** (k == axis) for k, size in enumerate(sizes)))
        settings = {"iterations": 3} if kind == "full" else {"iterations": 2, "hidden": (64, 64)}
        return lambda: tg.Surrogate(kind, **settings).fit(x, y)

    def update(kind: str, factor: int) -> Call:
        fitted, rows = model(kind)._state(), data(10 * factor)
        return lambda: tg.Surrogate._rebuilt(fitted).update(*rows)

    for kind, sizes, axis in [
        ("full", (700, 5, 1), 0),
        ("diagonal", (10_000, 7, 2), 0),
        ("last_layer", (30_000, 7, 2), 0),
        ("last_layer", (4000, 100, 1), 1),
        ("last_layer", (2600, 7, 500), 2),
    ]:
        name = f"{kind} fit, {sizes[axis]:,} {('rows', 'inputs', 'outputs')[axis]}"
        yield name, functools.partial(fit, kind, sizes, axis)
    for kind in "full", "last_layer", "diagonal":
        yield f"{kind} update, 10 rows", functools.partial(update, kind)


def studies() -> Cases:
    calls = {
        "propagate": lambda m, inputs: tg.propagate(m, inputs, tolerance=1e-2),
        "gradient": lambda m, inputs: tg.gradient(m, inputs),
        "sobol": lambda m, inputs: tg.sobol(m, inputs, tolerance=2e-2),
        "exceedance": lambda m, inputs: tg.exceedance(m, inputs, 0.5, output=0),
        "infer_inputs": lambda m, inputs: tg.infer_inputs(m, [0.1, 0.2], inputs, 0.1),
        "minimize": lambda m, inputs: tg.minimize(m, inputs, output=0),
        "suggest": lambda m, inputs: tg.suggest(m, inputs, 7),
        "Inputs.sample": lambda m, inputs: inputs.sample(20_000),
    }

    def case(call: Callable, factor: int) -> Call:
        inputs = tg.Inputs([stats.uniform(-2, 4), stats.norm(0, 0.7)] * 2 * factor)
        return functools.partial(call, model("Network", (4 * factor, *WIDTHS[1:])), inputs)

    for name, call in calls.items():
        yield f"{name}, 4 inputs", functools.partial(case, call)
    yield (
        "testbed.Problem, 500 test points",
        lambda k: lambda: tg.testbed.Problem(9, 30, 0.1, n_test=500 * k),
    )


def other_libraries(folder: Path) -> Cases:
    import torch
    from sklearn.neural_network import MLPRegressor

    from tagi_cy.sklearn import TAGIClassifier, TAGIRegressor

    def wide(factor: int) -> tuple[int, ...]:
        return 61, 301 * factor, 53, 3

    def module(factor: int) -> object:
        a, b, c, d = wide(factor)
        nn = torch.nn
        return nn.Sequential(
            nn.Linear(a, b), nn.ReLU(), nn.Linear(b, c), nn.Tanh(), nn.Linear(c, d)
        )

    def load(factor: int) -> Call:
        dense(wide(factor)).save(folder / "load.tagi")
        return lambda: tg.load(folder / "load.tagi")

    def from_onnx(factor: int) -> Call:
        torch.onnx.export(module(factor), (torch.zeros(2, 61),), folder / "m.onnx", dynamo=False)
        return lambda: tg.from_onnx(folder / "m.onnx")

    def from_sklearn(factor: int) -> Call:
        mlp = MLPRegressor(hidden_layer_sizes=wide(factor)[1:-1], max_iter=1)
        return functools.partial(tg.from_sklearn, mlp.fit(*data(20, wide(factor))))

    def estimator(classifies: bool, factor: int) -> Call:
        x, y = data(3000 * factor)
        if classifies:
            return lambda: TAGIClassifier(epochs=2).fit(x, y.argmax(axis=1)).predict(x)
        regressor = TAGIRegressor("last_layer", hidden=(64, 64), iterations=2)
        return lambda: regressor.fit(x, y).predict(x)

    cases = {
        "Network()": lambda k: lambda: dense(wide(k)),
        "save": lambda k: functools.partial(dense(wide(k)).save, folder / "save.tagi"),
        "load": load,
        "export_c": lambda k: functools.partial(tg.export_c, dense(wide(k)), folder),
        "from_torch": lambda k: functools.partial(tg.from_torch, module(k)),
        "from_onnx": from_onnx,
        "from_sklearn": from_sklearn,
    }
    yield from ((f"{name}, 301 units", case) for name, case in cases.items())
    yield "TAGIRegressor, 3,000 rows", functools.partial(estimator, False)
    yield "TAGIClassifier, 3,000 rows", functools.partial(estimator, True)


def plots() -> Cases:
    from matplotlib.figure import Figure

    inputs = tg.Inputs([stats.uniform(-2, 4)] * WIDTHS[0])
    arguments = {
        "prediction": lambda net: (net, 0),
        "parity": lambda net: (net, *data(2000)),
        "calibration": lambda net: (net, *data(2000)),
        "distribution": lambda net: (tg.propagate(net, inputs, tolerance=0.1),),
        "sobol": lambda net: (tg.sobol(net, inputs, tolerance=0.1),),
        "history": lambda net: (net,),
    }

    def case(name: str, factor: int) -> Call:
        given = arguments[name](model("Network", (WIDTHS[0], 59 * factor, 2)))
        more = {} if name == "history" else {"output": 0}
        return lambda: getattr(tg.plot, name)(*given, **more, ax=Figure().subplots())

    yield from ((f"plot.{name}, 59 units", functools.partial(case, name)) for name in arguments)


def commands(folder: Path) -> Cases:
    def table(rows: int, inputs: int) -> Path:
        path, names = folder / f"{rows}-{inputs}.csv", [*(f"x{k}" for k in range(inputs)), "y0"]
        values = np.hstack(smooth_data(rows, inputs, 1))
        np.savetxt(path, values, "%.9g", ",", header=",".join(names), comments="")
        return path

    def saved(units: int) -> Path:
        model("Network", (3, units, 1)).save(path := folder / f"{units}.tagi")
        return path

    def command(*words: object) -> Call:
        def run() -> None:
            with contextlib.redirect_stdout(io.StringIO()):
                assert cli.main(list(map(str, words))) == 0

        return run

    target = "--target", "y0", "-o", folder / "fit.tagi"
    yield "tagi-cy fit, 21,000 rows", lambda k: command("fit", table(21_000 * k, 3), *target)
    yield (
        "tagi-cy predict, 20,000 rows",
        lambda k: command("predict", saved(59), table(20_000 * k, 3)),
    )
    options = {"export": ["-o", folder], "report": ["-o", folder / "report.html"]}
    for name in "propagate", "sobol", "suggest", "export", "report":
        yield (
            f"tagi-cy {name}, 59 units",
            lambda k, name=name: command(name, saved(59 * k), *options.get(name, [])),
        )

    def study(name: str, words: str, factor: int) -> Call:
        interface_cases.surrogate(3 * factor).save(path := folder / f"surrogate-{factor}.tagi")
        return command(name, path, *words.split())

    def design(factor: int) -> Call:
        (path := folder / "inputs.toml").write_text(borehole.INPUTS)
        return command("design", path, "-n", 10_000 * factor)

    def fit_field(factor: int) -> Call:
        x, path = interface_cases.uniform(3).sample(50), folder / f"field-{factor}.csv"
        names = ",".join(["a", "b", "c", *(f"T{k}" for k in range(300 * factor))])
        values = np.hstack([x, interface_cases.curves(x, 300 * factor)])
        np.savetxt(path, values, "%.9g", ",", header=names, comments="")
        return command("fit", path, "--target", "T*", "-o", folder / "fit.tagi")

    (measured := folder / "measured.csv").write_text("y0,y1\n0.3,2\n")
    for name, words in {
        "gradient": "",
        "shapley": "",
        "exceedance": "--above y0 1.2 --above y1 7",
        "infer": f"{measured} --noise-std 0.1",
        "minimize": "--target y0 --limit y1 none 2",
        "pareto": "--min y0 y1",
    }.items():
        yield f"tagi-cy {name}, 3 inputs", functools.partial(study, name, words)
    yield "tagi-cy design, 10,000 runs", design
    yield "tagi-cy fit, 300 outputs", fit_field


def peak_bytes(call: Call) -> int:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(case: Callable[[int], Call], seconds: float) -> list[list[float]]:
    """At each size: the time on one thread and on two, and the memory."""
    pools, results = ThreadpoolController(), []

    def on(threads: int, call: Call) -> None:
        with pools.limit(limits=threads, user_api="openmp"):
            call()

    with contextlib.redirect_stderr(io.StringIO()):
        for factor in 1, 10:
            call = case(factor)
            calls = [functools.partial(on, threads, call) for threads in (1, 2)]
            first = timed(calls[1])[1]
            times = median_times(calls, seconds) if first < LONG else [timed(calls[0])[1], first]
            results.append([*times, peak_bytes(call)])
    return results


def main(session: Session) -> None:
    warnings.simplefilter("ignore")
    columns = "ms", "MB", "2 over 1", "at ten times: ms", "x time", "x memory", "2 over 1"
    print_header("Every public call, on two threads", "call, what grows", *columns)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        groups = models(), surrogate_fits(), studies(), plots(), other_libraries(folder)
        groups += (
            interface_cases.real_runs(),
            interface_cases.decisions(),
            interface_cases.distributions(),
            interface_cases.networks(),
        )
        groups += (interface_cases.campaigns(folder),)
        cases = [case for group in (*groups, commands(folder)) for case in group]
        for label, case in cases[:: 24 if session.quick else 1]:
            (one, two, memory), (large_one, large, more) = session.row(
                f"interface-{label}", functools.partial(measure, case, session.seconds / 10)
            )
            figures = 1e3 * two, memory / 1e6, two / one, 1e3 * large, large / two, more / memory
            print_row(label, *figures, large / large_one)
