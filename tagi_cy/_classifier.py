"""Classification from labels, by TAGI's network or a sampled one."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, final

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from scipy.optimize import minimize_scalar

from tagi_cy._core.layered import LayeredModel
from tagi_cy._core.model import Saved
from tagi_cy._network import Network
from tagi_cy._runtime.threads import map_rows
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Indices, State
from tagi_cy.sampled import BayesByBackprop, Ensemble, Hypermodel, MCDropout, VariationalNetwork
from tagi_cy.sampled.network import SampledNetwork

NETWORKS: dict[str, type[LayeredModel]] = {
    kind.__name__: kind
    for kind in (Network, VariationalNetwork, BayesByBackprop, MCDropout, Ensemble, Hypermodel)
}
SAMPLES = 32
MOST_HELD_OUT = 4000
TARGET_STD = 0.2  # of TAGI's targets of ±1
BINS = 15


class Entropy(NamedTuple):
    """In nats, for each row. The epistemic part is the samples' disagreement."""

    total: Array
    epistemic: Array
    aleatory: Array


@dataclass(frozen=True)
class Scores:
    accuracy: float
    log_likelihood: float  # the mean over rows
    calibration_error: float  # the mean gap between confidence and accuracy, over 15 bins


def _softmax(logits: Array, temperature: float) -> Array:
    """Over the first axis, which keeps NumPy's loops long however few the classes are."""
    powers: Array = logits - logits.max(axis=0)
    powers *= 1 / temperature
    np.exp(powers, out=powers)
    powers *= 1 / powers.sum(axis=0)
    return powers


def _entropy(probabilities: Array) -> Array:
    return np.asarray(-np.sum(probabilities * np.log(probabilities + 1e-300), axis=0))


def _as_labels(labels: Any) -> NDArray[Any]:
    array = np.asarray(labels)
    array = array[:, 0] if array.shape[1:] == (1,) else array
    if array.ndim != 1:
        raise ValueError(f"labels must have one entry a row, not the shape {array.shape}.")
    for row, label in enumerate(array if array.dtype.kind in "Of" else ()):
        if not isinstance(label, str | int | float | np.number | np.bool_) or label != label:
            raise ValueError(f"labels must be text or numbers, but row {row} has {label!r}.")
    if array.dtype.kind == "O" and len({isinstance(label, str) for label in array}) > 1:
        raise ValueError("labels must be all text or all numbers.")
    array = np.array(array.tolist()) if array.dtype.kind == "O" else array
    if array.dtype.kind not in "Ufiub":
        raise ValueError(f"labels must be text or numbers, not {array.dtype}.")
    return array


