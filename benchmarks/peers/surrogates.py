"""Kriging and sparse polynomial chaos. Each fit returns a function giving mean and std."""

import warnings
from collections.abc import Callable

import numpy as np

Predictor = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def sklearn_kriging(x: np.ndarray, y: np.ndarray, nuggets: tuple = (1e-3, 0.1)) -> Predictor:
    """One length for each standardised input and a learned nugget, with wide bounds. The search
    can collapse to pure noise, so it starts from each nugget and keeps the better."""
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    centre, scale = x.mean(axis=0), x.std(axis=0)
    lengths = kernels.RBF(np.full(x.shape[1], np.sqrt(x.shape[1])), (1e-2, 1e5))
    signal = kernels.ConstantKernel(1, (1e-3, 1e7)) * lengths
    with warnings.catch_warnings(action="ignore"):
        fits = [
            GaussianProcessRegressor(
                signal + kernels.WhiteKernel(nugget, (1e-12, 1)), normalize_y=True
            ).fit((x - centre) / scale, y)
            for nugget in nuggets
        ]
    model = max(fits, key=lambda fit: fit.log_marginal_likelihood_value_)
    return lambda points: model.predict((points - centre) / scale, return_std=True)


def smt_kriging(x: np.ndarray, y: np.ndarray) -> Predictor:
    from smt.surrogate_models import KRG

    model = KRG(print_global=False)
    model.set_training_values(x, y)
    with warnings.catch_warnings(action="ignore"):
        model.train()

    def predict(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return model.predict_values(points).ravel(), model.predict_variances(points).ravel() ** 0.5

    return predict


def sparse_chaos(x: np.ndarray, y: np.ndarray, true_marginals: list) -> Predictor:
    """Least-angle regression on Legendre polynomials of the uniform inputs and Hermite ones of
    the others' normal scores, at the degree with the least corrected leave-one-out error."""
    import openturns as ot
    from scipy.special import ndtri

    ot.Log.Show(ot.Log.NONE)
    uniform = np.array([marginal.distribution == "uniform" for marginal in true_marginals])

    def standard(points: np.ndarray) -> np.ndarray:
        u = np.transpose(
            [m.cdf(column) for m, column in zip(true_marginals, points.T, strict=True)]
        )
        return np.where(uniform, 2 * u - 1, ndtri(u.clip(1e-12, 1 - 1e-12)))

    z, marginals = standard(x), [ot.Uniform() if flat else ot.Normal() for flat in uniform]
    terms = ot.HyperbolicAnisotropicEnumerateFunction(x.shape[1], 0.75)
    families = [ot.StandardDistributionPolynomialFactory(marginal) for marginal in marginals]
    basis = ot.OrthogonalProductPolynomialFactory(families, terms)
    selection = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
    results = []
    for degree in range(2, 15, 2):
        size = terms.getBasisSizeFromTotalDegree(degree)
        if results and size > 1500:
            break
        algorithm = ot.FunctionalChaosAlgorithm(
            z,
            y[:, None],
            ot.JointDistribution(marginals),
            ot.FixedStrategy(basis, size),
            ot.LeastSquaresStrategy(selection),
        )
        algorithm.run()
        results.append(algorithm.getResult())
    model = min(results, key=lambda result: min(result.getErrorHistory())).getMetaModel()
    return lambda points: (np.ravel(model(standard(points))), np.zeros(len(points)))


def sklearn_with_failures(x: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The mean of Kriging on the runs that worked. Where they fail is left to a later study."""
    model = sklearn_kriging(x[~np.isnan(y)], y[~np.isnan(y)])
    return lambda points: model(points)[0]
