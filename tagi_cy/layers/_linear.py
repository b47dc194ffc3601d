from typing import final

import numpy as np

from tagi_cy._kernels.dense import Dense
from tagi_cy._types import Array, State
from tagi_cy._validation import whole_number
from tagi_cy.layers._base import Layer, Parameter

MAX_WIDTH = 2**26  # keeps every size that BLAS is given within its 32-bit integers


@final
class Linear(Layer):
    """A dense layer with independent Gaussian parameters.

    `weight_mean` and `weight_var` are (n_outputs, n_inputs); `bias_mean` and `bias_var` are
    (n_outputs,). Assign an array or one number to any of them.
    """

    weight_mean = Parameter()
    weight_var = Parameter()
    bias_mean = Parameter()
    bias_var = Parameter()

    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__()
        self._shape = (
            whole_number(n_outputs, "n_outputs", most=MAX_WIDTH),
            whole_number(n_inputs, "n_inputs", most=MAX_WIDTH),
        )

    @property
    def n_inputs(self) -> int:
        return self._shape[1]

    @property
    def n_outputs(self) -> int:
        return self._shape[0]

    def operation(self, source: int) -> Dense:
        return Dense(source, self.n_outputs)

    def settings(self) -> State:
        return {"n_inputs": self.n_inputs, "n_outputs": self.n_outputs}

    def output_width(self, width: int) -> int:
        if width != self.n_inputs:
            raise ValueError(f"takes {self.n_inputs} units but is given {width}")
        return self.n_outputs

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": self._shape, "bias": (self.n_outputs,)}

    def prior(self, rng: np.random.Generator) -> dict[str, Array | float]:
        """Variances of order 1/n_inputs keep units of order one, and random means break the
        symmetry. Wider biases spread the kinks over the inputs' range, which fits better."""
        var = 1 / self.n_inputs
        return {
            "weight_mean": rng.normal(0, (var / 2) ** 0.5, self._shape),
            "weight_var": var,
            "bias_mean": rng.normal(0, (3 * var) ** 0.5, self.n_outputs),
            "bias_var": 4 * var,
        }
