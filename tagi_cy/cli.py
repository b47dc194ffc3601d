"""The `tagi-cy` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tagi_cy import __version__
from tagi_cy.demo import experiment, figures


def demo(options: argparse.Namespace) -> None:
    options.output.mkdir(parents=True, exist_ok=True)
    net, means = experiment.train(), np.linspace(-1, 1, 81)
    error = np.sqrt(np.mean((net.predict(means).mean - experiment.cubic(means)) ** 2))
    print(f"Trained 1-50-1 on y = x^3 - x/2: RMSE {error:.4f} for x from -1 to 1.\n")
    results = {std: experiment.compare(net, means, std) for std in experiment.INPUT_STDS}
    print(experiment.error_table(results), end="\n\n")
    for name, figure in figures.all_figures(means, results):
        path = options.output / f"{name}.png"
        figure.savefig(path, dpi=110)
        print(f"Wrote {path}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tagi-cy", description="Bayesian neural networks with analytical uncertainty."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    command = commands.add_parser(
        "demo", help="propagate input uncertainty by three rules, beside Monte Carlo"
    )
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("tagi-demo"),
        help="folder for the pictures (default: %(default)s)",
    )
    command.set_defaults(run=demo)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ImportError, OSError, ValueError) as error:
        print(f"tagi-cy: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
