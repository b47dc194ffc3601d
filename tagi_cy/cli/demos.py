"""The two demonstrations."""

from argparse import Namespace

import numpy as np

from tagi_cy.demo import borehole, experiment, figures


def _borehole(options: Namespace) -> None:
    folder = options.output
    names = "runs.csv", "test.csv", "inputs.toml", "model.tagi", "report.html"
    runs, test, inputs, model, report = (folder / name for name in names)
    files = {
        runs: borehole.table(200, seed=0),
        test: borehole.table(200, seed=1),
        inputs: borehole.INPUTS,
    }
    for path, text in files.items():
        if path.exists() and path.read_text("utf-8", "replace") != text:
            raise FileExistsError(f"{path} is not the demo's own. Choose another folder with -o.")
    for path, text in files.items():
        path.write_text(text, "utf-8")
    print("Water flow through a borehole: 200 simulator runs of 8 inputs.")
    for command in (
        ["fit", runs, "--target", "flow", "-o", model],
        ["propagate", model, "--inputs", inputs],
        ["sobol", model, "--inputs", inputs],
        ["report", model, "--inputs", inputs, "--test", test, "-o", report],
    ):
        print("\n$ tagi-cy", *command, flush=True)
        step = options.parser.parse_args(map(str, command))
        step.run(step)


def _paper(options: Namespace) -> None:
    net, means = experiment.train(), np.linspace(-1, 1, 81)
    error = np.sqrt(np.mean((net.predict(means).mean - experiment.cubic(means)) ** 2))
    print(f"Trained 1-50-1 on y = x^3 - x/2: RMSE {error:.4f} for x from -1 to 1.\n")
    results = {std: experiment.compare(net, means, std) for std in experiment.INPUT_STDS}
    print(experiment.error_table(results), end="\n\n")
    for name, figure in figures.all_figures(means, results):
        path = options.output / f"{name}.png"
        figure.savefig(path, dpi=110)
        print(f"Wrote {path}")


DEMOS = {"borehole": _borehole, "paper": _paper}


def demo(options: Namespace) -> None:
    """Go from a simulator's runs to a report, or repeat the paper's experiment."""
    options.output.mkdir(parents=True, exist_ok=True)
    DEMOS[options.name](options)