def _hold_out(codes: Indices, seed: int) -> Indices:
    """About a tenth of each class, and none of one that has a single row."""
    order = np.random.default_rng(seed).permutation(len(codes))
    order = order[np.argsort(codes[order], kind="stable")]
    follows = order[1:][np.diff(codes[order]) == 0]
    return np.sort(follows[:: max(10 if len(codes) > 200 else 5, len(codes) // MOST_HELD_OUT)])


@final
class Classifier(Saved):
    """Trains a network on labels, and calibrates its probabilities.

    A `Network` fits targets of ±1 with Gaussian noise, and a sampled network the cross-entropy. The
    probabilities are the mean of softmax(outputs/temperature) over the outputs' distribution.

    Parameters
    ----------
    network : Network or a sampled network
        It has an output for each class.
    classes : sequence, optional
        The labels, in the order of the outputs. By default they are the first fit's, sorted.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)[:, None]
    >>> model = tg.Classifier(tg.Network([tg.Linear(1, 2)]))
    >>> model.fit(x, np.where(x[:, 0] > 0, "hot", "cold")).predict([[-0.5], [0.5]]).tolist()
    ['cold', 'hot']
    """

    def __init__(self, network: LayeredModel, *, classes: Sequence[Any] | None = None) -> None:
        if not isinstance(network, LayeredModel):
            raise TypeError(f"network must be a Network or a sampled network, not {network!r}.")
        if network.n_outputs < 2:
            raise ValueError("The network needs one output for each class, so at least two.")
        self.network, self.temperature = network, 1.0
        self.classes = None if classes is None else self._checked_classes(_as_labels(classes))

    def _checked_classes(self, classes: NDArray[Any]) -> NDArray[Any]:
        if not len(classes) == len(np.unique(classes)) == self.network.n_outputs:
            raise ValueError(
                f"The network has {self.network.n_outputs} outputs, but there are "
                f"{len(np.unique(classes))} different classes."
            )
        return classes

    def _known_classes(self) -> NDArray[Any]:
        if self.classes is None:
            raise ValueError("This Classifier is not fitted yet: call fit(x, labels) first.")
        return self.classes

    def _read(self, x: Any, labels: NDArray[Any], classes: NDArray[Any]) -> tuple[Array, Indices]:
        """The rows, and each label's position among the classes."""
        rows = self.network._rows(x)
        if len(rows) != len(labels) or len(rows) == 0:
            raise ValueError(f"x has {len(rows)} rows, and there are {len(labels)} labels.")
        positions = {label: k for k, label in enumerate(classes.tolist())}
        distinct, inverse = np.unique(labels, return_inverse=True)
        if unknown := [label for label in distinct.tolist() if label not in positions]:
            raise ValueError(f"The label {unknown[0]!r} is not one of the classes.")
        return rows, np.array([positions[label] for label in distinct.tolist()])[inverse]

    def fit(
        self,
        x: ArrayLike,
        labels: ArrayLike,
        epochs: int = 10,
        batch_size: int = 32,
        *,
        skip_failed: bool = False,
        progress: bool = True,
    ) -> Self:
        """Train on from the network as it is.

        A tenth of the rows, at most about 4,000, are kept out of training to set the temperature.
        They are the same ones in each call with the same labels.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.
        labels : array_like of shape (n,)
            Text or numbers.
        epochs : int, default 10
            The number of passes over the rows.
        batch_size : int, default 32
            The rows of one step.
        skip_failed : bool, default False
            Whether to leave out the rows with NaN or infinity, and count them in
            ``network.n_skipped``.
        progress : bool, default True
            Whether a long fit shows a bar on a terminal.

        Returns
        -------
        self
        """
        labels, network = _as_labels(labels), self.network
        classes = self._checked_classes(np.unique(labels)) if self.classes is None else self.classes
        rows, codes = self._read(x, labels, classes)
        usable = check.finite_rows(rows) if skip_failed else np.arange(len(rows))
        if not skip_failed:
            check.require_finite(rows, "x", network.input_names, network.dtype, check.SKIP_ADVICE)
        held = usable[_hold_out(codes[usable], network.seed)]
        targets = np.zeros((len(rows), len(classes)), np.float32)
        targets[np.arange(len(rows)), codes] = 1
        targets[held] = np.nan  # which leaves them out with no copy of x
        if isinstance(network, SampledNetwork):
            network.loss, noise_std = "cross_entropy", None
        else:
            assert isinstance(network, Network)
            targets, noise_std, network.calibrate = 2 * targets - 1, TARGET_STD, False
        network.fit(x, targets, noise_std, epochs, batch_size, skip_failed=True, progress=progress)
        self.classes, network.n_skipped = classes, len(rows) - len(usable)
        if len(held):
            self.temperature = self._best_temperature(rows[held], codes[held])
        return self

    def _outputs(self, rows: Array) -> Array:
        """(n, samples, classes), or from a `Network` (n, 2, classes): the means and the stds."""
        if isinstance(self.network, SampledNetwork):
            return self.network.sample(rows, SAMPLES).swapaxes(0, 1)
        p = self.network.predict(rows)
        return np.stack([p.mean, np.sqrt(p.epistemic_var)], axis=1)

    @functools.cached_property
    def _scores(self) -> Array:
        half = np.random.default_rng(0).normal(size=(SAMPLES // 2, 1, self.network.n_outputs))
        half /= np.sqrt(np.mean(half**2, axis=0))
        return np.concatenate([half, -half]).T.copy()

    def _logits(self, outputs: Array) -> Array:
        """(classes, n, samples)."""
        given = np.array(outputs.transpose(2, 0, 1), float, order="C")
        if isinstance(self.network, SampledNetwork):
            return given
        logits: Array = given[..., 1:] * self._scores
        logits += given[..., :1]
        return logits

    def _best_temperature(self, rows: Array, codes: Indices) -> float:
        """The likeliest, with one error added to the held-out rows so that a few right answers
        do not make it certain."""
        logits, smoothing = self._logits(self._outputs(rows)), 1 / (len(rows) + 2)

        def cost(log_temperature: float) -> float:
            logs = np.log(_softmax(logits, math.exp(log_temperature)).mean(axis=2) + 1e-300)
            right = logs[codes, np.arange(len(codes))]
            return float(-(1 - smoothing) * right.mean() - smoothing * logs.mean())

        return math.exp(minimize_scalar(cost, bounds=(-5, 5), options={"xatol": 1e-2}).x)

    def _over_samples(self, x: Any, function: Callable[[Array], Array]) -> Array:
        rows, size = self.network._rows(x), SAMPLES * len(self._known_classes())
        check.require_finite(rows, "x", self.network.input_names, self.network.dtype)

        def of_block(outputs: Array) -> tuple[Array]:
            return (function(_softmax(self._logits(outputs), self.temperature)).T,)

        def of_slab(slab: Array) -> tuple[Array, ...]:
            return map_rows(of_block, self._outputs(slab), 2**16 // size, self.network.n_threads)

        return map_rows(of_slab, rows, 2**21 // size, 1)[0]

    def predict_proba(self, x: ArrayLike) -> Array:
        """The probability of each class.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.

        Returns
        -------
        ndarray of shape (n, classes)
            In the order of ``classes``.
        """
        return self._over_samples(x, lambda samples: samples.mean(axis=2))

    def predict(self, x: ArrayLike) -> NDArray[Any]:
        """Each row's most probable label.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.

        Returns
        -------
        ndarray of shape (n,)
        """
        return np.asarray(self._known_classes()[self.predict_proba(x).argmax(axis=1)])

    def entropy(self, x: ArrayLike) -> Entropy:
        """The entropy of each row's probabilities, in nats.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.

        Returns
        -------
        total, epistemic, aleatory : ndarray of shape (n,)
            A named tuple. The epistemic part is the samples' disagreement.
        """
        total, aleatory = self._over_samples(
            x, lambda p: np.array([_entropy(p.mean(axis=2)), _entropy(p).mean(axis=1)])
        ).T
        return Entropy(total, (total - aleatory).clip(0), np.minimum(aleatory, total))

    def validate(self, x: ArrayLike, labels: ArrayLike) -> Scores:
        """Score the model on rows that it has not seen.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.
        labels : array_like of shape (n,)
            Text or numbers.

        Returns
        -------
        Scores
            Its ``accuracy``, mean ``log_likelihood``, and ``calibration_error`` over 15 bins.
        """
        rows, codes = self._read(x, _as_labels(labels), self._known_classes())
        probabilities = self.predict_proba(rows)
        confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == codes
        gaps = np.bincount((confidence * BINS).astype(int).clip(0, BINS - 1), confidence - right)
        likelihood = np.log(probabilities[np.arange(len(codes)), codes] + 1e-300).mean()
        return Scores(float(right.mean()), float(likelihood), float(abs(gaps).sum() / len(codes)))

    def _state(self) -> State:
        return {
            "network": [type(self.network).__name__, self.network._state()],
            "classes": None if self.classes is None else self.classes.tolist(),
            "temperature": self.temperature,
        }

    @classmethod
    def _rebuilt(cls, state: State) -> Self:
        kind, network = state["network"]
        model = cls(NETWORKS[kind]._rebuilt(network), classes=state["classes"])
        model.temperature = check.real_number(state["temperature"], "temperature", least=1e-9)
        return model

    def __repr__(self) -> str:
        return f"Classifier({self.network!r}), temperature {self.temperature:.3g}"
