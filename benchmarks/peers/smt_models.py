"""SMT's models for fields, categories, fidelities and gradients, as its documentation sets them up.

Inputs are scaled to the unit cube. Each fit returns a function that gives the mean.
"""

import warnings
from collections.abc import Callable

import numpy as np

Array = np.ndarray
Mean = Callable[[Array], Array]
QUIET = {"print_global": False}


def _trained(model: object) -> Mean:
    with warnings.catch_warnings(action="ignore"):
        model.train()
    return lambda points: model.predict_values(points)[:, 0]


def pod(x: Array, y: Array) -> Mean:
    from smt.applications import PODI

    model = PODI()
    model.compute_pod(y.T, tol=0.9999, seed=0)
    model.set_training_values(x)
    _trained(model)
    return lambda points: model.predict_values(points).T


def mixed(x: Array, y: Array, counts: dict[int, int], whole: dict[int, int], kernel: str) -> Mean:
    """`counts` has each categorical column's number of levels, and `whole` each integer one's."""
    from smt.applications.mixed_integer import MixedIntegerKrigingModel
    from smt.design_space import CategoricalVariable, DesignSpace, FloatVariable, IntegerVariable
    from smt.surrogate_models import KRG, MixIntKernelType

    def variable(k: int) -> object:
        if k in counts:
            return CategoricalVariable([str(level) for level in range(counts[k])])
        return IntegerVariable(0, whole[k] - 1) if k in whole else FloatVariable(0, 1)

    space, kind = DesignSpace([variable(k) for k in range(x.shape[1])]), MixIntKernelType[kernel]
    kriging = KRG(
        design_space=space, categorical_kernel=kind, theta0=[0.1], hyper_opt="Cobyla", **QUIET
    )
    model = MixedIntegerKrigingModel(surrogate=kriging)
    model.set_training_values(x, y)
    return _trained(model)


def multi_fidelity(cheap: tuple[Array, Array], costly: tuple[Array, Array]) -> Mean:
    """The costly points are the last of the cheap ones."""
    from smt.applications import MFK

    model = MFK(theta0=[1.0] * cheap[0].shape[1], **QUIET)
    model.set_training_values(*cheap, name=0)
    model.set_training_values(*costly)
    return _trained(model)


def gradient_kriging(x: Array, y: Array, gradients: Array, n_comp: int) -> Mean:
    from smt.design_space import DesignSpace
    from smt.surrogate_models import GEKPLS

    space = DesignSpace(np.array([[0.0, 1.0]] * x.shape[1]))
    model = GEKPLS(
        design_space=space, theta0=[1e-2] * n_comp, n_comp=n_comp, extra_points=n_comp, **QUIET
    )
    model.set_training_values(x, y)
    for k in range(x.shape[1]):
        model.set_training_derivatives(x, gradients[:, [k]], k)
    return _trained(model)


def gradient_network(x: Array, y: Array, gradients: Array) -> Mean:
    from smt.surrogate_models import GENN

    options = {"alpha": 0.05, "lambd": 0.001, "is_backtracking": True, "is_normalize": True}
    model = GENN(hidden_layer_sizes=[12, 12], num_iterations=2000, seed=0, **options, **QUIET)
    model.load_data(x, y, gradients)
    return _trained(model)
