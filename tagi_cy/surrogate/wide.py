"""One wide network for all the outputs, trained by diagonal TAGI."""

import copy
import functools
from collections.abc import Callable

import numpy as np

from tagi_cy._core.compile import dense_layers
from tagi_cy._network import Network, at_means
from tagi_cy._runtime.threads import check_cancelled
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.surrogate.data import TINY, Data, Job
from tagi_cy.surrogate.folds import Folds, all_but, deal_folds, group_equal_rows
from tagi_cy.surrogate.schedule import Rounds, each

FEW = 2500  # rows


def serial(network: Network) -> Network:
    """A float64 copy on one thread: a surrogate spreads blocks of rows over the threads itself."""
    return Network(network.layers, n_threads=1)


def describe_network(network: Network, n_outputs: int) -> str:
    return "-".join(map(str, [*(layer.n_inputs for layer in network.layers[::2]), n_outputs]))


class Features:
    """The last hidden layer at its mean parameters, and a constant."""

    def __init__(self, network: Network) -> None:
        self.network = serial(network)
        self.size = network.layers[-1].n_inputs + 1
        self.hidden = at_means(network.layers[:-1], None, 1).draw(0)

    def __call__(self, x: Array) -> Array:
        return np.column_stack([self.hidden(x), np.ones(len(x))])


def _count(data: Data, job: Job) -> int:
    return int(job.shards.total(len(data.x)))


def train(network: Network, data: Data, epochs: int, job: Job) -> None:
    std = np.sqrt(data.noise + 1e-6) if data.known and data.noise is not None else None
    batch_size = max(int(np.clip(_count(data, job) // 100, 16, 64)) // job.shards.size, 4)

    def fit() -> Network:
        comm = job.shards.comm
        return network.fit(data.x, data.y, std, epochs, batch_size, progress=False, comm=comm)

    if job.journal is None:
        fit()
    else:
        network._become(job.step(lambda: fit()._state()))


def _new_network(data: Data, job: Job) -> Network:
    n, n_inputs, settings = _count(data, job), data.x.shape[1], job.settings
    hidden = settings.hidden or (
        (64, 64) if n < 5000 else (128, 128) if n < 20_000 else (128, 128, 128)
    )
    layers = dense_layers((n_inputs, *hidden, data.y.shape[1]), settings.activation)
    network = Network(
        layers, dtype="float32", seed=job.seed, n_threads=job.n_threads, calibrate=False
    )
    for layer in network.layers[::2]:
        for name, array in layer.arrays.items():
            array *= (settings.prior_scale or 1) ** (2 if name.endswith("var") else 1)
    return network


def train_until_best(rows: Data, job: Job) -> tuple[Network, int]:
    """The latest network whose error, on some rows that are set aside, is within chance of the
    least, and its epochs. Each look at that error is a quarter further on than the last."""
    network, n = _new_network(rows, job), _count(rows, job)
    if job.settings.iterations or n < 4:
        data = held = rows
    else:
        rng, parts = (
            np.random.default_rng(job.seed),
            int(np.clip(n // 200, 8, max(20, n // 20_000))),
        )
        aside = deal_folds(group_equal_rows(rows.x), parts, rng)[0]
        data, held = rows[all_but(aside, len(rows.x))], rows[aside]
    fixed = job.settings.iterations
    limit = fixed or int(np.clip(2_000_000 // n, 3, 300))
    precisions, n_held = held.precisions(data.noise_levels(job.shards)), _count(held, job)
    best, lowest, done = (network, limit), np.inf, 0
    while done < min(limit, 2 * best[1] + 8):
        check_cancelled()
        # Before a few hundred steps, the parameters still follow the latest batch.
        epochs = min(1 + done // 4 if done else 1 + 4000 // max(n, 16), limit - done)
        train(network, data, epochs, job)
        done += epochs
        job.report(done / limit)
        if fixed:
            continue
        squares = (network.predict(held.x).mean - held.y) ** 2 * precisions
        error = job.shards.first(np.log(job.shards.total(squares.sum(0)) / n_held + TINY).mean())
        lowest = min(lowest, float(error))
        if error < lowest + 1 / np.sqrt(n_held):
            best = copy.deepcopy(network), done
    return best


class WideTraining:
    """Remembers what the blind networks found, for the one that sees every row."""

    def __init__(self) -> None:
        self.epochs: list[int] = []
        self.first: Network | None = None

    def hold_out(
        self, blind: Callable[[Indices, Job], tuple[Network, int, State]], folds: Folds, job: Job
    ) -> Rounds[list[State]]:
        """`blind` gives a fold's network, its epochs, and a tree of results. Folds of few rows are
        a task each. Those of many take turns, with all the threads and ranks."""

        def task(index: int, own: Job) -> State:
            network, epochs, results = blind(folds[index], own)
            return results | {"first": None if index else network._state(), "epochs": epochs}

        if job.sharded:
            parts = [task(index, job.stage(index, len(folds))) for index in range(len(folds))]
        else:
            alone = functools.partial(task, own=Job(job.settings, job.seed, job.n_threads))
            parts = yield from each(alone, range(len(folds)), shared=True)
        self.epochs += [part["epochs"] for part in parts]
        if self.first is None:
            self.first = Network._rebuilt(parts[0]["first"])
            self.first.n_threads = job.n_threads
        return parts

    def final(self, data: Data, job: Job) -> Network:
        """Few rows train a new network. Of many, the first one takes in the rest."""
        if self.first is None or _count(data, job) < FEW:
            network, epochs = _new_network(data, job), int(np.median(self.epochs))
        else:
            network, epochs = self.first, 1 + self.epochs[0] // 5
        train(network, data, epochs, job)
        return network
