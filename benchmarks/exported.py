"""One mean prediction by exported C, beside scikit-learn on the same weights."""

import subprocess
import tempfile
import warnings
from pathlib import Path

from harness import Session, median_time, print_header, print_row, smooth_data, trained

import tagi_cy as tg

PROGRAM = """
#include <stdio.h>
#include <time.h>
#include "tagi_model.h"
int main(void) {
    static double x[TAGI_MODEL_INPUTS], work[TAGI_MODEL_WORK], mean, total;
    clock_t start = clock();
    for (unsigned i = 0; i < 200000; ++i) {
        x[i % TAGI_MODEL_INPUTS] = i * 2654435761u / 2147483648.0 - 1;
        tagi_model_mean(x, &mean, work);
        total += mean;
    }
    printf("%g %g", (clock() - start) / 200000.0 / CLOCKS_PER_SEC, total);
}
"""


def time_c(model: object) -> float:
    with tempfile.TemporaryDirectory() as folder:
        tg.export_c(model, folder)
        Path(folder, "main.c").write_text(PROGRAM)
        subprocess.run(["gcc", "-O3", "main.c", "tagi_model.c", "-lm"], cwd=folder, check=True)
        return float(subprocess.check_output([Path(folder, "a.out")]).split()[0])


def measure() -> list[float]:
    from sklearn.neural_network import MLPRegressor

    x, y = smooth_data(200, 8, 1)
    with warnings.catch_warnings(action="ignore"):
        mlp = MLPRegressor(hidden_layer_sizes=(50,), max_iter=20, random_state=0).fit(x, y[:, 0])
    models = tg.from_sklearn(mlp), trained((8, 50, 1)), tg.Surrogate().fit(x, y)
    return [median_time(lambda: mlp.predict(x[:1]), 0.5), *map(time_c, models)]


def main(session: Session) -> None:
    theirs, *ours = session.row("exported", measure)
    print_header("Exported C: microseconds a mean", "model", "C", "scikit-learn", "x scikit-learn")
    for name, seconds in zip(
        ("8-50-1, the same weights", "8-50-1, with variances"), ours, strict=False
    ):
        print_row(name, 1e6 * seconds, 1e6 * theirs, theirs / seconds)
    print_row("Surrogate of 8 inputs", 1e6 * ours[2], "", "")
