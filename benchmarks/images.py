"""Classification by every method and image network, from MNIST's and CIFAR-10's own files."""

import functools
import gzip
import itertools
from pathlib import Path

import numpy as np
from convolution import build
from harness import Session, dense, print_header, print_row, timed
from sampled_speed import METHODS

import tagi_cy as tg
from tagi_cy.architectures import INPUT_SHAPES

Data = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
# Fewer members and passes than the defaults, to keep the cost near the other methods'.
SETTINGS = {
    "BayesByBackprop": {"initial_std": 0.1},
    "Ensemble": {"members": 5, "prior_scale": 1},
    "Hypermodel": {"index_size": 5, "passes": 1, "prior_scale": 1},
}


def read_idx(folder: Path, name: str, header: int) -> np.ndarray:
    path = next(folder.glob(f"{name}[-.]idx?-ubyte*"))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return np.frombuffer(file.read(), np.uint8, offset=header)


def read_mnist(folder: Path) -> list[np.ndarray]:
    return [
        array
        for part in ("train", "t10k")
        for array in (
            read_idx(folder, f"{part}-images", 16).reshape(-1, 1, 28, 28),
            read_idx(folder, f"{part}-labels", 8),
        )
    ]


def read_cifar(folder: Path) -> list[np.ndarray]:
    """The binary version: each record is a label and 3,072 pixels."""
    arrays = []
    for pattern in "data_batch_*.bin", "test_batch.bin":
        files = sorted(folder.rglob(pattern))
        records = np.concatenate([np.fromfile(path, np.uint8) for path in files]).reshape(-1, 3073)
        arrays += [records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]]
    return arrays


@functools.cache
def load(folder: Path, family: str) -> Data | None:
    """Standardised images and labels, for training and for testing, if the folder has them."""
    if not any(folder.rglob("t10k-images*" if family == "mnist" else "test_batch.bin")):
        return None
    x, labels, test_x, test_labels = (read_mnist if family == "mnist" else read_cifar)(folder)
    mean, std = np.float32(x[:5000].mean()), np.float32(x[:5000].std())
    return (x - mean) / std, labels, (test_x - mean) / std, test_labels


def train(net: object, data: Data, epochs: int) -> list[float]:
    """The sampled networks take their last third at a fifth of the rate."""
    model, slow = tg.Classifier(net), 0 if isinstance(net, tg.Network) else epochs // 3
    seconds = timed(lambda: model.fit(*data[:2], epochs - slow, progress=False))[1]
    if slow:
        net.learning_rate /= 5
        seconds += timed(lambda: model.fit(*data[:2], slow, progress=False))[1]
    return [*vars(model.validate(*data[2:])).values(), seconds / epochs]


def small_layers(variational: bool) -> list:
    def weighted(*sizes: int) -> list:
        if variational:
            kind = tg.VariationalLinear if len(sizes) == 2 else tg.VariationalConv2d
            return [kind(*sizes, mean_activation=tg.ReLU())]
        return [(tg.Linear if len(sizes) == 2 else tg.Conv2d)(*sizes), tg.ReLU()]

    return [
        *(*weighted(1, 16, 5, 1, 2), tg.MaxPool2d(2), *weighted(16, 32, 3, 1, 1), tg.MaxPool2d(2)),
        *(
            tg.Flatten(),
            *weighted(1568, 64),
            (tg.VariationalLinear if variational else tg.Linear)(64, 10),
        ),
    ]


def small_network(method: str) -> object:
    layers = small_layers(method == "VariationalNetwork")
    return getattr(tg, method)(layers, input_shape=(1, 28, 28), dtype="float32")


def torch_accuracy(data: Data, epochs: int) -> list[float]:
    """The same variational network, start, rows, rates and number of samples."""
    import torch
    from peers.torch_sampled import variational

    from tagi_cy._classifier import SAMPLES, _hold_out

    torch.manual_seed(0)
    model = variational(small_network("VariationalNetwork").layers).to(
        memory_format=torch.channels_last
    )
    x, labels, test_x, test_labels = (torch.tensor(array) for array in data)
    kept = torch.tensor(np.delete(np.arange(len(x)), _hold_out(data[1], 0)))
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def run() -> None:
        for epoch in range(epochs):
            optimiser.param_groups[0]["lr"] = 1e-3 if epoch < epochs - epochs // 3 else 2e-4
            for rows in kept[torch.randperm(len(kept))].split(32):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(model(x[rows]), labels[rows].long()).backward()
                optimiser.step()

    seconds = timed(run)[1]
    with torch.no_grad():
        votes = [sum(model(part).softmax(1) for _ in range(SAMPLES)) for part in test_x.split(50)]
    return [float((torch.cat(votes).argmax(1) == test_labels).float().mean()), seconds / epochs]


