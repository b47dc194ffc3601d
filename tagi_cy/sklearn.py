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
    """A `Surrogate` as a scikit-learn estimator.

    Parameters
    ----------
    posterior, hidden, members, iterations, heteroscedastic
        As for `Surrogate`.
    noise_std : float, optional
        The observations' noise. By default it is learned.
    random_state : int, RandomState or None, default 0
        Gives the model's seed.
    n_threads : int, optional
        The most threads to use.

    Attributes
    ----------
    model_ : Surrogate
        The fitted model, for the studies.

    Examples
    --------
    >>> x = np.linspace(0, 3, 12)[:, None]
    >>> tg.sklearn.TAGIRegressor().fit(x, 100 * np.sin(x[:, 0])).predict([[1.0]]).round()
    array([84.])
    """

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
        """Fit a new surrogate.

        Parameters
        ----------
        X : array_like of shape (n, X)
            The inputs, in any units.
        y : array_like of shape (n,) or (n, Y)
            The outputs.

        Returns
        -------
        self
        """
        x, y = validation.validate_data(
            self, X, y, multi_output=True, y_numeric=True, ensure_min_samples=2
        )
        settings = self.get_params()
        noise_std, seed = settings.pop("noise_std"), _seed(settings.pop("random_state"))
        self.model_ = Surrogate(**settings, seed=seed).fit(x, y, noise_std, progress=False)
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Predict the outputs.

        Parameters
        ----------
        X : array_like of shape (n, X)
            The inputs, in any units.
        return_std : bool, default False
            Whether to add the std of a new observation, which has the noise too.

        Returns
        -------
        ndarray, or a pair of them
        """
        x = _rows(self, X)
        if not return_std:
            return self.model_.predict_mean(x)
        p = self.model_.predict(x)
        return p.mean, p.std


class TAGIClassifier(base.ClassifierMixin, base.BaseEstimator):  # type: ignore[misc,name-defined]
    """A `Classifier` on a dense network and standardised inputs, as a scikit-learn estimator.

    Parameters
    ----------
    hidden : tuple of int, default (64, 64)
        The hidden layers' widths.
    epochs : int, default 20
        The number of passes over the rows.
    batch_size : int, default 16
        The rows of one step.
    random_state : int, RandomState or None, default 0
        Gives the model's seed.
    n_threads : int, optional
        The most threads to use.

    Attributes
    ----------
    model_ : Classifier
        The fitted model.

    Examples
    --------
    >>> x = np.linspace(0, 10, 200)[:, None]
    >>> tg.sklearn.TAGIClassifier().fit(x, x[:, 0] > 5).predict([[2], [8]]).tolist()
    [False, True]
    """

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
        """Fit a new classifier.

        Parameters
        ----------
        X : array_like of shape (n, X)
            The inputs, in any units.
        y : array_like of shape (n,)
            The labels.

        Returns
        -------
        self
        """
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
        """The probability of each class.

        Parameters
        ----------
        X : array_like of shape (n, X)
            The inputs, in any units.

        Returns
        -------
        ndarray of shape (n, classes)
        """
        x = _rows(self, X)
        return self.model_.predict_proba(self.scaling_.standardise(x))

    def predict(self, X: ArrayLike) -> Any:
        """Each row's most probable label.

        Parameters
        ----------
        X : array_like of shape (n, X)
            The inputs, in any units.

        Returns
        -------
        ndarray of shape (n,)
        """
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
