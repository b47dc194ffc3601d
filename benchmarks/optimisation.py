"""Bayesian optimisation beside BoTorch: the regret after the same runs, and the time."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from harness import Session, isolated, print_header, print_row, timed
from scipy import stats

import tagi_cy as tg

SEEDS = range(10)
LEAST_REGRET = 1e-6  # of the objective's std, below which two answers count as equal


class Problem(NamedTuple):
    """On the unit cube. Outputs after the first must be at most zero."""

    function: Callable[[np.ndarray], np.ndarray]
    width: int
    least: float
    suggested: int

    def first_design(self, seed: int) -> np.ndarray:
        return stats.qmc.LatinHypercube(self.width, rng=seed).random(3 * self.width + 2)

    def outputs(self, x: np.ndarray) -> np.ndarray:
        return self.function(x).reshape(len(x), -1)

    def regret(self, y: np.ndarray) -> float:
        """With no feasible run, it is that of the worst run."""
        values = np.where(np.all(y[:, 1:] <= 0, axis=1), y[:, 0], y[:, 0].max())
        spread = self.outputs(np.random.default_rng(0).random((4096, self.width)))[:, 0].std()
        return max(float(values.min() - self.least), LEAST_REGRET * spread)


def branin(u: np.ndarray) -> np.ndarray:
    a, b = 15 * u[:, 0] - 5, 15 * u[:, 1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann(u: np.ndarray) -> np.ndarray:
    rates = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    squares = (u[:, None] - 1e-4 * np.array(centres)) ** 2
    return -np.exp(-np.sum(rates * squares, axis=2)) @ [1, 1.2, 3, 3.2]


def ackley(u: np.ndarray) -> np.ndarray:
    x = 15 * u - 5
    cone = 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2, axis=1)))
    return 20 + np.e - cone - np.exp(np.cos(2 * np.pi * x).mean(axis=1))


def gramacy(u: np.ndarray) -> np.ndarray:
    a, b = u.T
    wave = 1.5 - a - 2 * b - 0.5 * np.sin(2 * np.pi * (a**2 - 2 * b))
    return np.column_stack([a + b, wave, a**2 + b**2 - 1.5])


def predators(u: np.ndarray) -> np.ndarray:
    """The squared misfit of Lotka and Volterra's equations to a history of their own."""
    rates = 0.5 + np.vstack([u, [0.62, 0.27, 0.41, 0.78]]).T

    def slope(y: np.ndarray) -> np.ndarray:
        return y * [rates[0] - rates[1] * y[1], rates[2] * y[0] - rates[3]]

    y, misfit = np.ones((2, len(u) + 1)) * [[2], [1]], 0
    for _ in range(120):
        y = y + 0.05 * slope(y + 0.025 * slope(y))
        misfit += np.sum((y[:, :-1] - y[:, -1:]) ** 2, axis=0) / 120
    return misfit


def styblinski_tang(u: np.ndarray) -> np.ndarray:
    x = 10 * u - 5
    return np.sum(x**4 - 16 * x**2 + 5 * x, axis=1) / 2


def levy(u: np.ndarray) -> np.ndarray:
    w = 1 + (20 * u - 11) / 4
    inner = (w[:, :-1] - 1) ** 2 * (1 + 10 * np.sin(np.pi * w[:, :-1] + 1) ** 2)
    last = (w[:, -1] - 1) ** 2 * (1 + np.sin(2 * np.pi * w[:, -1]) ** 2)
    return np.sin(np.pi * w[:, 0]) ** 2 + inner.sum(axis=1) + last


def cantilever(u: np.ndarray) -> np.ndarray:
    x = 2 + 8 * u
    return np.column_stack([0.0624 * x.sum(axis=1), x**-3.0 @ [61, 37, 19, 7, 1] - 1])


