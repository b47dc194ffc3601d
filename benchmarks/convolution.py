"""A training step of the image networks in float32, beside pytagi and PyTorch."""

import functools

import numpy as np
from harness import Session, at_each_thread_count, in_pytagi, median_time, print_header, print_row
from sampled_speed import COLUMNS, epoch_times, print_comparison

import tagi_cy as tg
from tagi_cy.architectures import CONVOLUTIONS, INPUT_SHAPES, image_layers

VARIATIONAL = {
    "mnist-micro": 64,
    "mnist-mini": 64,
    "mnist-base": 32,
    "cifar-base": 32,
    "cifar-resnet18": 32,
}
TAGI = ["mnist-micro", "mnist-mini", "cifar-base"]


def build(method: str, name: str, **options: object) -> object:
    layers = image_layers(name, variational=method == "VariationalNetwork")
    return getattr(tg, method)(layers, input_shape=INPUT_SHAPES[name], dtype="float32", **options)


def noise(name: str, n: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, *INPUT_SHAPES[name]), np.float32)
    return x, np.eye(10, dtype=np.float32)[rng.integers(0, 10, n)]


def time_variational(name: str, batch: int, options: tuple) -> list:
    """PyTorch's weights are channels last, which is its faster layout."""
    import torch
    from peers.torch_sampled import variational

    net = build("VariationalNetwork", name, loss="cross_entropy")
    x, y = noise(name, batch * (10 if name in ("mnist-micro", "mnist-mini") else 1))
    layout = torch.channels_last
    return epoch_times(
        net, lambda: variational(net.layers).to(memory_format=layout), x, y, batch, options
    )


def time_tagi(name: str, batch: int, seconds: float) -> float:
    net, (x, y) = build("Network", name), noise(name, 10 * batch)
    return median_time(lambda: net.fit(x, y, 0.5, 1, batch, progress=False), seconds) / 10


def time_pytagi(name: str, batch: int, seconds: float) -> float:
    model, (x, y) = ("convolutional", INPUT_SHAPES[name], CONVOLUTIONS[name]), noise(name, batch)
    x = x[:, :, :27, :27].copy() if name.startswith("mnist") else x
    return in_pytagi("epoch_time", model, batch, seconds, x, y, 0.5)


def main(session: Session) -> None:
    print_header(
        "TAGI convolutions: milliseconds a step of 16",
        "network",
        "1 thread",
        "2 threads",
        "pytagi",
        "x pytagi",
    )
    for name in TAGI[: 1 if session.quick else None]:
        (one, two), theirs = session.row(
            f"convolution-tagi-{name}",
            lambda name=name: [
                at_each_thread_count(timer, name, 16, session.seconds)
                for timer in (time_tagi, time_pytagi)
            ],
        )
        print_row(name, 1e3 * one, 1e3 * two, 1e3 * min(theirs), min(theirs) / two)

    options = session.seconds, (False,) if session.quick else (False, True)
    print_header("Variational convolutions: milliseconds a step", "network, batch", *COLUMNS)
    for name, batch in list(VARIATIONAL.items())[: 1 if session.quick else None]:
        measure = functools.partial(at_each_thread_count, time_variational, name, batch, options)
        print_comparison(f"{name}, {batch}", session.row(f"convolution-{name}", measure), 1e-3)
