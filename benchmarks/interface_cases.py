"""Cases for `interfaces`: tables of runs, the decisions taken on them, and networks for fields."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from harness import dense, smooth_data
from scipy import stats
from scipy.optimize import LinearConstraint

import tagi_cy as tg

Call = Callable[[], object]
Cases = Iterator[tuple[str, Callable[[int], Call]]]


def uniform(n_inputs: int) -> tg.Inputs:
    return tg.Inputs([stats.uniform(-2, 4)] * n_inputs)


def curves(x: np.ndarray, n_outputs: int) -> np.ndarray:
    times = np.linspace(0, 3, n_outputs)
    return np.exp(-(1.2 + x[:, :1] / 2) * times) * np.cos((3 + x[:, 1:2]) * times) + x[:, 2:] / 9


@functools.cache
def field(n_outputs: int) -> tg.Surrogate:
    x = uniform(3).sample(50)
    return tg.Surrogate().fit(x, curves(x, n_outputs))


@functools.cache
def surrogate(n_inputs: int) -> tg.Surrogate:
    x = uniform(n_inputs).sample(120)
    weights = 1 / np.arange(1, n_inputs + 1) ** 2
    return tg.Surrogate().fit(x, np.column_stack([np.sin(x) @ weights, (x - 0.5) ** 2 @ weights]))


def real_runs() -> Cases:
    def fit(kind: str, factor: int) -> Call:
        x, y = smooth_data(60 * factor, 4, 1)
        y, settings, more = np.sin(x).sum(axis=1), {}, {}
        if kind == "categories":
            labels = np.arange(len(x)) % 5
            x, y = np.column_stack([x.astype(object), labels.astype(str)]), y * (1 + labels / 9)
        elif kind == "fidelities":
            more["fidelity"] = levels = 1 * (np.arange(len(x)) % 4 == 0)
            y = y + (1 - levels) * x[:, 0] / 3
        elif kind == "gradients":
            more["gradients"] = np.cos(x)
        elif kind == "bounds":
            y, settings["output_bounds"] = 1 / (1 + np.exp(3 * y)), (0, 1)
        elif kind == "failures":
            y, more["skip_failed"] = np.where(x[:, 0] + x[:, 1] > 2, np.nan, y), True
        return lambda: tg.Surrogate(**settings).fit(x, y, **more)

    for kind in "nothing else", "categories", "fidelities", "gradients", "bounds", "failures":
        yield f"fit with {kind}, 60 runs", functools.partial(fit, kind)
    x = uniform(3).sample(200, seed=1)
    calls = {
        "fit": lambda m: tg.Surrogate().fit(x[:50], curves(x[:50], m.n_outputs)),
        "predict": lambda m: m.predict(x),
        "sample": lambda m: m.predict(x[0]).sample(1000),
        "propagate": lambda m: tg.propagate(m, uniform(3)),
        "sobol": lambda m: tg.sobol(m, uniform(3)),
        "shapley": lambda m: tg.shapley(m, uniform(3)),
        "infer_inputs": lambda m: tg.infer_inputs(m, curves(x[:1], m.n_outputs), uniform(3), 0.1),
        "suggest": lambda m: tg.suggest(m, uniform(3), 5),
    }
    for name, call in calls.items():
        yield f"field {name}, 300 outputs", lambda k, f=call: functools.partial(f, field(300 * k))


def decisions() -> Cases:
    def robust(model: tg.Surrogate, inputs: tg.Inputs) -> object:
        scatter = tg.Inputs([stats.norm(0, 0.1)] * len(inputs))
        return tg.minimize(model, inputs, **limited, uncertain=scatter, reliability=0.99)

    limited = {"output": 0, "constraints": {1: (None, 2)}}
    calls = {
        "propagate": tg.propagate,
        "sobol of groups": lambda m, inputs: tg.sobol(m, inputs, groups=[[0, 1]]),
        "shapley": tg.shapley,
        "exceedance of a system": lambda m, inputs: tg.exceedance(m, inputs, {0: 1.2, 1: 7}),
        "infer_inputs": lambda m, inputs: tg.infer_inputs(m, [0.3, 2], inputs, 0.1),
        "minimize with a limit": functools.partial(tg.minimize, **limited),
        "minimize to a reliability": robust,
        "pareto": lambda m, inputs: tg.pareto(m, inputs, {0: "min", 1: "min"}),
        "suggest a minimum": lambda m, inputs: tg.suggest(m, inputs, 4, "minimum", **limited),
        "suggest a front": lambda m, inputs: tg.suggest(m, inputs, 4, {0: "min", 1: "min"}),
    }
    for name, call in calls.items():
        yield (
            f"Surrogate {name}, 3 inputs",
            lambda k, f=call: functools.partial(f, surrogate(3 * k), uniform(3 * k)),
        )


def distributions() -> Cases:
    def from_samples(factor: int) -> Call:
        table = np.cumsum(smooth_data(5000 * factor, 6, 1)[0], axis=1)
        return lambda: tg.Inputs.from_samples(table).sample(len(table))

    def blend(factor: int) -> Call:
        total = LinearConstraint(np.ones(4 * factor), 1, 1)
        return lambda: tg.Inputs([stats.uniform()] * 4 * factor, constraints=[total]).sample(500)

    yield "Inputs.from_samples, 5,000 rows", from_samples
    yield "a blend's design, 4 inputs", blend


def networks() -> Cases:
    def decoder(factor: int) -> tg.Network:
        layers = [tg.Linear(5, 32 * factor), tg.LayerNorm(32 * factor), tg.Mish()]
        layers += [tg.Reshape((4, 8 * factor)), tg.ConvTranspose1d(4, 4, 4, stride=2), tg.ELU()]
        return tg.Network([*layers, tg.Upsample(2), tg.Conv1d(4, 1, 3), tg.Flatten()])

    def fit(net: tg.Network) -> Call:
        return functools.partial(net.fit, *smooth_data(256, 5, net.n_outputs), epochs=1)

    point = np.full(5, 0.3)
    yield "decoder fit, 34 outputs", lambda k: fit(decoder(k))
    yield (
        "decoder propagate, 34 outputs",
        lambda k: functools.partial(decoder(k).layerwise().network.propagate, point, std=0.2),
    )
    calls = {
        "propagate each layer": lambda net: net.propagate(point, std=0.2, layers=True),
        "compare_rules": lambda net: tg.compare_rules(net, point, std=0.2),
    }
    for name, call in calls.items():
        yield (
            f"{name}, 24 units",
            lambda k, f=call: functools.partial(f, dense((5, 24 * k, 24 * k, 2))),
        )


def campaigns(folder: Path) -> Cases:
    names = (folder / f"campaign-{k}" for k in itertools.count())
    inputs = tg.Inputs(dict.fromkeys("ab", stats.uniform()))

    def run(goal: str, factor: int) -> Call:
        return lambda: tg.run(
            lambda x: np.sin(4 * x["a"]) + (x["b"] - 0.3) ** 2,
            inputs,
            8 * factor,
            goal,
            next(names),
        )

    for goal in "error", "minimum":
        yield f"run for the {goal}, 8 runs", functools.partial(run, goal)
