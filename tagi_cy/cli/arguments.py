"""The command line's grammar, and how a mistake is reported."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tagi_cy._version import __version__
from tagi_cy.cli import commands, demos


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tagi-cy: {message}. See `{self.prog} --help`.\n")


def _table_options(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("reading the table")
    group.add_argument("--sheet", help="of a workbook that has several")
    group.add_argument(
        "--decimal", choices=["point", "comma"], help="where the numbers leave it open"
    )
    group.add_argument(
        "--encoding",
        default="utf-8-sig",
        help="of a text file, such as cp1252 or utf-16 (default: UTF-8)",
    )


def build_parser() -> Parser:
    parser = Parser(
        prog="tagi-cy", description="Surrogates and uncertainty studies from a table of runs."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="command")

    def add(
        run: Callable[..., None], model: bool = True, inputs: bool = False
    ) -> argparse.ArgumentParser:
        command = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        if model:
            command.add_argument("model", type=Path, help="a saved model, or an .onnx file")
        if inputs:
            command.add_argument(
                "--inputs",
                type=Path,
                metavar="TOML",
                help="the inputs' distributions (default: uniform over the training data)",
            )
            command.add_argument("--seed", type=int, default=0)
        return command

    names: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    command = add(commands.fit, model=False)
    command.add_argument("table", type=Path, help="CSV, aligned text or xlsx, with a header")
    command.add_argument(
        "--target", required=True, help="the output columns; * stands for any text", **names
    )
    command.add_argument("-o", "--output", type=Path, required=True, help="the model's file")
    command.add_argument("--columns", help="the inputs (default: the other columns)", **names)
    command.add_argument("--ignore", default=[], help="columns that are not inputs", **names)
    command.add_argument(
        "--categorical", default=[], help="inputs whose numbers are labels", **names
    )
    command.add_argument(
        "--integer", default=[], help="inputs that take whole values only", **names
    )
    command.add_argument(
        "--fidelity", metavar="NAME", help="the column that is higher for better runs"
    )
    command.add_argument(
        "--gradient",
        nargs=3,
        action="append",
        default=[],
        metavar=("TARGET", "INPUT", "COLUMN"),
        help="a column of derivatives that is not named like dTARGET/dINPUT; may be repeated",
    )
    command.add_argument("--noise-std", type=float, help="if it is known (default: learned)")
    command.add_argument(
        "--bounds",
        nargs=3,
        action="append",
        default=[],
        metavar=("TARGET", "LOW", "HIGH"),
        help="what a target can never leave, with none for an open end; may be repeated",
    )
    command.add_argument("--skip-failed", action="store_true", help="leave out incomplete runs")
    command.add_argument("--seed", type=int, default=0)
    _table_options(command)

    command = add(commands.predict)
    command.add_argument("table", type=Path, help="with a column for each of the model's inputs")
    command.add_argument(
        "--level", type=float, default=0.95, help="of the interval (default: 0.95)"
    )
    command.add_argument("--fidelity", type=int, help="to predict (default: the highest)")
    _table_options(command)

    add(commands.propagate, inputs=True).add_argument(
        "--compare",
        action="store_true",
        help="set a network's rules against sampling, layer by layer",
    )
    add(commands.sobol, inputs=True)

    command = add(commands.suggest, inputs=True)
    command.add_argument("-n", type=int, default=10, help="the number of runs (default: 10)")
    command.add_argument("--goal", choices=["error", "threshold", "minimum"])
    command.add_argument("--threshold", type=float, help="settle which inputs pass it")
    command.add_argument("--target", metavar="NAME", help="the output, if there are several")
    command.add_argument(
        "--cost",
        nargs=2,
        type=float,
        action="append",
        default=[],
        metavar=("FIDELITY", "COST"),
        help="once for each fidelity, to have the runs' fidelities chosen too",
    )

    command = add(commands.export)
    command.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    command.add_argument("--name", default="tagi_model", help="of the files and functions")

    command = add(commands.report, inputs=True)
    command.add_argument("-o", "--output", type=Path, default=Path("report.html"))
    command.add_argument(
        "--test", type=Path, metavar="TABLE", help="runs that the model has not seen"
    )
    _table_options(command)

    command = add(demos.demo, model=False)
    command.set_defaults(parser=parser)
    command.add_argument("name", nargs="?", choices=list(demos.DEMOS), default="borehole")
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("tagi-demo"),
        help="a folder (default: %(default)s)",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings(action="default"):
            warnings.showwarning = lambda message, *_, **__: commands.say(f"warning: {message}")
            options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, OSError, ValueError, TypeError, ArithmeticError, MemoryError) as error:
        commands.say(" ".join(str(error).splitlines()))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
