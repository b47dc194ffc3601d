"""Error of the propagated std where layer-wise moments are not exact, against sampling."""

import functools

import numpy as np
from harness import Session, dense, name_of, parameters, print_header, print_row, smooth_data
from scipy.stats import qmc

import tagi_cy as tg

NETWORKS = [(1, 50, 1), (20, 128, 1), (3, 64, 64, 1), (20, 128, 128, 128, 1)]
RULES = "linear", "lambda", "exact"
INPUT_STD = 0.5


def sampled_std(net: tg.Network, mean: np.ndarray, uncertain: bool, n: int) -> float:
    """Sobol' inputs. Given its inputs, a layer of Gaussian parameters has Gaussian outputs."""
    rng = np.random.default_rng(0)
    units = mean + INPUT_STD * qmc.MultivariateNormalQMC(0 * mean, seed=rng).random(n)
    for w, v, b, c in parameters(net):
        z, var = units @ w.T + b, uncertain * (units**2 @ v.T + c)
        units = np.maximum(z + np.sqrt(var) * rng.normal(size=z.shape) if uncertain else z, 0)
    return float(np.sqrt(z.var() + var.mean()))


def measure(widths: tuple[int, ...], uncertain: bool, n: int) -> list[float]:
    """Uncertain networks see little data, so that their parameters' variances matter."""
    rows, epochs = (200, 2) if uncertain else (4096, 20)
    net = dense(widths).fit(*smooth_data(rows, widths[0], 1), 0.1, epochs, progress=False)
    means = np.random.default_rng(1).uniform(-1.5, 1.5, (8, widths[0]))
    truth = np.array([sampled_std(net, mean, uncertain, n) for mean in means])
    propagate = functools.partial(
        net.propagate, std=INPUT_STD, parameter_uncertainty=uncertain, tolerance=None
    )
    return [np.mean(abs(propagate(means, rule=rule).std[:, 0] / truth - 1)) for rule in RULES]


def main(session: Session) -> None:
    n = 2**13 if session.quick else 2**18
    print_header(
        f"Error of the output's std, %, against {n:,} samples", "network", "parameters", *RULES
    )
    for uncertain in False, True:
        for widths in NETWORKS:
            errors = session.row(
                f"approximation-{name_of(widths)}-{uncertain}",
                functools.partial(measure, widths, uncertain, n),
            )
            cells = (f"{100 * error:.2f}" for error in errors)
            print_row(name_of(widths), "uncertain" if uncertain else "fixed", *cells)
