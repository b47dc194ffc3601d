"""The studies of other libraries, on a model's vectorised mean over the unit cube.

Each takes its `effort` last, which doubles their points or generations.
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize, stats

Array = np.ndarray
Mean = Callable[[Array], Array]


def salib_groups(mean: Mean, groups: list[int], effort: int) -> Array:
    """The first-order and then the total indices of the first output."""
    from SALib.analyze.sobol import analyze
    from SALib.sample.sobol import sample

    problem = {"num_vars": len(groups), "names": [f"x{k}" for k in range(len(groups))]}
    problem |= {"bounds": [[0, 1]] * len(groups), "groups": [f"g{k}" for k in groups]}
    y = mean(sample(problem, 256 << effort, calc_second_order=False, seed=0))[:, 0]
    result = analyze(problem, y, calc_second_order=False, num_resamples=2, seed=0)
    return np.concatenate([result["S1"], result["ST"]])


def openturns_subsets(margin: Mean, width: int, effort: int) -> float:
    """The relative error of P(margin > 0) at 95%, as it estimates that itself."""
    import openturns as ot

    function = ot.PythonFunction(width, 1, func_sample=lambda x: margin(np.asarray(x))[:, None])
    inputs = ot.RandomVector(ot.JointDistribution([ot.Uniform(0, 1)] * width))
    event = ot.ThresholdEvent(ot.CompositeRandomVector(function, inputs), ot.Greater(), 0)
    algorithm = ot.SubsetSampling(event)
    algorithm.setMaximumOuterSampling(10)
    algorithm.setBlockSize(1000 << effort)
    algorithm.run()
    return 1.96 * algorithm.getResult().getCoefficientOfVariation()


def emcee_chains(log_density: Mean, start: Array, effort: int) -> Array:
    """(steps, walkers, X), under differential evolution's moves."""
    import emcee

    moves = [(emcee.moves.DEMove(), 0.9), (emcee.moves.DEMove(gamma0=1), 0.1)]
    sampler = emcee.EnsembleSampler(*start.shape, log_density, moves=moves, vectorize=True)
    sampler.run_mcmc(start, 64, thin_by=1 << effort)
    return sampler.get_chain()


def slsqp(columns: Mean, jacobian: Mean, width: int, effort: int) -> float:
    """The least of the first column while the second is at most zero, from several starts."""
    limit = {"type": "ineq", "fun": lambda x: -columns(x)[1], "jac": lambda x: -jacobian(x)[1]}
    results = [
        optimize.minimize(
            lambda x: columns(x)[0],
            start,
            jac=lambda x: jacobian(x)[0],
            method="SLSQP",
            bounds=[(0, 1)] * width,
            constraints=limit,
            tol=1e-9,
        )
        for start in stats.qmc.Sobol(width, seed=0).random(4 << effort)
    ]
    return min((r.fun for r in results if columns(r.x)[1] < 1e-6), default=np.inf)


def nsga(mean: Mean, width: int, effort: int) -> Array:
    """pymoo's front of 100 designs, for two outputs that are to be least."""
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core.problem import Problem
    from pymoo.optimize import minimize

    class Both(Problem):
        def _evaluate(self, x: Array, out: dict, *_: object, **__: object) -> None:
            out["F"] = mean(x)

    problem = Both(n_var=width, n_obj=2, xl=0, xu=1)
    return minimize(problem, NSGA2(pop_size=100), ("n_gen", 25 << effort), seed=0).F


def botorch_batch(x: Array, y: Array, count: int, front: bool) -> Array:
    """Runs for the least of the first output while the second is at most zero, or for the front
    of both."""
    import torch
    from botorch.acquisition.logei import qLogExpectedImprovement
    from botorch.acquisition.multi_objective.logei import qLogExpectedHypervolumeImprovement
    from botorch.acquisition.objective import GenericMCObjective
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from botorch.utils.multi_objective.box_decompositions.non_dominated import (
        FastNondominatedPartitioning,
    )
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(torch.tensor(x), gains := -torch.tensor(y))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    if front:
        corner = gains.min(dim=0).values
        boxes = FastNondominatedPartitioning(corner, gains)
        worth = qLogExpectedHypervolumeImprovement(model, corner, boxes)
    else:
        worth = qLogExpectedImprovement(
            model,
            gains[gains[:, 1] >= 0, 0].max(),
            objective=GenericMCObjective(lambda draws, **_: draws[..., 0]),
            constraints=[lambda draws: -draws[..., 1]],
        )
    bounds = torch.tensor([[0.0], [1.0]]).double().repeat(1, x.shape[1])
    return optimize_acqf(worth, bounds, count, 10, 512, sequential=True)[0].numpy()


def openturns_copula(table: Array) -> Array:
    """As many new rows, from smoothed marginals under a Gaussian copula."""
    import openturns as ot

    sample = ot.Sample(table)
    marginals = [ot.KernelSmoothing().build(sample[:, k]) for k in range(table.shape[1])]
    joint = ot.JointDistribution(marginals, ot.NormalCopulaFactory().build(sample))
    return np.asarray(joint.getSample(len(table)))


def botorch_blend(width: int, count: int) -> Array:
    """Shares that sum to one, by its hit-and-run sampler."""
    import torch
    from botorch.utils.sampling import get_polytope_samples

    bounds = torch.tensor([[0.0], [1.0]]).double().repeat(1, width)
    total = torch.arange(width), torch.ones(width).double(), 1.0
    return get_polytope_samples(count, bounds, equality_constraints=[total], seed=0).numpy()
