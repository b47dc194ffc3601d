"""scikit-learn's multilayer perceptrons, with the steps that usually stand around them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tagi_cy import layers
from tagi_cy._network import Network
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy.interop._agreement import verified
from tagi_cy.interop._path import UnsupportedError
from tagi_cy.interop._tensor import Tensor

ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh", "logistic": "Sigmoid", "exp": "Exp"}
ACTIVATIONS |= {"softmax": "Softmax"}
SCALERS = "StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler"


def _scaling(scaler: Any) -> tuple[Array, Array]:
    """The scale and the shift that it applies."""
    if hasattr(scaler, "min_"):
        return scaler.scale_, scaler.min_
    scale = 1 / (np.ones(1) if scaler.scale_ is None else scaler.scale_)
    centre = (
        scaler.mean_ if getattr(scaler, "with_mean", False) else getattr(scaler, "center_", None)
    )
    return scale, -scale * (0 if centre is None else centre)


def _function(function: Callable[[Array], Any], x: Tensor, name: str) -> Tensor:
    """One that is a + b z or a + b exp(c z) in each column, as four of its values tell."""
    with np.errstate(all="ignore"):
        values = np.asarray(function(np.arange(4.0)[:, None].repeat(x.size, 1)), float)
        steps = np.diff(values, axis=0)
        ratio = steps[1] / steps[0]
    if values.shape == (4, x.size) and np.allclose(steps[2], ratio * steps[1], 1e-9, 0):
        if np.allclose(ratio, 1, 1e-9, 0):
            return x.affine(steps[0], values[0])
        if (ratio > 0).all():
            size = steps[0] / (ratio - 1)
            offset = np.where(abs(values[0] - size) > 1e-12 * abs(size), values[0] - size, 0)
            return x.affine(np.log(ratio)).activated(layers.Exp()).affine(size, offset)
    raise UnsupportedError(name)


def _transformed(step: Any, x: Tensor, inverse: bool) -> Tensor:
    kind = type(step).__name__
    if kind == "PCA":
        axes = step.components_.astype(float)
        stds = np.sqrt(step.explained_variance_)[:, None] if step.whiten else 1
        if inverse:
            return x.dense((axes * stds).T, step.mean_)
        return x.affine(1, -step.mean_).dense(axes / stds)
    if kind == "FunctionTransformer":
        return _function(step.inverse_transform if inverse else step.transform, x, repr(step))
    if kind not in SCALERS or getattr(step, "clip", False):
        raise UnsupportedError(repr(step))
    scale, shift = _scaling(step)
    return x.affine(1 / scale, -shift / scale) if inverse else x.affine(scale, shift)


def _through(model: Any, x: Tensor, inverse: bool = False) -> Tensor:
    if model is None or model == "passthrough":
        return x
    if hasattr(model, "best_estimator_"):
        return _through(model.best_estimator_, x)
    if hasattr(model, "steps"):
        for _, step in model.steps[:: -1 if inverse else 1]:
            x = _through(step, x, inverse)
        return x
    if hasattr(model, "regressor_"):
        return _through(model.transformer_, _through(model.regressor_, x), True)
    if not hasattr(model, "coefs_"):
        return _transformed(model, x, inverse)
    names = [model.activation] * (len(model.coefs_) - 1) + [model.out_activation_]
    for weights, biases, name in zip(model.coefs_, model.intercepts_, names, strict=True):
        if name not in (*ACTIVATIONS, "identity"):
            raise UnsupportedError(f"the activation {name!r}")
        x = x.dense(weights.T.astype(float), biases)
        x = x.activated(layers.KINDS[ACTIVATIONS[name]]()) if name in ACTIVATIONS else x
    return x


def _first_step(model: Any) -> Any:
    if hasattr(model, "best_estimator_"):
        return _first_step(model.best_estimator_)
    steps = (_first_step(step) for _, step in getattr(model, "steps", []) if hasattr(step, "fit"))
    return next(steps, model)


def from_sklearn(model: Any) -> Network:
    """The network that a fitted `MLPRegressor` or `MLPClassifier` is.

    Parameters
    ----------
    model : estimator
        It may stand in a fitted search, in a `Pipeline` with linear scalers and `PCA`, and in a
        `TransformedTargetRegressor` with those or a logarithm.

    Returns
    -------
    Network
        In float64, with no variances. A classifier's outputs are its classes' probabilities, or for
        two classes the second one's.

    Raises
    ------
    ValueError
        If a step has no layer here, or the two differ on seeded points.

    Examples
    --------
    >>> from sklearn.neural_network import MLPRegressor
    >>> x = np.linspace(0, 1, 20)[:, None]
    >>> mlp = MLPRegressor(hidden_layer_sizes=8, solver="lbfgs", tol=0.1, random_state=0)
    >>> tg.from_sklearn(mlp.fit(x, x[:, 0] ** 2)).layers
    (Linear(1, 8), ReLU(), Linear(8, 1))
    """
    import_extra("sklearn.utils.validation", "sklearn").check_is_fitted(model)
    first = _first_step(model)

    def source(x: Array) -> Any:
        if not hasattr(model, "predict_proba"):
            return model.predict(x) if hasattr(model, "predict") else model.transform(x)
        return model.predict_proba(x)[:, -network.n_outputs :]

    with warnings.catch_warnings(action="ignore"):  # of arrays that have no column names
        network = _through(model, Tensor.input((1, first.n_features_in_))).network(1)
        verified(network, source, np.float64)
    names = getattr(first, "feature_names_in_", None)
    network._columns = replace(
        network._columns,
        input_names=None if names is None else tuple(map(str, names)),
        flat=network.n_outputs == 1,
    )
    return network
