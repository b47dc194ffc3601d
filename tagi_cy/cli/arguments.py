"""The command line's grammar, and how a mistake is reported."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tagi_cy._version import __version__
from tagi_cy.cli import campaigns, commands, demos, studies
from tagi_cy.cli.output import say
from tagi_cy.studies._minimize import CONFIDENCE
from tagi_cy.studies._suggest import GOALS

NAMES: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "NAME"}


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
        default="utf-8",
        help="of a text file with no byte-order mark, such as cp1252 (default: UTF-8)",
    )


def _repeated(
    command: argparse.ArgumentParser, option: str, parts: str, text: str, **more: Any
) -> None:
    words = tuple(parts.split())
    text += "; may be repeated"
    command.add_argument(
        option, nargs=len(words), action="append", default=[], metavar=words, help=text, **more
    )


def _design_options(command: argparse.ArgumentParser, front: bool, final: bool) -> None:
    _repeated(command, "--limit", "TARGET LOW HIGH", "on an output, with none for an open end")
    for sense in ("min", "max") if front else ():
        command.add_argument(
            f"--{sense}", default=[], help=f"a front's outputs to {sense}imise", **NAMES
        )
    if final:
        command.add_argument(
            "--confidence",
            type=float,
            default=CONFIDENCE,
            help="with which each limit holds, given the model's error (default: %(default)s)",
        )


def _add_studies(add_command: Callable[..., argparse.ArgumentParser]) -> None:
    def add(run: Callable[..., None], *forms: str) -> argparse.ArgumentParser:
        command, forms = add_command(run, inputs=True), (*forms, "csv", "json")
        command.add_argument(
            "--format", choices=forms, default=forms[0], help="default: %(default)s"
        )
        return command

    add(studies.propagate, "text").add_argument(
        "--compare",
        action="store_true",
        help="set a network's rules against sampling, layer by layer",
    )
    command = add(studies.gradient, "text")
    command.add_argument("--at", type=Path, metavar="TABLE", help="the points")
    _table_options(command)

    for run in studies.sobol, studies.shapley:
        add(run, "text").add_argument(
            "--group",
            nargs="+",
            action="append",
            metavar="NAME",
            default=[],
            help="inputs that count as one; may be repeated",
        )

    command = add(studies.exceedance, "text")
    for side in "above", "below":
        _repeated(command, f"--{side}", "TARGET THRESHOLD", f"an output that fails {side} it")
    command.add_argument(
        "--system", choices=["any", "all"], default="any", help="of them must fail (default: any)"
    )

    command = add(studies.infer, "text")
    command.add_argument("table", type=Path, help="measured outputs, and the inputs that were set")
    command.add_argument("--noise-std", help="a number, or unknown (default: the model's noise)")
    _repeated(command, "--noise-of", "TARGET STD", "the same for one output")
    command.add_argument("--ignore", default=[], help="columns that play no part", **NAMES)
    command.add_argument("--samples", action="store_true", help="print those instead")
    _table_options(command)

    target: dict[str, Any] = {"metavar": "NAME", "help": "the output, if there are several"}
    command = add(studies.minimize, "text")
    command.add_argument("--target", **target)
    command.add_argument("--maximize", action="store_true")
    _design_options(command, front=False, final=True)
    command.add_argument(
        "--uncertain", type=Path, metavar="TOML", help="the other inputs, and the design's scatter"
    )
    command.add_argument("--quantile", type=float, help="the objective (default: the mean)")
    command.add_argument("--reliability", type=float, help="with which all the limits hold")

    command = add(studies.pareto, "text")
    command.add_argument("-n", type=int, default=40, help="the number of designs (default: 40)")
    _design_options(command, front=True, final=True)

    command = add(studies.suggest)
    command.add_argument("-n", type=int, default=10, help="the number of runs (default: 10)")
    command.add_argument("--goal", choices=GOALS)
    command.add_argument("--threshold", type=float, help="settle which inputs pass it")
    command.add_argument("--target", **target)
    _design_options(command, front=True, final=False)
    command.add_argument("--pending", type=Path, metavar="TABLE", help="runs that are under way")
    _repeated(command, "--cost", "FIDELITY COST", "to have the fidelities chosen too", type=float)
    _table_options(command)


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

    command = add(campaigns.design, model=False)
    command.add_argument("inputs", type=Path, help="a TOML file of the inputs' distributions")
    command.add_argument("-n", type=int, required=True, help="the number of runs")
    command.add_argument("--method", choices=["lhs", "sobol", "random"], default="lhs")
    command.add_argument("--format", choices=["csv", "json"], default="csv")
    command.add_argument("--seed", type=int, default=0)

    command = add(campaigns.run, model=False)
    command.add_argument(
        "study", type=Path, help="a TOML file of the inputs, the simulator and the goal"
    )
    command.add_argument(
        "--skip-failed", action="store_true", help="take incomplete runs as failed"
    )
    _table_options(command)

    command = add(commands.fit, model=False)
    command.add_argument("table", type=Path, help="CSV, aligned text, xlsx or Parquet")
    command.add_argument("--outputs", type=Path, metavar="TABLE", help="more columns of its rows")
    command.add_argument(
        "--target", required=True, help="the output columns; * stands for any text", **NAMES
    )
    command.add_argument("-o", "--output", type=Path, required=True, help="the model's file")
    command.add_argument("--columns", help="the inputs (default: the other columns)", **NAMES)
    command.add_argument("--ignore", default=[], help="columns that are not inputs", **NAMES)
    command.add_argument(
        "--categorical", default=[], help="inputs whose numbers are labels", **NAMES
    )
    command.add_argument(
        "--integer", default=[], help="inputs that take whole values only", **NAMES
    )
    command.add_argument(
        "--fidelity", metavar="NAME", help="the column that is higher for better runs"
    )
    _repeated(
        command, "--gradient", "TARGET INPUT COLUMN", "derivatives not named like dTARGET/dINPUT"
    )
    command.add_argument("--noise-std", type=float, help="if it is known (default: learned)")
    _repeated(
        command, "--bounds", "TARGET LOW HIGH", "what it can never leave, with none for an open end"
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

    _add_studies(add)

    command = add(commands.export)
    command.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    command.add_argument("--name", default="tagi_model", help="of the files and functions")

    command = add(commands.report, inputs=True)
    command.add_argument("-o", "--output", type=Path, default=Path("report.html"))
    command.add_argument(
        "--test", type=Path, metavar="TABLE", help="runs that the model has not seen"
    )
    command.add_argument("--skip-failed", action="store_true", help="leave out incomplete runs")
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
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, OSError, ValueError, TypeError, ArithmeticError, MemoryError) as error:
        say(" ".join(str(error).splitlines()))
        return 1
    except RuntimeError as error:  # a campaign's, which quotes a log
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
