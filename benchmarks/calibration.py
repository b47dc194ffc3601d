"""The inputs' posterior: beside long MCMC on the simulator, and beside emcee's speed."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import solvers
from harness import Session, print_header, print_row, timed
from scipy import stats

import tagi_cy as tg

SEEDS = range(5)


class Problem(NamedTuple):
    """Under a uniform prior. If there are `settings`, the last input takes each in turn."""

    function: Callable[[np.ndarray], np.ndarray]
    ranges: list[tuple[float, float]]
    truth: list[float]
    noise: float
    runs: int
    settings: tuple[float, ...] = ()

    def outputs(self, function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
        rows = x
        if count := len(self.settings):
            rows = np.column_stack([x.repeat(count, axis=0), np.tile(self.settings, len(x))])
        return function(rows).reshape(len(x), -1)

    @property
    def measured(self) -> np.ndarray:
        y = self.outputs(self.function, np.array([self.truth]))[0]
        return y + self.noise * np.random.default_rng(0).normal(size=len(y))

    @property
    def prior(self) -> tg.Inputs:
        return tg.Inputs([stats.uniform(low, high - low) for low, high in self.ranges])

    def ours(self, model: object, seed: int) -> tg.Inference:
        fixed = {len(self.truth): self.settings} if self.settings else None
        return tg.infer_inputs(model, self.measured, self.prior, self.noise, fixed=fixed, seed=seed)

    def chain(self, function: Callable, start: np.ndarray, steps: int, jumps: bool) -> object:
        """With `jumps`, by differential evolution, some of whose steps go between modes."""
        import emcee

        (low, high), y = np.transpose(self.ranges[: len(self.truth)]), self.measured

        def log_density(x: np.ndarray) -> np.ndarray:
            misfit = np.sum((self.outputs(function, x.clip(low, high)) - y) ** 2, axis=1)
            inside = np.all((low < x) & (x < high), axis=1)
            return np.where(inside, -misfit / (2 * self.noise**2), -np.inf)

        moves = (
            [(emcee.moves.DEMove(), 0.8), (emcee.moves.DEMove(gamma0=1), 0.2)] if jumps else None
        )
        sampler = emcee.EnsembleSampler(*start.shape, log_density, moves=moves, vectorize=True)
        sampler.random_state = np.random.RandomState(0).get_state()
        sampler.run_mcmc(start, steps)
        return sampler


def tablet(x: np.ndarray) -> np.ndarray:
    """A drug's concentration at eight times. Uptake and removal can nearly trade places."""
    uptake, removal, volume = x.T

    def rates(t: float, gut: np.ndarray, blood: np.ndarray) -> list:
        return [-uptake * gut, uptake * gut / volume - removal * blood]

    return solvers.march(rates, [50 + 0 * uptake, 0], 8, 32)[3::4, 1].T


def epidemic(x: np.ndarray) -> np.ndarray:
    """The infectious share at six times."""
    contact, onset, recovery, first = x.T

    def rates(t: float, well: np.ndarray, latent: np.ndarray, ill: np.ndarray) -> list:
        new = contact * well * ill
        return [-new, new - onset * latent, onset * latent - recovery * ill]

    return solvers.march(rates, [1 - first, 0, first], 60, 48)[7::8, 2].T


def cooling(x: np.ndarray) -> np.ndarray:
    """A radiating part's temperature at the time that the last input gives."""
    start, convection, glow, room, time = x.T

    def rates(t: float, u: np.ndarray) -> list:
        return [convection * (room - u) + 1e-10 * glow * (room**4 - u**4)]

    return solvers.march(rates, [start], time, 24)[-1, 0]


def fin(x: np.ndarray) -> np.ndarray:
    return solvers.fin.solve(*x.T)


PROBLEMS = {
    "A sum near its greatest value": Problem(
        lambda x: x.sum(1), [(0, 1)] * 2, [0.99] * 2, 0.02, 30
    ),
    "A drug's curve, two modes": Problem(
        tablet, [(0.2, 1.2), (0.2, 1.2), (3, 15)], [0.9, 0.35, 11], 0.04, 250
    ),
    "An epidemic's curve": Problem(
        epidemic,
        [(0.4, 0.9), (0.2, 0.5), (0.1, 0.25), (0.002, 0.02)],
        [0.6, 0.3, 0.15, 0.01],
        0.01,
        200,
    ),
    "Cooling, at five settings": Problem(
        cooling,
        [(700, 1000), (0.02, 0.2), (0.2, 2), (280, 320), (1, 20)],
        [850, 0.08, 1, 295],
        5,
        200,
        (1, 3, 6, 12, 20),
    ),
    "One measurement of a fin": Problem(
        fin,
        list(zip(solvers.fin.low, solvers.fin.high, strict=True)),
        [80, 30, 0.5, 600, 0.08, 0.002],
        50,
        200,
    ),
}


def summary(samples: np.ndarray) -> list:
    """The means, the stds, and the share in which the first input is above the second."""
    return [*samples.mean(axis=0), *samples.std(axis=0), np.mean(samples[:, 0] > samples[:, 1])]


def reference(problem: Problem) -> list:
    """From the prior. The first half of the chains is dropped."""
    start = problem.prior.sample(256, "random")[:, : len(problem.truth)]
    return summary(
        problem.chain(problem.function, start, 8000, True).get_chain(discard=4000, flat=True)
    )


def errors(problem: Problem, model: object, truth: np.ndarray) -> list[float]:
    """The worst over the seeds: of a mean or a std, in true stds, and of that share."""
    width = len(problem.truth)
    found = [summary(problem.ours(model, seed).samples[:, :width]) for seed in SEEDS]
    misses = abs(np.array(found) - truth).max(axis=0)
    return [np.max(misses[:-1] / np.tile(truth[width:-1], 2)), misses[-1]]


def rates(problem: Problem, model: tg.Surrogate) -> list[float]:
    """Effective samples a second. emcee gets the surrogate's mean alone, a start within the
    posterior, and the best of two ensembles and two kinds of move."""
    result, seconds = timed(functools.partial(problem.ours, model, 0))
    peers, start = [], np.unique(result.samples[:, : len(problem.truth)], axis=0)
    for walkers, jumps in (64, False), (64, True), (512, False), (512, True):
        some = np.random.default_rng(0).permutation(start)[:walkers]
        sampler, time = timed(
            functools.partial(problem.chain, model.predict_mean, some, 1000, jumps)
        )
        peers.append(1000 * walkers / sampler.get_autocorr_time(tol=0).max() / time)
    return [result.effective_size / seconds, max(peers)]


def measure(problem: Problem, truth: list) -> list[float]:
    x = problem.prior.sample(problem.runs)
    model = tg.Surrogate().fit(x, problem.function(x))
    own, fitted = (errors(problem, each, np.array(truth)) for each in (problem.function, model))
    return [own[0], fitted[0], max(own[1], fitted[1]), *rates(problem, model)]


def main(session: Session) -> None:
    if session.quick:
        return
    warnings.simplefilter("ignore", tg.ReliabilityWarning)
    columns = "error on the simulator", "on a surrogate", "of a weight", "ours a second", "emcee"
    print_header("Posteriors", "problem, runs", *columns, "x emcee")
    for name, problem in PROBLEMS.items():
        truth = session.row(f"posterior-{name}", functools.partial(reference, problem), True)
        row = session.row(f"posterior-{name}", functools.partial(measure, problem, truth))
        misses = (f"{value:.3f}" for value in row[:3])
        print_row(f"{name}, {problem.runs}", *misses, *row[3:], row[3] / row[4])
