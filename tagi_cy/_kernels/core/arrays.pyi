import numpy as np
from numpy.typing import NDArray

from tagi_cy._utils.types import Array, Indices

def column_bounds(array: Array, rows: Indices | None, largest: float) -> Array | None: ...
def hash_rows(x: Array, y: Array, rows: Indices | None) -> NDArray[np.uint32]: ...
