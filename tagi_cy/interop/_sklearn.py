from dataclasses import replace
from typing import Any

import numpy as np

from tagi_cy._network import Network
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy.interop._path import Path, UnsupportedError
from tagi_cy.layers import Layer, ReLU, Sigmoid, Tanh

ACTIVATIONS: dict[str, type[Layer]] = {"relu": ReLU, "tanh": Tanh, "logistic": Sigmoid}
SCALERS = "StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler"


def _scaling(scaler: Any) -> tuple[Array, Array]:
    """The scale and the shift that it applies."""
    if type(scaler).__name__ not in SCALERS or getattr(scaler, "clip", False):
        raise UnsupportedError(repr(scaler))
    if hasattr(scaler, "min_"):
        return scaler.scale_, scaler.min_
    scale = 1 / (np.ones(1) if scaler.scale_ is None else scaler.scale_)
    centre = (
        scaler.mean_ if getattr(scaler, "with_mean", False) else getattr(scaler, "center_", None)
    )
    return scale, -scale * (0 if centre is None else centre)


def _through(model: Any, path: Path) -> Path:
    if model is None or model == "passthrough":
        return path
    if hasattr(model, "steps"):
        for _, step in model.steps:
            path = _through(step, path)
        return path
    if hasattr(model, "regressor_"):
        path = _through(model.regressor_, path)
        if model.transformer is None and model.func is None:
            return path
        scale, shift = _scaling(model.transformer_)
        return path.affine(1 / scale, -shift / scale)
    if not hasattr(model, "coefs_"):
        return path.affine(*_scaling(model))
    names = [model.activation] * (len(model.coefs_) - 1) + [model.out_activation_]
    for weights, biases, name in zip(model.coefs_, model.intercepts_, names, strict=True):
        if name not in (*ACTIVATIONS, "identity"):
            raise UnsupportedError(f"the activation {name!r}")
        path = path.dense(weights.T.astype(float), biases)
        path = path.then(ACTIVATIONS[name]()) if name in ACTIVATIONS else path
    return path


def from_sklearn(model: Any) -> Network:
    """From a fitted MLPRegressor, which may stand in a Pipeline or a TransformedTargetRegressor
    with linear scalers. An MLPClassifier of two classes gives the second one's probability."""
    import_extra("sklearn.utils.validation", "sklearn").check_is_fitted(model)
    steps = [step for _, step in getattr(model, "steps", [("", model)]) if hasattr(step, "fit")]
    network = _through(model, Path((steps[0].n_features_in_,))).network()
    names = getattr(steps[0], "feature_names_in_", None)
    network._columns = replace(
        network._columns,
        input_names=None if names is None else tuple(map(str, names)),
        flat=network.n_outputs == 1,
    )
    return network
