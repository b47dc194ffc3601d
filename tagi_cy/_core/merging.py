"""Local steps: each rank conditions its own copy of the posterior, and the copies are merged."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tagi_cy._core.layered import TrainingSettings
from tagi_cy._runtime.ranks import ALONE, Ranks
from tagi_cy._utils.types import Array


def merge(
    mean: Array, var: Array, old_mean: Array, old_var: Array, share: float, ranks: Ranks
) -> None:
    """The ranks' gains in precision add, as their rows are different ones. Their moves of the
    mean are averaged, by precision: each has already fitted what their rows have in common, and
    the product of the Gaussians would fit that once for every rank."""
    learns = old_var > 0
    ratio = np.divide(old_var, var, out=np.ones(len(var)), where=learns)
    sums = np.stack([share * ratio * (mean - old_mean), share * ratio, ratio - 1])
    move, weight, gain = ranks.total(sums)
    mean[:] = old_mean + move / weight
    var[:] = np.maximum(old_var / (1 + gain), learns * np.finfo(var.dtype).tiny * 1e8)


def local_epoch(
    settings: TrainingSettings,
    train: Callable[[TrainingSettings, Array], None],
    posterior: tuple[Array, Array, Array],
    rng: np.random.Generator,
) -> Array:
    """One epoch, in rounds. `posterior` has the means, the variances and the noise levels, which
    `train` changes. Returns the sums of squared residuals."""
    runs, ranks, (mean, var, noise) = settings.runs, settings.runs.ranks, posterior
    order = rng.permutation(runs.n_used if runs.rows is None else runs.rows).astype(np.int64)
    size, total = settings.batch_size * settings.local_steps, np.zeros(len(noise))
    for first in range(0, runs.counts.max(), size):
        counts, old = (runs.counts - first).clip(0, size), (mean.copy(), var.copy())
        mine = replace(runs, rows=order[first : first + size], counts=counts[[ranks.rank]])
        part = TrainingSettings(
            replace(mine, ranks=ALONE), settings.batch_size, 1, settings.n_threads, False
        )
        errors = np.zeros((1, len(noise)))
        ranks.together(functools.partial(train, part, errors))
        share = counts[ranks.rank] / counts.sum()
        merge(mean, var, *old, share, ranks)
        noise[:] = ranks.total(share * noise)
        total += errors[0]
        settings.report(int(runs.counts.clip(0, first + size).sum()))
    return ranks.total(total)
