"""Test RMSE on kin8nm beside pytagi's, with the same network, noise, batches and epochs."""

import functools
import itertools
from pathlib import Path

import numpy as np
from harness import Session, dense, in_pytagi, isolated, name_of, print_header, print_row
from uci import load_split

EPOCHS = 20
NOISE_STD = 0.3  # of the standardised output


def predict_ours(widths: tuple, batch: int, seed: int, *data: np.ndarray) -> np.ndarray:
    x, y, x_test = data
    net = dense(widths, dtype="float32", seed=seed)
    return net.fit(x, y, NOISE_STD, EPOCHS, batch, progress=False).predict(x_test).mean


def predict_pytagi(
    activation: str, widths: tuple, batch: int, seed: int, *data: np.ndarray
) -> np.ndarray:
    model = widths, activation, seed
    return np.array(in_pytagi("predictions", model, batch, EPOCHS, NOISE_STD, *data))


def mean_rmse(predict: functools.partial, folder: Path, splits: int) -> float:
    errors = []
    for split in range(splits):
        x, y, x_test, y_test = load_split(folder, "kin8nm", split)
        scaled = (
            (x - x.mean(0)) / x.std(0),
            (y - y.mean()) / y.std(),
            (x_test - x.mean(0)) / x.std(0),
        )
        mean = predict(split, *(array.astype(np.float32) for array in scaled))
        errors.append(np.sqrt(np.mean((mean * y.std() + y.mean() - y_test) ** 2)))
    return float(np.mean(errors))


def main(session: Session) -> None:
    if session.data is None:
        print("\nThe kin8nm comparison needs --data.")
        return
    splits = 1 if session.quick else 10
    print_header(
        f"kin8nm: test RMSE after {EPOCHS} epochs, mean of {splits} splits",
        *("network", "batch", "ours", "pytagi ReLU", "pytagi MixtureReLU"),
    )
    for widths, batch in itertools.product([(8, 50, 1), (8, 50, 50, 1)], [16, 256]):
        errors = [mean_rmse(functools.partial(predict_ours, widths, batch), session.data, splits)]
        for activation in "ReLU", "MixtureReLU":
            predict = functools.partial(predict_pytagi, activation, widths, batch)
            measure = functools.partial(isolated, 1, mean_rmse, predict, session.data, splits)
            key = f"kin8nm-{activation}-{name_of(widths)}-{batch}-{splits}"
            errors.append(session.row(key, measure, peer_accuracy=True))
        print_row(name_of(widths), str(batch), *(f"{error:.4f}" for error in errors))