TUNED = {
    "Branin": Problem(branin, 2, 0.39788735773, 24),
    "Gramacy, constrained": Problem(gramacy, 2, 0.59978805, 24),
    "Ackley": Problem(ackley, 5, 0, 40),
    "Hartmann": Problem(hartmann, 6, -3.322368011, 40),
}
HELD_OUT = {
    "Styblinski-Tang": Problem(styblinski_tang, 3, -117.49849711, 30),
    "Predators' misfit": Problem(predators, 4, 0, 30),
    "Cantilever, constrained": Problem(cantilever, 5, 1.33995636, 30),
    "Levy": Problem(levy, 10, 0, 40),
}
PROBLEMS = TUNED | HELD_OUT


def ours(problem: Problem, seed: int) -> float:
    warnings.simplefilter("ignore", tg.ReliabilityWarning)
    inputs, x = tg.Inputs([stats.uniform()] * problem.width), problem.first_design(seed)
    model = tg.Surrogate().fit(x, y := problem.outputs(x))
    limits = dict.fromkeys(range(1, y.shape[1]), (None, 0))
    for step in range(problem.suggested):
        x = tg.suggest(model, inputs, goal="minimum", output=0, constraints=limits)
        y = np.vstack([y, problem.outputs(x)])
        if step + 1 < problem.suggested:
            model.update(x, y[-1:])
    return problem.regret(y)


def botorch(problem: Problem, seed: int) -> float:
    """Its default model and log expected improvement, as in its own tutorials."""
    import torch
    from botorch.acquisition import analytic
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warnings.simplefilter("ignore")
    torch.manual_seed(seed)
    y = problem.outputs(x := problem.first_design(seed))
    bounds = torch.tensor([[0.0], [1.0]]).double().repeat(1, problem.width)
    limits = dict.fromkeys(range(1, y.shape[1]), (None, 0.0))
    for _ in range(problem.suggested):
        model = SingleTaskGP(torch.tensor(x), torch.tensor(y))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        best = np.where(np.all(y[:, 1:] <= 0, axis=1), y[:, 0], y[:, 0].max()).min()
        worth = (
            analytic.LogConstrainedExpectedImprovement(model, best, 0, limits, maximize=False)
            if limits
            else analytic.LogExpectedImprovement(model, best, maximize=False)
        )
        new = optimize_acqf(worth, bounds, q=1, num_restarts=10, raw_samples=512)[0].numpy()
        x, y = np.vstack([x, new]), np.vstack([y, problem.outputs(new)])
    return problem.regret(y)


def regrets(loop: Callable[[Problem, int], float], name: str) -> list[float]:
    return [loop(PROBLEMS[name], seed) for seed in SEEDS]


def seconds(name: str) -> list[float]:
    """Of one seed, after a short loop that pays for the imports."""
    problem, times = PROBLEMS[name], []
    for loop in ours, botorch:
        loop(problem._replace(suggested=1), 0)
        times.append(timed(functools.partial(loop, problem, 0))[1])
    return times


def main(session: Session) -> None:
    if session.quick:
        return
    columns = "inputs", "runs", "ours", "BoTorch", "ours, worst", "BoTorch, worst", "x its speed"
    print_header("Median regret over ten seeds", "problem", *columns)
    ratios = []
    for name, problem in PROBLEMS.items():
        own, peer = (
            session.row(
                f"regret-{loop.__name__}-{name}",
                functools.partial(isolated, 1, regrets, loop, name),
                loop is botorch,
            )
            for loop in (ours, botorch)
        )
        times = session.row(f"regret-seconds-{name}", functools.partial(seconds, name))
        ratios.append([np.median(own) / np.median(peer), times[1] / times[0]])
        runs = f"{3 * problem.width + 2} + {problem.suggested}"
        figures = (f"{f(each):.2g}" for f in (np.median, np.max) for each in (own, peer))
        print_row(name, str(problem.width), runs, *figures, ratios[-1][1])
    for title, part in ("all", ratios), ("held out", ratios[len(TUNED) :]):
        regret, speed = stats.gmean(part)
        print(f"Geometric means, {title}: {regret:.2f}x its regret, at {speed:.2f}x its speed.")