def learn_padded(method: str, name: str, data: Data, epochs: int) -> list[float]:
    """CIFAR's networks on 512 padded images: their accuracy on those before and after."""
    x = np.pad(data[0][:512], [(0, 0), (0, 0), (2, 2), (2, 2)], "edge").repeat(3, axis=1)
    net, labels = build(method, name), data[1][:512]
    targets, noise_std = 2.0 * np.eye(10)[labels] - 1, 0.2
    if method != "Network":
        net.loss, targets, noise_std = "cross_entropy", np.eye(10)[labels], None

    def accuracy() -> float:
        p = net.predict(x) if method == "Network" else net.predict(x, 1)
        return float(np.mean(p.mean.argmax(axis=1) == labels))

    before, batch = accuracy(), 32
    seconds = timed(lambda: net.fit(x, targets, noise_std, epochs, batch, progress=False))[1]
    return [before, accuracy(), seconds * batch / (512 * epochs)]


def figure_3(session: Session, folder: Path, names: list[str]) -> None:
    print_header("Accuracy, % (calibration error, %)", "method", *names)
    for method in "Network", *METHODS:
        cells = []
        for name in names:
            net = functools.partial(build, method, name, **SETTINGS.get(method, {}))
            data = load(folder, name.partition("-")[0])
            key = f"images-{folder.name}-{name}-{method}"
            scores = session.row(key, lambda net=net, data=data: train(net(), data, 3))
            cells.append(f"{100 * scores[0]:.1f} ({100 * scores[2]:.1f})")
        print_row(method, *cells)


def main(session: Session) -> None:
    if (folder := session.images) is None or session.quick:
        print("\nImage classification needs --images and no --quick.")
        return
    names = [n for n in session.networks or INPUT_SHAPES if load(folder, n.partition("-")[0])]
    if not names:
        raise SystemExit(f"{folder} has neither MNIST's files nor CIFAR-10's binary ones.")
    figure_3(session, folder, names)
    if (data := load(folder, "mnist")) is None:
        return

    print_header(
        "Small networks",
        "network, epochs",
        "accuracy, %",
        "log-likelihood",
        "calibration error, %",
        "s an epoch",
    )
    for label, net, epochs in (
        ("TAGI 784-100-100-10", dense((784, 100, 100, 10), dtype="float32", input_shape=(784,)), 3),
        ("TAGI convolutional", small_network("Network"), 6),
        ("variational convolutional", small_network("VariationalNetwork"), 6),
    ):
        flat = [a.reshape(len(a), -1) if a.ndim > 1 else a for a in data]
        measure = functools.partial(train, net, flat, epochs)
        accuracy, likelihood, error, seconds = session.row(f"images-{folder.name}-{label}", measure)
        print_row(f"{label}, {epochs}", f"{100 * accuracy:.2f}", likelihood, 100 * error, seconds)
    measure = functools.partial(torch_accuracy, data, 6)
    accuracy, seconds = session.row(f"images-{folder.name}-torch", measure, peer_accuracy=True)
    print_row("the same in PyTorch, 6", f"{100 * accuracy:.2f}", "", "", seconds)

    print_header("512 padded images", "network, method, epochs", "% before", "% after", "s a step")
    cases = itertools.product((("cifar-base", 10), ("cifar-resnet18", 3)), ("Network", METHODS[0]))
    for (name, epochs), method in cases:
        measure = functools.partial(learn_padded, method, name, data, epochs)
        before, after, seconds = session.row(
            f"images-{folder.name}-padded-{name}-{method}", measure
        )
        print_row(f"{name}, {method}, {epochs}", 100 * before, 100 * after, seconds)
