"""Trains one output's Gaussian processes: one of each covariance, blind to each fold in turn."""

import functools
import operator
from typing import final

import numpy as np

from tagi_cy._utils.types import Array, State
from tagi_cy.surrogate.data import Data, HeldOut, Job, Rows
from tagi_cy.surrogate.folds import Folds, all_but
from tagi_cy.surrogate.hyperparameters import Covariance, learn
from tagi_cy.surrogate.member import Finished, Member, Trainer, claimed_error
from tagi_cy.surrogate.process import MOST_ROWS, Process
from tagi_cy.surrogate.schedule import Rounds, each
from tagi_cy.surrogate.screening import Screen

MOST_INPUTS = 256


def fit_process(covariance: Covariance, rows: Rows, seed: int) -> tuple[Member, float]:
    """The member, and its noise."""
    screen = Screen.choose(rows, MOST_INPUTS)
    rows = screen.rows(rows)
    found = learn(covariance._replace(guided=rows.guided), rows)
    return screen.around(Process.conditioned(found, rows, seed)), found.noise(rows)


@final
class ProcessTrainer(Trainer):
    def __init__(self, covariances: list[Covariance]) -> None:
        self.covariances, self.n_candidates = covariances, len(covariances)

    def hold_out(self, data: Data, folds: Folds, job: Job) -> Rounds[HeldOut]:
        n, shards = len(data.x), job.shards
        training = [data.sample(all_but(f, n), MOST_ROWS, job.seed, shards) for f in folds]
        probes = data.probes(shards)
        points = [shards.stack(data.x[fold]) for fold in folds]

        def predict(covariance: Covariance, fold: int) -> State:
            member, noise = fit_process(covariance, training[fold], job.seed)
            claimed = claimed_error(member, noise, probes)
            return vars(HeldOut.of(*member.moments(points[fold]), noise, claimed))

        own, parts = [shards.own_part(len(fold)) for fold in folds], []
        # A round for each, so that they run beside as many of the networks' rounds.
        for covariance in self.covariances:
            task = functools.partial(predict, covariance)
            results = yield from each(task, range(len(folds)), shared=True)
            for result, mine in zip(results, own, strict=True):
                parts.append(HeldOut(**result).map(operator.itemgetter(mine)))
        shape = self.n_candidates, sum(map(len, folds)), 1
        return HeldOut.merge(parts, lambda arrays: np.concatenate(arrays).reshape(shape))

    def finish(self, data: Data, weights: Array, job: Job) -> Rounds[list[Finished]]:
        rows = data.sample(np.arange(len(data.x)), MOST_ROWS, job.seed, job.shards)
        probes = data.probes(job.shards)

        def complete(k: int) -> Finished:
            member, noise = fit_process(self.covariances[k], rows, job.seed)
            return Finished(member, k, claimed_error(member, noise, probes), noise)

        return (yield from each(complete, np.flatnonzero(weights[:, 0])[::-1].tolist()))
