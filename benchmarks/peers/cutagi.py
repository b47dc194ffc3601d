"""pytagi, the Python interface of cuTAGI, on the CPU. `harness.in_pytagi` runs this file."""

import os
import pickle
import statistics
import sys
import time
from itertools import pairwise

import numpy as np
import pytagi
from pytagi import nn


def dense(widths: tuple[int, ...], activation: str, seed: int = 0) -> nn.Sequential:
    pytagi.manual_seed(seed)
    kind = getattr(nn, activation)
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), kind())]
    return nn.Sequential(*layers[:-1])


def convolutional(shape: tuple[int, ...], convolutions: list[tuple[int, ...]]) -> nn.Sequential:
    """pytagi refuses a stride that leaves a pixel over. So it pads one side only, or takes images
    without their last line and column, which no output of ours depends on."""
    unpadded = not convolutions[0][3]
    layers, channels, side = [], shape[0], shape[1] - unpadded
    for n_out, size, stride, pad in convolutions:
        one_sided = bool((side + 2 * pad - size) % stride)
        options = {"stride": stride, "padding": pad, "padding_type": 1 + one_sided}
        first = {} if layers else {"in_width": side, "in_height": side}
        layers += [nn.Conv2d(channels, n_out, size, **options, **first), nn.ReLU()]
        channels, side = n_out, (side + pad * (2 - one_sided) - size) // stride + 1
    return nn.Sequential(*layers, nn.Linear(channels * side * side, 10))


def listed(shape: tuple[int, ...], parts: list) -> nn.Sequential:
    """As `imported.TRAINED` has them. Padding one side doubles a transposed convolution's image."""
    layers, width = [], 0
    for part in parts:
        if isinstance(part, str):
            norm = "Norm" in part
            layers += [getattr(nn, part)([width]), nn.ReLU()] if norm else [getattr(nn, part)()]
        elif len(part) == 2:
            layers, width = [*layers, nn.Linear(*part)], part[1]
        else:
            first = {} if layers else {"in_width": shape[2], "in_height": shape[1]}
            layers.append(nn.ConvTranspose2d(*part, stride=2, padding=1, padding_type=2, **first))
    return nn.Sequential(*layers)


class Peer:
    def __init__(self, net: nn.Sequential, batch: int) -> None:
        self.net = net
        self.net.set_threads(len(os.sched_getaffinity(0)))
        self.updater = nn.OutputUpdater(self.net.device)
        self.batch = batch

    def epoch(self, x: np.ndarray, y: np.ndarray, noise_std: float) -> None:
        noise = np.full(self.batch * y.shape[1], noise_std**2, np.float32)
        for first in range(0, len(x) - self.batch + 1, self.batch):
            rows = slice(first, first + self.batch)
            self.net(x[rows].ravel())
            self.updater.update(
                output_states=self.net.output_z_buffer,
                mu_obs=y[rows].ravel(),
                var_obs=noise,
                delta_states=self.net.input_delta_z_buffer,
            )
            self.net.backward()
            self.net.step()

    def predict(self, x: np.ndarray) -> np.ndarray:
        """One output, in batches of the training size: a larger one can crash it."""
        batches = np.resize(np.arange(len(x)), (-(-len(x) // self.batch), self.batch))
        return np.concatenate([self.net(x[rows].ravel())[0] for rows in batches])[: len(x)]


def epoch_time(model: tuple, batch: int, seconds: float, *data: object) -> float:
    """The median, as `harness.median_time` takes it. `model` is a builder's name and arguments."""
    peer, times = Peer(globals()[model[0]](*model[1:]), batch), []
    while len(times) < 4 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        peer.epoch(*data)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def predictions(model: tuple, batch: int, epochs: int, noise_std: float, *data: np.ndarray) -> list:
    """`model` has the arguments of `dense`."""
    (x, y, x_test), peer, rng = data, Peer(dense(*model), batch), np.random.default_rng(model[-1])
    for _ in range(epochs):
        order = rng.permutation(len(x))
        peer.epoch(x[order], y[order, None], noise_std)
    return peer.predict(x_test).tolist()


if __name__ == "__main__":
    name, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(globals()[name](*arguments), sys.stdout.buffer)
