"""Input uncertainty through a network trained on y = x³ − x/2: three rules and Monte Carlo."""

from dataclasses import dataclass

import numpy as np

from tagi_cy import Linear, Network, ReLU
from tagi_cy._utils.types import Array, Rule

RULES: tuple[Rule, ...] = ("linear", "lambda", "exact")
INPUT_STDS = (0.05, 0.10, 0.25, 0.50)
N_SAMPLES = 100_000
SAMPLED = "Monte Carlo"


@dataclass(frozen=True)
class Curves:
    """An output's moments along a line of input means."""

    mean: Array
    std: Array
    cross_cov: Array


def cubic(x: Array) -> Array:
    return x**3 - x / 2


def train(seed: int = 0) -> Network:
    """50 units, on a range that holds the widest input. As in the paper, the parameters'
    variances are then set to zero, so that only the input is uncertain."""
    x = np.random.default_rng(seed).normal(0, 0.7, 20_000).clip(-2.5, 2.5)
    net = Network([Linear(1, 50), ReLU(), Linear(50, 1)], seed=seed, calibrate=False)
    net.fit(x, cubic(x), noise_std=0.01, epochs=200)
    for layer in net.layers[::2]:
        layer.weight_var = layer.bias_var = 0
    return net


def compare(net: Network, means: Array, std: float) -> dict[str, Curves]:
    """Each rule's moments, and those of samples, for a network of one input and output."""
    curves = {}
    for rule in RULES:
        moments = net.propagate(means, std=std, rule=rule, tolerance=None)
        curves[str(rule)] = Curves(moments.mean[:, 0], moments.std[:, 0], moments.cross_cov.ravel())
    function = net.draw(0)
    offsets = np.random.default_rng(1).normal(0, std, N_SAMPLES)
    outputs = (function(mean + offsets).ravel() for mean in means)
    sampled = np.array([(y.mean(), y.std(), np.mean((y - y.mean()) * offsets)) for y in outputs])
    return curves | {SAMPLED: Curves(*sampled.T)}


def error_table(results: dict[float, dict[str, Curves]]) -> str:
    """Each rule's distance from Monte Carlo, in percent of the output's std."""
    names = "".join(f"{rule:>9}" for rule in RULES)
    lines = [
        f"Mean error against {N_SAMPLES:,} Monte Carlo samples, in % of the output's std",
        "",
        f"{'':9}{'output mean':>27}   {'output std':>27}",
        f"input std{names}   {names}",
    ]
    for std, curves in results.items():
        truth = curves[SAMPLED]
        means = [np.mean(abs(curves[rule].mean - truth.mean) / truth.std) for rule in RULES]
        stds = [np.mean(abs(curves[rule].std - truth.std) / truth.std) for rule in RULES]
        cells = ("".join(f"{100 * error:9.1f}" for error in errors) for errors in (means, stds))
        lines.append(f"{std:9.2f}" + "   ".join(cells))
    return "\n".join([*lines, "", "What is left under 'exact' is the error of the samples."])
