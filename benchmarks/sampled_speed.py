"""The sampled networks' training and prediction in float32, beside the same models in PyTorch."""

import functools
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from harness import (
    Session,
    at_each_thread_count,
    median_time,
    median_times,
    name_of,
    print_header,
    print_row,
    smooth_data,
)

import tagi_cy as tg
from tagi_cy._core.compile import dense_layers

METHODS = ["VariationalNetwork", "BayesByBackprop", "MCDropout", "Ensemble", "Hypermodel"]
COPIES = {"BayesByBackprop": 2, "MCDropout": 1, "Ensemble": 30, "Hypermodel": 21}
Widths = tuple[int, ...]


def testbed_widths(method: str, n_inputs: int) -> Widths:
    return (n_inputs, *[100 if method == "VariationalNetwork" else 50] * 2, 1)


def build(method: str, widths: Widths, **options: object) -> object:
    layers = dense_layers(widths, tg.ReLU())
    if method == "VariationalNetwork":
        std = {name: options.pop(name) for name in ("initial_std",) if name in options}
        layers = [
            tg.VariationalLinear(*pair, mean_activation=tg.ReLU(), **std)
            for pair in pairwise(widths)
        ]
        layers[-1] = tg.VariationalLinear(*widths[-2:], **std)
        options = {"calibrate": False} | options
    return getattr(tg, method)(layers, **{"dtype": "float32"} | options)


def with_twin(method: str, widths: Widths) -> tuple[object, Callable[[], object]]:
    from peers import torch_sampled

    net = build(method, widths, loss="squared")
    if method in COPIES:
        return net, lambda: torch_sampled.Dense(method, widths, COPIES[method])
    return net, lambda: torch_sampled.variational(net.layers)


def epoch_times(
    net: object, twin: Callable, x: np.ndarray, y: np.ndarray, batch: int, options: tuple
) -> list:
    """Seconds a step: ours through `fit`, and PyTorch's in each mode on ready batches."""
    import torch
    from peers.torch_sampled import trainer

    seconds, modes = options
    epochs = (
        10 if isinstance(net, tg.Ensemble) else 1
    )  # it runs its priors once, and the peer never
    ours = median_time(lambda: net.fit(x, y, None, epochs, batch, progress=False), seconds) / epochs
    rows = torch.tensor(x[:batch]), torch.tensor(y[:batch])
    steps = [trainer(twin(), net.loss == "cross_entropy", compiled) for compiled in modes]
    theirs = median_times([functools.partial(step, *rows) for step in steps], seconds)
    return [ours * batch / len(x), min(theirs)]


def time_training(method: str, widths: Widths, batch: int, options: tuple) -> list:
    steps = 4 if widths[1] > 500 else 15 if method == "Ensemble" else 50
    x, y = (a.astype(np.float32) for a in smooth_data(steps * batch, widths[0], widths[-1]))
    return epoch_times(*with_twin(method, widths), x, y, batch, options)


def time_prediction(method: str, widths: Widths, rows: int, options: tuple) -> list:
    import torch
    from peers.torch_sampled import predictor

    (net, twin), (seconds, modes) = with_twin(method, widths), options
    x = smooth_data(rows, widths[0], 1)[0].astype(np.float32)
    ours = median_time(lambda: net.predict(x), seconds)
    calls = [functools.partial(predictor(twin(), 100, mode), torch.tensor(x)) for mode in modes]
    return [ours, min(median_times(calls, seconds))]


def print_comparison(label: str, times: list, unit: float) -> None:
    (one, their_one), (two, their_two) = times
    times = (one, their_one, two, their_two)
    print_row(
        label, *(time / unit for time in times), f"{their_one / one:.1f}, {their_two / two:.1f}"
    )


COLUMNS = "1 thread", "PyTorch", "2 threads", "PyTorch", "x PyTorch"


def compare_moments(widths: Widths, seconds: float) -> list:
    """Beside the 5,000 samples whose std has a standard error of 1%, and against a million."""
    x, y = smooth_data(2000, widths[0], widths[-1])
    net = build("VariationalNetwork", widths).fit(x, y, 0.05, 5, 50, progress=False)
    calls = [functools.partial(net.predict, x[:50], count) for count in (None, 5000)]
    exact, sampled = (net.predict(x[:4], count).epistemic_var for count in (None, 10**6))
    return [*median_times(calls, seconds), float(np.mean(abs(np.sqrt(exact / sampled) - 1)))]


def main(session: Session) -> None:
    options = session.seconds / 2, (False,) if session.quick else (False, True)

    def compare(timer: Callable, method: str, widths: Widths, size: int, unit: float) -> None:
        key = f"{timer.__name__}-{method}-{name_of(widths)}"
        measure = functools.partial(at_each_thread_count, timer, method, widths, size, options)
        print_comparison(f"{method}, {name_of(widths)}, {size}", session.row(key, measure), unit)

    methods = METHODS[: 1 if session.quick else None]
    print_header("Sampled networks: microseconds a step", "method, network, batch", *COLUMNS)
    for method in methods:
        compare(time_training, method, testbed_widths(method, 10), 100, 1e-6)
        compare(time_training, method, (784, 50, 50, 10), 64, 1e-6)
    if not session.quick:
        compare(time_training, METHODS[0], testbed_widths(METHODS[0], 1000), 100, 1e-6)
        compare(time_training, METHODS[0], (1024, 1024, 1024, 10), 256, 1e-6)
    print_header("Sampled networks: milliseconds a prediction", "method, network, rows", *COLUMNS)
    for method in methods:
        compare(time_prediction, method, testbed_widths(method, 10), 1000, 1e-3)

    print_header(
        "Variational moments: ms for 50 rows",
        "network",
        "no samples",
        "5,000",
        "x",
        "error of std, %",
    )
    for widths in (10, 100, 1), (10, 100, 100, 1), (10, 50, 50, 50, 50, 1):
        measure = functools.partial(compare_moments, widths, session.seconds)
        exact, sampled, error = session.row(f"moments-{name_of(widths)}", measure)
        print_row(
            name_of(widths), 1e3 * exact, 1e3 * sampled, sampled / exact, f"{100 * error:.2f}"
        )
