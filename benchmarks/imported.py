"""Twenty PyTorch surrogates: whether they come through both importers, and propagation to 1% beside
Sobol' points in PyTorch. And the training of the layers for fields, beside pytagi."""

import functools
import math
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
from harness import (
    Session,
    at_each_thread_count,
    in_pytagi,
    median_time,
    median_times,
    print_header,
    print_row,
    timed,
)
from tolerance import errors, normals

import tagi_cy as tg

POINTS, STD, MOST = 8, 0.3, 2**14
# Each has the shape of its input, and the layers as their names and arguments.
TRAINED = {
    "LayerNorm, 20-64-64-1": ((20,), [(20, 64), "LayerNorm", (64, 64), "LayerNorm", (64, 1)]),
    "LayerNorm, 100-256-256-10": (
        (100,),
        [(100, 256), "LayerNorm", (256, 256), "LayerNorm", (256, 10)],
    ),
    "Softmax, 20-64-64-10": ((20,), [(20, 64), "ReLU", (64, 64), "ReLU", (64, 10), "Softmax"]),
    "ConvTranspose2d, 64 by 4 by 4 to 16 by 16": ((64, 4, 4), [(64, 32, 3), "ReLU", (32, 4, 3)]),
    "ConvTranspose2d, 16 by 7 by 7 to 28 by 28": ((16, 7, 7), [(16, 16, 3), "ReLU", (16, 1, 3)]),
}


def trained(make: type, shape: tuple[int, ...]) -> object:
    """On sines of random directions, since an untrained network is all but linear. A module may
    have `targets` that suit its range, and a learning `rate`."""
    import torch

    torch.manual_seed(0)
    module, x = make(), torch.randn(2048, *shape)
    latent = x.flatten(1) @ torch.randn(math.prod(shape), 4) / math.prod(shape) ** 0.5
    size = module(x[:2])[0].numel()
    grid = torch.linspace(0, 3, size) + torch.arange(4.0)[:, None]
    y = getattr(module, "targets", lambda waves: waves)(torch.sin(latent @ grid.cos() / 2) / 2)
    optimiser = torch.optim.Adam(module.parameters(), getattr(module, "rate", 1e-3))
    for rows in torch.randint(len(x), (300, 32)):
        optimiser.zero_grad()
        (module(x[rows]).reshape(32, -1) - y[rows]).square().mean().backward()
        optimiser.step()
    return module.eval()


def sampled(module: object, means: np.ndarray, moves: object) -> np.ndarray:
    """(points, 2, Y): means and stds in float32, in batches that suit the cache."""
    import torch

    with torch.inference_mode():
        x = (torch.from_numpy(means).float()[:, None] + moves).flatten(0, 1)
        y = torch.cat([module(part) for part in x.split(2048 if x.ndim == 2 else 256)])
        y = y.reshape(len(means), moves.shape[1], -1)
        y = y - (mean := y.mean(1, keepdim=True))
        return torch.stack([mean[:, 0], y.square().mean(1).sqrt()], 1).numpy()


