"""Names for the types that appear throughout."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating[Any]]
type Generators = Sequence[np.random.Generator]  # one for each draw
Indices = NDArray[np.int64]
Names = tuple[str, ...] | None
Rule = Literal["linear", "lambda", "exact"]
# A tree of JSON values and arrays: what a model is saved, pickled and copied as.
State = dict[str, Any]

RULES: dict[str, int] = {"linear": 0, "lambda": 1, "exact": 2}  # as the kernels number them
