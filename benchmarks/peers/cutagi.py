"""pytagi, the Python interface of cuTAGI, on the CPU."""

import os
from itertools import pairwise

import numpy as np
import pytagi
from pytagi import nn


class Peer:
    def __init__(self, widths: tuple[int, ...], activation: str, batch: int, seed: int = 0) -> None:
        pytagi.manual_seed(seed)
        kind = getattr(nn, activation)
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), kind())]
        self.net = nn.Sequential(*layers[:-1])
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
