"""Tempered sequential Monte Carlo under a standard normal prior (Del Moral, Doucet and Jasra).

The likelihood's power rises from 0 to 1 in steps that each halve the effective number of
particles. After each, they are resampled and moved by Metropolis' rule, all in one batch. The
proposals follow a mixture fitted to them, so they jump between modes and run along ridges.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tagi_cy._utils.types import Array
from tagi_cy.studies._mixture import Mixture
from tagi_cy.studies._sampling import resampled

MOST_STAGES, MOST_MOVES, MOST_STEPS, MOST_KEPT = 120, 24, 400, 32
TRAVEL = 0.7  # of an independent draw's squared distance, that a stage's moves should cover
LEAST_TRAVEL = 0.02


class Chains(NamedTuple):
    states: Array  # (steps, chains, D + 3): u, the log prior weight, the log likelihood, and χ²
    power: float  # below one if the posterior was too thin to follow
    mixture: Mixture


def effective_share(logs: Array) -> float:
    weights = np.exp(logs - logs.max())
    return float(weights.mean() ** 2 / np.mean(weights**2))


def effective_size(values: Array) -> float:
    """Of chains (steps, chains, D), from the scatter of their own averages, for the worst of the
    coordinates' means and variances."""
    moves = values - values.mean(axis=(0, 1))
    sizes = [
        (each.var(axis=(0, 1)) + 1e-300) / (each.mean(axis=0).var(axis=0) + 1e-300 / len(each))
        for each in (moves, moves**2)
    ]
    return float(values.shape[1] * min(np.min(sizes), len(values)))


class Sampler:
    """`evaluate` gives the last three columns of `Chains.states` at points u. `start` is a
    Gaussian near the posterior, which stays among the proposals."""

    def __init__(
        self, evaluate: Callable[[Array], Array], start: Mixture | None, rng: np.random.Generator
    ) -> None:
        self.evaluate, self.start, self.rng = evaluate, start, rng
        self.power, self.stride, self.jumps = 0.0, 0.5, 0.5

    def _next_power(self, likelihoods: Array, logs: Array) -> float:
        least, low, high = effective_share(logs) / 2, -700.0, np.log(1 - self.power)
        if effective_share(logs + (1 - self.power) * likelihoods) >= least:
            return 1.0
        for _ in range(14):
            middle = (low + high) / 2
            enough = effective_share(logs + np.exp(middle) * likelihoods) >= least
            low, high = (middle, high) if enough else (low, middle)
        return self.power + float(np.exp(high))

    def _proposal(self, fitted: Mixture) -> Mixture:
        """With wider copies, so that no point in a tail is stuck there."""
        mixture = fitted.with_tails()
        return mixture.beside(self.start, 0.02) if self.start and self.power == 1 else mixture

    def _walk(self, states: Array, mixture: Mixture) -> Iterator[tuple[Array, float]]:
        """The states after each move, and how far they have travelled."""
        rng, travel = self.rng, 0.0

        def ratio(states: Array) -> tuple[Array, Array]:
            logs, parts = mixture.density(u := states[:, :-3])
            target = states[:, -3] + self.power * states[:, -2] - np.einsum("nd,nd->n", u, u) / 2
            return target - logs, parts

        ratios, parts = ratio(states)
        while True:
            jumps = rng.random(len(states)) < self.jumps
            strides = np.where(jumps, 1, self.stride)
            u = mixture.moved(states[:, :-3], parts, strides, rng)
            trial_ratios, trial_parts = ratio(trials := np.hstack([u, self.evaluate(u)]))
            taken = trial_ratios > ratios - rng.exponential(size=len(states))
            states = np.where(taken[:, None], trials, states)
            ratios, parts = (
                np.where(taken, trial_ratios, ratios),
                np.where(taken, trial_parts, parts),
            )
            travel += np.mean(taken * (1 - np.sqrt(1 - strides**2)))
            self.stride = min(self.stride * np.exp(2 * (taken[~jumps].mean() - 0.35)), 0.99)
            self.jumps = np.clip(4 * taken[jumps].mean(), 0.1, 0.9)
            yield states, travel

    def run(self, u: Array, size: int, report: Callable[[float], None]) -> Chains:
        """From prior points u, to chains whose effective size is at least that."""
        states, rng = np.hstack([u, self.evaluate(u)]), self.rng
        logs = states[:, -3].copy()
        if logs.max() == -np.inf:
            raise ValueError("The simulator fails at all the likely inputs under these settings.")
        for stage in range(MOST_STAGES):
            power = self._next_power(states[:, -2], logs)
            logs, self.power = logs + (power - self.power) * states[:, -2], power
            fitted = Mixture.fit(states[:, :-3], np.exp(logs - logs.max()), rng)
            walk = self._walk(states[resampled(logs, len(u), rng)], self._proposal(fitted))
            for states, travel in itertools.islice(walk, MOST_MOVES):  # noqa: B007
                if travel > TRAVEL:
                    break
            logs = np.zeros(len(u))
            report(0.6 * (stage + 1) / (stage + 8))
            if power == 1 or travel < LEAST_TRAVEL:
                break
        fitted = Mixture.fit(states[:, :-3], np.ones(len(u)), rng)
        kept, every = [states], 1
        walk = self._walk(states, self._proposal(fitted))
        for step, (states, _) in enumerate(itertools.islice(walk, MOST_STEPS), 1):
            if step % every:
                continue
            kept.append(states)
            if len(kept) * len(u) >= size:
                report(0.6 + 0.4 * (reached := effective_size(np.array(kept)[..., :-3])) / size)
                if reached >= size:
                    break
            if len(kept) > max(MOST_KEPT, 4 * size / len(u)):
                kept, every = kept[::2], 2 * every
        return Chains(np.array(kept), self.power, fitted)
