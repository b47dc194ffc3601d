"""scikit-learn estimators, for its pipelines, searches and cross-validation."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._classifier import Classifier
from tagi_cy._core.compile import dense_layers
from tagi_cy._network import Network
from tagi_cy._runtime.ranks import ALONE
from tagi_cy._utils.extras import import_extra
from tagi_cy._utils.types import Array
from tagi_cy.layers import ReLU
from tagi_cy.surrogate import Surrogate
from tagi_cy.surrogate.scaling import Scaling

base, utils, multiclass, validation = (
    import_extra(f"sklearn.{name}", "sklearn")
    for name in ("base", "utils", "utils.multiclass", "utils.validation")
)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(utils.check_random_state(random_state).randint(2**31))


def _rows(estimator: Any, x: ArrayLike) -> Array:
    validation.check_is_fitted(estimator)
    return np.asarray(validation.validate_data(estimator, x, reset=False))


class TAGIRegressor(base.MultiOutputMixin, base.RegressorMixin, base.BaseEstimator):  # type: ignore[misc,name-defined]
    """A `Surrogate`, which once fitted is `model_`. The settings are its own."""

    def __init__(
        self,
        posterior: Literal["auto", "full", "last_layer", "diagonal"] = "auto",
        *,
        hidden: Sequence[int] | None = None,
        members: int | None = None,
        iterations: int | None = None,
        heteroscedastic: bool | None = None,
        noise_std: float | None = None,
        random_state: Any = 0,
        n_threads: int | None = None,
    ) -> None:
        self.posterior, self.hidden, self.members = posterior, hidden, members
        self.iterations, self.heteroscedastic = iterations, heteroscedastic
        self.noise_std, self.random_state, self.n_threads = noise_std, random_state, n_threads

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        x, y = validation.validate_data(
            self, X, y, multi_output=True, y_numeric=True, ensure_min_samples=2
        )
        settings = self.get_params()
        noise_std, seed = settings.pop("noise_std"), _seed(settings.pop("random_state"))
        self.model_ = Surrogate(**settings, seed=seed).fit(x, y, noise_std, progress=False)
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The std is that of a new observation: epistemic variance and noise together."""
        x = _rows(self, X)
        if not return_std:
            return self.model_.predict_mean(x)
        p = self.model_.predict(x)
        return p.mean, p.std


class TAGIClassifier(base.ClassifierMixin, base.BaseEstimator):  # type: ignore[misc,name-defined]
    """A `Classifier` on a dense network and standardised inputs; once fitted it is `model_`."""

    def __init__(
        self,
        hidden: Sequence[int] = (64, 64),
        *,
        epochs: int = 20,
        batch_size: int = 16,
        random_state: Any = 0,
        n_threads: int | None = None,
    ) -> None:
        self.hidden, self.epochs, self.batch_size = hidden, epochs, batch_size
        self.random_state, self.n_threads = random_state, n_threads

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        x, labels = validation.validate_data(self, X, y)
        multiclass.check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y has one class, and a classifier needs two or more.")
        layers = dense_layers((x.shape[1], *self.hidden, len(classes)), ReLU())
        network = Network(layers, seed=_seed(self.random_state), n_threads=self.n_threads)
        scaling = Scaling.of(x, ALONE)
        model = Classifier(network).fit(
            scaling.standardise(x), codes, self.epochs, self.batch_size, progress=False
        )
        self.classes_, self.scaling_, self.model_ = classes, scaling, model
        return self

    def predict_proba(self, X: ArrayLike) -> Array:
        x = _rows(self, X)
        return self.model_.predict_proba(self.scaling_.standardise(x))

    def predict(self, X: ArrayLike) -> Any:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
