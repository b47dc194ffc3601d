"""Test functions from UQTestFuns, with Latin hypercube designs."""

from typing import NamedTuple

import numpy as np
import uqtestfuns
from scipy.stats import qmc


class Problem(NamedTuple):
    name: str
    runs: int
    n_inputs: int | None = None  # for the functions that take any number

    def function(self) -> uqtestfuns.UQTestFun:
        return getattr(uqtestfuns, self.name)(*([self.n_inputs] if self.n_inputs else []))

    def data(self, design: int) -> tuple[np.ndarray, ...]:
        """Training x and y, then 4,000 random test points and their y."""
        function = self.function()
        marginals = function.prob_input.marginals
        units = (
            qmc.LatinHypercube(len(marginals), seed=design).random(self.runs),
            np.random.default_rng(1000 + design).random((4000, len(marginals))),
        )
        x, x_test = (
            np.column_stack([m.icdf(column) for m, column in zip(marginals, u.T, strict=True)])
            for u in units
        )
        return x, function(x), x_test, function(x_test)

    def __str__(self) -> str:
        return f"{self.name}-{self.runs}"


# The defaults were chosen on these,
TUNED = [
    Problem("Ishigami", 200),
    Problem("Borehole", 200),
    Problem("WingWeight", 200),
    Problem("Piston", 200),
    Problem("OTLCircuit", 200),
    Problem("RobotArm", 500),
    Problem("Piston", 1000),
    Problem("SobolG", 400, 6),
    Problem("DampedOscillator", 500),
    Problem("Franke1", 100),
    Problem("LimNonPoly", 40),
    Problem("Friedman10D", 150),
    Problem("Sulfur", 200),
    Problem("Piston20D", 200),
    Problem("Welch20D", 300),
]
# and not on these.
HELD_OUT = [
    Problem("Cheng2D", 60),
    Problem("McLainS3", 80),
    Problem("DetteCurved", 100),
    Problem("GenzCornerPeak", 200, 5),
    Problem("UndampedOscillator", 150),
    Problem("Dette8D", 200),
    Problem("Flood", 200),
]
