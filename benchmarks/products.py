"""BLAS beside the register kernel on the products of a training step, on one thread."""

import functools

import numpy as np
from harness import Session, isolated, median_times, print_header, print_row

from tagi_cy._kernels.core.product import repeat_product
from tagi_cy._runtime.simd import kernel_table

# m, n, k, and which operand is stored transposed.
PRODUCTS = [
    (1, 50, 1, ""),
    (16, 50, 8, ""),
    (16, 1, 50, "b"),
    (16, 128, 128, ""),
    (16, 128, 128, "b"),
    (64, 128, 32, "a"),
    (16, 48, 784, "b"),
    (48, 784, 16, "a"),
    (64, 256, 512, ""),
    (128, 128, 512, ""),
    (128, 128, 512, "b"),
    (128, 512, 128, "a"),
    (256, 256, 1024, ""),
    (256, 1024, 256, "a"),
]


def padded(rows: int, columns: int, transposed: bool = False) -> np.ndarray:
    """Ones in rows that are aligned and padded as the plan's are."""
    if transposed:
        return padded(columns, rows).T
    step = -(-columns // 16) * 16 + 16 * (columns % 256 == 0)
    raw = np.zeros(rows * step + 16, np.float32)
    array = raw[-raw.ctypes.data % 64 // 4 :][: rows * step].reshape(rows, step)[:, :columns]
    array[...] = 1
    return array


def measure(m: int, n: int, k: int, transposed: str, seconds: float) -> list[float]:
    operands = padded(m, k, transposed == "a"), padded(k, n, transposed == "b"), padded(m, n)
    repeats = int(np.clip(2e7 / (m * n * k), 1, 1000))
    run = functools.partial(repeat_product, kernel_table(np.dtype("float32")), *operands)
    calls = [functools.partial(run, blas, repeats) for blas in (True, False)]
    return [time / repeats for time in median_times(calls, seconds)]


def measure_all(seconds: float) -> list[list[float]]:
    return [measure(*product, seconds) for product in PRODUCTS]


def main(session: Session) -> None:
    print_header("Products: GFLOP/s in float32", "m, n, k", "transposed", "BLAS", "register kernel")
    rows = session.row("products", lambda: isolated(1, measure_all, session.seconds / 4))
    for (m, n, k, transposed), times in zip(PRODUCTS, rows, strict=True):
        print_row(f"{m}, {n}, {k}", transposed, *(2e-9 * m * n * k / time for time in times))
