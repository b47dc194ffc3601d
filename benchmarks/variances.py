"""Whether a network's intervals hold after a default fit, and what their calibration costs."""

import functools
import itertools

import numpy as np
from harness import Session, dense, median_times, name_of, print_header, print_row, smooth_data

import tagi_cy as tg

# Each function's number of inputs, which are uniform on ±1. The first four guided the method.
FUNCTIONS = [
    (3, lambda x: np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2]),
    (1, lambda x: np.sin(4 * x[:, 0])),
    (6, lambda x: 2 * np.sin(np.pi * np.prod(x[:, :2] + 1, 1) / 4) + x[:, 2] ** 2 + x[:, 3] - 2),
    (20, lambda x: np.tanh(x.sum(axis=1) / 2) + 0.3 * x[:, 0] ** 2),
    (2, lambda x: 2 * np.exp(-6 * np.sum((x - 0.2) ** 2, axis=1))),
    (4, lambda x: abs(x[:, 0] - x[:, 1]) + (x[:, 2] > 0.3) - 1),
    (8, lambda x: np.linalg.norm(x[:, :4] * x[:, 4:], axis=1) * 3 - 2),
    (5, lambda x: np.cos(2 * x @ [1, 0.8, 0.6, 0.4, 0.2]) * np.exp(x[:, 0] / 2)),
]
NETWORKS = [((50,), tg.ReLU), ((32, 32), tg.GELU)]
ROWS, EPOCHS = (30, 100, 1000, 3000, 100_000), (5, 50, 1000)
TIMED = [((3, 50, 1), 100), ((3, 50, 1), 1000), ((3, 50, 1), 10_000)]
TIMED += [((32, 128, 128, 8), 1000), ((32, 128, 128, 8), 10_000)]


def build(kind: str, widths: tuple[int, ...], activation: type) -> object:
    if kind == "Network":
        return dense(widths, activation, calibrate=True)
    hidden = (
        tg.VariationalLinear(*pair, mean_activation=activation())
        for pair in itertools.pairwise(widths[:-1])
    )
    return tg.VariationalNetwork([*hidden, tg.VariationalLinear(*widths[-2:])])


def scores(
    kind: str, n: int, epochs: int, function: int, network: int, std: float, known: bool
) -> list:
    """The coverage of new observations, the mean std over their error, and the coverage of the
    function by the epistemic variance."""
    (n_inputs, f), (hidden, activation) = FUNCTIONS[function], NETWORKS[network]
    rng = np.random.default_rng([n, epochs, function, network, int(100 * std), known])
    x, new = rng.uniform(-1, 1, (n, n_inputs)), rng.uniform(-1, 1, (4000, n_inputs))
    net = build(kind, (n_inputs, *hidden, 1), activation)
    net.fit(x, rng.normal(f(x), std), std if known else None, epochs, progress=False)
    p = net.predict(new)
    errors = rng.normal(f(new), std) - p.mean
    return [
        np.mean(abs(errors) < 1.96 * p.std),
        p.std.mean() / np.sqrt(np.mean(errors**2)),
        np.mean(abs(f(new) - p.mean) < 1.96 * np.sqrt(p.epistemic_var)) if known else np.nan,
    ]


def cell(kind: str, n: int, epochs: int, functions: range) -> list:
    cases = itertools.product(functions, range(len(NETWORKS)), (0.01, 0.1), (True, False))
    return [scores(kind, n, epochs, *case) for case in cases]


def cost(widths: tuple[int, ...], n: int, seconds: float) -> list[float]:
    """A calibrated fit's time and test error, over a plain one's."""
    x, y = smooth_data(n + 4000, widths[0], widths[-1])

    def fit(calibrate: bool) -> tg.Network:
        return dense(widths, calibrate=calibrate).fit(x[:n], y[:n], 0.05, progress=False)

    ours, plain = median_times([functools.partial(fit, c) for c in (True, False)], seconds)
    errors = [np.std(fit(c).predict(x[n:]).mean - y[n:]) for c in (True, False)]
    return [1e3 * plain, ours / plain, errors[0] / errors[1]]


def print_coverage(session: Session, kind: str, title: str, functions: range) -> None:
    print_header(
        f"A {kind}'s intervals, {title}",
        *("rows", "fits", "95% covers", "at least 90%", "worst", "std over error", "under 2"),
        *("function covered", "at least 85%"),
    )
    for n in ROWS[: 2 if session.quick else None]:
        parts = [
            session.row(
                f"variances-{kind}-{n}-{epochs}-{functions[0]}",
                functools.partial(cell, kind, n, epochs, functions),
            )
            for epochs in EPOCHS
            if n * epochs <= (5e3 if session.quick else 1e6)
        ]
        covered, width, function = np.vstack(parts).T
        function = function[~np.isnan(function)]
        shares = covered.mean(), np.mean(covered >= 0.9), covered.min()
        print_row(
            *(f"{n:,}", str(len(covered)), *(f"{share:.0%}" for share in shares)),
            *(np.median(width), f"{np.mean(width < 2):.0%}"),
            *(f"{function.mean():.0%}", f"{np.mean(function >= 0.85):.0%}"),
        )


def main(session: Session) -> None:
    for kind in "Network", "VariationalNetwork":
        print_coverage(session, kind, "tuned on", range(4))
        print_coverage(session, kind, "held out", range(4, 8))
    print_header("The cost of calibration", "network", "rows", "plain fit, ms", "time", "RMSE")
    for widths, n in TIMED[: 2 if session.quick else None]:
        measure = functools.partial(cost, widths, n, session.seconds)
        print_row(name_of(widths), f"{n:,}", *session.row(f"cost-{name_of(widths)}-{n}", measure))
