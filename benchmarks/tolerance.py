"""Whether `propagate` meets its tolerance in deep networks, and what that costs."""

import functools

import numpy as np
from harness import (
    Session,
    dense,
    median_times,
    name_of,
    parameters,
    print_header,
    print_row,
    smooth_data,
)
from scipy.stats import qmc

import tagi_cy as tg

ACTIVATIONS = {tg.ReLU: lambda z: np.maximum(z, 0), tg.Tanh: np.tanh}
TUNED = [
    ((3, 64, 64, 1), tg.ReLU),
    ((8, 50, 50, 1), tg.ReLU),
    ((10, 32, 32, 32, 32, 32, 1), tg.ReLU),
    ((20, 128, 128, 128, 1), tg.ReLU),
    ((64, 128, 128, 1), tg.ReLU),
    ((200, 64, 64, 64, 1), tg.ReLU),
]
HELD_OUT = [
    ((1, 40, 40, 40, 1), tg.ReLU),
    ((5, 100, 100, 3), tg.ReLU),
    ((6, 48, 48, 48, 2), tg.Tanh),
    ((14, 80, 80, 80, 80, 80, 1), tg.ReLU),
    ((40, 256, 256, 2), tg.ReLU),
    ((200, 150, 150, 1), tg.ReLU),
]
KINDS = "trained, fixed", "trained, uncertain", "random, fixed", "random, uncertain"
STDS, TIMED_STD, POINTS = (0.1, 0.5, 1.0), 0.5, 16


def network(widths: tuple[int, ...], activation: type, kind: str) -> tg.Network:
    net = dense(widths, activation, n_threads=1)
    if kind.startswith("trained"):
        net.fit(*smooth_data(4096, widths[0], widths[-1]), 0.05, progress=False)
    return net.layerwise().network if kind.endswith("fixed") else net


def sampled(net: tg.Network, mean: np.ndarray, moves: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The outputs' means and stds in NumPy. Given its inputs, a layer's outputs are Gaussian."""
    function, units = ACTIVATIONS[type(net.layers[1])], (mean + moves).astype(np.float32)
    for k, layer in enumerate(parameters(net)):
        w, v, b, c = (a.astype(np.float32) for a in layer)
        z, var = units @ w.T + b, units**2 @ v.T + c if v.any() else 0 * c[None]
        units = function(z + np.sqrt(var) * noise[k, :, : len(b)] if v.any() else z)
    return np.array([z.mean(0, float), np.sqrt(z.var(0, float) + var.mean(0, float))])


def errors(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each point, of the worst mean or std. Both arrays are (points, 2, Y)."""
    return np.max(abs(found - truth) / truth[:, 1:], axis=(1, 2))


def normals(width: int, n: int, seed: int) -> np.ndarray:
    return qmc.MultivariateNormalQMC(np.zeros(width), seed=seed).random(n)


def plain(net: tg.Network, means: np.ndarray, moves: list[np.ndarray]) -> np.ndarray:
    values = (net.predict_mean(mean + each) for mean, each in zip(means, moves, strict=True))
    columns = (y.reshape(len(y), -1) for y in values)
    return np.array([[y.mean(axis=0), y.std(axis=0)] for y in columns])


def plain_seconds(net: tg.Network, means: np.ndarray, truth: np.ndarray, error: float) -> float:
    """Of Sobol' points through `predict_mean`, as many as give that RMS error. Making the points
    and finding their number is not counted."""
    n, reached = 16, np.inf
    while reached > error and n < 2**16:
        n, before = 2 * n, reached
        moves = [TIMED_STD * normals(net.n_inputs, n, seed + 1) for seed in range(len(means))]
        reached = np.sqrt(np.mean(errors(plain(net, means, moves), truth) ** 2))
    share = 0.5 ** np.clip(np.log(error / reached) / np.log(before / reached), 0, 1)
    return share * median_times([functools.partial(plain, net, means, moves)], 0.2)[0]


def measure(widths: tuple[int, ...], activation: type, kind: str, n: int) -> list[float]:
    net, rng = network(widths, activation, kind), np.random.default_rng(1)
    means, points = rng.uniform(-1.5, 1.5, (POINTS, widths[0])), normals(widths[0], n, 0)
    noise = rng.standard_normal((len(widths) - 1, n, max(widths[1:])), np.float32)
    found, layerwise, seconds = [], [], np.nan
    for std in STDS:
        truth = np.array([sampled(net, mean, std * points, noise) for mean in means])
        for results, tolerance in (found, 0.01), (layerwise, None):
            moments = net.propagate(means, std=std, tolerance=tolerance)
            results.append(errors(np.stack([moments.mean, moments.std], axis=1), truth))
        if std == TIMED_STD and kind.endswith("fixed"):
            seconds = plain_seconds(net, means, truth, np.sqrt(np.mean(found[-1] ** 2)))
    calls = [
        functools.partial(net.propagate, means, std=TIMED_STD, tolerance=t) for t in (0.01, None)
    ]
    ours, pure = median_times(calls, 0.3)
    within = np.mean(np.array(found) <= 0.01)
    return [np.mean(layerwise), within, np.max(found), ours / POINTS, ours / pure, seconds / ours]


def main(session: Session) -> None:
    n = 2**14 if session.quick else 2**17
    for title, networks in ("held out", HELD_OUT), ("tuned on", TUNED):
        print_header(
            f"Propagation to 1%, {title}",
            *("network", "parameters", "layer by layer, %", "within 1%", "worst, %"),
            *("µs a point", "over the pure pass", "x plain Sobol'"),
        )
        for kind in KINDS:
            for widths, activation in networks[: 1 if session.quick else None]:
                name = name_of(widths) + " tanh" * (activation is tg.Tanh)
                pure, within, worst, seconds, cost, gain = session.row(
                    f"tolerance-{name}-{kind}",
                    functools.partial(measure, widths, activation, kind, n),
                )
                cells = 100 * pure, f"{within:.0%}", 100 * worst, 1e6 * seconds, cost
                print_row(name, kind, *cells, "" if np.isnan(gain) else gain)
