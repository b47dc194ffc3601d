"""What a fit produces: latent Gaussians, and their way back to the user's units."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tagi_cy._core.model import Layerwise
from tagi_cy._core.runs import Columns
from tagi_cy._results import Prediction
from tagi_cy._runtime.blas import serial_blas
from tagi_cy._runtime.threads import map_rows
from tagi_cy._utils import validation as check
from tagi_cy._utils.types import Array, Generators, Indices, State
from tagi_cy.layers import Activation
from tagi_cy.surrogate.table import Table
from tagi_cy.surrogate.transform import Transform
from tagi_cy.surrogate.validation import Validation

# Of rows in the user's units, with results that have the outputs along axis 1.
type RowFunction = Callable[[Array], tuple[Array, ...]]
LEAST_BLOCK = 1024  # rows that repay a thread


def _restored(transform: Transform, values: Array) -> Array:
    return transform.restore(values.reshape(-1, len(transform.scaling.scale))).reshape(values.shape)


def _outcomes(transform: Transform, latent: Sequence[Array], score: Any, noise: bool) -> Array:
    return _restored(transform, latent[0] + score * np.sqrt(latent[1] + noise * latent[2]))


@dataclass(frozen=True, kw_only=True)
class Predictor(ABC):
    """Of one fidelity."""

    transform: Transform
    cross_validation: Validation
    modes: Array | None  # (K, Y): the errors of the outputs have the correlation modesᵀ modes
    noise_known: bool
    n_rows: int  # at the latest fit, as is the next
    error: Array  # (Y,): the latent mean squared error to expect
    n_given: int  # the rows passed so far, skipped ones too
    runs: Table | None  # of this fidelity, for an update to fit again from
    fidelity: int | None
    lower: Self | None  # of the next fidelity down

    @property
    @abstractmethod
    def widths(self) -> tuple[int, int]:
        """The numbers of inputs and outputs."""

    @property
    @abstractmethod
    def row_size(self) -> int:
        """The numbers that a predicted row holds at once."""

    @abstractmethod
    def latent_mean(self, x: Array) -> Array: ...

    @abstractmethod
    def latent(self, x: Array) -> tuple[Array, Array, Array]:
        """The mean, the epistemic variance and the noise variance."""

    @abstractmethod
    def inherited(self, x: Array) -> list[Array]:
        """For each lower fidelity, from the lowest: the latent variance due to it and to those
        below it."""

    @abstractmethod
    def latent_jacobian(self, x: Array) -> tuple[Array, Array]:
        """The mean, and its derivatives (n, Y, X) by the user's inputs."""

    @abstractmethod
    def latent_draws(self, rngs: Generators) -> Callable[[Array], Array]:
        """(draws, n, Y): one for each generator. They share most of the work."""

    @abstractmethod
    def jacobian_var(self, x: Array) -> tuple[Array]: ...

    @abstractmethod
    def independent_noise(self, x: Array, noise: Array) -> Array:
        """The part of the latent noise that the outputs do not share."""

    @abstractmethod
    def narrowed(self, outputs: Indices) -> Predictor:
        """Of those outputs, for predictions alone."""

    def layerwise(self, activation: Activation) -> Layerwise | None:
        return None

    @property
    def levels(self) -> list[Self]:
        """From the lowest fidelity up to this one."""
        return [*(self.lower.levels if self.lower else ()), self]

    def over_rows(
        self, function: RowFunction, x: Any, columns: Columns, n_threads: int | None, draws: int = 0
    ) -> tuple[Array, ...]:
        table = columns.rows(x, "x", self.widths[0])
        check.require_finite(table, "x", columns.input_names)

        def run(rows: Array) -> tuple[Array, ...]:
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                arrays = function(rows)
            if not all(np.isfinite(array).all() for array in arrays):
                raise FloatingPointError("The result overflows: x is far outside the data.")
            return tuple(a[:, 0] if columns.flat and a.ndim == 2 else a for a in arrays)

        # Blocks are long enough for the work to outweigh Python's, and few rows still make several.
        least = LEAST_BLOCK // (
            1 if function == self.mean else 16 if function == self.jacobian_var else 4
        )
        size = self.row_size + draws * self.widths[1]
        most = max(2**20 // size, min(32, 2**23 // size + 1))
        with serial_blas:
            return map_rows(
                run, table, min(max(len(table) // 64, least), 4 * least, most), n_threads
            )

    def mean(self, x: Array) -> tuple[Array]:
        return (self.transform.restore(self.latent_mean(x)),)

    def moments(self, x: Array) -> tuple[Array, ...]:
        """The mean and the two variances; then the latent ones, unless the transform is linear."""
        (mean, var, noise), transform = self.latent(x), self.transform
        own = transform.restore(mean), transform.variance(mean, var)
        if len(transform.special) == 0:
            return *own, transform.variance(mean, noise)
        return *own, np.maximum(transform.variance(mean, var + noise) - own[1], 0), mean, var, noise

    def _shares(self, x: Array, moments: Sequence[Array]) -> Array:
        """Of each variance, that follow the modes."""
        var, noise = moments[-2:]
        if len(moments) == 3:
            var, noise = (a * self.transform.scaling.inverse**2 for a in (var, noise))
        return 1 - self.independent_noise(x, noise) / (var + noise + 1e-300)

    def predict(self, x: Any, columns: Columns, n_threads: int | None) -> Prediction:
        def with_shares(rows: Array) -> tuple[Array, ...]:
            moments = self.moments(rows)
            return moments if self.modes is None else (*moments, self._shares(rows, moments))

        mean, var, noise, *latent = self.over_rows(with_shares, x, columns, n_threads)
        shared = None if self.modes is None else (self.modes, latent.pop())
        outcomes = functools.partial(_outcomes, self.transform, latent) if latent else None
        return Prediction(mean, var, noise, outcomes=outcomes, shared=shared)

    def variance_by_fidelity(self, x: Array) -> tuple[Array]:
        """(n, Y, fidelities): the epistemic variance due to each and to those below it."""
        mean, var, _ = self.latent(x)
        parts = [self.transform.variance(mean, part) for part in (*self.inherited(x), var)]
        return (np.stack(parts, axis=2),)

    def jacobian(self, x: Array) -> tuple[Array]:
        mean, slopes = self.latent_jacobian(x)
        return (slopes * self.transform.slopes(mean)[..., None],)

    def draws(self, rngs: Generators) -> Callable[[Array], Array]:
        with serial_blas:
            latent = self.latent_draws(rngs)
        return lambda x: _restored(self.transform, latent(x))

    def draws_over_rows(
        self, seeds: Sequence[int], columns: Columns, n_threads: int | None
    ) -> Callable[[Any], Array]:
        rngs = [np.random.default_rng(check.whole_number(k, "seed", least=0)) for k in seeds]
        draws = self.draws(rngs)

        def values(x: Any) -> Array:
            (by_row,) = self.over_rows(
                lambda rows: (draws(rows).swapaxes(0, 1),), x, columns, n_threads, len(rngs)
            )
            return (by_row[..., 0] if columns.flat else by_row).swapaxes(0, 1)

        return values

    def state(self) -> State:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: p.state() if hasattr(p, "state") else p for name, p in fields.items()}

    @staticmethod
    def _shared_fields(state: State, n_inputs: int) -> State:
        """From a state, all but `lower`."""
        transform = Transform.from_state(state["transform"])
        modes = state["modes"]
        level = state["fidelity"]
        width = len(transform.scaling.centre)
        return {
            "transform": transform,
            "cross_validation": Validation.from_state(state["cross_validation"]),
            "modes": None if modes is None else check.shaped(modes, "modes", (len(modes), width)),
            "noise_known": bool(state["noise_known"]),
            "n_rows": check.whole_number(state["n_rows"], "n_rows"),
            "error": check.shaped(state["error"], "error", (width,)),
            "n_given": check.whole_number(state["n_given"], "n_given"),
            "runs": state["runs"] and Table.from_state(state["runs"], (n_inputs, width)),
            "fidelity": None if level is None else check.whole_number(level, "fidelity", -(2**53)),
        }

    def _checked(self, point: Array) -> Self:
        """Whatever else of a state does not fit together shows in a prediction."""
        with serial_blas:
            moments = np.array(self.latent(np.tile(point, (2, 1))))
        check.shaped(moments, "a prediction", (3, 2, self.widths[1]))
        check.require_finite(moments[0], "a prediction")
        check.require_non_negative(moments[1:], "a prediction's variance")
        return self