def measure(make: type, shape: tuple[int, ...]) -> list:
    """The peer is told how many points reach our RMS error, and how many keep 95% of the errors
    within 1%. Making them is not counted, and it forms no covariance."""
    import torch

    module, rng = trained(make, shape), np.random.default_rng(0)
    x = rng.normal(size=(200, *shape)).astype(np.float32)
    expected = module(torch.from_numpy(x)).detach().numpy().reshape(len(x), -1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (torch.from_numpy(x[:2]),), Path(folder, "net.onnx"), verbose=False
        )
        try:
            nets = tg.from_torch(module, shape), tg.from_onnx(Path(folder, "net.onnx"))
        except ValueError as error:
            return [str(error)]
    gap = max(abs(net.predict_mean(x) - expected).max() for net in nets) / abs(expected).max()
    means = x[:POINTS].astype(float)

    def moves(n: int, seed: int) -> object:
        each = [normals(means[0].size, n, seed * POINTS + k) for k in range(POINTS)]
        return STD * torch.tensor(np.array(each)).float().reshape(POINTS, n, *shape)

    is_large = len(shape) > 1 or expected.shape[1] > 50
    truth = sampled(module, means, moves(MOST * (1 if is_large else 8), 0))
    propagate = functools.partial(nets[0].propagate, means, std=STD)
    moments, first = timed(propagate)
    ours = errors(np.stack([moments.mean, moments.std], axis=1), truth)
    counts, reached = [], []
    while not reached or (
        (reached[-1] > [np.sqrt(np.mean(ours**2)), 0.01]).any() and counts[-1] < MOST // 2
    ):
        counts.append(16 * 2 ** len(counts))
        found = [errors(sampled(module, means, moves(counts[-1], k)), truth) for k in (1, 2)]
        reached.append(np.array([np.sqrt(np.mean(np.square(found))), np.quantile(found, 0.95)]))
    needed = [
        np.exp(np.interp(-np.log(goal), np.maximum.accumulate(-np.log(each)), np.log(counts)))
        for goal, each in zip((np.sqrt(np.mean(ours**2)), 0.01), np.transpose(reached), strict=True)
    ]
    points = moves(2 ** math.ceil(math.log2(max(needed))), 1)
    peers = [functools.partial(sampled, module, means, points[:, : round(n)]) for n in needed]
    if first > 10:
        seconds, theirs = first, [timed(peer)[1] for peer in peers]
    else:
        seconds, *theirs = median_times([propagate, *peers], 0.3)
    return [float(gap), float(ours.max()), seconds / POINTS, *(t / seconds for t in theirs)]


def rows_of(name: str, n: int) -> tuple[tg.Network, np.ndarray, np.ndarray]:
    shape, parts = TRAINED[name]
    layers = []
    for part in parts:
        if isinstance(part, tuple):
            layers.append(
                tg.Linear(*part) if len(part) == 2 else tg.ConvTranspose2d(*part, 2, 1, 1)
            )
        elif "Norm" in part:
            layers += [getattr(tg, part)(layers[-1].n_outputs), tg.ReLU()]
        else:
            layers.append(getattr(tg, part)())
    net = tg.Network(layers, input_shape=shape, dtype="float32", calibrate=False)
    rng = np.random.default_rng(0)
    y = rng.dirichlet(np.ones(net.n_outputs + 1), n)[:, 1:].astype(np.float32)
    return net, rng.standard_normal((n, *shape), np.float32), y


def time_training(name: str, seconds: float) -> list[float]:
    """Of a step of 16 rows."""
    net, x, y = rows_of(name, 1024)
    ours = median_time(lambda: net.fit(x, y, 0.5, 1, 16, progress=False), seconds) / 64
    model = "listed", *TRAINED[name]
    return [ours, in_pytagi("epoch_time", model, 16, seconds, x[:64], y[:64], 0.5) / 4]


def main(session: Session) -> None:
    import networks

    for title, group in ("held out", networks.HELD_OUT), ("guiding", networks.GUIDING):
        print_header(
            f"Imported networks, {title}",
            *("network", "difference", "worst error, %", "ms a point"),
            *("x PyTorch at our error", "x PyTorch at 1%"),
        )
        gains = []
        for name, case in list(group.items())[: 1 if session.quick else None]:
            gap, *row = session.row(f"imported-{name}", functools.partial(measure, *case))
            if row:
                gains.append(row[2:])
                print_row(name, f"{gap:.0e}", 100 * row[0], 1e3 * row[1], *row[2:])
            else:
                print_row(name, gap, *[""] * 4)
        print_row("Geometric mean", *[""] * 3, *map(statistics.geometric_mean, np.transpose(gains)))

    print_header("Training the layers for fields", "network", "µs a step", "pytagi", "x pytagi")
    for name in list(TRAINED)[: 1 if session.quick else None]:
        timer = functools.partial(at_each_thread_count, time_training, name, session.seconds)
        (_, ours), theirs = np.transpose(session.row(f"imported-training-{name}", timer))
        print_row(name, 1e6 * ours, 1e6 * min(theirs), min(theirs) / ours)
