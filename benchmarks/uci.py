"""The UCI regression sets: each .npz holds x, y and one row of test_rows for each split."""

from pathlib import Path

import numpy as np


def count_splits(folder: Path, name: str) -> int:
    return len(np.load(folder / f"{name}.npz")["test_rows"])


def load_split(folder: Path, name: str, split: int) -> tuple[np.ndarray, ...]:
    """Training x and y, then test x and y."""
    data = np.load(folder / f"{name}.npz")
    x, y = data["x"].astype(float), data["y"].astype(float).ravel()
    test = np.isin(np.arange(len(x)), data["test_rows"][split])
    return x[~test], y[~test], x[test], y[test]
