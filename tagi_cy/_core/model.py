"""What all models share: their columns, and one state for saving, pickling and copying."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from tagi_cy._core.attempts import Attempts
from tagi_cy._core.categories import Label
from tagi_cy._core.runs import Columns
from tagi_cy._io.archive import write_archive
from tagi_cy._io.migrations import FORMAT_VERSION, migrate
from tagi_cy._results import Moments, Prediction
from tagi_cy._runtime.threads import MOST_THREADS
from tagi_cy._utils.types import Array, Indices, Names, State
from tagi_cy._utils.validation import whole_number

MOST_OUTPUTS = 2048  # of any model, beyond which they count as a field


class ReliabilityWarning(UserWarning):
    """A result should not be taken at face value. A study's `notes` say the same.

    Examples
    --------
    To make it an error:

    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=tg.ReliabilityWarning):
    ...     result = tg.propagate(lambda x: x[:, 0], tg.Inputs([stats.norm()]))
    >>> len(result.notes)
    0
    """


class FixedNetwork(Protocol):
    """What the studies use of a `Network`."""

    @property
    def layers(self) -> tuple[Any, ...]: ...

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    def propagate(self, mean: ArrayLike, cov: ArrayLike, *, tolerance: float | None) -> Moments: ...

    def draw(self, seed: int) -> Callable[[ArrayLike], Array]: ...


class Layerwise(NamedTuple):
    """A model's mean as after(network(before(x))); the network's parameters are fixed."""

    network: FixedNetwork
    before: Callable[[Array], Array] | None = None
    after: Callable[[Array], Array] | None = None


class KeptRuns(NamedTuple):
    x: Array  # (n, X)
    y: Array  # (n, Y), and NaN for a run that the model took to be bad
    noise_std: Array | None  # (n, Y), if it is known
    numbers: Indices  # (n,): their rows among all that were given
    are_all: bool  # whether the model has learned from nothing else, such as gradients


class Saved(ABC):
    @abstractmethod
    def _state(self) -> State: ...

    @classmethod
    @abstractmethod
    def _rebuilt(cls, state: State) -> Self:
        """From a state of today's format."""

    @classmethod
    def _from_state(cls, state: State, version: int = 1) -> Self:
        """From a state of any version. Pickles name this method; those of version 1 pass none."""
        return cls._rebuilt(migrate(cls.__name__, state, version))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model to one file, which `load` opens.

        A failure leaves any earlier file whole.

        Parameters
        ----------
        path : str or path-like
            By convention its name ends in ``.tagi``.
        """
        if not type(self).__module__.startswith("tagi_cy."):
            raise TypeError(
                f"{type(self).__name__} is your own subclass, which a saved file cannot hold: "
                "loading runs no code. Pickle it instead."
            )
        write_archive(path, type(self).__name__, self._state())


class Model(ABC):
    """What every regression model has. The studies and the plots use nothing else.

    A subclass of your own calls ``super().__init__()``, and defines `n_inputs`, `n_outputs`,
    `predict`, `jacobian`, `jacobian_var` and `draw`. Its arrays are (n, X) and (n, Y).

    Parameters
    ----------
    seed : int
        Of everything random in training.
    n_threads : int, optional
        The most threads to use. It changes no result.

    Examples
    --------
    >>> class Line(tg.Model):
    ...     n_inputs = n_outputs = 1
    ...
    ...     def predict(self, x):
    ...         return tg.Prediction(2 * np.asarray(x), 0 * np.asarray(x), 0 * np.asarray(x))
    ...
    ...     def jacobian(self, x):
    ...         return np.full((len(x), 1, 1), 2.0)
    ...
    ...     def jacobian_var(self, x):
    ...         return np.zeros((len(x), 1, 1))
    ...
    ...     def draw(self, seed):
    ...         return self.predict_mean
    >>> tg.propagate(Line(), tg.Inputs([stats.norm(1, 3)])).std.round(1)
    array([6.])
    """

    def __init__(self, seed: int = 0, n_threads: int | None = None) -> None:
        self._seed = whole_number(seed, "seed", least=0, most=2**64 - 1)
        self.n_threads = n_threads
        self._columns = Columns()
        self.n_skipped = 0

    @abstractmethod
    def predict(self, x: ArrayLike) -> Prediction:
        """Predict the outputs, with their uncertainty.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.

        Returns
        -------
        Prediction
            Its arrays are (n, Y), or (n,) if y was one-dimensional.
        """

    def predict_mean(self, x: ArrayLike) -> Array:
        """The mean of `predict`, which is faster where the variance costs extra.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.

        Returns
        -------
        ndarray of shape (n, Y) or (n,)
        """
        return self.predict(x).mean

    @abstractmethod
    def jacobian(self, x: ArrayLike) -> Array:
        """The derivatives of the predicted mean.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.

        Returns
        -------
        ndarray of shape (n, Y, X)
        """

    @abstractmethod
    def jacobian_var(self, x: ArrayLike) -> Array:
        """The epistemic variance of the derivatives.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.

        Returns
        -------
        ndarray of shape (n, Y, X)
        """

    def layerwise(self) -> Layerwise | None:
        """The mean as one network, if it can be written so."""
        return None

    def rough_mean(self) -> Callable[[Array], Array] | None:
        """A function from x (n, X) to (n, Y) that is far cheaper than the mean, and may be near."""
        return None

    def narrowed(self, outputs: Indices) -> Model | None:
        """A model of just some outputs, if that is much cheaper than predicting them all.

        Parameters
        ----------
        outputs : sequence of int
            Their positions.

        Returns
        -------
        Model or None
        """
        return None

    @property
    def _is_field(self) -> bool:
        """Whether the studies judge the outputs as a whole, and not each alone."""
        return self.n_outputs > MOST_OUTPUTS

    @property
    def fidelities(self) -> tuple[int, ...]:
        """The levels of the training runs, from the lowest, if they had any."""
        return ()

    def variance_by_fidelity(self, x: ArrayLike) -> Array:
        """The epistemic variance that a run of each fidelity could remove.

        Parameters
        ----------
        x : array_like of shape (n, X)
            The inputs, a row for each point. A data frame's columns are matched by name.

        Returns
        -------
        ndarray of shape (n, Y, fidelities)
        """
        return self.predict(x).epistemic_var.reshape(-1, self.n_outputs, 1)

    def kept_runs(self) -> KeptRuns | None:
        """Its runs of the highest fidelity, if the model keeps them."""
        return None

    @property
    def attempts(self) -> Attempts | None:
        """Where runs failed and where they did not, if `skip_failed` has left any out."""
        return self._columns.attempts

    @property
    def equations(self) -> Array:
        """(C, X + 1): the linear equations that all training runs satisfy, such as fractions that
        sum to one. Each has its coefficients and then its right-hand side."""
        found = self._columns.equations
        return np.empty((0, self.n_inputs + 1)) if found is None else found.copy()

    def expected_q2(self) -> Array | None:
        """(Y,): the Q² to expect on new data, if the model has measured it."""
        return None

    @property
    @abstractmethod
    def n_inputs(self) -> int:
        """The number of inputs, X."""

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """The number of outputs, Y."""

    @property
    def flat(self) -> bool:
        """Whether y was one-dimensional, and so predictions are."""
        return self._columns.flat

    @abstractmethod
    def draw(self, seed: int) -> Callable[[ArrayLike], Array]:
        """One function from the posterior.

        Parameters
        ----------
        seed : int
            Which one. The same seed gives the same function.

        Returns
        -------
        callable
            From x (n, X) to the noise-free outputs. It can be called again at new points.
        """

    def draws(self, seeds: Sequence[int]) -> Callable[[ArrayLike], Array]:
        """Several functions of `draw` at once. A surrogate's share most of their work.

        Parameters
        ----------
        seeds : sequence of int
            Which ones.

        Returns
        -------
        callable
            From x (n, X) to their outputs, along a new first axis.
        """
        functions = [self.draw(seed) for seed in seeds]
        return lambda x: np.array([function(x) for function in functions])

    @property
    def seed(self) -> int:
        """The seed of all that is random in the model."""
        return self._seed

    @property
    def n_threads(self) -> int | None:
        """The most threads to use; None follows the process's limits. It changes no result."""
        return self._n_threads

    @n_threads.setter
    def n_threads(self, count: int | None) -> None:
        self._n_threads = (
            None if count is None else whole_number(count, "n_threads", most=MOST_THREADS)
        )

    @property
    def input_names(self) -> Names:
        """The columns of the data frame that the model was trained on, if any."""
        return self._columns.input_names

    @property
    def output_names(self) -> Names:
        """The names of y's columns, if it had any."""
        return self._columns.output_names

    @property
    def categories(self) -> dict[int, tuple[Label, ...]]:
        """The labels of each categorical input, by its position. In an array of numbers, text
        stands as its place among them."""
        return dict(self._columns.categories)

    @property
    def integer_inputs(self) -> tuple[int, ...]:
        """The positions of the inputs that had an integer type in training."""
        return self._columns.integers

    @property
    def bounds(self) -> Array | None:
        """(2, X): the least and greatest value of each input in training."""
        return None if self._columns.bounds is None else self._columns.bounds.copy()


class SavedModel(Model, Saved):
    def __reduce__(self) -> tuple[Any, ...]:
        # A file moves between machines and so has no thread count; a copy keeps it.
        own = {"_n_threads": self._n_threads}
        return type(self)._from_state, (self._state(), FORMAT_VERSION), own
