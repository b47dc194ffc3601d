"""Time of `predict`, from one row to many, beside the same sums in NumPy."""

import functools

import numpy as np
from harness import Session, median_times, name_of, parameters, print_header, print_row, trained
from scipy.special import ndtr

CASES = [((8, 50, 1), 1), ((8, 50, 1), 100_000), ((37, 301, 301, 5), 1), ((37, 301, 301, 5), 5000)]


def numpy_predict(layers: list, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (w, v, _, b, c), *others = layers
    m, s = x @ w + b, (x * x) @ v + c
    for w, v, w2, b, c in others:
        std = np.sqrt(s)
        a = m / std
        mass = ndtr(a)
        mean = m * mass + std * np.exp(-0.5 * a * a) * 0.3989422804014327
        second = m * mean + s * mass
        m, s = mean @ w + b, second @ v + (second - mean * mean) @ w2 + c
    return m, s


def measure(widths: tuple[int, ...], rows: int, seconds: float) -> list[float]:
    net = trained(widths)
    layers = [(w.T.copy(), v.T.copy(), w.T**2, b, c) for w, v, b, c in parameters(net)]
    x = np.random.default_rng(2).uniform(-2, 2, (rows, widths[0]))
    np.testing.assert_allclose(numpy_predict(layers, x)[1], net.predict(x).epistemic_var, 1e-6)
    repeats = range(100 if rows == 1 else 1)
    calls = (
        lambda: [net.predict(x) for _ in repeats],
        lambda: [numpy_predict(layers, x) for _ in repeats],
    )
    return [time / len(repeats) for time in median_times(calls, seconds)]


def main(session: Session) -> None:
    print_header("Prediction: microseconds a call", "network", "rows", "ours", "NumPy", "x NumPy")
    for widths, rows in CASES:
        ours, numpy = session.row(
            f"latency-{name_of(widths)}-{rows}",
            functools.partial(measure, widths, rows, session.seconds),
        )
        print_row(name_of(widths), f"{rows:,}", 1e6 * ours, 1e6 * numpy, numpy / ours)
