"""Surrogate with default settings on the UCI sets, beside published scores."""

import functools
from pathlib import Path

import numpy as np
from harness import Session, print_header, print_row
from uci import count_splits, load_split

import tagi_cy as tg

# RMSE and log-likelihood: the better of MC dropout (Gal's grid search) and deep ensembles.
PUBLISHED = {
    "yacht": (0.67, -1.18),
    "energy": (0.54, -1.21),
    "concrete": (4.82, -2.93),
    "wine": (0.62, -0.93),
    "kin8nm": (0.08, 1.20),
    "naval": (0.005, 5.63),
    "protein": (4.27, -2.83),
}
LARGE = "kin8nm", "naval", "protein"  # scored on their first three splits


def score(folder: Path, name: str, split: int) -> list[float]:
    x, y, x_test, y_test = load_split(folder, name, split)
    result = tg.Surrogate().fit(x, y, progress=False).validate(x_test, y_test)
    return [result.rmse, result.log_likelihood, result.coverage]


def main(session: Session) -> None:
    if session.data is None:
        print("\nThe UCI scores need --data.")
        return
    print_header(
        "UCI: means over the standard splits",
        *("set", "splits", "RMSE", "published", "log-likelihood", "published", "95% covers"),
    )
    for name in list(PUBLISHED)[: 4 if session.quick else None]:
        splits = 1 if session.quick else 3 if name in LARGE else count_splits(session.data, name)
        rows = [
            session.row(f"uci-{name}-{split}", functools.partial(score, session.data, name, split))
            for split in range(splits)
        ]
        (rmse, likelihood, coverage), published = np.mean(rows, axis=0), PUBLISHED[name]
        cells = rmse, f"{published[0]}", likelihood, f"{published[1]:.2f}", f"{coverage:.1%}"
        print_row(name, str(splits), *cells)
