"""Training over MPI ranks on this machine. Run as a script, it is one rank."""

import functools
import json
import subprocess
import sys
from itertools import pairwise

import numpy as np
from harness import Session, dense, print_header, print_row, smooth_data, timed

WIDTHS, BATCH, STEPS = (256, 512, 512, 16), 256, 20
LOCAL_STEPS = 1, 4, 16, 64
LATENCY, BANDWIDTH = 2e-6, 2e9  # assumed for each rank of a full node: seconds, bytes a second


def on_each_rank() -> dict:
    """Steps alone and together take turns, so both meet the same noise and the same neighbour."""
    from mpi4py import MPI

    world, times = MPI.COMM_WORLD, []
    x, y = smooth_data(world.size * BATCH * STEPS, WIDTHS[0], WIDTHS[-1])
    mine = [a[world.rank :: world.size].astype(np.float32) for a in (x, y)]
    nets = [dense(WIDTHS, dtype="float32", n_threads=1) for _ in range(2)]
    for _ in range(7):
        for net, comm in zip(nets, (None, world), strict=True):
            world.Barrier()
            fit = functools.partial(net.fit, *mine, 0.1, 3, BATCH, progress=False, comm=comm)
            times.append(timed(fit)[1] / (3 * STEPS))
    x, y = smooth_data(24_000, 20, 4)
    errors = [
        [
            dense((20, 64, 64, 4), seed=seed)
            .fit(
                *(a[world.rank : 20_000 : world.size] for a in (x, y)),
                None,
                5,
                comm=world,
                local_steps=steps,
            )
            .predict(x[20_000:])
            .mean
            - y[20_000:]
            for seed in range(3)
        ]
        for steps in LOCAL_STEPS
    ]
    alone, together = np.median(np.reshape(times, (-1, 2)), axis=0)
    rmse = np.sqrt(np.mean(np.square(errors), axis=(1, 2, 3))).tolist()
    return {"alone": alone, "together": together, "rmse": rmse, "rank": world.rank}


def launch() -> dict:
    command = ["mpiexec", "-n", "2", sys.executable, "-m", "mpi4py", __file__]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(session: Session) -> None:
    result = session.row("cluster", launch)
    alone, size = result["alone"], 8 * sum((a + 1) * b for a, b in pairwise(WIDTHS))
    print_header("MPI: 256-512-512-16, 256 rows a rank", "ranks", "ms a step", "efficiency, %")
    print_row("1, measured", 1e3 * alone, 100)
    print_row("2, measured", 1e3 * result["together"], 100 * alone / result["together"])
    for ranks in 64, 1024:
        step = alone + 4 * LATENCY * np.log2(ranks) + 2 * size / BANDWIDTH * (1 - 1 / ranks)
        print_row(f"{ranks:,}, a model", 1e3 * step, 100 * alone / step)
    print_header("Local steps on two ranks", "steps between merges", "test RMSE")
    for steps, rmse in zip(LOCAL_STEPS, result["rmse"], strict=True):
        print_row(str(steps), rmse)


if __name__ == "__main__" and (measured := on_each_rank()).pop("rank") == 0:
    print(json.dumps(measured))
