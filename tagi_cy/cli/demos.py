"""The demonstrations."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tagi_cy._io.files import replacing, write_text
from tagi_cy.demo import borehole, experiment, figures, switch

STUDY = """budget = 40
goal = "error"

[inputs]
voltage = { distribution = "uniform", low = 10, high = 60 }
gap = { distribution = "uniform", low = 1.5, high = 2.5 }
tension = { distribution = "lognormal", mean = 1, std = 0.1 }

[simulator]
command = [%s, "switch.py"]
templates = ["switch.in.tmpl"]
outputs = { sag = 'sag = (\\S+)' }
timeout = 60
"""


def _write(files: dict[Path, str]) -> None:
    for path, text in files.items():
        if path.exists() and path.read_text("utf-8", "replace") != text:
            raise FileExistsError(f"{path} is not the demo's own. Choose another folder with -o.")
    for path, text in files.items():
        write_text(path, text)


def _perform(options: Namespace, command: Sequence[object]) -> None:
    print("\n$ tagi-cy", *command, flush=True)
    step = options.parser.parse_args(map(str, command))
    step.run(step)


def _borehole(options: Namespace) -> None:
    folder = options.output
    names = "runs.csv", "test.csv", "inputs.toml", "model.tagi", "report.html"
    runs, test, inputs, model, report = (folder / name for name in names)
    files = {
        runs: borehole.table(200, seed=0),
        test: borehole.table(200, seed=1),
        inputs: borehole.INPUTS,
    }
    _write(files)
    print("Water flow through a borehole: 200 simulator runs of 8 inputs.")
    for command in (
        ["fit", runs, "--target", "flow", "-o", model],
        ["propagate", model, "--inputs", inputs],
        ["sobol", model, "--inputs", inputs],
        ["report", model, "--inputs", inputs, "--test", test, "-o", report],
    ):
        _perform(options, command)


def _campaign(options: Namespace) -> None:
    study, template = options.output / "switch.toml", options.output / "switch.in.tmpl"
    lines = "".join(f"{name} = {{{name}}}\n" for name in ("voltage", "gap", "tension"))
    solver = Path(switch.__file__).read_text("utf-8")
    program = json.dumps(sys.executable, ensure_ascii=False)
    _write({study: STUDY % program, template: lines, options.output / "switch.py": solver})
    print("A strip that a voltage pulls down: 40 runs of a solver that fails past the pull-in.")
    _perform(options, ["run", study])


def _paper(options: Namespace) -> None:
    net, means = experiment.train(), np.linspace(-1, 1, 81)
    error = np.sqrt(np.mean((net.predict(means).mean - experiment.cubic(means)) ** 2))
    print(f"Trained 1-50-1 on y = x^3 - x/2: RMSE {error:.4f} for x from -1 to 1.\n")
    results = {std: experiment.compare(net, means, std) for std in experiment.INPUT_STDS}
    print(experiment.error_table(results), end="\n\n")
    for name, figure in figures.all_figures(means, results):
        path = options.output / f"{name}.png"
        with replacing(path) as file:
            figure.savefig(file, format="png", dpi=110)
        print(f"Wrote {path}")


DEMOS = {"borehole": _borehole, "campaign": _campaign, "paper": _paper}


def demo(options: Namespace) -> None:
    """Go from a simulator's runs to a report, drive a solver, or repeat the paper's experiment."""
    options.output.mkdir(parents=True, exist_ok=True)
    DEMOS[options.name](options)
